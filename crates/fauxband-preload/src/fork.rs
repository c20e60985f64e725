//! What `fork` means here. A child keeps the descriptors of devices, as on Linux, and nothing else:
//! it has copies of the rings, and attaches by itself if it uses a device.

use crate::network::route_netlink;
use crate::{INSIDE, allocator, attachment, private_fd, rings, watch};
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
    rings::SHARED.acquire();
    watch::REGIONS.acquire();
    route_netlink::WAITING.acquire();
    allocator::HEAP.0.acquire();
}

extern "C" fn after() {
    allocator::HEAP.0.release();
    route_netlink::WAITING.release();
    watch::REGIONS.release();
    rings::SHARED.release();
    attachment::ATTACHING.release();
    INSIDE.set(WAS_INSIDE.get());
}

extern "C" fn in_child() {
    after();
    adopt_process();
    THREAD_ID.set(0);
    if let Some(attachment) = attachment::abandon() {
        rings::make_private(attachment);
    }
    watch::forget_all();
    private_fd::close_all();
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

    fn acquire(&self) {
        for tries in 0_u32.. {
            if !self.held.swap(true, Ordering::Acquire) {
                return;
            }
            // Yielding would not let a holder of lower priority run.
            match tries {
                ..100 => std::hint::spin_loop(),
                _ => {
                    _ = rustix::thread::nanosleep(&rustix::time::Timespec {
                        tv_sec: 0,
                        tv_nsec: 1000,
                    })
                }
            }
        }
    }

    fn release(&self) {
        self.held.store(false, Ordering::Release);
    }

    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        struct Held<'a, T>(&'a ForkLock<T>);
        impl<T> Drop for Held<'_, T> {
            fn drop(&mut self) {
                self.0.release();
            }
        }
        self.acquire();
        let _held = Held(self);
        // SAFETY: the lock is held.
        work(unsafe { &mut *self.value.get() })
    }
}
