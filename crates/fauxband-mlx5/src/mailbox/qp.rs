//! Queue pairs.

use super::layout::{Done, Header, Numbered, prm};
use super::{Exchange, log, none_of, size};
use crate::firmware::*;
use crate::models::*;
use crate::queues::{BLOCK, SEGMENT};
use fauxband_transport::adapter::*;
use fauxband_transport::context::Path;
use fauxband_transport::migration::AlternatePath;
use fauxband_transport::work::MAX_MESSAGE;
use fauxband_wire::bits::Field;
use fauxband_wire::ib::{Gid, Lid, Mtu, Psn, Qpn};
use fauxband_wire::memory::Extent;
use fauxband_wire::net::{Mac, roce_gid};
use fauxband_wire::verbs::{Access, ObjectKind, QpState, Service};

prm! {
    struct Ads[44] {
        pkey_index: u16 = 0x10/16, grh: bool = 0x28/1, mlid: u8 = 0x29/7, rlid: u16 = 0x30/16,
        ack_timeout: u8 = 0x40/5, src_addr_index: u8 = 0x48/8, stat_rate: u8 = 0x54/4,
        hop_limit: u8 = 0x58/8, tclass: u8 = 0x64/8, flow_label: u32 = 0x6c/20,
        rgid_rip: Gid = 0x80/128, ecn: u8 = 0x108/2, dscp: u8 = 0x10a/6, eth_prio: u8 = 0x121/3,
        sl: u8 = 0x124/4, vhca_port_num: u8 = 0x128/8, rmac: [u8; 6] = 0x130/48,
    }
    struct Qpc[232] {
        state: u8 = 0x0/4, st: u8 = 0x8/8, pm_state: u8 = 0x13/2, offload_type: u8 = 0x18/4,
        wq_signature: bool = 0x20/1, block_lb_mc: bool = 0x21/1, pd: u32 = 0x28/24,
        mtu: u8 = 0x40/3, log_msg_max: u8 = 0x43/5, log_rq_size: u8 = 0x49/4,
        log_rq_stride: u8 = 0x4d/3, no_sq: bool = 0x50/1, log_sq_size: u8 = 0x51/4,
        ts_format: u8 = 0x58/2, counter_set_id: u8 = 0x60/8, uar_page: u32 = 0x68/24,
        send_dbr_mode: u8 = 0x80/2, user_index: u32 = 0x88/24, remote_qpn: u32 = 0xa8/24,
        primary: Ads = 0xc0/352, secondary: Ads = 0x220/352, log_sra_max: u8 = 0x388/3,
        retry_count: u8 = 0x38d/3, rnr_retry: u8 = 0x390/3, next_send_psn: u32 = 0x3c8/24,
        log_num_dci_stream_channels: u8 = 0x3e3/5, cqn_snd: u32 = 0x3e8/24,
        log_num_dci_errored_streams: u8 = 0x403/5, log_rra_max: u8 = 0x488/3, rre: bool = 0x490/1,
        rwe: bool = 0x491/1, rae: bool = 0x492/1, min_rnr_nak: u8 = 0x4a3/5,
        next_rcv_psn: u32 = 0x4a8/24, xrcd: u32 = 0x4c8/24, cqn_rcv: u32 = 0x4e8/24,
        dbr_addr: u64 = 0x500/64, q_key: u32 = 0x540/32, rq_type: u8 = 0x565/3,
        srqn_rmpn_xrqn: u32 = 0x568/24, cs_req: u8 = 0x630/8, cs_res: u8 = 0x638/8,
        dbr_umem_id: u32 = 0x720/32,
    }
    struct QpIn[272] {
        opcode: u16 = 0x0/16, qpn: u32 = 0x48/24, opt_param_mask: u32 = 0x80/32, ece: u32 = 0xa0/32,
        context: Qpc = 0xc0/1856, wq_umem_offset: u64 = 0x800/64, wq_umem_id: u32 = 0x840/32,
    }
    struct QpOut[272] { ece: u32 = 0xa0/32, context: Qpc = 0xc0/1856 }
    struct MembershipIn[32] { qpn: u32 = 0x48/24, multicast_gid: Gid = 0x80/128 }
}

/// `MLX5_QP_ST_*`.
const SERVICES: [(u8, Service); 3] = [(0, Service::Rc), (1, Service::Uc), (2, Service::Ud)];
/// `enum mlx5_qp_state`, which differs from that of the verbs.
const STATES: [QpState; 7] = {
    use QpState::*;
    [Reset, Init, Rtr, Rts, Sqe, Sqd, Error]
};
const MIGRATED: u8 = 3;

/// `MLX5_*_RQ`.
mod rq_type {
    pub const OWN: u8 = 0;
    pub const SHARED: u8 = 1;
    pub const NONE: u8 = 3;
}

/// `enum mlx5_qp_optpar`.
mod optional {
    pub const ALTERNATE_PATH: u32 = 1 << 0;
    pub const READ: u32 = 1 << 1;
    pub const ATOMIC: u32 = 1 << 2;
    pub const WRITE: u32 = 1 << 3;
    pub const PKEY_INDEX: u32 = 1 << 4;
    pub const QKEY: u32 = 1 << 5;
    pub const RNR_TIMEOUT: u32 = 1 << 6;
    pub const PATH: u32 = 1 << 7;
    pub const SEND_DEPTH: u32 = 1 << 8;
    pub const RECEIVE_DEPTH: u32 = 1 << 9;
    pub const RETRY_COUNT: u32 = 1 << 12;
    pub const RNR_RETRY: u32 = 1 << 13;
    pub const ACK_TIMEOUT: u32 = 1 << 14;
    pub const PORT: u32 = 1 << 16;
}

/// By the firmware's code, the `enum ib_rate` of those that are not 5 below it.
const LATER_RATES: [u8; 7] = [0, 12, 15, 16, 17, 20, 21];
const RATE_OFFSET: u8 = 5;

impl Ads {
    fn path(&self, is_ethernet: bool) -> Outcome<Path> {
        let static_rate = LATER_RATES.get(usize::from(self.stat_rate)).copied();
        let static_rate = static_rate.unwrap_or_else(|| self.stat_rate - RATE_OFFSET);
        let local = match is_ethernet {
            true => {
                Path { dlid: Mac(self.rmac).lid(), service_level: self.eth_prio, ..Path::default() }
            }
            false => Path {
                dlid: Lid(self.rlid),
                service_level: self.sl,
                source_path_bits: self.mlid,
                ..Path::default()
            },
        };
        if !is_ethernet && !self.grh {
            return Ok(Path { static_rate, ..local });
        }
        at_most("a GID's index", self.src_addr_index, capacity::GIDS - 1)?;
        let is_ip = is_ethernet && roce_gid::version(self.src_addr_index) == 2;
        Ok(Path {
            static_rate,
            global: true,
            sgid_index: self.src_addr_index,
            hop_limit: self.hop_limit,
            traffic_class: if is_ip { self.dscp << 2 | self.ecn } else { self.tclass },
            flow_label: self.flow_label,
            dgid: self.rgid_rip,
            ..local
        })
    }

    fn of(path: &Path, is_ethernet: bool) -> Self {
        let later = LATER_RATES.iter().position(|&rate| rate == path.static_rate);
        let common = Self {
            src_addr_index: path.sgid_index,
            stat_rate: later.map_or(path.static_rate + RATE_OFFSET, |code| code as u8),
            hop_limit: path.hop_limit,
            tclass: path.traffic_class,
            flow_label: path.flow_label,
            rgid_rip: path.dgid,
            ..Self::ZERO
        };
        match is_ethernet {
            true => Self { dscp: path.traffic_class >> 2, eth_prio: path.service_level, ..common },
            false => Self {
                grh: path.global,
                mlid: path.source_path_bits,
                rlid: path.dlid.0,
                sl: path.service_level,
                ..common
            },
        }
    }
}

pub fn create_qp(x: &mut Exchange, request: QpIn) -> Outcome<Numbered> {
    let qp = request.context;
    none_of([
        (request.qpn != 0, "QPs whose number the program chooses"),
        (qp.offload_type != 0, "tag matching"),
        (qp.send_dbr_mode != 0, "send queues without a doorbell record"),
    ])?;
    let service = SERVICES.into_iter().find(|service| service.0 == qp.st);
    let (_, service) = service.ok_or(Refusal::bad_value("a QP's service type", qp.st))?;
    let receive_stride = (SEGMENT as u32) << qp.log_rq_stride;
    at_most("a receive's size", receive_stride, MAX_RECEIVE_WQE_BYTES)?;
    let receive_entries = match qp.rq_type {
        rq_type::OWN => size("the receive queue's size", qp.log_rq_size, MAX_QUEUE_ENTRIES)?,
        rq_type::SHARED | rq_type::NONE => 0,
        other => return Err(Refusal::bad_value("rq_type", other).into()),
    };
    let send_blocks = size("the send queue's size", qp.log_sq_size, MAX_QUEUE_ENTRIES)?;
    let send_blocks = if qp.no_sq { 0 } else { send_blocks };
    let bytes = receive_entries * receive_stride + send_blocks * BLOCK as u32;
    let buffer = Extent::new(request.wq_umem_offset, bytes.into());
    let command = CreateQp {
        owner: x.call.caller.process(),
        service,
        pd: qp.pd,
        send_cq: qp.cqn_snd,
        receive_cq: qp.cqn_rcv,
        srq: (qp.rq_type == rq_type::SHARED).then_some(qp.srqn_rmpn_xrqn),
        uar: x.uar(qp.uar_page),
        user_index: Some(qp.user_index),
        buffer: (bytes > 0).then(|| x.pages(request.wq_umem_id, buffer, false)).transpose()?,
        doorbell: x.doorbell(qp.dbr_umem_id, qp.dbr_addr)?,
        receive_entries,
        receive_stride,
        send_blocks,
        ece: Ece(request.ece),
        log_failed_streams: qp.log_num_dci_errored_streams,
        signature: qp.wq_signature,
        scatter_to_cqe: qp.cs_res != 0 && service != Service::Ud,
        scatter_responses: match qp.cs_req {
            0x11 => 32,
            0x22 => 64,
            _ => 0,
        },
        is_ethernet: x.is_ethernet(),
        blocks_own_multicast: qp.block_lb_mc,
    };
    let Created { number, slot } = x.execute(command)?;
    x.has_made((ObjectKind::Qp, number), Some(Tracked::Queue(ObjectKind::Qp, slot)))
}

pub fn query_qp(x: &mut Exchange, header: Header) -> Outcome<QpOut> {
    let (now, extras) = x.execute(QueryQp(header.number))?;
    let QpMakeup { context: made, send_cq, receive_cq, srq } =
        x.execute(InspectQp(header.number))?;
    let (set, alternate) = (now.attributes, now.attributes.alternate);
    let ads = |path, vhca_port_num, pkey_index, ack_timeout| Ads {
        vhca_port_num,
        pkey_index,
        ack_timeout,
        ..Ads::of(path, x.is_ethernet())
    };
    let context = Qpc {
        state: STATES.iter().position(|&state| state == now.state).unwrap_or(0) as u8,
        st: SERVICES.iter().find(|it| it.1 == made.service).map_or(0, |it| it.0),
        pm_state: MIGRATED,
        block_lb_mc: made.blocks_own_multicast,
        pd: made.pd,
        mtu: set.mtu.code(),
        log_msg_max: log(MAX_MESSAGE),
        log_rq_size: log(made.receive_ring.entries),
        log_rq_stride: log(made.receive_ring.stride / SEGMENT as u32),
        no_sq: made.send_ring.entries == 0,
        log_sq_size: log(made.send_ring.entries),
        user_index: made.user_index,
        remote_qpn: set.destination.0,
        primary: ads(&set.path, set.port, set.pkey_index, set.timeout),
        secondary: ads(&alternate.path, alternate.port, alternate.pkey_index, alternate.timeout),
        log_sra_max: extras.log_send_read_depth,
        log_rra_max: extras.log_receive_read_depth,
        retry_count: set.retry_count,
        rnr_retry: set.rnr_retry,
        min_rnr_nak: set.min_rnr_timer,
        next_send_psn: now.send_psn.0,
        next_rcv_psn: now.receive_psn.0,
        cqn_snd: send_cq,
        cqn_rcv: receive_cq,
        rre: set.access.contains(Access::REMOTE_READ),
        rwe: set.access.contains(Access::REMOTE_WRITE),
        rae: set.access.contains(Access::REMOTE_ATOMIC),
        q_key: set.qkey,
        rq_type: match (srq, made.receive_ring.entries) {
            (Some(_), _) => rq_type::SHARED,
            (None, 0) => rq_type::NONE,
            (None, _) => rq_type::OWN,
        },
        srqn_rmpn_xrqn: srq.unwrap_or(0),
        ..x.origin::<QpIn>().context
    };
    Ok(QpOut { ece: 0, context })
}

/// The two transitions that take no context.
pub fn leave_service(x: &mut Exchange, header: Header) -> Outcome<Done> {
    let transition = match header.opcode {
        opcode::TO_ERR_QP => Transition::ToError,
        _ => Transition::ToReset,
    };
    x.execute(ModifyQp { qpn: header.number, transition, changes: QpChanges::default() })?;
    Ok(Done {})
}

pub fn modify_qp(x: &mut Exchange, request: QpIn) -> Outcome<Numbered> {
    use optional::*;
    let (transition, required) = match request.opcode {
        opcode::RST2INIT_QP => {
            (Transition::ResetToInit, PORT | PKEY_INDEX | QKEY | READ | WRITE | ATOMIC)
        }
        opcode::INIT2INIT_QP => (Transition::InitToInit, 0),
        opcode::INIT2RTR_QP => (Transition::InitToRtr, PATH | RNR_TIMEOUT | RECEIVE_DEPTH),
        opcode::RTR2RTS_QP => {
            (Transition::RtrToRts, RETRY_COUNT | RNR_RETRY | ACK_TIMEOUT | SEND_DEPTH)
        }
        opcode::RTS2RTS_QP => (Transition::RtsToRts, 0),
        _ => (Transition::SqeToRts, 0),
    };
    let (qp, primary, is_ethernet) = (request.context, request.context.primary, x.is_ethernet());
    let has = |bit| (required | request.opt_param_mask) & bit != 0;
    let mut access = x.execute(QueryQp(request.qpn))?.0.attributes.access;
    for (bit, right, granted) in [
        (READ, Access::REMOTE_READ, qp.rre),
        (WRITE, Access::REMOTE_WRITE, qp.rwe),
        (ATOMIC, Access::REMOTE_ATOMIC, qp.rae),
    ] {
        if has(bit) {
            access.set(right, granted);
        }
    }
    let pkey_index = |index| at_most("pkey_index", index, capacity::PKEYS - 1).map(|()| index);
    let depth = |what, log| size(what, log, MAX_READ_DEPTH.into()).map(|_| log);
    let alternate = |ads: Ads| -> Outcome<_> {
        Ok(AlternatePath {
            path: ads.path(is_ethernet)?,
            port: x.check_port(ads.vhca_port_num)?,
            pkey_index: pkey_index(ads.pkey_index)?,
            timeout: ads.ack_timeout,
        })
    };
    let to_rtr = transition == Transition::InitToRtr;
    let mtu = || Mtu::from_code(qp.mtu).ok_or(Refusal::bad_value("mtu", qp.mtu));
    let changes = QpChanges {
        optional: request.opt_param_mask & transition.optional(),
        port: has(PORT).then(|| x.check_port(primary.vhca_port_num)).transpose()?,
        pkey_index: has(PKEY_INDEX).then(|| pkey_index(primary.pkey_index)).transpose()?,
        qkey: has(QKEY).then_some(qp.q_key),
        access: has(READ | WRITE | ATOMIC).then_some(access),
        path: has(PATH).then(|| primary.path(is_ethernet)).transpose()?,
        alternate: has(ALTERNATE_PATH).then(|| alternate(qp.secondary)).transpose()?,
        mtu: to_rtr.then(mtu).transpose()?,
        destination: to_rtr.then_some(Qpn(qp.remote_qpn)),
        receive_psn: to_rtr.then_some(Psn::new(qp.next_rcv_psn)),
        send_psn: (transition == Transition::RtrToRts).then_some(Psn::new(qp.next_send_psn)),
        timeout: has(ACK_TIMEOUT).then_some(primary.ack_timeout),
        retry_count: has(RETRY_COUNT).then_some(qp.retry_count),
        rnr_retry: has(RNR_RETRY).then_some(qp.rnr_retry),
        min_rnr_timer: has(RNR_TIMEOUT).then_some(qp.min_rnr_nak),
        log_send_read_depth: has(SEND_DEPTH)
            .then(|| depth("the depth of sent reads", qp.log_sra_max))
            .transpose()?,
        log_receive_read_depth: has(RECEIVE_DEPTH)
            .then(|| depth("the depth of served reads", qp.log_rra_max))
            .transpose()?,
        ..QpChanges::default()
    };
    x.execute(ModifyQp { qpn: request.qpn, transition, changes })?;
    Ok(Numbered::ZERO)
}

pub fn attach(x: &mut Exchange, request: MembershipIn) -> Outcome<Done> {
    let MembershipIn { qpn, multicast_gid: group } = request;
    let service = x.execute(InspectQp(qpn))?.context.service;
    if service != Service::Ud {
        return Err(Refusal::invalid(Cause::MulticastService(service)).into());
    }
    x.execute(ChangeMembership { qpn, group, attach: true })?;
    x.made.membership = Some((qpn, group));
    Ok(Done {})
}
