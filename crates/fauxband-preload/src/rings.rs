//! Moves a provider's rings and doorbell records onto the shared region, where peers reach them
//! without a system call, and back again.
//!
//! Only pages that hold nothing else may move. The sign of that is a `posix_memalign` or an
//! anonymous `mmap` of those whole pages by the same thread just before, as providers get them.

use crate::attachment::Attachment;
use crate::fork::ForkLock;
use fauxband_wire::memory::Extent;
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous};
use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::OnceLock;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// By address: the length, and the offset in the region.
pub static SHARED: ForkLock<BTreeMap<u64, (u64, u64)>> = ForkLock::new(BTreeMap::new());

thread_local! {
    /// A queue takes one or two rings, and perhaps new pages of doorbell records.
    static FRESH: Cell<[Extent; 3]> = const { Cell::new([Extent::new(0, 0); 3]) };
}

pub fn note_allocation(block: Extent) {
    let [newest, older, _] = FRESH.get();
    FRESH.set([block, newest, older]);
}

/// Each move may add two mappings. The program keeps half of its limit.
fn budget() -> usize {
    static BUDGET: OnceLock<usize> = OnceLock::new();
    *BUDGET.get_or_init(|| {
        let limit = fauxband_shm::read_file("/proc/sys/vm/max_map_count").unwrap_or_default();
        String::from_utf8_lossy(&limit).trim().parse().unwrap_or(65_530) / 4
    })
}

/// Returns whether `pages` are now those at `offset` in the region.
pub fn share(attachment: &Attachment, pages: Extent, offset: u64) -> bool {
    let is_it = |block: &Extent| block.address == pages.address && block.contains(pages);
    if !FRESH.get().iter().any(is_it) {
        return false;
    }
    FRESH.set(FRESH.get().map(|block| if is_it(&block) { Extent::default() } else { block }));
    let (start, length) = (pages.address as *mut u8, pages.length as usize);
    let Some(block) = attachment.engine().tables().arena_bytes(offset, length) else {
        return false;
    };
    SHARED.with(|shared| {
        if shared.len() >= budget() {
            return false;
        }
        // SAFETY: the pages have just been found writable. They are one block of the provider's,
        // which waits for this call, and they keep their contents.
        let moved = unsafe {
            block.write(std::slice::from_raw_parts(start, length));
            let flags = MapFlags::SHARED | MapFlags::FIXED;
            mmap(start.cast(), length, READ_WRITE, flags, &attachment.region_file, offset).is_ok()
        };
        if moved {
            shared.insert(pages.address, (pages.length, offset));
        }
        moved
    })
}

/// The contents are kept, because a provider reads a resized CQ's old ring afterwards.
pub fn unshare(attachment: &Attachment, address: u64, offset: u64) {
    SHARED.with(|shared| {
        let Some(&(length, _)) = shared.get(&address).filter(|(_, at)| *at == offset) else {
            return;
        };
        shared.remove(&address);
        let (start, length) = (address as *mut u8, length as usize);
        let Some(block) = attachment.engine().tables().arena_bytes(offset, length) else { return };
        // SAFETY: these are the pages that `share` mapped, and no queue is in them any more.
        unsafe {
            if mmap_anonymous(start.cast(), length, READ_WRITE, MapFlags::PRIVATE | MapFlags::FIXED)
                .is_ok()
            {
                block.read(std::slice::from_raw_parts_mut(start, length));
            }
        }
    });
}

/// Keeps this process's writes to all its rings from reaching the region.
pub fn make_private(attachment: &Attachment) {
    for (address, (length, offset)) in SHARED.with(std::mem::take) {
        let flags = MapFlags::PRIVATE | MapFlags::FIXED;
        // SAFETY: these are pages that `share` mapped, and they keep their contents.
        _ = unsafe {
            mmap(
                address as *mut _,
                length as usize,
                READ_WRITE,
                flags,
                &attachment.region_file,
                offset,
            )
        };
    }
}

/// Whatever is mapped there next is not ours to replace.
pub fn forget(unmapped: Extent) {
    let is_gone = |block: Extent| block.overlaps(unmapped);
    FRESH.set(FRESH.get().map(|block| if is_gone(block) { Extent::default() } else { block }));
    SHARED.with(|shared| {
        while let Some((&address, &(length, _))) = shared.range(..unmapped.end()).next_back()
            && Extent::new(address, length).overlaps(unmapped)
        {
            shared.remove(&address);
        }
    });
}
