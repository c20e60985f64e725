//! Writes a fabric out: as a file that loads again, and as drawings.

mod graphviz;
mod layout;
mod net_file;
mod tree;

pub(crate) use net_file::{CLOSING_REMARK, OPENING_REMARK};

use crate::{Address, End, Node, NodeKind, Topology};

/// A cable, seen from one of its ends.
#[derive(Clone, Copy)]
struct Link {
    cable: usize,
    port: u8,
    far: End,
}

/// Each node's links, by port.
fn links_by_node(topology: &Topology) -> Vec<Vec<Link>> {
    let mut links = vec![Vec::new(); topology.nodes.len()];
    for (cable, [a, b]) in topology.cables.iter().map(|cable| cable.ends).enumerate() {
        links[a.node as usize].push(Link { cable, port: a.port, far: b });
        links[b.node as usize].push(Link { cable, port: b.port, far: a });
    }
    for own in &mut links {
        own.sort_by_key(|link| link.port);
    }
    links
}

fn address_of(node: &Node, port: u8) -> Address {
    node.addresses[if node.kind == NodeKind::Switch { 0 } else { usize::from(port) - 1 }]
}
