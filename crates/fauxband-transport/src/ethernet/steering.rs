//! Which receive queues get a frame: flow rules choose receivers, and a hash chooses among a
//! receiver's queues.

use super::{Fields, protocol};
use arrayvec::ArrayVec;
use fauxband_wire::Checked;
use fauxband_wire::ib::Qpn;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, TryFromBytes};

/// Of each adapter.
pub const MAX_RULES: u32 = 1024;
pub const MAX_FLOW_COUNTERS: u32 = 1024;
/// In all the indirection tables of an adapter together.
pub const MAX_TABLE_ENTRIES: u32 = 1 << 14;
pub const HASH_KEY_BYTES: usize = 40;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Pattern {
    pub value: Fields,
    pub mask: Fields,
}

impl Pattern {
    pub fn matches(&self, fields: &Fields) -> bool {
        let wanted = self.value.as_bytes().iter().zip(self.mask.as_bytes());
        fields.as_bytes().iter().zip(wanted).all(|(byte, (value, mask))| byte & mask == *value)
    }

    /// False if the value has bits that the mask hides.
    pub fn can_match(&self) -> bool {
        self.matches(&self.value)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub enum Stage {
    #[default]
    Unused,
    Inbound,
    Outbound,
    /// It gets a copy of every frame in both directions, before the others see it.
    Sniffer,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub enum Action {
    #[default]
    Deliver,
    Drop,
    /// Nothing but to decide where the search goes on.
    Pass,
}

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Rule {
    pub stage: Checked<Stage>,
    pub action: Checked<Action>,
    /// 0 for any.
    pub port: u8,
    /// Lower ones are searched first.
    pub level: u8,
    /// After a match, the search goes on at this level.
    pub next_level: u8,
    pub pattern: Pattern,
    pub padding: [u8; 5],
    pub receiver: Receiver,
    /// Within a level, the lowest that matches wins. Rules that share one all act.
    pub entry: u64,
    pub tag: u32,
    /// 0 for none.
    pub counter: u32,
}

impl Rule {
    /// A `next_level` that ends the search.
    pub const END: u8 = u8::MAX;
}

/// Of the rules of one stage that match a frame, keeps those that act on it.
pub fn keep_winners(matching: &mut Vec<Rule>) {
    matching.sort_unstable_by_key(|rule| (rule.level, rule.entry));
    let (mut from_level, mut winner) = (0, None);
    matching.retain(|rule| {
        if rule.level >= from_level {
            (from_level, winner) = (rule.next_level, Some(rule.entry));
        }
        winner == Some(rule.entry)
    });
}

/// Where a rule sends frames: one queue, or those of a table.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Receiver {
    /// One receiver gets a frame once from each stage, however many rules name it.
    pub number: u32,
    pub domain: u32,
    /// Whether it takes what its own domain sends.
    pub takes_own_unicast: Checked<bool>,
    pub takes_own_multicast: Checked<bool>,
    pub hash: Hash,
    /// If `table_size` is 0.
    pub queue: Qpn,
    pub table_start: u32,
    pub table_size: u32,
}

impl Receiver {
    pub fn takes_from_own_domain(&self, fields: &Fields) -> bool {
        if fields.is_multicast() {
            self.takes_own_multicast.get()
        } else {
            self.takes_own_unicast.get()
        }
    }
}

/// Receive-side scaling by the Toeplitz function. Fields count only in a frame that has this
/// version of IP, or this protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Hash {
    pub key: [u8; HASH_KEY_BYTES],
    pub ip_version: u8,
    pub protocol: u8,
    /// Whether the source's counts, and whether the destination's does.
    pub addresses: [Checked<bool>; 2],
    pub ports: [Checked<bool>; 2],
}

impl Default for Hash {
    fn default() -> Self {
        Self::new_zeroed()
    }
}

/// What steering has found out about a frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Marks {
    pub tag: u32,
    pub hash: u32,
    /// How many of each went into the hash.
    pub hashed_addresses: u16,
    pub hashed_ports: u16,
}

impl Hash {
    pub fn of(&self, fields: &Fields) -> Marks {
        let (mut marks, mut input) = (Marks::default(), ArrayVec::<u8, 36>::new());
        let start = if fields.ip_version == 4 { Fields::IPV4_AT } else { 0 };
        for (address, counts) in
            [fields.source_ip, fields.destination_ip].iter().zip(self.addresses)
        {
            if counts.get() && fields.ip_version == self.ip_version {
                input.extend(address[start..].iter().copied());
                marks.hashed_addresses += 1;
            }
        }
        let is_tcp = fields.protocol == protocol::TCP;
        let ports = if is_tcp { fields.tcp_ports } else { fields.udp_ports };
        for (port, counts) in ports.iter().zip(self.ports) {
            if counts.get() && fields.protocol == self.protocol && fields.is_fragment == 0 {
                input.extend(port.to_bytes());
                marks.hashed_ports += 1;
            }
        }
        Marks { hash: self.toeplitz(&input), ..marks }
    }

    /// Each set bit of the input contributes the 32 bits of the key that start at its position.
    fn toeplitz(&self, input: &[u8]) -> u32 {
        let mut hash = 0;
        for (byte, window) in input.iter().zip(self.key.windows(5)) {
            let window = window.iter().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
            for bit in (0..8).filter(|bit| byte & 0x80 >> bit != 0) {
                hash ^= (window >> (8 - bit)) as u32;
            }
        }
        hash
    }
}

/// An adapter's tables, as its firmware writes them. The firmware decides what goes where.
pub trait Steering {
    /// `index` is below [`MAX_RULES`]. The default rule is none.
    fn set_rule(&self, index: u32, rule: Rule);
    /// They end within [`MAX_TABLE_ENTRIES`].
    fn set_table_entries(&self, start: u32, queues: &[Qpn]);
    /// The frames and bytes that the rules with this counter have acted on.
    fn read_counter(&self, counter: u32, clear: bool) -> [u64; 2];
    /// For how many nanoseconds a frame may wait for a receive. After one has waited in vain, the
    /// driver is told, and none waits until this is called again.
    fn set_drop_delay(&self, nanoseconds: u64);
}
