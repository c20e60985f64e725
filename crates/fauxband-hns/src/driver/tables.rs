//! The tables in host memory of which every QP takes an entry.

use fauxband_transport::adapter::{Cause, Outcome, Refusal};
use fauxband_wire::Errno;
use std::rc::Rc;

/// The contexts, the reads and atomics under way at each end, and the congestion state.
pub const NAMES: [&str; 4] = ["QPC", "IRRL", "TRRL", "SCCC"];

pub struct Table {
    pub capacity: u32,
    /// Each entry in use holds a reference.
    users: Rc<()>,
}

impl Table {
    pub fn used(&self) -> u32 {
        Rc::strong_count(&self.users) as u32 - 1
    }
}

/// In the order of [`NAMES`].
pub struct Tables(pub [Table; NAMES.len()]);

/// A QP's entries, which are free again when this is dropped.
pub struct Entries {
    _held: Vec<Rc<()>>,
}

impl Tables {
    pub fn new(capacity: u32) -> Self {
        Self(NAMES.map(|_| Table { capacity, users: Rc::default() }))
    }

    pub fn take(&self) -> Outcome<Entries> {
        let entry = |(table, name): (&Table, &'static str)| match table.capacity {
            entries if table.used() < entries => Ok(table.users.clone()),
            entries => Err(Refusal::new(Errno::ENOMEM, Cause::TableFull { name, entries }).into()),
        };
        Ok(Entries { _held: self.0.iter().zip(NAMES).map(entry).collect::<Outcome<_>>()? })
    }
}
