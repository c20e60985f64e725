//! Delivers a run of plain RDMA writes with one system call.
//!
//! The writes are held back as a slow link would hold them. Then a copy of the responder receives
//! them, and its copies are noted, not made. If all is in order, one call makes them and the
//! responder's state is kept. Otherwise nothing is kept, and the writes are sent one by one.

use crate::Pass;
use crate::memory::{Extents, SEGMENT, push_ordered};
use arrayvec::ArrayVec;
use fauxband_shm::{MAX_EXTENTS, extent_of};
use fauxband_transport::Busy;
use fauxband_transport::context::QpContext;
use fauxband_transport::fault::Fault;
use fauxband_transport::keys::{Denial, KeyContext, Keys};
use fauxband_transport::packet::{
    Atomic, Buffers, Dma, DmaError, Operation, Payload, Reply, Request,
};
use fauxband_transport::responder::{Delivery, Environment, Failure};
use fauxband_transport::work::{Received, SgeList};
use fauxband_wire::ib::{Key, Mtu};
use fauxband_wire::memory::{Extent, ProcessId};
use fauxband_wire::verbs::Service;

const INLINE_ROOM: usize = 2048;

/// It must not move while it holds anything: its sources point into `inline`.
pub struct Burst {
    requests: ArrayVec<Request, MAX_EXTENTS>,
    sources: ArrayVec<Extent, MAX_EXTENTS>,
    inline: ArrayVec<u8, INLINE_ROOM>,
    bytes: u32,
}

impl Burst {
    #[inline]
    pub fn new() -> Self {
        Self {
            requests: ArrayVec::new(),
            sources: ArrayVec::new(),
            inline: ArrayVec::new(),
            bytes: 0,
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    /// Holds a packet back, if it is of the right kind and there is room.
    pub fn add(&mut self, pass: &Pass<'_>, request: &Request, payload: Payload<'_>) -> bool {
        let is_plain_write = request.service == Service::Rc
            && request.first
            && request.last
            && matches!(request.operation, Operation::Write { immediate: None, total: 1.., .. });
        if !is_plain_write || self.requests.is_full() || self.bytes + request.length > SEGMENT {
            return false;
        }
        let start = self.inline.len();
        let source = match payload {
            Payload::Inline(bytes) if self.inline.try_extend_from_slice(bytes).is_ok() => {
                extent_of(&self.inline[start..])
            }
            Payload::Memory(Buffers { owner, extents: &[extent] }) if owner == pass.engine.me => {
                extent
            }
            _ => return false,
        };
        self.requests.push(*request);
        self.sources.push(source);
        self.bytes += request.length;
        true
    }

    /// Empties the burst. Returns the ACK of its last write, if all of them were delivered.
    pub fn deliver(&mut self, pass: &Pass<'_>, from: &QpContext, may_send: bool) -> Option<Reply> {
        let reply = may_send.then(|| self.try_delivery(pass, from)).flatten();
        self.requests.clear();
        self.sources.clear();
        self.inline.clear();
        self.bytes = 0;
        reply
    }

    fn try_delivery(&self, pass: &Pass<'_>, from: &QpContext) -> Option<Reply> {
        let mut at = pass.reach(from, &from.attributes.path, self.requests.first()?).ok()?;
        pass.check_way_back(&at, from).ok()?;
        let mut responder = at.half.responder;
        let mut notes = Notes { pass, owner: None, targets: Extents::new(), clean: true };
        let mut reply = None;
        for request in &self.requests {
            let (qp, arrival, payload) = (&at.half.context, &at.arrival, Payload::Inline(&[]));
            reply =
                responder.receive(&Delivery { qp, arrival, request, payload }, &mut notes).ok()?;
            if !notes.clean || !matches!(reply, Some(Reply::Ack(_))) {
                return None;
            }
        }
        pass.push(&self.sources, notes.owner?, &notes.targets).ok()?;
        at.half.responder = responder;
        reply
    }
}

/// Surroundings in which a responder has no effect.
struct Notes<'a> {
    pass: &'a Pass<'a>,
    owner: Option<ProcessId>,
    targets: Extents,
    clean: bool,
}

impl Keys for Notes<'_> {
    fn key(&self, key: Key) -> Result<KeyContext, Busy> {
        self.pass.key(key)
    }

    fn change_key(
        &mut self,
        _: Key,
        _: &dyn Fn(&mut KeyContext) -> Result<(), Denial>,
    ) -> Result<(), Denial> {
        Err(Denial::Busy)
    }
}

impl Dma for Notes<'_> {
    fn copy(&mut self, _: Payload<'_>, to: Buffers<'_>, _: bool) -> Result<(), DmaError> {
        match to.extents {
            &[extent] if *self.owner.get_or_insert(to.owner) == to.owner => {
                push_ordered(&mut self.targets, extent);
                Ok(())
            }
            _ => Err(DmaError::Busy),
        }
    }

    fn segment(&self, _: Mtu) -> u32 {
        SEGMENT
    }
}

impl Environment for Notes<'_> {
    fn receive(&mut self, _: &mut SgeList) -> Result<Option<u32>, Denial> {
        Err(Denial::Busy)
    }

    fn complete(&mut self, _: &Received<'_>) -> Result<(), Busy> {
        Err(Busy)
    }

    fn atomic(&mut self, _: ProcessId, _: u64, _: Atomic) -> Result<u64, DmaError> {
        Err(DmaError::Busy)
    }

    fn fail(&mut self, _: Failure, _: Fault) {
        self.clean = false;
    }

    fn dropped(&mut self, _: Fault) {
        self.clean = false;
    }
}
