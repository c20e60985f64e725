//! The adapters' own memory: that which programs allocate, and the lists of keys and Umems.

use crate::layout::{DEVICE_MEMORY, LIST_BYTES};
use fauxband_shm::{PageFile, page_size};
use fauxband_transport::ranges::FreeRanges;
use fauxband_wire::memory::Extent;
use std::sync::Arc;

pub struct Pools {
    file: Arc<PageFile>,
    lists: FreeRanges,
    pages: FreeRanges,
    /// Pages go round, so that a mapping that outlives its allocation is long harmless.
    next_page: u64,
}

impl Pools {
    pub fn new(file: Arc<PageFile>) -> Self {
        let lists = FreeRanges::new(Extent::new(0, LIST_BYTES as u64));
        let pages = FreeRanges::new(DEVICE_MEMORY.intersection(Extent::new(0, file.length())));
        Self { file, lists, pages, next_page: 0 }
    }

    fn list_bytes<T>(room: u32) -> u64 {
        u64::from(room.max(1)) * size_of::<T>() as u64
    }

    pub fn take_list<T>(&mut self, room: u32) -> Option<u64> {
        self.lists.take_first(0, Self::list_bytes::<T>(room), 1).map(|list| list.address)
    }

    pub fn give_back_list<T>(&mut self, offset: u64, room: u32) {
        self.lists.give_back(Extent::new(offset, Self::list_bytes::<T>(room)));
    }

    /// Whole pages of zeros.
    pub fn take_pages(&mut self, length: u64) -> Option<Extent> {
        let length = length.checked_next_multiple_of(page_size())?;
        let mut starts = [self.next_page, 0].into_iter();
        let pages = starts.find_map(|from| self.pages.take_first(from, length, page_size()))?;
        self.next_page = pages.end();
        self.file.discard(pages);
        Some(pages)
    }

    pub fn give_back_pages(&mut self, pages: Extent) {
        self.file.discard(pages);
        self.pages.give_back(pages);
    }
}
