//! Atomics for values that are not integers, stored so that every bit pattern is valid.

use std::marker::PhantomData;
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering};
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

/// In place of an `AtomicBool`, for which a byte above 1 is undefined behaviour.
#[derive(FromBytes)]
#[repr(transparent)]
pub struct AtomicFlag(AtomicU8);

impl AtomicFlag {
    #[inline]
    pub fn load(&self, order: Ordering) -> bool {
        self.0.load(order) != 0
    }

    #[inline]
    pub fn store(&self, value: bool, order: Ordering) {
        self.0.store(value.into(), order);
    }

    #[inline]
    pub fn swap(&self, value: bool, order: Ordering) -> bool {
        self.0.swap(value.into(), order) != 0
    }

    pub fn fetch_or(&self, value: bool, order: Ordering) -> bool {
        self.0.fetch_or(value.into(), order) != 0
    }
}

/// A field of up to four bytes under a lock, which is still read after its holder has been killed.
/// Each store is a release, so those that were made are the first ones in program order.
#[derive(Default, FromBytes)]
#[repr(transparent)]
pub struct Ordered<T>(AtomicU32, PhantomData<T>);

impl<T: TryFromBytes + IntoBytes + Immutable + Default> Ordered<T> {
    /// Bytes that are no `T` read as the default.
    #[inline(always)]
    pub fn get(&self) -> T {
        let word = self.0.load(Ordering::Relaxed).to_ne_bytes();
        T::try_read_from_bytes(&word[..size_of::<T>()]).unwrap_or_default()
    }

    #[inline(always)]
    pub fn set(&self, value: T) {
        const { assert!(size_of::<T>() <= size_of::<u32>()) };
        let mut word = [0; size_of::<u32>()];
        word[..size_of::<T>()].copy_from_slice(value.as_bytes());
        self.0.store(u32::from_ne_bytes(word), Ordering::Release);
    }
}
