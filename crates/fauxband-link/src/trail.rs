//! A QP's route, remembered, so that a message costs the same over any number of switches.
//!
//! The sender only adds to the trail's own totals. They reach the ports on the way when somebody
//! reads a counter, or when the trail is laid anew.

use crate::route::Hops;
use crate::{Heading, Links, Loss, PortId};
use fauxband_shm::{Dead, Locked};
use fauxband_transport::traffic::Traffic;
use fauxband_wire::memory::ProcessId;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU32, AtomicU64};
use zerocopy::FromBytes;

/// Its fields are written only by the holder of the QP's send lock.
#[derive(FromBytes)]
#[repr(C, align(64))]
pub struct Trail {
    /// What it was laid for, or 0.
    key: AtomicU64,
    generation: AtomicU64,
    end: AtomicU32,
    mtu: AtomicU32,
    packets: AtomicU64,
    words: AtomicU64,
    ledger: Locked<Ledger>,
}

#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
struct Ledger {
    /// As much of the totals as the ports have had.
    packets: u64,
    words: u64,
    hops: Hops,
}

#[derive(FromBytes)]
#[repr(C, align(128))]
pub struct Trails {
    pub outward: Trail,
    pub homeward: Trail,
}

#[inline(always)]
fn key(from: PortId, heading: &Heading) -> u64 {
    let pkey = heading.pkey.unwrap_or_default();
    u64::from(from + 1) << 36
        | u64::from(heading.service_level & 15) << 32
        | u64::from(pkey.0) << 16
        | u64::from(heading.dlid.0)
}

impl Trail {
    #[inline(always)]
    pub fn add(&self, traffic: Traffic) {
        self.packets.store(self.packets.load(Relaxed).wrapping_add(traffic.packets), Relaxed);
        self.words.store(self.words.load(Relaxed).wrapping_add(traffic.words), Relaxed);
    }
}

impl Links {
    /// It changes whenever a port or a forwarding table has.
    #[inline(always)]
    pub fn generation(&self) -> u64 {
        self.shared.generation.load(Acquire)
    }

    #[inline(always)]
    pub fn holds(&self, trail: &Trail, from: PortId, heading: &Heading) -> bool {
        trail.key.load(Relaxed) == key(from, heading)
            && trail.generation.load(Relaxed) == self.generation()
            && heading.payload <= trail.mtu.load(Relaxed)
    }

    /// Where a packet would arrive. Nothing is counted.
    #[inline(always)]
    pub fn follow(
        &self,
        trail: &Trail,
        me: ProcessId,
        from: PortId,
        heading: &Heading,
    ) -> Result<PortId, Loss> {
        if self.holds(trail, from, heading) {
            return Ok(trail.end.load(Relaxed));
        }
        self.lay(trail, me, from, *heading)
    }

    /// Counts packets that were sent, whether or not they arrived.
    #[inline(always)]
    pub fn charge(&self, trail: &Trail, from: PortId, heading: &Heading, traffic: Traffic) {
        if !self.holds(trail, from, heading) {
            return self.charge_ports(from, *heading, traffic);
        }
        trail.add(traffic);
    }

    #[cold]
    fn charge_ports(&self, from: PortId, heading: Heading, traffic: Traffic) {
        _ = self.send(from, &heading, traffic);
    }

    /// If the daemon has the ledger just now, the packet goes without a trail.
    #[cold]
    fn lay(
        &self,
        trail: &Trail,
        me: ProcessId,
        from: PortId,
        heading: Heading,
    ) -> Result<PortId, Loss> {
        let generation = self.generation();
        let route = self.trace(from, &heading);
        if let (Ok(end), Some(mut ledger)) = (route.end, trail.ledger.try_lock(me)) {
            trail.key.store(0, Relaxed);
            self.settle(trail, &mut ledger);
            ledger.hops = route.hops;
            trail.generation.store(generation, Relaxed);
            trail.end.store(end, Relaxed);
            trail.mtu.store(route.mtu, Relaxed);
            trail.key.store(key(from, &heading), Relaxed);
        }
        route.end
    }

    fn settle(&self, trail: &Trail, ledger: &mut Ledger) {
        let (packets, words) = (trail.packets.load(Relaxed), trail.words.load(Relaxed));
        let owed = Traffic {
            packets: packets.wrapping_sub(std::mem::replace(&mut ledger.packets, packets)),
            words: words.wrapping_sub(std::mem::replace(&mut ledger.words, words)),
        };
        if owed != Traffic::default() {
            self.count_along(&ledger.hops, owed);
        }
    }

    /// Says that the trails of this slot, and those before it, may be laid from now on.
    pub fn use_trails(&self, slot: u32) {
        self.trails_used.fetch_max(slot + 1, Relaxed);
    }

    fn used_trails(&self) -> impl Iterator<Item = &Trail> {
        let used = self.trails.iter().take(self.trails_used.load(Relaxed) as usize);
        used.flat_map(|trails| [&trails.outward, &trails.homeward])
    }

    /// All that the QPs of this slot have sent and been answered.
    pub fn traffic_of(&self, slot: u32) -> Traffic {
        let Trails { outward, homeward } = &self.trails[slot as usize];
        Traffic {
            packets: outward.packets.load(Relaxed).wrapping_add(homeward.packets.load(Relaxed)),
            words: outward.words.load(Relaxed).wrapping_add(homeward.words.load(Relaxed)),
        }
    }

    /// Brings all ports' counters up to date.
    pub fn gather_traffic(&self) {
        for trail in self.used_trails() {
            if trail.words.load(Relaxed) != trail.ledger.peek().words
                && let Some(mut ledger) = trail.ledger.try_lock(ProcessId::DAEMON)
            {
                self.settle(trail, &mut ledger);
            }
        }
    }

    pub fn free_ledgers_of(&self, dead: Dead) {
        for trail in self.used_trails() {
            drop(trail.ledger.take_over(dead, ProcessId::DAEMON));
        }
    }
}
