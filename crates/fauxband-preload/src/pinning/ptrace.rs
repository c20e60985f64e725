//! Stops the program's threads from a sibling process. Unlike a signal, that needs nothing of the
//! program, and it leaves no trace once the system calls that it broke off are restarted.

use super::restart;
use crate::{allocator, procfs};
use libc::c_long;
use rustix::fd::BorrowedFd;
use rustix::fs::{RawDir, SeekFrom, fstat, readlinkat_raw, seek};
use rustix::io::{Errno, Result};
use rustix::process::{PTracer, Pid, Signal, getpid, set_parent_process_death_signal, set_ptracer};
use rustix::thread::{Timespec, nanosleep, sched_yield};
use std::io::Write;
use std::mem::MaybeUninit;

// In nanoseconds. A thread that runs or sleeps stops within microseconds.
const EAGERNESS: u64 = 500_000;
const PAUSE: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000 };
/// For a thread in a sleep that nothing interrupts.
const TIMEOUT: u64 = 5_000_000_000;
/// For threads that are started while others are being stopped.
const SPARE_ROOM: usize = 1024;

fn checked(result: c_long) -> Result<c_long> {
    let error = || Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO);
    if result < 0 { Err(error()) } else { Ok(result) }
}

/// # Safety
/// As for `ptrace(2)`, without the C library's changes to it.
pub unsafe fn ptrace(request: u32, thread: u32, address: u64, data: u64) -> Result<()> {
    // SAFETY: by the caller.
    checked(unsafe {
        libc::syscall(libc::SYS_ptrace, request as c_long, thread as c_long, address, data)
    })
    .map(drop)
}

/// `directory` is `/proc/self/task`, which has a link for each beside its own two.
pub fn count_threads(directory: BorrowedFd<'_>) -> Option<usize> {
    (fstat(directory).ok()?.st_nlink as usize).checked_sub(2)
}

/// Tries `attempt` again if it says that it was refused, once Yama has been told of the sibling
/// and the process is dumpable.
pub fn with_permission(mut attempt: impl FnMut(&mut bool)) {
    let mut refused = false;
    attempt(&mut refused);
    if refused {
        procfs::while_dumpable(|| attempt(&mut refused));
    }
    // Last, because it replaces whatever tracer the program has named.
    if refused && set_ptracer(PTracer::ProcessID(getpid())).is_ok() {
        procfs::while_dumpable(|| attempt(&mut refused));
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Interrupted,
    /// With the signal that it was about to get, or 0.
    Stopped(u64),
    Ended,
}

struct Tracees<'a> {
    process: Pid,
    directory: BorrowedFd<'a>,
    spared: [u32; 2],
    /// It never grows: the heap is locked, so that no thread is stopped with that lock.
    threads: Vec<(u32, State)>,
}

/// Runs `work` if all threads but the `spared` can be stopped. Returns whether ptrace was refused.
pub fn while_stopped(
    process: Pid,
    directory: BorrowedFd<'_>,
    spared: [u32; 2],
    work: &mut dyn FnMut(),
) -> bool {
    if !restart::IS_SUPPORTED {
        return false;
    }
    // A process that is killed cannot be reaped while its threads are traced.
    _ = set_parent_process_death_signal(Some(Signal::KILL));
    let threads = Vec::with_capacity(count_threads(directory).unwrap_or(0) + SPARE_ROOM);
    let mut tracees = Tracees { process, directory, spared, threads };
    let stopped = allocator::HEAP.0.with(|_| tracees.stop_all());
    if stopped.is_ok() {
        work();
    }
    for (thread, state) in tracees.threads {
        if let State::Stopped(signal) = state {
            // SAFETY: it passes no pointer.
            _ = unsafe { ptrace(libc::PTRACE_DETACH, thread, 0, signal) };
        }
    }
    stopped == Err(Errno::PERM)
}

impl Tracees<'_> {
    fn stop_all(&mut self) -> Result<()> {
        let start = fauxband_shm::now();
        loop {
            let known = self.threads.len();
            let listed = self.interrupt_new();
            self.wait(start).and(listed)?;
            let stopped =
                self.threads.iter().filter(|(_, state)| matches!(state, State::Stopped(_)));
            let are_all =
                count_threads(self.directory) == Some(stopped.count() + self.spared.len());
            if are_all || self.threads.len() == known {
                return Ok(());
            }
        }
    }

    fn interrupt_new(&mut self) -> Result<()> {
        seek(self.directory, SeekFrom::Start(0))?;
        let (mut buffer, mut lists_caller) = ([MaybeUninit::uninit(); 4096], false);
        let mut entries = RawDir::new(self.directory, &mut buffer);
        while let Some(entry) = entries.next() {
            let Some(thread) = entry?.file_name().to_str().ok().and_then(|it| it.parse().ok())
            else {
                continue;
            };
            lists_caller |= thread == self.spared[0];
            if self.spared.contains(&thread) || self.threads.iter().any(|(it, _)| *it == thread) {
                continue;
            } else if self.threads.len() == self.threads.capacity() {
                return Err(Errno::NOMEM);
            }
            let state = match self.interrupt(thread) {
                Ok(()) => State::Interrupted,
                Err(_) if self.has_ended(thread) => State::Ended,
                Err(error) => return Err(error),
            };
            self.threads.push((thread, state));
        }
        // Otherwise `/proc` is that of another PID namespace.
        if lists_caller { Ok(()) } else { Err(Errno::SRCH) }
    }

    fn interrupt(&self, thread: u32) -> Result<()> {
        let process = self.process.as_raw_nonzero().get() as c_long;
        // SAFETY: these pass no pointer. Signal 0 only checks that the thread is this process's.
        unsafe {
            checked(libc::syscall(libc::SYS_tgkill, process, thread as c_long, 0 as c_long))?;
            ptrace(libc::PTRACE_SEIZE, thread, 0, 0)?;
            ptrace(libc::PTRACE_INTERRUPT, thread, 0, 0)
        }
    }

    /// `do_exit` lets go of the working directory after it has last touched memory.
    fn has_ended(&self, thread: u32) -> bool {
        let mut path = [0_u8; 16];
        _ = write!(&mut path[..], "{thread}/cwd");
        let path = std::ffi::CStr::from_bytes_until_nul(&path).unwrap_or_default();
        matches!(
            readlinkat_raw(self.directory, path, &mut [0_u8; 1][..]),
            Err(Errno::NOENT | Errno::SRCH)
        )
    }

    fn wait(&mut self, start: u64) -> Result<()> {
        for index in 0..self.threads.len() {
            while let (thread, State::Interrupted) = self.threads[index] {
                let waited = fauxband_shm::now() - start;
                if let Some(state) = poll(thread) {
                    self.threads[index].1 = state;
                } else if waited < EAGERNESS {
                    sched_yield();
                // The end of the main thread is not reported while there are others.
                } else if self.has_ended(thread) {
                    self.threads[index].1 = State::Ended;
                } else if waited < TIMEOUT {
                    _ = nanosleep(&PAUSE);
                } else {
                    break;
                }
            }
        }
        let is_late = self.threads.iter().any(|(_, state)| *state == State::Interrupted);
        if is_late { Err(Errno::TIMEDOUT) } else { Ok(()) }
    }
}

fn poll(thread: u32) -> Option<State> {
    let (mut status, options) = (0, (libc::WNOHANG | libc::__WALL) as c_long);
    // SAFETY: there is room for the status.
    match unsafe { libc::syscall(libc::SYS_wait4, thread as c_long, &mut status, options, 0_usize) }
    {
        0 => None,
        1.. if libc::WIFSTOPPED(status) => {
            restart::arrange(thread);
            let is_for_signal = status >> 16 == 0;
            Some(State::Stopped(if is_for_signal { libc::WSTOPSIG(status) as u64 } else { 0 }))
        }
        _ => Some(State::Ended),
    }
}
