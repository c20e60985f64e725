//! Receive queues, own and shared, and the surroundings in which a responder runs.
//!
//! The process that runs a responder is usually not its owner, and may be killed at any
//! instruction. So a receive is claimed and completed in steps that `control::recovery` can finish
//! or undo.

use crate::adapters::in_format;
use crate::dc::Connection;
use crate::delivery::Arrived;
use crate::mr::reaches_memory_by_pass;
use crate::outbox::Logged;
use crate::read_ahead::ReadAhead;
use crate::{Notice, Pass};
use fauxband_link::Violation;
use fauxband_transport::Busy;
use fauxband_transport::context::{QpContext, Slot, SrqContext};
use fauxband_transport::counters::QCounter;
use fauxband_transport::fault::{Consequence, Fault};
use fauxband_transport::keys::Denial;
use fauxband_transport::packet::{Atomic, DmaError, Payload};
use fauxband_transport::responder::{Environment, Failure, Responder};
use fauxband_transport::work::{Completion, Received, SgeList};
use fauxband_wire::memory::ProcessId;
use fauxband_wire::verbs::{AsyncEvent, ObjectKind, QpState, Service, Status};
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::compiler_fence;
use zerocopy::FromZeros;

#[derive(Clone, Copy, Default, FromZeros)]
#[repr(C)]
pub struct ReceiveHalf {
    pub queue: ReceiveQueue,
    pub responder: Responder,
    pub context: QpContext,
}

#[derive(Clone, Copy, Default, FromZeros)]
#[repr(C)]
pub struct ReceiveQueue {
    /// Of the QP's own ring.
    pub consumed: u16,
    /// As last read: the program's cache line is touched only when these have run out.
    posted: u16,
    /// An entry of the SRQ has been claimed, and not completed.
    pub holding: bool,
    held_index: u16,
    /// The SRQ's position before that claim.
    pub held_from: SrqPosition,
    /// A completion is being written at `completing_at`, after which `consumed` is to be this.
    pub completing: bool,
    pub consumed_after: u16,
    pub completing_at: u32,
    /// The status of the current receive, until its error completion is written.
    pub failure: Status,
    pub established: bool,
    drained: bool,
    /// Of the XRC SRQ that it is bound to, or 0.
    pub tenancy: u32,
    pub connection: Connection,
    logged: Logged,
    ahead: ReadAhead,
}

impl ReceiveQueue {
    /// For one whose SRQ or CQ is gone.
    pub fn forget_receive(&mut self) {
        (self.holding, self.failure) = (false, Status::Success);
    }

    pub fn finish_completion(&mut self) {
        (self.consumed, self.holding, self.failure) = (self.consumed_after, false, Status::Success);
        compiler_fence(SeqCst);
        self.completing = false;
    }
}

/// How many entries have been claimed, above the index of the next. One word, so that it changes
/// in one step.
#[derive(Clone, Copy, Default, PartialEq, Eq, FromZeros)]
#[repr(transparent)]
pub struct SrqPosition(u32);

impl SrqPosition {
    pub fn claimed(self) -> u16 {
        (self.0 >> 16) as u16
    }
}

#[derive(Clone, Copy, Default, FromZeros)]
#[repr(C)]
pub struct Srq {
    pub position: SrqPosition,
    pub context: SrqContext,
}

/// A QP's receive side, while its lock is held.
pub struct Receiver<'a> {
    pub pass: &'a Pass<'a>,
    pub slot: Slot,
    pub qp: &'a QpContext,
    pub queue: &'a mut ReceiveQueue,
    pub arrived: Option<Arrived<'a>>,
}

reaches_memory_by_pass!(Receiver<'_>);

impl Receiver<'_> {
    #[inline(always)]
    fn has_own_receive(&mut self) -> Result<bool, Denial> {
        if self.queue.posted == self.queue.consumed {
            let posted = in_format!(self.qp, receives_posted(self.pass, self.qp))?;
            if u32::from(posted.wrapping_sub(self.queue.consumed)) > self.qp.receive_ring.entries {
                return Err(Fault::QueueBroken.into());
            }
            self.queue.posted = posted;
        }
        Ok(self.queue.posted != self.queue.consumed)
    }

    fn shared_receive(&mut self, buffers: &mut SgeList) -> Result<Option<u32>, Denial> {
        let pass = self.pass;
        let shared = &pass.tables.srqs[self.qp.srq as usize];
        if self.queue.holding {
            let (srq, index) = (shared.queue.peek().context, self.queue.held_index);
            in_format!(srq, fetch_shared_receive(pass, &srq, index, buffers))?;
            return Ok(Some(srq.pd));
        }
        let mut srq = pass.lock(&shared.queue)?;
        // Destroying a QP waits only for this lock, so whether it exists is checked under it.
        pass.tables.qps[self.slot as usize].state().filter(|_| !self.has_lost_srq()).ok_or(Busy)?;
        let (claimed, linked) = (srq.position.claimed(), srq.position.0 as u16);
        let posted = match srq.context.lacks_record {
            false => in_format!(srq.context, shared_receives_posted(pass, &srq.context))?,
            true => shared.counted.load(Acquire) as u16,
        };
        let Some(left) = posted.wrapping_sub(claimed).checked_sub(1) else { return Ok(None) };
        let index =
            in_format!(srq.context, next_shared_receive(pass, &srq.context, claimed, linked))?;
        let next =
            in_format!(srq.context, fetch_shared_receive(pass, &srq.context, index, buffers))?;

        (self.queue.held_index, self.queue.held_from) = (index, srq.position);
        compiler_fence(SeqCst);
        self.queue.holding = true;
        compiler_fence(SeqCst);
        srq.position = SrqPosition(u32::from(claimed.wrapping_add(1)) << 16 | u32::from(next));

        let limit = shared.limit.load(Relaxed);
        if u32::from(left) < limit {
            pass.notify(Notice::Event(ObjectKind::Srq, self.qp.srq, AsyncEvent::SrqLimitReached));
            _ = shared.limit.compare_exchange(limit, 0, Relaxed, Relaxed);
        }
        Ok(Some(srq.context.pd))
    }

    #[inline(always)]
    fn finish(&mut self, received: Result<&Received<'_>, Status>) -> Result<(), Busy> {
        let mut completer = self.pass.completer(self.qp.receive_cq, self.slot, self.qp)?;
        if self.has_lost_srq() {
            self.queue.forget_receive();
            return Err(Busy);
        }
        let queue = &mut *self.queue;
        let index = if self.qp.has_srq { queue.held_index } else { queue.consumed };
        queue.completing_at = completer.cq.produced;
        queue.consumed_after = queue.consumed.wrapping_add(1);
        compiler_fence(SeqCst);
        queue.completing = true;
        compiler_fence(SeqCst);
        let pushed = completer.push(match received {
            Ok(received) => Completion::Received(index, received),
            Err(status) => Completion::ReceiveFailed(index, status),
        });
        match pushed {
            Ok(()) => queue.finish_completion(),
            Err(Busy) => queue.completing = false,
        }
        pushed
    }

    /// Completes the current receive with its own error, or else with `status`.
    pub fn finish_in_error(&mut self, status: Status) -> Result<(), Busy> {
        let failure = self.queue.failure;
        let status = if failure == Status::Success { status } else { failure };
        self.finish(Err(status))?;
        QCounter::of_failed_receive(status).for_each(|counter| self.count(counter, 1));
        Ok(())
    }

    /// Completes the receives of a QP that is in the error state.
    #[cold]
    pub fn flush(&mut self) -> Result<(), Busy> {
        let is_held = self.pass.tables.qps[self.slot as usize].is_flush_held();
        loop {
            if is_held && self.queue.failure == Status::Success {
                return Ok(());
            }
            let has_receive = match self.qp.has_srq {
                true => Ok(self.queue.holding),
                // What a DC initiator's half has counted are its targets' receives.
                false if self.qp.service == Service::Dci => Ok(false),
                false => self.has_own_receive(),
            };
            match has_receive {
                Ok(true) => {
                    if self.queue.failure == Status::Success {
                        let flushed = Consequence::ReceiveFailed(Status::Flushed);
                        self.pass.log_flush((self.slot, self.qp), &mut self.queue.logged, flushed);
                    }
                    self.finish_in_error(Status::Flushed)?
                }
                Ok(false) | Err(Denial::Fault(_)) => break,
                Err(Denial::Busy) => return Err(Busy),
            }
        }
        if self.qp.has_srq && !self.queue.drained && self.qp.service != Service::Dct {
            self.pass.notify(Notice::Event(ObjectKind::Qp, self.slot, AsyncEvent::LastWqeReached));
            self.queue.drained = true;
        }
        Ok(())
    }
}

impl Environment for Receiver<'_> {
    #[inline(always)]
    fn receive(&mut self, buffers: &mut SgeList) -> Result<Option<u32>, Denial> {
        if self.qp.has_srq {
            return self.shared_receive(buffers);
        }
        if !self.has_own_receive()? {
            return Ok(None);
        }
        let ReceiveQueue { ahead, consumed, posted, .. } = self.queue;
        match ahead.entry(self.pass, &self.qp.receive_ring, *consumed, *posted)? {
            Some(entry) => in_format!(self.qp, fetch_receive(&entry, self.qp, *consumed, buffers))?,
            None => in_format!(self.qp, fetch_receive(self.pass, self.qp, *consumed, buffers))?,
        }
        Ok(Some(self.qp.pd))
    }

    #[inline(always)]
    fn complete(&mut self, received: &Received<'_>) -> Result<(), Busy> {
        self.finish(Ok(received))
    }

    fn atomic(&mut self, owner: ProcessId, address: u64, atomic: Atomic) -> Result<u64, DmaError> {
        self.pass.mr.atomic(self.qp.adapter, owner, address, atomic)
    }

    #[cold]
    fn fail(&mut self, failure: Failure, fault: Fault) {
        let (pass, slot) = (self.pass, self.slot);
        let shared = &pass.tables.qps[slot as usize];
        if fault == Fault::QueueBroken {
            return pass.fail_fatally(slot, self.qp, fault);
        }
        if self.qp.service == Service::Dct {
            return self.fail_connection(failure, fault);
        }
        if !shared.enter(QpState::Error) {
            return;
        }
        match failure {
            Failure::Receive(status) => {
                self.queue.failure = status;
                shared.hold_flush(self.qp.defers_flush);
                pass.log(slot, self.qp, Consequence::ReceiveFailed(status), fault);
            }
            Failure::Event(event) => {
                pass.log(slot, self.qp, Consequence::RequestRefused, fault);
                pass.notify(Notice::Event(ObjectKind::Qp, slot, event));
            }
        }
        // Its owner flushes the send queue, and the receives if the CQ is held now.
        _ = self.flush();
        pass.tables.process(shared.owner()).request_scan();
    }

    fn count(&mut self, counter: QCounter, amount: u32) {
        self.pass.count(self.slot, counter, amount);
    }

    #[cold]
    fn dropped(&mut self, fault: Fault) {
        if let (Fault::Qkey { got, .. }, Some(arrived)) = (fault, self.arrived) {
            self.pass.count_bad_key(Violation::Qkey, got, arrived);
        }
        if self.queue.logged.is_news(&fault) {
            self.pass.log(self.slot, self.qp, Consequence::ArrivalDropped, fault);
        }
    }
}
