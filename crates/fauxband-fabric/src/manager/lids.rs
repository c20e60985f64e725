//! Which port has which LIDs.

use crate::Subnet;
use fauxband_link::PortId;
use fauxband_wire::ib::{Guid, Lid};
use std::collections::HashMap;

pub struct Lids {
    /// By port, its first LID and its LMC.
    by_port: Vec<Option<(Lid, u8)>>,
    /// By LID.
    owners: Vec<Option<PortId>>,
    by_guid: HashMap<Guid, PortId>,
}

impl Lids {
    /// Ports keep the LIDs that they have. The others get the lowest that are free: the hosts'
    /// ports in order, and then the switches.
    pub fn assign(subnet: &Subnet) -> Self {
        let mut lids = Self {
            by_port: vec![None; subnet.ports.len()],
            owners: vec![None; Lid::UNICAST_END.into()],
            by_guid: HashMap::new(),
        };
        let adapters = subnet.topology.hosts.iter().flat_map(|host| &host.adapters);
        let of_hosts = adapters.flat_map(|&node| subnet.ports_of(node));
        let of_switches = subnet.end_ports().filter(|&port| subnet.place(port).number == 0);
        let ports = of_hosts.filter(|&port| subnet.has_cable(port)).chain(of_switches);
        let (kept, new): (Vec<PortId>, Vec<PortId>) =
            ports.partition(|&port| subnet.port_info(port).lid.is_unicast());
        for port in kept {
            let info = subnet.port_info(port);
            lids.give(subnet, port, info.lid, info.lmc);
        }
        let mut candidates = 1..Lid::UNICAST_END;
        for port in new {
            if let Some(free) = candidates.find(|&lid| lids.owner(Lid(lid)).is_none()) {
                lids.give(subnet, port, Lid(free), 0);
            }
        }
        lids
    }

    fn give(&mut self, subnet: &Subnet, port: PortId, lid: Lid, lmc: u8) {
        self.by_port[port as usize] = Some((lid, lmc));
        self.by_guid.extend(subnet.links.port(port).guid(0).map(|guid| (guid, port)));
        for owner in self.owners.iter_mut().skip(lid.0.into()).take(1 << lmc) {
            *owner = Some(port);
        }
    }

    pub fn of(&self, port: PortId) -> Option<(Lid, u8)> {
        self.by_port[port as usize]
    }

    pub fn all_of(&self, port: PortId) -> impl Iterator<Item = Lid> + use<> {
        self.of(port).into_iter().flat_map(|(lid, lmc)| (lid.0..).take(1 << lmc).map(Lid))
    }

    pub fn owner(&self, lid: Lid) -> Option<PortId> {
        *self.owners.get(usize::from(lid.0))?
    }

    pub fn with_guid(&self, guid: Guid) -> Option<PortId> {
        self.by_guid.get(&guid).copied()
    }

    /// The ports that have one, in the order of their LIDs.
    pub fn ports(&self) -> impl Iterator<Item = PortId> {
        let is_first = |lid, port| self.of(port).is_some_and(|(first, _)| first.0 == lid);
        (0..).zip(&self.owners).filter_map(move |(lid, port)| port.filter(|&it| is_first(lid, it)))
    }

    pub fn top(&self) -> Lid {
        Lid(self.owners.iter().rposition(Option::is_some).unwrap_or(0) as u16)
    }
}
