//! How packets travel while a link fault or a capture is in force.
//!
//! The requester and the responder are the usual ones. A packet still stands for a run of MTU
//! packets and moves in one copy, but the run is cut short where the next one's fate differs. What
//! takes time waits in the QP's [`Line`].

mod answers;
mod capture;
mod flow;
mod line;

pub use line::Lines;

use crate::dma::SEGMENT;
use crate::layout::send::Flow;
use crate::send::Sender;
use capture::Drafts;
use fauxband_link::{Lot, Record};
use fauxband_transport::Busy;
use fauxband_transport::context::{Path, Slot};
use fauxband_transport::fault::Fault;
use fauxband_transport::headers::Headers;
use fauxband_transport::keys::Denial;
use fauxband_transport::packet::{DmaError, Operation, Payload, Reply, Request};
use fauxband_transport::requester::{Environment, Requester, Scratch, Transmitted, Wait};
use fauxband_transport::responder::Undelivered;
use fauxband_transport::traffic::Traffic;
use fauxband_wire::verbs::QpState;
use line::{Direction, Flight, Line, Packet};

/// Why the requester was told that the link is busy.
#[derive(Clone, Copy)]
enum Pause {
    /// It is to offer a shorter run.
    Cut,
    Until(u64),
}

/// What one stay in the data path keeps of a sender's link.
pub struct Wire {
    flow: Flow,
    line: Line,
    /// Those that took no time. They may name the responder's memory, so they are never kept.
    replies: Vec<Reply>,
    pause: Option<Pause>,
}

impl Sender<'_> {
    #[cold]
    #[inline(never)]
    pub(crate) fn serve_on_wire(
        &mut self,
        (requester, flow): (&mut Requester, &mut Flow),
        scratch: &mut Scratch,
    ) -> Result<Wait, Busy> {
        let engine = self.pass.engine;
        let line = if flow.has_line.get() { engine.lines.take(self.slot) } else { Line::default() };
        self.wire = Some(Box::new(Wire { flow: *flow, line, replies: Vec::new(), pause: None }));
        let outcome = self.exchange(requester, scratch);

        let Some(wire) = self.wire.take() else { return outcome };
        let arrival = wire.line.next_arrival().filter(|_| self.state() == QpState::Rts);
        if arrival.is_some() {
            if !flow.has_line.get() {
                engine.lines.sweep(|qp| engine.own_qp_state(qp) == Some(QpState::Rts));
            }
            engine.lines.put(self.slot, wire.line);
        }
        *flow = wire.flow;
        flow.has_line = arrival.is_some().into();
        Ok(match outcome? {
            Wait::Until(deadline) => Wait::Until(arrival.map_or(deadline, |it| it.min(deadline))),
            Wait::Forever => arrival.map_or(Wait::Forever, Wait::Until),
        })
    }

    fn exchange(&mut self, requester: &mut Requester, scratch: &mut Scratch) -> Result<Wait, Busy> {
        loop {
            self.with_wire(|wire, sender| wire.land(sender, requester, scratch)).transpose()?;
            let outcome = requester.run(self.qp, self.posted, scratch, self);
            let Some(wire) = &mut self.wire else { return outcome };
            match wire.pause.take() {
                _ if !wire.replies.is_empty() => {}
                Some(Pause::Cut) => {}
                Some(Pause::Until(time)) => return Ok(Wait::Until(time)),
                None => return outcome,
            }
        }
    }

    fn with_wire<T>(&mut self, work: impl FnOnce(&mut Wire, &mut Self) -> T) -> Option<T> {
        let mut wire = self.wire.take()?;
        let result = work(&mut wire, self);
        self.wire = Some(wire);
        Some(result)
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn transmit_on_wire(
        &mut self,
        path: &Path,
        request: &Request,
        payload: Payload<'_>,
    ) -> Transmitted {
        self.segment = SEGMENT;
        match self.with_wire(|wire, sender| wire.send(sender, path, request, payload)) {
            Some(Ok(sent)) => sent,
            Some(Err(Undelivered::BadPayload)) => Transmitted::BadPayload,
            _ => Transmitted::Busy,
        }
    }
}

impl crate::Engine {
    /// Lets the UC and UD packets that are on a slow link arrive, before something that may end
    /// their QP. They have left the card, and a program need not have waited for a completion.
    pub fn land_unreliable_packets(&self, wait_and_serve: impl Fn(Slot, u64)) {
        let awaited = self.lines.unreliable().clone();
        awaited.iter().for_each(|(&slot, &due)| wait_and_serve(slot, due));
        self.lines.unreliable().retain(|slot, due| awaited.get(slot) != Some(due));
    }
}

/// For a payload that could not be read.
fn unsent(error: DmaError) -> Undelivered {
    if error == DmaError::Busy { Undelivered::Busy } else { Undelivered::BadPayload }
}

impl Wire {
    fn pause(&mut self, pause: Pause) -> Result<Transmitted, Undelivered> {
        self.pause = Some(pause);
        Err(Undelivered::Busy)
    }

    /// Sends a run of packets that have one fate, or does nothing at all.
    fn send(
        &mut self,
        sender: &mut Sender<'_>,
        path: &Path,
        request: &Request,
        payload: Payload<'_>,
    ) -> Result<Transmitted, Undelivered> {
        if !self.replies.is_empty() {
            return Err(Undelivered::Busy);
        }
        let (pass, links) = (sender.pass, &sender.pass.tables.links);
        let from = match pass.depart(sender.slot, sender.qp, path, request) {
            Ok(departure) => departure,
            Err(fault) => {
                sender.note_loss(fault);
                return Ok(self.sent(sender, request));
            }
        };
        let (flow, lot) = self.flow.after(from.port, request);
        let course = match path.dlid.multicast_index() {
            None => links.course(from.port, &from.heading, lot),
            Some(_) => links.course_to_group(from.port, &from.heading, lot),
        };
        let (mtu, packets) = (request.mtu.bytes(), request.mtu.packets(request.length));
        let most = self.flow.repeats_from(request.psn).map_or(packets, |old| old.min(packets));
        let (fate, together) = course.run_from(lot, most, mtu);
        let now = sender.now();
        let opens_at = course.opens_at(matches!(request.operation, Operation::Read { .. }));
        if opens_at > now {
            return self.pause(Pause::Until(opens_at));
        } else if let Some(room_at) = self.line.next_arrival().filter(|_| self.line.is_full()) {
            return self.pause(Pause::Until(room_at));
        } else if together < packets {
            sender.segment = together * mtu;
            return self.pause(Pause::Cut);
        }

        let record = || {
            let qps = (request.source, request.destination);
            let envelope = links.envelope((from.port, course.end.ok()), path, qps);
            let pkey = from.heading.pkey.unwrap_or_default();
            Record::new(envelope, (request.length, mtu), |at| {
                Headers::of_request(request, pkey, at)
            })
        };
        let drafts = pass.draft((&course, fate), record, payload).map_err(unsent)?;
        let traffic = Traffic::of_request(request, path.global.get());
        if let Some(fault) = course.explain(fate) {
            drafts.commit();
            course.launch(lot, fate, traffic, Some(now));
            course.count(fate, traffic);
            sender.note_loss(fault);
        } else if course.is_slow() || fate.detour > 0 || self.line.has_queue(Direction::Outward) {
            let payload = pass.gather(payload, request.length as usize).map_err(unsent)?;
            drafts.commit();
            let time = course.launch(lot, fate, traffic, Some(now)).saturating_add(fate.detour);
            let (packet, is_astray) = (Packet::Request(*path, *request, lot), fate.detour > 0);
            self.line.push(now.saturating_add(time), Flight { packet, payload, is_astray });
        } else {
            self.arrive(sender, (path, request, payload), (lot, now), drafts)?;
        }
        self.flow = flow;
        Ok(self.sent(sender, request))
    }

    /// An unreliable send completes only when nothing of its QP is on its way any more. Otherwise a
    /// program that exits on the completion would take its last packets with it.
    fn sent(&mut self, sender: &Sender<'_>, request: &Request) -> Transmitted {
        let arrival = self.line.last_arrival().filter(|_| !request.service.is_reliable());
        let Some(due) = arrival else { return Transmitted::Sent };
        sender.pass.engine.lines.unreliable().insert(sender.slot, due);
        let last = request.psn.plus(request.mtu.packets(request.length) - 1);
        let packet = Packet::Reply(Reply::Ack(last));
        self.line.push(due, Flight { packet, payload: Vec::new(), is_astray: false });
        Transmitted::Leaving
    }

    /// Hands a request to its responder at the time `now`, and sends the answer on its way.
    fn arrive(
        &mut self,
        sender: &mut Sender<'_>,
        (path, request, payload): (&Path, &Request, Payload<'_>),
        (lot, now): (Lot, u64),
        drafts: Drafts,
    ) -> Result<(), Undelivered> {
        let (pass, own) = (sender.pass, (sender.slot, sender.qp));
        if path.dlid.multicast_index().is_some() {
            match pass.deliver_to_group(own, path, (request, payload, Some(lot)), sender.multicast)
            {
                Ok(Transmitted::Busy) => return Err(Undelivered::Busy),
                Ok(Transmitted::BadPayload) => return Err(Undelivered::BadPayload),
                Ok(_) => {}
                Err(fault) => sender.note_loss(fault),
            }
            drafts.commit();
            return Ok(());
        }
        let Ok(from) = pass.depart(own.0, own.1, path, request) else { return Ok(()) };
        match pass.reach(&from, path, request) {
            Ok(mut at) => {
                let reply = match pass.run_responder(&mut at, own.1, request, payload) {
                    Err(Undelivered::Gone) => {
                        sender.note_loss(Fault::PeerGone {
                            lid: path.dlid,
                            qpn: request.destination,
                        });
                        None
                    }
                    outcome => outcome?,
                };
                drafts.commit();
                if let Some(reply) = reply {
                    let last = lot.plus(request.mtu.packets(request.length) - 1);
                    self.answer(sender, &at, reply, (last.turned(), now));
                }
            }
            Err(Denial::Busy) => return Err(Undelivered::Busy),
            Err(Denial::Fault(fault)) => {
                drafts.commit();
                sender.note_loss(fault);
            }
        }
        pass.count_outward(&from, Traffic::of_request(request, path.global.get()));
        Ok(())
    }

    /// Brings about all that is due.
    fn land(
        &mut self,
        sender: &mut Sender<'_>,
        requester: &mut Requester,
        scratch: &mut Scratch,
    ) -> Result<(), Busy> {
        let now = if self.line.is_empty() { 0 } else { sender.now() };
        loop {
            let mut taken = Ok(());
            for reply in self.replies.drain(..) {
                taken = taken.and(requester.receive(sender.qp, reply, scratch, sender));
            }
            taken?;
            let is_due = |_: &_| sender.state() == QpState::Rts;
            let Some((due, flight)) = self.line.pop(now).filter(is_due) else { return Ok(()) };
            match flight.packet {
                Packet::Reply(reply) => requester.receive(sender.qp, reply, scratch, sender)?,
                Packet::Request(path, request, lot) => {
                    let packet = (&path, &request, Payload::Inline(&flight.payload));
                    if self.arrive(sender, packet, (lot, due), Drafts::default()).is_err() {
                        self.line.put_back(due, flight);
                        return Err(Busy);
                    }
                }
            }
        }
    }
}
