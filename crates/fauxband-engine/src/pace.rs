//! When to look again for doorbells that a program rings by itself.
//!
//! The thread that looks may have a core to itself. Then more work comes while it **watches**, and
//! it does not sleep at all. Otherwise a program cannot go on until it sleeps, and it wakes on a
//! **beat** that the whole fabric keeps. Odd cores are half a beat behind even ones, so that a
//! message and its answer take one beat together.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

// In nanoseconds.
const SHORTEST_BEAT: u64 = 6_000;
const FIRST_BEAT: u64 = 24_000;
const LONGEST_BEAT: u64 = 48_000;
const LONGEST_PAUSE: u64 = 8_000_000;
/// How long after the last work to keep watching.
const WATCH: u64 = 25_000;
const LONGEST_REST: u64 = 1_000_000;
const COST_STEP: u64 = 16;

/// A beat is this many hundredths of what a look costs. Half a beat has room for a look, and then
/// for the peer to answer before its own thread takes its core.
const BEAT_PER_COST: u64 = 250;
/// Away from its program's core, the peer answers while the next thread wakes. But a thread that
/// takes more than half of a core from one that spins is made to wait.
const BEAT_PER_COST_APART: u64 = 225;
/// A setting shortens the beat by at most this part, so that the slowest thread has its way.
const SHORTENING: u64 = 32;
/// Each change of the beat costs one, so it is set only after so many looks.
const LOOKS_PER_SETTING: u32 = 512;
/// A pause is at least this part of the time since the last work.
const PAUSE_SHARE: u64 = 8;
/// The most finds between two tries at watching.
const LONGEST_BACKOFF: u32 = 1024;

pub struct Pace<'a> {
    /// The fabric's, or 0 until somebody has set it.
    beat: &'a AtomicU64,
    /// Whether the thread keeps off its program's cores.
    pub is_apart: bool,
    last_work: u64,
    due: u64,
    /// From when on it may have been keeping the program from its core.
    in_the_way_since: u64,
    /// Follows the upper quartile of the time from being due to having served.
    cost: u64,
    looks: u32,
    is_watching: bool,
    backoff: u32,
    finds_before_watch: u32,
}

impl<'a> Pace<'a> {
    pub fn new(beat: &'a AtomicU64) -> Self {
        Self {
            beat,
            is_apart: false,
            last_work: 0,
            due: 0,
            in_the_way_since: 0,
            cost: FIRST_BEAT * 100 / BEAT_PER_COST,
            looks: 0,
            is_watching: false,
            backoff: 0,
            finds_before_watch: 0,
        }
    }

    /// When to look next, after a look at that time on `core`.
    pub fn next_look(&mut self, look: Range<u64>, core: usize, found_work: bool) -> u64 {
        let now = look.end;
        if !self.is_watching {
            // About half of a switch counts as its own time, and a long wait for the core does not.
            let lateness = look.start.saturating_sub(self.due).min(LONGEST_BEAT);
            self.in_the_way_since = look.start - lateness / 2;
        } else if found_work {
            self.in_the_way_since = now;
        }
        if found_work {
            if self.is_watching {
                self.backoff -= self.backoff.div_ceil(8);
            } else if let Some(cost) = now.checked_sub(self.due) {
                self.note_cost(cost);
            }
            self.last_work = now;
            self.is_watching = self.finds_before_watch == 0;
            self.finds_before_watch = self.finds_before_watch.saturating_sub(1);
        } else if self.is_watching && now - self.last_work >= WATCH {
            self.is_watching = false;
            self.backoff = (2 * self.backoff + 1).min(LONGEST_BACKOFF);
            self.finds_before_watch = self.backoff;
        }
        self.due = if self.is_watching { now } else { self.next_beat(now, core) };
        self.due
    }

    fn next_beat(&self, now: u64, core: usize) -> u64 {
        let beat = match self.beat.load(Relaxed) {
            0 => FIRST_BEAT,
            beat => beat.clamp(SHORTEST_BEAT, LONGEST_BEAT),
        };
        // The program gets back the time that it has lost.
        let rest = (now - self.in_the_way_since).clamp(beat / 4, LONGEST_REST);
        let pause = ((now - self.last_work) / PAUSE_SHARE).clamp(rest, LONGEST_PAUSE);
        let lead = core as u64 % 2 * (beat / 2);
        (now + pause + lead).next_multiple_of(beat) - lead
    }

    fn note_cost(&mut self, cost: u64) {
        let moved =
            if cost > self.cost { self.cost + 3 * COST_STEP } else { self.cost - COST_STEP };
        self.cost = moved.clamp(COST_STEP, LONGEST_BEAT / 2);
        self.looks = (self.looks + 1) % LOOKS_PER_SETTING;
        if self.looks == 0 {
            let hundredths = if self.is_apart { BEAT_PER_COST_APART } else { BEAT_PER_COST };
            let before = self.beat.load(Relaxed);
            self.beat
                .store((self.cost * hundredths / 100).max(before - before / SHORTENING), Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The pauses of one second, in which each look takes `cost`. `is_posted` is given the pause
    /// before it.
    fn pauses(pace: &mut Pace<'_>, cost: u64, is_posted: impl Fn(u64) -> bool) -> Vec<u64> {
        let (end, mut pauses) = (pace.due + 1_000_000_000, vec![1]);
        while pace.due < end {
            let now = pace.due + cost;
            pauses.push(
                pace.next_look(
                    pace.due + cost * 3 / 4..now,
                    0,
                    is_posted(pauses[pauses.len() - 1]),
                ) - now,
            );
        }
        pauses
    }

    fn share_asleep(pauses: Vec<u64>) -> f64 {
        pauses.iter().sum::<u64>() as f64 / 1e9
    }

    #[test]
    fn it_watches_only_while_the_poster_is_on_another_core() {
        let beat = AtomicU64::new(0);
        let mut pace = Pace::new(&beat);
        for _ in 0..2 {
            assert!(share_asleep(pauses(&mut pace, 4000, |pause| pause > 0)) > 0.5);
            assert!(share_asleep(pauses(&mut pace, 4000, |_| true)) < 0.02);
        }
    }

    #[test]
    fn the_beat_follows_what_a_look_costs() {
        let beat = AtomicU64::new(0);
        let mut pace = Pace::new(&beat);
        for cost in [3000, 12_000, 5000] {
            pauses(&mut pace, cost, |pause| pause > 0);
            assert!((2 * cost..3 * cost).contains(&beat.load(Relaxed)), "{beat:?} for {cost}");
        }
    }

    #[test]
    fn a_quick_thread_does_not_hurry_a_slow_one() {
        let beat = AtomicU64::new(0);
        let mut threads = [(Pace::new(&beat), 5000), (Pace::new(&beat), 10_000)];
        for _ in 0..8 * LOOKS_PER_SETTING {
            threads.iter_mut().for_each(|(pace, cost)| pace.note_cost(*cost));
            assert!(!(1..24_000).contains(&beat.load(Relaxed)), "{beat:?}");
        }
    }

    #[test]
    fn a_long_look_is_followed_by_as_long_a_rest() {
        let beat = AtomicU64::new(0);
        assert!(Pace::new(&beat).next_look(0..100_000, 0, false) > 200_000);
    }

    #[test]
    fn neighbouring_cores_are_half_a_beat_apart() {
        let beat = AtomicU64::new(20_000);
        let [even, odd] = [(0, 1234), (1, 987_654)]
            .map(|(core, now)| Pace::new(&beat).next_look(now..now, core, false));
        assert_eq!(odd.abs_diff(even) % 20_000, 10_000);
    }

    #[test]
    fn without_work_it_comes_to_the_longest_pause() {
        let beat = AtomicU64::new(0);
        let mut pace = Pace::new(&beat);
        pace.next_look(0..0, 0, true);
        let pauses = pauses(&mut pace, 4000, |_| false);
        assert!(pauses.len() < 250);
        assert!((LONGEST_PAUSE..LONGEST_PAUSE + FIRST_BEAT).contains(pauses.last().unwrap()));
    }
}
