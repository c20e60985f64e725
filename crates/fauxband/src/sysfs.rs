//! `fauxband sysfs`.

use crate::fabric::Fabric;
use crate::mirror::Mirror;
use crate::problem::{Problem, Result, printable};
use crate::{Place, Which, signals};
use fauxband_protocol::{Channel, Entry, Reply, Request};
use nix::sys::signalfd::SignalFd;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::collections::BTreeMap;
use std::path::PathBuf;

/// Traffic moves the counters unknown to the daemon, so no event could announce them.
const PERIOD: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    which: Which,
    #[command(flatten)]
    place: Place,
    /// Stands for /sys. It must be empty or missing, and is so again afterwards.
    #[arg(value_name = "DIR")]
    directory: PathBuf,
}

/// Each method gives `None` once a signal has come or the fabric has ended.
struct Source {
    channel: Channel,
    endings: SignalFd,
    node: String,
}

impl Source {
    /// Returns whether the daemon has something to say, which may be that it has ended.
    fn wait(&self, limit: Option<&Timespec>) -> Option<bool> {
        let mut sources = [
            PollFd::new(&self.endings, PollFlags::IN),
            PollFd::new(&self.channel.socket, PollFlags::IN),
        ];
        rustix::io::retry_on_intr(|| poll(&mut sources, limit)).ok()?;
        let [signalled, speaks] = sources.map(|source| !source.revents().is_empty());
        (!signalled).then_some(speaks)
    }

    fn tree(&mut self) -> Option<Result<BTreeMap<String, Entry>>> {
        self.channel.send(&Request::Sysfs(self.node.clone()), &[]).ok()?;
        self.wait(None)?;
        match self.channel.receive().ok()?.0 {
            Reply::Sysfs(tree) => Some(Ok(tree.into_iter().collect())),
            Reply::Failed { reason, fix } => Some(Err(Problem::new(reason, fix))),
            _ => None,
        }
    }
}

pub fn keep(Options { which, place, directory }: &Options) -> Result<()> {
    let mut fabric = Fabric::require(which)?;
    let node = fabric.prepare_node(place)?;
    let channel = Channel::connect(&fabric.directory).map_err(|_| fabric.lost())?;
    let unusable = |error| {
        let reason = format!("cannot keep a tree in {}: {error}", directory.display());
        Problem::new(reason, "name a new or empty directory that only this writes to")
    };
    let mut announcement = Some(format!("{} is the sysfs of {node}", directory.display()));
    let mut source = Source { channel, endings: signals::endings(&[]).map_err(unusable)?, node };
    let mut mirror = Mirror::new(directory).map_err(unusable)?;
    while let Some(tree) = source.tree() {
        mirror.update(tree?).map_err(unusable)?;
        if let Some(text) = announcement.take() {
            crate::print(&(printable(&text) + "\n"));
        }
        if source.wait(Some(&PERIOD)) != Some(false) {
            break;
        }
    }
    Ok(())
}
