//! Packets. One names its payload instead of carrying it, and may stand for a run of MTU packets.
//!
//! The enums that the data path moves about have word-sized tags. With narrow ones they are copied
//! at odd offsets, and each such copy stalls on the stores that built the value.

use fauxband_wire::ib::{Grh, Key, Lid, Mtu, Psn, Qpn};
use fauxband_wire::memory::{Extent, ProcessId};
use fauxband_wire::verbs::Service;

/// An address in the responder, as in the RETH.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    pub address: u64,
    pub key: Key,
}

/// What the last packet of a message tells the receiver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u64)]
pub enum Trailer {
    #[default]
    None,
    Immediate(u32),
    Invalidate(Key),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomic {
    CompareSwap { compare: u64, swap: u64 },
    FetchAdd(u64),
}

impl Atomic {
    pub const LENGTH: u32 = 8;

    pub fn apply(self, original: u64) -> u64 {
        match self {
            Self::CompareSwap { compare, swap } if original == compare => swap,
            Self::CompareSwap { .. } => original,
            Self::FetchAdd(amount) => original.wrapping_add(amount),
        }
    }
}

/// A responder uses `remote` and `total` of a write only from the first packet, and trailers only
/// from the last, as only those have them on a wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u64)]
pub enum Operation {
    Send(Trailer),
    Write { remote: Remote, total: u32, immediate: Option<u32> },
    Read { remote: Remote, total: u32 },
    Atomic(Remote, Atomic),
}

#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// Of the QP that it is for.
    pub service: Service,
    pub destination: Qpn,
    pub source: Qpn,
    pub qkey: u32,
    /// The SRQ's number for XRC, and the access key for DC.
    pub selector: u64,
    pub psn: Psn,
    /// The size of the packets that this one stands for.
    pub mtu: Mtu,
    pub length: u32,
    pub first: bool,
    pub last: bool,
    pub solicited: bool,
    /// The BTH's MigReq.
    pub migrated: bool,
    pub operation: Operation,
}

/// Bytes, each extent at a [`crate::place::Place`]. `owner` has those that are a process's.
#[derive(Clone, Copy, Debug)]
pub struct Buffers<'a> {
    pub owner: ProcessId,
    pub extents: &'a [Extent],
}

#[derive(Clone, Copy, Debug)]
pub enum Payload<'a> {
    Inline(&'a [u8]),
    Memory(Buffers<'a>),
    /// Inline bytes, and then buffers.
    Mixed(&'a (&'a [u8], Buffers<'a>)),
}

/// What the link layer says of a packet that came in.
#[derive(Clone, Copy, Debug, Default)]
pub struct Arrival {
    pub slid: Lid,
    pub service_level: u8,
    pub path_bits: u8,
    pub grh: Option<Grh>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nak {
    Sequence,
    /// With the code of the time to wait.
    ReceiverNotReady(u8),
    InvalidRequest,
    RemoteAccess,
    RemoteOperation,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u64)]
pub enum Reply {
    /// Everything up to and including this PSN arrived.
    Ack(Psn),
    Nak(Psn, Nak),
    /// Part of what a read asked for. If more is left after the `last`, the requester asks again.
    ReadData {
        psn: Psn,
        mtu: Mtu,
        owner: ProcessId,
        extent: Extent,
        last: bool,
    },
    AtomicResult(Psn, u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DmaError {
    Busy,
    /// One of the two processes has ended.
    Gone,
    BadSource,
    BadTarget,
}

/// Moves payloads. The last bytes of a copy land last if `ordered`.
pub trait Dma {
    fn copy(&mut self, from: Payload<'_>, to: Buffers<'_>, ordered: bool) -> Result<(), DmaError>;

    /// Reads a payload of just this length.
    fn copy_out(&mut self, from: Payload<'_>, into: &mut [u8]) -> Result<(), DmaError>;

    /// The most bytes that one packet may stand for: a multiple of every MTU, or `mtu` itself.
    fn segment(&self, mtu: Mtu) -> u32;
}
