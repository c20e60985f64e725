//! Moves private pages to the page file and back, with their addresses and contents unchanged.
//!
//! In the middle of a move the addresses hold nothing, or zeros. They may be those of the C
//! library's data, so that code makes system calls and nothing else.

use super::runs::Run;
use fauxband_shm::{Backing, Vma, page_size, spare_addresses};
use fauxband_wire::memory::Extent;
use rustix::fd::BorrowedFd;
use rustix::fs::{SeekFrom, seek};
use rustix::io::{Errno, Result, pread, pwrite};
use rustix::mm::*;
use rustix::process::{Resource, getrlimit};
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::{ptr, slice};
use zerocopy::IntoBytes;

pub const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
/// No more than this is held twice.
const STEP: u64 = 32 << 20;
/// What one table of small pages maps.
const PAGE_TABLE: u64 = 2 << 20;
const LARGEST_PAGE: u64 = 1 << 30;
/// Less than this is copied without asking which of it is in use.
const SMALL: u64 = 64 << 10;
/// `PM_PRESENT` and `PM_SWAP`, of an entry in `/proc/self/pagemap`.
const IN_USE: u64 = 0b11 << 62;

fn pointer(address: u64) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address as usize)
}

/// Cut at the multiples of `step`, so that a move back takes the steps of the move out.
fn steps(mut range: Extent, step: u64) -> impl Iterator<Item = Extent> {
    std::iter::from_fn(move || (range.length > 0).then(|| range.take(step - range.address % step)))
}

/// # Safety
/// Nothing else uses `range`.
pub unsafe fn unmap(range: Extent) {
    // SAFETY: by the caller.
    _ = unsafe { munmap(pointer(range.address), range.length as usize) };
}

/// # Safety
/// As for `mprotect`.
unsafe fn protect(range: Extent, protection: ProtFlags) -> Result<()> {
    let protection = MprotectFlags::from_bits_retain(protection.bits());
    // SAFETY: by the caller.
    unsafe { mprotect(pointer(range.address), range.length as usize, protection) }
}

/// # Safety
/// It replaces what is at `to`, and leaves nothing at `from`.
pub unsafe fn remap(from: Extent, to: u64) -> Result<()> {
    let length = from.length as usize;
    // SAFETY: by the caller.
    unsafe {
        mremap_fixed(pointer(from.address), length, length, MremapFlags::MAYMOVE, pointer(to))
    }
    .map(drop)
}

/// # Safety
/// The contents are lost.
pub unsafe fn empty(range: Extent) {
    let advise = |advice| {
        // SAFETY: by the caller.
        unsafe { madvise(pointer(range.address), range.length as usize, advice) }
    };
    _ = advise(Advice::LinuxDontNeed).or_else(|_| advise(Advice::LinuxDontneedLocked));
}

/// By `mlock`. That is the one thing for which `msync` refuses this flag, which does nothing.
pub fn is_locked(range: Extent) -> bool {
    // SAFETY: it changes nothing.
    unsafe {
        msync(pointer(range.address), range.length as usize, MsyncFlags::INVALIDATE)
            == Err(Errno::BUSY)
    }
}

fn set_locked(range: Extent, is_locked: bool) {
    let (start, length) = (pointer(range.address), range.length as usize);
    // SAFETY: neither changes the contents.
    _ = unsafe {
        if is_locked {
            mlock_with(start, length, MlockFlags::ONFAULT)
        } else {
            munlock(start, length)
        }
    };
}

/// Addresses for another place of `vma`. A large one keeps its place in a page table, so that
/// `mremap` moves whole tables.
pub fn reserve(vma: Vma) -> Result<u64> {
    let length = vma.extent.length;
    let alignment = if length < PAGE_TABLE { vma.page_size } else { vma.page_size.max(PAGE_TABLE) };
    let (room, flags) = (length + alignment - page_size(), MapFlags::PRIVATE | MapFlags::NORESERVE);
    // SAFETY: a new mapping overlaps nothing, and only its own ends are cut off.
    unsafe {
        let all =
            mmap_anonymous(spare_addresses(room), room as usize, ProtFlags::empty(), flags)? as u64;
        let start = all + vma.extent.address.wrapping_sub(all) % alignment;
        let ends = [Extent::between(all, start), Extent::between(start + length, all + room)];
        ends.into_iter().filter(|end| end.length > 0).for_each(|end| unmap(end));
        Ok(start)
    }
}

/// The page file, and this process's `/proc/self/pagemap`.
#[derive(Clone, Copy)]
pub struct Migration<'a> {
    pub file: BorrowedFd<'a>,
    pub pagemap: Option<BorrowedFd<'a>>,
}

impl Migration<'_> {
    /// Moves `vma` to `offset`, and returns as much as did move. Unless it `keeps_original`, it
    /// is replaced in one step.
    ///
    /// # Safety
    /// `vma` is private, and nothing uses it meanwhile.
    pub unsafe fn move_out(self, vma: Vma, offset: u64, keeps_original: bool) -> Option<Run> {
        let original = if keeps_original { Some(reserve(vma).ok()?) } else { None };
        let is_huge = vma.page_size > page_size();
        let (pages, address) = (Extent::new(offset, vma.extent.length), Some(vma.extent.address));
        let run = Run {
            pages,
            address,
            original,
            is_indivisible: is_huge,
            is_hugetlb: is_huge,
            holds_only_queues: false,
        };
        if keeps_original && vma.backing == Backing::Anonymous {
            // SAFETY: by the caller.
            unsafe { self.give_anon_vma(vma) };
        }
        let is_moved = |step: &Extent| {
            // SAFETY: by the caller.
            unsafe { self.step_out(vma.clipped(*step), run.part_at(*step)) }.is_ok()
        };
        let moved = steps(vma.extent, STEP.max(vma.page_size))
            .take_while(is_moved)
            .map(|it| it.length)
            .sum();
        if let Some(original) = original.filter(|_| moved < pages.length) {
            // SAFETY: it is what is left of the reservation.
            unsafe { unmap(Extent::between(original + moved, original + pages.length)) };
        }
        if keeps_original && !is_huge && moved >= SMALL {
            // An `mremap` that no hook sees would extend it over other pages of the file. It
            // refuses to extend two mappings, and glibc's `realloc` then makes a copy.
            super::set_apart(Extent::new(vma.extent.address + moved - page_size(), page_size()));
        }
        (moved > 0).then(|| run.part(Extent::new(offset, moved)))
    }

    /// A mapping gets its `anon_vma` with its first store. Parts that get theirs after a split never
    /// merge again, and `mremap` then refuses the whole.
    ///
    /// # Safety
    /// Nothing uses `vma` meanwhile.
    unsafe fn give_anon_vma(self, vma: Vma) {
        let start = vma.clipped(Extent::new(vma.extent.address, PAGE_TABLE));
        let in_use = self.in_use(start).first().map(|part| part.address);
        let page = pointer(in_use.unwrap_or(start.extent.address));
        // SAFETY: the advice changes no contents, and what was not in use holds only zeros.
        unsafe {
            if madvise(page, page_size() as usize, Advice::LinuxPopulateWrite).is_ok()
                && in_use.is_none()
            {
                empty(start.extent);
            }
        }
    }

    unsafe fn step_out(self, vma: Vma, run: Run) -> Result<()> {
        let (start, length) = (pointer(vma.extent.address), vma.extent.length);
        let flags = MapFlags::SHARED | MapFlags::FIXED | MapFlags::NORESERVE;
        let (in_use, is_huge) = (self.in_use(vma), vma.page_size > page_size());
        // SAFETY: by the caller. The new mapping has the old one's contents and protection.
        unsafe {
            if !vma.protection.contains(ProtFlags::READ) {
                protect(vma.extent, READ_WRITE)?;
            }
            for part in &in_use {
                self.write(*part, run.part_at(*part).pages.address)?;
            }
            let replace = || {
                mmap(start, length as usize, vma.protection, flags, self.file, run.pages.address)
            };
            let was_locked = is_locked(vma.extent);
            let Some(original) = run.original.map(|at| Extent::new(at, length)) else {
                return replace().map(|_| {
                    if was_locked {
                        set_locked(vma.extent, true)
                    }
                });
            };
            remap(vma.extent, original.address)?;
            replace().inspect_err(|_| _ = remap(original, vma.extent.address))?;
            if vma.protection != READ_WRITE {
                _ = protect(original, READ_WRITE);
            }
            if was_locked {
                set_locked(original, false);
                set_locked(vma.extent, true);
            }
            // Huge pages that were given back might not be had again.
            if !is_huge && !in_use.is_empty() {
                empty(original);
            }
        }
        Ok(())
    }

    /// All that may hold anything but zeros.
    fn in_use(self, vma: Vma) -> Vec<Extent> {
        let (page, whole) = (page_size(), vma.extent);
        let is_sparse = vma.backing == Backing::Anonymous && whole.length >= SMALL;
        let Some(pagemap) = self.pagemap.filter(|_| is_sparse) else { return vec![whole] };
        let mut entries = vec![0_u64; (whole.length / page) as usize];
        let position = whole.address / page * size_of::<u64>() as u64;
        if pread(pagemap, entries.as_mut_bytes(), position) != Ok(size_of_val(&entries[..])) {
            return vec![whole];
        }
        let mut rest = whole;
        let alike = entries.chunk_by(|one, next| (one & IN_USE == 0) == (next & IN_USE == 0));
        let parts = alike.map(|entries| (rest.take(entries.len() as u64 * page), entries[0]));
        parts.filter_map(|(part, entry)| (entry & IN_USE != 0).then_some(part)).collect()
    }

    /// # Safety
    /// `from` is mapped.
    unsafe fn write(self, mut from: Extent, mut offset: u64) -> Result<()> {
        // A write at an offset past that limit raises `SIGXFSZ`, and a store does not.
        if getrlimit(Resource::Fsize).current.is_some() {
            let (length, flags) = (from.length as usize, MapFlags::SHARED | MapFlags::NORESERVE);
            // SAFETY: by the caller, and the new mapping overlaps nothing.
            return unsafe {
                let to = mmap(
                    spare_addresses(from.length),
                    length,
                    READ_WRITE,
                    flags,
                    self.file,
                    offset,
                )?;
                ptr::copy_nonoverlapping(pointer(from.address), to, length);
                munmap(to, length)
            };
        }
        while from.length > 0 {
            // SAFETY: by the caller, and only the kernel reads it.
            let bytes = unsafe {
                slice::from_raw_parts(pointer(from.address).cast(), from.length as usize)
            };
            let written = pwrite(self.file, bytes, offset)? as u64;
            offset += from.take(written).length;
        }
        Ok(())
    }

    /// Fills empty memory from the file, and leaves the file's holes untouched.
    ///
    /// # Safety
    /// It overwrites `to`.
    pub unsafe fn read(self, pages: Extent, to: u64) {
        let mut next = pages.address;
        while next < pages.end() {
            // `SEEK_HOLE` would search on past the end of these pages.
            let start = match (pages.length < SMALL)
                .then_some(next)
                .map_or_else(|| seek(self.file, SeekFrom::Data(next)), Ok)
            {
                Ok(start) if start < pages.end() => start,
                Ok(_) | Err(Errno::NXIO) => return,
                Err(_) => next,
            };
            let length = SMALL.min(pages.end() - start);
            let place = pointer(to + (start - pages.address)).cast::<MaybeUninit<u8>>();
            // SAFETY: by the caller, and only the kernel writes it.
            let read = pread(
                self.file,
                unsafe { slice::from_raw_parts_mut(place, length as usize) },
                start,
            );
            next = start + read.map_or(length, |(bytes, _)| (bytes.len() as u64).max(1));
        }
    }

    /// Gives a mapped `run` private pages again, and returns how many bytes of it have them. With
    /// `keeps_contents` false, they are whatever its original mapping holds. `moved` is told of each
    /// step's pages in the file.
    ///
    /// # Safety
    /// `run` is mapped where it says, and nothing uses it meanwhile.
    pub unsafe fn move_back(
        self,
        (run, protection): (Run, ProtFlags),
        keeps_contents: bool,
        mut moved: impl FnMut(Extent),
    ) -> u64 {
        let step_back = |step: &Extent| -> Result<()> {
            let (part, flags) = (run.part_at(*step), MapFlags::PRIVATE | MapFlags::FIXED);
            // SAFETY: by the caller.
            unsafe {
                let was_locked = is_locked(*step);
                // Filled only once it is in place: a mapping that gets its first page elsewhere
                // never merges with its neighbours again.
                match part.original {
                    Some(original) => remap(Extent::new(original, step.length), step.address)?,
                    None => {
                        _ = mmap_anonymous(
                            pointer(step.address),
                            step.length as usize,
                            READ_WRITE,
                            flags,
                        )?
                    }
                }
                if keeps_contents {
                    self.read(part.pages, step.address);
                }
                if protection != READ_WRITE {
                    _ = protect(*step, protection);
                }
                set_locked(*step, was_locked);
            }
            Ok(())
        };
        let step = if run.is_hugetlb { LARGEST_PAGE } else { STEP };
        let done = steps(run.addresses(), step).take_while(|step| step_back(step).is_ok());
        done.inspect(|&step| moved(run.part_at(step).pages)).map(|step| step.length).sum()
    }
}
