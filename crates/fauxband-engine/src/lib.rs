//! The data path, from doorbell to completion.
//!
//! Any process of a fabric runs it on the contexts in the shared region. The thread that serves a
//! send queue also runs the peer's responder, so the peer needs no CPU.
//!
//! Locks are taken in this order: own requester, one responder, SRQ, CQ. Nobody sleeps while
//! holding one. Work that meets a held lock is left as it is, and its caller is told when to come back.

pub mod adapters;
mod completion;
pub mod control;
mod counters;
mod dc;
mod death;
mod delivery;
mod diagnosis;
mod dma;
mod ethernet;
mod host;
pub mod injection;
pub mod layout;
pub mod lookout;
mod migration;
mod mr;
mod multicast;
mod outbox;
pub mod pace;
mod prediction;
mod read_ahead;
mod receive;
mod registers;
mod roce;
mod send;
mod wire;
mod xrc;

#[cfg(test)]
mod tests;

pub use dma::{Suspended, Suspension, ThreadState, thread_state};
pub use host::Host;
pub use outbox::Notice;
pub use registers::Rung;

use dma::{AddressSpaces, Dma};
use fauxband_shm::{Guard, Locked, PageFile};
use fauxband_transport::Busy;
use fauxband_transport::adapter::QueueMemory;
use fauxband_transport::context::Location;
use fauxband_transport::context::{QpContext, Slot};
use fauxband_transport::fault::{Consequence, Fault};
use fauxband_transport::keys::Denial;
use fauxband_transport::requester::Wait;
use fauxband_wire::memory::{Extent, ProcessId};
use fauxband_wire::verbs::QpState;
use layout::{ProcessSlot, Tables};
use mr::Regions;
use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::sync::Arc;

/// How long after meeting a held lock to try again, in nanoseconds.
const RETRY_DELAY: u64 = 100_000;
/// How long to wait for a lock that another thread of the same process holds, in nanoseconds.
const OWN_THREAD_TIMEOUT: u64 = 100_000_000;

/// One process's handle on the data path.
pub struct Engine {
    tables: Tables,
    me: ProcessId,
    host: Arc<dyn Host>,
    spaces: AddressSpaces,
    lines: wire::Lines,
    late: injection::LateQps,
}

impl Engine {
    pub fn new(tables: Tables, pages: Arc<PageFile>, me: ProcessId, host: Arc<dyn Host>) -> Self {
        Self {
            spaces: AddressSpaces::new(tables.clone(), pages, me, host.clone()),
            tables,
            me,
            host,
            lines: Default::default(),
            late: Default::default(),
        }
    }

    pub fn tables(&self) -> &Tables {
        &self.tables
    }

    pub fn page_file(&self) -> &Arc<PageFile> {
        &self.spaces.pages
    }

    pub fn id(&self) -> ProcessId {
        self.me
    }

    pub fn slot(&self) -> &'static ProcessSlot {
        self.tables.process(self.me)
    }

    /// Whether the daemon is gone, which is the end of every device.
    #[inline]
    pub fn is_orphaned(&self) -> bool {
        self.tables.is_orphaned()
    }

    /// Its id, if that means the same thread in this process.
    pub fn daemon_thread(&self) -> Option<u32> {
        let thread = self.tables.process(ProcessId::DAEMON).heartbeat.thread();
        thread.filter(|_| self.spaces.shares_pids_with(ProcessId::DAEMON))
    }

    /// The state of a QP of this process.
    #[inline]
    pub fn own_qp_state(&self, slot: Slot) -> Option<QpState> {
        self.tables.qps.get(slot as usize).filter(|qp| qp.owner() == self.me)?.state()
    }

    /// Does the work that is posted to a QP of this process, or that its timers call for. Returns
    /// when to call again even if nothing more is posted.
    #[inline]
    pub fn serve_qp(&self, slot: Slot) -> Option<u64> {
        let is_sending = self.own_qp_state(slot)? == QpState::Rts && !self.is_orphaned();
        if is_sending && self.serve_as_predicted(slot).is_some() {
            return None;
        }
        self.serve_in_any_state(slot)
    }

    #[inline(never)]
    fn serve_in_any_state(&self, slot: Slot) -> Option<u64> {
        let qp = self.tables.qp(slot);
        if self.is_orphaned() {
            qp.enter(QpState::Error);
            qp.hold_flush(false);
        }
        match self.persist(|pass| pass.serve(slot)) {
            Ok(Wait::Forever) => None,
            Ok(Wait::Until(deadline)) => Some(deadline),
            Err(Busy) => Some(self.host.now() + RETRY_DELAY),
        }
    }

    /// Whether requests are posted to a QP of this process that its requester has not yet seen.
    pub fn has_new_sends(&self, slot: Slot) -> bool {
        self.own_qp_state(slot).is_some() && Pass::new(self).has_new_sends(slot)
    }

    /// Whether another thread of this process is serving a QP, and has seen all that is posted.
    pub fn is_in_hand(&self, slot: Slot) -> bool {
        self.own_qp_state(slot).is_some() && Pass::new(self).is_in_hand(slot)
    }

    /// Answers a new request for a completion event, if a completion is already there. Returns as
    /// [`Self::serve_qp`] does.
    pub fn serve_cq(&self, slot: Slot) -> Option<u64> {
        let served = self.persist(|pass| pass.check_arming(slot));
        served.err().map(|Busy| self.host.now() + RETRY_DELAY)
    }

    /// Reads a process's memory as the kernel would a system call's argument.
    pub fn read(&self, process: ProcessId, address: u64, into: &mut [u8]) -> bool {
        self.spaces.read(process, address, into)
    }

    pub fn write(&self, process: ProcessId, address: u64, from: &[u8]) -> bool {
        self.spaces.write(process, address, from)
    }

    /// Stops an unpinned Umem of this process from reaching addresses that are about to go.
    pub fn withdraw(&self, umem: u32, released: Extent) {
        if let Some(umem) = self.tables.umems.get(umem as usize) {
            umem.note_release(released);
            self.spaces.revoke_and_wait(dma::Scope::Addresses(self.me));
        }
    }

    /// Keeps copies away from this process's memory. They are tried again, and use up no retry.
    pub fn suspend(&self, what: Suspended) -> Suspension<'_> {
        self.spaces.suspend(what)
    }

    /// Runs a program's own `process_vm_readv` or `process_vm_writev` on process `pid`, at a time
    /// when that one is not moving its pages.
    pub fn between_suspensions<T>(&self, pid: u32, call: impl FnOnce() -> T) -> T {
        self.spaces.between_suspensions(pid, call)
    }

    /// Runs `work` again while only revocations or this process's other threads get in its way.
    #[inline]
    fn persist<T>(&self, mut work: impl FnMut(&Pass<'_>) -> Result<T, Busy>) -> Result<T, Busy> {
        const REVOCATIONS: u32 = 16;
        let (mut revocations, mut deadline) = (0, None);
        while revocations < REVOCATIONS {
            let pass = Pass::new(self);
            match work(&pass) {
                Err(Busy) if pass.met_own_thread.get() => {
                    self.wait_for_own_thread(&mut deadline)?
                }
                Err(Busy) if pass.mr.dma.is_stale() => revocations += 1,
                outcome => return outcome,
            }
        }
        Err(Busy)
    }

    /// That holder has only lost its core. If a post returned meanwhile, the answer to its message
    /// could complete before it does, which no card allows for.
    #[cold]
    fn wait_for_own_thread(&self, deadline: &mut Option<u64>) -> Result<(), Busy> {
        let now = self.host.now();
        if now >= *deadline.get_or_insert(now + OWN_THREAD_TIMEOUT) {
            return Err(Busy);
        }
        self.host.pause();
        Ok(())
    }
}

/// One thread's stay in the data path.
struct Pass<'a> {
    engine: &'a Engine,
    tables: &'a Tables,
    mr: Regions<'a>,
    /// The daemon is woken at the end, when no lock is held.
    has_notices: Cell<bool>,
    /// Events that found the outbox full. They wait for room at the end too. It is empty, and
    /// needs no drop, unless there are notices.
    deferred: RefCell<ManuallyDrop<Vec<Notice>>>,
    /// Whether it has met a lock that another thread of this process holds.
    met_own_thread: Cell<bool>,
}

impl<'a> Pass<'a> {
    #[inline]
    fn new(engine: &'a Engine) -> Self {
        let mr = Regions { dma: Dma::new(&engine.spaces) };
        Self {
            engine,
            tables: &engine.tables,
            mr,
            has_notices: Cell::new(false),
            deferred: RefCell::default(),
            met_own_thread: Cell::new(false),
        }
    }

    #[inline]
    fn lock<'l, T>(&self, lock: &'l Locked<T>) -> Result<Guard<'l, T>, Busy> {
        match lock.try_lock(self.engine.me) {
            Some(guard) => Ok(guard),
            None => self.lock_contended(lock),
        }
    }

    #[cold]
    fn lock_contended<'l, T>(&self, lock: &'l Locked<T>) -> Result<Guard<'l, T>, Busy> {
        let me = self.engine.me;
        let attempt = || match lock.holder() {
            None => lock.try_lock(me),
            // It is the daemon that frees the locks of the dead, while there is one.
            Some(holder) if self.engine.is_orphaned() => {
                lock.take_over(self.engine.dead(holder)?, me)
            }
            Some(_) => None,
        };
        self.mr.dma.spin(attempt).inspect_err(|Busy| {
            if me != ProcessId::DAEMON && lock.holder().is_none_or(|holder| holder == me) {
                self.met_own_thread.set(true);
            }
        })
    }

    #[cold]
    fn notify(&self, notice: Notice) {
        self.engine.spaces.outbox.push_or_defer(notice, &mut self.deferred.borrow_mut());
        self.has_notices.set(true);
    }

    #[cold]
    fn log(&self, slot: Slot, qp: &QpContext, consequence: Consequence, fault: Fault) {
        let owner = self.tables.qp(slot).owner();
        self.notify(Notice::Fault { adapter: qp.adapter, qpn: qp.qpn, owner, consequence, fault });
    }
}

impl QueueMemory for Pass<'_> {
    #[inline(always)]
    fn read(&self, at: Location, into: &mut [u8]) -> Result<(), Denial> {
        self.mr.dma.read(at, into)
    }

    #[inline(always)]
    fn word(&self, at: Location) -> Result<[u8; 4], Denial> {
        self.mr.dma.word(at)
    }

    #[inline(always)]
    fn publish(&self, at: Location, bytes: &[u8]) -> Result<(), Denial> {
        self.mr.dma.publish(at, bytes)
    }
}

impl Drop for Pass<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.has_notices.get() {
            self.engine.spaces.outbox.flush(ManuallyDrop::into_inner(self.deferred.take()));
        }
    }
}
