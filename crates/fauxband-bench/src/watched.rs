//! Bandwidth while a link fault or a capture is in force.

use anyhow::{Result, bail};

use crate::probe::{LOOPBACK, Quantity, Readings, bandwidth_readings, messages, perftest};
use crate::rig::{Rig, Side, client_output};
use crate::rows::LARGE;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Condition {
    Loss,
    Capture,
}

pub fn bandwidth(rig: &Rig, program: &str, condition: Condition) -> Result<Readings> {
    let file = rig.path("headers.pcap").display().to_string();
    let options: &[&str] = match condition {
        Condition::Loss => &["--fault", "loss --rate 0.001 --on node1"],
        Condition::Capture => &["--capture", &file, "--snap-length", "128"],
    };
    let fabric = rig.fabric(options)?;
    let options = format!("-s {LARGE} -n {} --noPeak", messages(LARGE));
    bandwidth_readings(&perftest(&fabric, program, &options)?)
}

pub fn tcp_bandwidth(rig: &Rig) -> Result<Readings> {
    let report = client_output(|side, port| {
        let mut command = rig.pinned(side, "qperf");
        command.args(["--listen_port", port]);
        if let Side::Client = side {
            command.args([LOOPBACK, "--time", "1", "--unify_units", "--msg_size"]);
            command.args([&LARGE.to_string(), "tcp_bw", "quit"]);
        }
        command
    })?;
    match report.split_whitespace().collect::<Vec<_>>()[..] {
        ["tcp_bw:", "bw", "=", bytes, "bytes/sec", ..] => {
            Ok(vec![(Quantity::Throughput, bytes.parse::<f64>()? / 1e9)])
        }
        _ => bail!("no bandwidth in:\n{report}"),
    }
}
