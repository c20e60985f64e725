//! What a file's lines claim, and the checks that make a fabric of it.

use super::rate::Rate;
use super::{addresses, text};
use crate::error::quote;
use crate::{
    Address, Cable, End, Error, MAX_HOST_PORTS, MAX_LIDS, Node, NodeId, NodeKind, Topology, hosts,
};
use fauxband_wire::ib::{Guid, Lid, LinkSpeed};
use std::collections::HashMap;

/// Where the file gives none. It is not a valid GUID.
pub const NO_GUID: Guid = Guid(0);
pub const NO_ADDRESS: Address = Address { guid: NO_GUID, lid: None, lmc: 0 };

/// One end of a cable, as one line tells it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Plug {
    pub line: usize,
    pub end: End,
    /// Ignored for a switch, whose node has it.
    pub address: Address,
    pub far: End,
    pub far_guid: Guid,
    pub far_lid: Option<Lid>,
    pub rate: Rate,
}

#[derive(Default)]
pub struct Draft {
    pub initiator: Option<Guid>,
    pub last_line: usize,
    nodes: Vec<Node>,
    node_lines: Vec<usize>,
    plugs: Vec<Plug>,
    plug_at: HashMap<End, usize>,
}

impl Draft {
    pub fn new(text: &str) -> Self {
        Self { last_line: text::last_line(text), ..Self::default() }
    }

    pub fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id as usize]
    }

    pub fn line_of(&self, id: NodeId) -> usize {
        self.node_lines[id as usize]
    }

    pub fn add_node(&mut self, line: usize, node: Node) -> Result<NodeId, Error> {
        if self.nodes.len() == MAX_LIDS {
            let cause = format!("there are more nodes than a subnet's {MAX_LIDS} LIDs");
            return Err(Error::at(line, cause));
        }
        if node.addresses.len() > MAX_HOST_PORTS {
            let ports = node.port_count;
            let cause =
                format!("only a switch has more than {MAX_HOST_PORTS} ports; this has {ports}");
            return Err(Error::at(line, cause));
        }
        self.nodes.push(node);
        self.node_lines.push(line);
        Ok(self.nodes.len() as NodeId - 1)
    }

    pub fn add_plug(&mut self, plug: Plug) -> Result<(), Error> {
        let refuse = |cause: String| Err(Error::at(plug.line, cause));
        for end in [plug.end, plug.far] {
            let ports = self.node(end.node).port_count;
            if end.port > ports {
                let (port, other) = (self.name(end), self.line_of(end.node));
                return refuse(format!("there is no {port}: its last is {ports} on line {other}"));
            }
        }
        if plug.end == plug.far {
            return refuse(format!("{} is cabled to itself", self.name(plug.end)));
        }
        if let Some(first) = self.plug(plug.end) {
            if *first == (Plug { line: first.line, ..plug }) {
                return Ok(());
            }
            let (port, other) = (self.name(plug.end), first.line);
            return refuse(format!("{port} is listed differently on line {other}"));
        }
        self.plug_at.insert(plug.end, self.plugs.len());
        self.plugs.push(plug);
        Ok(())
    }

    pub fn leads_nowhere(&self, line: usize, end: End, far: &str) -> Error {
        let (port, last) = (self.name(end), self.last_line);
        let cause = format!(
            "{port} leads to {far}, which is not listed; the file may be cut off at line {last}"
        );
        Error::at(line, cause)
    }

    pub fn finish(mut self, default_speed: LinkSpeed) -> Result<Topology, Error> {
        let mut cables = Vec::with_capacity(self.plugs.len() / 2);
        for index in 0..self.plugs.len() {
            let plug = self.plugs[index];
            let far_index = self.far_plug(&plug)?;
            let far = self.plugs[far_index];
            self.settle_address(&plug, &far)?;
            if index < far_index {
                let (width, speed) = plug.rate.agree(far.rate, default_speed).ok_or_else(|| {
                    let (port, here, there) = (self.name(plug.end), plug.rate, far.rate);
                    let cause = format!("{port} is {here}, but its far end is {there}");
                    Error::at(plug.line, format!("{cause} on line {}", far.line))
                })?;
                cables.push(Cable { ends: [plug.end, plug.far], width, speed });
            }
        }
        if !self.nodes.iter().any(|node| node.kind == NodeKind::Adapter) {
            let cause =
                "the file ends without any adapter, so there is no host to run a program on";
            return Err(Error::at(self.last_line, cause));
        }

        let mut nodes = std::mem::take(&mut self.nodes);
        let port_line = |end: End| self.plug(end).map(|plug| plug.line);
        addresses::complete(&mut nodes, &self.node_lines, &port_line)?;
        let hosts = hosts::gather(&nodes, &cables, self.initiator);
        Ok(Topology { nodes, cables, hosts })
    }

    fn plug(&self, end: End) -> Option<&Plug> {
        self.plug_at.get(&end).map(|&index| &self.plugs[index])
    }

    fn far_plug(&self, plug: &Plug) -> Result<usize, Error> {
        let but = match self.plug_at.get(&plug.far).map(|&index| (index, &self.plugs[index])) {
            Some((index, far)) if far.far == plug.end => return Ok(index),
            Some((_, far)) => format!("line {} cables that to {}", far.line, self.name(far.far)),
            None => {
                let (other, last) = (self.line_of(plug.far.node), self.last_line);
                let mut but = format!("the node on line {other} has no cable there");
                if plug.far.node as usize + 1 == self.nodes.len() {
                    but += &format!("; the file may be cut off at line {last}");
                }
                but
            }
        };
        let (near, far) = (self.name(plug.end), self.name(plug.far));
        Err(Error::at(plug.line, format!("{near} leads to {far}, but {but}")))
    }

    /// Gives the port its address, and holds that against what the far end's line says of it.
    fn settle_address(&mut self, plug: &Plug, far: &Plug) -> Result<(), Error> {
        let node = &mut self.nodes[plug.end.node as usize];
        let (line, address) = if node.kind == NodeKind::Switch {
            (self.node_lines[plug.end.node as usize], node.addresses[0])
        } else {
            let guid = if plug.address.guid == NO_GUID { far.far_guid } else { plug.address.guid };
            let address = Address { guid, ..plug.address };
            node.addresses[usize::from(plug.end.port) - 1] = address;
            (plug.line, address)
        };
        let are_guids_known = address.guid != NO_GUID && far.far_guid != NO_GUID;
        let (here, there) = match address.lid.zip(far.far_lid) {
            Some((own, told)) if own != told => (format!("LID {own}"), told.to_string()),
            _ if are_guids_known && address.guid != far.far_guid => {
                (format!("GUID {}", address.guid), far.far_guid.to_string())
            }
            _ => return Ok(()),
        };
        let (port, other) = (self.name(plug.end), far.line);
        Err(Error::at(line, format!("{port} has {here} here, but {there} on line {other}")))
    }

    fn name(&self, end: End) -> String {
        format!("port {} of {}", end.port, quote(&self.node(end.node).description))
    }
}
