//! Queue pairs.

use super::{Command, Object, Session};
use crate::Mlx5Format;
use crate::queues::{BLOCK, ETHERNET, RECEIVE_SIGNATURE, record};
use arrayvec::ArrayVec;
use fauxband_transport::adapter::*;
use fauxband_transport::context::{Location, Path, QpContext, Ring};
use fauxband_wire::ib::{Gid, Mtu, Psn, Qpn};
use fauxband_wire::memory::ProcessId;
use fauxband_wire::verbs::{Access, ObjectKind, QpState, Service};

/// Those below belong to the firmware and the kernel.
const FIRST_QPN: u32 = 0x48;

#[derive(Clone, Copy, Debug, Default)]
pub struct AlternatePath {
    pub path: Path,
    pub port: u8,
    pub pkey_index: u16,
    pub timeout: u8,
}

/// The part of a QP's context that the data path does not read.
#[derive(Clone, Copy, Debug, Default)]
pub struct QpExtras {
    pub log_send_read_depth: u8,
    pub log_receive_read_depth: u8,
    pub alternate: AlternatePath,
    /// 0 if it is in none.
    pub counter_set: u32,
}

pub struct CreateQp {
    pub owner: ProcessId,
    pub service: Service,
    pub pd: u32,
    pub send_cq: u32,
    pub receive_cq: u32,
    pub srq: Option<u32>,
    pub uar: Option<u32>,
    /// `None` if completions are to name the QP by its number alone.
    pub user_index: Option<u32>,
    /// The receive ring, then the send ring. `None` if both are empty.
    pub buffer: Option<QueuePages>,
    pub doorbell: QueuePages,
    pub receive_entries: u32,
    pub receive_stride: u32,
    pub send_blocks: u32,
    pub signature: bool,
    pub scatter_to_cqe: bool,
    /// `cs_req`: the longest response that may come inside its completion, if that has room.
    pub scatter_responses: u8,
    pub is_ethernet: bool,
    pub blocks_own_multicast: bool,
}

impl Command for CreateQp {
    type Output = Created;

    fn opcode(&self) -> u16 {
        0x500
    }

    fn run(self, session: &mut Session<'_>) -> Outcome<Created> {
        let (send_cq, receive_cq) =
            ((ObjectKind::Cq, self.send_cq), (ObjectKind::Cq, self.receive_cq));
        let srq = self.srq.map(|srq| (ObjectKind::Srq, srq));
        let pd = (ObjectKind::Pd, self.pd);
        session.object(pd)?;
        self.uar.map(|uar| session.object((ObjectKind::Uar, uar))).transpose()?;
        let number = session.free_number(ObjectKind::Qp, FIRST_QPN..capacity::QP_NUMBERS)?;

        let start = self.buffer.as_ref().map_or(Location::default(), |pages| pages.location);
        let receive_bytes = u64::from(self.receive_entries * self.receive_stride);
        let &mut Object { slot: receive_cq_slot, entry_size, .. } = session.object(receive_cq)?;
        let context = QpContext {
            format: Mlx5Format::TAG,
            format_flags: u8::from(self.signature) * RECEIVE_SIGNATURE
                + u8::from(self.is_ethernet) * ETHERNET,
            service: self.service,
            scatter_to_completion: if self.scatter_to_cqe { entry_size as u8 / 2 } else { 0 },
            scatter_responses: self
                .scatter_responses
                .min(session.object(send_cq)?.entry_size as u8 / 2),
            adapter: 0,
            qpn: Qpn(number),
            user_index: self.user_index.or(self.srq).unwrap_or(0),
            pd: self.pd,
            send_cq: session.object(send_cq)?.slot,
            receive_cq: receive_cq_slot,
            srq: srq.map(|srq| session.object(srq)).transpose()?.map_or(0, |srq| srq.slot),
            has_srq: srq.is_some(),
            blocks_own_multicast: self.blocks_own_multicast,
            receive_ring: Ring {
                start,
                entries: self.receive_entries,
                stride: self.receive_stride,
            },
            send_ring: Ring {
                start: start.plus(receive_bytes),
                entries: self.send_blocks,
                stride: BLOCK as u32,
            },
            doorbell: self.doorbell.location,
            ..QpContext::default()
        };
        session.hardware.clear_doorbell(context.doorbell, record::LENGTH as usize)?;
        let slot = session.hardware.create_qp(context, self.owner)?;
        let object = Object {
            slot,
            uses: [pd, send_cq, receive_cq].into_iter().chain(srq).collect(),
            pages: self.buffer.into_iter().chain([self.doorbell]).collect::<ArrayVec<_, 2>>(),
            qp: Some(Box::default()),
            ..Object::default()
        };
        session.insert((ObjectKind::Qp, number), object);
        Ok(Created { number, slot })
    }
}

/// The commands that change a QP's state, by their opcodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u16)]
pub enum Transition {
    ResetToInit = 0x502,
    InitToRtr = 0x503,
    RtrToRts = 0x504,
    RtsToRts = 0x505,
    SqeToRts = 0x506,
    ToError = 0x507,
    ToReset = 0x50a,
    SqdToRts = 0x50c,
    InitToInit = 0x50e,
}

impl Transition {
    const ALL: [Self; 9] = [
        Self::ResetToInit,
        Self::InitToRtr,
        Self::RtrToRts,
        Self::RtsToRts,
        Self::SqeToRts,
        Self::ToError,
        Self::ToReset,
        Self::SqdToRts,
        Self::InitToInit,
    ];

    pub fn between(from: QpState, to: QpState) -> Option<Self> {
        Self::ALL.into_iter().find(|transition| {
            let (needs, gives) = transition.states();
            gives == to && needs.is_none_or(|needs| needs == from)
        })
    }

    fn states(self) -> (Option<QpState>, QpState) {
        use QpState::*;
        match self {
            Self::ResetToInit => (Some(Reset), Init),
            Self::InitToInit => (Some(Init), Init),
            Self::InitToRtr => (Some(Init), Rtr),
            Self::RtrToRts => (Some(Rtr), Rts),
            Self::RtsToRts => (Some(Rts), Rts),
            Self::SqeToRts => (Some(Sqe), Rts),
            Self::SqdToRts => (Some(Sqd), Rts),
            Self::ToError => (None, Error),
            Self::ToReset => (None, Reset),
        }
    }
}

/// What a transition sets.
#[derive(Clone, Copy, Debug, Default)]
pub struct QpChanges {
    pub counter_set: Option<u32>,
    pub port: Option<u8>,
    pub pkey_index: Option<u16>,
    pub qkey: Option<u32>,
    pub access: Option<Access>,
    pub path: Option<Path>,
    pub alternate: Option<AlternatePath>,
    pub mtu: Option<Mtu>,
    pub destination: Option<Qpn>,
    pub send_psn: Option<Psn>,
    pub receive_psn: Option<Psn>,
    pub timeout: Option<u8>,
    pub retry_count: Option<u8>,
    pub rnr_retry: Option<u8>,
    pub min_rnr_timer: Option<u8>,
    pub log_send_read_depth: Option<u8>,
    pub log_receive_read_depth: Option<u8>,
}

pub struct ModifyQp {
    pub qpn: u32,
    pub transition: Transition,
    pub changes: QpChanges,
}

impl Command for ModifyQp {
    type Output = ();

    fn opcode(&self) -> u16 {
        self.transition as u16
    }

    fn run(self, session: &mut Session<'_>) -> Outcome<()> {
        let (mut qp, mut extras) = QueryQp(self.qpn).run(session)?;
        let from;
        (from, qp.state) = self.transition.states();
        if self.transition == Transition::ToReset {
            (qp.attributes, extras) = Default::default();
        }
        macro_rules! apply {
            ($target:expr => $($field:ident),*) => {
                $($target.$field = self.changes.$field.unwrap_or($target.$field);)*
            };
        }
        apply!(qp => send_psn, receive_psn);
        apply!(qp.attributes => port, pkey_index, qkey, access, path, mtu, destination);
        apply!(qp.attributes => timeout, retry_count, rnr_retry, min_rnr_timer);
        apply!(extras => alternate, log_send_read_depth, log_receive_read_depth, counter_set);
        qp.attributes.read_depth = 1 << extras.log_send_read_depth.min(7);
        session.check_counter_set(self.changes.counter_set)?;

        let name = (ObjectKind::Qp, self.qpn);
        let slot = session.object(name)?.slot;
        session.hardware.modify_qp(slot, from, &qp)?;
        session.object(name)?.qp = Some(extras.into());
        self.changes.counter_set.map_or(Ok(()), |set| session.bind_counter_set(self.qpn, set))
    }
}

/// `ATTACH_TO_MCG` or `DETACH_FROM_MCG`.
pub struct ChangeMembership {
    pub qpn: u32,
    pub group: Gid,
    pub attach: bool,
}

impl Command for ChangeMembership {
    type Output = ();

    fn opcode(&self) -> u16 {
        if self.attach { 0x806 } else { 0x807 }
    }

    fn run(self, session: &mut Session<'_>) -> Outcome<()> {
        let slot = session.object((ObjectKind::Qp, self.qpn))?.slot;
        if self.attach {
            session.hardware.attach(slot, self.group)?;
        } else if !session.hardware.detach(slot, self.group) {
            return Err(Refusal::invalid(Cause::NotAttached(self.group)).into());
        }
        Ok(())
    }
}

pub struct QueryQp(pub u32);

impl Command for QueryQp {
    type Output = (QpSnapshot, QpExtras);

    fn opcode(&self) -> u16 {
        0x50b
    }

    fn run(self, session: &mut Session<'_>) -> Outcome<Self::Output> {
        let object = session.object((ObjectKind::Qp, self.0))?;
        let (slot, extras) = (object.slot, object.qp.as_deref().copied().unwrap_or_default());
        Ok((session.hardware.query_qp(slot), extras))
    }
}
