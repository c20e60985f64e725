//! What a node has in `/sys` and `/dev` (`Documentation/ABI/stable/sysfs-class-infiniband`).

use fauxband_protocol::{PCI_DOMAIN, PCI_ROOT};
use fauxband_transport::adapter::{Driver, Hardware, Model};
use fauxband_wire::ib::Guid;
use fauxband_wire::uverbs::{ABI_VERSION, DEVICE_MAJOR, FIRST_DEVICE_MINOR};
use std::fmt::Display;

#[derive(Debug, PartialEq, Eq)]
pub enum Entry {
    File(String),
    Link(String),
    /// Stands for a character device. The preload library makes it look like one.
    Device,
}

/// Absolute paths, and what is at them.
#[derive(Default)]
pub struct Tree(pub Vec<(String, Entry)>);

pub fn device_name(model: &Model, number: usize) -> String {
    format!("{}{number}", model.device_prefix)
}

/// As sysfs writes GUIDs and GIDs: groups of four digits.
fn grouped(bytes: &[u8]) -> String {
    let groups = bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1]));
    groups.collect::<Vec<String>>().join(":")
}

impl Tree {
    fn file(&mut self, directory: &str, name: &str, value: impl Display) {
        self.0.push((format!("{directory}/{name}"), Entry::File(format!("{value}\n"))));
    }

    /// Relative, as in sysfs, so that it holds wherever the tree is.
    fn link(&mut self, directory: &str, name: &str, target: &str) {
        let shared =
            directory.split('/').zip(target.split('/')).take_while(|(a, b)| a == b).count();
        // Like the kernel's, a link to an ancestor still ends in the ancestor's name.
        let shared = shared.min(target.split('/').count() - 1);
        let up = "../".repeat(directory.split('/').count() - shared);
        let down = target.split('/').skip(shared).collect::<Vec<&str>>().join("/");
        self.0.push((format!("{directory}/{name}"), Entry::Link(up + &down)));
    }

    /// Adds the `number`th adapter of the node called `host`.
    pub fn add_adapter(
        &mut self,
        host: &str,
        number: usize,
        driver: &dyn Driver,
        hardware: &dyn Hardware,
    ) {
        let model = driver.model();
        let name = device_name(model, number);
        let pci = format!("{PCI_ROOT}/{PCI_DOMAIN}:{:02x}:00.0", number + 1);
        self.add_pci_function(&pci, model);

        let device = format!("{pci}/infiniband/{name}");
        let Guid(guid) = hardware.node_guid();
        let [major, minor, patch] = model.firmware;
        self.link("/sys/class/infiniband", &name, &device);
        self.link(&device, "device", &pci);
        self.file(&device, "node_type", "1: CA");
        self.file(&device, "node_guid", grouped(&guid.to_be_bytes()));
        self.file(&device, "sys_image_guid", grouped(&guid.to_be_bytes()));
        self.file(&device, "node_desc", format_args!("{host} {name}"));
        self.file(&device, "fw_ver", format_args!("{major}.{minor}.{patch:04}"));
        self.file(&device, "hca_type", format_args!("MT{}", model.pci_device));
        self.file(&device, "hw_rev", 0);
        self.file(&device, "board_id", model.board_id);
        self.file(&device, "uevent", format_args!("NAME={name}"));
        for port in 1..=hardware.port_count() {
            self.add_port(&format!("{device}/ports/{port}"), port, driver, hardware);
        }

        let uverbs_name = format!("uverbs{number}");
        let uverbs = format!("{pci}/infiniband_verbs/{uverbs_name}");
        if number == 0 {
            self.file("/sys/class/infiniband_verbs", "abi_version", ABI_VERSION);
        }
        self.link("/sys/class/infiniband_verbs", &uverbs_name, &uverbs);
        self.link(&uverbs, "device", &pci);
        self.file(&uverbs, "ibdev", &name);
        self.file(&uverbs, "abi_version", model.driver_abi);
        self.file(
            &uverbs,
            "dev",
            format_args!("{DEVICE_MAJOR}:{}", FIRST_DEVICE_MINOR as usize + number),
        );
        self.0.push((format!("/dev/infiniband/{uverbs_name}"), Entry::Device));
    }

    fn add_pci_function(&mut self, pci: &str, model: &Model) {
        /// An InfiniBand controller.
        const CLASS: u32 = 0x02_07_00;
        let (vendor, device) = (model.pci_vendor, model.pci_device);
        self.file(pci, "vendor", format_args!("{vendor:#06x}"));
        self.file(pci, "device", format_args!("{device:#06x}"));
        self.file(pci, "class", format_args!("{CLASS:#08x}"));
        self.file(pci, "numa_node", -1);
        let [_, base, sub, interface] = CLASS.to_be_bytes();
        let ids = format!("v{vendor:08X}d{device:08X}sv{vendor:08X}sd00000007");
        self.file(
            pci,
            "modalias",
            format_args!("pci:{ids}bc{base:02X}sc{sub:02X}i{interface:02X}"),
        );
        self.file(pci, "uevent", format_args!("DRIVER={}", model.kernel_module));
    }

    fn add_port(
        &mut self,
        directory: &str,
        port: u8,
        driver: &dyn Driver,
        hardware: &dyn Hardware,
    ) {
        const LANES: u32 = 4;
        let Some(facts) = driver.query_port(hardware, port) else { return };
        let (speed, lane_rate) = (driver.model().speed.name(), driver.model().speed.tenths() / 10);
        self.file(directory, "lid", format_args!("{:#x}", facts.lid));
        self.file(directory, "lid_mask_count", facts.lmc);
        self.file(directory, "sm_lid", format_args!("{:#x}", facts.sm_lid));
        self.file(directory, "sm_sl", facts.sm_sl);
        self.file(directory, "state", "4: ACTIVE");
        self.file(directory, "phys_state", "5: LinkUp");
        self.file(
            directory,
            "rate",
            format_args!("{} Gb/sec ({LANES}X {speed})", LANES * lane_rate),
        );
        self.file(directory, "cap_mask", format_args!("{:#010x}", facts.port_cap_flags));
        self.file(directory, "link_layer", "InfiniBand");
        for (index, gid) in (0..).map_while(|index| Some((index, hardware.gid(port, index)?))) {
            self.file(directory, &format!("gids/{index}"), grouped(&gid.0));
            if gid.is_assigned() {
                self.file(directory, &format!("gid_attrs/types/{index}"), "IB/RoCE v1");
            }
        }
        for (index, pkey) in (0..).map_while(|index| Some((index, hardware.pkey(port, index)?))) {
            self.file(directory, &format!("pkeys/{index}"), pkey);
        }
    }
}
