//! `fauxband topology show`.

use crate::Which;
use crate::fabric::Fabric;
use crate::problem::Result;
use crate::shape::Layout;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Draw the fabric that the options describe, or else the one that is up.
    Show {
        #[command(flatten)]
        which: Which,
        #[command(flatten)]
        layout: Layout,
        #[arg(long, default_value = "tree")]
        format: Format,
    },
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    /// For a terminal.
    Tree,
    /// For Graphviz.
    #[value(alias = "graphviz")]
    Dot,
    /// As ibnetdiscover prints it, and as ibsim reads it.
    Net,
}

pub fn show(Command::Show { which, layout, format }: &Command) -> Result<String> {
    let (topology, down) = if layout.nodes.is_some() || layout.topology.is_some() {
        (layout.build()?, Vec::new())
    } else {
        let mut fabric = Fabric::require(which)?;
        (fabric.topology()?, fabric.down_cables()?)
    };
    let is_down = |cable: usize| down.binary_search(&(cable as u32)).is_ok();
    Ok(match format {
        Format::Tree => topology.as_tree(&is_down),
        Format::Dot => topology.as_graphviz(&is_down),
        Format::Net => topology.to_net_file(),
    })
}
