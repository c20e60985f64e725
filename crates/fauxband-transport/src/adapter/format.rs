//! The encoding of an adapter's rings and doorbell records.

use crate::context::{CqContext, Location, QpContext, SrqContext};
use crate::keys::Denial;
use crate::work::{Completion, SgeList, WorkRequest};

/// The memory of rings and doorbell records, which their program may change at any time.
pub trait QueueMemory {
    fn read(&self, at: Location, into: &mut [u8]) -> Result<(), Denial>;
    /// Four aligned bytes, in one piece.
    fn word(&self, at: Location) -> Result<[u8; 4], Denial>;
    /// Writes so that whoever sees the last byte sees the rest.
    fn publish(&self, at: Location, bytes: &[u8]) -> Result<(), Denial>;
}

/// The last request for a completion event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arming {
    /// Differs from that of the last request that was answered, if this is a new one.
    pub sequence: u8,
    pub solicited_only: bool,
    pub consumed: u32,
}

/// Counters of posted entries wrap at 16 bits, and those of completions at 24.
pub trait QueueFormat {
    fn sends_posted(memory: &impl QueueMemory, qp: &QpContext) -> Result<u16, Denial>;

    /// Sets `into.entries` and `into.opcode` even if the entry is bad.
    fn fetch_send(
        memory: &impl QueueMemory,
        qp: &QpContext,
        index: u16,
        into: &mut WorkRequest,
    ) -> Result<(), Denial>;

    fn receives_posted(memory: &impl QueueMemory, qp: &QpContext) -> Result<u16, Denial>;

    /// Reads nothing but the entry, from its start.
    fn fetch_receive(
        memory: &impl QueueMemory,
        qp: &QpContext,
        index: u16,
        into: &mut SgeList,
    ) -> Result<(), Denial>;

    fn shared_receives_posted(memory: &impl QueueMemory, srq: &SrqContext) -> Result<u16, Denial>;

    /// Returns the index of the entry after it.
    fn fetch_shared_receive(
        memory: &impl QueueMemory,
        srq: &SrqContext,
        index: u16,
        into: &mut SgeList,
    ) -> Result<u16, Denial>;

    fn completions_consumed(memory: &impl QueueMemory, cq: &CqContext) -> Result<u32, Denial>;

    /// Puts a new CQ's doorbell record in the unarmed state, and returns that state's sequence.
    fn disarm(memory: &impl QueueMemory, cq: &CqContext) -> Result<u8, Denial>;

    fn arming(memory: &impl QueueMemory, cq: &CqContext) -> Result<Arming, Denial>;

    fn write_completion(
        memory: &impl QueueMemory,
        cq: &CqContext,
        index: u32,
        qp: &QpContext,
        completion: Completion<'_>,
        time: u64,
    ) -> Result<(), Denial>;

    /// Writes the entry that tells the program where a resized CQ's old ring ends.
    fn write_resize_mark(
        memory: &impl QueueMemory,
        cq: &CqContext,
        index: u32,
    ) -> Result<(), Denial>;

    /// Whether entry `index` has been written, by a process that may have died right then.
    fn is_written(memory: &impl QueueMemory, cq: &CqContext, index: u32) -> Result<bool, Denial>;
}
