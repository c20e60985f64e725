//! Keeps copies away from a process's memory while its pages move.

use super::{AddressSpaces, Scope};
use fauxband_wire::memory::ProcessId;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Suspended {
    /// Copies that name the process's addresses.
    Addresses,
    /// Copies to and from its Umems' pages in the page file.
    Pages,
}

/// Copies go on when it is dropped.
#[must_use]
pub struct Suspension<'a>(&'a AtomicU32);

impl Drop for Suspension<'_> {
    fn drop(&mut self) {
        self.0.store(0, SeqCst);
    }
}

impl AddressSpaces {
    #[inline(always)]
    fn flag(&self, process: ProcessId, what: Suspended) -> &'static AtomicU32 {
        let slot = self.tables.process(process);
        match what {
            Suspended::Addresses => &slot.addresses_suspended,
            Suspended::Pages => &slot.pages_suspended,
        }
    }

    #[inline(always)]
    pub(super) fn is_suspended(&self, process: ProcessId, what: Suspended) -> bool {
        process != ProcessId::NONE && self.flag(process, what).load(SeqCst) == process.0
    }

    /// One of each kind at a time.
    pub fn suspend(&self, what: Suspended) -> Suspension<'_> {
        let flag = self.flag(self.me, what);
        flag.store(self.me.0, SeqCst);
        self.revoke_and_wait(match what {
            Suspended::Addresses => Scope::Addresses(self.me),
            Suspended::Pages => Scope::All(self.me),
        });
        Suspension(flag)
    }

    pub fn between_suspensions<T>(&self, pid: u32, call: impl FnOnce() -> T) -> T {
        let used = self.tables.header.processes_used.load(Relaxed) as usize;
        let slots = self.tables.processes.iter().take(used);
        let mut peers = slots
            .filter(|slot| slot.pid.load(Relaxed) == pid)
            .map(|slot| ProcessId(slot.id.load(Relaxed)));
        let is_alive = |peer: &ProcessId| self.tables.thread_of(*peer).is_some();
        let Some(peer) = peers.find(|peer| is_alive(peer) && self.shares_pids_with(*peer)) else {
            return call();
        };
        loop {
            let guard = self.announce([self.me, peer], true);
            if !self.is_suspended(peer, Suspended::Addresses) || !is_alive(&peer) {
                return call();
            }
            drop(guard);
            self.host.pause();
        }
    }
}
