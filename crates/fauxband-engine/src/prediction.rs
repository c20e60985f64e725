//! Header prediction, as in TCP: a plain RC request that is like the last one skips the checks whose
//! outcome cannot have changed, those of its route, of the two QPs' addresses and of its keys' PDs.
//!
//! The responder is the usual one. Whatever it does not accept has had no effect, and is sent again
//! the usual way, which finds the cause and reports it.

use crate::adapters::in_format;
use crate::delivery::{Departure, Destination};
use crate::dma::SEGMENT;
use crate::layout::receive::ReceiveHalf;
use crate::layout::send::{Prediction, SendHalf};
use crate::mr::Translated;
use crate::receive::Receiver;
use crate::{Engine, Pass};
use fauxband_link::Heading;
use fauxband_transport::Busy;
use fauxband_transport::context::{QpContext, Slot};
use fauxband_transport::keys::Domain;
use fauxband_transport::migration::Migration;
use fauxband_transport::packet::{Arrival, Buffers, Operation, Payload, Reply, Request, Trailer};
use fauxband_transport::responder::Delivery;
use fauxband_transport::traffic::Traffic;
use fauxband_transport::work::{Completion, PlainData, PlainRequest, PlainRoom, Sent, Verb};
use fauxband_wire::ib::Psn;
use fauxband_wire::memory::Extent;
use fauxband_wire::verbs::{Access, QpState, Service, Status};
use std::sync::atomic::Ordering::Relaxed;

impl Engine {
    /// `None` unless it has done all that is posted to this QP.
    #[inline(never)]
    pub(crate) fn serve_as_predicted(&self, slot: Slot) -> Option<()> {
        let (pass, tables) = (&Pass::new(self), &self.tables);
        let shared = tables.qp(slot);
        let mut half = shared.send.0.try_lock(self.me)?;
        let SendHalf { requester, seen, is_late, prediction, flow, context: qp, .. } = &mut *half;
        let has_faults = tables.injections().for_sends() != 0 || tables.links.is_watched();
        if !prediction.is_valid.get() || has_faults || is_late.get() || flow.has_line.get() {
            return None;
        }
        let posted = in_format!(qp, sends_posted(pass, qp)).ok()?;
        let left = |index: u16| posted.wrapping_sub(index);
        if u32::from(left(requester.oldest())) > qp.send_ring.entries {
            return None;
        }
        while requester.oldest() != posted {
            let (index, psn, room) =
                (requester.oldest(), requester.idle_at()?, &mut [0; size_of::<PlainRoom>()]);
            let request = &in_format!(qp, fetch_plain(pass, qp, index, room)).ok()??;
            let may_send = shared.state() == Some(QpState::Rts)
                && prediction.generation == tables.links.generation();
            if !may_send || request.entries > left(index) {
                return None;
            }
            let length = Message { pass, slot, qp, prediction, request, psn }.carry_out()?;
            let sent = Completion::Sent(Sent {
                index,
                opcode: request.opcode,
                length,
                status: Status::Success,
            });
            let is_complete = !request.signalled || pass.complete(slot, qp, sent).is_ok();
            requester.skip(request, qp.attributes.mtu.get().packets(length), is_complete);
        }
        *seen = posted;
        // A full CQ fails the QP, which then has its receives to flush.
        (shared.state() == Some(QpState::Rts)).then_some(())
    }
}

impl Pass<'_> {
    #[inline(always)]
    fn complete(&self, slot: Slot, qp: &QpContext, sent: Completion<'_>) -> Result<(), Busy> {
        self.completer(qp.send_cq, slot, qp)?.push(sent)
    }

    /// After a request has been answered. `generation` is that of the links before it left.
    #[inline(never)]
    pub(crate) fn predict(
        &self,
        from: &QpContext,
        (departure, at): (&Departure, &Destination),
        generation: u64,
    ) -> Prediction {
        let (links, own, theirs) =
            (&self.tables.links, &from.attributes, &at.half.context.attributes);
        let payload = own.mtu.get().bytes();
        let is_steady = from.service == Service::Rc
            && own.mtu == theirs.mtu
            && own.migration == Migration::Migrated
            && theirs.migration == Migration::Migrated
            && links.holds(
                &departure.trails.outward,
                departure.port,
                &Heading { payload, ..departure.heading },
            )
            && links.holds(&departure.trails.homeward, at.port, &Self::way_back(at, payload));
        Prediction {
            generation,
            peer: at.slot,
            modifications: self.tables.qp(at.slot).modifications.load(Relaxed),
            slid: at.arrival.slid,
            service_level: at.arrival.service_level,
            path_bits: at.arrival.path_bits,
            is_valid: is_steady.into(),
            ..Prediction::default()
        }
    }
}

struct Message<'a> {
    pass: &'a Pass<'a>,
    slot: Slot,
    qp: &'a QpContext,
    prediction: &'a mut Prediction,
    request: &'a PlainRequest<'a>,
    psn: Psn,
}

impl Message<'_> {
    /// Returns its length.
    #[inline(always)]
    fn carry_out(mut self) -> Option<u32> {
        let (mr, verb) = (self.pass.mr, self.request.verb);
        let is_read = matches!(verb, Verb::Read(_));
        let extents;
        let (payload, total) = match self.request.data {
            PlainData::Inline(bytes) if !is_read => (Payload::Inline(bytes), bytes.len() as u32),
            PlainData::Buffer(sge) if (1..=SEGMENT).contains(&sge.length) => {
                let (local, asked) =
                    (&mut self.prediction.local, Extent::new(sge.address, sge.length.into()));
                let access = if is_read { Access::LOCAL_WRITE } else { Access::empty() };
                extents = [mr.translate(local, sge.key, Domain::of(self.qp), asked, access)?];
                (Payload::Memory(Buffers { owner: local.owner, extents: &extents }), sge.length)
            }
            _ => return None,
        };
        // Each is its own copy of the responder, in which the compiler knows the operation.
        match (verb, payload) {
            (Verb::Write(remote, None), _) => {
                self.deliver(Operation::Write { remote, total, immediate: None }, total, payload)?
            }
            (Verb::Write(remote, immediate @ Some(_)), _) => {
                self.deliver(Operation::Write { remote, total, immediate }, total, payload)?
            }
            (Verb::Send(trailer @ (Trailer::None | Trailer::Immediate(_))), _) => {
                self.deliver(Operation::Send(trailer), total, payload)?
            }
            (Verb::Read(remote), Payload::Memory(target))
                if total > self.qp.scatter_responses.into() =>
            {
                let reply =
                    self.deliver(Operation::Read { remote, total }, 0, Payload::Inline(&[]))?;
                let Reply::ReadData { extent, .. } = reply else { return None };
                let source = Buffers { owner: self.prediction.remote.owner, extents: &[extent] };
                // If this fails, the responder repeats its answer.
                mr.copy(Payload::Memory(source), target, false).ok().map(|()| reply)?
            }
            _ => return None,
        };
        Some(total)
    }

    #[inline(always)]
    fn deliver(
        &mut self,
        operation: Operation,
        length: u32,
        payload: Payload<'_>,
    ) -> Option<Reply> {
        let (pass, from, prediction) = (self.pass, self.qp, &mut *self.prediction);
        let (tables, peer) = (pass.tables, pass.tables.qp(prediction.peer));
        let mut half = peer.receive.0.try_lock(pass.engine.me)?;
        let is_the_same = peer.modifications.load(Relaxed) == prediction.modifications
            && peer.state().is_some_and(|state| state.receives())
            && tables.thread_of(peer.owner()).is_some();
        if !is_the_same {
            return None;
        }
        let request = &Request {
            service: Service::Rc,
            destination: from.attributes.destination,
            source: from.qpn,
            qkey: 0,
            selector: 0,
            psn: self.psn,
            mtu: from.attributes.mtu.get(),
            length,
            first: true,
            last: true,
            solicited: self.request.solicited,
            migrated: true,
            operation,
        };
        let Prediction { slid, service_level, path_bits, .. } = *prediction;
        let arrival = &Arrival { slid, service_level, path_bits, grh: None };
        let ReceiveHalf { queue, responder, context: qp } = &mut *half;
        let delivery = &Delivery { qp, arrival, request, payload };
        let traffic = Traffic::of_request(request, from.attributes.path.global.get());
        let reply = match operation {
            Operation::Write { remote, total, immediate: None }
            | Operation::Read { remote, total } => {
                let (domain, asked) = (Domain::of(qp), Extent::new(remote.address, total.into()));
                pass.mr.translate(
                    &mut prediction.remote,
                    remote.key,
                    domain,
                    asked,
                    Access::empty(),
                )?;
                responder.accept_in_sequence(
                    delivery,
                    &mut Translated { mr: pass.mr, domain, translation: &prediction.remote },
                )
            }
            _ => {
                // Only a datagram's refusal needs the port.
                let arrived = Some((0, arrival, request));
                responder.accept_in_sequence(
                    delivery,
                    &mut Receiver { pass, slot: prediction.peer, qp, queue, arrived },
                )
            }
        }?;
        queue.commit(responder);
        let trails = &tables.links.trails[self.slot as usize];
        trails.outward.add(traffic);
        trails.homeward.add(Traffic::of_reply(&reply, qp.attributes.path.global.get()));
        Some(reply)
    }
}
