//! The models, and the limits that they share.

use fauxband_transport::adapter::Model;
use fauxband_wire::ib::LinkSpeed;

const fn connectx(
    name: &'static str,
    pci_device: u16,
    firmware: [u16; 3],
    board_id: &'static str,
    speed: LinkSpeed,
) -> Model {
    Model {
        name,
        device_prefix: "mlx5_",
        kernel_module: "mlx5_core",
        provider: "libmlx5",
        driver_id: 1,
        driver_abi: 1,
        vendor_oui: 0x02c9,
        pci_vendor: 0x15b3,
        pci_device,
        pci_gigatransfers: match speed {
            LinkSpeed::Edr => 8,
            LinkSpeed::Hdr => 16,
            _ => 32,
        },
        firmware,
        board_id,
        speed,
        port_capabilities: 0xa259_e848,
    }
}

pub const MODELS: &[Model] = &[
    connectx("connectx5", 4119, [16, 35, 3006], "MT_0000000010", LinkSpeed::Edr),
    connectx("connectx6", 4123, [20, 37, 1700], "MT_0000000223", LinkSpeed::Hdr),
    connectx("connectx7", 4129, [28, 39, 1002], "MT_0000000838", LinkSpeed::Ndr),
];

pub const MAX_QUEUE_ENTRIES: u32 = 1 << 15;
pub const MAX_CQ_ENTRIES: u32 = 1 << 22;
pub const MAX_SEND_WQE_BYTES: u32 = 1024;
pub const MAX_RECEIVE_WQE_BYTES: u32 = 512;
pub const MAX_SGES: u32 = 30;
pub const MAX_READ_DEPTH: u8 = 16;
/// Of an indirect key.
pub const MAX_KEY_ENTRIES: u32 = 1 << 16;
pub const MAX_PDS: u32 = 1 << 23;
pub const MAX_UARS: u32 = 1 << 16;
/// The timer counts nanoseconds.
pub const CLOCK_KHZ: u64 = 1_000_000;
