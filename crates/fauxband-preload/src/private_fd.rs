//! The library's own descriptors. They sit at high numbers, cannot be closed by the program, and
//! move away when it wants their number.

use crate::errno_of;
use fauxband_wire::Errno;
use rustix::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd};
use rustix::io::fcntl_dupfd_cloexec;
use rustix::process::{Resource, getrlimit};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32};

const COUNT: usize = 40;
const NONE: i32 = -1;

static NUMBERS: [AtomicI32; COUNT] = [const { AtomicI32::new(NONE) }; COUNT];
static ANY: AtomicBool = AtomicBool::new(false);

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
        let free = NUMBERS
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
    NUMBERS.iter().for_each(close);
}
