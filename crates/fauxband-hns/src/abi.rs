//! What libhns and the driver add to the core's commands (`hns-abi.h`).

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// What a library offers when it opens a context, and the driver grants.
pub mod config {
    /// The extended SGE area is sized for inline data too.
    pub const EXTENDED_SGES: u32 = 1 << 0;
    pub const RQ_INLINE: u32 = 1 << 1;
    pub const CQE_INLINE: u32 = 1 << 2;
}

pub const CQ_HAS_RECORD: u64 = 1 << 0;
pub const SRQ_HAS_RECORD: u32 = 1 << 0;

pub const QP_HAS_RECEIVE_RECORD: u64 = 1 << 0;
pub const QP_HAS_SEND_RECORD: u64 = 1 << 1;
pub const QP_HAS_DIRECT_WQE: u64 = 1 << 5;

pub const QP_NAMES_CONGESTION_CONTROL: u64 = 1 << 0;
pub const DCQCN: u64 = 0;

pub const DIRECT_WQE_WINDOW: u64 = 1 << 16;

fauxband_wire::c_structs! {
    struct ContextRequest = hns_roce_ib_alloc_ucontext { config: u32, reserved: u32 }
    struct ContextResponseBase = hns_roce_ib_alloc_ucontext_resp {
        qp_tab_size: u32, cqe_size: u32, srq_tab_size: u32, reserved: u32, config: u32,
        max_inline_data: u32,
    }
    struct CreateCq = hns_roce_ib_create_cq {
        buf_addr: u64, db_addr: u64, cqe_size: u32, reserved: u32,
    }
    struct CreateCqResponse = hns_roce_ib_create_cq_resp { cqn: u64, cap_flags: u64 }
    struct CreateSrqBase = hns_roce_ib_create_srq { buf_addr: u64, db_addr: u64, que_addr: u64 }
    struct CreateSrqResponse = hns_roce_ib_create_srq_resp { srqn: u32, _cap_flags: u32 }
    struct CreateQpBase = hns_roce_ib_create_qp {
        buf_addr: u64, db_addr: u64, log_sq_bb_count: u8, log_sq_stride: u8, sq_no_prefetch: u8,
        reserved: [u8; 5], sdb_addr: u64,
    }
    struct CreateQpResponse = hns_roce_ib_create_qp_resp { cap_flags: u64, dwqe_mmap_key: u64 }
}

// These have grown since the headers of Linux 6.1, which the layouts above are checked against.

#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct ContextResponse {
    pub base: ContextResponseBase,
    /// A bit for each algorithm.
    pub congest_type: u8,
    pub reserved: [u8; 7],
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct CreateSrq {
    pub base: CreateSrqBase,
    pub req_cap_flags: u32,
    pub reserved: u32,
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct CreateQp {
    pub base: CreateQpBase,
    pub comp_mask: u64,
    pub create_flags: u64,
    pub cong_type_flags: u64,
}

/// `struct hns_roce_ib_create_ah_resp`. Priorities follow the SL, which leaves the last two at 0.
#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
pub struct CreateAhResponse {
    pub dmac: [u8; 6],
    pub priority: u8,
    pub tc_mode: u8,
}

#[test]
fn layouts_match_the_header() {
    fauxband_wire::layout::check_against_headers(&["rdma/hns-abi.h"], LAYOUTS).unwrap();
}
