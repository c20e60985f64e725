//! What `fork` means here. A child keeps the descriptors of devices, as on Linux, and nothing else:
//! it has copies of the pinned pages, and attaches by itself if it uses a device.

use crate::network::route_netlink;
use crate::{INSIDE, KeptErrno, allocator, attachment, pinning, private_fd};
use libc::c_long;
use rustix::thread::{Timespec, nanosleep};
use std::cell::{Cell, UnsafeCell};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

static PID: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static THREAD_ID: Cell<u32> = const { Cell::new(0) };
    static WAS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

pub fn pid() -> u32 {
    rustix::process::getpid().as_raw_nonzero().get() as u32
}

/// False in the child of `vfork`, which must not change its parent's memory.
pub fn is_own_process() -> bool {
    pid() == PID.load(Ordering::Relaxed)
}

pub fn adopt_process() {
    PID.store(pid(), Ordering::Relaxed);
}

#[inline]
pub fn thread_id() -> u32 {
    THREAD_ID.with(|id| {
        if id.get() == 0 {
            id.set(rustix::thread::gettid().as_raw_nonzero().get() as u32);
        }
        id.get()
    })
}

/// At load, so that the handlers are the last to run before a fork and the first after it.
pub fn prepare_for_forks() {
    adopt_process();
    // SAFETY: the handlers are in a library that is never unloaded.
    unsafe { libc::pthread_atfork(Some(before), Some(after), Some(in_child)) };
}

/// Other libraries' handlers may still run while the locks are held, and call hooks.
extern "C" fn before() {
    WAS_INSIDE.set(INSIDE.replace(true));
    attachment::ATTACHING.acquire();
    pinning::before_fork();
    route_netlink::WAITING.acquire();
    allocator::HEAP.0.acquire();
}

fn release_locks(pins: fn()) {
    allocator::HEAP.0.release();
    route_netlink::WAITING.release();
    pins();
    attachment::ATTACHING.release();
    INSIDE.set(WAS_INSIDE.get());
}

extern "C" fn after() {
    let _errno = KeptErrno::new();
    release_locks(pinning::after_fork);
}

pub extern "C" fn in_child() {
    release_locks(pinning::in_child);
    adopt_process();
    THREAD_ID.set(0);
    attachment::abandon();
    private_fd::close_all();
}

/// Around a `call` that forks, and runs no handlers by itself.
pub fn with_handlers(call: impl FnOnce() -> c_long) -> c_long {
    before();
    let child = call();
    if child == 0 {
        in_child()
    } else {
        after()
    }
    child
}

/// A lock that can be held across `fork`, and released on both sides.
pub struct ForkLock<T> {
    held: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only while the lock is held.
unsafe impl<T: Send> Sync for ForkLock<T> {}

impl<T> ForkLock<T> {
    pub const fn new(value: T) -> Self {
        Self { held: AtomicBool::new(false), value: UnsafeCell::new(value) }
    }

    /// Returns false if it gave up.
    fn acquire_unless(&self, gives_up: impl Fn() -> bool) -> bool {
        let mut tries = 0_u32;
        while self.held.swap(true, Ordering::Acquire) {
            tries = tries.saturating_add(1);
            // Yielding would not let a holder of lower priority run.
            match tries {
                ..100 => std::hint::spin_loop(),
                _ if gives_up() => return false,
                _ => _ = nanosleep(&Timespec { tv_sec: 0, tv_nsec: 1000 }),
            }
        }
        true
    }

    pub fn acquire(&self) {
        self.acquire_unless(|| false);
    }

    pub fn release(&self) {
        self.held.store(false, Ordering::Release);
    }

    /// # Safety
    /// The caller holds the lock for as long as it uses the value.
    #[expect(clippy::mut_from_ref)]
    pub unsafe fn value(&self) -> &mut T {
        // SAFETY: by the caller.
        unsafe { &mut *self.value.get() }
    }

    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        self.acquire();
        // SAFETY: it has just been acquired.
        unsafe { self.release_after(work) }
    }

    pub fn with_unless<R>(
        &self,
        gives_up: impl Fn() -> bool,
        work: impl FnOnce(&mut T) -> R,
    ) -> Option<R> {
        // SAFETY: it has just been acquired.
        self.acquire_unless(gives_up).then(|| unsafe { self.release_after(work) })
    }

    unsafe fn release_after<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        struct Held<'a, T>(&'a ForkLock<T>);
        impl<T> Drop for Held<'_, T> {
            fn drop(&mut self) {
                self.0.release();
            }
        }
        let _held = Held(self);
        // SAFETY: the caller holds the lock.
        work(unsafe { self.value() })
    }
}
