//! User-mode registrations (UMR), which bind windows and configure indirect keys, and the lists of
//! entries that they share with `CREATE_MKEY`.

use super::layout::{SEGMENT, UmrControl, UmrKey};
use fauxband_transport::work::{Configuration, Sge, Verb, WorkRequest};
use fauxband_wire::ib::Key;
use fauxband_wire::memory::{Extent, Sets};
use fauxband_wire::verbs::Access;
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, transmute};

const INLINE: u8 = 1 << 7;
const CHECK_FREE: u8 = 1 << 5;
const CHECK_QPN: u8 = 1 << 3;
const FREE: u8 = 1 << 6;
/// Stands where a first entry has its key.
const REPEAT_BLOCK: u32 = 0x400;

/// The bits of `mkey_mask`.
const SETS_STATE: u64 = 1 << 29;
const SETS_LOCAL_READ: u64 = 1 << 17;
const FIELDS: [(u64, Sets); 4] =
    [(1 << 0, Sets::LENGTH), (1 << 6, Sets::START), (1 << 13, Sets::TAG), (1 << 14, Sets::QP)];
/// Each right's bit in `mkey_mask`, and in `access_flags`.
const RIGHTS: [(u64, u8, Access); 4] = [
    (1 << 18, 1 << 3, Access::LOCAL_WRITE),
    (1 << 19, 1 << 4, Access::REMOTE_READ),
    (1 << 20, 1 << 5, Access::REMOTE_WRITE),
    (1 << 21, 1 << 6, Access::REMOTE_ATOMIC),
];

pub type Octoword = [u8; SEGMENT];

fauxband_wire::c_structs! {
    struct Klm = mlx5_wqe_umr_klm_seg { byte_count: U32, mkey: U32, address: U64 }
    struct RepeatBlock = mlx5_wqe_umr_repeat_block_seg {
        byte_count: U32, op: U32, repeat_count: U32, reserved: U16, num_ent: U16,
    }
    struct Repeated = mlx5_wqe_umr_repeat_ent_seg {
        stride: U16, byte_count: U16, memkey: U32, va: U64,
    }
}

/// Gives each entry and its stride to `add`, and returns how often they repeat. `None` if a repeat
/// block does not agree with what follows it.
pub fn read_list(mut list: &[Octoword], mut add: impl FnMut(Sge, u32)) -> Option<u32> {
    let block = list.first().map_or(RepeatBlock::default(), |&first| transmute!(first));
    if block.op == REPEAT_BLOCK {
        let mut bytes = 0;
        for &octoword in list.get(1..1 + usize::from(block.num_ent.get()))? {
            let Repeated { stride, byte_count, memkey, va } = transmute!(octoword);
            let length = byte_count.get().into();
            add(Sge { address: va.get(), length, key: Key(memkey.get()) }, stride.get().into());
            bytes += length;
        }
        return (block.byte_count == bytes).then_some(block.repeat_count.get());
    }
    while let Some(unpadded) = list.strip_suffix(&[Octoword::default()]) {
        list = unpadded;
    }
    for &octoword in list {
        let Klm { byte_count, mkey, address } = transmute!(octoword);
        add(Sge { address: address.get(), length: byte_count.get(), key: Key(mkey.get()) }, 0);
    }
    Some(1)
}

/// `body` follows the control segment. `None` if it is malformed, or asks for what only the kernel
/// and the signature and crypto offloads use.
#[cold]
pub fn decode(key: Key, body: &[u8], into: &mut WorkRequest) -> Option<Verb> {
    let (control, body) = UmrControl::read_from_prefix(body).ok()?;
    let (context, body) = UmrKey::read_from_prefix(body).ok()?;
    let (mut mask, frees) = (control.mkey_mask.get(), context.free & FREE != 0);
    let mut takes = |bit: u64| {
        let was_set = mask & bit != 0;
        mask &= !bit;
        was_set
    };
    let mut change = Configuration {
        key,
        tag: context.qpn_mkey.get() as u8,
        sets: FIELDS.into_iter().filter(|(bit, _)| takes(*bit)).map(|(_, set)| set).collect(),
        access: Access::empty(),
        access_mask: Access::empty(),
        rounds: 0,
        covers: Extent::new(context.start_addr.get(), context.len.get()),
    };
    for (bit, flag, right) in RIGHTS {
        change.access_mask.set(right, takes(bit));
        change.access.set(right, context.access_flags & flag != 0);
    }
    if takes(SETS_STATE) {
        change.sets |= if frees { Sets::FREE } else { Sets::VALID };
    }
    if mask & !SETS_LOCAL_READ != 0 || control.translation_offset != 0 {
        return None;
    }
    if change.sets.contains(Sets::FREE) && control.flags & CHECK_QPN != 0 {
        return Some(Verb::Invalidate(key));
    }
    change.sets.set(Sets::ONLY_IF_FREE, control.flags & CHECK_FREE != 0);
    if let octowords @ 1.. = usize::from(control.klm_octowords.get()) {
        let list = body.as_chunks().0.get(..octowords).filter(|_| control.flags & INLINE != 0)?;
        change.sets |= Sets::LIST;
        change.rounds = read_list(list, |buffer, stride| {
            into.buffers.push(buffer);
            into.inline.extend(stride.to_ne_bytes());
        })?;
    }
    Some(Verb::Configure(change))
}
