//! Ports, the cables between them, and the way a packet takes through the switches.
//!
//! The tables live in the shared region. Only the daemon changes them, apart from counters.

use fauxband_transport::adapter::{PortFacts, capacity};
use fauxband_transport::context::AdapterId;
use fauxband_wire::ib::{Gid, Guid, Lid, Pkey};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};
use zerocopy::FromZeros;

/// A port's index in its fabric.
pub type PortId = u32;

/// A longer way than this is a loop.
const MAX_HOPS: usize = 64;

/// The node that a port belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    Adapter(AdapterId),
    Switch(u32),
}

const SWITCH_BIT: u32 = 1 << 31;

#[derive(FromZeros)]
#[repr(C, align(64))]
pub struct Port {
    owner: AtomicU32,
    /// One more than the port at the other end of the cable, or 0.
    cable: AtomicU32,
    lid: AtomicU16,
    sm_lid: AtomicU16,
    guid: AtomicU64,
    pkeys: [AtomicU16; capacity::PKEYS as usize],
    bad_pkeys: AtomicU32,
    bad_qkeys: AtomicU32,
}

impl Port {
    pub fn configure(&self, owner: Owner, guid: Guid, lid: Lid, sm_lid: Lid) {
        let owner = match owner {
            Owner::Adapter(adapter) => adapter,
            Owner::Switch(switch) => switch | SWITCH_BIT,
        };
        self.owner.store(owner, Relaxed);
        self.guid.store(guid.0, Relaxed);
        self.lid.store(lid.0, Relaxed);
        self.sm_lid.store(sm_lid.0, Relaxed);
        self.pkeys[0].store(Pkey::DEFAULT.0, Relaxed);
    }

    #[inline]
    pub fn owner(&self) -> Owner {
        match self.owner.load(Relaxed) {
            adapter @ ..SWITCH_BIT => Owner::Adapter(adapter),
            switch => Owner::Switch(switch & !SWITCH_BIT),
        }
    }

    #[inline]
    pub fn lid(&self) -> Lid {
        Lid(self.lid.load(Relaxed))
    }

    #[inline]
    pub fn pkey(&self, index: u16) -> Option<Pkey> {
        Some(Pkey(self.pkeys.get(usize::from(index))?.load(Relaxed)))
    }

    /// Entry 0 has the port's own GUID. The others are empty.
    pub fn gid(&self, index: u8) -> Option<Gid> {
        let guid = if index == 0 { self.guid.load(Relaxed) } else { 0 };
        (index < capacity::GIDS).then(|| Gid::new(Gid::DEFAULT_PREFIX, Guid(guid)))
    }

    pub fn facts(&self) -> PortFacts {
        PortFacts {
            guid: Guid(self.guid.load(Relaxed)),
            lid: self.lid(),
            sm_lid: Lid(self.sm_lid.load(Relaxed)),
            bad_pkeys: self.bad_pkeys.load(Relaxed),
            bad_qkeys: self.bad_qkeys.load(Relaxed),
        }
    }

    pub fn count_bad_pkey(&self) {
        count_violation(&self.bad_pkeys);
    }

    pub fn count_bad_qkey(&self) {
        count_violation(&self.bad_qkeys);
    }
}

/// PortInfo's violation counters have 16 bits, and stop at their maximum.
fn count_violation(counter: &AtomicU32) {
    _ = counter.fetch_update(Relaxed, Relaxed, |count| (count < 0xffff).then(|| count + 1));
}

#[derive(FromZeros)]
#[repr(C, align(64))]
pub struct Switch {
    /// Its port 0. The others follow it.
    first_port: AtomicU32,
    /// The linear forwarding table. Port 0 has no cable, so an entry of 0 leads nowhere.
    forwarding: [AtomicU8; Lid::UNICAST_END as usize],
}

impl Switch {
    pub fn configure(&self, first_port: PortId) {
        self.first_port.store(first_port, Relaxed);
    }

    pub fn forward(&self, lid: Lid, port: u8) {
        if let Some(entry) = self.forwarding.get(usize::from(lid.0)) {
            entry.store(port, Relaxed);
        }
    }
}

#[derive(Clone, Copy)]
pub struct Links<'a> {
    pub ports: &'a [Port],
    pub switches: &'a [Switch],
}

impl<'a> Links<'a> {
    pub fn connect(self, one: PortId, other: PortId) {
        self.ports[one as usize].cable.store(other + 1, Relaxed);
        self.ports[other as usize].cable.store(one + 1, Relaxed);
    }

    /// The adapter port at which a packet for `dlid` arrives. One for the sender's own port never
    /// leaves the adapter.
    #[inline]
    pub fn route(self, from: &'a Port, dlid: Lid) -> Option<(AdapterId, &'a Port)> {
        let mut port = from;
        if from.lid() != dlid {
            port = self.across(from)?;
        }
        for _ in 0..MAX_HOPS {
            let switch = match port.owner() {
                Owner::Adapter(adapter) => return (port.lid() == dlid).then_some((adapter, port)),
                Owner::Switch(switch) => self.switches.get(switch as usize)?,
            };
            let exit = switch.forwarding.get(usize::from(dlid.0))?.load(Relaxed);
            let exit = switch.first_port.load(Relaxed) as usize + usize::from(exit);
            port = self.across(self.ports.get(exit)?)?;
        }
        None
    }

    #[inline]
    fn across(self, port: &Port) -> Option<&'a Port> {
        self.ports.get(port.cable.load(Relaxed).checked_sub(1)? as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packets_follow_the_tables_and_a_loop_loses_them() {
        // Two adapters, then two switches of ports 0 to 2.
        let ports: Vec<Port> = (0..8).map(|_| Port::new_zeroed()).collect();
        let switches = [Switch::new_zeroed(), Switch::new_zeroed()];
        let links = Links { ports: &ports, switches: &switches };
        for side in 0..2 {
            let first = 2 + 3 * side;
            ports[side as usize].configure(
                Owner::Adapter(side),
                Guid(1),
                Lid(side as u16 + 1),
                Lid(0),
            );
            switches[side as usize].configure(first);
            for port in first..first + 3 {
                ports[port as usize].configure(Owner::Switch(side), Guid(2), Lid(0), Lid(0));
            }
            links.connect(side, first + 1);
        }
        links.connect(4, 7);
        let reached = |lid| links.route(&ports[0], Lid(lid)).map(|(adapter, _)| adapter);
        assert_eq!((reached(1), reached(2)), (Some(0), None));

        switches[0].forward(Lid(2), 2);
        switches[1].forward(Lid(2), 1);
        assert_eq!(reached(2), Some(1));

        switches[1].forward(Lid(2), 2);
        assert_eq!((reached(2), reached(0xffff)), (None, None));
    }
}
