//! Tells a program that unmaps registered memory by mistake from one that does so by design.
//!
//! A cache of registrations lets its user unmap first, learns of that, and deregisters later. It
//! learns by patching `munmap`, which it has to look up, or from a userfaultfd.

use fauxband_engine::Engine;
use fauxband_transport::report::Report;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

/// As many as the daemon keeps.
const MOST_REPORTS: u32 = 8;
const DESCRIPTORS: u32 = 1024;

static IS_LOADED: AtomicBool = AtomicBool::new(false);
static WATCHES: AtomicBool = AtomicBool::new(false);
static REPORTS: AtomicU32 = AtomicU32::new(0);

pub fn note_loaded() {
    IS_LOADED.store(true, Relaxed);
}

/// Sanitizers and this library look up the next `munmap` at the start, only to call it.
pub fn note_search(is_for_next: bool) {
    if !is_for_next || IS_LOADED.load(Relaxed) {
        WATCHES.store(true, Relaxed);
    }
}

/// It opens nothing, which would disturb the numbering of descriptors.
fn has_userfaultfd() -> bool {
    const NAME: &[u8] = b"anon_inode:[userfaultfd]";
    (0..DESCRIPTORS).any(|fd| {
        let (path, mut target) = (format!("/proc/self/fd/{fd}"), [0_u8; NAME.len()]);
        rustix::fs::readlinkat_raw(rustix::fs::CWD, path, &mut target[..]).is_ok() && target == NAME
    })
}

#[cold]
pub fn report(engine: &Engine, report: Report) {
    if WATCHES.load(Relaxed) || REPORTS.load(Relaxed) >= MOST_REPORTS {
        return;
    }
    REPORTS.fetch_add(1, Relaxed);
    if has_userfaultfd() { WATCHES.store(true, Relaxed) } else { engine.report(report) }
}
