//! How large a QP's queues are. libhns works out the same for itself, and neither tells the other.

use crate::models::{Generation, MAX_QUEUE_ENTRIES, MIN_ENTRIES};
use crate::queues::{HARDWARE_PAGE, SEND_ENTRY, SGE, SGES_IN_ENTRY};
use fauxband_transport::adapter::{Outcome, Refusal, at_most};
use fauxband_wire::uverbs::ioctl::QpCap;

#[derive(Clone, Copy, Debug)]
pub enum Maker {
    /// With the send ring that it has made. It counts the SGE that HIP08 reserves as its own.
    Program {
        log_entries: u8,
        log_stride: u8,
    },
    Kernel,
}

#[derive(Clone, Copy, Debug)]
pub struct Wish {
    pub maker: Maker,
    pub cap: QpCap,
    pub is_datagram: bool,
    pub may_receive: bool,
    /// Whether the extended SGEs are to have room for inline data.
    pub extended: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub granted: QpCap,
    pub extended_sges: u32,
    pub receive_stride: u32,
}

fn ring_entries(what: &'static str, wanted: u32) -> Outcome<u32> {
    at_most(what, wanted, MAX_QUEUE_ENTRIES)?;
    Ok(wanted.max(MIN_ENTRIES).next_power_of_two())
}

/// The most SGEs that a program may ask for in a receive, of a QP or of an SRQ.
pub fn receive_sge_limit(generation: &Generation) -> u32 {
    (generation.max_sges + u32::from(generation.reserves_sge)).next_power_of_two()
}

impl Wish {
    pub fn grant(&self, generation: &Generation) -> Outcome<Sizes> {
        let (max_recv_wr, max_recv_sge, receive_stride) = self.receive_queue(generation)?;
        let max_send_wr = self.send_entries()?;
        at_most("max_send_sge", self.cap.max_send_sge, generation.max_sges)?;

        let in_entry = if self.is_datagram { 0 } else { SGES_IN_ENTRY };
        let mut max_send_sge = self.cap.max_send_sge.max(1);
        let mut outside = max_send_sge.saturating_sub(in_entry);
        let mut max_inline_data = match self.cap.max_inline_data {
            0 => 0,
            bytes => bytes.min(generation.max_inline).next_power_of_two(),
        };
        if self.extended {
            let for_inline = Some(max_inline_data / SGE).filter(|&sges| sges > in_entry);
            outside = match outside.max(for_inline.unwrap_or(0)) {
                0 => 0,
                sges => sges.next_power_of_two(),
            };
            max_send_sge = (in_entry + outside).min(generation.max_sges);
            max_inline_data = max_inline_data.max(outside.max(in_entry) * SGE);
        }
        let extended_sges = match max_send_wr * outside {
            0 => 0,
            sges => sges.next_power_of_two().max(HARDWARE_PAGE / SGE),
        };
        let granted =
            QpCap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data };
        Ok(Sizes { granted, extended_sges, receive_stride })
    }

    /// Its entries, the buffers of each, and their size.
    fn receive_queue(&self, generation: &Generation) -> Outcome<(u32, u32, u32)> {
        if !self.may_receive || self.cap.max_recv_wr == 0 {
            return Ok((0, 0, 0));
        }
        let (limit, reserved) = match self.maker {
            Maker::Program { .. } => (receive_sge_limit(generation), 0),
            Maker::Kernel => (generation.max_sges, u32::from(generation.reserves_sge)),
        };
        at_most("max_recv_sge", self.cap.max_recv_sge, limit)?;
        let room = (self.cap.max_recv_sge.max(1) + reserved).next_power_of_two();
        Ok((ring_entries("max_recv_wr", self.cap.max_recv_wr)?, room - reserved, room * SGE))
    }

    fn send_entries(&self) -> Outcome<u32> {
        match self.maker {
            Maker::Kernel if self.cap.max_send_wr == 0 => {
                Err(Refusal::bad_value("max_send_wr", 0_u8).into())
            }
            Maker::Kernel => ring_entries("max_send_wr", self.cap.max_send_wr),
            Maker::Program { log_stride, .. } if u32::from(log_stride) != SEND_ENTRY.ilog2() => {
                Err(Refusal::bad_value("log2 of a send queue entry's size", log_stride).into())
            }
            Maker::Program { log_entries, .. } => {
                at_most("log2 of the send queue's size", log_entries, MAX_QUEUE_ENTRIES.ilog2())?;
                Ok(1 << log_entries)
            }
        }
    }
}

impl Sizes {
    /// A QP's buffer holds the send ring, the extended SGEs and the receive ring.
    pub fn receive_offset(&self) -> u32 {
        (self.granted.max_send_wr * SEND_ENTRY).next_multiple_of(HARDWARE_PAGE)
            + self.extended_sges * SGE
    }

    pub fn buffer_bytes(&self) -> u32 {
        let receives = self.granted.max_recv_wr * self.receive_stride;
        self.receive_offset() + receives.next_multiple_of(HARDWARE_PAGE)
    }
}
