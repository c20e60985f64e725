//! The dynamically connected transport: any initiator (DCI) reaches any target (DCT).
//!
//! A target needs a responder for each initiator that is connected to it. An initiator has one
//! connection at a time and receives nothing, so its own idle receive half is lent for that. A
//! target thus never runs out of connections. That half is locked after the target's.

use crate::delivery::Arrived;
use crate::layout::qp::SharedDc;
use crate::layout::receive::{Connection, ReceiveHalf, ReceiveQueue};
use crate::migration::Way;
use crate::receive::Receiver;
use crate::{Notice, Pass};
use fauxband_transport::Busy;
use fauxband_transport::context::{Path, QpContext, Slot};
use fauxband_transport::fault::{Consequence, Fault};
use fauxband_transport::packet::{Payload, Reply, Request};
use fauxband_transport::responder::{Delivery, Failure, Undelivered};
use fauxband_wire::ib::Qpn;
use fauxband_wire::verbs::{AsyncEvent, ObjectKind, Status};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

impl Connection {
    pub fn target(&self) -> Option<Slot> {
        (self.qpn != Qpn(0)).then_some(self.slot)
    }
}

impl SharedDc {
    pub fn clear(&self) {
        self.failed_streams.iter().for_each(|entry| entry.store(0, SeqCst));
        self.key_violations.store(0, SeqCst);
        self.reports_key_violation.store(false, SeqCst);
    }

    fn replace_stream(&self, old: u32, new: u32) -> bool {
        let replace = |entry: &AtomicU32| entry.compare_exchange(old, new, SeqCst, SeqCst).is_ok();
        self.failed_streams.iter().any(replace)
    }

    pub fn has_failed(&self, stream: u16) -> bool {
        self.failed_streams.iter().any(|entry| entry.load(SeqCst) == u32::from(stream) + 1)
    }

    /// Returns whether fewer than `limit` streams have failed, with this one.
    pub fn fail_stream(&self, stream: u16, limit: u8) -> bool {
        let failed = || self.failed_streams.iter().filter(|entry| entry.load(SeqCst) != 0).count();
        (self.has_failed(stream) || self.replace_stream(0, u32::from(stream) + 1))
            && failed() < limit.into()
    }

    /// Returns whether it had failed.
    pub fn reset_stream(&self, stream: u16) -> bool {
        self.replace_stream(u32::from(stream) + 1, 0)
    }
}

/// Points a target's address vector back at the sender of a packet, for the reply.
#[cold]
pub fn face_initiator(target: &mut QpContext, way: Way<'_>, request: &Request) {
    let Way { source, path: theirs, .. } = way;
    target.attributes.destination = request.source;
    target.attributes.path = Path {
        dlid: source.lid(theirs.source_path_bits),
        service_level: theirs.service_level,
        source_path_bits: way.target.path_bits(theirs.dlid),
        global: theirs.global,
        dgid: source.gid(theirs.sgid_index).unwrap_or_default(),
        ..target.attributes.path
    };
}

impl Pass<'_> {
    /// A packet with another key gets no answer, like a datagram with another Q_Key.
    #[cold]
    pub(crate) fn check_access_key(
        &self,
        (slot, target): (Slot, &QpContext),
        request: &Request,
    ) -> Result<(), Fault> {
        let (got, expected) = (request.selector, target.dc.access_key);
        if got == expected {
            return Ok(());
        }
        let shared = &self.tables.qp(slot).dc;
        shared.key_violations.fetch_add(1, SeqCst);
        if shared.reports_key_violation.swap(false, SeqCst) {
            self.notify(Notice::Event(ObjectKind::Dct, slot, AsyncEvent::DcKeyViolation));
        }
        Err(Fault::DcKey { target: target.qpn, got, expected })
    }

    #[cold]
    pub(crate) fn receive_by_dc(
        &self,
        (slot, qp): (Slot, &QpContext),
        from: &QpContext,
        arrived @ (_, arrival, request): Arrived<'_>,
        payload: Payload<'_>,
    ) -> Result<Option<Reply>, Undelivered> {
        let Some((_, initiator)) = self.tables.find_qp(from.adapter, from.qpn) else {
            return Ok(None);
        };
        let mut half = self.lock(&initiator.receive.0).map_err(|Busy| Undelivered::Busy)?;
        let ReceiveHalf { queue, responder, .. } = &mut *half;
        let (before, expected) = (queue.connection, responder.expected_psn());
        let is_connected = before.is_open.get() && (before.slot, before.qpn) == (slot, qp.qpn);
        // An initiator's PSNs run on from target to target, which shows up a stale packet.
        let is_old = before.target().is_some() && request.psn.is_before(expected);
        if request.first && !is_old && !(is_connected && request.psn == expected) {
            self.disconnect(queue, Some((slot, qp)), Status::RemoteAborted)
                .map_err(|Busy| Undelivered::Busy)?;
            responder.start(request.psn);
            queue.commit(responder);
            queue.connection = Connection { slot, qpn: qp.qpn, is_open: true.into() };
        } else if !is_connected {
            return Ok(None);
        }
        let mut receiver = Receiver { pass: self, slot, qp, queue, arrived: Some(arrived) };
        let reply = receiver.run(responder, &Delivery { qp, arrival, request, payload });
        self.tables.qp(slot).tally.keep(responder.take_requests());
        reply
    }

    /// Ends an initiator's connection. A receive that it has claimed completes with `status`, unless
    /// it has an error of its own. `held` is the target whose lock the caller has, if any.
    #[cold]
    pub(crate) fn disconnect(
        &self,
        queue: &mut ReceiveQueue,
        held: Option<(Slot, &QpContext)>,
        status: Status,
    ) -> Result<(), Busy> {
        queue.connection.is_open = false.into();
        if !queue.holding.get() {
            return Ok(());
        }
        let Connection { slot, qpn, .. } = queue.connection;
        let shared = self.tables.qp(slot);
        let guard;
        let qp = match held {
            Some((held, context)) if held == slot => context,
            _ => {
                guard = self.lock(&shared.receive.0)?;
                &guard.context
            }
        };
        if shared.state().is_none() || qp.qpn != qpn {
            queue.forget_receive();
            return Ok(());
        }
        Receiver { pass: self, slot, qp, queue, arrived: None }.abort(status)
    }
}

impl Receiver<'_> {
    /// What would put another QP in error ends only this connection of a target.
    #[cold]
    pub(crate) fn fail_connection(&mut self, failure: Failure, fault: Fault) {
        let (pass, slot) = (self.pass, self.slot);
        self.queue.connection.is_open = false.into();
        match failure {
            Failure::Receive(status) => {
                self.queue.failure.set(status);
                pass.log(slot, self.qp, Consequence::ReceiveFailed(status), fault);
            }
            Failure::Event(event) => {
                pass.log(slot, self.qp, Consequence::RequestRefused, fault);
                pass.notify(Notice::Event(ObjectKind::Dct, slot, event));
            }
        }
        // If the CQ is held now, this is done when the initiator fails or connects again.
        _ = self.abort(Status::RemoteAborted);
    }

    fn abort(&mut self, status: Status) -> Result<(), Busy> {
        if self.queue.holding.get() {
            if self.queue.failure.get() == Status::Success {
                self.pass.log(
                    self.slot,
                    self.qp,
                    Consequence::ReceiveFailed(status),
                    Fault::Abandoned,
                );
            }
            self.finish_in_error(status)?;
        }
        self.queue.forget_receive();
        Ok(())
    }
}
