//! The ring by which a process's data path tells the daemon of events and faults.

use crate::Pass;
use fauxband_link::BadKey;
use fauxband_transport::context::{AdapterId, QpContext, Slot};
use fauxband_transport::fault::{Consequence, Fault};
use fauxband_transport::report::Report;
use fauxband_wire::ib::Qpn;
use fauxband_wire::memory::ProcessId;
use fauxband_wire::verbs::{AsyncEvent, ObjectKind};
use serde::{Deserialize, Serialize};
use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use zerocopy::{FromZeros, IntoBytes};

const RECORDS: u32 = 512;
const RECORD_WORDS: usize = 16;
/// How long an event waits for room, in nanoseconds. A daemon that runs needs microseconds.
const PATIENCE: u64 = 10_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Notice {
    Completion(Slot),
    Event(ObjectKind, Slot, AsyncEvent),
    Fault {
        adapter: AdapterId,
        qpn: Qpn,
        owner: ProcessId,
        consequence: Consequence,
        fault: Fault,
    },
    /// With the process that it is about.
    Report(ProcessId, Report),
    /// For the port's agent to send a trap about.
    BadKey(BadKey),
    /// A frame has waited for a receive for as long as this adapter lets it.
    DropDelayOver(AdapterId),
    /// So many notices found no room.
    Lost(u32),
}

#[derive(FromZeros)]
#[repr(C, align(128))]
pub struct Outbox {
    written: AtomicU32,
    read: AtomicU32,
    lost: AtomicU32,
    records: [[AtomicU64; RECORD_WORDS]; RECORDS as usize],
}

impl Outbox {
    fn unread(&self) -> u32 {
        self.written.load(Acquire).wrapping_sub(self.read.load(Acquire))
    }

    fn push(&self, notice: &Notice) {
        let mut words = [0_u64; RECORD_WORDS];
        if postcard::to_slice(notice, words.as_mut_bytes()).is_ok() {
            let written = self.written.load(Relaxed);
            for (cell, word) in self.records[(written % RECORDS) as usize].iter().zip(words) {
                cell.store(word, Relaxed);
            }
            self.written.store(written.wrapping_add(1), Release);
        }
    }

    /// For the daemon only.
    pub fn drain(&self, into: &mut Vec<Notice>) {
        for _ in 0..self.unread().min(RECORDS) {
            let read = self.read.load(Relaxed);
            let words =
                self.records[(read % RECORDS) as usize].each_ref().map(|cell| cell.load(Relaxed));
            into.extend(postcard::from_bytes::<Notice>(words.as_bytes()));
            self.read.store(read.wrapping_add(1), Release);
        }
        if self.lost.load(Relaxed) != 0 {
            into.push(Notice::Lost(self.lost.swap(0, Relaxed)));
        }
    }
}

/// The kinds of loss that a QP has logged since it was reset. Losses come in floods.
#[derive(Clone, Copy, Default, FromZeros)]
#[repr(transparent)]
pub struct Logged([u64; 2]);

impl Logged {
    #[cold]
    pub fn is_news(&mut self, fault: &Fault) -> bool {
        // A value's encoding starts with the number of its variant.
        let mut encoding = [0; RECORD_WORDS * size_of::<u64>()];
        _ = postcard::to_slice(fault, &mut encoding);
        let (word, bit) = (&mut self.0[usize::from(encoding[0] / 64 % 2)], 1 << (encoding[0] % 64));
        let news = *word & bit == 0;
        *word |= bit;
        news
    }
}

impl Pass<'_> {
    /// Faults may fill half of the ring, and are dropped after that. Events wait for room.
    #[cold]
    pub(crate) fn notify(&self, notice: Notice) {
        let engine = self.engine;
        let outbox = &engine.slot().outbox;
        let _writer = engine.outbox_writer.lock().unwrap_or_else(PoisonError::into_inner);
        let is_fault = matches!(notice, Notice::Fault { .. } | Notice::BadKey(_))
            || matches!(notice, Notice::Report(_, report) if !report.may_warn());
        let room = if is_fault { RECORDS / 2 } else { RECORDS };
        if outbox.unread() >= room && !is_fault && engine.me != ProcessId::DAEMON {
            engine.host.wake_daemon();
            let deadline = fauxband_shm::now() + PATIENCE;
            while outbox.unread() >= room && !engine.is_orphaned() && fauxband_shm::now() < deadline
            {
                rustix::thread::sched_yield();
            }
        }
        if outbox.unread() < room {
            outbox.push(&notice);
        } else {
            outbox.lost.fetch_add(1, Relaxed);
        }
        self.has_notices.set(true);
    }

    #[cold]
    pub(crate) fn log(&self, slot: Slot, qp: &QpContext, consequence: Consequence, fault: Fault) {
        let owner = self.tables.qps[slot as usize].owner();
        self.notify(Notice::Fault { adapter: qp.adapter, qpn: qp.qpn, owner, consequence, fault });
    }
}
