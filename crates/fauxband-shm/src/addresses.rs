//! Where the library's own mappings go.
//!
//! The kernel would put them in the gaps that the program has just left. But a card's verbs map
//! nothing, so a program may count on mapping those addresses again, even with `MAP_FIXED`.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const HUGE_PAGE: u64 = 2 << 20;

static USED: AtomicU64 = AtomicU64::new(0);

/// A hint for `mmap`. It lies far below the libraries, from which mappings grow down.
pub fn spare_addresses(length: u64) -> *mut c_void {
    let library = &raw const USED as u64;
    let room = (library / 256).next_multiple_of(HUGE_PAGE);
    let next = USED.fetch_add(length.next_multiple_of(crate::page_size()), Relaxed) % room;
    std::ptr::without_provenance_mut(
        (library.saturating_sub(2 * room) / HUGE_PAGE * HUGE_PAGE + next) as usize,
    )
}
