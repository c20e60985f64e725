//! Declares structs that mirror C ones, so that a test can check them against the real headers.

use std::fmt::Write as _;
use std::io::{self, Write as _};
use std::process::{Command, Stdio};
use zerocopy::{FromBytes, IntoBytes};

/// What a mirror claims about a C struct.
pub struct Layout {
    pub c_name: &'static str,
    pub size: usize,
    /// A name that starts with `_` has no field of that name in C.
    pub fields: &'static [(&'static str, usize)],
}

/// Declares mirrors of C structs, and for tests `LAYOUTS` with what they claim.
#[macro_export]
macro_rules! c_structs {
    ($($(#[$doc:meta])* struct $name:ident = $c_name:ident { $($field:ident: $type:ty),* $(,)? })*) => {
        $(
            #[doc = concat!("`struct ", stringify!($c_name), "`.")]
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
            #[repr(C)]
            pub struct $name { $(pub $field: $type),* }

            impl Default for $name {
                fn default() -> Self {
                    zerocopy::FromZeros::new_zeroed()
                }
            }
        )*

        #[cfg(test)]
        pub const LAYOUTS: &[$crate::layout::Layout] = &[$($crate::layout::Layout {
            c_name: stringify!($c_name),
            size: size_of::<$name>(),
            fields: &[$((stringify!($field), std::mem::offset_of!($name, $field))),*],
        }),*];
    };
}

/// Reads a struct that an older caller may have sent shorter, and a newer one longer.
pub fn read_any_length<T: FromBytes + IntoBytes>(bytes: &[u8]) -> T {
    let mut value = T::new_zeroed();
    let known = bytes.len().min(size_of::<T>());
    value.as_mut_bytes()[..known].copy_from_slice(&bytes[..known]);
    value
}

/// Has the C compiler check `layouts` against installed headers. A struct may have grown there.
pub fn check_against_headers(headers: &[&str], layouts: &[Layout]) -> io::Result<()> {
    let mut source = String::from("#include <stddef.h>\n");
    for header in headers {
        _ = writeln!(source, "#include <{header}>");
    }
    for Layout { c_name, size, fields } in layouts {
        _ = writeln!(source, "_Static_assert(sizeof(struct {c_name}) >= {size}, \"{c_name}\");");
        for (field, offset) in fields.iter().filter(|(field, _)| !field.starts_with('_')) {
            _ = writeln!(
                source,
                "_Static_assert(offsetof(struct {c_name}, {field}) == {offset}, \"{field}\");"
            );
        }
    }
    let mut compiler =
        Command::new("cc").args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped()).spawn()?;
    if let Some(mut input) = compiler.stdin.take() {
        input.write_all(source.as_bytes())?;
    }
    if compiler.wait()?.success() {
        return Ok(());
    }
    Err(io::Error::other("a layout differs, or libibverbs-dev or linux-libc-dev is missing"))
}
