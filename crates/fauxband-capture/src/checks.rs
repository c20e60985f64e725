//! The two CRCs that end a packet (7.8, and annexes A16 and A17).

use crc::{Algorithm, Crc, Table};
use fauxband_link::Framing;
use fauxband_wire::bits::Field;
use fauxband_wire::headers::{Bth, Ethernet, Ipv4, Lrh, Udp};
use fauxband_wire::ib::Grh;
use zerocopy::{FromBytes, IntoBytes};

static VARIANT: Crc<u16, Table<16>> = Crc::<u16, Table<16>>::new(&Algorithm {
    width: 16,
    poly: 0x100b,
    init: 0xffff,
    refin: true,
    refout: true,
    xorout: 0xffff,
    check: 0x0a3d,
    residue: 0x556f,
});

/// Of all that comes before it.
pub fn vcrc(packet: &[u8]) -> [u8; 2] {
    VARIANT.checksum(packet).to_le_bytes()
}

/// A packet on its way into the ICRC.
struct Masking<'a> {
    crc: crc32fast::Hasher,
    rest: &'a [u8],
}

impl Masking<'_> {
    fn take<T: Field>(&mut self, mask: impl FnOnce(T) -> T) {
        let (mut bytes, length) = ([0; Ipv4::BITS / 8], T::BITS / 8);
        mask(T::decode(self.rest)).encode(&mut bytes);
        self.crc.update(&bytes[..length]);
        self.rest = &self.rest[length..];
    }

    /// Or an IPv6 header. Only the version stays of the first word.
    fn take_grh(&mut self) {
        let Ok((grh, rest)) = Grh::read_from_prefix(self.rest) else { return };
        let version_class_flow = (grh.version_class_flow.get() | u32::MAX >> 4).into();
        self.crc.update(Grh { version_class_flow, hop_limit: 0xff, ..grh }.as_bytes());
        self.rest = rest;
    }
}

/// Of all that comes before it, with ones for the fields that may change on the way.
pub fn icrc(framing: Framing, packet: &[u8]) -> [u8; 4] {
    let mut all = Masking { crc: crc32fast::Hasher::new(), rest: packet };
    if framing == Framing::Local {
        all.take(|lrh| Lrh { virtual_lane: 0xf, ..lrh });
    } else {
        // A router makes a new LRH, and RoCE has none.
        let link = if framing == Framing::Global { Lrh::BITS } else { Ethernet::BITS };
        all.crc.update(&[0xff; Lrh::BITS / 8]);
        all.rest = &packet[link / 8..];
        if framing == Framing::RoceV2 && Ethernet::decode(packet).kind == Ethernet::IPV4 {
            all.take(|ip| Ipv4 { traffic_class: 0xff, hop_limit: 0xff, checksum: 0xffff, ..ip });
        } else {
            all.take_grh();
        }
        if framing == Framing::RoceV2 {
            all.take(|udp| Udp { checksum: 0xffff, ..udp });
        }
    }
    all.take(|bth| Bth { variant: 0xff, ..bth });
    all.crc.update(all.rest);
    all.crc.finalize().to_le_bytes()
}
