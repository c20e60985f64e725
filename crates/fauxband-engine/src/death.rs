//! Decides whose locks may be taken over.
#![allow(unsafe_code)]

use crate::Engine;
use fauxband_shm::Dead;
use fauxband_wire::memory::ProcessId;

impl Engine {
    /// `None` for this process, and for one whose heartbeat has not stopped.
    pub(crate) fn dead(&self, process: ProcessId) -> Option<Dead> {
        let is_gone = process != self.me && self.tables.thread_of(process).is_none();
        // SAFETY: every guard in this address space is taken in its engine's name, and the other
        // process is gone.
        is_gone.then(|| unsafe { Dead::new(process) })
    }
}
