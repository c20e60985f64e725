//! Gathers adapters into hosts, which no topology file lists.

use crate::names::{host_name, is_aggregation_node, natural_order};
use crate::{Cable, Host, MAX_HOST_ADAPTERS, MAX_HOST_PORTS, Node, NodeId, NodeKind};
use fauxband_wire::ib::Guid;
use std::collections::HashMap;

/// The default host, then those with names in natural order, then those named by GUID. The order
/// of the file matters only to the first.
pub(crate) fn gather(nodes: &[Node], cables: &[Cable], initiator: Option<Guid>) -> Vec<Host> {
    let node = |id: NodeId| &nodes[id as usize];
    let mut members: Vec<NodeId> =
        (0..nodes.len() as NodeId).filter(|&id| node(id).kind != NodeKind::Switch).collect();
    members.sort_by(|&a, &b| {
        natural_order(node(a).description.trim(), node(b).description.trim())
            .then(node(a).guid.cmp(&node(b).guid))
    });

    let mut hosts: Vec<Host> = Vec::new();
    let mut by_name = HashMap::new();
    let mut nameless = Vec::new();
    for id in members {
        let Some(name) = name_in(node(id)) else {
            nameless.push(id);
            continue;
        };
        let index = *by_name.entry(name.to_lowercase()).or_insert_with(|| {
            hosts.push(Host { name: name.to_owned(), adapters: Vec::new() });
            hosts.len() - 1
        });
        let adapters = &mut hosts[index].adapters;
        let ports: usize = adapters.iter().chain([&id]).map(|&id| node(id).addresses.len()).sum();
        if adapters.len() < MAX_HOST_ADAPTERS && ports <= MAX_HOST_PORTS {
            adapters.push(id);
        } else {
            nameless.push(id);
        }
    }
    nameless.sort_by_key(|&id| node(id).guid);
    let alone = |id| Host { name: node(id).guid.to_string(), adapters: vec![id] };
    hosts.extend(nameless.into_iter().map(alone));

    let default = default_adapter(nodes, cables, initiator);
    let is_default = |host: &Host| default.is_some_and(|id| host.adapters.contains(&id));
    if let Some(index) = hosts.iter().position(is_default) {
        hosts[..=index].rotate_right(1);
    }
    hosts
}

fn name_in(node: &Node) -> Option<&str> {
    host_name(&node.description).filter(|_| node.kind == NodeKind::Adapter)
}

fn default_adapter(nodes: &[Node], cables: &[Cable], initiator: Option<Guid>) -> Option<NodeId> {
    let mut is_cabled = vec![false; nodes.len()];
    for end in cables.iter().flat_map(|cable| cable.ends) {
        is_cabled[end.node as usize] = true;
    }
    let adapters = (0..).zip(nodes).filter(|(_, node)| node.kind == NodeKind::Adapter);
    let best = adapters.min_by_key(|&(id, node): &(NodeId, _)| {
        let is_nameless = name_in(node).is_none();
        (
            Some(node.guid) != initiator,
            !is_cabled[id as usize],
            is_nameless,
            is_nameless && is_aggregation_node(&node.description),
        )
    });
    best.map(|(id, _)| id)
}
