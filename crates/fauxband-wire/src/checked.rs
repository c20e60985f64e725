//! Booleans and enums in memory that another process can write.

use std::fmt;
use std::marker::PhantomData;
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

/// A `bool` or a one-byte enum, stored so that every byte is valid. One that is no `T` reads as
/// the default.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Checked<T>(u8, PhantomData<T>);

impl<T: TryFromBytes + Default> Checked<T> {
    #[inline(always)]
    pub fn get(self) -> T {
        T::try_read_from_bytes(&[self.0]).unwrap_or_default()
    }
}

impl<T: IntoBytes + Immutable> From<T> for Checked<T> {
    #[inline(always)]
    fn from(value: T) -> Self {
        const { assert!(size_of::<T>() == 1) };
        Self(value.as_bytes()[0], PhantomData)
    }
}

impl<T: IntoBytes + Immutable + Default> Default for Checked<T> {
    #[inline(always)]
    fn default() -> Self {
        T::default().into()
    }
}

impl<T: TryFromBytes + Default + Copy + PartialEq> PartialEq<T> for Checked<T> {
    #[inline(always)]
    fn eq(&self, other: &T) -> bool {
        self.get() == *other
    }
}

impl<T: TryFromBytes + Default + Copy + PartialEq> PartialEq for Checked<T> {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        self.get() == other.get()
    }
}

impl<T: TryFromBytes + Default + Copy + Eq> Eq for Checked<T> {}

impl<T: TryFromBytes + Default + Copy + fmt::Debug> fmt::Debug for Checked<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ib::Mtu;

    #[test]
    fn a_byte_that_is_no_variant_reads_as_the_default() {
        for byte in 0..=u8::MAX {
            let expected = Mtu::ALL.get(usize::from(byte)).copied().unwrap_or_default();
            assert_eq!(Checked::<Mtu>::read_from_bytes(&[byte]).unwrap().get(), expected);
            assert_eq!(Checked::<bool>::read_from_bytes(&[byte]).unwrap().get(), byte == 1);
        }
    }
}
