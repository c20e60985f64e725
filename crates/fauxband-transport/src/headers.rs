//! The transport headers of the MTU packets that a request or a reply stands for.

use crate::packet::{Atomic, Nak, Operation, Remote, Reply, Request, Trailer};
use fauxband_wire::bits::Field;
use fauxband_wire::headers::{Aeth, AtomicEth, Bth, Deth, Reth, XrcEth, opcode};
use fauxband_wire::ib::{Pkey, Psn, Qpn};
use fauxband_wire::verbs::Service;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A BTH and its extensions. Its PSN is that of the first packet of the run, and it has no padding.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Headers {
    length: u8,
    bytes: [u8; 47],
}

/// Where a packet is among those that one request or reply stands for.
#[derive(Clone, Copy, Debug)]
pub struct Position {
    pub first: bool,
    pub last: bool,
}

/// What a reply's headers have from the QP that sends it.
#[derive(Clone, Copy, Debug)]
pub struct Answerer {
    pub service: Service,
    pub destination: Qpn,
    pub pkey: Pkey,
    pub migrated: bool,
    pub message_number: u32,
}

/// The formats of DC are not public, so its packets are shown as RC's.
fn service_bits(service: Service) -> u8 {
    match service {
        Service::Uc => opcode::UC,
        Service::Ud => opcode::UD,
        Service::XrcSend | Service::XrcReceive => opcode::XRC,
        _ => opcode::RC,
    }
}

impl Headers {
    fn new(bth: Bth) -> Self {
        Self { length: 0, bytes: [0; 47] }.with(Some(bth))
    }

    fn with<T: Field>(mut self, header: Option<T>) -> Self {
        if let Some(header) = header {
            header.encode(&mut self.bytes[self.length.into()..]);
            self.length += (T::BITS / 8) as u8;
        }
        self
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..usize::from(self.length).min(self.bytes.len())]
    }

    pub fn of_datagram((source, destination): (Qpn, Qpn), qkey: u32, pkey: Pkey, psn: Psn) -> Self {
        let opcode = opcode::UD | opcode::of(opcode::SEND, true, true);
        let (destination, psn) = (destination.0, psn.0);
        Self::new(Bth { opcode, migrated: true, pkey, destination, psn, ..Bth::default() })
            .with(Some(Deth { qkey, source: source.0, reserved: 0 }))
    }

    pub fn of_request(request: &Request, pkey: Pkey, at: Position) -> Self {
        let (first, last) = (request.first && at.first, request.last && at.last);
        let of = |family| opcode::of(family, first, last);
        let reth = |Remote { address, key }, length| Reth { address, key: key.0, length };
        let (mut remote, mut atomic, mut trailer) = (None, None, None);
        let operation = match request.operation {
            Operation::Send(Trailer::None) => of(opcode::SEND),
            Operation::Send(Trailer::Immediate(immediate)) => {
                trailer = Some(immediate);
                of(opcode::SEND_WITH_IMMEDIATE)
            }
            Operation::Send(Trailer::Invalidate(key)) => {
                trailer = Some(key.0);
                of(opcode::SEND_WITH_INVALIDATE)
            }
            Operation::Write { remote: target, total, immediate } => {
                (remote, trailer) = (Some(reth(target, total)), immediate);
                of(if immediate.is_some() { opcode::WRITE_WITH_IMMEDIATE } else { opcode::WRITE })
            }
            Operation::Read { remote: source, total } => {
                remote = Some(reth(source, total));
                opcode::READ
            }
            Operation::Atomic(Remote { address, key }, operation) => {
                let (opcode, swap_or_add, compare) = match operation {
                    Atomic::CompareSwap { compare, swap } => (opcode::COMPARE_SWAP, swap, compare),
                    Atomic::FetchAdd(amount) => (opcode::FETCH_ADD, amount, 0),
                };
                atomic = Some(AtomicEth { address, key: key.0, swap_or_add, compare });
                opcode
            }
        };
        let service = service_bits(request.service);
        let bth = Bth {
            opcode: service | operation,
            solicited: request.solicited && last,
            migrated: request.migrated,
            pkey,
            destination: request.destination.0,
            wants_ack: at.last && request.service.is_reliable(),
            psn: request.psn.0,
            ..Bth::default()
        };
        let deth = Deth { qkey: request.qkey, source: request.source.0, reserved: 0 };
        Self::new(bth)
            .with((service == opcode::UD).then_some(deth))
            .with(
                (service == opcode::XRC)
                    .then_some(XrcEth { srq: request.selector as u32, reserved: 0 }),
            )
            .with(remote.filter(|_| first))
            .with(atomic)
            .with(trailer.filter(|_| last))
    }

    /// `at` is the packet's place in the whole response.
    pub fn of_reply(reply: &Reply, from: &Answerer, at: Position) -> Self {
        let (psn, operation, syndrome, original) = match *reply {
            Reply::Ack(psn) => (psn, opcode::ACK, Aeth::ACK, None),
            Reply::Nak(psn, nak) => (psn, opcode::ACK, syndrome_of(nak), None),
            Reply::AtomicResult(psn, value) => (psn, opcode::ATOMIC_ACK, Aeth::ACK, Some(value)),
            Reply::ReadData { psn, .. } => {
                (psn, opcode::of(opcode::READ_RESPONSE, at.first, at.last), Aeth::ACK, None)
            }
        };
        let bth = Bth {
            opcode: service_bits(from.service) | operation,
            migrated: from.migrated,
            pkey: from.pkey,
            destination: from.destination.0,
            psn: psn.0,
            ..Bth::default()
        };
        let aeth = Aeth { syndrome, message_number: from.message_number };
        Self::new(bth).with((at.first || at.last).then_some(aeth)).with(original)
    }
}

fn syndrome_of(nak: Nak) -> u8 {
    match nak {
        Nak::Sequence => Aeth::SEQUENCE_NAK,
        Nak::ReceiverNotReady(timer) => Aeth::RNR_NAK | timer & 0x1f,
        Nak::InvalidRequest => Aeth::INVALID_REQUEST_NAK,
        Nak::RemoteAccess => Aeth::REMOTE_ACCESS_NAK,
        Nak::RemoteOperation => Aeth::REMOTE_OPERATION_NAK,
    }
}
