//! `fauxband top`.

mod rows;
mod table;
mod terminal;
mod view;

use crate::fabric::Fabric;
use crate::problem::Result;
use crate::{Which, print};
use rows::Sample;
use std::io::IsTerminal;
use std::time::Duration;
use view::View;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    which: Which,
    /// The time over which rates are measured, from 0.1 to 3600.
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = interval)]
    interval: Duration,
    /// Print every row once, as it does when its output is not a terminal.
    #[arg(long)]
    once: bool,
    /// Show only the rows that contain this text.
    #[arg(long, value_name = "TEXT")]
    filter: Option<String>,
    /// Show the switches' ports too.
    #[arg(long)]
    switches: bool,
}

fn interval(text: &str) -> std::result::Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.1..=3600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give a number of seconds from 0.1 to 3600")
}

pub fn show(options: &Options) -> Result<()> {
    let mut fabric = Fabric::require(&options.which)?;
    let view = View::new(options.filter.clone().unwrap_or_default(), options.switches);
    let first = fabric.readings()?;
    if !options.once && std::io::stdout().is_terminal() {
        return terminal::watch(&mut fabric, first, view, options.interval);
    }
    std::thread::sleep(options.interval);
    print(&view.whole(&Sample::between(&first, &fabric.readings()?)));
    Ok(())
}
