//! The records of subnet administration (15.2.5).

use super::Status;
use super::subnet::*;
use crate::bits::layouts;
use crate::ib::{Gid, Guid, Lid, Pkey};

pub mod attribute {
    pub const INFORM_INFO_RECORD: u16 = 0xf3;
    pub const NODE: u16 = 0x11;
    pub const PORT_INFO: u16 = 0x12;
    pub const SL_TO_VL: u16 = 0x13;
    pub const SWITCH_INFO: u16 = 0x14;
    pub const LINEAR_FORWARDING: u16 = 0x15;
    pub const MULTICAST_FORWARDING: u16 = 0x17;
    pub const SM_INFO: u16 = 0x18;
    pub const LINK: u16 = 0x20;
    pub const GUID_INFO: u16 = 0x30;
    pub const SERVICE: u16 = 0x31;
    pub const PKEY_TABLE: u16 = 0x33;
    pub const PATH: u16 = 0x35;
    pub const VL_ARBITRATION: u16 = 0x36;
    pub const MEMBER: u16 = 0x38;
}

pub const NO_RESOURCES: Status = Status(0x100);
pub const INVALID_REQUEST: Status = Status(0x200);
pub const NO_RECORDS: Status = Status(0x300);
pub const TOO_MANY_RECORDS: Status = Status(0x400);
pub const INVALID_GID: Status = Status(0x500);
pub const TOO_FEW_COMPONENTS: Status = Status(0x600);

/// How a request compares an MTU, a rate or a lifetime.
pub mod selector {
    pub const MORE: u8 = 0;
    pub const LESS: u8 = 1;
    pub const EXACTLY: u8 = 2;
    pub const BEST: u8 = 3;
}

/// Each rate's code, and its tenths of a Gb/s.
pub const RATES: [(u8, u32); 23] = [
    (2, 25),
    (5, 50),
    (3, 100),
    (11, 140),
    (6, 200),
    (15, 250),
    (19, 280),
    (4, 300),
    (7, 400),
    (20, 500),
    (12, 560),
    (8, 600),
    (9, 800),
    (16, 1000),
    (13, 1120),
    (10, 1200),
    (14, 1680),
    (17, 2000),
    (18, 3000),
    (21, 4000),
    (22, 6000),
    (23, 8000),
    (24, 12000),
];

layouts! {
    /// It follows the RMPP header. Bit N of `components` is a record's Nth field.
    struct QueryHeader[20] { sm_key: u64, record_words: u16, reserved: u16, components: u64 }

    struct NodeRecord[108] { lid: Lid, reserved: u16, info: NodeInfo, description: Description }
    struct PortInfoRecord[68] { lid: Lid, port: u8, options: u8, info: PortInfo }
    struct SlToVlRecord[16] { lid: Lid, input: u8, output: u8, reserved: u32, table: SlToVl }
    struct SwitchInfoRecord[24] { lid: Lid, reserved: u16, info: SwitchInfo }
    struct ForwardingRecord[72] { lid: Lid, block: u16, reserved: u32, table: ForwardingBlock }
    struct MulticastForwardingRecord[72] {
        lid: Lid, position: u8 = 4, reserved_1: u8 = 3, block: u16 = 9, reserved_2: u32,
        table: MulticastBlock,
    }
    struct SmInfoRecord[25] { lid: Lid, reserved: u16, info: SmInfo }
    struct LinkRecord[8] { from: Lid, from_port: u8, to_port: u8, to: Lid, reserved: u16 }
    struct GuidInfoRecord[72] {
        lid: Lid, block: u8, reserved_1: u8, reserved_2: u32, guid_0: Guid, guid_1: Guid,
        guid_2: Guid, guid_3: Guid, guid_4: Guid, guid_5: Guid, guid_6: Guid, guid_7: Guid,
    }
    struct PkeyTableRecord[72] { lid: Lid, block: u16, port: u8, reserved: u32 = 24, table: PkeyBlock }
    struct ArbitrationRecord[72] { lid: Lid, port: u8, block: u8, reserved: u32, table: ArbitrationBlock }
    /// Each part of `data` is a component of its own: see [`ServiceRecord::DATA_COMPONENTS`].
    struct ServiceRecord[176] {
        id: u64, gid: Gid, pkey: Pkey, reserved: u16, lease: u32, key: [u8; 16], name: [u8; 64],
        data: [u8; 64],
    }
    struct PathRecord[64] {
        service_high: u32, service_low: u32, dgid: Gid, sgid: Gid, dlid: Lid, slid: Lid,
        raw: bool, reserved_1: u8 = 3, flow_label: u32 = 20, hop_limit: u8, traffic_class: u8,
        reversible: bool, paths: u8 = 7, pkey: Pkey, qos_class: u16 = 12, service_level: u8 = 4,
        mtu_selector: u8 = 2, mtu: u8 = 6, rate_selector: u8 = 2, rate: u8 = 6,
        life_selector: u8 = 2, life: u8 = 6, preference: u8, reserved_2: [u8; 6],
    }
    struct MemberRecord[52] {
        mgid: Gid, port_gid: Gid, qkey: u32, mlid: Lid, mtu_selector: u8 = 2, mtu: u8 = 6,
        traffic_class: u8, pkey: Pkey, rate_selector: u8 = 2, rate: u8 = 6, life_selector: u8 = 2,
        life: u8 = 6, service_level: u8 = 4, flow_label: u32 = 20, hop_limit: u8, scope: u8 = 4,
        join_state: u8 = 4, proxy: bool, reserved: u32 = 23,
    }
}

impl ServiceRecord {
    /// How many parts of which width.
    pub const DATA_COMPONENTS: [(usize, usize); 4] = [(16, 8), (8, 16), (4, 32), (2, 64)];
}
