//! What faults have done to cables. Each is known by its fault's number, so that several can be on
//! one cable and end in any order.

use crate::Subnet;
use fauxband_link::PortId;
use fauxband_wire::ib::{LinkSpeed, LinkWidth};
use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Damage {
    Cut,
    /// The link trains to no more than this.
    Slow(LinkWidth, LinkSpeed),
}

/// By cable and fault.
pub(crate) type Damages = BTreeMap<(u32, u32), Damage>;

impl Subnet {
    /// Gives the cable at `port` the damage of `fault`, or with `None` mends that. A link has to go
    /// down to change its rate.
    pub fn set_damage(&mut self, port: PortId, fault: u32, damage: Option<Damage>) {
        let Some(cable) = self.ports[port as usize].cable else { return };
        let before = self.agreement_at(port);
        match damage {
            Some(damage) => self.damages.insert((cable, fault), damage),
            None => self.damages.remove(&(cable, fault)),
        };
        if self.agreement_at(port) != before {
            self.take_down(port);
            self.bring_up(port);
        }
    }

    /// What the cable at `port` is made for.
    pub fn best_rate(&self, port: PortId) -> Option<(LinkWidth, LinkSpeed)> {
        let cable = &self.topology.cables[self.ports[port as usize].cable? as usize];
        Some((cable.width, cable.speed))
    }

    /// The fault that keeps the link at `port` down.
    pub fn cut_by(&self, port: PortId) -> Option<u32> {
        let mut damages = self.damages_at(port);
        damages.find_map(|(fault, damage)| (damage == Damage::Cut).then_some(fault))
    }

    /// Whether the cable at `port` can still carry this rate.
    pub(crate) fn carries(&self, port: PortId, width: LinkWidth, speed: LinkSpeed) -> bool {
        self.damages_at(port).all(|(_, damage)| match damage {
            Damage::Cut => false,
            Damage::Slow(widest, fastest) => width <= widest && speed <= fastest,
        })
    }

    fn damages_at(&self, port: PortId) -> impl Iterator<Item = (u32, Damage)> {
        let cable = self.ports[port as usize].cable.into_iter();
        let damages = cable.flat_map(|cable| self.damages.range((cable, 0)..=(cable, u32::MAX)));
        damages.map(|(&(_, fault), &damage)| (fault, damage))
    }
}
