//! Flow rules, work queues and indirection tables (`ib_user_verbs.h`, `ib_user_ioctl_cmds.h`).

use zerocopy::big_endian::{U16, U32};

pub mod command {
    use super::super::write::command::EXTENDED;

    pub const CREATE_FLOW: u32 = EXTENDED | 50;
    pub const DESTROY_FLOW: u32 = EXTENDED | 51;
    pub const CREATE_WQ: u32 = EXTENDED | 52;
    pub const MODIFY_WQ: u32 = EXTENDED | 53;
    pub const DESTROY_WQ: u32 = EXTENDED | 54;
    pub const CREATE_TABLE: u32 = EXTENDED | 55;
    pub const DESTROY_TABLE: u32 = EXTENDED | 56;
}

pub const OBJECT_FLOW: u16 = 9;
const OBJECT_TABLE: u16 = 11;
const OBJECT_WQ: u16 = 12;

crate::ioctl_methods! { 0;
    destroy_flow = (OBJECT_FLOW, 0) [HANDLE]
    destroy_rwq_ind_table = (OBJECT_TABLE, 0) [HANDLE]
    create_wq = (OBJECT_WQ, 0) [
        HANDLE, PD_HANDLE, CQ_HANDLE, USER_HANDLE, TYPE, EVENT_FD, MAX_WR, MAX_SGE, FLAGS,
        RESP_MAX_WR, RESP_MAX_SGE, RESP_WQ_NUM
    ]
    destroy_wq = (OBJECT_WQ, 1) [HANDLE, RESP]
}

/// `IB_QPT_RAW_PACKET`.
pub const QP_TYPE: u8 = 8;
/// In the `comp_mask` of a new QP.
pub const QP_HAS_TABLE: u32 = 1 << 0;
pub const QP_SCATTER_FCS: u32 = 1 << 8;
pub const QP_CVLAN_STRIPPING: u32 = 1 << 9;
pub const MAX_LOG_TABLE_SIZE: u32 = 13;

/// `enum ib_uverbs_raw_packet_caps`, and then those of `enum ib_uverbs_device_cap_flags`.
pub mod cap {
    pub const CVLAN_STRIPPING: u32 = 1 << 0;
    pub const SCATTER_FCS: u32 = 1 << 1;
    pub const IP_CHECKSUM: u32 = 1 << 2;
    pub const DELAY_DROP: u32 = 1 << 3;

    pub const DEVICE_RAW_IP_CHECKSUM: u32 = 1 << 26;
    pub const DEVICE_FLOW_STEERING: u32 = 1 << 29;
    pub const DEVICE_RAW_SCATTER_FCS: u64 = 1 << 34;
}

/// `enum ib_uverbs_wq_flags`, and then `enum ib_wq_attr_mask`.
pub mod wq {
    pub const CVLAN_STRIPPING: u32 = 1 << 0;
    pub const SCATTER_FCS: u32 = 1 << 1;
    pub const DELAY_DROP: u32 = 1 << 2;

    pub const STATE: u32 = 1 << 0;
    pub const CURRENT_STATE: u32 = 1 << 1;
    pub const FLAGS: u32 = 1 << 2;
}

/// `enum ib_flow_flags`, and then `enum ib_flow_attr_type`.
pub mod flow {
    pub const DONT_TRAP: u32 = 1 << 1;
    pub const EGRESS: u32 = 1 << 2;

    pub const NORMAL: u32 = 0;
    pub const ALL_DEFAULT: u32 = 1;
    pub const MULTICAST_DEFAULT: u32 = 2;
    pub const SNIFFER: u32 = 3;

    pub const MAX_SPECS: u8 = 10;
}

/// `enum ib_flow_spec_type`.
pub mod spec {
    pub const ETHERNET: u32 = 0x20;
    pub const IPV4: u32 = 0x30;
    pub const IPV6: u32 = 0x31;
    pub const ESP: u32 = 0x34;
    pub const TCP: u32 = 0x40;
    pub const UDP: u32 = 0x41;
    pub const VXLAN: u32 = 0x50;
    pub const GRE: u32 = 0x51;
    pub const MPLS: u32 = 0x60;
    pub const INNER: u32 = 0x100;
    pub const TAG: u32 = 0x1000;
    pub const DROP: u32 = 0x1001;
    pub const ACTION: u32 = 0x1002;
    pub const COUNT: u32 = 0x1003;
}

crate::c_structs! {
    /// The specifications follow it.
    struct CreateFlow = ib_uverbs_create_flow {
        comp_mask: u32, qp_handle: u32, flow_attr: FlowAttr,
    }
    struct FlowAttr = ib_uverbs_flow_attr {
        _kind: u32, size: u16, priority: u16, num_of_specs: u8, reserved: [u8; 2], port: u8,
        flags: u32,
    }
    struct CreateFlowResp = ib_uverbs_create_flow_resp { comp_mask: u32, flow_handle: u32 }
    /// Also the request that destroys a work queue or an indirection table.
    struct Destroy = ib_uverbs_destroy_flow { comp_mask: u32, flow_handle: u32 }

    /// A filter's value follows it, and then its mask.
    struct SpecHeader = ib_uverbs_flow_spec_hdr { _kind: u32, size: u16, reserved: u16 }
    struct EthernetFilter = ib_uverbs_flow_eth_filter {
        dst_mac: [u8; 6], src_mac: [u8; 6], ether_type: U16, vlan_tag: U16,
    }
    struct Ipv4Filter = ib_uverbs_flow_ipv4_filter {
        src_ip: [u8; 4], dst_ip: [u8; 4], proto: u8, tos: u8, ttl: u8, flags: u8,
    }
    struct Ipv6Filter = ib_uverbs_flow_ipv6_filter {
        src_ip: [u8; 16], dst_ip: [u8; 16], flow_label: U32, next_hdr: u8, traffic_class: u8,
        hop_limit: u8, reserved: u8,
    }
    struct PortFilter = ib_uverbs_flow_tcp_udp_filter { dst_port: U16, src_port: U16 }
    struct TagSpec = ib_uverbs_flow_spec_action_tag {
        hdr: SpecHeader, tag_id: u32, reserved1: u32,
    }

    struct CreateWq = ib_uverbs_ex_create_wq {
        comp_mask: u32, wq_type: u32, user_handle: u64, pd_handle: u32, cq_handle: u32,
        max_wr: u32, max_sge: u32, create_flags: u32, reserved: u32,
    }
    struct CreateWqResp = ib_uverbs_ex_create_wq_resp {
        comp_mask: u32, response_length: u32, wq_handle: u32, max_wr: u32, max_sge: u32, wqn: u32,
    }
    struct ModifyWq = ib_uverbs_ex_modify_wq {
        attr_mask: u32, wq_handle: u32, wq_state: u32, curr_wq_state: u32, flags: u32,
        flags_mask: u32,
    }
    struct DestroyWqResp = ib_uverbs_ex_destroy_wq_resp {
        comp_mask: u32, response_length: u32, events_reported: u32, reserved: u32,
    }
    /// The handles of its work queues follow it.
    struct CreateTable = ib_uverbs_ex_create_rwq_ind_table { comp_mask: u32, log_ind_tbl_size: u32 }
    struct CreateTableResp = ib_uverbs_ex_create_rwq_ind_table_resp {
        comp_mask: u32, response_length: u32, ind_tbl_handle: u32, ind_tbl_num: u32,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn layouts_match_the_kernel_header() {
        crate::layout::check_against_headers(&["rdma/ib_user_verbs.h"], super::LAYOUTS).unwrap();
    }
}
