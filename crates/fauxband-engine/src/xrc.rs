//! XRC (annex A14): each packet names an SRQ, whose PD and CQ then stand in for the QP's own.
//!
//! The SRQ may be another process's, and may be destroyed while the QP is in use.

use crate::Pass;
use crate::delivery::Arrived;
use crate::layout::receive::{ReceiveHalf, Tenancy};
use crate::receive::Receiver;
use fauxband_transport::context::{QpContext, Slot, SrqContext};
use fauxband_transport::fault::Fault;
use fauxband_transport::packet::{Payload, Reply};
use fauxband_transport::responder::{Delivery, Undelivered};
use std::sync::atomic::Ordering::SeqCst;

impl Tenancy {
    pub fn current(&self) -> Option<u32> {
        Some(self.0.load(SeqCst)).filter(|count| count % 2 == 1)
    }

    /// For the daemon only.
    pub fn advance(&self) {
        self.0.fetch_add(1, SeqCst);
    }
}

#[derive(Clone, Copy)]
struct Named {
    slot: Slot,
    tenancy: u32,
    context: SrqContext,
}

impl Pass<'_> {
    fn find_xrc_srq(&self, qp: &QpContext, number: u32) -> Result<Named, Fault> {
        let missing = Fault::NoSuchSrq(number);
        let slot = SrqContext::slot_of(number);
        let shared = self.tables.srqs.get(slot as usize).ok_or(missing)?;
        let tenancy = shared.tenancy.current().ok_or(missing)?;
        let context = shared.queue.peek().context;
        if shared.tenancy.current() != Some(tenancy)
            || context.xrc.adapter != qp.adapter
            || self.tables.thread_of(context.ring.start.owner).is_none()
        {
            return Err(missing);
        } else if context.xrc.domain != qp.xrc_domain {
            let (theirs, ours) = (context.xrc.domain, qp.xrc_domain);
            return Err(Fault::SrqOfOtherDomain { srq: number, theirs, ours });
        }
        Ok(Named { slot, tenancy, context })
    }

    #[cold]
    pub(crate) fn receive_by_xrc(
        &self,
        slot: Slot,
        half: &mut ReceiveHalf,
        arrived @ (_, arrival, request): Arrived<'_>,
        payload: Payload<'_>,
    ) -> Result<Option<Reply>, Undelivered> {
        let named = self.find_xrc_srq(&half.context, request.selector as u32);
        let in_sequence = request.psn == half.responder.expected_psn();
        let refusal = in_sequence.then(|| named.and_then(|srq| bind(half, srq)).err()).flatten();
        // A read that is asked for again needs its own SRQ's PD, and must leave the binding alone.
        let pd = named.map_or(half.context.pd, |srq| srq.context.pd);
        let qp = &QpContext { pd, ..half.context };
        let delivery = Delivery { qp, arrival, request, payload };
        let (queue, arrived) = (&mut half.queue, Some(arrived));
        let mut receiver = Receiver { pass: self, slot, qp, queue, arrived };
        match refusal {
            None => receiver.run(&mut half.responder, &delivery),
            Some(fault) => half.responder.refuse(&delivery, fault, &mut receiver),
        }
    }
}

/// Makes the responder's context that of a QP with this SRQ. So a receive is claimed, completed,
/// flushed and recovered as any other.
fn bind(half: &mut ReceiveHalf, srq: Named) -> Result<(), Fault> {
    let ReceiveHalf { queue, context: qp, .. } = half;
    if queue.holding.get() {
        let is_same = (qp.srq, queue.tenancy) == (srq.slot, srq.tenancy);
        return if is_same { Ok(()) } else { Err(Fault::OpcodeSequence) };
    }
    let SrqContext { pd, xrc, .. } = srq.context;
    (qp.srq, qp.pd, qp.receive_cq, qp.user_index) = (srq.slot, pd, xrc.cq, xrc.user_index);
    queue.tenancy = srq.tenancy;
    Ok(())
}

impl Receiver<'_> {
    /// Whether the XRC SRQ that it is bound to has been destroyed, and with it any receive that it
    /// holds. Destroying one waits only for its own lock and its CQ's, so this is asked under them.
    #[inline]
    pub(crate) fn has_lost_srq(&self) -> bool {
        self.queue.tenancy != 0
            && self.pass.tables.srq(self.qp.srq).tenancy.current() != Some(self.queue.tenancy)
    }
}
