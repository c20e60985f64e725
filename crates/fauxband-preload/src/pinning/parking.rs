//! Gives pinned pages back to the program for the length of a call that must find them private:
//! `fork`, which copies them, and `mremap`. The file keeps their places, and no copy reaches it.

use super::private::{EVERYWHERE, PrivatePages, keeps_original};
use super::runs::Run;
use super::{exclusion, migration};
use fauxband_engine::{Suspended, Suspension};
use fauxband_wire::memory::Extent;
use rustix::mm::ProtFlags;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};

const ROOM: usize = 512;
/// Where other pages stay in the file, a note is only the way out of a deadlock.
pub const DEADLOCK: u64 = 2_000_000_000;

/// The pins' lock is held over such a call, which may wait for a lock of the program's allocator.
/// So a hook, which the allocator may call, does not wait for the pins then, but leaves a note.
/// This is the time from which it may.
static NOTES_FROM: AtomicU64 = AtomicU64::new(u64::MAX);
static RELEASED: [[AtomicU64; 2]; ROOM] = [const { [const { AtomicU64::new(0) }; 2] }; ROOM];
static NOTES: AtomicUsize = AtomicUsize::new(0);

/// Returns whether such a call is under way, and will see that the program has released `range`.
pub fn leave_note(range: Extent) -> bool {
    let from = NOTES_FROM.load(SeqCst);
    if fauxband_shm::now() < from {
        return false;
    }
    let Some([address, length]) = RELEASED.get(NOTES.fetch_add(1, SeqCst)) else { return false };
    address.store(range.address, SeqCst);
    length.store(range.length, SeqCst);
    NOTES_FROM.load(SeqCst) == from
}

/// Hooks wait for so many nanoseconds first.
pub fn begin(wait: u64) {
    RELEASED.iter().take(NOTES.swap(0, SeqCst)).for_each(|[_, length]| length.store(0, SeqCst));
    NOTES_FROM.store(fauxband_shm::now() + wait, SeqCst);
}

/// Returns what was released meanwhile.
pub fn end() -> Vec<Extent> {
    NOTES_FROM.store(u64::MAX, SeqCst);
    let notes = RELEASED.iter().take(NOTES.load(SeqCst));
    notes
        .map(|[address, length]| (length.load(SeqCst), address))
        .map(|(length, address)| Extent::new(address.load(SeqCst), length))
        .collect()
}

#[derive(Default)]
pub struct Parked {
    runs: Vec<Run>,
    /// Runs that stay in the file over a `fork`, and whether a copy waits in the original mapping.
    for_child: Vec<((Run, ProtFlags), bool)>,
    _copies: Option<Suspension<'static>>,
}

impl PrivatePages {
    fn park(&mut self, parked: &mut Parked, (run, protection): (Run, ProtFlags)) {
        // SAFETY: it has just been found there. Nothing else runs, or may use this memory now.
        let moved = unsafe { self.migration().move_back((run, protection), true, |_| {}) };
        if moved > 0 {
            let run = run.part(Extent::new(run.pages.address, moved));
            self.runs.insert(Run { address: None, original: None, ..run });
            parked.runs.push(run);
        }
    }

    fn suspend_copies(&self) -> Parked {
        Parked {
            _copies: Some(self.attachment.engine().suspend(Suspended::Pages)),
            ..Parked::default()
        }
    }

    pub fn park_for_fork(&mut self) -> Parked {
        let mut parked = Parked::default();
        if self.runs.mapped().1 > 0 {
            parked = self.suspend_copies();
            let mut park = |this: &mut Self, range| {
                let regions =
                    this.mapped_at(range).into_iter().filter(|(run, _)| !run.holds_only_queues);
                regions.for_each(|run| this.park(&mut parked, run));
            };
            if self.exclusively(EVERYWHERE, |this| park(this, EVERYWHERE)).is_err() {
                // The child runs on these before any handler can copy them.
                for pages in exclusion::callers_own() {
                    if !self.runs.at(pages).is_empty() {
                        self.at_any_rate(pages, |this| park(this, pages));
                    }
                }
            }
        }
        if self.runs.mapped() != (0, 0) {
            for (run, protection) in self.mapped_at(EVERYWHERE) {
                // The parent would go on writing to these while the child copied them.
                let original = run.original.filter(|_| !run.holds_only_queues);
                // SAFETY: only this run knows of its original mapping.
                original.inspect(|&original| unsafe { self.migration().read(run.pages, original) });
                parked.for_child.push(((run, protection), original.is_some()));
            }
        }
        parked
    }

    /// The program is about to remap `range`, so its other threads have no business there.
    pub fn park_for_remap(&mut self, range: Extent) -> Parked {
        let mut parked = self.suspend_copies();
        self.at_any_rate(range, |this| {
            this.mapped_at(range).into_iter().for_each(|run| this.park(&mut parked, run))
        });
        parked
    }

    /// Moves the pages to the file again. `place` gives the addresses that remain of each run's, if
    /// there are any, and where they are now.
    pub fn unpark(
        &mut self,
        parked: Parked,
        released: &[Extent],
        place: impl Fn(Extent) -> (Extent, u64),
    ) {
        for ((run, _), _) in parked.for_child.iter().filter(|(_, is_copied)| *is_copied) {
            // SAFETY: only this run knows of its original mapping.
            run.original.inspect(|&original| unsafe {
                migration::empty(Extent::new(original, run.pages.length))
            });
        }
        let mut remaining = super::runs::Runs::default();
        for run in &parked.runs {
            if let (kept @ Extent { length: 1.., .. }, address) = place(run.addresses()) {
                remaining.insert(Run { address: Some(address), ..run.part_at(kept) });
            }
        }
        for &range in released {
            remaining.at(range).into_iter().for_each(|run| remaining.remove(run.pages));
        }
        let remaining = remaining.in_file(EVERYWHERE);
        let move_all = |this: &mut Self| remaining.iter().for_each(|&run| this.move_again(run));
        if !remaining.is_empty() {
            self.at_any_rate(EVERYWHERE, move_all);
        }
        for run in &parked.runs {
            let left = self.runs.in_file(run.pages).into_iter().filter(|it| it.address.is_none());
            left.for_each(|left| self.note_released(left.pages));
        }
    }

    fn move_again(&mut self, run: Run) {
        let vmas = self.proc.vmas(run.addresses()).unwrap_or_default();
        self.reconcile(&vmas, run.addresses());
        for vma in
            vmas.into_iter().filter(|vma| !vma.is_shared).map(|vma| vma.clipped(run.addresses()))
        {
            // SAFETY: it has just been found private, and nothing else uses it.
            let moved = unsafe {
                self.migration().move_out(
                    vma,
                    run.part_at(vma.extent).pages.address,
                    keeps_original(vma),
                )
            };
            moved.inspect(|moved| {
                self.runs.insert(Run { original: moved.original, ..run.part(moved.pages) })
            });
        }
    }

    /// In the child of `fork`, which gets copies of what is still in the file, as on Linux.
    pub fn leave_to_parent(&self, parked: Parked) {
        for &((run, protection), is_copied) in &parked.for_child {
            // SAFETY: it was there just before the fork, and there is no other thread.
            unsafe {
                if self.migration().move_back((run, protection), !is_copied, |_| {}) == 0 {
                    // Its original mapping has `MADV_DONTFORK`.
                    migration::unmap(run.addresses());
                }
            }
        }
        // The suspension is the parent's to end.
        std::mem::forget(parked);
    }
}
