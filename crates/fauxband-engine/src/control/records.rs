//! The daemon's own copies of the contexts that it has created. Commands go by these, because
//! every client can write those in the shared region, and a holder may be changing them.

use fauxband_transport::context::{CqContext, QpContext, Slot, SrqContext};
use fauxband_wire::memory::ProcessId;
use std::collections::HashMap;

/// By slot. A freed one keeps its last value.
#[derive(Default)]
pub struct BySlot<T>(Vec<T>);

impl<T: Copy + Default> BySlot<T> {
    pub fn get(&self, slot: Slot) -> T {
        self.0.get(slot as usize).copied().unwrap_or_default()
    }

    pub fn entry(&mut self, slot: Slot) -> &mut T {
        self.0.resize(self.0.len().max(slot as usize + 1), T::default());
        &mut self.0[slot as usize]
    }
}

#[derive(Default)]
pub struct Records {
    /// With their attributes as of the last command. A QP may have migrated since.
    pub qps: BySlot<QpContext>,
    pub qp_owners: BySlot<ProcessId>,
    pub cqs: BySlot<CqContext>,
    pub srqs: BySlot<SrqContext>,
    /// By the index of an indirect key, where its entries are and how many fit.
    pub lists: HashMap<u32, (u64, u32)>,
}
