//! What the nodes' PCI functions take from the real machine.

use fauxband_kernel::Motherboard;
use fauxband_protocol::PCI_BUS;
use std::fs;

fn cpu_list(path: &str) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned()).filter(|list| !list.is_empty())
}

/// The adapters are on the first NUMA node, if the machine has any.
pub fn survey() -> Motherboard {
    let of_node = cpu_list("/sys/devices/system/node/node0/cpulist");
    let numa_node = of_node.is_some().then_some(0);
    let cpus = of_node.or_else(|| cpu_list("/sys/devices/system/cpu/online"));
    let function = |entry: fs::DirEntry| {
        let path = fs::canonicalize(entry.path()).ok()?.into_os_string();
        entry.file_name().into_string().ok().zip(path.into_string().ok())
    };
    Motherboard {
        numa_node,
        cpus: cpus.unwrap_or(Motherboard::default().cpus),
        functions: fs::read_dir(PCI_BUS)
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(function)
            .collect(),
    }
}
