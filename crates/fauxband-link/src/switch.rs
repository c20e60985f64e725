//! A switch's tables.

use crate::PortId;
use fauxband_shm::AtomicFlag;
use fauxband_wire::ib::Lid;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32};
use zerocopy::FromBytes;

/// How many multicast LIDs a switch can forward.
pub const MULTICAST_LIDS: u16 = 4096;
/// In the linear forwarding table.
pub const NO_PORT: u8 = 0xff;

const MASK_WORDS: usize = 16;

#[derive(FromBytes)]
#[repr(C, align(64))]
pub struct Switch {
    /// Its port 0. The others follow it.
    first_port: AtomicU32,
    port_count: AtomicU8,
    /// Even reading a page of the region makes it take memory, so `dropped_levels` is spared that.
    drops_levels: AtomicFlag,
    linear_top: AtomicU16,
    /// 0 for no limit.
    multicast_top: AtomicU16,
    /// Inverted, so that an entry that was never written leads nowhere.
    forwarding: [AtomicU8; Lid::UNICAST_END as usize],
    multicast: [[AtomicU16; MASK_WORDS]; MULTICAST_LIDS as usize],
    /// By output and then input port, a bit for each service level that is mapped to VL 15.
    dropped_levels: [[AtomicU16; 256]; 256],
}

impl Switch {
    pub fn install(&self, first_port: PortId, port_count: u8) {
        self.first_port.store(first_port, Relaxed);
        self.port_count.store(port_count, Relaxed);
    }

    pub fn port(&self, number: u8) -> Option<PortId> {
        let first = self.first_port.load(Relaxed);
        (number <= self.port_count.load(Relaxed)).then_some(first.wrapping_add(number.into()))
    }

    /// The highest unicast and multicast LIDs that it forwards.
    pub fn set_tops(&self, linear: Lid, multicast: Lid) {
        self.linear_top.store(linear.0, Relaxed);
        self.multicast_top.store(multicast.0, Relaxed);
    }

    pub fn entry(&self, lid: Lid) -> u8 {
        self.forwarding.get(usize::from(lid.0)).map_or(NO_PORT, |entry| !entry.load(Relaxed))
    }

    #[inline]
    pub fn set_entry(&self, lid: Lid, port: u8) {
        if let Some(entry) = self.forwarding.get(usize::from(lid.0)) {
            entry.store(!port, Relaxed);
        }
    }

    pub(crate) fn exit(&self, lid: Lid) -> Option<PortId> {
        let is_in_table = lid.is_unicast() && lid.0 <= self.linear_top.load(Relaxed);
        is_in_table.then(|| self.port(self.entry(lid)))?
    }

    fn mask(&self, index: u16, position: u8) -> Option<&AtomicU16> {
        self.multicast.get(usize::from(index))?.get(usize::from(position))
    }

    /// The bits of 16 ports, from 16 times `position`, for the `index`th multicast LID.
    pub fn multicast_mask(&self, index: u16, position: u8) -> u16 {
        self.mask(index, position).map_or(0, |mask| mask.load(Relaxed))
    }

    pub fn set_multicast_mask(&self, index: u16, position: u8, ports: u16) {
        if let Some(mask) = self.mask(index, position) {
            mask.store(ports, Relaxed);
        }
    }

    pub(crate) fn multicast_exits(&self, lid: Lid) -> impl Iterator<Item = PortId> {
        let top = self.multicast_top.load(Relaxed);
        let index = lid.multicast_index().filter(|_| top == 0 || lid.0 <= top);
        let is_member = move |port: &u8| {
            index.is_some_and(|index| self.multicast_mask(index, port / 16) >> (port % 16) & 1 != 0)
        };
        (1..=self.port_count.load(Relaxed)).filter(is_member).filter_map(|port| self.port(port))
    }

    pub(crate) fn dropped_levels(&self, input: u8, output: u8) -> u16 {
        match self.drops_levels.load(Relaxed) {
            true => self.dropped_levels[usize::from(output)][usize::from(input)].load(Relaxed),
            false => 0,
        }
    }

    pub fn set_dropped_levels(&self, input: u8, output: u8, levels: u16) {
        if self.dropped_levels(input, output) != levels {
            self.dropped_levels[usize::from(output)][usize::from(input)].store(levels, Relaxed);
            self.drops_levels.store(true, Relaxed);
        }
    }
}
