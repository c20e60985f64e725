//! Checks work requests and cuts them into packets.

use super::{Environment, Halt, Requester, Scratch, Transmitted, halt};
use crate::Busy;
use crate::context::QpContext;
use crate::fault::Fault;
use crate::keys::{self, Domain};
use crate::migration::Migration;
use crate::packet::{Atomic, Operation, Payload, Remote, Request, Trailer};
use crate::work::{MAX_MESSAGE, Verb, WorkRequest};
use fauxband_wire::memory::Extent;
use fauxband_wire::verbs::{Access, Service, Status};

/// The most unacknowledged packets. With the longest message it stays within the PSN space.
const WINDOW: u32 = 1 << 22;
/// A Q_Key with this bit in a request means the QP's own (10.2.5).
const USE_OWN_QKEY: u32 = 1 << 31;

impl Requester {
    /// Carries out the current request, or sends its next packet.
    #[inline]
    pub(super) fn issue(
        &mut self,
        qp: &QpContext,
        posted: u16,
        scratch: &mut Scratch,
        env: &mut impl Environment,
    ) -> Result<(), Halt> {
        let in_flight = self.next_psn.since(self.unacknowledged);
        let follows_read = self.expects_response.get() && in_flight > 0;
        let is_deep = follows_read && self.reads_in_flight >= qp.attributes.read_depth;
        if in_flight >= WINDOW || is_deep {
            return Err(Halt::Later);
        }
        scratch.load(self.current.index, env).map_err(|Busy| Halt::Busy)?;
        let Scratch { request, resolved, fault, .. } = scratch;
        if qp.service == Service::Dci && fault.is_none() {
            self.take_turn(request, env)?;
        }
        let total = check(qp, request, *fault, posted.wrapping_sub(self.current.index))?;
        let pipelined = matches!(request.verb, Verb::Send(_) | Verb::Write(..));
        let is_read = matches!(request.verb, Verb::Read(_));
        let must_be_oldest = if follows_read { !is_read } else { !pipelined };
        if must_be_oldest && self.current.index != self.oldest.index {
            return Err(Halt::Later);
        }
        let mtu = qp.attributes.mtu;
        let offset =
            self.next_psn.since(self.current.psn).saturating_mul(mtu.get().bytes()).min(total);
        let operation = match request.verb {
            Verb::Send(trailer) => Operation::Send(trailer),
            Verb::Write(remote, immediate) => Operation::Write { remote, total, immediate },
            Verb::Read(Remote { address, key }) => {
                let remote = Remote { address: address.wrapping_add(offset.into()), key };
                Operation::Read { remote, total: total - offset }
            }
            Verb::Atomic(remote, atomic) => Operation::Atomic(remote, atomic),
            Verb::Nothing | Verb::Bind(_) | Verb::Configure(_) | Verb::Invalidate(_) => {
                return self.carry_out_locally(qp, request, env);
            }
        };

        let length = if pipelined { (total - offset).min(env.segment(mtu.get())) } else { 0 };
        let inline = request.inline.get(offset as usize..).unwrap_or_default();
        let inline = &inline[..inline.len().min(length as usize)];
        let both;
        let payload = if inline.len() == length as usize {
            Payload::Inline(inline)
        } else {
            let skip = u64::from(offset).saturating_sub(request.inline.len() as u64);
            let part = Extent::new(skip, u64::from(length) - inline.len() as u64);
            resolved
                .set(env, Domain::of(qp), &request.buffers, part, Access::empty())
                .map_err(halt(Status::LocalProtection))?;
            if inline.is_empty() {
                Payload::Memory(resolved.buffers())
            } else {
                both = (inline, resolved.buffers());
                Payload::Mixed(&both)
            }
        };
        let (own, to) = (&qp.attributes, &request.datagram);
        let (service, path, destination, qkey) = match qp.service.get() {
            Service::Ud if to.qkey & USE_OWN_QKEY == 0 => (Service::Ud, &to.path, to.qpn, to.qkey),
            Service::Ud => (Service::Ud, &to.path, to.qpn, own.qkey),
            Service::Dci => (Service::Dct, &to.path, to.qpn, 0),
            Service::XrcSend => (Service::XrcReceive, &own.path, own.destination, 0),
            service => (service, &own.path, own.destination, 0),
        };
        let packet = Request {
            service,
            selector: to.selector,
            migrated: own.migration == Migration::Migrated,
            destination,
            source: qp.qpn,
            qkey,
            psn: self.next_psn,
            mtu: mtu.get(),
            length,
            first: offset == 0 || !pipelined,
            last: offset + length == total || !pipelined,
            solicited: request.solicited,
            operation,
        };
        let mut is_leaving = false;
        let reply = match env.transmit(path, &packet, payload) {
            Transmitted::Sent => None,
            Transmitted::Leaving => {
                is_leaving = true;
                None
            }
            Transmitted::Answered(reply) => Some(reply),
            Transmitted::Busy => return Err(Halt::Busy),
            Transmitted::Spoiled(status, fault) => {
                return Err(Halt::Failed(status, Fault::Injected { fault }));
            }
            Transmitted::BadPayload => {
                return Err(Halt::Failed(Status::LocalProtection, Fault::MemoryGone));
            }
        };

        self.next_psn =
            self.next_psn.plus(mtu.get().packets(if pipelined { length } else { total - offset }));
        if self.next_psn.since(self.unacknowledged) > self.sent_end.since(self.unacknowledged) {
            self.sent_end = self.next_psn;
        }
        if packet.last {
            self.current = self.current.after(request, mtu.get().packets(total));
        }
        self.expects_response = (!pipelined).into();
        if !pipelined {
            // A read that takes several requests would be overtaken by the next.
            self.reads_in_flight = match is_read && total <= env.segment(mtu.get()) {
                true => 1 + if follows_read { self.reads_in_flight } else { 0 },
                false => u8::MAX,
            };
        }
        if !qp.service.get().is_reliable() && !is_leaving {
            self.unacknowledged = self.next_psn;
        }
        match reply {
            Some(reply) => self.receive(qp, reply, scratch, env).map_err(|Busy| Halt::Busy),
            None => Ok(()),
        }
    }

    #[cold]
    fn carry_out_locally(
        &mut self,
        qp: &QpContext,
        request: &WorkRequest,
        env: &mut impl Environment,
    ) -> Result<(), Halt> {
        match request.verb {
            Verb::Bind(binding) => keys::bind(env, Domain::of(qp), binding),
            Verb::Configure(change) => {
                crate::indirect::configure(env, Domain::of(qp), change, request)
            }
            Verb::Invalidate(key) => keys::invalidate(env, Domain::of(qp), key, false),
            _ => Ok(()),
        }
        .map_err(halt(Status::WindowBind))?;
        self.done_locally = true.into();
        self.current = self.current.after(request, 0);
        Ok(())
    }
}

/// Checks that this kind of QP can carry out `request`, and returns its length.
#[inline]
fn check(
    qp: &QpContext,
    request: &WorkRequest,
    fault: Option<Fault>,
    entries_posted: u16,
) -> Result<u32, Halt> {
    let (opcode, service, length) = (request.opcode, qp.service, request.length());
    let allowed = match request.verb {
        Verb::Nothing | Verb::Send(Trailer::None | Trailer::Immediate(_)) => true,
        Verb::Write(..)
        | Verb::Bind(_)
        | Verb::Configure(_)
        | Verb::Invalidate(_)
        | Verb::Send(_) => service != Service::Ud,
        Verb::Read(_) | Verb::Atomic(..) => service.get().is_reliable(),
    };
    let has_response = matches!(request.verb, Verb::Read(_) | Verb::Atomic(..));
    let limit = if service == Service::Ud { qp.attributes.mtu.get().bytes() } else { MAX_MESSAGE };
    let (status, fault) = if let Some(fault) = fault {
        (Status::LocalOperation, fault)
    } else if !allowed {
        (Status::LocalOperation, Fault::Opcode { opcode, service: service.get() })
    } else if request.entries > entries_posted || (has_response && !request.inline.is_empty()) {
        (Status::LocalOperation, Fault::Malformed(opcode))
    } else if length > limit.into() && !matches!(request.verb, Verb::Configure(_)) {
        (Status::LocalLength, Fault::TooLong { length, limit })
    } else if matches!(request.verb, Verb::Atomic(..)) && length != Atomic::LENGTH.into() {
        (Status::LocalLength, Fault::AtomicLength(length))
    } else {
        return Ok(length as u32);
    };
    Err(Halt::Failed(status, fault))
}
