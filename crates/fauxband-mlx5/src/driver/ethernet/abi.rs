//! The driver's part of the commands for raw queues (`mlx5-abi.h`, `mlx5_user_ioctl_cmds.h`).

use fauxband_wire::uverbs::ethernet::OBJECT_FLOW;
use fauxband_wire::uverbs::ioctl::DRIVER_NAMESPACE;

pub const QP_SELF_LOOPBACK_UNICAST: u32 = 1 << 6;
pub const QP_SELF_LOOPBACK_MULTICAST: u32 = 1 << 7;
pub const WQ_SIGNATURE: u32 = 1 << 0;
/// `MLX5_USER_INLINE_MODE_NONE`: a send needs no part of its frame inside its entry.
pub const INLINE_MODE_NONE: u8 = 1;
pub const TOEPLITZ: u8 = 1 << 0;
/// `struct mlx5_ib_rss_caps`: the fields, and the functions.
pub const RSS_CAPS: [u64; 2] = [hash_field::ALL as u64, (TOEPLITZ as u64).to_le()];

/// `enum mlx5_rx_hash_fields`. Each has a bit for the source's, and above it the destination's.
pub mod hash_field {
    pub const IPV4: u32 = 0b11;
    pub const IPV6: u32 = 0b11 << 2;
    pub const TCP: u32 = 0b11 << 4;
    pub const UDP: u32 = 0b11 << 6;
    pub const ALL: u32 = IPV4 | IPV6 | TCP | UDP;
}

pub const FLOW_DEFAULT_MISS: u32 = 1 << 0;
pub const FLOW_DROP: u32 = 1 << 1;

const OBJECT_MATCHER: u16 = DRIVER_NAMESPACE + 3;

fauxband_wire::ioctl_methods! { DRIVER_NAMESPACE;
    create_flow_matcher = (OBJECT_MATCHER, DRIVER_NAMESPACE) [
        HANDLE, MATCH_MASK, FLOW_TYPE, MATCH_CRITERIA, FLOW_FLAGS, FT_TYPE
    ]
    destroy_flow_matcher = (OBJECT_MATCHER, DRIVER_NAMESPACE + 1) [HANDLE]
    create_flow = (OBJECT_FLOW, DRIVER_NAMESPACE) [
        HANDLE, MATCH_VALUE, DEST_QP, DEST_DEVX, MATCHER, ARR_FLOW_ACTIONS, TAG, ARR_COUNTERS_DEVX,
        ARR_COUNTERS_DEVX_OFFSET, FLAGS
    ]
    destroy_flow = (OBJECT_FLOW, DRIVER_NAMESPACE + 1) [HANDLE]
}

fauxband_wire::c_structs! {
    struct CreateWq = mlx5_ib_create_wq {
        buf_addr: u64, db_addr: u64, rq_wqe_count: u32, rq_wqe_shift: u32, user_index: u32,
        flags: u32, comp_mask: u32, _striding: [u32; 3],
    }
    struct CreateRssQp = mlx5_ib_create_qp_rss {
        rx_hash_fields_mask: u64, rx_hash_function: u8, rx_key_len: u8, reserved: [u8; 6],
        rx_hash_key: [u8; 128], comp_mask: u32, flags: u32,
    }
    struct RawQpResponse = mlx5_ib_create_qp_resp {
        bfreg_index: u32, ece_options: u32, comp_mask: u32, tirn: u32, tisn: u32, rqn: u32,
        sqn: u32, reserved1: u32, tir_icm_addr: u64,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn layouts_match_the_header() {
        fauxband_wire::layout::check_against_headers(&["rdma/mlx5-abi.h"], super::LAYOUTS).unwrap();
    }
}
