//! The library's own descriptors. They sit at high numbers, cannot be closed by the program, and
//! move away when it wants their number.

use crate::errno_of;
use fauxband_wire::Errno;
use rustix::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd};
use rustix::io::fcntl_dupfd_cloexec;
use rustix::process::{Resource, getrlimit};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};

const LASTING: usize = 2;
const COUNT: usize = LASTING + 40;
const NONE: i32 = -1;

/// The lasting ones come first.
static NUMBERS: [AtomicI32; COUNT] = [const { AtomicI32::new(NONE) }; COUNT];
static ANY: AtomicBool = AtomicBool::new(false);

/// The device and the inode of each lasting one.
static FILES: [[AtomicU64; 2]; LASTING] = [const { [const { AtomicU64::new(0) }; 2] }; LASTING];

/// Those that the child of `fork` keeps, because it could not open them after `chroot`.
#[derive(Clone, Copy)]
pub enum Lasting {
    Rendezvous,
    Proc,
}

pub struct PrivateFd(&'static AtomicI32);

fn duplicate_high(fd: BorrowedFd<'_>) -> Result<OwnedFd, Errno> {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(1024) as i32;
    let high = (limit - COUNT as i32 - 8).max(3);
    fcntl_dupfd_cloexec(fd, high).or_else(|_| fcntl_dupfd_cloexec(fd, 3)).map_err(errno_of)
}

fn close(number: &AtomicI32) {
    let fd = number.swap(NONE, SeqCst);
    if fd != NONE {
        // SAFETY: it was ours, and nothing names it any more.
        unsafe { rustix::io::close(fd) };
    }
}

impl PrivateFd {
    pub fn new(fd: OwnedFd) -> Result<Self, Errno> {
        let fd = duplicate_high(fd.as_fd()).unwrap_or(fd);
        let raw = rustix::fd::AsRawFd::as_raw_fd(&fd);
        let free = NUMBERS[LASTING..]
            .iter()
            .find(|number| number.compare_exchange(NONE, raw, SeqCst, SeqCst).is_ok());
        let number = free.ok_or(Errno::EMFILE)?;
        ANY.store(true, SeqCst);
        _ = fd.into_raw_fd();
        Ok(Self(number))
    }
}

impl AsFd for PrivateFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: it is open until this is dropped.
        unsafe { BorrowedFd::borrow_raw(self.0.load(SeqCst)) }
    }
}

impl Drop for PrivateFd {
    fn drop(&mut self) {
        close(self.0);
    }
}

fn file_of(fd: BorrowedFd<'_>) -> Option<[u64; 2]> {
    rustix::fs::fstat(fd).ok().map(|status| [status.st_dev, status.st_ino])
}

/// Opens it unless it is kept already. One thread at a time may call this.
pub fn keep(which: Lasting, open: impl FnOnce() -> Option<OwnedFd>) {
    let Some(fd) = kept(which).is_none().then(open).flatten() else { return };
    let fd = duplicate_high(fd.as_fd()).unwrap_or(fd);
    let Some(file) = file_of(fd.as_fd()) else { return };
    FILES[which as usize].iter().zip(file).for_each(|(cell, number)| cell.store(number, SeqCst));
    NUMBERS[which as usize].store(fd.into_raw_fd(), SeqCst);
    ANY.store(true, SeqCst);
}

/// A child may have closed it where no hook could see, and given its number to another file.
pub fn kept(which: Lasting) -> Option<BorrowedFd<'static>> {
    let number = NUMBERS[which as usize].load(SeqCst);
    // SAFETY: the kernel checks the number, and it is used only if it is still that file.
    let fd = (number != NONE).then(|| unsafe { BorrowedFd::borrow_raw(number) })?;
    if file_of(fd) == Some(FILES[which as usize].each_ref().map(|cell| cell.load(SeqCst))) {
        return Some(fd);
    }
    _ = NUMBERS[which as usize].compare_exchange(number, NONE, SeqCst, SeqCst);
    None
}

#[inline]
pub fn is_private(fd: i32) -> bool {
    ANY.load(SeqCst) && fd >= 0 && NUMBERS.iter().any(|number| number.load(SeqCst) == fd)
}

/// The lowest that is `from` or above.
pub fn first_from(from: u32) -> Option<u32> {
    let numbers = NUMBERS.iter().filter_map(|number| u32::try_from(number.load(SeqCst)).ok());
    numbers.filter(|&fd| fd >= from).min()
}

/// Leaves `fd` closed, if it was one of ours.
pub fn vacate(fd: i32) -> Result<(), Errno> {
    let Some(number) = NUMBERS.iter().find(|number| number.load(SeqCst) == fd) else {
        return Ok(());
    };
    // SAFETY: it is open, and nothing names it once it is closed.
    unsafe {
        number.store(duplicate_high(BorrowedFd::borrow_raw(fd))?.into_raw_fd(), SeqCst);
        rustix::io::close(fd);
    }
    Ok(())
}

/// For the child of `fork`, which never drops its parent's `PrivateFd`s.
pub fn close_all() {
    NUMBERS[LASTING..].iter().for_each(close);
}
