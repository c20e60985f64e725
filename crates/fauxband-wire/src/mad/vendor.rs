//! Mellanox's class 0x0a, as `vendstat` reads it.

use crate::bits::layouts;

pub const GENERAL_INFO: u16 = 0x17;

layouts! {
    /// It takes the whole body, from the vendor's key on.
    struct GeneralInfo[136] {
        key: u64, revision: u16, device_id: u16, reserved_1: [u8; 24], uptime: u32,
        reserved_2: u8, short_firmware: [u8; 3], build: u32, date: [u8; 8], board_id: [u8; 16],
        ini_version: u32, firmware: [u32; 3], reserved_3: [u8; 16], software: [u8; 32],
    }
}
