//! The pcap format. Wireshark reads native InfiniBand only inside Endace's records (ERF), which is
//! also what `ibdump` writes.

use crate::packet;
use fauxband_link::Record;
use zerocopy::big_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, little_endian as little};

/// A snap length that cuts nothing.
pub const WHOLE_PACKETS: u32 = 65_000;
const SECOND: u64 = 1_000_000_000;

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct FileHeader {
    magic: little::U32,
    version: [little::U16; 2],
    unused: [u8; 8],
    snap_length: little::U32,
    link_type: little::U32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct PacketHeader {
    seconds: little::U32,
    nanoseconds: little::U32,
    captured: little::U32,
    length: little::U32,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct ErfHeader {
    /// Seconds, with 32 bits after the point.
    time: little::U64,
    kind: u8,
    flags: u8,
    record_length: U16,
    lost: U16,
    wire_length: U16,
}

pub struct Pcap {
    pub is_ethernet: bool,
    pub snap_length: u32,
    /// The time of day at which the records' clock was 0, in nanoseconds.
    pub epoch: u64,
}

impl Pcap {
    fn extra(&self) -> usize {
        if self.is_ethernet { 0 } else { size_of::<ErfHeader>() }
    }

    pub fn file_header(&self) -> Vec<u8> {
        const IN_NANOSECONDS: u32 = 0xa1b2_3c4d;
        const ETHERNET: u32 = 1;
        const ERF: u32 = 197;
        let header = FileHeader {
            magic: IN_NANOSECONDS.into(),
            version: [2.into(), 4.into()],
            unused: [0; 8],
            snap_length: (self.snap_length + self.extra() as u32).into(),
            link_type: if self.is_ethernet { ETHERNET } else { ERF }.into(),
        };
        header.as_bytes().to_vec()
    }

    /// Appends at most `most` of a record's packets, and returns how many.
    pub fn append(&self, out: &mut Vec<u8>, record: &Record, mut payload: &[u8], most: u64) -> u64 {
        const INFINIBAND: u8 = 21;
        const OF_VARYING_LENGTH: u8 = 4;
        let time = self.epoch.wrapping_add(record.time);
        let (seconds, nanoseconds, extra) = (time / SECOND, time % SECOND, self.extra());
        let count = most.min(record.packets().into());
        for (index, part) in (0..count as u32).zip(record.kept_parts()) {
            let (head, kept) = (out.len(), payload.split_off(..part.len()).unwrap_or_default());
            let start = head + size_of::<PacketHeader>() + extra;
            out.resize(start, 0);
            let length = packet::append(out, record, index, kept);
            out.truncate(start + self.snap_length as usize);
            let captured = extra + out.len() - start;
            let header = PacketHeader {
                seconds: (seconds as u32).into(),
                nanoseconds: (nanoseconds as u32).into(),
                captured: (captured as u32).into(),
                length: ((extra + length) as u32).into(),
            };
            let erf = ErfHeader {
                time: ((seconds << 32) | ((nanoseconds << 32) / SECOND)).into(),
                kind: INFINIBAND,
                flags: OF_VARYING_LENGTH,
                record_length: (captured as u16).into(),
                lost: 0.into(),
                wire_length: (length as u16).into(),
            };
            out[head..start - extra].copy_from_slice(header.as_bytes());
            out[start - extra..start].copy_from_slice(&erf.as_bytes()[..extra]);
        }
        count
    }

    /// How many whole packets `appended` starts with, and how long they are.
    pub fn whole_packets(appended: &[u8]) -> (u64, usize) {
        let rests = std::iter::successors(Some(appended), |rest| {
            let (header, after) = PacketHeader::read_from_prefix(rest).ok()?;
            after.get(header.captured.get() as usize..)
        });
        (0..).zip(rests).last().map_or((0, 0), |(count, rest)| (count, appended.len() - rest.len()))
    }
}
