//! Making a connection: REQ, REP and RTU (12.9).

use super::address::Address;
use super::channels::{Unread, event, event_with};
use super::id::{Id, Key, State, Terms, first_psn};
use super::route::service_of;
use super::{ConnectionManager, RECEIPT_TIMEOUT, RESPONSE_TIMEOUT, RETRIES, message};
use fauxband_fabric::Subnet;
use fauxband_link::PortId;
use fauxband_transport::adapter::{Cause, Refusal};
use fauxband_wire::bits::Field;
use fauxband_wire::ib::{Gid, Guid, Lid};
use fauxband_wire::layout::read_any_length;
use fauxband_wire::mad::administration::{PathRecord, selector};
use fauxband_wire::mad::communication::*;
use fauxband_wire::mad::{Mad, Peer};
use fauxband_wire::ucma::{Connect, ConnectionParameters, Ece, EventKind, EventResponse};
use fauxband_wire::verbs::Service;
use std::net::{IpAddr, SocketAddr};

const RC: u8 = 0;
const UC: u8 = 1;
const MOST_RETRIES: u8 = 7;
/// The adapter's own time to send an ACK, as a power.
const ACK_DELAY: u8 = 16;
const IP_HEADER: usize = IpHeader::BITS / 8;

/// `header` and then the program's private data, in a field of `N` bytes.
pub fn private_data<const N: usize>(header: &[u8], data: &[u8]) -> Result<[u8; N], Refusal> {
    let (asked, limit) = (data.len() as u64, (N - header.len()) as u64);
    if asked > limit {
        return Err(Refusal::invalid(Cause::OverLimit {
            what: "the private data's length",
            asked,
            limit,
        }));
    }
    Ok(read_any_length(&[header, data].concat()))
}

pub fn given_data(parameters: &ConnectionParameters) -> &[u8] {
    &parameters.private_data[..parameters.private_data_len.into()]
}

/// A program gets the whole field, however much of it the peer filled.
pub fn carrying(data: &[u8]) -> ConnectionParameters {
    let (private_data, private_data_len) = (read_any_length(data), data.len() as u8);
    ConnectionParameters { private_data, private_data_len, ..Default::default() }
}

/// Empty between InfiniBand addresses.
pub fn ip_header(id: &Id) -> Vec<u8> {
    let (Address::Ip(from), Address::Ip(to)) = (id.source, id.destination) else {
        return Vec::new();
    };
    let field = |address: IpAddr| match address {
        IpAddr::V4(address) => Gid::new(0, Guid(address.to_bits().into())),
        IpAddr::V6(address) => Gid(address.octets()),
    };
    let (source, destination, source_port) = (field(from.ip()), field(to.ip()), from.port());
    let (ip_version, mut bytes) = (if from.is_ipv4() { 4 } else { 6 }, vec![0; IP_HEADER]);
    IpHeader { ip_version, source_port, source, destination, ..Field::ZERO }.encode(&mut bytes);
    bytes
}

/// The receiver's address and the sender's.
fn addresses_in(private_data: &[u8], port: u16) -> Option<[Address; 2]> {
    let header = IpHeader::decode(private_data);
    let address = |field: Gid| match (header.version, header.ip_version) {
        (0, 4) => Some(IpAddr::from((field.guid().0 as u32).to_be_bytes())),
        (0, 6) => Some(IpAddr::from(field.0)),
        _ => None,
    };
    let ends =
        [(address(header.destination)?, port), (address(header.source)?, header.source_port)];
    Some(ends.map(|end| Address::Ip(SocketAddr::from(end))))
}

/// A request of either kind, as far as finding its listener goes.
pub struct Caller<'a> {
    pub port: PortId,
    pub from: &'a Peer,
    pub service_id: u64,
    pub service: Service,
    pub path: PathRecord,
    pub private_data: &'a [u8],
    pub terms: Terms,
}

pub enum Admission<'a> {
    /// With the listener, and the program's part of the private data.
    New(Key, Key, &'a [u8]),
    NoListener,
    /// The caller will try again.
    Busy,
}

impl ConnectionManager {
    pub(super) fn connect(
        &mut self,
        subnet: &Subnet,
        key: Key,
        command: &Connect,
    ) -> Result<(), Refusal> {
        let (id, given) = (self.id(key), &command.conn_param);
        id.require(&[State::RouteResolved])?;
        if id.service == Service::Ud {
            return self.look_up(key, given);
        }
        let (port, path) = (id.device()?, id.path.unwrap_or_default());
        let lid = |lid| if subnet.is_ethernet() { Lid::PERMISSIVE } else { lid };
        let ack_timeout = (path.life + 1).clamp(ACK_DELAY + 1, 31);
        let request = Request {
            local_id: key,
            vendor_id: command.ece.vendor_id,
            service_id: service_of(id),
            guid: subnet.links.port(port).node_guid(),
            qpn: given.qp_num,
            responder_resources: given.responder_resources,
            initiator_depth: given.initiator_depth,
            remote_timeout: RESPONSE_TIMEOUT,
            local_timeout: RESPONSE_TIMEOUT,
            transport: if id.service == Service::Uc { UC } else { RC },
            flow_control: given.flow_control != 0,
            psn: first_psn(key),
            retry_count: given.retry_count.min(MOST_RETRIES),
            rnr_retry: given.rnr_retry_count.min(MOST_RETRIES),
            pkey: path.pkey,
            mtu: path.mtu,
            cm_retries: RETRIES,
            has_srq: given.srq != 0,
            primary: RequestPath {
                local_lid: lid(path.slid),
                remote_lid: lid(path.dlid),
                local_gid: path.sgid,
                remote_gid: path.dgid,
                flow_label: path.flow_label,
                rate: path.rate,
                traffic_class: path.traffic_class,
                hop_limit: path.hop_limit,
                service_level: path.service_level,
                is_subnet_local: path.hop_limit <= 1,
                ack_timeout,
                ..Field::ZERO
            },
            private_data: private_data(&ip_header(id), given_data(given))?,
            ..Field::ZERO
        };
        let Request { responder_resources, retry_count, .. } = request;
        let transaction = key.into();
        id.terms = Some(Terms {
            transaction,
            responder_resources,
            retry_count,
            ack_timeout,
            ..Terms::default()
        });
        let mad = message(attribute::REQUEST, transaction, command.ece.attr_mod, request);
        self.id(key).qpn = given.qp_num;
        self.send_until_answered(key, State::RequestSent, mad);
        Ok(())
    }

    /// Makes the passive side's ID.
    pub(super) fn admit<'a>(&mut self, subnet: &Subnet, caller: &Caller<'a>) -> Admission<'a> {
        let &Caller { port, from, service_id, service, path, private_data, terms } = caller;
        let by_ip = addresses_in(private_data, service_id as u16);
        let native =
            |gid| Address::Ib { pkey: path.pkey, gid, service: service_id, mask: u64::MAX };
        let addresses = |listener: &Id| match (listener.source, by_ip) {
            _ if listener.service != service || listener.port.is_some_and(|own| own != port) => {
                None
            }
            (Address::Ib { .. }, _) => Some(([native(path.sgid), native(path.dgid)], private_data)),
            (own, Some(ends))
                if own.is_any()
                    && (!listener.is_family_only() || own.family() == ends[0].family()) =>
            {
                Some((ends, &private_data[IP_HEADER..]))
            }
            (own, Some(ends)) => {
                (own.host() == ends[0].host()).then_some((ends, &private_data[IP_HEADER..]))
            }
            (_, None) => None,
        };
        let listeners =
            subnet.host_of(port).into_iter().flat_map(|host| self.listeners(host, service_id));
        let Some((listener, ([source, destination], data))) =
            { listeners }.find_map(|(key, listener)| Some((key, addresses(listener)?)))
        else {
            return Admission::NoListener;
        };
        let parent = self.id(listener);
        let child = Id {
            creator: parent.creator,
            options: parent.options,
            source,
            destination,
            port: Some(port),
            gid_index: from.global.map_or(0, |global| global.gid_index),
            destination_gid: path.dgid,
            path: Some(path),
            peer: *from,
            terms: Some(terms),
            ..Id::new(parent.channel, parent.host, parent.space, service)
        };
        let Some(Ok(key)) = (parent.backlog > 0).then(|| self.add(child)) else {
            return Admission::Busy;
        };
        self.id(listener).backlog -= 1;
        self.accepted.insert((port, from.lid, terms.remote_id), key);
        Admission::New(key, listener, data)
    }

    pub(super) fn announce(&mut self, key: Key, listener: Key, event: EventResponse) {
        let response =
            EventResponse { uid: self.id(listener).uid, id: self.id(key).handle, ..event };
        self.queue(Unread { owner: listener, subject: Some(key), response });
    }

    /// A request comes again when its answer is slow, or was lost.
    fn take_repeated_request(&mut self, key: Key, request: &Request, transaction: u64) {
        let (local_id, remote_id, id) = (key, request.local_id, self.id(key));
        let receipt = Receipt {
            local_id,
            remote_id,
            about: about::REQUEST,
            timeout: RECEIPT_TIMEOUT,
            ..Field::ZERO
        };
        match (id.state, id.repeat.as_ref().map(|repeat| repeat.mad)) {
            (State::RequestReceived, _) => {
                self.send(key, message(attribute::RECEIPT, transaction, 0, receipt))
            }
            (State::ReplySent, Some(reply)) => self.send(key, reply),
            _ => {}
        }
    }

    pub(super) fn take_request(&mut self, subnet: &Subnet, port: PortId, from: &Peer, mad: &Mad) {
        let (request, transaction) = (Request::decode(&mad.body), mad.header.transaction.get());
        if let Some(&key) = self.accepted.get(&(port, from.lid, request.local_id)) {
            return self.take_repeated_request(key, &request, transaction);
        }
        let (theirs, lid) =
            (request.primary, |lid| if subnet.is_ethernet() { Lid(0) } else { lid });
        let path = PathRecord {
            service_high: (request.service_id >> 32) as u32,
            service_low: request.service_id as u32,
            sgid: theirs.remote_gid,
            dgid: theirs.local_gid,
            slid: lid(theirs.remote_lid),
            dlid: lid(theirs.local_lid),
            flow_label: theirs.flow_label,
            hop_limit: theirs.hop_limit,
            traffic_class: theirs.traffic_class,
            reversible: true,
            pkey: request.pkey,
            service_level: theirs.service_level,
            mtu_selector: selector::EXACTLY,
            mtu: request.mtu,
            rate_selector: selector::EXACTLY,
            rate: theirs.rate,
            life_selector: selector::EXACTLY,
            life: theirs.ack_timeout.saturating_sub(1),
            ..Field::ZERO
        };
        // What one side initiates, the other responds to.
        let terms = Terms {
            remote_id: request.local_id,
            transaction,
            remote_qpn: request.qpn,
            send_psn: request.psn,
            responder_resources: request.initiator_depth,
            initiator_depth: request.responder_resources,
            retry_count: request.retry_count,
            rnr_retry: request.rnr_retry,
            ack_timeout: theirs.ack_timeout,
        };
        let service = if request.transport == UC { Service::Uc } else { Service::Rc };
        let (service_id, private_data) = (request.service_id, &request.private_data[..]);
        let caller = Caller { port, from, service_id, service, path, private_data, terms };
        let reason = match (request.transport <= UC).then(|| self.admit(subnet, &caller)) {
            None => reject::BAD_TRANSPORT,
            Some(Admission::NoListener) => reject::NO_SUCH_SERVICE,
            Some(Admission::Busy) => return,
            Some(Admission::New(key, listener, data)) => {
                self.id(key).state = State::RequestReceived;
                let parameters = ConnectionParameters {
                    srq: request.has_srq.into(),
                    flow_control: request.flow_control.into(),
                    retry_count: terms.retry_count,
                    ..offered(&terms, data)
                };
                let ece = Ece { vendor_id: request.vendor_id, attr_mod: mad.header.modifier.get() };
                let event = event_with(EventKind::ConnectRequest, 0, parameters);
                return self.announce(key, listener, EventResponse { ece, ..event });
            }
        };
        let refusal =
            Reject { remote_id: request.local_id, about: about::REQUEST, reason, ..Field::ZERO };
        self.answer(port, from, message(attribute::REJECT, transaction, 0, refusal));
    }

    pub(super) fn take_receipt(&mut self, port: PortId, from: &Peer, mad: &Mad) {
        let receipt = Receipt::decode(&mad.body);
        if let Some((key, State::RequestSent | State::ReplySent)) =
            self.addressee(port, from, receipt.remote_id)
        {
            let patience = self.patience(key, receipt.timeout);
            self.start_timer(key, patience);
        }
    }

    /// With no parameters, it is the active side's last step.
    pub(super) fn accept(
        &mut self,
        subnet: &Subnet,
        key: Key,
        uid: u64,
        command: &Connect,
    ) -> Result<(), Refusal> {
        let (id, given) = (self.id(key), &command.conn_param);
        let terms = id.terms.unwrap_or_default();
        match (id.state, given.valid != 0) {
            (State::ReplyReceived, false) => {
                self.enter(key, State::Established);
                self.send_ready(key);
                return Ok(());
            }
            (State::LookupReceived, true) => {
                self.answer_lookup(key, lookup_status::SUCCESS, given)?
            }
            (State::RequestReceived, true) => {
                let [_, vendor_high, vendor_middle, vendor_low] =
                    command.ece.vendor_id.to_be_bytes();
                let reply = Reply {
                    local_id: key,
                    remote_id: terms.remote_id,
                    qpn: given.qp_num,
                    psn: first_psn(key),
                    vendor_high,
                    vendor_middle,
                    vendor_low,
                    responder_resources: given.responder_resources,
                    initiator_depth: given.initiator_depth,
                    ack_delay: ACK_DELAY,
                    flow_control: given.flow_control != 0,
                    rnr_retry: given.rnr_retry_count.min(MOST_RETRIES),
                    has_srq: given.srq != 0,
                    guid: subnet.links.port(id.device()?).node_guid(),
                    private_data: private_data(&[], given_data(given))?,
                    ..Field::ZERO
                };
                let Reply { responder_resources, initiator_depth, .. } = reply;
                id.terms = Some(Terms { responder_resources, initiator_depth, ..terms });
                let mad = message(attribute::REPLY, terms.transaction, command.ece.attr_mod, reply);
                self.id(key).qpn = given.qp_num;
                self.send_until_answered(key, State::ReplySent, mad);
            }
            _ => return Err(id.wrong_state()),
        }
        self.id(key).uid = uid;
        Ok(())
    }

    fn send_ready(&mut self, key: Key) {
        let Terms { remote_id, transaction, .. } = self.id(key).terms.unwrap_or_default();
        self.send(key, message(attribute::READY, transaction, 0, Ids { local_id: key, remote_id }));
    }

    pub(super) fn take_reply(&mut self, port: PortId, from: &Peer, mad: &Mad) {
        let reply = Reply::decode(&mad.body);
        let key = match self.addressee(port, from, reply.remote_id) {
            Some((key, State::RequestSent)) => key,
            Some((key, State::Established)) => return self.send_ready(key),
            _ => return,
        };
        self.enter(key, State::ReplyReceived);
        let terms = self.id(key).terms.get_or_insert_default();
        *terms = Terms {
            remote_id: reply.local_id,
            remote_qpn: reply.qpn,
            send_psn: reply.psn,
            responder_resources: reply.initiator_depth,
            initiator_depth: reply.responder_resources,
            rnr_retry: reply.rnr_retry,
            ..*terms
        };
        let (srq, flow_control) = (reply.has_srq.into(), reply.flow_control.into());
        let parameters =
            ConnectionParameters { srq, flow_control, ..offered(terms, &reply.private_data) };
        let vendor_id =
            u32::from_be_bytes([0, reply.vendor_high, reply.vendor_middle, reply.vendor_low]);
        let ece = Ece { vendor_id, attr_mod: mad.header.modifier.get() };
        self.raise(
            key,
            EventResponse { ece, ..event_with(EventKind::ConnectResponse, 0, parameters) },
        );
    }

    pub(super) fn take_ready(&mut self, port: PortId, from: &Peer, mad: &Mad) {
        if let Some((key, State::ReplySent)) =
            self.addressee(port, from, Ids::decode(&mad.body).remote_id)
        {
            self.establish(key);
        }
    }

    pub(super) fn establish(&mut self, key: Key) {
        self.enter(key, State::Established);
        self.raise(key, event(EventKind::Established, 0));
    }
}

/// What an event says of the peer's request or reply.
fn offered(terms: &Terms, data: &[u8]) -> ConnectionParameters {
    ConnectionParameters {
        qp_num: terms.remote_qpn,
        responder_resources: terms.responder_resources,
        initiator_depth: terms.initiator_depth,
        rnr_retry_count: terms.rnr_retry,
        ..carrying(data)
    }
}
