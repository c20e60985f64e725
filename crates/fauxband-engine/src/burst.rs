//! Delivers a run of plain RDMA writes with one system call.
//!
//! The writes are held back as a slow link would hold them. Then a copy of the responder receives
//! them, and its copies are noted, not made. If all is in order, one call makes them and the
//! responder's state is kept. Whatever that leaves undelivered is sent again one by one.

use crate::Pass;
use crate::delivery::Destination;
use crate::memory::{self, SEGMENT, in_order};
use arrayvec::ArrayVec;
use fauxband_shm::{Direction, MAX_EXTENTS, extent_of};
use fauxband_transport::Busy;
use fauxband_transport::context::{QpContext, Slot};
use fauxband_transport::counters::QCounter;
use fauxband_transport::fault::Fault;
use fauxband_transport::indirect::Entry;
use fauxband_transport::keys::{Denial, KeyContext, Keys};
use fauxband_transport::packet::{
    Atomic, Buffers, Dma, DmaError, Operation, Payload, Reply, Request,
};
use fauxband_transport::responder::{Delivery, Environment, Failure, Responder};
use fauxband_transport::traffic::Traffic;
use fauxband_transport::work::{Received, SgeList};
use fauxband_wire::ib::{Key, Mtu};
use fauxband_wire::memory::{Extent, ProcessId};
use fauxband_wire::verbs::Service;

const INLINE_ROOM: usize = 2048;

type Targets = ArrayVec<Extent, { 2 * MAX_EXTENTS }>;

/// It lives in a box: its sources point into `inline`, and programs may have small stacks.
pub struct Burst {
    requests: ArrayVec<Request, MAX_EXTENTS>,
    sources: ArrayVec<Extent, MAX_EXTENTS>,
    inline: ArrayVec<u8, INLINE_ROOM>,
    bytes: u32,
    targets: Targets,
}

impl Burst {
    #[inline(never)]
    pub fn new() -> Box<Self> {
        Box::new(Self {
            requests: ArrayVec::new(),
            sources: ArrayVec::new(),
            inline: ArrayVec::new(),
            bytes: 0,
            targets: ArrayVec::new(),
        })
    }

    #[inline]
    pub fn admits(request: &Request) -> bool {
        request.service == Service::Rc
            && request.first
            && request.last
            && matches!(request.operation, Operation::Write { immediate: None, total: 1.., .. })
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    /// Holds a packet back, if it is of the right kind and there is room.
    pub fn add(&mut self, pass: &Pass<'_>, request: &Request, payload: Payload<'_>) -> bool {
        if !Self::admits(request)
            || self.requests.is_full()
            || self.bytes + request.length > SEGMENT
        {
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

    /// Returns the ACK of the last write that was delivered, and whether that was the last of all.
    #[inline(never)]
    pub fn deliver(
        &mut self,
        pass: &Pass<'_>,
        slot: Slot,
        from: &QpContext,
    ) -> Option<(Reply, bool)> {
        let (path, mut landed) = (&from.attributes.path, self.requests.len());
        let longest = self.requests.iter().max_by_key(|request| request.length)?;
        let departure = pass.depart(slot, from, path, longest).ok()?;
        let mut at = pass.reach(&departure, path, longest).ok()?;
        pass.check_way_back(&at, from, 0).ok()?;
        let mut notes = Notes::new(pass, &mut self.targets);
        let (mut responder, mut ack) = notes.rehearse(&at, &self.requests)?;
        let copied =
            pass.in_one_call(Direction::ToPeer, notes.owner?, &self.sources, notes.targets);
        match copied {
            Ok(()) => {}
            // A program may have seen the writes that landed, so they must not land again.
            Err(memory::Failure::BadAddress(mut moved)) => {
                let has_landed = |source: &&Extent| {
                    moved.checked_sub(source.length).inspect(|&left| moved = left).is_some()
                };
                landed = self.sources.iter().take_while(has_landed).count();
                (responder, ack) =
                    Notes::new(pass, &mut self.targets).rehearse(&at, &self.requests[..landed])?;
            }
            Err(_) => return None,
        }
        at.half.responder = responder;
        let writes = self.requests[..landed].iter();
        let writes = writes.map(|request| Traffic::of_request(request, path.global));
        pass.count_outward(&departure, writes.sum());
        let one_ack = Traffic::of_reply(&ack, at.half.context.attributes.path.global);
        pass.count_homeward(&at, 0, std::iter::repeat_n(one_ack, landed).sum());
        Some((ack, copied.is_ok()))
    }
}

/// Surroundings in which a responder has no effect.
struct Notes<'a> {
    pass: &'a Pass<'a>,
    owner: Option<ProcessId>,
    targets: &'a mut Targets,
    clean: bool,
}

impl<'a> Notes<'a> {
    fn new(pass: &'a Pass<'a>, targets: &'a mut Targets) -> Self {
        targets.clear();
        Self { pass, owner: None, targets, clean: true }
    }

    /// The responder's state after the writes, and its last ACK, if it would take them all.
    fn rehearse(&mut self, at: &Destination, requests: &[Request]) -> Option<(Responder, Reply)> {
        let (mut responder, mut ack) = (at.half.responder, None);
        for request in requests {
            let (qp, arrival, payload) = (&at.half.context, &at.arrival, Payload::Inline(&[]));
            let reply =
                responder.receive(&Delivery { qp, arrival, request, payload }, self).ok()?;
            ack = Some(reply.filter(|reply| self.clean && matches!(reply, Reply::Ack(_)))?);
        }
        Some((responder, ack?))
    }
}

impl Keys for Notes<'_> {
    fn key(&self, key: Key) -> Result<KeyContext, Busy> {
        self.pass.key(key)
    }

    fn list_entry(&self, key: &KeyContext, index: u32) -> Entry {
        self.pass.list_entry(key, index)
    }

    fn change_list(
        &mut self,
        _: Key,
        _: &dyn Fn(&mut KeyContext) -> Result<Vec<Entry>, Denial>,
    ) -> Result<(), Denial> {
        Err(Denial::Busy)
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
    fn copy_out(&mut self, _: Payload<'_>, _: &mut [u8]) -> Result<(), DmaError> {
        Err(DmaError::Busy)
    }

    fn copy(&mut self, _: Payload<'_>, to: Buffers<'_>, _: bool) -> Result<(), DmaError> {
        match to.extents {
            &[extent] if *self.owner.get_or_insert(to.owner) == to.owner => {
                self.targets.extend(in_order(extent));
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

    fn count(&mut self, _: QCounter, _: u32) {
        self.clean = false;
    }

    fn dropped(&mut self, _: Fault) {
        self.clean = false;
    }
}
