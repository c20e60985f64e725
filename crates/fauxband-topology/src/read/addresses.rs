//! Checks that no GUID or LID has two owners, and makes up the GUIDs that a file leaves out.

use super::draft::NO_GUID;
use crate::generate::FIRST_GUID;
use crate::{End, Error, MAX_LIDS, Node, NodeId, NodeKind};
use fauxband_wire::ib::{Guid, Lid};
use std::collections::HashMap;

/// Leaves room after a node's GUID for those of its ports.
const NODE_GUID_STEP: u64 = 0x100;

/// The line of a port, if it has a cable.
type PortLine<'a> = &'a dyn Fn(End) -> Option<usize>;

pub fn complete(
    nodes: &mut [Node],
    node_lines: &[usize],
    port_line: PortLine<'_>,
) -> Result<(), Error> {
    let mut guids = Guids::default();
    let mut lids = Lids { lines: vec![None; MAX_LIDS + 1], needed: 0 };
    for ((id, node), &node_line) in (0..).zip(&*nodes).zip(node_lines) {
        guids.claim(node.guid, Owner { node: id, is_port: false, line: node_line })?;
        for (port, address) in (1..=u8::MAX).zip(&node.addresses) {
            let line = match node.kind {
                NodeKind::Switch => Some(node_line),
                _ => port_line(End { node: id, port }),
            };
            if let Some(line) = line {
                guids.claim(address.guid, Owner { node: id, is_port: true, line })?;
                lids.claim(address.lid, address.lmc, line)?;
            }
        }
    }

    for (id, node) in (0..).zip(&mut *nodes) {
        if node.guid == NO_GUID {
            node.guid = guids.invent(Owner { node: id, is_port: false, line: 0 });
        }
        if node.system_guid == NO_GUID {
            node.system_guid = node.guid;
        }
    }
    // Cabled ports first and nodes by GUID, so that a fabric written to a file, which has no place
    // for a port without a cable, comes back with the same GUIDs.
    let mut order: Vec<NodeId> = (0..nodes.len() as NodeId).collect();
    order.sort_by_key(|&id| nodes[id as usize].guid);
    for with_cable in [true, false] {
        for &id in &order {
            let is_cabled = |port| port_line(End { node: id, port }).is_some();
            guids.fill_ports(id, &mut nodes[id as usize], with_cable, is_cabled);
        }
    }
    Ok(())
}

#[derive(Clone, Copy)]
struct Owner {
    node: NodeId,
    is_port: bool,
    line: usize,
}

#[derive(Default)]
struct Guids {
    owners: HashMap<Guid, Owner>,
    invented: u64,
}

impl Guids {
    /// One of a node's ports may have the node's own GUID.
    fn rival(&self, guid: Guid, owner: Owner) -> Option<&Owner> {
        self.owners.get(&guid).filter(|first| first.is_port || first.node != owner.node)
    }

    fn claim(&mut self, guid: Guid, owner: Owner) -> Result<(), Error> {
        if let Some(Owner { line: other, .. }) = self.rival(guid, owner) {
            return Err(Error::at(owner.line, format!("GUID {guid} is also on line {other}")));
        }
        if guid != NO_GUID {
            self.owners.insert(guid, owner);
        }
        Ok(())
    }

    fn take_if_free(&mut self, guid: Guid, owner: Owner) -> bool {
        let is_free = guid != NO_GUID && self.rival(guid, owner).is_none();
        if is_free {
            self.owners.insert(guid, owner);
        }
        is_free
    }

    fn invent(&mut self, owner: Owner) -> Guid {
        loop {
            self.invented += 1;
            let guid = Guid(FIRST_GUID + self.invented * NODE_GUID_STEP);
            if self.take_if_free(guid, owner) {
                return guid;
            }
        }
    }

    fn fill_ports(
        &mut self,
        id: NodeId,
        node: &mut Node,
        with_cable: bool,
        is_cabled: impl Fn(u8) -> bool,
    ) {
        let owner = Owner { node: id, is_port: true, line: 0 };
        let is_switch = node.kind == NodeKind::Switch;
        // Port n's GUID is n past this: ibsim's rule, or else in step with the ports that have one.
        let known = (1..).zip(&node.addresses).find(|(_, address)| address.guid != NO_GUID);
        let base = match known {
            Some((port, address)) => address.guid.0.wrapping_sub(port),
            None if with_cable && !is_switch => node.guid.0,
            None => node.guid.0.wrapping_sub(1),
        };
        for (port, address) in (1..=u8::MAX).zip(&mut node.addresses) {
            if address.guid == NO_GUID && (is_switch || is_cabled(port) == with_cable) {
                let guid = Guid(base.wrapping_add(port.into()));
                address.guid =
                    if self.take_if_free(guid, owner) { guid } else { self.invent(owner) };
            }
        }
    }
}

struct Lids {
    /// For each LID, the line that claims it.
    lines: Vec<Option<usize>>,
    needed: usize,
}

impl Lids {
    fn claim(&mut self, lid: Option<Lid>, lmc: u8, line: usize) -> Result<(), Error> {
        let refuse = |cause: String| Err(Error::at(line, cause));
        let count = 1 << lmc;
        self.needed += count;
        if self.needed > MAX_LIDS {
            return refuse(format!("the ports need more than a subnet's {MAX_LIDS} LIDs"));
        }
        let Some(first) = lid.map(|lid| usize::from(lid.0)) else { return Ok(()) };
        if first % count != 0 {
            return refuse(format!("with LMC {lmc} a LID is a multiple of {count}, not {first}"));
        }
        for lid in first..first + count {
            if let Some(other) = self.lines[lid].replace(line) {
                return refuse(format!("LID {lid} also belongs to the port on line {other}"));
            }
        }
        Ok(())
    }
}
