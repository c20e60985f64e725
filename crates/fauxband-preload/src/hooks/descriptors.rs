//! Functions that take a descriptor.

use super::{hooks, to_c};
use crate::descriptors::{self, DeviceFile};
use crate::network::interfaces;
use crate::pinning::restart::transfer;
use crate::{KeptErrno, device, fork, is_inside, next, private_fd, umad};
use fauxband_protocol::{Call, FileKind};
use fauxband_wire::Errno;
use fauxband_wire::memory::Extent;
use fauxband_wire::ucma::command::GET_EVENT;
use fauxband_wire::uverbs::ioctl::REQUEST;
use libc::{c_int, c_uint, c_ulong, c_void, iovec};
use rustix::fd::BorrowedFd;
use rustix::fs::OFlags;

/// Blocks as a read of the real file would: in the C library, where `O_NONBLOCK`, signals and
/// cancellation all have their usual effect.
fn read_device(fd: c_int, file: DeviceFile, buffer: *mut c_void, size: usize) -> isize {
    match file.kind {
        FileKind::Uverbs(_) | FileKind::Issm(_) | FileKind::RdmaCm => {
            return to_c(Err(Errno::EINVAL));
        }
        FileKind::Umad(_) => {
            // SAFETY: these are the arguments of the program's read.
            return to_c(unsafe { umad::read(fd, file, buffer, size) }.map(|it| it as isize));
        }
        // SAFETY: these are the arguments of the program's read.
        FileKind::Netlink(_) => return unsafe { next::read()(fd, buffer, size) },
        FileKind::AsyncEvents | FileKind::CompletionChannel | FileKind::DriverEvents => {}
    }
    while wait_until_readable(fd) {
        match device::read_event(fd, file, Extent::new(buffer as u64, size as u64)) {
            // Another reader was first.
            Err(Errno::EAGAIN) => {}
            outcome => return to_c(outcome.map(|length| length as isize)),
        }
    }
    -1
}

/// Returns false with `errno` set if it gives up.
fn wait_until_readable(fd: c_int) -> bool {
    let mut token = 0_u8;
    // SAFETY: there is room for the one byte.
    let ready = unsafe { next::recv()(fd, (&raw mut token).cast(), 1, libc::MSG_PEEK) };
    ready >= 0 || std::io::Error::last_os_error().raw_os_error() == Some(libc::ECONNRESET)
}

/// Asking for an event is a write, which blocks as a read would.
fn write_to_rdma_cm(fd: c_int, file: DeviceFile, from: Extent) -> isize {
    // SAFETY: the program's call is on this descriptor.
    let flags = rustix::fs::fcntl_getfl(unsafe { BorrowedFd::borrow_raw(fd) });
    let result = loop {
        match device::command(fd, file, Call::Command(from)) {
            Err(Errno::EAGAIN) if wait_until_readable(fd) => {}
            Err(Errno::EAGAIN) => break -1,
            outcome => break to_c(outcome.map(|length| length as isize)),
        }
    };
    let was_closed = || descriptors::entered(fd).is_none_or(|now| now.id != file.id);
    let blocks = flags.is_ok_and(|flags| !flags.contains(OFlags::NONBLOCK));
    let is_interrupted = || std::io::Error::last_os_error().raw_os_error() == Some(libc::EINTR);
    if result < 0 && blocks && !is_interrupted() && was_closed() && asks_for_event(from) {
        // On Linux a `close` by another thread does not end the wait. rping counts on that.
        // SAFETY: it takes no arguments.
        return unsafe { next::pause()() } as isize;
    }
    result
}

fn asks_for_event(command: Extent) -> bool {
    let first_word = Extent { length: size_of::<u32>() as u64, ..command };
    command.length >= first_word.length
        && crate::inside(|| Ok(fauxband_shm::check_pinnable(first_word, false).is_ok())) == Ok(true)
        // SAFETY: the program gave this buffer, and it has just been found readable.
        && unsafe { (command.address as *const u32).read_unaligned() } == GET_EVENT
}

fn command(fd: c_int, file: DeviceFile, call: Call) -> isize {
    let errno = KeptErrno::new();
    let outcome = match (file.kind, call) {
        (FileKind::Umad(_), Call::Write(from)) => umad::write(fd, file, from),
        _ => device::command(fd, file, call),
    };
    drop(errno);
    to_c(outcome.map(|count| count as isize))
}

/// Lets `close` close the descriptor `fd`, and then has its file released if that was the last.
#[inline]
fn closing<T>(fd: c_int, close: impl FnOnce() -> T + Copy) -> T {
    let Some(file) = descriptors::find(fd).filter(|_| fork::is_own_process()) else {
        return close();
    };
    before_release(file);
    descriptors::set(fd, None);
    let result = close();
    release(fd, file);
    result
}

/// What has been posted goes out before its QP goes.
#[inline(never)]
fn before_release(file: DeviceFile) {
    if let (FileKind::Uverbs(_), Some(attachment)) = (file.kind, crate::attachment::current()) {
        _ = crate::inside(|| {
            attachment.queues.serve_doorbells_before_command(attachment.settings);
            Ok(())
        });
    }
}

#[inline(never)]
fn release(fd: c_int, file: DeviceFile) {
    let _errno = KeptErrno::new();
    // A `dup2` that failed, or that was onto itself, has closed nothing.
    if descriptors::identity(fd) == Some(file.id) {
        return descriptors::set(fd, Some(file));
    }
    device::closed(file);
}

#[inline]
fn duplicated(original: c_int, copy: c_int) -> c_int {
    if let Some(file) =
        descriptors::entered(original).filter(|_| copy >= 0 && fork::is_own_process())
    {
        descriptors::set(copy, Some(file));
    }
    copy
}

#[inline]
fn is_ours(fd: c_int) -> bool {
    private_fd::is_private(fd) && fork::is_own_process()
}

#[inline]
fn duplicate_onto(
    original: c_int,
    target: c_int,
    duplicate: impl FnOnce() -> c_int + Copy,
) -> c_int {
    if is_ours(original) {
        return to_c(Err(Errno::EBADF));
    }
    if is_ours(target)
        && let Err(errno) = private_fd::vacate(target)
    {
        return to_c(Err(errno));
    }
    duplicated(original, closing(target, duplicate))
}

/// Closes devices' files in the range one by one, and has `close_run` close the runs between the
/// library's own descriptors.
fn close_between(
    first: c_uint,
    last: c_uint,
    close_run: impl Fn(c_uint, c_uint) -> c_int + Copy,
) -> c_int {
    if first > last || !fork::is_own_process() {
        return close_run(first, last);
    }
    for fd in descriptors::all().filter(|&fd| (first..=last).contains(&(fd as c_uint))) {
        if descriptors::find(fd).is_some() {
            closing(fd, || close_raw(fd));
        }
    }
    let mut from = first;
    while let Some(own) = private_fd::first_from(from).filter(|&own| own <= last) {
        if own > from && close_run(from, own - 1) != 0 {
            return -1;
        }
        from = own + 1;
    }
    if from > last { 0 } else { close_run(from, last) }
}

/// No thread is cancelled here.
fn close_raw(fd: c_int) -> c_int {
    // SAFETY: the kernel checks the number, and the caller owns the descriptor.
    unsafe { libc::syscall(libc::SYS_close, fd) as c_int }
}

hooks! {
    read: (fd: c_int, buffer: *mut c_void, size: usize) -> isize = |next| match descriptors::find(fd) {
        Some(file) => read_device(fd, file, buffer, size),
        None => next(fd, buffer, size),
    };
    __read_chk: (fd: c_int, buffer: *mut c_void, size: usize, room: usize) -> isize = |next| {
        match descriptors::find(fd).filter(|_| size <= room) {
            Some(file) => read_device(fd, file, buffer, size),
            None => next(fd, buffer, size, room),
        }
    };
    readv: (fd: c_int, vector: *const iovec, count: c_int) -> isize = |next| {
        match descriptors::find(fd).filter(|it| count > 0 && !vector.is_null() && !matches!(it.kind, FileKind::Netlink(_))) {
            Some(file) => read_device(fd, file, (*vector).iov_base, (*vector).iov_len),
            None => next(fd, vector, count),
        }
    };
    write: (fd: c_int, buffer: *mut c_void, size: usize) -> isize = |next| match descriptors::find(fd) {
        Some(file @ DeviceFile { kind: FileKind::Uverbs(_) | FileKind::Umad(_), .. }) => {
            command(fd, file, Call::Write(Extent::new(buffer as u64, size as u64)))
        }
        Some(file @ DeviceFile { kind: FileKind::RdmaCm, .. }) => {
            write_to_rdma_cm(fd, file, Extent::new(buffer as u64, size as u64))
        }
        None | Some(DeviceFile { kind: FileKind::Netlink(_), .. }) => {
            transfer(buffer, size, |start, length| next(fd, start, length))
        }
        Some(_) => to_c(Err(Errno::EBADF)),
    };
    ioctl: (fd: c_int, request: c_ulong, argument: u64) -> c_int = |next| {
        if interfaces::is_request(request) {
            return to_c(interfaces::ioctl(fd, request, argument, || next(fd, request, argument)));
        }
        // A request's second byte says whose it is.
        let is_rdma = request as u32 & 0xff00 == REQUEST & 0xff00;
        let call = Call::Ioctl { request: request as u32, argument };
        match is_rdma.then(|| descriptors::find(fd)).flatten().map(|file| (file, file.kind)) {
            Some((file, FileKind::Uverbs(_))) if request as u32 == REQUEST => command(fd, file, call) as c_int,
            Some((file, FileKind::Umad(_))) => command(fd, file, call) as c_int,
            _ => next(fd, request, argument),
        }
    };

    close: (fd: c_int) -> c_int = |next| {
        if is_inside() && !private_fd::is_private(fd) {
            close_raw(fd)
        } else if is_ours(fd) {
            to_c(Err(Errno::EBADF))
        } else {
            closing(fd, || next(fd))
        }
    };
    close_range: (first: c_uint, last: c_uint, flags: c_int) -> c_int = |next| {
        if flags == 0 { close_between(first, last, |from, to| next(from, to, 0)) } else { next(first, last, flags) }
    };
    closefrom: (first: c_int) -> () = |next| {
        close_between(first.max(0) as c_uint, c_uint::MAX, |from, to| {
            match to {
                c_uint::MAX => next(from as c_int),
                _ => (from..=to).for_each(|fd| _ = close_raw(fd as c_int)),
            }
            0
        });
    };
    dup: (fd: c_int) -> c_int = |next| duplicated(fd, next(fd));
    pidfd_getfd: (process: c_int, fd: c_int, flags: c_int) -> c_int =
        |next| crate::imports::recognize(next(process, fd, flags));
    dup2: (fd: c_int, target: c_int) -> c_int = |next| duplicate_onto(fd, target, || next(fd, target));
    dup3: (fd: c_int, target: c_int, flags: c_int) -> c_int =
        |next| duplicate_onto(fd, target, || next(fd, target, flags));
    fcntl | fcntl64: (fd: c_int, command: c_int, argument: u64) -> c_int = |next| {
        if command == libc::F_SETFL {
            crate::pinning::note_file_flags(argument as c_int);
        }
        let result = next(fd, command, argument);
        if matches!(command, libc::F_DUPFD | libc::F_DUPFD_CLOEXEC) { duplicated(fd, result) } else { result }
    };
}
