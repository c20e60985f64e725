//! The late device: it leaves requests unread, and the newest completion unwritten, until their
//! program has shown that it waits for them.
//!
//! A wait ends when the thread that posted has polled or yielded a few times, or has run for a
//! while, or has been given that while and is asleep. The clock alone would not do: a thread that
//! lost its core just after a post would come back to find the request done, and its bug hidden.

use crate::layout::send::{Lateness, Wait};
use crate::{Engine, Pass, ThreadState, thread_state};
use fauxband_transport::context::Slot;
use fauxband_transport::work::Sent;
use fauxband_wire::verbs::Status;
use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

/// A wait outlasts at least the first poll.
const POLLS: std::ops::Range<u64> = 2..10;
/// Between looks at a thread that has not run for long enough yet, in nanoseconds.
const SHORTEST_PAUSE: u64 = 50_000;

/// What a program has done that may end a wait.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Nudge {
    /// A poll, or a yield.
    Poll,
    /// A command, or its own end, which must find all that was posted done.
    Hurry,
}

/// This process's QPs that are waiting.
#[derive(Default)]
pub struct LateQps {
    slots: Mutex<BTreeSet<Slot>>,
    any: AtomicBool,
}

impl LateQps {
    fn change<T>(&self, change: impl FnOnce(&mut BTreeSet<Slot>) -> T) -> T {
        let mut slots = self.slots.lock().unwrap_or_else(PoisonError::into_inner);
        let result = change(&mut slots);
        self.any.store(!slots.is_empty(), Relaxed);
        result
    }
}

/// SplitMix64's mixing: the same for the same seed and request, in any run.
pub fn chance(seed: u64, index: u16) -> u64 {
    let mixed = seed.wrapping_add(0x9e37_79b9_7f4a_7c15_u64.wrapping_mul(u64::from(index) + 1));
    let mixed = (mixed ^ (mixed >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ (mixed >> 31)
}

impl Lateness {
    pub fn completion(&self) -> Sent {
        Sent {
            index: self.index,
            opcode: self.opcode,
            length: self.length,
            status: Status::Success,
        }
    }

    pub fn hold_completion(&mut self, Sent { index, opcode, length, .. }: Sent) {
        (self.index, self.opcode, self.length) = (index, opcode, length);
        self.holds_completion = true.into();
    }

    /// For a QP whose requests up to `seen` have been read already.
    pub fn start(&mut self, seen: u16) {
        self.released = seen;
    }

    pub fn note_post(&mut self, engine: &Engine) {
        let thread = engine.host.thread_id();
        if Some(thread) != engine.slot().heartbeat.thread() {
            self.poster = thread;
        }
    }

    /// Returns when to look again, or `None` if the wait is over.
    pub fn remaining(&self, engine: &Engine) -> Option<u64> {
        let Wait { polls_left, thread, end, end_of_running } = self.wait;
        let now = engine.host.now();
        if polls_left == 0 {
            return None;
        } else if now < end {
            return Some(end);
        }
        let left = end_of_running.checked_sub(engine.host.running_time(thread)?)?;
        let wants_to_run = thread_state(std::process::id(), thread) == ThreadState::Running;
        wants_to_run.then_some(now + left.max(SHORTEST_PAUSE))
    }

    pub fn end_wait(&mut self) {
        (self.released, self.is_hurried) = (self.awaited, false.into());
    }

    /// Has the requests before `posted`, and the completion that is held, wait. Returns until when.
    pub(crate) fn begin_wait(
        &mut self,
        pass: &Pass<'_>,
        slot: Slot,
        posted: u16,
        (delay, seed): (u64, u64),
    ) -> u64 {
        let (host, chance) = (&pass.engine.host, chance(seed, posted));
        pass.engine.late.change(|slots| slots.insert(slot));
        let thread = if self.poster == 0 { std::process::id() } else { self.poster };
        let length = delay - (chance >> 32) % (delay / 2 + 1);
        self.awaited = posted;
        self.wait = Wait {
            polls_left: (POLLS.start + chance % (POLLS.end - POLLS.start)) as u8,
            thread,
            end: host.now() + length,
            end_of_running: host.running_time(thread).unwrap_or(0) + length,
        };
        self.wait.end
    }
}

impl Engine {
    #[inline]
    pub fn has_late_qps(&self) -> bool {
        self.late.any.load(Relaxed)
    }

    /// Returns the QPs that are to be served now.
    #[cold]
    pub fn nudge(&self, nudge: Nudge) -> Vec<Slot> {
        /// A thread that holds a send queue may have lost its core, but not for so many yields.
        const TRIES: usize = 10_000;
        let (pass, thread) = (Pass::new(self), self.host.thread_id());
        let mut slots = self.late.change(|slots| Vec::from_iter(slots.iter().copied()));
        slots.retain(|&slot| {
            let tries = if nudge == Nudge::Hurry { TRIES } else { 1 };
            let lock = &self.tables.qp(slot).send.0;
            let Some(mut half) = (0..tries).find_map(|_| pass.lock(lock).ok()) else {
                return false;
            };
            if !half.is_late.get() || self.own_qp_state(slot).is_none() {
                self.late.change(|slots| slots.remove(&slot));
                return false;
            }
            let Lateness { is_hurried, wait, .. } = &mut half.lateness;
            *is_hurried = (is_hurried.get() || nudge == Nudge::Hurry).into();
            wait.polls_left = wait.polls_left.saturating_sub((wait.thread == thread).into());
            is_hurried.get() || wait.polls_left == 0
        });
        slots
    }
}
