//! Checks this process's memory as pinning it would.

use fauxband_wire::memory::{Extent, Unpinnable};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::mm::{Advice, madvise};

/// Brings the pages in, which fails just where pinning them would.
fn populate(extent: Extent, writable: bool) -> Result<(), Errno> {
    let pages = extent.pages(crate::page_size());
    let advice = if writable { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead };
    // SAFETY: this advice changes no contents, and the kernel checks the range.
    unsafe { madvise(pages.address as *mut _, pages.length as usize, advice) }
}

pub fn check_pinnable(extent: Extent, writable: bool) -> Result<(), Unpinnable> {
    if populate(extent, writable).is_ok() {
        return Ok(());
    }
    let maps = read_file("/proc/self/maps").unwrap_or_default();
    find_obstacle(&String::from_utf8_lossy(&maps), extent, writable)?;
    // Before Linux 5.14 the advice itself is refused, even for nothing, and the map must do.
    let advice_exists = populate(Extent::default(), writable).is_ok();
    if advice_exists { Err(Unpinnable::NoPages) } else { Ok(()) }
}

pub fn is_usable(extents: &[Extent], writable: bool) -> bool {
    extents.iter().all(|&extent| check_pinnable(extent, writable).is_ok())
}

/// Reads a file without the C library, whose functions the program may have hooked.
pub fn read_file(path: &str) -> Result<Vec<u8>, Errno> {
    let file = rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
    let (mut contents, mut chunk) = (Vec::new(), vec![0; 4096]);
    let outcome = loop {
        match rustix::io::retry_on_intr(|| rustix::io::read(&file, &mut chunk)) {
            Ok(0) => break Ok(contents),
            Ok(length) => contents.extend_from_slice(&chunk[..length]),
            Err(error) => break Err(error),
        }
    };
    // SAFETY: the descriptor is ours, and is not used again. Dropping it would call `close`, at
    // which a thread can be cancelled.
    unsafe { rustix::io::close(rustix::fd::IntoRawFd::into_raw_fd(file)) };
    outcome
}

fn find_obstacle(maps: &str, extent: Extent, writable: bool) -> Result<(), Unpinnable> {
    let mut next = extent.address;
    for line in maps.lines() {
        let mut fields = line.split_whitespace();
        let range = fields.next().and_then(|range| range.split_once('-'));
        let bound = |text| u64::from_str_radix(text, 16).ok();
        let Some((start, end)) = range.and_then(|(start, end)| bound(start).zip(bound(end))) else {
            continue;
        };
        if next >= extent.end() || start > next {
            break;
        }
        if end <= next {
            continue;
        }
        let permissions = fields.next().unwrap_or_default();
        if fields.nth(3).is_some_and(|path| path.starts_with("/dmabuf:")) {
            return Err(Unpinnable::DmaBuf(next));
        } else if !permissions.contains(['r', 'w']) || !(writable || permissions.contains('r')) {
            return Err(Unpinnable::Unreadable(next));
        } else if writable && !permissions.contains('w') {
            return Err(Unpinnable::ReadOnly(next));
        }
        next = end;
    }
    if next < extent.end() { Err(Unpinnable::Unmapped(next)) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_bad_address_and_its_fault_are_named() {
        let maps = "1000-2000 rw-p 0 00:00 0\n2000-3000 r--p 0 00:00 0 /a b\n\
                    4000-5000 rw-s 0 00:0b 7 /dmabuf:\n5000-6000 ---p 0 00:00 0\n";
        let check =
            |address, length, writable| find_obstacle(maps, Extent::new(address, length), writable);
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
