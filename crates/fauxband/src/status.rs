//! `fauxband status`.

use crate::problem::printable;
use fauxband_protocol::{ObjectCounts, Status};
use std::fmt::Write;

pub fn summary(status: &Status) -> String {
    let mut models = status.nodes.iter().flat_map(|node| &node.adapters).map(|it| &it.model);
    let model = models.next().filter(|&first| models.all(|model| model == first));
    let model = model.map_or(String::new(), |model| format!("{model} "));
    let nodes = if status.nodes.len() == 1 { "node" } else { "nodes" };
    format!("fabric {} is up with {} {model}{nodes}\n", status.fabric, status.nodes.len())
}

pub fn as_json(status: &Status) -> String {
    serde_json::to_string_pretty(status).unwrap_or_default() + "\n"
}

pub fn as_text(status: &Status) -> String {
    let mut text = summary(status);
    _ = writeln!(text, "daemon: pid {}, version {}", status.daemon_pid, status.version);
    _ = writeln!(text, "directory: {}", printable(&status.directory));
    let Status { sm, switches, links, links_down, .. } = status;
    _ = writeln!(
        text,
        "subnet manager: {sm}; switches: {switches}; links: {links}, {links_down} down\n"
    );
    let width = status.nodes.iter().map(|node| node.name.chars().count()).fold(8, usize::max);
    _ = writeln!(
        text,
        "{:<width$} {:<7} {:<18} {:>4} {:>5}  {:<7} {:<9} ADDRESS",
        "NODE", "DEVICE", "GUID", "PORT", "LID", "STATE", "INTERFACE"
    );
    for node in &status.nodes {
        for adapter in &node.adapters {
            for port in &adapter.ports {
                let (name, device, guid) = (&node.name, &adapter.device, &adapter.guid);
                _ = writeln!(
                    text,
                    "{name:<width$} {device:<7} {guid} {:>4} {:>5}  {:<7} {:<9} {}",
                    port.port, port.lid.0, port.state, port.interface, port.address
                );
            }
        }
    }
    if !status.processes.is_empty() {
        _ = writeln!(text, "\n{:<width$} {:>7}  COMMAND", "NODE", "PID");
    }
    for process in &status.processes {
        _ = writeln!(
            text,
            "{:<width$} {:>7}  {}",
            process.node,
            process.pid,
            printable(&process.command)
        );
    }
    let ObjectCounts { contexts, pds, mrs, mws, cqs, qps, srqs, ahs, .. } = status.objects;
    _ = writeln!(
        text,
        "\n{contexts} contexts, {pds} PDs, {mrs} MRs, {mws} MWs, {cqs} CQs, {qps} QPs, {srqs} SRQs, {ahs} AHs"
    );
    text
}
