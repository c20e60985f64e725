//! System calls on devices' files: each goes to the daemon, with what it asks and has done here.

use crate::attachment::{self, Attachment, TOLD_OF_END};
use crate::descriptors::{self, DeviceFile};
use crate::private_fd::PrivateFd;
use crate::{errno_of, inside, rings, valgrind, watch, wrappers};
use fauxband_protocol::*;
use fauxband_wire::Errno;
use fauxband_wire::memory::Extent;
use fauxband_wire::uverbs::write::AsyncEventDesc;
use fauxband_wire::verbs::AsyncEvent;
use rustix::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd};
use rustix::fs::OFlags;
use rustix::io::FdFlags;
use rustix::mm::{MapFlags, ProtFlags};
use std::ffi::c_void;

pub fn open(number: u8, flags: i32) -> Result<i32, Errno> {
    inside(|| {
        let mut channel = attachment::obtain()?.channel();
        channel.send(&Request::Open(number), &[]).map_err(|_| Errno::ENODEV)?;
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
        hand_over(descriptor, FileKind::Uverbs(number))
    })
}

fn hand_over(descriptor: OwnedFd, kind: FileKind) -> Result<i32, Errno> {
    let fd = descriptor.as_raw_fd();
    descriptors::set(
        fd,
        Some(DeviceFile { id: descriptors::identity(fd).ok_or(Errno::EIO)?, kind }),
    );
    descriptors::entered(fd).ok_or(Errno::EMFILE)?;
    Ok(descriptor.into_raw_fd())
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
            rings::make_private(attachment);
        }
        count(returned?)
    })
}

fn count(returned: Returned) -> Result<u64, Errno> {
    if let Returned::Count(count) = returned { Ok(count) } else { Err(Errno::EIO) }
}

/// Takes one event, or gives `EAGAIN`.
pub fn read_event(fd: i32, file: DeviceFile, into: Extent) -> Result<u64, Errno> {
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
        let offset = engine.tables().page_offset(page, engine.id());
        let (protection, flags) = (
            ProtFlags::from_bits_retain(protection as u32),
            MapFlags::from_bits_retain(flags as u32),
        );
        // SAFETY: by the caller.
        unsafe {
            rustix::mm::mmap(
                address,
                pages.length as usize,
                protection,
                flags,
                &attachment.region_file,
                offset,
            )
        }
        .map_err(errno_of)
    })
}

/// Returns once the file's objects are gone, if that was its last descriptor. A process that has
/// never used the file has no memory at stake, and does not wait.
pub fn closed(file: DeviceFile) {
    if let (FileKind::Uverbs(_), Some(attachment)) = (file.kind, attachment::current()) {
        _ = inside(|| attachment.call(-1, file.id, Call::Closed));
    }
}

impl Attachment {
    fn call(&self, fd: i32, file: FileId, call: Call) -> Result<Returned, Errno> {
        let mut channel = self.channel();
        let mut withdrawn = Vec::new();
        let returned = self.exchange(&mut channel, fd, file, call, &mut withdrawn);
        while let Some(file) = withdrawn.pop() {
            let is_its =
                |&fd: &i32| descriptors::entered(fd).is_some_and(|entered| entered.id == file);
            if let Some(fd) =
                descriptors::all().filter(is_its).find(|&fd| descriptors::find(fd).is_some())
            {
                _ = self.exchange(
                    &mut channel,
                    fd,
                    file,
                    Call::Read(Extent::default()),
                    &mut withdrawn,
                );
            }
        }
        returned
    }

    fn exchange(
        &self,
        channel: &mut Channel<PrivateFd>,
        fd: i32,
        file: FileId,
        call: Call,
        withdrawn: &mut Vec<FileId>,
    ) -> Result<Returned, Errno> {
        let mut request = Request::Call(file, call);
        loop {
            // SAFETY: the program's call is on this descriptor.
            let own = request.has_descriptor().then(|| unsafe { BorrowedFd::borrow_raw(fd) });
            channel.send(&request, own.as_slice()).map_err(|error| match error {
                rustix::io::Errno::BADF if own.is_some() => Errno::EBADF,
                _ => Errno::EIO,
            })?;
            match channel.receive().map_err(|_| Errno::EIO)? {
                (Reply::Questions(questions), _) => {
                    request = Request::Answers(
                        questions.into_iter().map(|question| self.answer(question)).collect(),
                    );
                }
                (Reply::Returned(mut returned, effects), mut descriptors) => {
                    for &effect in &effects {
                        if let Err(errno) = self.carry_out(effect, fd, &mut descriptors, withdrawn)
                        {
                            returned = Err(errno);
                        }
                    }
                    if effects.iter().any(|effect| matches!(effect, Effect::Unshare { .. })) {
                        _ = channel.send(&Request::Unshared, &[]);
                    }
                    return returned;
                }
                _ => return Err(Errno::EIO),
            }
        }
    }

    fn answer(&self, question: Question) -> Answer {
        let pin = |memory, writable| {
            fauxband_shm::check_pinnable(memory, writable)
                .map_or_else(Answer::Unpinnable, |()| Answer::Pinned)
        };
        match question {
            Question::FileOf(fd) => Answer::File(descriptors::find(fd).map(|file| file.id)),
            Question::Pin { memory, writable } => pin(memory, writable),
            Question::Share { queue, pages, offset } => match pin(queue, true) {
                Answer::Pinned if rings::share(self, pages, offset) => Answer::Shared,
                other => other,
            },
        }
    }

    fn carry_out(
        &self,
        effect: Effect,
        fd: i32,
        descriptors: &mut Vec<OwnedFd>,
        withdrawn: &mut Vec<FileId>,
    ) -> Result<(), Errno> {
        match effect {
            Effect::Wrote(bytes) => valgrind::mark_written(bytes),
            Effect::Install(kind, place) => {
                let number = hand_over(descriptors.pop().ok_or(Errno::EMFILE)?, kind)?;
                // SAFETY: the daemon has just written to this place, of 4 or 8 bytes.
                unsafe {
                    match place.length {
                        4 => (place.address as *mut i32).write_unaligned(number),
                        _ => (place.address as *mut i64).write_unaligned(number.into()),
                    }
                }
            }
            Effect::Created { kind, slot, user_handle, has_channel } => {
                self.queues.add(kind, slot, has_channel);
                if self.settings.wrappers {
                    wrappers::install(self.engine(), kind, user_handle, fd);
                }
            }
            Effect::Destroyed(kind, slot) => self.queues.remove(kind, slot),
            Effect::Registered(key, memory) => watch::add(key, memory),
            Effect::Deregistered(key) => watch::remove(key),
            Effect::Unshare { address, offset } => rings::unshare(self, address, offset),
            Effect::Withdrawn(file) => withdrawn.push(file),
        }
        Ok(())
    }
}
