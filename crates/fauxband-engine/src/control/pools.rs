//! The adapters' own memory: that which programs allocate, and the entries of indirect keys.

use crate::tables::Tables;
use fauxband_shm::page_size;
use fauxband_transport::indirect::Entry;
use fauxband_transport::ranges::FreeRanges;
use fauxband_wire::memory::Extent;

const LIST_BYTES: u64 = 64 << 20;

pub struct Pools {
    tables: Tables,
    lists: FreeRanges,
    pages: FreeRanges,
    /// Pages go round, so that a mapping that outlives its allocation is long harmless.
    next_page: u64,
}

impl Pools {
    pub fn new(tables: &Tables) -> Self {
        let whole = tables.adapter_memory();
        Self {
            tables: tables.clone(),
            lists: FreeRanges::new(Extent::new(whole.address, LIST_BYTES)),
            pages: FreeRanges::new(Extent::new(
                whole.address + LIST_BYTES,
                whole.length - LIST_BYTES,
            )),
            next_page: 0,
        }
    }

    fn list_bytes(room: u32) -> u64 {
        u64::from(room.max(1)) * size_of::<Entry>() as u64
    }

    pub fn take_list(&mut self, room: u32) -> Option<u64> {
        self.lists.take_first(0, Self::list_bytes(room), 1).map(|list| list.address)
    }

    pub fn give_back_list(&mut self, offset: u64, room: u32) {
        self.lists.give_back(Extent::new(offset, Self::list_bytes(room)));
    }

    /// Whole pages of zeros.
    pub fn take_pages(&mut self, length: u64) -> Option<Extent> {
        let length = length.checked_next_multiple_of(page_size())?;
        let mut starts = [self.next_page, 0].into_iter();
        let pages = starts.find_map(|from| self.pages.take_first(from, length, page_size()))?;
        self.next_page = pages.end();
        self.discard(pages);
        Some(pages)
    }

    pub fn give_back_pages(&mut self, pages: Extent) {
        self.discard(pages);
        self.pages.give_back(pages);
    }

    fn discard(&self, pages: Extent) {
        if let Some(bytes) = self.tables.arena_bytes(pages.address, pages.length as usize) {
            bytes.discard();
        }
    }
}
