//! The sending side of a QP: packets, acknowledgements, retries and completions (9.7.6, 9.9.2).
//!
//! Sends and writes are pipelined, with go-back-N. A read or an atomic goes out only when all
//! before it is acknowledged, and nothing follows until it is answered. The spec allows that, and
//! it makes every request behave as if fenced.

use crate::Busy;
use crate::context::{Path, QpContext};
use crate::fault::Fault;
use crate::keys::{self, Denial, Domain, Keys, Resolved};
use crate::packet::{
    Atomic, Buffers, Dma, DmaError, Nak, Operation, Payload, Remote, Reply, Request, Trailer,
};
use crate::work::{MAX_MESSAGE, Sent, Verb, WorkRequest};
use fauxband_wire::ib::{Psn, ack_timeout, rnr_delay};
use fauxband_wire::memory::Extent;
use fauxband_wire::verbs::{Access, QpState, Service, Status};
use zerocopy::FromZeros;

/// The most unacknowledged packets. With the longest message it stays within the PSN space.
const WINDOW: u32 = 1 << 22;
const RNR_RETRY_FOREVER: u8 = 7;
/// A Q_Key with this bit in a request means the QP's own (10.2.5).
const USE_OWN_QKEY: u32 = 1 << 31;

pub trait Environment: Keys + Dma {
    fn now(&self) -> u64;
    fn state(&self) -> QpState;
    /// Sets `into.entries` and `into.opcode` even if the entry is bad.
    fn fetch(&mut self, index: u16, into: &mut WorkRequest) -> Result<(), Denial>;
    fn transmit(&mut self, path: &Path, request: &Request, payload: Payload<'_>) -> Transmitted;
    fn complete(&mut self, sent: Sent) -> Result<(), Busy>;
    /// Moves the QP to `state` and logs why.
    fn fail(&mut self, state: QpState, status: Status, fault: Fault);
}

pub enum Transmitted {
    /// On its way, or lost.
    Sent,
    Answered(Reply),
    /// Not sent: try again later.
    Busy,
    /// Not sent: its payload cannot be read.
    BadPayload,
}

/// When the requester next has something to do, if nothing is posted and nothing arrives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    Forever,
    Until(u64),
}

/// A work request, and the PSN of its first packet.
#[derive(Clone, Copy, Debug, Default, FromZeros)]
#[repr(C)]
struct Cursor {
    index: u16,
    psn: Psn,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromZeros)]
#[repr(u8)]
enum Timer {
    #[default]
    Off,
    Ack,
    Rnr,
}

#[derive(Clone, Copy, Debug, Default, FromZeros)]
#[repr(C)]
pub struct Requester {
    /// The first request that has not completed.
    oldest: Cursor,
    /// The request that the next packet belongs to.
    current: Cursor,
    next_psn: Psn,
    unacknowledged: Psn,
    /// One past the highest PSN ever sent.
    sent_end: Psn,
    /// The oldest request is a read or an atomic that has been sent: no ACK can complete it.
    expects_response: bool,
    /// The oldest request needed no packet, and has been carried out.
    done_locally: bool,
    retries: u8,
    rnr_retries: u8,
    timer: Timer,
    /// The status of the oldest request, until its error completion is written.
    failure: Status,
    deadline: u64,
}

/// Room for one run, which keeps the last request so that it is read from its ring only once.
pub struct Scratch {
    index: Option<u16>,
    fault: Option<Fault>,
    request: WorkRequest,
    resolved: Resolved,
}

impl Scratch {
    #[inline]
    #[expect(clippy::new_without_default)]
    pub fn new() -> Self {
        Self {
            index: None,
            fault: None,
            request: WorkRequest::default(),
            resolved: Resolved::default(),
        }
    }

    #[inline]
    fn load(&mut self, index: u16, env: &mut impl Environment) -> Result<(), Busy> {
        if self.index.take() != Some(index) {
            self.fault = match env.fetch(index, &mut self.request) {
                Ok(()) => None,
                Err(Denial::Fault(fault)) => Some(fault),
                Err(Denial::Busy) => return Err(Busy),
            };
        }
        self.index = Some(index);
        Ok(())
    }
}

/// Why a request went no further.
enum Halt {
    Busy,
    /// It must wait for those before it.
    Later,
    Failed(Status, Fault),
}

fn halt(status: Status) -> impl Fn(Denial) -> Halt {
    move |denial| match denial {
        Denial::Busy => Halt::Busy,
        Denial::Fault(fault) => Halt::Failed(status, fault),
    }
}

impl Requester {
    /// Starts the PSNs, on the way to RTS.
    pub fn start(&mut self, psn: Psn) {
        self.oldest.psn = psn;
        self.unacknowledged = psn;
        self.sent_end = psn;
        self.rewind();
    }

    pub fn next_psn(&self) -> Psn {
        self.next_psn
    }

    /// The index of the first request that has not completed.
    pub fn oldest(&self) -> u16 {
        self.oldest.index
    }

    /// Goes back to the first unacknowledged packet.
    pub fn rewind(&mut self) {
        self.current = self.oldest;
        self.next_psn = self.oldest.psn;
        self.timer = Timer::Off;
    }

    /// Does all that can be done now for the requests before index `posted`.
    pub fn run(
        &mut self,
        qp: &QpContext,
        posted: u16,
        scratch: &mut Scratch,
        env: &mut impl Environment,
    ) -> Result<Wait, Busy> {
        loop {
            self.retire(qp, scratch, env)?;
            match env.state() {
                QpState::Rts if self.failure == Status::Success => {}
                QpState::Rts | QpState::Sqe | QpState::Error => {
                    self.flush(posted, scratch, env)?;
                    return Ok(Wait::Forever);
                }
                _ => return Ok(Wait::Forever),
            }
            if self.timer != Timer::Off && env.now() >= self.deadline {
                self.expire(qp, env);
                continue;
            }
            if self.timer == Timer::Rnr || self.current.index == posted {
                return Ok(self.wait(qp, env));
            }
            match self.issue(qp, posted, scratch, env) {
                Ok(()) => {}
                Err(Halt::Busy) => return Err(Busy),
                Err(Halt::Failed(status, fault)) if self.current.index == self.oldest.index => {
                    self.fail(qp, env, status, fault);
                }
                Err(Halt::Later | Halt::Failed(..)) => return Ok(self.wait(qp, env)),
            }
        }
    }

    /// Takes in a reply. Call [`Self::run`] afterwards.
    pub fn receive(
        &mut self,
        qp: &QpContext,
        reply: Reply,
        scratch: &mut Scratch,
        env: &mut impl Environment,
    ) -> Result<(), Busy> {
        if env.state() != QpState::Rts {
            return Ok(());
        }
        let outcome = match reply {
            Reply::Ack(psn) => {
                self.acknowledge(psn.plus(1));
                Ok(())
            }
            Reply::Nak(psn, nak) => self.take_nak(qp, psn, nak, env),
            Reply::ReadData { psn, .. } | Reply::AtomicResult(psn, _) => {
                if !self.expects_response || psn != self.unacknowledged {
                    return Ok(());
                }
                self.take_response(qp, reply, scratch, env)
            }
        };
        match outcome {
            Err(Halt::Busy) => {
                self.rewind();
                return Err(Busy);
            }
            Err(Halt::Failed(status, fault)) => self.fail(qp, env, status, fault),
            Ok(()) | Err(Halt::Later) => {}
        }
        Ok(())
    }

    /// Completes the requests whose packets are all acknowledged.
    #[inline]
    fn retire(
        &mut self,
        qp: &QpContext,
        scratch: &mut Scratch,
        env: &mut impl Environment,
    ) -> Result<(), Busy> {
        while self.done_locally || self.oldest.psn != self.unacknowledged {
            scratch.load(self.oldest.index, env)?;
            let request = &scratch.request;
            let length = request.length() as u32;
            let packets = if self.done_locally { 0 } else { qp.attributes.mtu.packets(length) };
            if self.unacknowledged.since(self.oldest.psn) < packets {
                break;
            }
            if request.signalled {
                let (index, opcode) = (self.oldest.index, request.opcode);
                env.complete(Sent { index, opcode, length, status: Status::Success })?;
            }
            self.done_locally = false;
            self.oldest = self.oldest.after(request, packets);
        }
        // After a rewind, or an ACK that overtook one.
        if self.next_psn.since(self.unacknowledged) > self.sent_end.since(self.unacknowledged) {
            self.current = self.oldest;
            self.next_psn = self.unacknowledged;
        }
        Ok(())
    }

    fn flush(
        &mut self,
        posted: u16,
        scratch: &mut Scratch,
        env: &mut impl Environment,
    ) -> Result<(), Busy> {
        let failure = self.failure;
        *self = Self { oldest: self.oldest, failure, ..Self::default() };
        self.start(self.oldest.psn);
        while self.oldest.index != posted {
            let index = self.oldest.index;
            scratch.load(index, env)?;
            let status =
                if self.failure == Status::Success { Status::Flushed } else { self.failure };
            env.complete(Sent { index, opcode: scratch.request.opcode, length: 0, status })?;
            self.failure = Status::Success;
            let entries = scratch.request.entries.clamp(1, posted.wrapping_sub(index));
            self.oldest.index = index.wrapping_add(entries);
            self.rewind();
        }
        self.failure = Status::Success;
        Ok(())
    }

    fn fail(&mut self, qp: &QpContext, env: &mut impl Environment, status: Status, fault: Fault) {
        self.failure = status;
        let state = if qp.service == Service::Rc { QpState::Error } else { QpState::Sqe };
        env.fail(state, status, fault);
    }

    fn wait(&mut self, qp: &QpContext, env: &impl Environment) -> Wait {
        if self.timer == Timer::Off
            && self.next_psn != self.unacknowledged
            && let Some(timeout) = ack_timeout(qp.attributes.timeout)
        {
            (self.timer, self.deadline) = (Timer::Ack, env.now() + timeout);
        }
        if self.timer == Timer::Off { Wait::Forever } else { Wait::Until(self.deadline) }
    }

    fn expire(&mut self, qp: &QpContext, env: &mut impl Environment) {
        if self.timer == Timer::Rnr {
            self.timer = Timer::Off;
        } else if let Err(Halt::Failed(status, fault)) = self.retry(qp) {
            self.fail(qp, env, status, fault);
        }
    }

    fn retry(&mut self, qp: &QpContext) -> Result<(), Halt> {
        self.rewind();
        self.retries += 1;
        if self.retries > qp.attributes.retry_count {
            return Err(Halt::Failed(Status::RetriesExceeded, Fault::Unanswered(self.retries)));
        }
        Ok(())
    }

    /// Carries out the current request, or sends its next packet.
    #[inline]
    fn issue(
        &mut self,
        qp: &QpContext,
        posted: u16,
        scratch: &mut Scratch,
        env: &mut impl Environment,
    ) -> Result<(), Halt> {
        let in_flight = self.next_psn.since(self.unacknowledged);
        if in_flight >= WINDOW || (self.expects_response && in_flight > 0) {
            return Err(Halt::Later);
        }
        scratch.load(self.current.index, env).map_err(|Busy| Halt::Busy)?;
        let Scratch { request, resolved, fault, .. } = scratch;
        let total = check(qp, request, *fault, posted.wrapping_sub(self.current.index))?;
        let pipelined = matches!(request.verb, Verb::Send(_) | Verb::Write(..));
        if !pipelined && self.current.index != self.oldest.index {
            return Err(Halt::Later);
        }
        let mtu = qp.attributes.mtu;
        let offset = self.next_psn.since(self.current.psn).saturating_mul(mtu.bytes()).min(total);
        let operation = match request.verb {
            Verb::Send(trailer) => Operation::Send(trailer),
            Verb::Write(remote, immediate) => Operation::Write { remote, total, immediate },
            Verb::Read(Remote { address, key }) => {
                let remote = Remote { address: address.wrapping_add(offset.into()), key };
                Operation::Read { remote, total: total - offset }
            }
            Verb::Atomic(remote, atomic) => Operation::Atomic(remote, atomic),
            Verb::Nothing | Verb::Bind(_) | Verb::Invalidate(_) => {
                return self.carry_out_locally(qp, request, env);
            }
        };

        let length = if pipelined { (total - offset).min(env.segment(mtu)) } else { 0 };
        let payload = if request.buffers.is_empty() || !pipelined {
            Payload::Inline(
                request
                    .inline
                    .get(offset as usize..)
                    .map_or(&[], |rest| &rest[..rest.len().min(length as usize)]),
            )
        } else {
            let part = Extent::new(offset.into(), length.into());
            resolved
                .set(env, Domain::of(qp), &request.buffers, part, Access::empty())
                .map_err(halt(Status::LocalProtection))?;
            Payload::Memory(resolved.buffers())
        };
        let (path, destination, qkey) = match (qp.service, &request.datagram) {
            (Service::Ud, to) if to.qkey & USE_OWN_QKEY == 0 => (&to.path, to.qpn, to.qkey),
            (Service::Ud, to) => (&to.path, to.qpn, qp.attributes.qkey),
            _ => (&qp.attributes.path, qp.attributes.destination, 0),
        };
        let packet = Request {
            service: qp.service,
            destination,
            source: qp.qpn,
            qkey,
            psn: self.next_psn,
            mtu,
            length,
            first: offset == 0 || !pipelined,
            last: offset + length == total || !pipelined,
            solicited: request.solicited,
            operation,
        };
        let reply = match env.transmit(path, &packet, payload) {
            Transmitted::Sent => None,
            Transmitted::Answered(reply) => Some(reply),
            Transmitted::Busy => return Err(Halt::Busy),
            Transmitted::BadPayload => {
                return Err(Halt::Failed(Status::LocalProtection, Fault::MemoryGone));
            }
        };

        self.next_psn =
            self.next_psn.plus(mtu.packets(if pipelined { length } else { total - offset }));
        if self.next_psn.since(self.unacknowledged) > self.sent_end.since(self.unacknowledged) {
            self.sent_end = self.next_psn;
        }
        if packet.last {
            self.current = self.current.after(request, mtu.packets(total));
        }
        self.expects_response = !pipelined;
        if qp.service != Service::Rc {
            self.unacknowledged = self.next_psn;
        }
        match reply {
            Some(reply) => self.receive(qp, reply, scratch, env).map_err(|Busy| Halt::Busy),
            None => Ok(()),
        }
    }

    fn carry_out_locally(
        &mut self,
        qp: &QpContext,
        request: &WorkRequest,
        env: &mut impl Environment,
    ) -> Result<(), Halt> {
        match request.verb {
            Verb::Bind(binding) => keys::bind(env, Domain::of(qp), binding),
            Verb::Invalidate(key) => keys::invalidate(env, Domain::of(qp), key, false),
            _ => Ok(()),
        }
        .map_err(halt(Status::WindowBind))?;
        self.done_locally = true;
        self.current = self.current.after(request, 0);
        Ok(())
    }

    /// Takes all before `end` as received, unless that is old news or was never sent.
    #[inline]
    fn acknowledge(&mut self, end: Psn) {
        let news = end.since(self.unacknowledged);
        if !self.expects_response && (1..=self.sent_end.since(self.unacknowledged)).contains(&news)
        {
            self.progress_to(end);
        }
    }

    fn progress_to(&mut self, end: Psn) {
        self.unacknowledged = end;
        (self.retries, self.rnr_retries, self.timer) = (0, 0, Timer::Off);
    }

    fn take_nak(
        &mut self,
        qp: &QpContext,
        psn: Psn,
        nak: Nak,
        env: &impl Environment,
    ) -> Result<(), Halt> {
        self.acknowledge(psn);
        if psn != self.unacknowledged || psn == self.sent_end || self.timer == Timer::Rnr {
            return Ok(());
        }
        let status = match nak {
            Nak::Sequence => return self.retry(qp),
            Nak::ReceiverNotReady(code) => {
                self.rewind();
                self.retries = 0;
                if qp.attributes.rnr_retry != RNR_RETRY_FOREVER {
                    self.rnr_retries += 1;
                    if self.rnr_retries > qp.attributes.rnr_retry {
                        let fault = Fault::NeverReady(self.rnr_retries);
                        return Err(Halt::Failed(Status::RnrRetriesExceeded, fault));
                    }
                }
                (self.timer, self.deadline) = (Timer::Rnr, env.now() + rnr_delay(code));
                return Ok(());
            }
            Nak::InvalidRequest => Status::RemoteInvalidRequest,
            Nak::RemoteAccess => Status::RemoteAccess,
            Nak::RemoteOperation => Status::RemoteOperation,
        };
        Err(Halt::Failed(status, Fault::Refused))
    }

    /// Places the data of a read, or the result of an atomic, in the oldest request's buffers.
    fn take_response(
        &mut self,
        qp: &QpContext,
        reply: Reply,
        scratch: &mut Scratch,
        env: &mut impl Environment,
    ) -> Result<(), Halt> {
        scratch.load(self.oldest.index, env).map_err(|Busy| Halt::Busy)?;
        let ours = qp.attributes.mtu;
        let offset =
            u64::from(self.unacknowledged.since(self.oldest.psn)) * u64::from(ours.bytes());
        let left = scratch.request.length().saturating_sub(offset);
        let (original, source);
        let (payload, length) = match (reply, scratch.request.verb) {
            (Reply::AtomicResult(_, value), Verb::Atomic(..)) => {
                original = value.to_ne_bytes();
                (Payload::Inline(&original), Atomic::LENGTH.into())
            }
            (Reply::ReadData { mtu, .. }, _)
                if mtu != ours && left > mtu.min(ours).bytes().into() =>
            {
                let fault = Fault::MtuMismatch { theirs: mtu.bytes(), ours: ours.bytes() };
                return Err(Halt::Failed(Status::BadResponse, fault));
            }
            (Reply::ReadData { owner, extent, .. }, Verb::Read(_)) if extent.length <= left => {
                source = [extent];
                (Payload::Memory(Buffers { owner, extents: &source }), extent.length)
            }
            _ => return Err(Halt::Failed(Status::BadResponse, Fault::OpcodeSequence)),
        };
        let Scratch { request, resolved, .. } = scratch;
        let part = Extent::new(offset, length);
        resolved
            .set(env, Domain::of(qp), &request.buffers, part, Access::LOCAL_WRITE)
            .map_err(halt(Status::LocalProtection))?;
        env.copy(payload, resolved.buffers(), false).map_err(|error| match error {
            DmaError::Busy => Halt::Busy,
            DmaError::Gone => Halt::Later,
            DmaError::BadSource => Halt::Failed(Status::RemoteAccess, Fault::MemoryGone),
            DmaError::BadTarget => Halt::Failed(Status::LocalProtection, Fault::MemoryGone),
        })?;
        self.progress_to(self.unacknowledged.plus(ours.packets(length as u32)));
        self.expects_response = length < left;
        self.rewind();
        Ok(())
    }
}

impl Cursor {
    fn after(self, request: &WorkRequest, packets: u32) -> Self {
        Self { index: self.index.wrapping_add(request.entries.max(1)), psn: self.psn.plus(packets) }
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
        Verb::Write(..) | Verb::Bind(_) | Verb::Invalidate(_) | Verb::Send(_) => {
            service != Service::Ud
        }
        Verb::Read(_) | Verb::Atomic(..) => service == Service::Rc,
    };
    let has_response = matches!(request.verb, Verb::Read(_) | Verb::Atomic(..));
    let limit = if service == Service::Ud { qp.attributes.mtu.bytes() } else { MAX_MESSAGE };
    let (status, fault) = if let Some(fault) = fault {
        (Status::LocalOperation, fault)
    } else if !allowed {
        (Status::LocalOperation, Fault::Opcode { opcode, service })
    } else if request.entries > entries_posted || (has_response && !request.inline.is_empty()) {
        (Status::LocalOperation, Fault::Malformed(opcode))
    } else if length > limit.into() {
        (Status::LocalLength, Fault::TooLong { length, limit })
    } else if matches!(request.verb, Verb::Atomic(..)) && length != Atomic::LENGTH.into() {
        (Status::LocalLength, Fault::AtomicLength(length))
    } else {
        return Ok(length as u32);
    };
    Err(Halt::Failed(status, fault))
}
