//! Has the scheduler run the engine thread as soon as it wakes, even beside a thread that spins.

/// The shortest that Linux allows, in nanoseconds.
const SLICE: u64 = 100_000;

/// From Linux 6.12, a thread that wakes preempts one with a longer slice. It gets no more of the
/// core for that, and needs no privilege. Older kernels ignore the request.
pub fn shorten_own() {
    // SAFETY: the struct is all integers, and each call is given its size.
    unsafe {
        let mut own: libc::sched_attr = std::mem::zeroed();
        let is_known =
            libc::syscall(libc::SYS_sched_getattr, 0, &raw mut own, size_of_val(&own), 0) == 0;
        if is_known && own.sched_policy == libc::SCHED_OTHER as u32 {
            own.sched_runtime = SLICE;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const own, 0);
        }
    }
}
