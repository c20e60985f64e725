//! Keeps small buffers in the page file between their registrations, once the program has shown
//! that it registers them again and again. Each move would otherwise stop all its threads.

use fauxband_wire::memory::Extent;
use std::collections::VecDeque;

const MOST_BUFFERS: usize = 16;
const MOST_BYTES: u64 = 256 << 10;

/// Each list has its oldest first.
#[derive(Default)]
pub struct Reuse {
    /// By address, the buffers that were last unpinned.
    recent: VecDeque<Extent>,
    /// By offset, the pages that keep a pin for this reason alone.
    kept: VecDeque<Extent>,
}

/// Puts `newest` last, and returns the entry that leaves: its equal, or the oldest of too many.
fn refresh(list: &mut VecDeque<Extent>, newest: Extent) -> Option<Extent> {
    let equal = list.iter().position(|&entry| entry == newest);
    let leaving =
        equal.or((list.len() == MOST_BUFFERS).then_some(0)).and_then(|at| list.remove(at));
    list.push_back(newest);
    leaving
}

impl Reuse {
    /// A region at `addresses` with these `pages` has gone. Returns the pages to unpin.
    pub fn retire(&mut self, addresses: Extent, pages: Vec<Extent>) -> Vec<Extent> {
        if addresses.length > MOST_BYTES || refresh(&mut self.recent, addresses) != Some(addresses)
        {
            return pages;
        }
        pages.into_iter().filter_map(|pages| refresh(&mut self.kept, pages)).collect()
    }

    pub fn take_all(&mut self) -> Vec<Extent> {
        std::mem::take(self).kept.into()
    }
}
