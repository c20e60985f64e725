//! The queries that give an object's whole context, which only a program's own commands ask for.

use super::{Command, Session, opcode};
use fauxband_transport::adapter::{CqSnapshot, Outcome};
use fauxband_transport::context::{QpContext, SrqContext};
use fauxband_transport::keys::KeyContext;
use fauxband_wire::ib::Key;
use fauxband_wire::verbs::ObjectKind;

pub struct QueryCq(pub u32);

impl Command for QueryCq {
    type Output = CqSnapshot;

    fn opcode(&self) -> u16 {
        opcode::QUERY_CQ
    }

    fn run(self, session: &mut Session<'_>) -> Outcome<CqSnapshot> {
        let slot = session.object((ObjectKind::Cq, self.0))?.slot;
        Ok(session.hardware.query_cq(slot))
    }
}

pub struct QueryMkey(pub Key);

impl Command for QueryMkey {
    type Output = KeyContext;

    fn opcode(&self) -> u16 {
        opcode::QUERY_MKEY
    }

    fn run(self, session: &mut Session<'_>) -> Outcome<KeyContext> {
        session.object((ObjectKind::Mr, self.0.index()))?;
        session.hardware.query_key(self.0)
    }
}

pub struct SrqMakeup {
    pub context: SrqContext,
    /// Of an XRC SRQ.
    pub cq: Option<u32>,
}

pub struct InspectSrq(pub u32);

impl Command for InspectSrq {
    type Output = SrqMakeup;

    fn opcode(&self) -> u16 {
        opcode::QUERY_RMP
    }

    fn run(self, session: &mut Session<'_>) -> Outcome<SrqMakeup> {
        let object = session.object((ObjectKind::Srq, self.0))?;
        let cq = object.uses.iter().find(|name| name.0 == ObjectKind::Cq).map(|name| name.1);
        let slot = object.slot;
        Ok(SrqMakeup { context: session.hardware.srq_context(slot), cq })
    }
}

/// What a QP was made with.
pub struct QpMakeup {
    pub context: QpContext,
    pub send_cq: u32,
    pub receive_cq: u32,
    pub srq: Option<u32>,
}

pub struct InspectQp(pub u32);

impl Command for InspectQp {
    type Output = QpMakeup;

    fn opcode(&self) -> u16 {
        opcode::QUERY_QP
    }

    fn run(self, session: &mut Session<'_>) -> Outcome<QpMakeup> {
        let object = session.object((ObjectKind::Qp, self.0))?;
        let (slot, uses) = (object.slot, object.uses.clone());
        let context = session.hardware.qp_context(slot);
        let used = |kind, slot| {
            let is_it = |name: &&_| session.usable(**name).is_ok_and(|used| used.slot == slot);
            uses.iter().filter(|name| name.0 == kind).find(is_it).map(|name| name.1)
        };
        Ok(QpMakeup {
            context,
            send_cq: used(ObjectKind::Cq, context.send_cq).unwrap_or(0),
            receive_cq: used(ObjectKind::Cq, context.receive_cq).unwrap_or(0),
            srq: used(ObjectKind::Srq, context.srq),
        })
    }
}
