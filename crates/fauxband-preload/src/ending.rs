//! What depends on a process's exit status, which nobody but it and its parent can learn.
//!
//! On a fabric that is already up, `run` lets its command take its place, so that every signal
//! reaches it. The one line that `run` would say after a failure is then said from here.

use crate::{KeptErrno, connection, errno_of, fork, inside, settings};
use fauxband_protocol::{
    HINT_VARIABLE, LogReply, LogRequest, Reply, Request, Tally, hint, mark_of_stderr,
};
use fauxband_wire::Errno;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

const PATIENCE: Duration = Duration::from_secs(10);
const ROOM: usize = 160;

/// The value of [`HINT_VARIABLE`] and its length, before the program could change it.
static ORDER: OnceLock<([u8; ROOM], usize)> = OnceLock::new();
/// The process that it names, if that was this one at the start.
static COMMAND: AtomicU32 = AtomicU32::new(0);
/// The last process that read an event.
static READER: AtomicU32 = AtomicU32::new(0);

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// At load, so that the handler runs after the program's own and after its destructors.
pub fn prepare() {
    extern "C" fn exiting(status: c_int, _: *mut c_void) {
        if status as u8 == 0 && READER.load(Relaxed) != 0 && READER.load(Relaxed) == fork::pid() {
            _ = inside(|| ask(LogRequest::Exiting));
        }
        give_hint(status);
    }
    // SAFETY: the handler is in a library that is never unloaded.
    unsafe { on_exit(exiting, std::ptr::null_mut()) };

    let Some(order) = settings::variable(HINT_VARIABLE) else { return };
    let pid = str::from_utf8(order).ok().and_then(|it| it.split(':').next()?.parse().ok());
    let mut copy = [0; ROOM];
    if let Some(place) = copy.get_mut(..order.len()).filter(|_| pid == Some(fork::pid())) {
        place.copy_from_slice(order);
        _ = ORDER.set((copy, order.len()));
        COMMAND.store(fork::pid(), Relaxed);
    }
}

pub fn note_event() {
    READER.store(fork::pid(), Relaxed);
}

fn ask(request: LogRequest) -> Result<Tally, Errno> {
    let mut channel = connection::open(settings::get().ok_or(Errno::ENODEV)?)?;
    set_socket_timeout(&channel.socket, Timeout::Recv, Some(PATIENCE)).map_err(errno_of)?;
    match channel.ask(&Request::Log(request)).map_err(errno_of)? {
        Reply::Logged(LogReply::Tally(tally)) => Ok(tally),
        _ => Err(Errno::EIO),
    }
}

pub fn give_hint(status: c_int) {
    let Some((order, length)) = ORDER.get().filter(|_| status as u8 != 0) else { return };
    if COMMAND.compare_exchange(fork::pid(), 0, Relaxed, Relaxed).is_ok() {
        let _errno = KeptErrno::new();
        _ = inside(|| Ok(say_hint(&order[..*length])));
    }
}

fn say_hint(order: &[u8]) -> Option<()> {
    let mut fields = str::from_utf8(order).ok()?.splitn(4, ':').skip(1);
    let mut number = || fields.next()?.parse::<u64>().ok();
    let (stream, before) = (number()?, number()?);
    let records =
        ask(LogRequest::Tally).ok()?.records.checked_sub(before).filter(|&new| new > 0)?;
    let line = format!("fauxband: {}\n", hint(records, fields.next()?));
    // Only now, since other threads went on while the daemon was asked.
    mark_of_stderr().filter(|&now| now == stream)?;
    // A reader that has gone, or a limit on files, must not turn the status into death by a signal.
    for signal in [libc::SIGPIPE, libc::SIGXFSZ] {
        // SAFETY: no handler is installed, and the process is ending.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    rustix::io::write(rustix::stdio::stderr(), line.as_bytes()).ok().map(drop)
}
