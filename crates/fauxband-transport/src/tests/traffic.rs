//! Packets' weights, against the sizes of their headers in the specification (5.2).

use crate::packet::{Atomic, Nak, Operation, Remote, Reply, Request, Trailer};
use crate::traffic::Traffic;
use fauxband_wire::ib::{Key, Mtu, Psn, Qpn};
use fauxband_wire::memory::{Extent, ProcessId};
use fauxband_wire::verbs::Service;

const REMOTE: Remote = Remote { address: 0, key: Key(0) };

fn request(operation: Operation, length: u32) -> Request {
    Request {
        service: Service::Rc,
        destination: Qpn(2),
        source: Qpn(3),
        qkey: 0,
        selector: 0,
        migrated: true,
        psn: Psn(0),
        mtu: Mtu::Bytes1024,
        length,
        first: true,
        last: true,
        solicited: false,
        operation,
    }
}

/// `bytes` is what the packets have besides their LRH, BTH and ICRC, and their GRH if any.
fn assert_weighs(of: impl Fn(bool) -> Traffic, packets: u64, bytes: u64) {
    for (global, each) in [(false, 8 + 12 + 4), (true, 8 + 40 + 12 + 4)] {
        assert_eq!(of(global), Traffic { packets, words: (packets * each + bytes) / 4 });
    }
}

#[test]
fn a_request_weighs_its_padded_payload_and_each_header_once() {
    let send = |trailer, length| request(Operation::Send(trailer), length);
    let write = request(Operation::Write { remote: REMOTE, total: 0, immediate: Some(1) }, 2048);
    let cases = [
        (send(Trailer::None, 0), 1, 0),
        (send(Trailer::None, 1024), 1, 1024),
        (send(Trailer::Invalidate(Key(1)), 1025), 2, 1028 + 4),
        (send(Trailer::None, 1 << 31), 1 << 21, 1 << 31),
        (Request { service: Service::Ud, ..send(Trailer::Immediate(1), 5) }, 1, 8 + 4 + 8),
        (write, 2, 16 + 2048 + 4),
        (Request { last: false, ..write }, 2, 16 + 2048),
        (Request { first: false, ..write }, 2, 2048 + 4),
        (request(Operation::Read { remote: REMOTE, total: 5000 }, 5000), 1, 16),
        (request(Operation::Atomic(REMOTE, Atomic::FetchAdd(1)), 8), 1, 28),
    ];
    for (request, packets, bytes) in cases {
        assert_weighs(|global| Traffic::of_request(&request, global), packets, bytes);
    }
    assert_weighs(Traffic::of_mad, 1, 8 + 256);
}

#[test]
fn only_the_first_and_last_packets_of_a_reply_have_an_aeth() {
    let (psn, mtu, owner) = (Psn(0), Mtu::Bytes1024, ProcessId::DAEMON);
    let data =
        |length| Reply::ReadData { psn, mtu, owner, extent: Extent::new(0, length), last: true };
    let cases = [
        (Reply::Ack(psn), 1, 4),
        (Reply::Nak(psn, Nak::Sequence), 1, 4),
        (Reply::AtomicResult(psn, 0), 1, 4 + 8),
        (data(0), 1, 4),
        (data(1025), 2, 1028 + 2 * 4),
        (data(4096), 4, 4096 + 2 * 4),
    ];
    for (reply, packets, bytes) in cases {
        assert_weighs(|global| Traffic::of_reply(&reply, global), packets, bytes);
    }
}
