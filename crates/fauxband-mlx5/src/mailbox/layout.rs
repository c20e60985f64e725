//! Declares the layouts of `mlx5_ifc.h`, with only the fields that the firmware reads or sets.

/// Each struct has its size in bytes, and each field its offset and width in bits.
macro_rules! prm {
    ($($(#[$doc:meta])* struct $name:ident[$size:literal] {
        $($field:ident: $type:ty = $at:literal / $bits:literal),* $(,)?
    })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct $name { $(pub $field: $type),* }

        #[allow(clippy::int_plus_one, reason = "some fields are one bit wide")]
        const _: () = {
            $(assert!(usize::div_ceil($at + $bits, 8) <= $size);)*
            $(assert!($bits <= <$type as fauxband_wire::bits::Field>::BITS);)*
        };

        #[allow(unused_variables)]
        impl fauxband_wire::bits::Field for $name {
            const ZERO: Self = Self { $($field: fauxband_wire::bits::Field::ZERO),* };
            const BITS: usize = $size * 8;

            fn put(self, bytes: &mut [u8], at: usize, _: usize) {
                $(self.$field.put(bytes, at + $at, $bits);)*
            }

            fn take(bytes: &[u8], at: usize, _: usize) -> Self {
                Self { $($field: fauxband_wire::bits::Field::take(bytes, at + $at, $bits)),* }
            }
        }
    )*};
}
pub(crate) use prm;

prm! {
    /// How every input starts. Most of those about an object have its number here.
    struct Header[16] {
        opcode: u16 = 0x0/16, vhca_tunnel_id: u16 = 0x20/16, op_mod: u16 = 0x30/16,
        number: u32 = 0x48/24,
    }
    /// How every output starts.
    struct Verdict[16] { status: u8 = 0x0/8, syndrome: u32 = 0x20/32 }
    /// The output of a command that makes an object.
    struct Numbered[16] { number: u32 = 0x48/24, ece: u32 = 0x60/32 }
    /// The output of a command that has nothing to say.
    struct Done[16] {}
}
