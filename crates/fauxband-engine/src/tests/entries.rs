//! The bytes that libmlx5 puts in its rings and takes from them.

use fauxband_wire::ib::Key;

pub type Segment = [u8; 16];

pub const WRITE: u8 = 0x08;
pub const WRITE_WITH_IMMEDIATE: u8 = 0x09;
pub const SEND: u8 = 0x0a;
pub const READ: u8 = 0x10;
pub const SIGNALLED: u8 = 0x08;
pub const BLOCK: usize = 64;

pub fn words(words: [u32; 4]) -> Segment {
    zerocopy::transmute!(words.map(u32::to_be_bytes))
}

pub fn data(key: Key, address: u64, length: u32) -> Segment {
    words([length, key.0, (address >> 32) as u32, address as u32])
}

pub fn remote(key: Key, address: u64) -> Segment {
    words([(address >> 32) as u32, address as u32, key.0, 0])
}

pub fn inline(bytes: &[u8]) -> Vec<Segment> {
    let mut padded = [&(1 << 31 | bytes.len() as u32).to_be_bytes(), bytes].concat();
    padded.resize(padded.len().next_multiple_of(size_of::<Segment>()), 0);
    padded.as_chunks().0.to_vec()
}

/// A send queue entry, less what depends on its place.
#[derive(Clone, Debug)]
pub struct Entry {
    pub opcode: u8,
    pub flags: u8,
    pub immediate: u32,
    pub body: Vec<Segment>,
}

impl Entry {
    pub fn signalled(opcode: u8, body: &[Segment]) -> Self {
        Self { opcode, flags: SIGNALLED, immediate: 0, body: body.to_vec() }
    }

    pub fn encode(&self, qpn: u32, index: u16) -> Vec<u8> {
        let first = u32::from(index) << 8 | u32::from(self.opcode);
        let second = qpn << 8 | (1 + self.body.len() as u32);
        [&words([first, second, self.flags.into(), self.immediate]), self.body.as_flattened()]
            .concat()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cqe {
    pub index: u16,
    /// 0 for success.
    pub syndrome: u8,
}

impl Cqe {
    pub const UNWRITTEN: [u8; BLOCK] = [0xf0; BLOCK];

    pub fn decode(bytes: &[u8; BLOCK]) -> Option<Self> {
        let &[.., syndrome, _, _, _, _, high, low, _, kind] = bytes;
        let (index, failed) = (u16::from_be_bytes([high, low]), kind >> 4 >= 13);
        (kind >> 4 != 15).then_some(Self { index, syndrome: if failed { syndrome } else { 0 } })
    }

    pub fn successes(count: u16) -> Vec<Self> {
        (0..count).map(|index| Self { index, syndrome: 0 }).collect()
    }
}
