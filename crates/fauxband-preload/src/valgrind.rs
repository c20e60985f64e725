//! Client requests, by which Valgrind is told what it cannot see. They do nothing without it.

use fauxband_wire::memory::Extent;
use std::arch::asm;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const RUNNING_ON_VALGRIND: u64 = 0x1001;
const CHANGE_ERR_DISABLEMENT: u64 = 0x1801;
const MAKE_MEM_DEFINED_IF_ADDRESSABLE: u64 = 0x4d43_000b;

static PRESENT: AtomicBool = AtomicBool::new(false);

/// The sequence of `valgrind.h`: rotations that add up to a whole turn, then a move to itself.
fn request(code: u64, first: u64, second: u64) -> u64 {
    let arguments = [code, first, second, 0, 0, 0];
    let mut result = 0;
    // SAFETY: on a real CPU these instructions change nothing but the flags.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") arguments.as_ptr(), inout("rdx") result, options(nostack));
        #[cfg(target_arch = "aarch64")]
        asm!("ror x12, x12, #3", "ror x12, x12, #13", "ror x12, x12, #51", "ror x12, x12, #61",
            "orr x10, x10, x10",
            in("x4") arguments.as_ptr(), inout("x3") result, options(nostack));
    }
    result
}

pub fn detect() {
    PRESENT.store(request(RUNNING_ON_VALGRIND, 0, 0) != 0, Relaxed);
}

#[inline]
pub fn is_present() -> bool {
    PRESENT.load(Relaxed)
}

/// A card reads padding and unset bytes without a report, and so must we.
#[inline]
pub fn set_reporting(on: bool) {
    if is_present() {
        request(CHANGE_ERR_DISABLEMENT, if on { u64::MAX } else { 1 }, 0);
    }
}

pub fn mark_written(bytes: Extent) {
    request(MAKE_MEM_DEFINED_IF_ADDRESSABLE, bytes.address, bytes.length);
}
