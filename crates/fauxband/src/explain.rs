//! Prints a fabric's log while a command runs.

use crate::problem::say;
use fauxband_protocol::{Channel, LogLine, Reply, Request, Severity};
use std::collections::BTreeSet;
use std::io;
use std::path::Path;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

/// A daemon that has been stopped must not keep `run` from ending.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Follower {
    sender: Channel,
    summary: Receiver<Summary>,
}

#[derive(Default)]
struct Summary {
    printed_any: bool,
    /// Each once, without whose they were.
    routine: BTreeSet<String>,
}

impl Follower {
    pub fn start(directory: &Path, least: Severity) -> io::Result<Self> {
        let mut channel = Channel::connect(directory).map_err(io::Error::other)?;
        channel.ask(&Request::Follow(least))?;
        let sender = Channel::over(channel.socket.try_clone()?);
        let (finish, summary) = mpsc::channel();
        std::thread::Builder::new().spawn(move || {
            let mut summary = Summary::default();
            while let Ok((Reply::Log(LogLine { text, severity }), _)) = channel.receive() {
                if severity == Severity::Routine {
                    summary
                        .routine
                        .extend(text.split_once(": ").map(|(_, refusal)| refusal.to_owned()));
                } else {
                    say(&text);
                    summary.printed_any = true;
                }
            }
            _ = finish.send(summary);
        })?;
        Ok(Self { sender, summary })
    }

    /// Returns when all is printed. Refusals that every program meets are printed only for a
    /// failure that nothing else explains.
    pub fn finish(self, command_failed: bool) {
        _ = self.sender.send(&Request::Synchronize, &[]);
        let summary = self.summary.recv_timeout(PATIENCE).unwrap_or_default();
        if command_failed && !summary.printed_any {
            for refusal in summary.routine {
                say(&format!(
                    "probably harmless, since libraries ask this of every device: {refusal}"
                ));
            }
        }
    }
}
