//! Functions that map and unmap memory.

use super::hooks;
use crate::descriptors::{self, DeviceFile};
use crate::watch::Threatened;
use crate::{device, next, rings, set_errno, watch};
use fauxband_protocol::FileKind;
use fauxband_shm::page_size;
use fauxband_wire::memory::Extent;
use libc::{c_int, c_void, off_t};

/// No machine has smaller pages.
const SMALLEST_PAGE: usize = 4096;

/// Unless the call is bound to fail.
#[inline]
fn unmapping(address: *mut c_void, length: usize) {
    let memory = Extent::new(address as u64, length as u64);
    if watch::is_on() && memory.address.is_multiple_of(page_size()) && !memory.wraps() {
        watch::unmapping(memory);
    }
}

/// A block that glibc gave a mapping of its own, and that it unmaps without passing any hook.
/// Such a block starts at its alignment into a page, and only such a one ends with a page.
///
/// # Safety
/// `block` is null or a live block of the heap.
#[inline]
unsafe fn own_mapping(block: *mut c_void) -> Option<Extent> {
    let may_be =
        watch::is_on() && !block.is_null() && (block as usize % SMALLEST_PAGE).count_ones() <= 1;
    // SAFETY: by the caller.
    let size =
        (may_be && next::heap_is_glibcs()).then(|| unsafe { libc::malloc_usable_size(block) })?;
    Some(Extent::new(block as u64, size as u64))
        .filter(|block| block.end().is_multiple_of(page_size()))
}

hooks! {
    mmap | mmap64: (address: *mut c_void, length: usize, protection: c_int, flags: c_int, fd: c_int, offset: off_t)
        -> *mut c_void = |next| {
        if flags & libc::MAP_FIXED != 0 {
            unmapping(address, length);
        }
        match descriptors::find(fd).filter(|_| flags & libc::MAP_ANONYMOUS == 0) {
            Some(file @ DeviceFile { kind: FileKind::Uverbs(_), .. }) => {
                let pages = Extent::new(offset as u64, length as u64);
                device::map((fd, file), address, pages, protection, flags).unwrap_or_else(|errno| {
                    set_errno(errno);
                    libc::MAP_FAILED
                })
            }
            _ => {
                let start = next(address, length, protection, flags, fd, offset);
                let is_plain = flags & !libc::MAP_POPULATE == libc::MAP_PRIVATE | libc::MAP_ANONYMOUS
                    && protection == libc::PROT_READ | libc::PROT_WRITE;
                if is_plain && start != libc::MAP_FAILED && watch::is_on() {
                    rings::note_allocation(Extent::new(start as u64, length as u64).pages(page_size()));
                }
                start
            }
        }
    };
    munmap: (address: *mut c_void, length: usize) -> c_int = |next| {
        unmapping(address, length);
        next(address, length)
    };
    mremap: (old: *mut c_void, old_length: usize, length: usize, flags: c_int, target: *mut c_void)
        -> *mut c_void = |next| {
        if flags & libc::MREMAP_FIXED != 0 {
            unmapping(target, length);
        }
        let keys = Threatened::by(Extent::new(old as u64, old_length as u64));
        let new = next(old, old_length, length, flags, target);
        let kept = if new == old { length.next_multiple_of(page_size() as usize).min(old_length) } else { 0 };
        if new != libc::MAP_FAILED {
            keys.lose(Extent::new(old as u64 + kept as u64, (old_length - kept) as u64));
        }
        new
    };
    // Locking what is mapped now would otherwise bring in all of the sparse region.
    mlockall: (flags: c_int) -> c_int = |next| {
        next(if watch::is_on() && flags & libc::MCL_CURRENT != 0 { flags | libc::MCL_ONFAULT } else { flags })
    };

    free: (block: *mut c_void) -> () = |next| {
        if let Some(mapping) = own_mapping(block) {
            watch::unmapping(mapping);
        }
        next(block)
    };
    realloc: (block: *mut c_void, size: usize) -> *mut c_void = |next| {
        let Some(before) = own_mapping(block) else { return next(block, size) };
        let keys = Threatened::by(before);
        let new = next(block, size);
        let kept = if new == block { own_mapping(new).map_or(before.length, |after| after.length) } else { 0 };
        if !new.is_null() || size == 0 {
            keys.lose(Extent::new(before.address + kept, before.length.saturating_sub(kept)));
        }
        new
    };
    posix_memalign: (place: *mut *mut c_void, alignment: usize, size: usize) -> c_int = |next| {
        if alignment < SMALLEST_PAGE {
            return next(place, alignment, size);
        }
        let error = next(place, alignment, size);
        if error == 0 {
            rings::note_allocation(Extent::new(*place as u64, size as u64));
        }
        error
    };
}
