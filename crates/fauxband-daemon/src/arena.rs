//! The part of the shared region that programs' rings are moved to.

use fauxband_engine::layout::Tables;
use fauxband_wire::memory::{Extent, ProcessId};
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

/// Blocks are rounded up to a power of two, which costs only addresses: the region is sparse.
pub struct Arena {
    tables: Tables,
    /// Nothing from here on is in use.
    top: u64,
    /// Offsets, by size.
    free: HashMap<u64, Vec<u64>>,
    pub bytes_in_use: u64,
    /// The mappings that nothing uses any more.
    dropped: Rc<RefCell<Vec<Dropped>>>,
}

/// Pages of a process that hold rings or doorbell records.
pub struct Mapping {
    process: ProcessId,
    pub pages: Extent,
    /// Where they are in the region, if they were moved there.
    pub offset: Cell<Option<u64>>,
    dropped: Rc<RefCell<Vec<Dropped>>>,
}

pub struct Dropped {
    pub process: ProcessId,
    pub pages: Extent,
    pub offset: Option<u64>,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let (process, pages, offset) = (self.process, self.pages, self.offset.get());
        self.dropped.borrow_mut().push(Dropped { process, pages, offset });
    }
}

impl Arena {
    pub fn new(tables: Tables) -> Self {
        let top = tables.arena().start as u64;
        Self { tables, top, free: HashMap::new(), bytes_in_use: 0, dropped: Rc::default() }
    }

    /// With a block of the region if `wants_block`, and if there is room.
    pub fn mapping(&mut self, process: ProcessId, pages: Extent, wants_block: bool) -> Rc<Mapping> {
        let offset = Cell::new(wants_block.then(|| self.allocate(pages.length)).flatten());
        Rc::new(Mapping { process, pages, offset, dropped: self.dropped.clone() })
    }

    pub fn take_dropped(&self) -> Vec<Dropped> {
        self.dropped.take()
    }

    fn allocate(&mut self, length: u64) -> Option<u64> {
        let size = length.checked_next_power_of_two()?;
        let offset = self.free.get_mut(&size).and_then(Vec::pop).or_else(|| {
            let end =
                self.top.checked_add(size).filter(|&end| end <= self.tables.arena().end as u64)?;
            Some(std::mem::replace(&mut self.top, end))
        })?;
        self.bytes_in_use += length;
        Some(offset)
    }

    /// Nobody may have `block` mapped at a ring's address, or be about to write to it.
    pub fn release(&mut self, block: Extent) {
        if let Some(bytes) = self.tables.arena_bytes(block.address, block.length as usize) {
            bytes.discard();
        }
        self.free.entry(block.length.next_power_of_two()).or_default().push(block.address);
        self.bytes_in_use -= block.length;
        if self.bytes_in_use == 0 {
            self.free.clear();
            self.top = self.tables.arena().start as u64;
        }
    }
}
