//! Layouts as the specification's tables give them: big-endian fields of any width, one after
//! the other. The widths are also what an SA query's component mask counts.

use crate::ib::{Gid, Guid, Lid, Pkey};

pub trait Field: Copy {
    const ZERO: Self;
    /// Its width, unless a layout gives it a smaller one.
    const BITS: usize;

    fn put(self, bytes: &mut [u8], at: usize, bits: usize);
    fn take(bytes: &[u8], at: usize, bits: usize) -> Self;

    /// Adds the widths of its innermost fields.
    fn components(bits: usize, widths: &mut Vec<usize>) {
        widths.push(bits);
    }

    /// From the start of `bytes`, which must have room for it.
    fn decode(bytes: &[u8]) -> Self {
        Self::take(&bytes[..Self::BITS / 8], 0, Self::BITS)
    }

    fn encode(self, bytes: &mut [u8]) {
        self.put(&mut bytes[..Self::BITS / 8], 0, Self::BITS);
    }
}

impl Field for u64 {
    const ZERO: Self = 0;
    const BITS: usize = 64;

    #[inline(always)]
    fn put(self, bytes: &mut [u8], at: usize, bits: usize) {
        let end = (at + bits).div_ceil(8);
        let shift = end * 8 - at - bits;
        let (mut mask, mut value) = (((1_u128 << bits) - 1) << shift, u128::from(self) << shift);
        for byte in bytes[at / 8..end].iter_mut().rev() {
            *byte = *byte & !mask as u8 | (value & mask) as u8;
            (mask, value) = (mask >> 8, value >> 8);
        }
    }

    #[inline(always)]
    fn take(bytes: &[u8], at: usize, bits: usize) -> Self {
        let end = (at + bits).div_ceil(8);
        let whole = bytes[at / 8..end].iter().fold(0, |all, &byte| all << 8 | u128::from(byte));
        (whole >> (end * 8 - at - bits) & ((1 << bits) - 1)) as u64
    }
}

macro_rules! numbers {
    ($($type:ty: $bits:literal, |$value:ident| $widened:expr, $narrowed:expr;)*) => {$(
        impl Field for $type {
            const ZERO: Self = { let $value = 0_u64; $narrowed };
            const BITS: usize = $bits;

            #[inline(always)]
            fn put(self, bytes: &mut [u8], at: usize, bits: usize) {
                let $value = self;
                u64::from($widened).put(bytes, at, bits);
            }

            #[inline(always)]
            fn take(bytes: &[u8], at: usize, bits: usize) -> Self {
                let $value = u64::take(bytes, at, bits);
                $narrowed
            }
        }
    )*};
}

numbers! {
    bool: 1, |value| value, value != 0;
    u8: 8, |value| value, value as u8;
    u16: 16, |value| value, value as u16;
    u32: 32, |value| value, value as u32;
    Lid: 16, |value| value.0, Lid(value as u16);
    Pkey: 16, |value| value.0, Pkey(value as u16);
    Guid: 64, |value| value.0, Guid(value);
}

/// The elements share the width equally.
impl<T: Field, const N: usize> Field for [T; N] {
    const ZERO: Self = [T::ZERO; N];
    const BITS: usize = T::BITS * N;

    #[inline(always)]
    fn put(self, bytes: &mut [u8], at: usize, bits: usize) {
        for (index, element) in self.into_iter().enumerate() {
            element.put(bytes, at + index * (bits / N), bits / N);
        }
    }

    #[inline(always)]
    fn take(bytes: &[u8], at: usize, bits: usize) -> Self {
        std::array::from_fn(|index| T::take(bytes, at + index * (bits / N), bits / N))
    }
}

impl Field for Gid {
    const ZERO: Self = Self([0; 16]);
    const BITS: usize = 128;

    fn put(self, bytes: &mut [u8], at: usize, bits: usize) {
        self.0.put(bytes, at, bits);
    }

    fn take(bytes: &[u8], at: usize, bits: usize) -> Self {
        Self(Field::take(bytes, at, bits))
    }
}

/// Declares layouts. Each has its size in bytes, which the compiler checks, and its fields are as
/// wide as their types unless a width follows.
macro_rules! layouts {
    (@width $type:ty) => { <$type as $crate::bits::Field>::BITS };
    (@width $type:ty, $bits:literal) => { $bits };
    ($($(#[$doc:meta])* struct $name:ident[$size:literal] {
        $($(#[$field_doc:meta])* $field:ident: $type:ty $(= $bits:literal)?),* $(,)?
    })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct $name { $($(#[$field_doc])* pub $field: $type),* }

        const _: () = assert!($size * 8 == 0 $(+ layouts!(@width $type $(, $bits)?))*);

        impl Default for $name {
            fn default() -> Self {
                <Self as $crate::bits::Field>::ZERO
            }
        }

        #[allow(unused_assignments)]
        impl $crate::bits::Field for $name {
            const ZERO: Self = Self { $($field: <$type as $crate::bits::Field>::ZERO),* };
            const BITS: usize = $size * 8;

            #[inline(always)]
            fn put(self, bytes: &mut [u8], mut at: usize, _: usize) {
                $(
                    self.$field.put(bytes, at, layouts!(@width $type $(, $bits)?));
                    at += layouts!(@width $type $(, $bits)?);
                )*
            }

            #[inline(always)]
            fn take(bytes: &[u8], mut at: usize, _: usize) -> Self {
                $(
                    let $field = $crate::bits::Field::take(bytes, at, layouts!(@width $type $(, $bits)?));
                    at += layouts!(@width $type $(, $bits)?);
                )*
                Self { $($field),* }
            }

            fn components(_: usize, widths: &mut Vec<usize>) {
                $(<$type as $crate::bits::Field>::components(layouts!(@width $type $(, $bits)?), widths);)*
            }
        }
    )*};
}
pub(crate) use layouts;

#[cfg(test)]
mod tests {
    use super::*;

    layouts! {
        struct Inner[1] { flag: bool, rest: u8 = 7 }
        struct Outer[6] { high: u8 = 4, across: u32 = 20, inner: Inner, nibbles: [u8; 4] = 16 }
    }

    #[test]
    fn fields_follow_each_other_from_the_top_bit_and_are_cut_to_their_widths() {
        let inner = Inner { flag: true, rest: 1 };
        let value = Outer { high: 0xa, across: 0x12345, inner, nibbles: [1, 2, 3, 4] };
        let mut bytes = [0xff; 7];
        Outer { across: 0xf1_2345, ..value }.encode(&mut bytes);
        assert_eq!(bytes, [0xa1, 0x23, 0x45, 0x81, 0x12, 0x34, 0xff]);
        assert_eq!(Outer::decode(&bytes), value);

        let mut widths = Vec::new();
        Outer::components(0, &mut widths);
        assert_eq!(widths, [4, 20, 1, 7, 16]);
    }
}
