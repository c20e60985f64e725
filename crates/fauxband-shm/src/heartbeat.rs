//! Tells, for the price of a load, whether a thread of another process still exists.

use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use zerocopy::FromBytes;

/// A robust futex. The kernel marks it when its thread exits, is killed, or is ended by another
/// thread's `exec`, before anybody can wait for the process (`robust-futex-ABI.rst`).
#[derive(FromBytes)]
#[repr(transparent)]
pub struct Heartbeat(AtomicU32);

/// `struct robust_list_head`, and the one entry of its list.
#[derive(Default)]
#[repr(C)]
struct RobustList {
    first: AtomicUsize,
    futex_offset: AtomicUsize,
    pending: AtomicUsize,
    entry: AtomicUsize,
}

impl Heartbeat {
    /// Ties it to the calling thread, whose robust mutexes of the C library stop being robust.
    pub fn start(&'static self) {
        let list: &RobustList = Box::leak(Box::default());
        let (head, entry) = (list.first.as_ptr() as usize, list.entry.as_ptr() as usize);
        list.first.store(entry, Ordering::Relaxed);
        list.entry.store(head, Ordering::Relaxed);
        list.futex_offset.store((self.0.as_ptr() as usize).wrapping_sub(entry), Ordering::Relaxed);
        let head_size = std::mem::offset_of!(RobustList, entry);
        // SAFETY: the list is well formed and, like the futex, is never freed. Where the call is
        // missing, a death shows only once the daemon has seen it.
        unsafe { libc::syscall(libc::SYS_set_robust_list, head, head_size) };
        self.assume(rustix::thread::gettid().as_raw_nonzero().get() as u32);
    }

    /// Declares `thread` alive, with nothing watching it.
    pub fn assume(&self, thread: u32) {
        self.0.store(thread, Ordering::SeqCst);
    }

    pub fn stop(&self) {
        self.assume(0);
    }

    /// The thread's id, while it lives. The kernel clears the id as it marks the futex.
    #[inline]
    pub fn thread(&self) -> Option<u32> {
        Some(self.0.load(Ordering::Acquire) & libc::FUTEX_TID_MASK).filter(|&thread| thread != 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use zerocopy::FromZeros;

    #[test]
    #[cfg_attr(miri, ignore = "it makes system calls")]
    fn it_stops_with_its_thread() {
        let heartbeat: &Heartbeat = Box::leak(Box::new(Heartbeat::new_zeroed()));
        let seen_inside = std::thread::spawn(|| {
            heartbeat.start();
            heartbeat.thread()
        });
        assert!(seen_inside.join().unwrap().is_some());
        assert_eq!(heartbeat.thread(), None);
    }
}
