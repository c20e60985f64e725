//! A sequence lock whose writer is named, as a [`Locked`]'s holder is.

use crate::atomic::{AtomicU32, AtomicU64, fence};
use crate::lock::{Dead, Guard, Locked};
use fauxband_wire::memory::ProcessId;
use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const WORD: usize = size_of::<u64>();

/// A value that is read often, without writing to its cache line, and seldom changed.
#[derive(FromBytes)]
#[repr(C)]
pub struct Published<T> {
    /// Odd during a change.
    version: AtomicU32,
    writer: Locked<()>,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only as atomic words.
unsafe impl<T: Send> Sync for Published<T> {}

impl<T: FromBytes + IntoBytes + Immutable> Published<T> {
    #[inline(always)]
    fn words(&self) -> &[AtomicU64] {
        const { assert!(align_of::<T>() == WORD) };
        // SAFETY: the value is whole aligned words in a cell, has no padding, and may be any bytes.
        unsafe { std::slice::from_raw_parts(self.value.get().cast(), size_of::<T>() / WORD) }
    }

    #[inline(always)]
    fn load(&self) -> T {
        let mut value = T::new_zeroed();
        for (bytes, word) in value.as_mut_bytes().as_chunks_mut().0.iter_mut().zip(self.words()) {
            *bytes = word.load(Relaxed).to_ne_bytes();
        }
        value
    }

    /// The value, unless it is being changed.
    #[inline(always)]
    pub fn read(&self) -> Option<T> {
        let version = self.version.load(Acquire);
        let value = self.load();
        fence(Acquire);
        (version.is_multiple_of(2) && version == self.version.load(Relaxed)).then_some(value)
    }

    /// Changes the value, unless somebody else is doing so.
    pub fn update<R>(&self, me: ProcessId, change: impl FnOnce(&mut T) -> R) -> Option<R> {
        Some(self.change(self.writer.try_lock(me)?, change))
    }

    /// If `dead` was changing the value, lets `mend` put it right.
    pub fn recover(&self, dead: Dead, me: ProcessId, mend: impl FnOnce(&mut T)) {
        if let Some(guard) = self.writer.take_over(dead, me) {
            self.change(guard, mend);
        }
    }

    fn change<R>(&self, _writer: Guard<'_, ()>, change: impl FnOnce(&mut T) -> R) -> R {
        let mut value = self.load();
        let result = change(&mut value);
        let changing = self.version.load(Relaxed) | 1;
        self.version.store(changing, Relaxed);
        fence(Release);
        for (word, bytes) in self.words().iter().zip(value.as_bytes().as_chunks().0) {
            word.store(u64::from_ne_bytes(*bytes), Relaxed);
        }
        self.version.store(changing.wrapping_add(1), SeqCst);
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model;
    use std::thread;
    use zerocopy::FromZeros;

    fn increment<const N: usize>(cell: &Published<[u64; N]>, writer: u32) -> bool {
        cell.update(ProcessId(writer), |value| *value = [value[0] + 1; N]).is_some()
    }

    #[test]
    fn readers_never_see_half_a_change_and_writers_lose_none() {
        const CHANGES: u64 = if cfg!(miri) { 20 } else { 20_000 };
        let cell = &Published::<[u64; 16]>::new_zeroed();
        thread::scope(|scope| {
            for writer in 1..=2 {
                scope.spawn(move || {
                    for _ in 0..CHANGES {
                        while !increment(cell, writer) {
                            thread::yield_now();
                        }
                        assert!(cell.read().is_none_or(|value| value == [value[0]; 16]));
                    }
                });
            }
        });
        assert_eq!(cell.read(), Some([2 * CHANGES; 16]));
    }

    #[test]
    fn a_change_that_its_writer_did_not_live_to_end_is_hidden_until_it_is_mended() {
        let cell = Published::<[u64; 2]>::new_zeroed();
        std::mem::forget(cell.writer.try_lock(ProcessId(1)));
        cell.version.store(1, Relaxed);
        cell.words()[0].store(7, Relaxed);
        assert_eq!(cell.read(), None);
        // SAFETY: its guard has been forgotten.
        cell.recover(unsafe { Dead::new(ProcessId(1)) }, ProcessId(2), |it| it[1] = it[0]);
        assert_eq!(cell.read(), Some([7; 2]));
    }

    #[test]
    #[cfg_attr(miri, ignore = "loom switches stacks")]
    fn in_every_interleaving_a_reader_gets_a_whole_value_or_none() {
        model::check(|cell: &'static Published<[u64; 2]>| {
            let writer = loom::thread::spawn(|| assert!(increment(cell, 1) && increment(cell, 1)));
            let reader = loom::thread::spawn(|| cell.read());
            assert!(reader.join().unwrap().is_none_or(|[first, second]| first == second));
            writer.join().unwrap();
        });
    }

    #[test]
    #[cfg_attr(miri, ignore = "loom switches stacks")]
    fn in_every_interleaving_no_change_is_lost() {
        model::check(|cell: &'static Published<[u64; 2]>| {
            let writers = [1, 2].map(|id| loom::thread::spawn(move || increment(cell, id)));
            let changes = writers.map(|writer| u64::from(writer.join().unwrap()));
            assert_eq!(cell.read(), Some([changes[0] + changes[1]; 2]));
        });
    }
}
