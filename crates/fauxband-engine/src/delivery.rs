//! Carries a packet to the QP that it is for, and the reply back.

use crate::layout::receive::ReceiveHalf;
use crate::layout::send::Prediction;
use crate::migration::Way;
use crate::receive::Receiver;
use crate::{Notice, Pass};
use fauxband_link::{BadKey, Heading, Owner, Port, PortId, Trails, Violation};
use fauxband_shm::Guard;
use fauxband_transport::context::{Path, QpContext, Slot};
use fauxband_transport::fault::Fault;
use fauxband_transport::keys::Denial;
use fauxband_transport::migration::Migration;
use fauxband_transport::packet::{Arrival, Payload, Reply, Request};
use fauxband_transport::requester::Transmitted;
use fauxband_transport::responder::{Delivery, Undelivered};
use fauxband_transport::traffic::Traffic;
use fauxband_wire::ib::{Grh, Pkey};
use fauxband_wire::verbs::{AsyncEvent, ObjectKind, QpState, Service};

/// A packet as it leaves its port.
#[derive(Clone, Copy)]
pub struct Departure {
    pub trails: &'static Trails,
    pub port: PortId,
    pub heading: Heading,
}

/// A QP that a packet has reached, with its responder locked.
pub struct Destination {
    pub slot: Slot,
    pub half: Guard<'static, ReceiveHalf>,
    pub arrival: Arrival,
    pub port: PortId,
    pub pkey: Pkey,
    source: PortId,
    trails: &'static Trails,
}

impl Pass<'_> {
    #[inline(always)]
    pub(crate) fn depart(
        &self,
        slot: Slot,
        from: &QpContext,
        path: &Path,
        request: &Request,
    ) -> Result<Departure, Fault> {
        let (links, dlid) = (&self.tables.links, path.dlid);
        let port = self.tables.port(from.adapter, from.attributes.port);
        let port = port.ok_or(Fault::NoRoute(dlid))?;
        let heading = Heading {
            dlid,
            service_level: path.service_level,
            pkey: Some(links.port(port).pkey(from.attributes.pkey_index).unwrap_or_default()),
            payload: request.largest_payload(),
        };
        Ok(Departure { trails: &links.trails[slot as usize], port, heading })
    }

    /// A fault is why the packet was lost on the way.
    #[inline(always)]
    pub(crate) fn reach(
        &self,
        from: &Departure,
        path: &Path,
        request: &Request,
    ) -> Result<Destination, Denial> {
        let links = &self.tables.links;
        match links.follow(&from.trails.outward, self.engine.me, from.port, &from.heading) {
            Ok(port) => self.arrive(from, port, path, request),
            Err(loss) => Err(links.explain(loss, path.dlid).into()),
        }
    }

    #[inline(always)]
    pub(crate) fn arrive(
        &self,
        from: &Departure,
        at: PortId,
        path: &Path,
        request: &Request,
    ) -> Result<Destination, Denial> {
        let (tables, lid, qpn) = (self.tables, path.dlid, request.destination);
        let (source, port) = (tables.links.port(from.port), tables.links.port(at));
        let missing = Fault::NoSuchQp { lid, qpn };
        let Owner::Adapter(adapter) = port.owner() else { return Err(missing.into()) };
        let grh = if path.global.get() {
            Some(global_header(source, port, path, request)?)
        } else {
            None
        };
        let (slot, shared) = tables.find_qp(adapter, qpn).ok_or(missing)?;

        let mut half = self.lock(&shared.receive.0)?;
        let qp = &half.context;
        let state = shared.state().filter(|_| qp.qpn == qpn && qp.adapter == adapter);
        let state = state.ok_or(missing)?;
        // An XRC receive QP lives for as long as any process has it open.
        if tables.thread_of(shared.owner()).is_none() && qp.service != Service::XrcReceive {
            return Err(Fault::PeerGone { lid, qpn }.into());
        } else if !state.receives() {
            return Err(Fault::PeerState { lid, qpn, state }.into());
        } else if qp.service != request.service {
            return Err(Fault::PeerService { lid, qpn, service: qp.service.get() }.into());
        }
        if qp.attributes.migration != Migration::Migrated || qp.service == Service::Dct {
            self.adjust_path(slot, &mut half.context, Way { source, target: port, path }, request)?;
        }
        let qp = &half.context;
        if qp.attributes.port != port.number() {
            return Err(missing.into());
        }
        let mut arrival = Arrival {
            slid: source.lid(path.source_path_bits),
            service_level: path.service_level,
            path_bits: port.path_bits(lid),
            grh,
        };
        if port.is_ethernet() {
            crate::roce::arrive(port, qp, path, &mut arrival)?;
        }
        let got = from.heading.pkey.unwrap_or_default();
        let pkey = port.pkey(qp.attributes.pkey_index).unwrap_or_default();
        if !pkey.admits(got) {
            self.count_bad_key(Violation::Pkey, got.0.into(), (at, &arrival, request));
            return Err(Fault::Pkey { got, expected: pkey }.into());
        }
        if state == QpState::Rtr && qp.service != Service::Ud && !half.queue.established.get() {
            // A DCT stays in RTR, and each of its packets may start a connection.
            if qp.service == Service::Dct {
                self.check_access_key((slot, qp), request)?;
            } else {
                let event = AsyncEvent::CommunicationEstablished;
                self.notify(Notice::Event(ObjectKind::Qp, slot, event));
                half.queue.established = true.into();
            }
        }
        let (source, trails) = (from.port, from.trails);
        Ok(Destination { slot, half, arrival, port: at, pkey, source, trails })
    }

    /// For the QPs whose path a packet can change.
    #[cold]
    fn adjust_path(
        &self,
        slot: Slot,
        qp: &mut QpContext,
        way: Way<'_>,
        request: &Request,
    ) -> Result<(), Fault> {
        if qp.service == Service::Dct {
            crate::dc::face_initiator(qp, way, request);
        } else {
            self.hear_of_migration((slot, &qp.attributes), request.migrated, way)?;
            self.tables.qp(slot).catch_up(&mut qp.attributes);
        }
        Ok(())
    }

    /// Shows a reply's MigReq to a requester that has an alternate path.
    #[cold]
    fn hear_reply(&self, at: &Destination, from: &QpContext) -> Result<(), Fault> {
        let Some((slot, _)) = self.tables.find_qp(from.adapter, from.qpn) else { return Ok(()) };
        let (links, theirs) = (&self.tables.links, &at.half.context.attributes);
        let (source, target) = (links.port(at.port), links.port(at.source));
        let has_migrated = theirs.migration == Migration::Migrated;
        let way = Way { source, target, path: &theirs.path };
        self.hear_of_migration((slot, &from.attributes), has_migrated, way)
    }

    #[cold]
    pub(crate) fn count_bad_key(&self, kind: Violation, key: u32, arrived: Arrived<'_>) {
        let (port, &Arrival { slid, service_level, path_bits, .. }, request) = arrived;
        let own = self.tables.links.port(port);
        if own.count_violation(kind) {
            let source = (slid, request.source);
            let destination = (own.lid(path_bits), request.destination);
            let bad = BadKey { port, kind, key, service_level, source, destination };
            self.notify(Notice::BadKey(bad));
        }
    }

    #[inline(always)]
    pub(crate) fn way_back(at: &Destination, payload: u32) -> Heading {
        let Path { dlid, service_level, .. } = at.half.context.attributes.path;
        Heading { dlid, service_level, pkey: Some(at.pkey), payload }
    }

    /// Replies go where the responder is connected to, which need not be where a request is from.
    #[inline(always)]
    pub(crate) fn check_way_back(
        &self,
        at: &Destination,
        from: &QpContext,
        payload: u32,
    ) -> Result<(), Fault> {
        let (links, attributes) = (&self.tables.links, &at.half.context.attributes);
        let (lid, qpn) = (attributes.path.dlid, attributes.destination);
        let heading = Self::way_back(at, payload);
        match links.follow(&at.trails.homeward, self.engine.me, at.port, &heading) {
            Ok(port) if port == at.source && qpn == from.qpn => {}
            Err(loss) if links.port(at.source).has_lid(lid) => {
                return Err(links.explain(loss, lid));
            }
            _ => return Err(Fault::AnswerAstray { lid, qpn }),
        }
        if attributes.path.global.get() {
            check_gid(links.port(at.source), &attributes.path)?;
        }
        if from.attributes.migration != Migration::Migrated {
            self.hear_reply(at, from)?;
        }
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn count_outward(&self, from: &Departure, traffic: Traffic) {
        self.tables.links.charge(&from.trails.outward, from.port, &from.heading, traffic);
    }

    #[inline(always)]
    pub(crate) fn count_homeward(&self, at: &Destination, payload: u32, traffic: Traffic) {
        let heading = Self::way_back(at, payload);
        self.tables.links.charge(&at.trails.homeward, at.port, &heading, traffic);
    }

    /// A fault is why the packet or its reply was lost.
    #[inline]
    pub(crate) fn deliver(
        &self,
        (slot, from): (Slot, &QpContext),
        path: &Path,
        request: &Request,
        payload: Payload<'_>,
        prediction: &mut Prediction,
    ) -> Result<Transmitted, Fault> {
        let generation = self.tables.links.generation();
        let departure = self.depart(slot, from, path, request)?;
        let outcome = match self.reach(&departure, path, request) {
            Ok(mut at) => self.respond(&mut at, from, request, payload).inspect(|outcome| {
                if let (Transmitted::Answered(_), Service::Rc) = (outcome, request.service) {
                    *prediction = self.predict(from, (&departure, &at), generation);
                }
            }),
            Err(Denial::Busy) => Ok(Transmitted::Busy),
            Err(Denial::Fault(fault)) => Err(fault),
        };
        if !matches!(outcome, Ok(Transmitted::Busy | Transmitted::BadPayload)) {
            self.count_outward(&departure, Traffic::of_request(request, path.global.get()));
        }
        outcome
    }

    #[inline(always)]
    pub(crate) fn run_responder(
        &self,
        at: &mut Destination,
        from: &QpContext,
        request: &Request,
        payload: Payload<'_>,
    ) -> Result<Option<Reply>, Undelivered> {
        let (slot, half, arrival) = (at.slot, &mut *at.half, &at.arrival);
        let arrived = (at.port, arrival, request);
        match half.context.service.get() {
            Service::XrcReceive => self.receive_by_xrc(slot, half, arrived, payload),
            Service::Dct => self.receive_by_dc((slot, &half.context), from, arrived, payload),
            _ => {
                let ReceiveHalf { queue, responder, context: qp } = half;
                let mut receiver = Receiver { pass: self, slot, qp, queue, arrived: Some(arrived) };
                receiver.run(responder, &Delivery { qp, arrival, request, payload })
            }
        }
    }

    #[inline(always)]
    pub(crate) fn respond(
        &self,
        at: &mut Destination,
        from: &QpContext,
        request: &Request,
        payload: Payload<'_>,
    ) -> Result<Transmitted, Fault> {
        let global = at.half.context.attributes.path.global;
        match self.run_responder(at, from, request, payload) {
            Ok(None) => Ok(Transmitted::Sent),
            Ok(Some(reply)) => {
                let way_back = self.check_way_back(at, from, reply.largest_payload());
                self.count_homeward(
                    at,
                    reply.largest_payload(),
                    Traffic::of_reply(&reply, global.get()),
                );
                way_back.map(|()| Transmitted::Answered(reply))
            }
            Err(Undelivered::Busy) => Ok(Transmitted::Busy),
            Err(Undelivered::BadPayload) => Ok(Transmitted::BadPayload),
            Err(Undelivered::Gone) => {
                let lid = self.tables.links.port(at.port).lid(at.arrival.path_bits);
                Err(Fault::PeerGone { lid, qpn: request.destination })
            }
        }
    }
}

/// A packet, and the port at which it came in.
pub type Arrived<'a> = (PortId, &'a Arrival, &'a Request);

#[cold]
fn check_gid(port: &Port, path: &Path) -> Result<(), Fault> {
    let is_for_group = path.dlid.multicast_index().is_some();
    if is_for_group || port.gid_index(path.dgid).is_some() {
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
