//! The library's own heap. The program's allocator may be what called a hook, and its leak
//! checker should not find our blocks.

use crate::fork::ForkLock;
use dlmalloc::Dlmalloc;
use fauxband_wire::memory::Extent;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use std::alloc::{GlobalAlloc, Layout};
use std::ptr;

pub struct Pages;

// SAFETY: it hands out fresh mappings, and unmaps only what it is given back.
unsafe impl dlmalloc::Allocator for Pages {
    fn alloc(&self, size: usize) -> (*mut u8, usize, u32) {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping without `MAP_FIXED` overlaps nothing.
        let pages = unsafe {
            mmap_anonymous(
                fauxband_shm::spare_addresses(size as u64),
                size,
                protection,
                MapFlags::PRIVATE,
            )
        };
        _ = pages
            .inspect(|&start| crate::pinning::set_apart(Extent::new(start as u64, size as u64)));
        pages.map_or((ptr::null_mut(), 0, 0), |start| (start.cast(), size, 0))
    }

    fn remap(&self, _: *mut u8, _: usize, _: usize, _: bool) -> *mut u8 {
        ptr::null_mut()
    }

    fn free_part(&self, start: *mut u8, old_size: usize, new_size: usize) -> bool {
        self.free(start.wrapping_add(new_size), old_size - new_size)
    }

    fn free(&self, start: *mut u8, size: usize) -> bool {
        // SAFETY: the heap has nothing left in these pages.
        unsafe { munmap(start.cast(), size) }.is_ok()
    }

    fn can_release_part(&self, _: u32) -> bool {
        true
    }

    fn allocates_zeros(&self) -> bool {
        true
    }

    fn page_size(&self) -> usize {
        fauxband_shm::page_size() as usize
    }
}

pub struct Heap(pub ForkLock<Dlmalloc<Pages>>);

#[global_allocator]
pub static HEAP: Heap = Heap(ForkLock::new(Dlmalloc::new_with_allocator(Pages)));

// SAFETY: each call goes to `Dlmalloc`, which has the same contract, under a lock.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        self.0.with(|heap| unsafe { heap.malloc(layout.size(), layout.align()) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        self.0.with(|heap| unsafe { heap.free(block, layout.size(), layout.align()) });
    }
}
