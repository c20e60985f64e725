//! Good requests, as libibverbs and libmlx5 make them. The first object of each kind has handle 0.

use fauxband_wire::ib::Gid;
use fauxband_wire::uverbs::ioctl::{self, *};
use fauxband_wire::uverbs::write::{self, command as id, *};
use fauxband_wire::verbs::{QpMask, QpState};
use zerocopy::{Immutable, IntoBytes};

pub const MEMORY: usize = 0x4000;
pub const REQUEST: u64 = 0x1000;
const RESPONSE: u64 = 0x2000;
const ROOM: u16 = 512;
const RC: u8 = 2;
const UD: u8 = 4;

/// The driver's parts, which start with the addresses of a ring and a doorbell record.
const OWN_CQ: [u32; 8] = [0, 0, 0, 0, 64, 0, 0, 0];
const OWN_QP: [u32; 14] = [0, 0, 0, 0, 16, 16, 4, 0, 0, 0, 0, 0, 0, 0];
const OWN_ZEROS: [u32; 8] = [0; 8];

#[derive(Clone, Debug)]
pub struct Request {
    pub is_ioctl: bool,
    pub bytes: Vec<u8>,
}

fn by_write(command: u32, core: impl IntoBytes + Immutable, own: &[u32]) -> Request {
    let (core, own) = (core.as_bytes(), own.as_bytes());
    let words = |bytes: &[u8], size| (bytes.len() / size) as u16;
    let header = if command & id::EXTENDED == 0 {
        let in_words = 2 + words(core, 4) + words(own, 4);
        write::Header { command, in_words, out_words: ROOM / 4 }.as_bytes().to_vec()
    } else {
        let header = write::Header { command, in_words: words(core, 8), out_words: ROOM / 8 };
        let (provider_in_words, provider_out_words) = (words(own, 8), ROOM / 8);
        let more = ExHeader {
            response: RESPONSE,
            provider_in_words,
            provider_out_words,
            cmd_hdr_reserved: 0,
        };
        [header.as_bytes(), more.as_bytes()].concat()
    };
    Request { is_ioctl: false, bytes: [&header, core, own].concat() }
}

enum Value<'a> {
    Handle(u64),
    Number(u64),
    Input(&'a [u8]),
    Output,
}

fn by_ioctl((object_id, method_id): (u16, u16), values: &[(u16, Value<'_>)]) -> Request {
    let length = size_of::<ioctl::Header>() + values.len() * size_of::<Attribute>();
    let (length, num_attrs) = (length as u16, values.len() as u16);
    let header = ioctl::Header {
        length,
        object_id,
        method_id,
        num_attrs,
        driver_id: 1,
        ..Default::default()
    };
    let (mut bytes, mut inputs) = (header.as_bytes().to_vec(), Vec::<u8>::new());
    for (position, (attr_id, value)) in (0..).zip(values) {
        let (len, data) = match *value {
            Value::Handle(handle) => (0, handle),
            Value::Number(number) => (8, number),
            Value::Output => (ROOM, RESPONSE + position * u64::from(ROOM)),
            Value::Input(input) => {
                let address = REQUEST + u64::from(length) + inputs.len() as u64;
                inputs.extend(input);
                (input.len() as u16, address)
            }
        };
        bytes.extend(
            Attribute { attr_id: *attr_id, len, flags: MANDATORY, attr_data: 0, data }.as_bytes(),
        );
    }
    Request { is_ioctl: true, bytes: [bytes, inputs].concat() }
}

pub fn open_context() -> Request {
    by_write(id::GET_CONTEXT, RESPONSE, &OWN_ZEROS)
}

pub fn new_cq() -> Request {
    let request = CreateCq { response: RESPONSE, cqe: 15, comp_channel: -1, ..Default::default() };
    by_write(id::CREATE_CQ, request, &OWN_CQ)
}

pub fn new_ud_qp() -> Request {
    let request = CreateQp { response: RESPONSE, qp_type: UD, ..Default::default() };
    by_write(id::CREATE_QP, request, &OWN_QP)
}

pub fn membership(command: u32, qp_handle: u32, gid: Gid, mlid: u16) -> Request {
    by_write(command, AttachMcast { gid, qp_handle, mlid, reserved: 0 }, &[])
}

pub fn free_qp(cq_handle: u32) -> Request {
    let request = HandleAndResponse { response: RESPONSE, cq_handle, ..Default::default() };
    by_write(id::DESTROY_QP, request, &[])
}

pub fn free_pd() -> Request {
    by_write(id::DEALLOC_PD, 0_u32, &[])
}

/// Each makes something, from what those before it made.
pub fn creations() -> Vec<Request> {
    use Value::*;
    let (response, attr) = (RESPONSE, AhAttr { port_num: 1, ..Default::default() });
    vec![
        open_context(),
        by_write(id::ALLOC_PD, response, &[]),
        by_write(id::REG_MR, RegMr { response, length: 100, ..Default::default() }, &[]),
        by_write(id::ALLOC_MW, AllocMw { response, mw_type: 2, ..Default::default() }, &[]),
        by_write(id::CREATE_AH, CreateAh { response, attr, ..Default::default() }, &[]),
        by_write(id::CREATE_COMP_CHANNEL, response, &[]),
        new_cq(),
        by_write(id::EX_CREATE_CQ, ExCreateCq { comp_channel: 2, ..Default::default() }, &OWN_CQ),
        by_write(
            id::CREATE_SRQ,
            CreateSrq { response, max_wr: 7, ..Default::default() },
            &OWN_ZEROS,
        ),
        by_write(id::CREATE_QP, CreateQp { response, qp_type: RC, ..Default::default() }, &OWN_QP),
        by_write(
            id::EX_CREATE_QP,
            ExCreateQp { qp_type: RC, is_srq: 1, ..Default::default() },
            &OWN_QP,
        ),
        by_ioctl(alloc_async_event::ID, &[(alloc_async_event::FD_HANDLE, Handle(0))]),
        by_ioctl(
            invoke_write::ID,
            &[
                (invoke_write::WRITE_CMD, Number(id::ALLOC_PD.into())),
                (invoke_write::CORE_IN, Number(0)),
                (invoke_write::CORE_OUT, Output),
                (UHW_OUT, Output),
            ],
        ),
        by_ioctl(
            create_cq::ID,
            &[
                (create_cq::HANDLE, Handle(0)),
                (create_cq::CQE, Number(15)),
                (create_cq::USER_HANDLE, Number(0)),
                (create_cq::COMP_VECTOR, Number(0)),
                (create_cq::EVENT_FD, Handle(1)),
                (create_cq::RESP_CQE, Output),
                (UHW_IN, Input(OWN_CQ.as_bytes())),
            ],
        ),
        by_ioctl(
            create_qp::ID,
            &[
                (create_qp::HANDLE, Handle(0)),
                (create_qp::PD_HANDLE, Handle(0)),
                (create_qp::SEND_CQ_HANDLE, Handle(0)),
                (create_qp::RECV_CQ_HANDLE, Handle(1)),
                (create_qp::USER_HANDLE, Number(0)),
                (create_qp::TYPE, Number(RC.into())),
                (create_qp::CAP, Input(QpCap::default().as_bytes())),
                (create_qp::RESP_QP_NUM, Output),
                (UHW_IN, Input(OWN_QP.as_bytes())),
            ],
        ),
    ]
}

fn modify_qp(state: QpState, mask: QpMask) -> Request {
    let request = ModifyQp {
        attr_mask: (mask | QpMask::STATE).bits(),
        qp_state: state as u8,
        dest: QpDest { port_num: 1, ..QpDest::default() },
        port_num: 1,
        path_mtu: 1,
        ..ModifyQp::default()
    };
    by_write(id::MODIFY_QP, request, &[])
}

/// Queries, changes and destructions of what [`creations`] made.
pub fn uses() -> Vec<Request> {
    use {QpMask as M, Value::*};
    let response = RESPONSE;
    let first = HandleAndResponse { response, ..Default::default() };
    let rereg = ReregMr { response, mr_handle: 1, flags: 7, length: 8, ..Default::default() };
    let responding = M::MAX_DEST_RD_ATOMIC | M::MIN_RNR_TIMER;
    let sending = M::TIMEOUT | M::RETRY_CNT | M::RNR_RETRY | M::MAX_QP_RD_ATOMIC;
    vec![
        by_write(id::EX_QUERY_DEVICE, ExQueryDevice::default(), &[]),
        by_ioctl(query_port::ID, &[(query_port::PORT_NUM, Number(1)), (query_port::RESP, Output)]),
        by_ioctl(
            query_gid_table::ID,
            &[(query_gid_table::ENTRY_SIZE, Number(32)), (query_gid_table::RESP_ENTRIES, Output)],
        ),
        by_write(id::REREG_MR, rereg, &[]),
        by_write(id::RESIZE_CQ, ResizeCq { response, cq_handle: 0, cqe: 31 }, &[0, 0, 64, 0]),
        by_write(id::MODIFY_SRQ, ModifySrq { attr_mask: SRQ_LIMIT, ..Default::default() }, &[]),
        by_write(id::QUERY_SRQ, first, &[]),
        modify_qp(QpState::Init, M::PKEY_INDEX | M::PORT | M::ACCESS_FLAGS),
        modify_qp(QpState::Rtr, M::AV | M::PATH_MTU | M::DEST_QPN | M::RQ_PSN | responding),
        modify_qp(QpState::Rts, M::SQ_PSN | sending),
        by_write(id::QUERY_QP, first, &[]),
        modify_qp(QpState::Error, M::empty()),
        by_write(id::DESTROY_QP, first, &[]),
        by_ioctl(destroy_mr::ID, &[(destroy_mr::HANDLE, Handle(1))]),
    ]
}
