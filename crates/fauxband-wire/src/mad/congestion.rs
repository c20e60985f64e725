//! The attributes of congestion control (annex A10).

use crate::bits::layouts;

pub mod attribute {
    pub const INFO: u16 = 0x11;
    pub const KEY_INFO: u16 = 0x12;
    pub const LOG: u16 = 0x13;
    pub const SWITCH_SETTING: u16 = 0x14;
    pub const SWITCH_PORT_SETTING: u16 = 0x15;
    pub const ADAPTER_SETTING: u16 = 0x16;
    pub const CONTROL_TABLE: u16 = 0x17;
    pub const TIMESTAMP: u16 = 0x18;
}

/// As many ports' settings as there is room for. OpenSM uses the first 32.
pub type SwitchPortBlock = [u32; 48];

layouts! {
    struct CongestionInfo[3] { info: u16, table_blocks: u8 }
    struct KeyInfo[14] { key: u64, protected: bool, reserved: u16 = 15, lease: u16, violations: u16 }
    /// The start of the log, which comes straight after the key.
    struct SwitchLog[8] { kind: u8, flags: u8, events: u16, timestamp: u32 }
    struct AdapterLog[12] {
        kind: u8, flags: u8, events: u16, event_map: u16, reserved: u16, timestamp: u32,
    }
    /// The bits of `control_map` say which of the others a Set changes.
    struct SwitchSetting[76] {
        control_map: u32, victim_mask: [u8; 32], credit_mask: [u8; 32], threshold: u8,
        packet_size: u8, starvation_threshold: u16, starvation_delay: u16, marking_rate: u16,
    }
    /// An entry for each service level, changed by a Set if its bit is in `control_map`.
    struct AdapterSetting[132] { port_control: u16, control_map: u16, entries: [u64; 16] }
    struct ControlTable[132] { limit: u16, reserved: u16, entries: [u16; 64] }
}
