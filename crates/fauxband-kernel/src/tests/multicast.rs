//! Attaching QPs to groups, and what that keeps from being destroyed.

use super::machine::Machine;
use super::{errno, requests};
use fauxband_wire::Errno;
use fauxband_wire::ib::{Gid, Guid};
use fauxband_wire::uverbs::write::command::{ATTACH_MCAST, DETACH_MCAST};

const RC_QP: u32 = 0;
const UD_QP: u32 = 3;
const MLID: u16 = 0xc001;

fn group(number: u64) -> Gid {
    Gid::new(0xff12 << 48, Guid(number))
}

fn machine() -> Machine {
    Machine::after(&[requests::creations(), vec![requests::new_ud_qp()]].concat())
}

fn change(machine: &mut Machine, command: u32, qp: u32, gid: Gid, lid: u16) -> Result<(), Errno> {
    machine.call(&requests::membership(command, qp, gid, lid)).map_err(errno)
}

#[test]
fn only_a_ud_qp_attaches_and_only_to_a_multicast_address() {
    let (mut machine, unicast) = (machine(), Gid::new(Gid::DEFAULT_PREFIX, Guid(1)));
    let bad = [
        (RC_QP, group(1), MLID),
        (UD_QP, unicast, MLID),
        (UD_QP, group(1), 0xbfff),
        (UD_QP, group(1), 0xffff),
    ];
    for (qp, gid, lid) in bad {
        assert_eq!(change(&mut machine, ATTACH_MCAST, qp, gid, lid), Err(Errno::EINVAL));
    }
    assert_eq!(change(&mut machine, ATTACH_MCAST, UD_QP, group(1), MLID), Ok(()));
}

#[test]
fn a_qp_cannot_be_destroyed_until_each_attachment_is_undone_once() {
    let mut machine = machine();
    for lid in [MLID, MLID, MLID + 1] {
        change(&mut machine, ATTACH_MCAST, UD_QP, group(1), lid).unwrap();
    }
    for lid in [MLID, MLID + 1] {
        assert_eq!(machine.call(&requests::free_qp(UD_QP)).map_err(errno), Err(Errno::EBUSY));
        let mut detach = |gid| change(&mut machine, DETACH_MCAST, UD_QP, gid, lid);
        let outcomes = [detach(group(2)), detach(group(1)), detach(group(1))];
        assert_eq!(outcomes, [Err(Errno::EINVAL), Ok(()), Err(Errno::EINVAL)]);
    }
    machine.call(&requests::free_qp(UD_QP)).unwrap();
}

#[test]
fn an_adapters_attachments_run_out_and_come_back_when_the_file_is_closed() {
    let mut machine = machine();
    let room = u64::from(fauxband_transport::adapter::capacity::ATTACHMENTS);
    for number in 0..room {
        change(&mut machine, ATTACH_MCAST, UD_QP, group(number), MLID).unwrap();
    }
    assert_eq!(change(&mut machine, ATTACH_MCAST, UD_QP, group(room), MLID), Err(Errno::ENOMEM));
    assert!(!machine.has_room_to_attach(group(room)));
    machine.close_everything();
    assert_eq!(machine.holdings(), Default::default());
    assert!(machine.has_room_to_attach(group(room)));
}
