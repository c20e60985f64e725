//! Carries a packet to the QP that it is for, and the reply back.

use crate::receive::{ReceiveHalf, Receiver};
use crate::{Notice, Pass};
use fauxband_link::Port;
use fauxband_shm::Guard;
use fauxband_transport::adapter::capacity;
use fauxband_transport::context::{Path, QpContext, Slot};
use fauxband_transport::fault::Fault;
use fauxband_transport::keys::Denial;
use fauxband_transport::packet::{Arrival, Payload, Request};
use fauxband_transport::requester::Transmitted;
use fauxband_transport::responder::{Delivery, Undelivered};
use fauxband_wire::ib::Grh;
use fauxband_wire::verbs::{AsyncEvent, ObjectKind, QpState, Service};

/// A QP that a packet has reached, with its responder locked.
pub struct Destination {
    pub slot: Slot,
    pub half: Guard<'static, ReceiveHalf>,
    pub arrival: Arrival,
    port: &'static Port,
    source: &'static Port,
}

impl Pass<'_> {
    /// A fault is why the packet was lost on the way.
    #[inline(always)]
    pub(crate) fn reach(
        &self,
        from: &QpContext,
        path: &Path,
        request: &Request,
    ) -> Result<Destination, Denial> {
        let (tables, lid, qpn) = (self.tables, path.dlid, request.destination);
        let source = tables.port(from.adapter, from.attributes.port).ok_or(Fault::NoRoute(lid))?;
        let (adapter, port) = tables.links.route(source, lid).ok_or(Fault::NoRoute(lid))?;
        let grh =
            if path.global { Some(global_header(source, port, path, request)?) } else { None };
        let (slot, shared) = tables.find_qp(adapter, qpn).ok_or(Fault::NoSuchQp { lid, qpn })?;

        let mut half = self.lock(&shared.receive.0)?;
        let qp = &half.context;
        let state = shared.state().filter(|_| qp.qpn == qpn && qp.adapter == adapter);
        let state = state.ok_or(Fault::NoSuchQp { lid, qpn })?;
        if tables.thread_of(shared.owner()).is_none() {
            return Err(Fault::PeerGone { lid, qpn }.into());
        } else if !state.receives() {
            return Err(Fault::PeerState { lid, qpn, state }.into());
        } else if qp.service != request.service {
            return Err(Fault::PeerService { lid, qpn, service: qp.service }.into());
        }
        let got = source.pkey(from.attributes.pkey_index).unwrap_or_default();
        let expected = port.pkey(qp.attributes.pkey_index).unwrap_or_default();
        if !expected.admits(got) {
            port.count_bad_pkey();
            return Err(Fault::Pkey { got, expected }.into());
        }
        if state == QpState::Rtr && qp.service != Service::Ud && !half.queue.established {
            self.notify(Notice::Event(ObjectKind::Qp, slot, AsyncEvent::CommunicationEstablished));
            half.queue.established = true;
        }
        let arrival =
            Arrival { slid: source.lid(), service_level: path.service_level, path_bits: 0, grh };
        Ok(Destination { slot, half, arrival, port, source })
    }

    /// Replies go where the responder is connected to, which need not be where a request is from.
    #[inline(always)]
    pub(crate) fn check_way_back(&self, at: &Destination, from: &QpContext) -> Result<(), Fault> {
        let attributes = &at.half.context.attributes;
        let (lid, qpn) = (attributes.path.dlid, attributes.destination);
        let reached = self.tables.links.route(at.port, lid);
        if qpn != from.qpn || !reached.is_some_and(|(_, port)| std::ptr::eq(port, at.source)) {
            return Err(Fault::AnswerAstray { lid, qpn });
        }
        if attributes.path.global {
            check_gid(at.source, &attributes.path)?;
        }
        Ok(())
    }

    /// A fault is why the packet or its reply was lost.
    #[inline]
    pub(crate) fn deliver(
        &self,
        from: &QpContext,
        path: &Path,
        request: &Request,
        payload: Payload<'_>,
    ) -> Result<Transmitted, Fault> {
        let mut at = match self.reach(from, path, request) {
            Ok(destination) => destination,
            Err(Denial::Busy) => return Ok(Transmitted::Busy),
            Err(Denial::Fault(fault)) => return Err(fault),
        };
        let ReceiveHalf { queue, responder, context: qp } = &mut *at.half;
        let mut receiver = Receiver { pass: self, slot: at.slot, qp, queue, port: Some(at.port) };
        let delivery = Delivery { qp, arrival: &at.arrival, request, payload };
        match responder.receive(&delivery, &mut receiver) {
            Ok(None) => Ok(Transmitted::Sent),
            Ok(Some(reply)) => {
                self.check_way_back(&at, from).map(|()| Transmitted::Answered(reply))
            }
            Err(Undelivered::Busy) => Ok(Transmitted::Busy),
            Err(Undelivered::BadPayload) => Ok(Transmitted::BadPayload),
            Err(Undelivered::Gone) => {
                Err(Fault::PeerGone { lid: path.dlid, qpn: request.destination })
            }
        }
    }
}

#[cold]
fn check_gid(port: &Port, path: &Path) -> Result<(), Fault> {
    let has_it = (0..capacity::GIDS).any(|index| port.gid(index) == Some(path.dgid));
    if has_it && path.dgid.is_assigned() {
        return Ok(());
    }
    Err(Fault::NoSuchGid { lid: path.dlid, gid: path.dgid })
}

#[cold]
fn global_header(
    source: &Port,
    target: &Port,
    path: &Path,
    request: &Request,
) -> Result<Grh, Fault> {
    /// The BTH, the DETH and the ICRC.
    const OTHER_BYTES: u32 = 12 + 8 + 4;
    const IMMEDIATE_BYTES: u32 = 4;
    use fauxband_transport::packet::{Operation, Trailer};

    let sgid = source.gid(path.sgid_index).filter(|gid| gid.is_assigned());
    let sgid = sgid.ok_or(Fault::NoSourceGid(path.sgid_index))?;
    check_gid(target, path)?;
    let has_immediate = matches!(request.operation, Operation::Send(Trailer::Immediate(_)));
    let length = request.length.next_multiple_of(4)
        + OTHER_BYTES
        + IMMEDIATE_BYTES * u32::from(has_immediate);
    let first_word = Grh::VERSION << 28 | u32::from(path.traffic_class) << 20 | path.flow_label;
    Ok(Grh {
        version_class_flow: first_word.into(),
        payload_length: (length as u16).into(),
        next_header: Grh::NEXT_HEADER_BTH,
        hop_limit: path.hop_limit,
        source: sgid,
        destination: path.dgid,
    })
}
