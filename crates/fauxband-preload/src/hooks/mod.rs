//! The C library's functions that this library stands in front of.
//!
//! A function that C declares with `...` is defined here with its one extra word, which is passed
//! the same way on x86-64 and aarch64.

mod descriptors;
mod exit;
mod heap;
mod hosts;
mod memory;
mod paths;
mod scheduling;
mod sockets;
mod symbols;
mod system_calls;
mod waits;

use fauxband_wire::Errno;

/// Defines hooks. In a body, `next` is the function that the hook stands in front of, and every
/// pointer is as valid as the C function's contract makes it.
macro_rules! hooks {
    ($($($name:ident)|+: $parameters:tt -> $result:ty = |$next:ident| $body:expr;)*) => {$($(
        hooks!(@one $name $parameters -> $result, $next, $body);
    )+)*};
    (@one $name:ident ($($parameter:ident: $type:ty),*) -> $result:ty, $next:ident, $body:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($parameter: $type),*) -> $result {
            let $next = crate::next::$name();
            // SAFETY: the arguments are the program's own, for the function that they go to.
            unsafe { $body }
        }
    };
}
use hooks;

/// As the C library returns it: the value, or -1 with `errno` set.
fn to_c<T: From<i8>>(outcome: Result<T, Errno>) -> T {
    outcome.unwrap_or_else(|errno| {
        crate::set_errno(errno);
        T::from(-1)
    })
}
