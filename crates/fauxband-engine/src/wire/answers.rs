//! The way of a reply back to the requester.

use super::Wire;
use super::line::{Direction, Flight, Packet};
use crate::Pass;
use crate::delivery::Destination;
use crate::send::Sender;
use fauxband_link::{Lot, Record};
use fauxband_shm::extent_of;
use fauxband_transport::headers::{Answerer, Headers, Position};
use fauxband_transport::migration::Migration;
use fauxband_transport::packet::{Buffers, DmaError, Nak, Payload, Reply};
use fauxband_transport::traffic::Traffic;
use fauxband_wire::memory::Extent;
use std::ops::Range;

/// Some of a reply's packets. Only a read's data has more than one.
fn part(reply: Reply, packets: Range<u32>) -> Reply {
    let Reply::ReadData { psn, mtu, owner, extent, .. } = reply else { return reply };
    let [start, end] = [packets.start, packets.end]
        .map(|packet| (u64::from(packet) * u64::from(mtu.bytes())).min(extent.length));
    let (psn, last) = (psn.plus(packets.start), end == extent.length);
    Reply::ReadData {
        psn,
        mtu,
        owner,
        extent: Extent::new(extent.address + start, end - start),
        last,
    }
}

fn payload_of(reply: &Reply) -> (Payload<'_>, u32) {
    match reply {
        Reply::ReadData { owner, extent, .. } => {
            let extents = std::slice::from_ref(extent);
            (Payload::Memory(Buffers { owner: *owner, extents }), extent.length as u32)
        }
        _ => (Payload::Inline(&[]), 0),
    }
}

impl Wire {
    pub(super) fn answer(
        &mut self,
        sender: &mut Sender<'_>,
        at: &Destination,
        whole: Reply,
        (lot, now): (Lot, u64),
    ) {
        let (pass, links, qp) = (sender.pass, &sender.pass.tables.links, &at.half.context);
        let (path, mtu) = (&qp.attributes.path, qp.attributes.mtu);
        let course = links.course(at.port, &Pass::way_back(at, whole.largest_payload()), lot);
        let astray = pass.check_way_back(at, sender.qp, whole.largest_payload()).err();
        let answerer = Answerer {
            service: qp.service.get(),
            destination: qp.attributes.destination,
            pkey: at.pkey,
            migrated: qp.attributes.migration == Migration::Migrated,
            message_number: at.half.responder.message_number(),
        };
        let (mut done, packets) = (0, mtu.get().packets(payload_of(&whole).1));
        while done < packets {
            let (first, lot) = (done, lot.plus(done));
            let (fate, together) = course.run_from(lot, packets - done, mtu.get().bytes());
            done += together;
            let reply = part(whole, first..done);
            let (payload, length) = payload_of(&reply);
            let record = || {
                let qps = (qp.qpn, answerer.destination);
                let envelope = links.envelope((at.port, course.end.ok()), path, qps);
                Record::new(envelope, (length, mtu.get().bytes()), |own| {
                    let at = Position {
                        first: own.first && first == 0,
                        last: own.last && done == packets,
                    };
                    Headers::of_reply(&reply, &answerer, at)
                })
            };
            pass.draft((&course, fate), record, payload).unwrap_or_default().commit();

            // An ACK that waited behind others' data would make its requester time out.
            let traffic = Traffic::of_reply(&reply, path.global.get());
            let time = course.launch(lot, fate, traffic, (length > 0).then_some(now));
            course.count(fate, traffic);
            if let Some(fault) = course.explain(fate).or(astray) {
                sender.note_loss(fault);
            } else if time == 0 && fate.detour == 0 && !self.line.has_queue(Direction::Homeward) {
                self.replies.push(reply);
            } else if let Some((reply, payload)) = pass.carrying_its_data(reply) {
                let due = now.saturating_add(time).saturating_add(fate.detour);
                let (packet, is_astray) = (Packet::Reply(reply), fate.detour > 0);
                self.line.push(due, Flight { packet, payload, is_astray });
            }
        }
    }
}

impl Pass<'_> {
    /// The responder's memory may have changed, or be gone, by the time that the reply arrives.
    /// `None` if it cannot be read just now, which loses the reply.
    fn carrying_its_data(&self, reply: Reply) -> Option<(Reply, Vec<u8>)> {
        let Reply::ReadData { psn, mtu, last, .. } = reply else {
            return Some((reply, Vec::new()));
        };
        let (payload, length) = payload_of(&reply);
        match self.gather(payload, length as usize) {
            Ok(data) => {
                let (owner, extent) = (self.engine.me, extent_of(&data));
                Some((Reply::ReadData { psn, mtu, owner, extent, last }, data))
            }
            Err(DmaError::BadSource) => Some((Reply::Nak(psn, Nak::RemoteAccess), Vec::new())),
            Err(_) => None,
        }
    }
}
