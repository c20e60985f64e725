//! Ends a process without running its handlers, as shells do.

use super::hooks;
use libc::c_int;

hooks! {
    _exit: (status: c_int) -> () = |next| {
        crate::ending::give_hint(status);
        next(status)
    };
}
