//! Gives back the receives that DC connections hold when one of their ends goes away.

use super::Control;
use crate::{Notice, Pass};
use fauxband_transport::Busy;
use fauxband_transport::context::Slot;
use fauxband_wire::verbs::{AsyncEvent, ObjectKind, Status};
use std::collections::BTreeSet;

#[derive(Default)]
pub struct Initiators {
    pub alive: BTreeSet<Slot>,
    /// Destroyed, but not yet disconnected, because a lock was held. Their slots are not free.
    leaving: Vec<Slot>,
}

impl Pass<'_> {
    /// With a `target`, only if the initiator is connected to that one.
    fn disconnect_initiator(&self, slot: Slot, target: Option<Slot>) -> Result<(), Busy> {
        let mut half = self.lock(&self.tables.qp(slot).receive.0)?;
        match target {
            None => self.disconnect(&mut half.queue, None, Status::RemoteAborted),
            _ if half.queue.connection.target() != target => Ok(()),
            _ => self.disconnect(&mut half.queue, None, Status::Flushed),
        }
    }
}

impl Control {
    /// Ends the connections of a target that takes no more packets. One that a stopped initiator
    /// has locked is not waited for.
    pub(super) fn drain(&self, target: Slot) {
        let pass = Pass::new(&self.engine);
        for &initiator in self.initiators.alive.iter().chain(&self.initiators.leaving) {
            _ = pass.disconnect_initiator(initiator, Some(target));
        }
        pass.notify(Notice::Event(ObjectKind::Dct, target, AsyncEvent::DcDrained));
    }

    pub(super) fn free_qp_slot(&mut self, slot: Slot) {
        if self.initiators.alive.remove(&slot) {
            self.initiators.leaving.push(slot);
            self.finish_disconnections();
        } else {
            self.qps.freed.push_back(slot);
        }
    }

    /// Call it now and then.
    pub fn finish_disconnections(&mut self) {
        let pass = Pass::new(&self.engine);
        let is_done = |slot: &mut Slot| pass.disconnect_initiator(*slot, None).is_ok();
        self.qps.freed.extend(self.initiators.leaving.extract_if(.., is_done));
    }
}
