//! `fauxband ssh`.

use crate::fabric::Fabric;
use crate::problem::{CANNOT_RUN, Problem, Result};
use crate::{Place, Which, environment, signals};
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

const SHELL: &str = "/bin/sh";

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    which: Which,
    /// By name, address or GUID.
    node: String,
    /// These words are joined by spaces and given to `sh -c`.
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<OsString>,
}

pub fn run(Options { which, mut node, command }: Options) -> Result<ExitCode> {
    let mut fabric = Fabric::require(&which)?;
    if let Ok(address) = node.parse::<std::net::Ipv4Addr>() {
        let owner = fabric.status()?.nodes.into_iter().find(|node| {
            node.adapters.iter().flat_map(|it| &it.ports).any(|port| port.address == address)
        });
        node = owner.map_or(node, |owner| owner.name);
    }
    let node = fabric.prepare_node(&Place { on: Some(node) })?;
    let mut shell = Command::new(SHELL);
    shell.args(["-c", "--"]).arg(command.join(OsStr::new(" ")));
    shell.envs(environment::variables(&fabric.directory, &node));
    signals::keep_ignored_sigpipe(&mut shell);
    let reason = format!("cannot run {SHELL}: {}", shell.exec());
    Err(Problem::new(reason, "use `fauxband run --on NODE`, which needs none").exiting(CANNOT_RUN))
}
