//! Checks this process's memory as pinning it would.

use crate::vma::{Backing, Maps, Vma};
use fauxband_wire::memory::{Extent, Unpinnable};
use rustix::fd::{AsFd, BorrowedFd};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::mm::{Advice, ProtFlags, madvise};

/// Brings the pages in, which fails just where pinning them would.
fn populate(extent: Extent, writable: bool) -> Result<(), Errno> {
    let pages = extent.pages(crate::page_size());
    let advice = if writable { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead };
    // SAFETY: this advice changes no contents, and the kernel checks the range.
    unsafe { madvise(pages.address as *mut _, pages.length as usize, advice) }
}

/// Before Linux 5.14 the advice itself is refused, even for nothing, and the mappings must do.
fn check_populates(extent: Extent, writable: bool) -> Result<(), Unpinnable> {
    let fails =
        populate(extent, writable).is_err() && populate(Extent::default(), writable).is_ok();
    if fails { Err(Unpinnable::NoPages) } else { Ok(()) }
}

/// It brings every page in.
pub fn check_pinnable(extent: Extent, writable: bool) -> Result<(), Unpinnable> {
    if populate(extent, writable).is_ok() {
        return Ok(());
    }
    let vmas =
        with_file("/proc/self/maps", |file| Maps { file, has_query: false }.overlapping(extent));
    find_obstacle(&vmas.unwrap_or_default(), extent, writable)?;
    check_populates(extent, writable)
}

/// The same from the mappings that overlap `extent`. It brings in only the last page of each file's,
/// which tells whether the file is long enough and has pages at all.
pub fn check_vmas(vmas: &[Vma], extent: Extent, writable: bool) -> Result<(), Unpinnable> {
    find_obstacle(vmas, extent, writable)?;
    vmas.iter().filter(|vma| vma.backing != Backing::Anonymous).try_for_each(|vma| {
        check_populates(Extent::new(vma.extent.end().min(extent.end()) - 1, 1), writable)
    })
}

pub fn is_usable(extents: &[Extent], writable: bool) -> bool {
    extents.iter().all(|&extent| check_pinnable(extent, writable).is_ok())
}

/// Uses no function of the C library, which the program may have hooked.
fn with_file<T>(
    path: &str,
    work: impl FnOnce(BorrowedFd<'_>) -> Result<T, Errno>,
) -> Result<T, Errno> {
    let file = rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
    let outcome = work(file.as_fd());
    // SAFETY: the descriptor is ours, and is not used again. Dropping it would call `close`, at
    // which a thread can be cancelled.
    unsafe { rustix::io::close(rustix::fd::IntoRawFd::into_raw_fd(file)) };
    outcome
}

/// From its start, wherever its position is.
pub fn read_all(file: BorrowedFd<'_>) -> Result<Vec<u8>, Errno> {
    let (mut contents, mut chunk) = (Vec::new(), vec![0; 4096]);
    loop {
        let position = contents.len() as u64;
        match rustix::io::retry_on_intr(|| rustix::io::pread(file, &mut chunk, position))? {
            0 => return Ok(contents),
            length => contents.extend_from_slice(&chunk[..length]),
        }
    }
}

pub fn read_file(path: &str) -> Result<Vec<u8>, Errno> {
    with_file(path, read_all)
}

fn find_obstacle(vmas: &[Vma], extent: Extent, writable: bool) -> Result<(), Unpinnable> {
    let mut next = extent.address;
    for vma in vmas.iter().filter(|vma| vma.extent.overlaps(extent)) {
        let [reads, writes] =
            [ProtFlags::READ, ProtFlags::WRITE].map(|it| vma.protection.contains(it));
        if vma.extent.address > next {
            break;
        } else if vma.backing == Backing::DmaBuf {
            return Err(Unpinnable::DmaBuf(next));
        } else if !(reads || writable && writes) {
            return Err(Unpinnable::Unreadable(next));
        } else if writable && !writes {
            return Err(Unpinnable::ReadOnly(next));
        }
        next = vma.extent.end();
    }
    if next < extent.end() { Err(Unpinnable::Unmapped(next)) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_bad_address_and_its_fault_are_named() {
        let lines = [
            "1000-2000 rw-p 0 00:00 0",
            "2000-3000 r--p 0 08:01 9 /a b",
            "4000-5000 rw-s 0 00:0b 7 /dmabuf:",
            "5000-6000 ---p 0 00:00 0",
        ];
        let vmas = lines.map(|line| Vma::parse(line.as_bytes()).unwrap());
        let check = |address, length, writable| {
            find_obstacle(&vmas, Extent::new(address, length), writable)
        };
        assert_eq!(check(0x1800, 0x1800, false), Ok(()));
        assert_eq!(check(0x1800, 0x1800, true), Err(Unpinnable::ReadOnly(0x2000)));
        assert_eq!(check(0x1800, 0x1801, false), Err(Unpinnable::Unmapped(0x3000)));
        assert_eq!(check(0x4010, 1, false), Err(Unpinnable::DmaBuf(0x4010)));
        assert_eq!(check(0x5000, 1, false), Err(Unpinnable::Unreadable(0x5000)));
        assert_eq!(check(0x9000, 1, false), Err(Unpinnable::Unmapped(0x9000)));
    }

    #[test]
    #[cfg_attr(miri, ignore = "it makes system calls")]
    fn a_constant_can_be_pinned_only_for_reading() {
        let constant = crate::extent_of(b"constant");
        assert_eq!(check_pinnable(constant, false), Ok(()));
        assert_eq!(check_pinnable(constant, true), Err(Unpinnable::ReadOnly(constant.address)));
    }
}
