//! From what a user types to hosts, nodes and ports, and back.

use crate::names::{folded, parse_guid, printable, switch_names};
use crate::{End, Node, NodeId, NodeKind, Topology};

impl Topology {
    /// By its name in any case, or by a node or port GUID of one of its adapters.
    pub fn find_host(&self, name: &str) -> Option<usize> {
        self.host_named(name).or_else(|| self.host_of(self.node_with_guid(name)?))
    }

    /// A host's adapters in order, the node with a GUID, the nodes with a description, or the
    /// switches with a name: the first of these that there is.
    pub fn find_nodes(&self, name: &str) -> Vec<NodeId> {
        if let Some(host) = self.host_named(name) {
            return self.hosts[host].adapters.clone();
        }
        if let Some(node) = self.node_with_guid(name) {
            return vec![node];
        }
        let name = folded(name);
        if name.is_empty() {
            return Vec::new();
        }
        let described: Vec<_> =
            self.nodes_where(|node| folded(&node.description) == name).collect();
        if !described.is_empty() {
            return described;
        }
        self.nodes_where(|node| {
            node.kind == NodeKind::Switch
                && switch_names(&node.description).any(|own| folded(own) == name)
        })
        .collect()
    }

    /// The port of an adapter or a router that has this GUID.
    pub fn find_port(&self, guid_text: &str) -> Option<End> {
        let guid = parse_guid(guid_text)?;
        let mut adapters = (0..).zip(&self.nodes).filter(|(_, node)| node.kind != NodeKind::Switch);
        adapters.find_map(|(id, node)| {
            let index = node.addresses.iter().position(|address| address.guid == guid)?;
            Some(End { node: id, port: index as u8 + 1 })
        })
    }

    /// A short name for which [`Self::find_nodes`] gives this node alone. It searches the fabric,
    /// so it is for messages and not for listing every node.
    pub fn name_of(&self, node: NodeId) -> String {
        let Node { description, guid, .. } = &self.nodes[node as usize];
        let candidates = match self.host_of(node) {
            Some(host) => vec![&self.hosts[host].name, description.trim()],
            None => switch_names(description).collect(),
        };
        let mut candidates = candidates.into_iter().map(printable);
        candidates.find(|name| self.find_nodes(name) == [node]).unwrap_or_else(|| guid.to_string())
    }

    fn host_named(&self, name: &str) -> Option<usize> {
        let name = name.trim().to_lowercase();
        self.hosts.iter().position(|host| host.name.to_lowercase() == name)
    }

    fn host_of(&self, node: NodeId) -> Option<usize> {
        self.hosts.iter().position(|host| host.adapters.contains(&node))
    }

    fn node_with_guid(&self, text: &str) -> Option<NodeId> {
        let guid = parse_guid(text)?;
        self.nodes_where(|node| {
            node.guid == guid || node.addresses.iter().any(|address| address.guid == guid)
        })
        .next()
    }

    fn nodes_where(&self, is_wanted: impl Fn(&Node) -> bool) -> impl Iterator<Item = NodeId> {
        (0..).zip(&self.nodes).filter(move |(_, node)| is_wanted(node)).map(|(id, _)| id)
    }
}
