//! The drawing for a terminal.

use super::Link;
use super::layout::{Layout, rate};
use crate::{NodeKind, Topology};

/// A node any deeper starts a tree of its own. This bounds the indentation and the recursion.
const MAX_DEPTH: usize = 8;
/// In one summary of links that are up.
const MAX_NEIGHBOURS_NAMED: usize = 4;

impl Topology {
    /// Each node once, below the first switch above it. `is_down` takes an index into `cables`.
    pub fn as_tree(&self, is_down: &dyn Fn(usize) -> bool) -> String {
        let layout = Layout::new(self);
        let order = layout.top_down();
        let parents = parents(&layout, &order);
        let mut tree = Tree { layout, parents, is_down, text: totals(self, is_down) };
        let mut follows_bare_adapter = false;
        for id in order {
            if tree.parents[id].is_none() {
                let is_bare_adapter =
                    tree.layout.heights[id] == 0 && tree.layout.links[id].is_empty();
                if !(follows_bare_adapter && is_bare_adapter) {
                    tree.text.push('\n');
                }
                follows_bare_adapter = is_bare_adapter;
                tree.draw(id, "");
            }
        }
        tree.text
    }
}

fn totals(topology: &Topology, is_down: &dyn Fn(usize) -> bool) -> String {
    let count = |kind| topology.nodes.iter().filter(|node| node.kind == kind).count();
    let mut totals = vec![
        counted(topology.hosts.len(), "host", "hosts"),
        counted(count(NodeKind::Adapter), "adapter", "adapters"),
        counted(count(NodeKind::Switch), "switch", "switches"),
        counted(topology.cables.len(), "cable", "cables"),
    ];
    let routers = count(NodeKind::Router);
    if routers > 0 {
        totals.insert(3, counted(routers, "router", "routers"));
    }
    match (0..topology.cables.len()).filter(|&cable| is_down(cable)).count() {
        0 => format!("{}\n", totals.join(", ")),
        down => format!("{} ({down} down)\n", totals.join(", ")),
    }
}

fn counted(count: usize, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

fn parents(layout: &Layout<'_>, top_down: &[usize]) -> Vec<Option<usize>> {
    let mut parents = vec![None; top_down.len()];
    let mut depths = vec![0; top_down.len()];
    for &id in top_down {
        for far in layout.links[id].iter().map(|link| link.far.node as usize) {
            let has_room = depths[id] < MAX_DEPTH || layout.heights[far] == 0;
            if has_room && parents[far].is_none() && layout.heights[far] < layout.heights[id] {
                parents[far] = Some(id);
                depths[far] = depths[id] + 1;
            }
        }
    }
    parents
}

/// Cables between the same two nodes that are alike.
struct Bundle {
    far: usize,
    /// Their rate, and whether they are down.
    state: String,
    is_down: bool,
    links: Vec<Link>,
}

impl Bundle {
    fn near_ports(&self) -> String {
        port_ranges(self.links.iter().map(|link| link.port))
    }

    fn far_ports(&self) -> String {
        port_ranges(self.links.iter().map(|link| link.far.port))
    }
}

struct Tree<'a> {
    layout: Layout<'a>,
    parents: Vec<Option<usize>>,
    is_down: &'a dyn Fn(usize) -> bool,
    text: String,
}

impl Tree<'_> {
    /// Ends the current line with the node, and goes on with what hangs below it.
    fn draw(&mut self, id: usize, indent: &str) {
        self.text += &self.layout.names[id];
        for detail in self.layout.details(id) {
            self.text += &format!("  {detail}");
        }
        self.text.push('\n');

        let (mut children, mut others) = (Vec::<Bundle>::new(), Vec::new());
        for bundle in self.bundles(id) {
            let is_drawn = children.iter().any(|child| child.far == bundle.far);
            if self.parents[bundle.far] == Some(id) && !is_drawn {
                children.push(bundle);
            } else if self.parents[id] != Some(bundle.far) {
                others.push(bundle);
            }
        }
        for summary in self.summaries(&others) {
            let stem = if children.is_empty() { ' ' } else { '│' };
            self.text += &format!("{indent}{stem}  {summary}\n");
        }
        let ports: Vec<String> = children.iter().map(Bundle::near_ports).collect();
        let width = ports.iter().map(String::len).max().unwrap_or_default();
        for (index, (child, ports)) in children.iter().zip(ports).enumerate() {
            let (branch, stem) =
                if index + 1 == children.len() { ('└', ' ') } else { ('├', '│') };
            let (state, far_ports) = (&child.state, child.far_ports());
            self.text += &format!("{indent}{branch}─ {ports:width$} {state} {far_ports} ");
            self.draw(child.far, &format!("{indent}{stem}  "));
        }
    }

    fn bundles(&self, id: usize) -> Vec<Bundle> {
        let mut bundles: Vec<Bundle> = Vec::new();
        for &link in &self.layout.links[id] {
            let (far, is_down) = (link.far.node as usize, (self.is_down)(link.cable));
            let rate = rate(&self.layout.topology.cables[link.cable]);
            let state = if is_down { format!("{rate} DOWN") } else { rate };
            match bundles.iter_mut().find(|bundle| bundle.far == far && bundle.state == state) {
                Some(bundle) => bundle.links.push(link),
                None => bundles.push(Bundle { far, state, is_down, links: vec![link] }),
            }
        }
        bundles
    }

    /// A line for each rate, so that a slow link stands out, and one for each bundle that is down.
    fn summaries(&self, bundles: &[Bundle]) -> Vec<String> {
        let mut groups: Vec<Vec<&Bundle>> = Vec::new();
        for bundle in bundles {
            match groups.iter_mut().find(|group| !bundle.is_down && group[0].state == bundle.state)
            {
                Some(group) => group.push(bundle),
                None => groups.push(vec![bundle]),
            }
        }
        groups.iter().map(|group| self.summary(group)).collect()
    }

    fn summary(&self, group: &[&Bundle]) -> String {
        let ports =
            port_ranges(group.iter().flat_map(|bundle| &bundle.links).map(|link| link.port));
        let far_ends = match group {
            [only] => format!("{} {}", only.far_ports(), self.layout.names[only.far]),
            _ => {
                let (named, rest) = group.split_at(group.len().min(MAX_NEIGHBOURS_NAMED));
                let names: Vec<_> =
                    named.iter().map(|each| &*self.layout.names[each.far]).collect();
                match rest.len() {
                    0 => format!("to {}", names.join(", ")),
                    more => format!("to {} and {more} more", names.join(", ")),
                }
            }
        };
        format!("also {ports} {} {far_ends}", group[0].state)
    }
}

/// `[1-4,7]`.
fn port_ranges(ports: impl Iterator<Item = u8>) -> String {
    let mut ports: Vec<u8> = ports.collect();
    ports.sort_unstable();
    let ranges = ports.chunk_by(|a, b| b - a == 1).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    format!("[{}]", ranges.collect::<Vec<_>>().join(","))
}
