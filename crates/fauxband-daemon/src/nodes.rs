//! The nodes as users see them: by name, in their trees of files, and in the status.

use crate::Daemon;
use fauxband_kernel::sysfs::{Entry, Tree, device_name};
use fauxband_protocol::*;
use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::Path;

fn write_tree(root: &Path, tree: Tree) -> io::Result<()> {
    let mut directories = HashSet::new();
    for (path, entry) in tree.0 {
        let path = root.join(path.trim_start_matches('/'));
        if let Some(parent) =
            path.parent().filter(|parent| directories.insert(parent.to_path_buf()))
        {
            fs::create_dir_all(parent)?;
        }
        let create = |mode| File::options().write(true).create_new(true).mode(mode).open(&path);
        match entry {
            Entry::File(text) => create(0o444)?.write_all(text.as_bytes())?,
            Entry::Device => _ = create(0o666)?,
            Entry::Link(target) => symlink(target, &path)?,
        }
    }
    Ok(())
}

impl Daemon {
    pub(crate) fn find_host(&self, name: &str) -> Option<usize> {
        self.settings.topology.hosts.iter().position(|host| host.name.eq_ignore_ascii_case(name))
    }

    /// Builds a node's tree when it is first needed. It appears whole, or not at all.
    pub(crate) fn prepare_node(&mut self, name: Option<&str>) -> Reply {
        let hosts = &self.settings.topology.hosts;
        let Some(host) = name.map_or(Some(0), |name| self.find_host(name)).map(|host| &hosts[host])
        else {
            return Reply::NoSuchNode(hosts.iter().map(|host| host.name.clone()).collect());
        };
        let nodes = self.settings.directory.join(NODES_DIRECTORY);
        let (root, unfinished) = (nodes.join(&host.name), nodes.join(".unfinished"));
        if !root.exists() {
            let mut tree = Tree::default();
            for (number, &adapter) in host.adapters.iter().enumerate() {
                let hardware = self.control.hardware(adapter);
                tree.add_adapter(&host.name, number, self.kernel.driver(adapter), &hardware);
            }
            if let Err(error) =
                write_tree(&unfinished, tree).and_then(|()| fs::rename(&unfinished, &root))
            {
                _ = fs::remove_dir_all(&unfinished);
                return Reply::Failed(format!("cannot write {}: {error}", root.display()));
            }
        }
        Reply::Node(host.name.clone())
    }

    /// libibverbs passes over a device in silence if it has no provider for it.
    pub(crate) fn check_providers(&mut self, pid: u32, node: &str, libraries: &[String]) {
        let Some(host) = self.find_host(node).map(|host| &self.settings.topology.hosts[host])
        else {
            return;
        };
        let mut providers =
            host.adapters.iter().map(|&adapter| self.kernel.driver(adapter).model().provider);
        if let Some(missing) =
            providers.find(|provider| !libraries.iter().any(|name| name.starts_with(provider)))
        {
            let text = format!(
                "{} pid {pid} found no device, because its libibverbs has no {missing} provider; \
                 install it (Debian: ibverbs-providers)",
                host.name
            );
            self.record(text, Severity::Setup);
        }
    }

    pub(crate) fn status(&self) -> Status {
        let topology = &self.settings.topology;
        let adapter_status = |(number, &id): (usize, &u32)| {
            let adapter = &topology.adapters[id as usize];
            let ports = (1..).zip(&adapter.lids);
            AdapterStatus {
                device: device_name(self.kernel.driver(id).model(), number),
                model: adapter.model.clone(),
                guid: adapter.guid.to_string(),
                ports: ports
                    .map(|(port, &lid)| PortStatus { port, lid, state: "active".into() })
                    .collect(),
            }
        };
        let nodes = topology.hosts.iter().map(|host| NodeStatus {
            name: host.name.clone(),
            adapters: host.adapters.iter().enumerate().map(adapter_status).collect(),
        });
        let processes = self.processes.values().map(|process| {
            let command = fs::read(format!("/proc/{}/comm", process.pid)).unwrap_or_default();
            ProcessStatus {
                pid: process.pid,
                node: topology.hosts[process.host].name.clone(),
                command: String::from_utf8_lossy(&command).trim_end_matches('\n').to_owned(),
            }
        });
        let mut processes: Vec<ProcessStatus> = processes.collect();
        processes.sort_by_key(|process| process.pid);
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            fabric: self.settings.name.clone(),
            directory: self.settings.directory.to_string_lossy().into(),
            daemon_pid: std::process::id(),
            nodes: nodes.collect(),
            processes,
            objects: ObjectCounts { shared_bytes: self.arena.bytes_in_use, ..self.kernel.counts() },
        }
    }
}
