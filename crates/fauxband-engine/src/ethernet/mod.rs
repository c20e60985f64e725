//! Raw Ethernet queues: from a send queue, through the switches and each adapter's rules, into
//! receive queues.
//!
//! Rules look into a frame and several queues may get it, so unlike a packet's payload it is first
//! copied out of the sender's buffers.

mod backlog;
mod delivery;
mod rules;
mod way;

use crate::Pass;
use crate::adapters::in_format;
use crate::layout::ethernet::FrameQueue;
use crate::layout::send::{Losses, SendHalf};
use crate::mr::reaches_memory_by_pass;
use fauxband_transport::Busy;
use fauxband_transport::context::{QpContext, Slot};
use fauxband_transport::counters::QCounter;
use fauxband_transport::ethernet::{self, Frame, HEADER_BYTES, LONGEST_FRAME};
use fauxband_transport::fault::{Consequence, Fault};
use fauxband_transport::keys::{Denial, Domain, Resolved};
use fauxband_transport::packet::{DmaError, Payload};
use fauxband_transport::requester::Wait;
use fauxband_transport::work::{Completion, Sent, Verb, WorkRequest};
use fauxband_wire::memory::Extent;
use fauxband_wire::verbs::{Access, QpState, Service, Status};

struct FrameSender<'a> {
    pass: &'a Pass<'a>,
    slot: Slot,
    qp: &'a QpContext,
    queue: &'a mut FrameQueue,
    logged: &'a mut Losses,
}

reaches_memory_by_pass!(FrameSender<'_>);

#[inline]
pub(crate) fn is_receive_queue(qp: &QpContext) -> bool {
    qp.service == Service::RawPacket && qp.send_ring.entries == 0
}

impl Pass<'_> {
    /// Serves a raw queue, which either sends or receives.
    #[cold]
    #[inline(never)]
    pub(crate) fn serve_frames(&self, slot: Slot, half: &mut SendHalf) -> Result<Wait, Busy> {
        let SendHalf { frames: queue, seen, logged, context: qp, .. } = half;
        if is_receive_queue(qp) {
            return self.serve_backlog(qp);
        }
        let shared = self.tables.qp(slot);
        let is_read = || matches!(shared.state(), Some(QpState::Rts | QpState::Error));
        if !is_read() {
            return Ok(Wait::Forever);
        }
        let fits =
            |posted: u16| u32::from(posted.wrapping_sub(queue.oldest)) <= qp.send_ring.entries;
        *seen = match in_format!(qp, sends_posted(self, qp)) {
            Ok(posted) if fits(posted) => posted,
            Err(Denial::Busy) => return Err(Busy),
            Ok(_) | Err(Denial::Fault(_)) => {
                self.fail_fatally(slot, qp, Fault::QueueBroken);
                return Ok(Wait::Forever);
            }
        };
        let mut sender = FrameSender { pass: self, slot, qp, queue, logged };
        while sender.queue.oldest != *seen && is_read() {
            sender.serve_oldest(seen.wrapping_sub(sender.queue.oldest))?;
        }
        Ok(Wait::Forever)
    }
}

impl FrameSender<'_> {
    fn serve_oldest(&mut self, entries_posted: u16) -> Result<(), Busy> {
        let (pass, slot, qp, index) = (self.pass, self.slot, self.qp, self.queue.oldest);
        let shared = pass.tables.qp(slot);
        let mut request = WorkRequest::default();
        let mut fetched = in_format!(qp, fetch_send(pass, qp, index, &mut request));
        if fetched == Err(Denial::Busy) {
            return Err(Busy);
        } else if request.entries > entries_posted {
            fetched = Err(Fault::Malformed(request.opcode).into());
        }
        if !self.queue.is_over.get() && shared.state() == Some(QpState::Rts) {
            let fetched = fetched.map_err(|denial| (Status::LocalOperation, denial));
            match fetched.and_then(|()| self.carry_out(&request)) {
                Ok(()) => {}
                Err((_, Denial::Busy)) => return Err(Busy),
                Err((status, Denial::Fault(fault))) => {
                    pass.log(slot, qp, Consequence::SendFailed(status), fault);
                    self.queue.status = status.into();
                    shared.enter(QpState::Error);
                }
            }
            self.queue.is_over = true.into();
        }
        let status =
            if self.queue.is_over.get() { self.queue.status } else { Status::Flushed.into() };
        if request.signalled || status != Status::Success {
            let (opcode, length) = (request.opcode, request.length() as u32);
            let sent = Completion::Sent(Sent { index, opcode, length, status: status.get() });
            pass.completer(qp.send_cq, slot, qp)?.push(sent)?;
        }
        if status != Status::Success {
            QCounter::of_failed_send(status.get()).for_each(|counter| pass.count(slot, counter, 1));
        }
        let oldest = index.wrapping_add(request.entries.clamp(1, entries_posted));
        *self.queue = FrameQueue {
            oldest,
            completed: self.queue.completed.wrapping_add(1),
            ..FrameQueue::default()
        };
        Ok(())
    }

    fn carry_out(&mut self, request: &WorkRequest) -> Result<(), (Status, Denial)> {
        let length = request.length();
        if request.verb == Verb::Nothing {
            return Ok(());
        } else if !(HEADER_BYTES as u64..=LONGEST_FRAME as u64).contains(&length) {
            let fault = Fault::FrameLength { length, limit: LONGEST_FRAME as u32 };
            return Err((Status::LocalLength, fault.into()));
        }
        let mut bytes = self.gather(request).map_err(|denial| (Status::LocalProtection, denial))?;
        ethernet::finish(&mut bytes, request.checksums);
        let frame = (&Frame::parse(&bytes), self.queue.completed);
        match self.pass.transmit_frame(self.qp, frame, &mut self.queue.reached) {
            Ok(()) => {}
            Err(Denial::Busy) => return Err((Status::Success, Denial::Busy)),
            Err(Denial::Fault(fault)) if self.logged.is_news(&fault) => {
                self.pass.log(self.slot, self.qp, Consequence::SentPacketLost, fault);
            }
            Err(Denial::Fault(_)) => {}
        }
        Ok(())
    }

    fn gather(&mut self, request: &WorkRequest) -> Result<Vec<u8>, Denial> {
        let mut bytes = request.inline.to_vec();
        bytes.resize(request.length() as usize, 0);
        let rest = &mut bytes[request.inline.len()..];
        if rest.is_empty() {
            return Ok(bytes);
        }
        let (mut resolved, part) = (Resolved::default(), Extent::new(0, rest.len() as u64));
        resolved.set(self, Domain::of(self.qp), &request.buffers, part, Access::empty())?;
        match self.pass.mr.copy_out(Payload::Memory(resolved.buffers()), rest) {
            Ok(()) => Ok(bytes),
            Err(DmaError::Busy) => Err(Denial::Busy),
            Err(_) => Err(Fault::MemoryGone.into()),
        }
    }
}
