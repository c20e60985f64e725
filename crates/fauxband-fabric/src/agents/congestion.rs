//! The congestion control agent (annex A10). Links have no rate, so nothing is ever congested:
//! the settings are kept, and the logs stay empty.

use super::Query;
use super::lease::Lease;
use crate::Subnet;
use fauxband_wire::bits::Field;
use fauxband_wire::mad::congestion::{attribute::*, *};
use fauxband_wire::mad::{CLASS_PORT_INFO, ClassPortInfo, Mad, Status, fill};

const TABLE_BLOCKS: usize = 2;
const SWITCH_PORT_BLOCKS: usize = 8;
/// The unit of timestamps, in nanoseconds.
const TICK: u64 = 1024;

pub struct Settings {
    key: KeyInfo,
    lease: Lease,
    switch: SwitchSetting,
    switch_ports: [SwitchPortBlock; SWITCH_PORT_BLOCKS],
    adapter: AdapterSetting,
    table: [[u16; 64]; TABLE_BLOCKS],
    table_limit: u16,
}

impl Default for Settings {
    fn default() -> Self {
        let (switch_ports, table) = (Field::ZERO, Field::ZERO);
        let (key, lease, switch, adapter, table_limit) = Default::default();
        Self { key, lease, switch, switch_ports, adapter, table, table_limit }
    }
}

impl Settings {
    fn set_switch(&mut self, new: SwitchSetting) {
        let (own, has) = (&mut self.switch, |bit: u8| new.control_map >> bit & 1 != 0);
        own.control_map = new.control_map;
        if has(0) {
            own.victim_mask = new.victim_mask;
        }
        if has(1) {
            own.credit_mask = new.credit_mask;
        }
        if has(2) {
            (own.threshold, own.packet_size) = (new.threshold, new.packet_size);
        }
        if has(3) {
            own.starvation_threshold = new.starvation_threshold;
            own.starvation_delay = new.starvation_delay;
        }
        if has(4) {
            own.marking_rate = new.marking_rate;
        }
    }

    fn set_adapter(&mut self, new: AdapterSetting) {
        let is_named = |level: usize| new.control_map >> level & 1 != 0;
        let entry = |level| if is_named(level) { &new } else { &self.adapter }.entries[level];
        self.adapter = AdapterSetting { entries: std::array::from_fn(entry), ..new };
    }

    fn answer(&mut self, query: Query, is_switch: bool, data: &mut [u8]) -> Result<(), Status> {
        let block = query.modifier as usize;
        match (query.attribute, is_switch) {
            (KEY_INFO, _) => {
                if query.is_set {
                    // The count can only be cleared.
                    let new = KeyInfo::decode(data);
                    let violations = if new.violations == 0 { 0 } else { self.key.violations };
                    self.key = KeyInfo { violations, ..new };
                }
                fill(data, self.key);
            }
            (SWITCH_SETTING, true) => {
                if query.is_set {
                    self.set_switch(Field::decode(data));
                }
                fill(data, self.switch);
            }
            (SWITCH_PORT_SETTING, true) => {
                let own = self.switch_ports.get_mut(block).ok_or(Status::BAD_VALUE)?;
                if query.is_set {
                    *own = Field::decode(data);
                }
                fill(data, *own);
            }
            (ADAPTER_SETTING, false) => {
                if query.is_set {
                    self.set_adapter(Field::decode(data));
                }
                fill(data, self.adapter);
            }
            (CONTROL_TABLE, false) => {
                let own = self.table.get_mut(block).ok_or(Status::BAD_VALUE)?;
                let new = ControlTable::decode(data);
                if query.is_set && usize::from(new.limit) >= TABLE_BLOCKS * own.len() {
                    return Err(Status::BAD_VALUE);
                } else if query.is_set {
                    (*own, self.table_limit) = (new.entries, new.limit);
                }
                fill(data, ControlTable { limit: self.table_limit, reserved: 0, entries: *own });
            }
            _ => return Err(Status::NO_SUCH_ATTRIBUTE),
        }
        Ok(())
    }
}

impl Subnet {
    fn congestion_of(&mut self, query: Query) -> &mut Settings {
        self.agents_of(self.place(query.port).home).congestion.get_or_insert_default()
    }

    /// A10.4.1.1: the protect bit extends the check from Sets to Gets.
    pub(super) fn check_congestion_key(
        &mut self,
        query: Query,
        mad: &Mad,
    ) -> Result<(), &'static str> {
        let now = self.now;
        let Settings { key, lease, .. } = self.congestion_of(query);
        if lease.expires(now) {
            key.protected = false;
        }
        if key.key == 0 || mad.gmp().key == key.key {
            lease.renew();
        } else if query.is_set || key.protected {
            lease.challenge(now, key.lease);
            key.violations = key.violations.saturating_add(1);
            return Err("its CC_Key is not the port's");
        }
        Ok(())
    }

    pub(super) fn answer_congestion(
        &mut self,
        query: Query,
        reply: &mut Mad,
    ) -> Result<(), Status> {
        let is_switch = self.switch_of(self.place(query.port).node).is_some();
        let timestamp = (self.now / TICK) as u32;
        if (query.attribute, query.is_set) == (LOG, false) {
            let log = &mut reply.body[size_of::<u64>()..];
            match is_switch {
                true => fill(log, SwitchLog { kind: 1, timestamp, ..Field::ZERO }),
                false => fill(log, AdapterLog { kind: 2, timestamp, ..Field::ZERO }),
            }
            return Ok(());
        }
        let data = &mut reply.gmp_mut().data;
        let table_blocks = if is_switch { 0 } else { TABLE_BLOCKS as u8 };
        match (query.attribute, query.is_set) {
            (CLASS_PORT_INFO, false) => fill(data, ClassPortInfo::of(2, 0)),
            (INFO, false) => fill(data, CongestionInfo { info: 0, table_blocks }),
            (TIMESTAMP, false) => fill(data, timestamp),
            _ => self.congestion_of(query).answer(query, is_switch, data)?,
        }
        Ok(())
    }
}
