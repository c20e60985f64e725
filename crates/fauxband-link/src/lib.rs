//! Ports, the cables between them, and the way a packet takes through the switches.
//!
//! The tables live in the shared region. Only the daemon changes them, apart from counters and
//! trails.

mod multicast;
mod port;
mod route;
mod switch;
mod trail;

#[cfg(test)]
mod tests;

pub use port::{BadKey, Counter, Owner, Port, PortId, PortSettings, Violation};
pub use route::{Heading, Loss, Route};
pub use switch::{MULTICAST_LIDS, NO_PORT, Switch};
pub use trail::{Trail, Trails};

use fauxband_shm::{Region, page_size};
use fauxband_transport::adapter::capacity;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Release};
use zerocopy::FromZeros;

#[derive(FromZeros)]
#[repr(C, align(128))]
struct Shared {
    /// Counts the changes that could alter a route.
    generation: AtomicU64,
    /// One past the last of the trails that was ever laid.
    trails_used: AtomicU32,
}

#[derive(Clone, Copy)]
pub struct Links {
    shared: &'static Shared,
    pub ports: &'static [Port],
    pub switches: &'static [Switch],
    /// By the slot of the QP that sends.
    pub trails: &'static [Trails],
}

/// Where each table starts, in the order of [`Links`]' fields, and where the last ends.
fn offsets(ports: u32, switches: u32) -> [usize; 5] {
    let sizes = [
        size_of::<Shared>(),
        size_of::<Port>() * ports as usize,
        size_of::<Switch>() * switches as usize,
        size_of::<Trails>() * capacity::QPS as usize,
    ];
    let mut offsets = [0; 5];
    for (index, size) in sizes.into_iter().enumerate() {
        offsets[index + 1] = (offsets[index] + size).next_multiple_of(page_size() as usize);
    }
    offsets
}

impl Links {
    pub fn size(ports: u32, switches: u32) -> usize {
        offsets(ports, switches)[4]
    }

    /// The tables that take [`Self::size`] bytes of `region` from `start`.
    pub fn at(region: Region, start: usize, ports: u32, switches: u32) -> Option<Self> {
        let at = offsets(ports, switches).map(|offset| start + offset);
        Some(Self {
            shared: region.table(at[0], 1)?.first()?,
            ports: region.table(at[1], ports as usize)?,
            switches: region.table(at[2], switches as usize)?,
            trails: region.table(at[3], capacity::QPS as usize)?,
        })
    }

    /// Tables that no other process shares.
    pub fn alone(ports: u32, switches: u32) -> Option<Self> {
        Self::at(Region::create(Self::size(ports, switches)).ok()?.0, 0, ports, switches)
    }

    /// Has senders find their routes again. Until then they keep to those that they know.
    pub fn publish_changes(&self) {
        self.shared.generation.fetch_add(1, Release);
    }

    pub fn connect(&self, one: PortId, other: PortId) {
        self.port(one).plug(other);
        self.port(other).plug(one);
    }

    #[inline]
    pub fn port(&self, port: PortId) -> &'static Port {
        &self.ports[port as usize]
    }
}
