//! `/dev/infiniband/umadN` and `issmN` (`rdma/ib_user_mad.h`).

use crate::c_structs;
use crate::ib::Gid;
use zerocopy::big_endian::{U16, U32};

pub const ABI_VERSION: u32 = 5;
pub const MAX_AGENTS: usize = 32;
pub const FIRST_ISSM_MINOR: u32 = 64;

/// The requests of `ioctl`.
pub const REGISTER_AGENT: u32 = 0xc01c_1b01;
pub const UNREGISTER_AGENT: u32 = 0x4004_1b02;
pub const ENABLE_PKEY: u32 = 0x1b03;
pub const REGISTER_AGENT2: u32 = 0xc028_1b04;

/// The agent does RMPP by itself.
pub const USER_RMPP: u32 = 1;

c_structs! {
    /// It ends before `pkey_index` unless a file has asked for that.
    struct Header = ib_user_mad_hdr {
        id: u32, status: u32, timeout_ms: u32, retries: u32, length: u32, qpn: U32, qkey: U32,
        lid: U16, sl: u8, path_bits: u8, grh_present: u8, gid_index: u8, hop_limit: u8,
        traffic_class: u8, gid: Gid, flow_label: U32, pkey_index: u16, reserved: [u8; 6],
    }
    struct Register = ib_user_mad_reg_req {
        id: u32, method_mask: [u8; 16], qpn: u8, mgmt_class: u8, mgmt_class_version: u8,
        oui: [u8; 3], rmpp_version: u8, _padding: u8,
    }
    struct Register2 = ib_user_mad_reg_req2 {
        id: u32, qpn: u32, mgmt_class: u8, mgmt_class_version: u8, res: u16, flags: u32,
        method_mask: [u8; 16], oui: u32, rmpp_version: u8, reserved: [u8; 3],
    }
}

impl Header {
    pub const SHORT: usize = std::mem::offset_of!(Self, pkey_index);
    pub const LONG: usize = size_of::<Self>();
}

#[cfg(test)]
#[test]
fn layouts_are_those_of_the_installed_header() {
    crate::layout::check_against_headers(&["rdma/ib_user_mad.h"], LAYOUTS).unwrap();
}
