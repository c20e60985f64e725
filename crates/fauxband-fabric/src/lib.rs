//! What a fabric is made of: hosts, their adapters, switches, cables and routes.

use fauxband_link::{Links, Owner, PortId};
use fauxband_wire::ib::{Guid, Lid};

/// One switch has no more ports.
pub const MAX_HOSTS: u32 = 254;

/// A locally administered EUI-64, so that it is no real adapter's.
const FIRST_GUID: u64 = 0x02fa_bd03_0000_0000;

#[derive(Debug, thiserror::Error)]
#[error("a fabric has from 1 to {MAX_HOSTS} nodes, not {0}")]
pub struct HostCountError(u32);

#[derive(Clone, Debug)]
pub struct Host {
    pub name: String,
    /// Indices into [`Topology::adapters`].
    pub adapters: Vec<u32>,
}

#[derive(Clone, Debug)]
pub struct Adapter {
    pub host: usize,
    /// As given to `--adapter`.
    pub model: String,
    pub guid: Guid,
    pub first_port: PortId,
    /// One for each port.
    pub lids: Vec<Lid>,
}

/// Hosts that hang on one switch.
#[derive(Clone, Debug)]
pub struct Topology {
    pub hosts: Vec<Host>,
    pub adapters: Vec<Adapter>,
}

impl Topology {
    /// `node1` to `nodeN`, each with one adapter of one port, at LIDs 1 to N.
    pub fn star(hosts: u32, model: &str) -> Result<Self, HostCountError> {
        if !(1..=MAX_HOSTS).contains(&hosts) {
            return Err(HostCountError(hosts));
        }
        let host = |index: u32| Host { name: format!("node{}", index + 1), adapters: vec![index] };
        let adapter = |index: u32| Adapter {
            host: index as usize,
            model: model.to_owned(),
            guid: Guid(FIRST_GUID + (u64::from(index + 1) << 4)),
            first_port: index,
            lids: vec![Lid(index as u16 + 1)],
        };
        Ok(Self {
            hosts: (0..hosts).map(host).collect(),
            adapters: (0..hosts).map(adapter).collect(),
        })
    }

    pub fn switch_count(&self) -> u32 {
        1
    }

    /// Those of the adapters, and the switch's with its port 0.
    pub fn port_count(&self) -> u32 {
        2 * self.adapter_port_count() + 1
    }

    fn adapter_port_count(&self) -> u32 {
        self.adapters.iter().map(|adapter| adapter.lids.len() as u32).sum()
    }

    /// Cables the ports, and gives them the LIDs and routes that a subnet manager on the switch
    /// would.
    pub fn install(&self, links: Links<'_>) {
        let switch_port = self.adapter_port_count();
        let switch_lid = Lid(switch_port as u16 + 1);
        let switch = &links.switches[0];
        switch.configure(switch_port);
        for port in &links.ports[switch_port as usize..] {
            port.configure(Owner::Switch(0), Guid(FIRST_GUID), switch_lid, switch_lid);
        }
        for (id, adapter) in (0..).zip(&self.adapters) {
            for (offset, &lid) in (0..).zip(&adapter.lids) {
                let port = adapter.first_port + offset;
                let guid = Guid(adapter.guid.0 + u64::from(offset));
                links.ports[port as usize].configure(Owner::Adapter(id), guid, lid, switch_lid);
                links.connect(port, switch_port + 1 + port);
                switch.forward(lid, port as u8 + 1);
            }
        }
    }
}
