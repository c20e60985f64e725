//! Finishes or undoes what a dead process was in the middle of, and frees its locks.

use super::Control;
use crate::Pass;
use crate::adapters::in_format;
use crate::completion::Cq;
use crate::receive::ReceiveHalf;
use fauxband_shm::{DmaSlot, Guard, Locked};
use fauxband_wire::memory::ProcessId;
use fauxband_wire::verbs::QpState;
use std::sync::atomic::Ordering::SeqCst;

fn inherit<T>(lock: &Locked<T>, dead: ProcessId) -> Option<Guard<'_, T>> {
    (lock.holder() == Some(dead)).then(|| lock.take_over(dead, ProcessId::DAEMON)).flatten()
}

impl Pass<'_> {
    fn is_written(&self, cq: &Cq, index: u32) -> bool {
        in_format!(cq.context, is_written(self, &cq.context, index)) == Ok(true)
    }

    /// The locks of its SRQ and CQ are still the dead process's, if it had them.
    fn mend_receives(&self, half: &mut ReceiveHalf, dead: ProcessId) {
        let target = half.queue.connection.target().map(|slot| &self.tables.qps[slot as usize]);
        let qp = target.map_or(half.context, |target| target.receive.0.peek().context);
        let queue = &mut half.queue;
        let srq = &self.tables.srqs[qp.srq as usize].queue;
        if qp.has_srq && srq.holder() == Some(dead) && srq.peek().position == queue.held_from {
            queue.holding = false;
        }
        if queue.completing {
            let cq = self.tables.cqs[qp.receive_cq as usize].0.peek();
            if cq.produced != queue.completing_at || self.is_written(&cq, queue.completing_at) {
                queue.finish_completion();
            }
            queue.completing = false;
        }
    }
}

impl Control {
    /// Frees the slot of a process of which no thread is left. Its objects are another matter:
    /// they belong to its descriptors, which a child may still have.
    pub fn bury(&mut self, dead: ProcessId) {
        let tables = self.tables();
        let slot = tables.process(dead);
        slot.heartbeat.stop();
        let used = slot.dma_slots_used.load(SeqCst) as usize;
        slot.dma_slots.iter().take(used).for_each(DmaSlot::reset);
        slot.addresses_suspended.store(0, SeqCst);
        slot.pages_suspended.store(0, SeqCst);

        tables.links.free_ledgers_of(dead);
        tables.links.free_lanes_of(dead);
        let pass = Pass::new(&self.engine);
        for qp in &tables.qps[..self.qps.fresh as usize] {
            drop(inherit(&qp.send.0, dead));
            if let Some(mut half) = inherit(&qp.receive.0, dead) {
                pass.mend_receives(&mut half, dead);
                if qp.state() == Some(QpState::Error) {
                    tables.process(qp.owner()).request_scan();
                }
            }
        }
        if tables.header.has_backlogs.load(SeqCst) {
            tables.adapters.iter().for_each(|adapter| adapter.steering.backlog.recover(dead));
        }
        for srq in &tables.srqs[..self.srqs.fresh as usize] {
            drop(inherit(&srq.queue, dead));
        }
        for (index, lock) in (0..self.cqs.fresh).zip(tables.cqs) {
            if let Some(mut cq) = inherit(&lock.0, dead) {
                if pass.is_written(&cq, cq.produced) {
                    cq.produced = cq.produced.wrapping_add(1);
                }
                // An event too many does no harm, and one too few does.
                cq.solicited_end = cq.produced;
                _ = pass.raise_event_if_due(index, &mut cq);
            }
        }
        for key in &tables.keys[..self.keys.fresh as usize] {
            key.recover(dead, ProcessId::DAEMON, |entry| entry.valid = false);
        }
        drop(pass);
        slot.id.store(0, SeqCst);
        self.revoke(dead);
    }
}
