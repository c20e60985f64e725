//! Raw Ethernet queues: frames, the rules that steer them, and their way into a receive.
//!
//! A frame has no transport: nothing is acknowledged, and nothing is sent again.

mod frame;
mod steering;

#[cfg(test)]
mod tests;

pub use frame::*;
pub use steering::*;

use crate::Busy;
use crate::context::QpContext;
use crate::fault::Fault;
use crate::keys::{Denial, Domain, Resolved};
use crate::packet::{DmaError, Payload};
use crate::responder::{Environment, Failure};
use crate::work::{Received, SgeList, total_length};
use fauxband_wire::Checked;
use fauxband_wire::memory::Extent;
use fauxband_wire::verbs::{Access, Status};
use std::borrow::Cow;
use zerocopy::FromBytes;

/// The part of a raw queue's context that other queues do not have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes)]
#[repr(C)]
pub struct QueueOptions {
    /// Of a send queue. The receivers of the same domain get its frames only if they ask to.
    pub domain: u32,
    pub strips_vlan: Checked<bool>,
    pub keeps_fcs: Checked<bool>,
    /// A frame that finds no receive waits for one, for as long as the adapter allows.
    pub delays_drop: Checked<bool>,
}

/// What a completion says of a frame.
#[derive(Clone, Copy, Debug)]
pub struct FrameReport {
    pub marks: Marks,
    pub stripped_vlan: Option<u16>,
    pub fields: Fields,
    /// Those that are there, and right.
    pub checksums: Checksums,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reception {
    /// It took a receive, or is lost for good.
    Over,
    NoReceive,
}

/// Gives a frame to the next receive of a queue that is ready. As with a packet, it either takes
/// effect whole or can be given again.
pub fn receive(
    qp: &QpContext,
    frame: &Frame<'_>,
    marks: Marks,
    env: &mut impl Environment,
) -> Result<Reception, Busy> {
    let (status, fault) = match place(qp, frame, marks, env) {
        Ok(reception) => return Ok(reception),
        Err(Denial::Busy) => return Err(Busy),
        Err(Denial::Fault(fault @ Fault::ReceiveTooShort { .. })) => (Status::LocalLength, fault),
        Err(Denial::Fault(fault)) => (Status::LocalProtection, fault),
    };
    env.fail(Failure::Receive(status), fault);
    Ok(Reception::Over)
}

fn place(
    qp: &QpContext,
    frame: &Frame<'_>,
    marks: Marks,
    env: &mut impl Environment,
) -> Result<Reception, Denial> {
    let mut list = SgeList::new();
    let Some(pd) = env.receive(&mut list)? else { return Ok(Reception::NoReceive) };
    let options = qp.attributes.ethernet;
    let stripped = options.strips_vlan.get().then(|| frame.without_vlan()).flatten();
    let stripped_vlan = stripped.is_some().then(|| frame.fields.vlan.get());
    let mut bytes = stripped.map_or(Cow::Borrowed(frame.bytes), Cow::Owned);
    if options.keeps_fcs.get() {
        bytes.to_mut().extend(frame.check_sequence());
    }
    let (room, needed) = (total_length(&list), bytes.len() as u64);
    if needed > room {
        return Err(Fault::ReceiveTooShort { room, needed }.into());
    }

    let (mut resolved, domain) = (Resolved::default(), Domain { pd, ..Domain::of(qp) });
    resolved.set(env, domain, &list, Extent::new(0, needed), Access::LOCAL_WRITE)?;
    match env.copy(Payload::Inline(&bytes), resolved.buffers(), false) {
        Ok(()) => {}
        Err(DmaError::Busy) => return Err(Denial::Busy),
        Err(DmaError::Gone) => return Ok(Reception::Over),
        Err(_) => return Err(Fault::MemoryGone.into()),
    }
    let report =
        FrameReport { marks, stripped_vlan, fields: frame.fields, checksums: frame.verify() };
    env.complete(&Received { length: needed as u32, frame: Some(&report), ..Received::default() })?;
    Ok(Reception::Over)
}
