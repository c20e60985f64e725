//! Keeps this address space after the process has ended, for regions in shared memory whose
//! device descriptor another process still has. A sibling sleeps in it until the daemon lets go.

use super::exclusion::{SignalsBlocked, start_sibling};
use crate::private_fd::PrivateFd;
use fauxband_protocol::{Channel, Request};
use libc::{c_int, c_long, c_uint, c_void};
use rustix::fd::{AsFd, AsRawFd, BorrowedFd};
use rustix::io::{read, retry_on_intr};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::thread::{SecureComputingMode, set_name, set_secure_computing_mode};

const STACK_BYTES: usize = 16 << 10;

extern "C" fn sleep(pipe: *mut c_void) -> c_int {
    let pipe = pipe as c_uint;
    // SAFETY: it has descriptors of its own, and uses only this one.
    let (are_closed, pipe) = unsafe {
        let close = |first: c_uint, last: c_uint| {
            libc::syscall(libc::SYS_close_range, first as c_long, last as c_long, 0_usize)
        };
        (
            (pipe == 0 || close(0, pipe - 1) == 0) && close(pipe + 1, c_uint::MAX) == 0,
            BorrowedFd::borrow_raw(pipe as c_int),
        )
    };
    if are_closed {
        _ = (set_name(c"fauxband"), rustix::process::chdir(c"/"));
        // The program may give up privileges that this process keeps.
        _ = set_secure_computing_mode(SecureComputingMode::Strict);
        _ = retry_on_intr(|| read(pipe, &mut [0; 1]));
    }
    0
}

pub fn start(channel: &Channel<PrivateFd>) -> Option<()> {
    let (sleepers, daemons) = pipe_with(PipeFlags::CLOEXEC).ok()?;
    let (has_closed, until_closed) = pipe_with(PipeFlags::CLOEXEC).ok()?;
    let stack = Box::leak(Box::new_uninit_slice(STACK_BYTES / size_of::<u128>()));
    let _signals = SignalsBlocked::new();
    // SAFETY: the stack is never freed, and `sleep` uses no thread-local variable.
    unsafe { start_sibling(sleep, sleepers.as_raw_fd() as usize as *mut c_void, stack, 0) }?;
    // Its copies of the program's descriptors would keep their files open.
    drop(until_closed);
    _ = read(&has_closed, &mut [0; 1]);
    channel.send(&Request::KeepAddressSpace, &[daemons.as_fd()]).ok()
}
