//! System calls on devices' files: what each sends to the daemon, and returns.

use crate::attachment::{self, TOLD_OF_END};
use crate::descriptors::DeviceFile;
use crate::exchange::hand_over;
use crate::{errno_of, inside, pinning};
use fauxband_protocol::*;
use fauxband_wire::Errno;
use fauxband_wire::memory::{DevicePage, Extent};
use fauxband_wire::uverbs::write::AsyncEventDesc;
use fauxband_wire::verbs::AsyncEvent;
use rustix::fd::AsFd;
use rustix::fs::OFlags;
use rustix::io::FdFlags;
use rustix::mm::{MapFlags, ProtFlags};
use rustix::time::*;
use std::ffi::c_void;

/// An issm file has one opener at a time. The next one waits, unless a signal comes.
pub fn open(kind: FileKind, flags: i32) -> Result<i32, Errno> {
    loop {
        match try_to_open(kind, flags) {
            Err(Errno::EAGAIN) if flags & libc::O_NONBLOCK == 0 => pause().map_err(errno_of)?,
            outcome => return outcome,
        }
    }
}

/// Unlike a sleep, and like `open`, reading a timer goes on after a handler with `SA_RESTART`.
fn pause() -> rustix::io::Result<()> {
    let it_value = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };
    let once = Itimerspec { it_interval: Timespec::default(), it_value };
    let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
    timerfd_settime(&timer, TimerfdTimerFlags::empty(), &once)?;
    rustix::io::read(&timer, &mut [0; size_of::<u64>()]).map(drop)
}

fn try_to_open(kind: FileKind, flags: i32) -> Result<i32, Errno> {
    inside(|| {
        let mut channel = attachment::obtain()?.channel();
        channel.send(&Request::Open(kind), &[]).map_err(|_| Errno::ENODEV)?;
        let descriptor = match channel.receive().map_err(|_| Errno::ENODEV)? {
            (Reply::Refused(errno), _) => return Err(errno),
            (_, mut descriptors) => descriptors.pop().ok_or(Errno::EMFILE)?,
        };
        if flags & libc::O_CLOEXEC == 0 {
            rustix::io::fcntl_setfd(&descriptor, FdFlags::empty()).map_err(errno_of)?;
        }
        if flags & libc::O_NONBLOCK != 0 {
            rustix::fs::fcntl_setfl(&descriptor, OFlags::NONBLOCK).map_err(errno_of)?;
        }
        hand_over(descriptor, kind)
    })
}

/// A command, by `ioctl` or `write`.
pub fn command(fd: i32, file: DeviceFile, call: Call) -> Result<u64, Errno> {
    inside(|| {
        let attachment = attachment::obtain().map_err(|_| Errno::EIO)?;
        attachment.queues.serve_doorbells_before_command(attachment.settings);
        let returned = attachment.call(fd, file.id, call);
        if attachment.settings.frees_after_removal && attachment.engine().is_orphaned() {
            // The provider is about to free rings that the device was never told to let go of.
            attachment.queues.flush_and_forget();
            pinning::unpin_all();
        }
        count(returned?)
    })
}

fn count(returned: Returned) -> Result<u64, Errno> {
    if let Returned::Count(count) = returned { Ok(count) } else { Err(Errno::EIO) }
}

/// Takes one event, or gives `EAGAIN`.
pub fn read_event(fd: i32, file: DeviceFile, into: Extent) -> Result<u64, Errno> {
    if matches!(file.kind, FileKind::AsyncEvents | FileKind::CompletionChannel) {
        crate::ending::note_event();
    }
    inside(|| {
        let returned = attachment::obtain()
            .and_then(|attachment| attachment.call(fd, file.id, Call::Read(into)));
        match returned {
            Err(Errno::EIO | Errno::ENODEV) => read_end(file, into),
            other => count(other?),
        }
    })
}

/// With the daemon gone, an asynchronous event file has one last event.
fn read_end(file: DeviceFile, into: Extent) -> Result<u64, Errno> {
    let event = AsyncEventDesc { event_type: AsyncEvent::DeviceFatal as u32, ..Default::default() };
    let length = size_of_val(&event) as u64;
    if let Some(attachment) = attachment::current() {
        attachment.queues.serve_all();
    }
    if file.kind != FileKind::AsyncEvents || TOLD_OF_END.with(|told| told.contains(&file.id)) {
        return Err(Errno::EIO);
    }
    if into.length < length
        || fauxband_shm::check_pinnable(Extent { length, ..into }, true).is_err()
    {
        return Err(if into.length < length { Errno::EINVAL } else { Errno::EFAULT });
    }
    TOLD_OF_END.with(|told| told.push(file.id));
    // SAFETY: the program gave this buffer, and it has just been found writable.
    unsafe { (into.address as *mut AsyncEventDesc).write_unaligned(event) };
    Ok(length)
}

/// # Safety
/// As for `mmap`.
pub unsafe fn map(
    (fd, file): (i32, DeviceFile),
    address: *mut c_void,
    pages: Extent,
    protection: i32,
    flags: i32,
) -> Result<*mut c_void, Errno> {
    inside(|| {
        let attachment = attachment::obtain().map_err(|_| Errno::EIO)?;
        let call = Call::Map { pages, writable: protection & libc::PROT_WRITE != 0 };
        let Returned::Page(page) = attachment.call(fd, file.id, call)? else {
            return Err(Errno::EIO);
        };
        let engine = attachment.engine();
        let (file, offset) = match page {
            DevicePage::Memory(offset) => (engine.page_file().as_fd(), offset),
            _ => (attachment.region_file.as_fd(), engine.tables().page_offset(page, engine.id())),
        };
        let (protection, flags) = (
            ProtFlags::from_bits_retain(protection as u32),
            MapFlags::from_bits_retain(flags as u32),
        );
        // SAFETY: by the caller.
        unsafe { rustix::mm::mmap(address, pages.length as usize, protection, flags, file, offset) }
            .map_err(errno_of)
    })
}

/// Returns once the file's objects are gone, if that was its last descriptor. A process that has
/// never used the file has no memory at stake, and does not wait.
pub fn closed(file: DeviceFile) {
    if let Some(attachment) = attachment::current().filter(|_| file.kind.device().is_some()) {
        _ = inside(|| {
            attachment.shortcuts.forget(file.id);
            let closed = attachment.call(-1, file.id, Call::Closed);
            if let FileKind::Uverbs(_) = file.kind {
                pinning::unpin_unused();
            }
            closed
        });
    }
}
