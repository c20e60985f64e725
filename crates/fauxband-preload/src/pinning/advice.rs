//! `madvise` on pages that have moved to the page file, where Linux would take them for shared.

use super::migration::is_locked;
use super::private::PrivatePages;
use fauxband_wire::memory::Extent;
use libc::c_int;

const MADV_GUARD_INSTALL: c_int = 102;

/// Whether the addresses have other pages afterwards.
pub fn discards(advice: c_int) -> bool {
    [libc::MADV_DONTNEED, libc::MADV_DONTNEED_LOCKED, MADV_GUARD_INSTALL].contains(&advice)
}

impl PrivatePages {
    /// Gives each run at `range` its original mapping back, and leaves its pages to their keys.
    pub fn discard(&mut self, range: Extent, advice: c_int) {
        if self.runs.at(range).is_empty() {
            return;
        }
        for (run, protection) in self.mapped_at(range) {
            // Linux gives up at the first mapping that refuses.
            if advice != libc::MADV_DONTNEED_LOCKED && is_locked(run.addresses()) {
                return;
            }
            // SAFETY: it has just been found there, and the program wants its contents gone.
            unsafe {
                self.migration()
                    .move_back((run, protection), false, |pages| self.note_released(pages))
            };
        }
    }

    /// The same after a discard that no hook saw. The addresses may be in use again, so they keep
    /// their contents.
    pub fn discard_late(&mut self, range: Extent) {
        if !self.runs.at(range).is_empty() {
            _ = self.exclusively(range, |this| {
                for run in this.mapped_at(range) {
                    // SAFETY: it has just been found there, and nothing else runs.
                    unsafe {
                        this.migration().move_back(run, true, |pages| this.note_released(pages))
                    };
                }
            });
        }
    }

    /// The ranges that other advice for `range` is to be given for. An original mapping keeps it
    /// for later, and gives the answer of private memory.
    pub fn targets_of_advice(&mut self, range: Extent, advice: c_int) -> Vec<Extent> {
        let brings_in = [libc::MADV_POPULATE_READ, libc::MADV_POPULATE_WRITE].contains(&advice);
        if brings_in || self.runs.at(range).is_empty() {
            return vec![range];
        }
        let (mut targets, mut next) = (Vec::new(), range.address);
        for (run, _) in self.mapped_at(range) {
            targets.push(Extent::between(next, run.addresses().address));
            next = run.addresses().end();
            if let Some(original) = run.original {
                targets.push(Extent::new(original, run.pages.length));
                // The advice may split that mapping, and one `mremap` cannot move two.
                self.runs.insert(run);
            }
        }
        targets.push(Extent::between(next, range.end()));
        targets.retain(|target| target.length > 0);
        targets
    }
}
