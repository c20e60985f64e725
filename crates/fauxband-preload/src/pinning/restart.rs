//! Hides from a thread that it was stopped in a system call.
//!
//! Linux restarts most calls by itself. Some fail with `EINTR` instead (`signal(7)`), and would
//! begin their timeout anew if made again. One that has moved some bytes returns that count.

use fauxband_shm::now;
use libc::{c_int, c_void, iovec, timespec};
use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub const IS_SUPPORTED: bool = cfg!(target_arch = "x86_64");
const MILLISECOND: u64 = 1_000_000;
const SECOND: u64 = 1_000_000_000;

/// What a thread and its tracer tell each other.
#[derive(Clone, Copy)]
struct Call {
    /// 0 if it has none.
    deadline: u64,
    /// The timeout that the kernel is given, where it takes a pointer.
    timeout: timespec,
    /// The count with which a transfer has returned because the thread was stopped.
    cut_short_at: u64,
    /// Of a call whose start no hook saw, counted from when it was first restarted.
    late_deadline: u64,
}

impl Call {
    const NONE: Self = Self {
        deadline: 0,
        timeout: timespec { tv_sec: 0, tv_nsec: 0 },
        cut_short_at: 0,
        late_deadline: 0,
    };
}

thread_local! {
    static CALL: Cell<Call> =
        const { Cell::new(Call::NONE) };
}

static ANY_CUT_SHORT: AtomicBool = AtomicBool::new(false);

fn with_deadline(
    nanoseconds: u64,
    timeout: timespec,
    call: impl FnOnce(*const timespec) -> c_int + Copy,
) -> c_int {
    let outer =
        CALL.replace(Call { deadline: now().saturating_add(nanoseconds), timeout, ..Call::NONE });
    // SAFETY: only the address of a field is taken.
    let result = call(CALL.with(|own| unsafe { &raw const (*own.as_ptr()).timeout }));
    CALL.set(outer);
    result
}

#[inline]
pub fn with_milliseconds(timeout: c_int, call: impl FnOnce() -> c_int + Copy) -> c_int {
    match u64::try_from(timeout) {
        Ok(count @ 1..) => with_deadline(count * MILLISECOND, Call::NONE.timeout, move |_| call()),
        _ => call(),
    }
}

pub fn with_timespec(
    timeout: Option<&timespec>,
    call: impl FnOnce(*const timespec) -> c_int + Copy,
) -> c_int {
    let Some(&timeout) = timeout else { return call(std::ptr::null()) };
    let nanoseconds =
        (timeout.tv_sec as u64).saturating_mul(SECOND).saturating_add(timeout.tv_nsec as u64);
    with_deadline(nanoseconds, timeout, call)
}

#[inline]
fn was_cut_short(count: isize) -> bool {
    count > 0 && ANY_CUT_SHORT.load(Relaxed) && {
        let call = CALL.get();
        CALL.set(Call { cut_short_at: 0, ..call });
        call.cut_short_at == count as u64
    }
}

/// Goes on with a transfer of `pieces` that has returned `done`, if only a stop made it return.
#[inline]
pub fn finish<'a>(
    mut done: isize,
    pieces: impl FnOnce() -> &'a [iovec] + Copy,
    again: impl Fn(*mut c_void, usize) -> isize + Copy,
) -> isize {
    if !was_cut_short(done) {
        return done;
    }
    let mut skip = done as usize;
    for &iovec { iov_base, iov_len } in pieces() {
        let mut at = skip.min(iov_len);
        skip -= at;
        while at < iov_len {
            let count = again(iov_base.wrapping_byte_add(at), iov_len - at);
            (done, at) = (done + count.max(0), at + count.max(0) as usize);
            if at < iov_len && !was_cut_short(count) {
                return done;
            }
        }
    }
    done
}

/// Has `call` move one buffer, and finishes that.
#[inline]
pub fn transfer(
    iov_base: *mut c_void,
    iov_len: usize,
    call: impl Fn(*mut c_void, usize) -> isize + Copy,
) -> isize {
    let (done, pieces) = (call(iov_base, iov_len), &[iovec { iov_base, iov_len }]);
    finish(done, || pieces, call)
}

/// In nanoseconds, if system call `number` on `fd` has one.
#[cfg(target_arch = "x86_64")]
fn socket_timeout(number: libc::c_long, fd: c_int) -> Option<u64> {
    use libc::*;
    use rustix::net::sockopt::{self, Timeout};
    let reads =
        [SYS_read, SYS_readv, SYS_recvfrom, SYS_recvmsg, SYS_recvmmsg, SYS_accept, SYS_accept4];
    let writes = [SYS_write, SYS_writev, SYS_sendto, SYS_sendmsg, SYS_sendmmsg];
    let which = if reads.contains(&number) {
        Timeout::Recv
    } else {
        writes.contains(&number).then_some(Timeout::Send)?
    };
    // SAFETY: the tracer shares the thread's descriptors, and the kernel checks the number.
    let socket = (fd >= 0).then(|| unsafe { rustix::fd::BorrowedFd::borrow_raw(fd) })?;
    u64::try_from(sockopt::socket_timeout(socket, which).ok()??.as_nanos()).ok()
}

/// Leaves a call that is to be restarted with what remains of its timeout.
#[cfg(target_arch = "x86_64")]
fn shorten_timeout(registers: &mut libc::user_regs_struct, call: &mut Call) {
    let (number, fd) = (registers.orig_rax as libc::c_long, registers.rdi as u32);
    let is_epoll = [libc::SYS_epoll_wait, libc::SYS_epoll_pwait].contains(&number);
    let of_epoll =
        u64::try_from(registers.r10 as c_int).ok().filter(|_| is_epoll).map(|it| it * MILLISECOND);
    let of_socket = socket_timeout(number, fd as c_int);
    let deadline = match of_socket.or(of_epoll.filter(|_| call.deadline == 0)) {
        Some(timeout) => {
            // The kernel ignores the upper half of a descriptor, which so marks a restart.
            let marked = |deadline: u64| 1 << 63 | deadline << 32 | u64::from(fd);
            if registers.rdi != marked(call.late_deadline) {
                call.late_deadline = now().saturating_add(timeout);
                registers.rdi = marked(call.late_deadline);
            }
            call.late_deadline
        }
        None => call.deadline,
    };
    let left = deadline.saturating_sub(now());
    call.timeout = timespec { tv_sec: (left / SECOND) as _, tv_nsec: (left % SECOND) as _ };
    if of_epoll.is_some() {
        registers.r10 = left.div_ceil(MILLISECOND);
    } else if of_socket.is_some() && left == 0 {
        registers.rax = -i64::from(libc::EAGAIN) as u64;
    }
}

/// For the tracer of a stopped `thread`.
#[cfg(target_arch = "x86_64")]
pub fn arrange(thread: u32) {
    use super::ptrace::ptrace;
    use libc::*;
    /// The call is restarted unless a handler runs, and then it fails with `EINTR`.
    const ERESTARTNOHAND: i64 = 514;
    const TRANSFERS: [c_long; 6] =
        [SYS_write, SYS_writev, SYS_sendto, SYS_sendmsg, SYS_recvfrom, SYS_recvmsg];

    // SAFETY: the kernel fills the registers and the word. A thread whose `struct pthread` points
    // to itself is the C library's, and has `CALL` as far from that as every other has.
    unsafe {
        let mut registers: user_regs_struct = std::mem::zeroed();
        if ptrace(PTRACE_GETREGS, thread, 0, &raw mut registers as u64).is_err() {
            return;
        }
        let (number, result, base) =
            (registers.orig_rax as c_long, registers.rax as i64, registers.fs_base);
        let call = || {
            let mut word = 0_u64;
            ptrace(PTRACE_PEEKDATA, thread, base + 16, &raw mut word as u64).ok()?;
            let distance = (CALL.with(Cell::as_ptr) as u64).wrapping_sub(pthread_self());
            (base.wrapping_add(distance) as *mut Call).as_mut().filter(|_| word == base)
        };
        if result > 0
            && TRANSFERS.contains(&number)
            && let Some(call) = call()
        {
            call.cut_short_at = result as u64;
            ANY_CUT_SHORT.store(true, Relaxed);
        } else if result == -i64::from(EINTR) && number >= 0 && number != SYS_close {
            registers.rax = -ERESTARTNOHAND as u64;
            if let Some(call) = call() {
                shorten_timeout(&mut registers, call);
            }
            _ = ptrace(PTRACE_SETREGS, thread, 0, &raw const registers as u64);
        }
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub fn arrange(_: u32) {}
