//! What the device and its ports say of themselves. A capability is listed only if it works.

use crate::abi::DeviceResponse;
use crate::models::*;
use fauxband_transport::adapter::{Call, Model, PortFacts, capacity};
use fauxband_transport::work::MAX_MESSAGE;
use fauxband_wire::ib::Mtu;
use fauxband_wire::uverbs::write::{ExQueryDeviceResp, QueryDeviceResp, QueryPortResp, device_cap};

const ATOMIC_WITHIN_ADAPTER: u32 = 1;
const ACK_DELAY: u8 = 16;

pub fn describe(model: &Model, call: &mut Call<'_>) -> ExQueryDeviceResp {
    let response_length = call.data.room_for::<DeviceResponse>();
    call.data.respond(&DeviceResponse { response_length, ..DeviceResponse::default() });

    let guid = call.hardware.node_guid().0.into();
    let flags = device_cap::BAD_PKEY_CNTR
        | device_cap::BAD_QKEY_CNTR
        | device_cap::SYS_IMAGE_GUID
        | device_cap::RC_RNR_NAK_GEN
        | device_cap::MEM_WINDOW
        | device_cap::MEM_MGT_EXTENSIONS
        | device_cap::MEM_WINDOW_TYPE_2B;
    let base = QueryDeviceResp {
        fw_ver: model.firmware.iter().fold(0, |version, &part| version << 16 | u64::from(part)),
        node_guid: guid,
        sys_image_guid: guid,
        max_mr_size: u64::MAX,
        page_size_cap: !0xfff,
        vendor_id: VENDOR_OUI,
        vendor_part_id: model.pci_device.into(),
        max_qp: capacity::QP_NUMBERS,
        max_qp_wr: MAX_QUEUE_ENTRIES,
        device_cap_flags: flags,
        max_sge: MAX_SGES,
        max_sge_rd: MAX_SGES,
        max_cq: capacity::CQS,
        max_cqe: MAX_CQ_ENTRIES - 1,
        max_mr: capacity::KEYS,
        max_pd: MAX_PDS,
        max_qp_rd_atom: MAX_READ_DEPTH.into(),
        max_res_rd_atom: u32::from(MAX_READ_DEPTH) * capacity::QP_NUMBERS,
        max_qp_init_rd_atom: MAX_READ_DEPTH.into(),
        atomic_cap: ATOMIC_WITHIN_ADAPTER,
        max_mw: capacity::KEYS,
        max_ah: i32::MAX as u32,
        max_srq: capacity::SRQS,
        max_srq_wr: MAX_QUEUE_ENTRIES - 1,
        max_srq_sge: MAX_SGES + 1,
        max_pkeys: capacity::PKEYS,
        local_ca_ack_delay: ACK_DELAY,
        phys_port_cnt: call.hardware.port_count(),
        ..QueryDeviceResp::default()
    };
    ExQueryDeviceResp {
        base,
        timestamp_mask: u64::MAX >> 1,
        hca_core_clock: CLOCK_KHZ,
        device_cap_flags_ex: flags.into(),
        ..ExQueryDeviceResp::default()
    }
}

pub fn describe_port(model: &Model, port: PortFacts) -> QueryPortResp {
    const ACTIVE: u8 = 4;
    const LINK_UP: u8 = 5;
    const WIDTH_4X: u8 = 2;
    const VL_0_TO_3: u8 = 3;
    const INFINIBAND: u8 = 1;
    const SUBNET_TIMEOUT: u8 = 18;
    QueryPortResp {
        port_cap_flags: PORT_CAPABILITIES,
        max_msg_sz: MAX_MESSAGE,
        bad_pkey_cntr: port.bad_pkeys,
        qkey_viol_cntr: port.bad_qkeys,
        gid_tbl_len: capacity::GIDS.into(),
        pkey_tbl_len: capacity::PKEYS,
        lid: port.lid.0,
        sm_lid: port.sm_lid.0,
        state: ACTIVE,
        max_mtu: Mtu::Bytes4096.code(),
        active_mtu: Mtu::Bytes4096.code(),
        max_vl_num: VL_0_TO_3,
        subnet_timeout: SUBNET_TIMEOUT,
        active_width: WIDTH_4X,
        active_speed: model.speed.bit(),
        phys_state: LINK_UP,
        link_layer: INFINIBAND,
        ..QueryPortResp::default()
    }
}
