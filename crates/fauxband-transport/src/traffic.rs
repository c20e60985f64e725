//! What packets weigh on a wire, which is what port counters count (16.1.3.5).

use crate::packet::{Operation, Reply, Request, Trailer};
use fauxband_wire::ib::Grh;
use fauxband_wire::mad::Mad;
use fauxband_wire::verbs::Service;

/// The LRH, the BTH and the ICRC. The VCRC is not counted.
const EVERY_PACKET: u32 = 8 + 12 + 4;
const DETH: u32 = 8;
const XRCETH: u32 = 4;
const RETH: u32 = 16;
const ATOMIC_ETH: u32 = 28;
const AETH: u32 = 4;
const ATOMIC_ACK_ETH: u32 = 8;
/// Immediate data, or a key to invalidate.
const TRAILER: u32 = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub packets: u64,
    /// Of four bytes.
    pub words: u64,
}

impl Traffic {
    #[inline(always)]
    fn new(packets: u32, payload: u32, extra_headers: u32, global: bool) -> Self {
        let each = EVERY_PACKET + if global { Grh::LENGTH } else { 0 };
        let words = packets * (each / 4) + extra_headers / 4 + payload.div_ceil(4);
        Self { packets: packets.into(), words: words.into() }
    }

    pub fn of_mad(global: bool) -> Self {
        Self::new(1, Mad::LENGTH as u32, DETH, global)
    }

    #[inline(always)]
    pub fn of_request(request: &Request, global: bool) -> Self {
        let common = Self::of_common_headers(request, global);
        let each = u64::from(request.service == Service::XrcReceive) * u64::from(XRCETH / 4);
        Self { words: common.words + common.packets * each, ..common }
    }

    #[inline(always)]
    fn of_common_headers(request: &Request, global: bool) -> Self {
        let if_last = |has_trailer: bool| if request.last && has_trailer { TRAILER } else { 0 };
        let headers = match request.operation {
            Operation::Send(trailer) => {
                let datagram = if request.service == Service::Ud { DETH } else { 0 };
                datagram + if_last(trailer != Trailer::None)
            }
            Operation::Write { immediate, .. } => {
                if_last(immediate.is_some()) + if request.first { RETH } else { 0 }
            }
            Operation::Read { .. } => return Self::new(1, 0, RETH, global),
            Operation::Atomic(..) => return Self::new(1, 0, ATOMIC_ETH, global),
        };
        Self::new(request.mtu.packets(request.length), request.length, headers, global)
    }

    #[inline(always)]
    pub fn of_reply(reply: &Reply, global: bool) -> Self {
        match *reply {
            Reply::Ack(_) | Reply::Nak(..) => Self::new(1, 0, AETH, global),
            Reply::AtomicResult(..) => Self::new(1, 0, AETH + ATOMIC_ACK_ETH, global),
            // Only the first and the last packet have an AETH.
            Reply::ReadData { mtu, extent, .. } => {
                let packets = mtu.packets(extent.length as u32);
                Self::new(packets, extent.length as u32, AETH * packets.min(2), global)
            }
        }
    }
}

impl std::iter::Sum for Traffic {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |all, part| Self {
            packets: all.packets + part.packets,
            words: all.words + part.words,
        })
    }
}

impl Request {
    /// The payload of its largest packet.
    #[inline(always)]
    pub fn largest_payload(&self) -> u32 {
        match self.operation {
            Operation::Read { .. } | Operation::Atomic(..) => 0,
            _ => self.length.min(self.mtu.bytes()),
        }
    }
}

impl Reply {
    #[inline(always)]
    pub fn largest_payload(&self) -> u32 {
        match *self {
            Self::ReadData { mtu, extent, .. } => (extent.length as u32).min(mtu.bytes()),
            _ => 0,
        }
    }
}
