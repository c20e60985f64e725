//! The traps that SMAs send to their subnet manager until it represses them (14.2.5.1).

use crate::Subnet;
use fauxband_link::{BadKey, PortId, Violation};
use fauxband_wire::bits::Field;
use fauxband_wire::ib::{Lid, Qpn};
use fauxband_wire::mad::subnet::{BadKeyNotice, Notice, trap};
use fauxband_wire::mad::{Mad, NOTICE, Peer, class, fill, method};
use std::collections::BTreeMap;

const REPEAT_AFTER: u64 = 1_000_000_000;
/// A subnet manager that has missed so many finds the change by its next sweep.
const TRIES: u8 = 5;

struct Outstanding {
    mad: Mad,
    due: u64,
    tries_left: u8,
}

#[derive(Default)]
pub struct Traps {
    /// By end port and trap number. A newer one takes an older one's place.
    outstanding: BTreeMap<(PortId, u16), Outstanding>,
    last_transaction: u32,
}

impl Subnet {
    pub(crate) fn raise_trap(&mut self, home: PortId, trap: u16, details: impl Field) {
        const URGENT: u8 = 1;
        const SECURITY: u8 = 2;
        const INFORMATIONAL: u8 = 4;
        let (info, node) = (&self.ports[home as usize].info, self.ports[home as usize].node);
        if info.sm_lid == Lid(0) || self.is_ethernet() {
            return;
        }
        let mut notice = Notice {
            is_generic: true,
            urgency: match trap {
                trap::LINK_STATE => URGENT,
                trap::CAPABILITIES => INFORMATIONAL,
                _ => SECURITY,
            },
            producer: self.topology.nodes[node as usize].kind as u32,
            trap,
            issuer: info.lid,
            ..Notice::default()
        };
        details.encode(&mut notice.details);
        let mut mad = Mad::request(class::SUBNET, method::TRAP, NOTICE, 0);
        self.traps.last_transaction = self.traps.last_transaction.wrapping_add(1);
        mad.header.transaction = u64::from(self.traps.last_transaction).into();
        mad.smp_mut().m_key = info.m_key.into();
        fill(&mut mad.smp_mut().data, notice);
        let outstanding = Outstanding { mad, due: self.now, tries_left: TRIES };
        self.traps.outstanding.insert((home, trap), outstanding);
    }

    pub fn report_bad_key(&mut self, bad: BadKey) {
        if bad.port as usize >= self.ports.len() {
            return;
        }
        let details = BadKeyNotice {
            source: bad.source.0,
            destination: bad.destination.0,
            key: bad.key,
            service_level: bad.service_level,
            source_qp: bad.source.1.0,
            destination_qp: bad.destination.1.0,
            ..BadKeyNotice::default()
        };
        let trap = if bad.kind == Violation::Pkey { trap::BAD_PKEY } else { trap::BAD_QKEY };
        self.raise_trap(self.place(bad.port).home, trap, details);
    }

    pub(crate) fn repress_trap(&mut self, home: PortId, repress: &Mad) {
        let key = (home, Notice::decode(&repress.smp().data).trap);
        let is_for = |trap: &Outstanding| trap.mad.header.transaction == repress.header.transaction;
        if self.traps.outstanding.get(&key).is_some_and(is_for) {
            self.traps.outstanding.remove(&key);
        }
    }

    pub fn next_trap_time(&self) -> Option<u64> {
        self.traps.outstanding.values().map(|trap| trap.due).min()
    }

    /// Each with the port that sends it, and its subnet manager.
    pub fn take_due_traps(&mut self) -> Vec<(PortId, Peer, Mad)> {
        let mut due = Vec::new();
        self.traps.outstanding.retain(|&(port, _), trap| {
            if trap.due <= self.now {
                let info = &self.ports[port as usize].info;
                let (lid, qpn, service_level) = (info.sm_lid, Qpn::SUBNET_MANAGEMENT, info.sm_sl);
                due.push((port, Peer { lid, qpn, service_level, ..Peer::default() }, trap.mad));
                (trap.due, trap.tries_left) = (self.now + REPEAT_AFTER, trap.tries_left - 1);
            }
            trap.tries_left > 0
        });
        due
    }
}
