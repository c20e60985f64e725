//! The data path, from doorbell to completion.
//!
//! Any process of a fabric runs it on the contexts in the shared region. The thread that serves a
//! send queue also runs the peer's responder, so the peer needs no CPU.
//!
//! Locks are taken in this order: own requester, one responder, SRQ, CQ. Nobody waits long for
//! one. Work that meets a held lock is left as it is, and its caller is told when to come back.

pub mod adapters;
mod atomic;
mod burst;
mod completion;
pub mod control;
mod counters;
mod dc;
mod delivery;
mod diagnosis;
mod ethernet;
pub mod injection;
pub mod lookout;
mod memory;
mod migration;
mod multicast;
mod outbox;
pub mod pace;
mod pieces;
mod read_ahead;
mod receive;
mod registers;
mod revocation;
mod roce;
mod send;
pub mod tables;
mod wire;
mod xrc;

#[cfg(test)]
mod tests;

pub use outbox::Notice;
pub use registers::Rung;
pub use revocation::{ThreadState, thread_state};

use fauxband_shm::{Guard, Locked};
use fauxband_transport::Busy;
use fauxband_transport::context::Slot;
use fauxband_transport::keys::{KeyContext, KeyKind};
use fauxband_transport::requester::Wait;
use fauxband_wire::ib::Key;
use fauxband_wire::memory::{Extent, ProcessId};
use fauxband_wire::verbs::QpState;
use rustix::fd::BorrowedFd;
use rustix::time::Timespec;
use std::cell::Cell;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};
use tables::{ProcessSlot, Tables};

/// How long after meeting a held lock to try again, in nanoseconds.
const RETRY_DELAY: u64 = 100_000;
/// For a lock that another thread of the same process holds.
const OWN_THREAD_PATIENCE: Duration = Duration::from_millis(100);
const OWN_THREAD_PAUSE: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000 };

/// What the data path needs from the process that it runs in.
pub trait Host: Send + Sync {
    fn now(&self) -> u64;
    fn thread_id(&self) -> u32;
    /// How long a thread of this process has run, in nanoseconds.
    fn running_time(&self, _thread: u32) -> Option<u64> {
        None
    }
    /// Whether `process_vm_readv` and `process_vm_writev` may be tried.
    fn tries_process_vm(&self) -> bool;
    /// Calls `with` on the `/proc/self/mem` of `process`, if that can be had.
    fn with_memory_file(&self, process: ProcessId, with: &mut dyn FnMut(BorrowedFd<'_>));
    /// Tells the daemon that there is something in this process's outbox.
    fn wake_daemon(&self);
}

/// One process's handle on the data path.
pub struct Engine {
    tables: Tables,
    me: ProcessId,
    host: Box<dyn Host>,
    /// By slot, the process that `process_vm_*` was denied for.
    denied: Box<[AtomicU32]>,
    outbox_writer: Mutex<()>,
    lines: wire::Lines,
    late: injection::LateQps,
}

impl Engine {
    pub fn new(tables: Tables, me: ProcessId, host: Box<dyn Host>) -> Self {
        let denied = (0..ProcessId::SLOTS).map(|_| AtomicU32::new(0)).collect();
        Self {
            tables,
            me,
            host,
            denied,
            outbox_writer: Mutex::new(()),
            lines: Default::default(),
            late: Default::default(),
        }
    }

    pub fn tables(&self) -> &Tables {
        &self.tables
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
        self.tables.process(ProcessId::DAEMON).heartbeat.thread().is_none()
    }

    /// Its id, if that means the same thread in this process.
    pub fn daemon_thread(&self) -> Option<u32> {
        let thread = self.tables.process(ProcessId::DAEMON).heartbeat.thread();
        thread.filter(|_| self.shares_pids_with(ProcessId::DAEMON))
    }

    /// The state of a QP of this process.
    #[inline]
    pub fn own_qp_state(&self, slot: Slot) -> Option<QpState> {
        self.tables.qps.get(slot as usize).filter(|qp| qp.owner() == self.me)?.state()
    }

    /// Does the work that is posted to a QP of this process, or that its timers call for. Returns
    /// when to call again even if nothing more is posted.
    pub fn serve_qp(&self, slot: Slot) -> Option<u64> {
        self.own_qp_state(slot)?;
        let qp = &self.tables.qps[slot as usize];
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

    /// Stops a region of this process from reaching memory that is about to be unmapped.
    pub fn withdraw(&self, key: Key, unmapped: Extent) {
        let Some(cell) = self.tables.key(key) else { return };
        let pass = Pass::new(self);
        let mark = |entry: &mut KeyContext| {
            if entry.key == key && entry.kind == KeyKind::Region && entry.owner == self.me {
                entry.hole = entry.hole.hull(unmapped);
            }
        };
        let deadline = fauxband_shm::now() + revocation::PATIENCE;
        while pass.patiently(|| cell.update(self.me, mark)).is_err()
            && fauxband_shm::now() < deadline
        {}
        pass.revoke_and_wait(self.me);
    }

    /// Runs `work` again for as long as it is only revocations that get in its way.
    #[inline]
    fn persist<T>(&self, mut work: impl FnMut(&Pass<'_>) -> Result<T, Busy>) -> Result<T, Busy> {
        const TRIES: u32 = 16;
        for _ in 0..TRIES {
            let pass = Pass::new(self);
            match work(&pass) {
                Err(Busy) if pass.is_stale() => {}
                outcome => return outcome,
            }
        }
        Err(Busy)
    }
}

/// One thread's stay in the data path.
struct Pass<'a> {
    engine: &'a Engine,
    tables: &'a Tables,
    /// The count of revocations before anything was checked. No copy starts once it has changed.
    revocations: u64,
    /// The daemon is woken at the end, when no lock is held.
    has_notices: Cell<bool>,
}

impl<'a> Pass<'a> {
    #[inline]
    fn new(engine: &'a Engine) -> Self {
        let revocations = engine.tables.header.revocations.load(Ordering::Acquire);
        Self { engine, tables: &engine.tables, revocations, has_notices: Cell::new(false) }
    }

    #[inline]
    fn is_stale(&self) -> bool {
        self.tables.header.revocations.load(Ordering::SeqCst) != self.revocations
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
            Some(holder)
                if self.engine.is_orphaned() && self.tables.thread_of(holder).is_none() =>
            {
                lock.take_over(holder, me)
            }
            Some(_) => None,
        };
        // That holder has only lost its core. If a post returned meanwhile, the answer to its
        // message could complete before it does, which no card allows for.
        let mut since = None;
        loop {
            let outcome = self.patiently(attempt);
            let is_own = me != ProcessId::DAEMON && lock.holder().is_none_or(|holder| holder == me);
            if outcome.is_ok()
                || !is_own
                || since.get_or_insert_with(Instant::now).elapsed() >= OWN_THREAD_PATIENCE
            {
                return outcome;
            }
            _ = rustix::thread::nanosleep(&OWN_THREAD_PAUSE);
        }
    }

    /// Tries for about as long as a holder that is running needs.
    fn patiently<T>(&self, mut attempt: impl FnMut() -> Option<T>) -> Result<T, Busy> {
        const SPINS: u32 = 256;
        let yields = if self.engine.me == ProcessId::DAEMON { 0 } else { 4 };
        for round in 0..SPINS + yields {
            if let Some(value) = attempt() {
                return Ok(value);
            }
            if round < SPINS { std::hint::spin_loop() } else { rustix::thread::sched_yield() }
        }
        Err(Busy)
    }
}

impl Drop for Pass<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.has_notices.get() {
            self.engine.host.wake_daemon();
        }
    }
}
