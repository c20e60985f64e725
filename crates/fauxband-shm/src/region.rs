//! The memory that all processes of a fabric map.

use rustix::fd::{BorrowedFd, OwnedFd};
use rustix::fs::{MemfdFlags, fstat, ftruncate, memfd_create};
use rustix::mm::{
    Advice, MapFlags, MremapFlags, ProtFlags, madvise, mmap, mremap, munlock, munmap,
};
use std::io;
use std::ptr;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering};
use zerocopy::FromZeros;

/// Maps part of a sparse file at addresses that are free.
pub(crate) fn map_shared(file: BorrowedFd<'_>, offset: u64, length: usize) -> io::Result<*mut u8> {
    let protection = ProtFlags::READ | ProtFlags::WRITE;
    let flags = MapFlags::SHARED | MapFlags::NORESERVE;
    let page = crate::page_size() as usize;
    // SAFETY: a new mapping at such an address overlaps nothing. It starts as one page, so that it
    // can be unlocked before `mlockall` has all of it brought in.
    let start = unsafe {
        let first = mmap(crate::spare_addresses(length as u64), page, protection, flags, file, offset)?;
        _ = munlock(first, page);
        mremap(first, page, length, MremapFlags::MAYMOVE)
            .inspect_err(|_| _ = munmap(first, page))?
    };
    // SAFETY: the advice changes no contents. Without it a core dump would fill every hole.
    _ = unsafe { madvise(start, length, Advice::LinuxDontDump) };
    Ok(start.cast())
}

/// A sparse file of memory, mapped for as long as the process lives.
#[derive(Clone, Copy)]
pub struct Region {
    whole: Bytes,
}

impl Region {
    pub fn create(length: usize) -> io::Result<(Self, OwnedFd)> {
        let file = memfd_create("fauxband", MemfdFlags::CLOEXEC)?;
        ftruncate(&file, length as u64)?;
        Ok((Self::map(rustix::fd::AsFd::as_fd(&file))?, file))
    }

    pub fn map(file: BorrowedFd<'_>) -> io::Result<Self> {
        let length = fstat(file)?.st_size as usize;
        Ok(Self { whole: Bytes { start: map_shared(file, 0, length)?, length } })
    }

    /// `count` values from `offset`, if they fit. Every field of `T` must be an atomic or one of
    /// this crate's cells, and every process must see the same range as the same type.
    pub fn table<T: FromZeros + Sync>(self, offset: usize, count: usize) -> Option<&'static [T]> {
        let start = self.bytes(offset, count.checked_mul(size_of::<T>())?)?.start.cast::<T>();
        // SAFETY: in bounds, aligned and never unmapped. It starts as zeros, which is a `T`, and
        // changes only through `T`'s own cells.
        start.is_aligned().then(|| unsafe { std::slice::from_raw_parts(start, count) })
    }

    #[inline]
    pub fn bytes(self, offset: usize, length: usize) -> Option<Bytes> {
        self.whole.part(offset, length)
    }
}

/// Bytes of the region that a program may change at any time. They are only ever copied.
#[derive(Clone, Copy)]
pub struct Bytes {
    start: *mut u8,
    length: usize,
}

// SAFETY: the memory is never unmapped, and no reference to it is made.
unsafe impl Send for Bytes {}
// SAFETY: as above.
unsafe impl Sync for Bytes {}

impl Bytes {
    /// # Safety
    /// The range is never unmapped, and nothing holds a reference into it.
    #[inline]
    pub(crate) unsafe fn new(start: *mut u8, length: usize) -> Self {
        Self { start, length }
    }

    #[inline]
    pub fn part(self, offset: usize, length: usize) -> Option<Self> {
        (offset.checked_add(length)? <= self.length)
            .then(|| Self { start: self.start.wrapping_add(offset), length })
    }

    pub fn address(self) -> u64 {
        self.start as u64
    }

    #[inline]
    pub fn read(self, into: &mut [u8]) {
        assert!(into.len() <= self.length);
        // SAFETY: in bounds, and `into` is ours alone, so it does not overlap.
        unsafe { ptr::copy_nonoverlapping(self.start, into.as_mut_ptr(), into.len()) }
    }

    #[inline]
    pub fn write(self, from: &[u8]) {
        assert!(from.len() <= self.length);
        // SAFETY: in bounds, and no reference points into these bytes, so `from` does not.
        unsafe { ptr::copy_nonoverlapping(from.as_ptr(), self.start, from.len()) }
    }

    /// Writes `from` so that whoever sees its last byte sees the rest.
    #[inline]
    pub fn publish(self, from: &[u8]) {
        assert!(from.len() <= self.length);
        if let Some((body, last)) = from.split_last_chunk()
            && let word = self.start.wrapping_add(body.len()).cast::<u64>()
            && word.is_aligned()
        {
            self.write(body);
            // SAFETY: in bounds, aligned and never unmapped.
            unsafe { AtomicU64::from_ptr(word) }
                .store(u64::from_ne_bytes(*last), Ordering::Release);
        } else if let Some((&last, body)) = from.split_last() {
            self.write(body);
            // SAFETY: in bounds and never unmapped.
            unsafe { AtomicU8::from_ptr(self.start.add(body.len())) }
                .store(last, Ordering::Release);
        }
    }

    /// The first four bytes in one piece, and all that was written before them.
    #[inline]
    pub fn load_word(self) -> Option<[u8; 4]> {
        let word = self.part(0, 4)?.start.cast::<u32>();
        // SAFETY: in bounds, aligned and never unmapped.
        let word = word.is_aligned().then(|| unsafe { AtomicU32::from_ptr(word) })?;
        Some(word.load(Ordering::Acquire).to_ne_bytes())
    }

    /// Gives whole pages back to the system. They read as zeros afterwards.
    pub fn discard(self) {
        // SAFETY: the range is part of the region, and no reference points into it.
        _ = unsafe { madvise(self.start.cast(), self.length, Advice::LinuxRemove) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rustix::fd::AsFd;

    #[test]
    fn two_mappings_see_the_same_bytes_and_stay_in_bounds() {
        let (first, file) = Region::create(1 << 16).unwrap();
        let second = Region::map(file.as_fd()).unwrap();
        first.bytes(8, 4).unwrap().publish(b"abcd");
        assert_eq!(second.bytes(8, 4).unwrap().load_word(), Some(*b"abcd"));
        assert!(second.bytes(1 << 16, 1).is_none() && second.bytes(usize::MAX, 2).is_none());
        assert!(second.table::<AtomicU32>(2, 1).is_none());
        first.bytes(0, 1 << 16).unwrap().discard();
        assert_eq!(second.bytes(8, 4).unwrap().load_word(), Some([0; 4]));
    }
}
