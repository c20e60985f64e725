//! The drawing for Graphviz's `dot`.

use super::layout::{Layout, rate};
use crate::{NodeKind, Topology};
use std::cmp::Reverse;

impl Topology {
    /// An edge for each cable. `is_down` takes an index into `cables`.
    pub fn as_graphviz(&self, is_down: &dyn Fn(usize) -> bool) -> String {
        let layout = Layout::new(self);
        let mut text = "graph fabric {\n  ranksep=1.2;\n  edge [fontsize=9];\n".to_owned();
        for id in layout.top_down() {
            let lines = [layout.names[id].clone()].into_iter().chain(layout.details(id));
            let label = lines.map(|line| escaped(&line)).collect::<Vec<_>>().join("\\n");
            let shape = match self.nodes[id].kind {
                NodeKind::Switch => "box",
                NodeKind::Adapter => "ellipse",
                NodeKind::Router => "diamond",
            };
            text += &format!("  n{id} [label=\"{label}\", shape={shape}];\n");
        }
        for (index, cable) in self.cables.iter().enumerate() {
            // dot puts an edge's first node above its second.
            let mut ends = cable.ends;
            ends.sort_by_key(|end| Reverse(layout.heights[end.node as usize]));
            let [upper, lower] = ends;
            let (state, style) =
                if is_down(index) { (" DOWN", ", color=red, style=dashed") } else { ("", "") };
            text += &format!(
                "  n{} -- n{} [taillabel={}, headlabel={}, label=\"{}{state}\"{style}];\n",
                upper.node,
                lower.node,
                upper.port,
                lower.port,
                rate(cable)
            );
        }
        text + "}\n"
    }
}

/// Graphviz expands entities as well as backslashes.
fn escaped(text: &str) -> String {
    text.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;")
}
