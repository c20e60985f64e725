//! Whatever a program puts in its send queue is worked off, and stays inside its regions.

use super::entries::{self, Entry, Segment};
use super::fabric::{FENCE, Fabric, LID, Qp, REGION_BYTES};
use super::repeatable;
use fauxband_transport::adapter::Hardware;
use fauxband_transport::keys::{KeyContext, KeyKind};
use fauxband_wire::ib::Key;
use fauxband_wire::verbs::Service;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use std::cell::{Cell, RefCell};

/// Pure noise fails the first check, so most entries are nearly right.
#[derive(Clone, Debug)]
struct Draft {
    opcode: u8,
    flags: u8,
    /// Of the sender's bytes and of the receiver's, from the start of their regions.
    offsets: [i64; 2],
    lengths: Vec<u32>,
    inline: bool,
    through_window: bool,
    noise: Vec<Segment>,
    damage: Vec<(Index, u8)>,
}

fn draft() -> impl Strategy<Value = Draft> {
    const OPCODES: &[u8] = &[0x00, 0x01, 0x08, 0x09, 0x0a, 0x0b, 0x10, 0x11, 0x12, 0x25];
    let opcode = prop_oneof![19 => select(OPCODES), 1 => any::<u8>()];
    let end = REGION_BYTES as i64;
    let offset =
        || prop_oneof![(0..64_i64).prop_map(|word| word * 8), -16..16_i64, end - 64..end + 16];
    let length = || prop_oneof![Just(8), 0..64_u32, 0..400_u32];
    let lengths = prop_oneof![3 => vec(length(), 1), 1 => vec(length(), 0..4)];
    let noise = prop_oneof![6 => Just(Vec::new()), 1 => vec(any::<Segment>(), 0..62)];
    let damage = prop_oneof![2 => Just(Vec::new()), 1 => vec(any::<(Index, u8)>(), 1..4)];
    (opcode, any::<(u8, bool, bool)>(), [offset(), offset()], lengths, noise, damage).prop_map(
        |(opcode, (flags, inline, through_window), offsets, lengths, noise, damage)| Draft {
            opcode,
            flags,
            offsets,
            lengths,
            inline,
            through_window,
            noise,
            damage,
        },
    )
}

impl Draft {
    fn encode(&self, from: &Qp, to: &Qp, window: Key) -> Vec<u8> {
        use entries::{data, inline, remote, words};
        let local = from.address.wrapping_add_signed(self.offsets[0]);
        let far = to.address.wrapping_add_signed(self.offsets[1]);
        let target = match self.through_window {
            true => remote(window, self.offsets[0] as u64),
            false => remote(to.key, far),
        };
        let mut body = match self.opcode {
            _ if from.context.service == Service::Ud => {
                vec![words([0, 0, to.context.qpn.0, LID.0.into()])]
            }
            0x08 | 0x09 | 0x10 => vec![target],
            0x11 | 0x12 => vec![target, words([1, 2, 0, 0])],
            0x25 => {
                let mut bind = vec![Segment::default(); 8];
                bind[0] = words([1 << 31, 0, 0, 1 << 13]);
                bind[3] = words([0x70 << 8, window.tag().into(), 0, 0]);
                bind[7] = data(to.key, far, 512);
                bind
            }
            _ => Vec::new(),
        };
        body.splice(..0, super::targets::target_segment(to).filter(|_| self.opcode != 0x25));
        for &length in &self.lengths {
            match self.inline && self.opcode < entries::READ {
                true => body.extend(inline(&vec![1; length as usize])),
                false => body.push(data(from.key, local, length)),
            }
        }
        body.extend(&self.noise);
        body.truncate(62);
        let entry = Entry { opcode: self.opcode, flags: self.flags, immediate: window.0, body };
        let mut bytes = entry.encode(from.context.qpn.0, from.sends.posted);
        for &(place, byte) in &self.damage {
            *place.get_mut(&mut bytes) = byte;
        }
        bytes
    }
}

#[test]
fn any_entries_are_worked_off_without_touching_unregistered_memory() {
    let mut fabric = Fabric::new();
    let (sender, receiver) = (fabric.admit(), fabric.admit());
    let (fabric, deliveries) = (RefCell::new(fabric), Cell::new(0));
    let service = select(&[
        Service::Rc,
        Service::Rc,
        Service::Uc,
        Service::Ud,
        Service::XrcSend,
        Service::Dci,
    ]);
    proptest!(repeatable(3000), |(service in service, drafts in vec(draft(), 1..=4))| {
        let mut fabric = fabric.borrow_mut();
        let (mut from, mut to, mut srq) = if matches!(service, Service::XrcSend | Service::Dci) {
            let (from, to, srq) = fabric.with_target([&sender, &receiver], service);
            (from, to, Some(srq))
        } else {
            let (from, to) = fabric.pair([&sender, &receiver], service, None);
            (from, to, None)
        };
        let window = KeyContext { kind: KeyKind::Window1, ..KeyContext::default() };
        let window = fabric.control.hardware(0).create_key(window).unwrap();
        for draft in &drafts {
            let address = to.address.wrapping_add_signed(draft.offsets[1]);
            let buffer = entries::data(to.key, address, 512);
            match &mut srq {
                Some(srq) => srq.post_shared(buffer),
                None => to.post_receive(buffer),
            }
            from.post_bytes(&draft.encode(&from, &to, window));
        }
        sender.settle(from.slot);
        fabric.control.take_notices();

        let requester = fabric.tables.qps[from.slot as usize].send.0.peek().requester;
        assert_eq!(requester.oldest(), from.sends.posted, "an entry was left behind");
        for region in [from.region(), to.region()] {
            assert!(!region.windows(4).any(|bytes| bytes == &FENCE[..4]), "read outside a region");
        }
        deliveries.set(deliveries.get() + u32::from(to.region() != [0; REGION_BYTES]));
    });
    assert!(deliveries.get() > 300, "too few entries got as far as a copy: {deliveries:?}");
}
