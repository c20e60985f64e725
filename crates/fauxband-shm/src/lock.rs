//! Locks that name their holder and never sleep, so that a holder that is stopped or killed
//! cannot hang anybody.

use fauxband_wire::memory::ProcessId;
use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU32, Ordering, fence};
use zerocopy::FromZeros;

/// A value in shared memory that one thread of one process uses at a time.
#[derive(FromZeros)]
#[repr(C)]
pub struct Locked<T> {
    holder: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only through a guard, of which there is one at a time.
unsafe impl<T: Send> Sync for Locked<T> {}

impl<T> Locked<T> {
    #[inline]
    pub fn try_lock(&self, me: ProcessId) -> Option<Guard<'_, T>> {
        self.take_over(ProcessId::default(), me)
    }

    /// Takes the lock from a holder of which no thread is left.
    #[inline]
    pub fn take_over(&self, dead: ProcessId, me: ProcessId) -> Option<Guard<'_, T>> {
        self.holder.compare_exchange(dead.0, me.0, Ordering::SeqCst, Ordering::Relaxed).ok()?;
        Some(Guard { lock: self })
    }

    #[inline]
    pub fn holder(&self) -> Option<ProcessId> {
        Some(ProcessId(self.holder.load(Ordering::SeqCst))).filter(|holder| holder.0 != 0)
    }
}

impl<T: Copy> Locked<T> {
    /// A copy made without the lock. Its fields may be of different ages, so `T` may hold no enum
    /// with data.
    pub fn peek(&self) -> T {
        // SAFETY: the pointer is valid, and each field is always a valid value by itself.
        unsafe { self.value.get().read_volatile() }
    }
}

pub struct Guard<'a, T> {
    lock: &'a Locked<T>,
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the lock is held.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the lock is held, and this is its only guard.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.lock.holder.store(0, Ordering::Release);
    }
}

/// A value that is read often, without writing to its cache line, and seldom changed.
#[derive(FromZeros)]
#[repr(C)]
pub struct Published<T> {
    /// Odd during a change.
    version: AtomicU32,
    writer: Locked<()>,
    value: UnsafeCell<T>,
}

// SAFETY: writers exclude each other, and readers discard a copy made during a change.
unsafe impl<T: Copy + Send> Sync for Published<T> {}

impl<T: Copy> Published<T> {
    /// The value, unless it is being changed.
    #[inline]
    pub fn read(&self) -> Option<T> {
        let version = self.version.load(Ordering::Acquire);
        // SAFETY: the pointer is valid, and the copy is not taken for a `T` yet.
        let copy = unsafe { self.value.get().cast::<MaybeUninit<T>>().read() };
        fence(Ordering::Acquire);
        let whole = version.is_multiple_of(2) && version == self.version.load(Ordering::Relaxed);
        // SAFETY: no change overlapped the copy.
        whole.then(|| unsafe { copy.assume_init() })
    }

    /// Changes the value, unless somebody else is doing so.
    pub fn update<R>(&self, me: ProcessId, change: impl FnOnce(&mut T) -> R) -> Option<R> {
        Some(self.change(self.writer.try_lock(me)?, change))
    }

    /// If `dead` was changing the value, lets `mend` put it right.
    pub fn recover(&self, dead: ProcessId, me: ProcessId, mend: impl FnOnce(&mut T)) {
        if self.writer.holder() == Some(dead)
            && let Some(guard) = self.writer.take_over(dead, me)
        {
            self.change(guard, mend);
        }
    }

    fn change<R>(&self, _writer: Guard<'_, ()>, change: impl FnOnce(&mut T) -> R) -> R {
        // SAFETY: only the holder of `writer` changes the value.
        let mut value = unsafe { self.value.get().read() };
        let result = change(&mut value);
        let changing = self.version.load(Ordering::Relaxed) | 1;
        self.version.store(changing, Ordering::Relaxed);
        fence(Ordering::Release);
        // SAFETY: as above, and readers know of the change.
        unsafe { self.value.get().write(value) };
        self.version.store(changing.wrapping_add(1), Ordering::SeqCst);
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::thread;

    #[test]
    fn only_the_named_holder_can_be_taken_over() {
        let lock = Locked::<u32>::new_zeroed();
        std::mem::forget(lock.try_lock(ProcessId(1)).unwrap());
        assert!(lock.try_lock(ProcessId(2)).is_none());
        assert!(lock.take_over(ProcessId(3), ProcessId(2)).is_none());
        drop(lock.take_over(ProcessId(1), ProcessId(2)).unwrap());
        assert_eq!(lock.holder(), None);
    }

    #[test]
    fn readers_never_see_half_a_change_and_writers_lose_none() {
        let cell = Published::<[u64; 16]>::new_zeroed();
        thread::scope(|scope| {
            for writer in 1..=2 {
                let cell = &cell;
                scope.spawn(move || {
                    for _ in 0..20_000 {
                        while cell.update(ProcessId(writer), |v| *v = [v[0] + 1; 16]).is_none() {
                            thread::yield_now();
                        }
                        assert!(cell.read().is_none_or(|value| value == [value[0]; 16]));
                    }
                });
            }
        });
        assert_eq!(cell.read(), Some([40_000; 16]));
    }
}
