//! RDMA netlink's requests, good and bad.

use super::damage;
use super::machine::Machine;
use super::requests::{Request, creations};
use fauxband_wire::Errno;
use fauxband_wire::netlink::{self, Header, Payload, flag};
use fauxband_wire::nldev::{self, attribute::*, command};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use std::cell::RefCell;

const PORT: u32 = 77;

fn request(command: u16, flags: u16, numbers: &[(u16, u32)], client: &str) -> Vec<u8> {
    let mut payload = Payload::default();
    numbers.iter().for_each(|&(id, number)| _ = payload.put(id, number));
    if !client.is_empty() {
        payload.put_text(CHARDEV_TYPE, client);
    }
    let (nlmsg_type, nlmsg_flags) = (nldev::message_type(command), flags | flag::REQUEST);
    netlink::message(
        Header { nlmsg_type, nlmsg_flags, nlmsg_seq: 9, ..Header::default() },
        &payload.0,
    )
}

/// Each message's type and payload, once its framing has been checked.
fn ask(machine: &mut Machine, datagram: &[u8]) -> Vec<(u16, Vec<u8>)> {
    let answers = machine.netlink(PORT, datagram);
    let parse = |datagram: &Vec<u8>| {
        let (header, payload) = netlink::messages(datagram).next().unwrap();
        assert_eq!((header.nlmsg_len as usize).next_multiple_of(4), datagram.len());
        assert_eq!(header.nlmsg_pid, PORT);
        (header.nlmsg_type, payload.to_vec())
    };
    let messages: Vec<_> = answers.datagrams.iter().map(parse).collect();
    let failures = messages.iter().filter(|it| code(it).is_some_and(|errno| errno != Errno(0)));
    assert_eq!(failures.count(), answers.refusals.len(), "each failure has its reason");
    messages
}

fn code((kind, payload): &(u16, Vec<u8>)) -> Option<Errno> {
    let code = payload.first_chunk().filter(|_| matches!(*kind, netlink::ERROR | netlink::DONE))?;
    Some(Errno(-i32::from_ne_bytes(*code)))
}

#[test]
fn damaged_requests_are_answered_or_ignored_and_change_nothing() {
    let everything =
        [(DEV_INDEX, 0), (PORT_INDEX, 1), (RES_LQPN, 0x48), (RES_PDN, 1), (RES_CQN, 1)];
    let shapes =
        [(flag::DUMP, &everything[..1]), (flag::DUMP, &everything), (flag::ACK, &everything)];
    let good: Vec<Vec<u8>> = (0..=command::STAT_GET_STATUS + 1)
        .flat_map(|command| shapes.map(|(flags, numbers)| request(command, flags, numbers, "umad")))
        .collect();
    let machine = RefCell::new(Machine::after(&creations()));
    let before = machine.borrow().holdings();
    let config = Config {
        cases: 5000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let cases = (vec(any::<Index>(), 1..3), vec(damage(), 0..4));
    let outcome = TestRunner::new(config).run(&cases, |(which, damages)| {
        let bytes = which.iter().flat_map(|index| index.get(&good).clone()).collect();
        let mut datagram = Request { is_ioctl: false, bytes };
        damages.iter().for_each(|damage| damage.apply(&mut datagram));
        let answers = ask(&mut machine.borrow_mut(), &datagram.bytes);
        if damages.is_empty() {
            prop_assert_eq!(answers.iter().filter_map(code).count(), which.len());
        }
        Ok(())
    });
    assert_eq!(
        (outcome.map_err(|it| it.to_string()), machine.borrow().holdings()),
        (Ok(()), before)
    );
}

#[test]
fn bad_requests_get_linuxs_errors() {
    let (device, port) = ((DEV_INDEX, 0), (PORT_INDEX, 1));
    let mut machine = Machine::after(&creations());
    for (datagram, errno) in [
        (request(command::GET, 0, &[], ""), Errno::EINVAL),
        (request(command::GET, 0, &[(DEV_INDEX, 1)], ""), Errno::EINVAL),
        (request(command::PORT_GET, 0, &[device, (PORT_INDEX, 0)], ""), Errno::EINVAL),
        (request(command::PORT_GET, 0, &[device, (PORT_INDEX, 257)], ""), Errno::EINVAL),
        (request(command::RES_QP_GET, flag::DUMP, &[], ""), Errno::EINVAL),
        (request(command::RES_PD_GET, 0, &[device, port, (RES_PDN, 1)], ""), Errno::EINVAL),
        (request(command::RES_PD_GET, 0, &[device, (RES_PDN, 999)], ""), Errno::ENOENT),
        (request(command::GET_CHARDEV, 0, &[device, port], "uverbs"), Errno::EINVAL),
        (request(command::GET_CHARDEV, 0, &[device], "other"), Errno::EOPNOTSUPP),
        (request(command::DELLINK, 0, &[device], ""), Errno::EPERM),
        (request(99, 0, &[], ""), Errno::EINVAL),
    ] {
        let codes: Vec<_> = ask(&mut machine, &datagram).iter().map(code).collect();
        assert_eq!(codes, [Some(errno)], "{datagram:?}");
    }
}

#[test]
fn device_files_are_named_with_their_numbers() {
    let (device, port) = ((DEV_INDEX, 0), (PORT_INDEX, 1));
    let mut machine = Machine::new();
    for (client, numbers, name, number) in [
        ("uverbs", &[device][..], "uverbs0\0", 0xe7c0_u64),
        ("umad", &[device, port], "umad0\0", 0xe700),
        ("issm", &[device, port], "issm0\0", 0xe740),
    ] {
        let answers = ask(&mut machine, &request(command::GET_CHARDEV, 0, numbers, client));
        let value = |id| netlink::attributes(&answers[0].1).find(|it| it.0 == id).unwrap().1;
        assert_eq!(value(CHARDEV_NAME), name.as_bytes());
        assert_eq!(value(CHARDEV), number.to_ne_bytes());
    }
}
