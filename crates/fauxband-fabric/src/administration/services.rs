//! The services that programs register (15.2.5.14).

use super::query::{Query, Table};
use fauxband_wire::bits::Field;
use fauxband_wire::ib::{Gid, Pkey};
use fauxband_wire::mad::administration::*;
use fauxband_wire::mad::{Status, method};
use std::collections::BTreeMap;

const ID: u8 = 0;
const GID: u8 = 1;
const LEASE: u8 = 4;
const FOR_EVER: u32 = u32::MAX;
const SECOND: u64 = 1_000_000_000;
const MAX_SERVICES: usize = 1 << 16;

/// Each with the time at which it was registered.
#[derive(Default)]
pub struct Services(BTreeMap<(u64, Gid, Pkey), (ServiceRecord, u64)>);

/// With what is left of its lease, if anything is. Its key is told to nobody.
fn as_of(now: u64, &(record, since): &(ServiceRecord, u64)) -> Option<ServiceRecord> {
    let used = if record.lease == FOR_EVER { 0 } else { ((now - since) / SECOND) as u32 };
    let lease = record.lease.checked_sub(used).filter(|&left| left > 0)?;
    Some(ServiceRecord { lease, key: Field::ZERO, ..record })
}

fn component_widths() -> Vec<usize> {
    let mut widths = Vec::new();
    ServiceRecord::components(ServiceRecord::BITS, &mut widths);
    widths.pop();
    for (count, width) in ServiceRecord::DATA_COMPONENTS {
        widths.extend(std::iter::repeat_n(width, count));
    }
    widths
}

impl Services {
    pub(super) fn answer(&mut self, now: u64, query: &Query<'_>) -> Result<Table, Status> {
        self.0.retain(|_, service| as_of(now, service).is_some());
        let asked: ServiceRecord = query.template();
        let name = (asked.id, asked.gid, asked.pkey);
        match query.method {
            method::SET | method::DELETE if !query.has(ID) || !query.has(GID) => {
                Err(TOO_FEW_COMPONENTS)
            }
            method::SET if self.0.len() >= MAX_SERVICES => Err(NO_RESOURCES),
            method::SET => {
                let lease = if query.has(LEASE) { asked.lease } else { FOR_EVER };
                let record = ServiceRecord { lease, ..asked };
                self.0.insert(name, (record, now));
                Table::of([record])
            }
            method::DELETE => Table::of(self.0.remove(&name).and_then(|gone| as_of(now, &gone))),
            _ => {
                let matches = query.matcher_by(component_widths());
                let found = self.0.values().filter(|(record, _)| matches(record));
                Table::of(found.filter_map(|service| as_of(now, service)))
            }
        }
    }
}
