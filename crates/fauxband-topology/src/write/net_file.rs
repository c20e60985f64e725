//! `ibnetdiscover`'s plain format, which ibsim loads too.

use super::{Link, address_of, links_by_node};
use crate::names::printable;
use crate::{Address, Node, NodeKind, Topology};
use std::fmt;

/// Without these two, a file cut after its first line of a node would be a lone adapter.
pub(crate) const OPENING_REMARK: &str = "Topology file: written by fauxband";
pub(crate) const CLOSING_REMARK: &str = "End of the topology";

impl Topology {
    /// It starts with the first host's first adapter, which is where ibsim attaches its clients.
    pub fn to_net_file(&self) -> String {
        NetFile(self).to_string()
    }
}

struct NetFile<'a>(&'a Topology);

impl fmt::Display for NetFile<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Topology { nodes, hosts, .. } = self.0;
        let links = links_by_node(self.0);
        let first = hosts[0].adapters[0] as usize;
        let (node, port) = (nodes[first].guid.0, nodes[first].addresses[0].guid.0);
        writeln!(
            f,
            "#\n# {OPENING_REMARK}\n#\n# Initiated from node {node:016x} port {port:016x}"
        )?;
        for id in [first].into_iter().chain((0..nodes.len()).filter(|&id| id != first)) {
            header(f, &nodes[id])?;
            links[id].iter().try_for_each(|link| self.port(f, &nodes[id], link))?;
        }
        writeln!(f, "\n# {CLOSING_REMARK}")
    }
}

impl NetFile<'_> {
    fn port(&self, f: &mut fmt::Formatter<'_>, node: &Node, link: &Link) -> fmt::Result {
        let far = &self.0.nodes[link.far.node as usize];
        let (own_address, far_address) =
            (address_of(node, link.port), address_of(far, link.far.port));
        write!(f, "[{}]", link.port)?;
        if node.kind != NodeKind::Switch {
            write!(f, "({:x}) ", own_address.guid.0)?;
        }
        write!(f, "\t\"{}\"[{}]", id(far), link.far.port)?;
        if far.kind != NodeKind::Switch {
            write!(f, "({:x}) ", far_address.guid.0)?;
        }
        write!(f, "\t\t# ")?;
        if node.kind != NodeKind::Switch {
            write!(f, "lid {} lmc {} ", lid(own_address), own_address.lmc)?;
        }
        // ibsim takes an equals sign anywhere in this line for an option.
        let description = printable(&far.description).replace('=', " ");
        let cable = self.0.cables[link.cable];
        let (lanes, speed) = (cable.width.lanes(), cable.speed.name());
        writeln!(f, "\"{description}\" lid {} {lanes}x{speed}", lid(far_address))
    }
}

fn header(f: &mut fmt::Formatter<'_>, node: &Node) -> fmt::Result {
    writeln!(f, "\nvendid={:#x}\ndevid={:#x}", node.vendor_id, node.device_id)?;
    writeln!(f, "sysimgguid={:#x}", node.system_guid.0)?;
    let (guid, address) = (node.guid.0, node.addresses[0]);
    match node.kind {
        NodeKind::Switch => write!(f, "switchguid={guid:#x}({:x})\nSwitch", address.guid.0)?,
        NodeKind::Adapter => write!(f, "caguid={guid:#x}\nCa")?,
        NodeKind::Router => write!(f, "rtguid={guid:#x}\nRt")?,
    }
    write!(f, "\t{} \"{}\"\t\t# \"{}\"", node.port_count, id(node), printable(&node.description))?;
    if node.kind == NodeKind::Switch {
        let port_0 = if node.enhanced_port_0 { "enhanced" } else { "base" };
        write!(f, " {port_0} port 0 lid {} lmc {}", lid(address), address.lmc)?;
    }
    writeln!(f)
}

fn id(node: &Node) -> String {
    let letter = match node.kind {
        NodeKind::Switch => 'S',
        NodeKind::Adapter => 'H',
        NodeKind::Router => 'R',
    };
    format!("{letter}-{:016x}", node.guid.0)
}

fn lid(address: Address) -> u16 {
    address.lid.map_or(0, |lid| lid.0)
}
