//! Knows the pages that hold a provider's queue and nothing else, which can move while other
//! threads run. The sign is a `posix_memalign` or an anonymous `mmap` of those whole pages by the
//! same thread just before, as providers get them.

use fauxband_wire::memory::Extent;
use std::cell::Cell;

thread_local! {
    /// A queue takes one or two rings, and perhaps new pages of doorbell records.
    static BLOCKS: Cell<[Extent; 3]> = const { Cell::new([Extent::new(0, 0); 3]) };
}

pub fn note_allocation(block: Extent) {
    let [newest, older, _] = BLOCKS.get();
    BLOCKS.set([block, newest, older]);
}

pub fn forget(pages: Extent) {
    BLOCKS.set(
        BLOCKS.get().map(|block| if block.overlaps(pages) { Extent::default() } else { block }),
    );
}

/// Each block counts once.
pub fn take(pages: Extent) -> bool {
    let is_fresh =
        BLOCKS.get().iter().any(|block| block.address == pages.address && block.contains(pages));
    if is_fresh {
        forget(pages);
    }
    is_fresh
}
