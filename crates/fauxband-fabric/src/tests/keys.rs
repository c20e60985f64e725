//! M_Keys and CC_Keys, and the traps that tell of violations and other changes.

use super::*;
use fauxband_wire::mad::congestion::{self, KeyInfo};
use fauxband_wire::mad::subnet::{BadMKeyNotice, MellanoxPortInfo, Notice, trap};

const KEY: u64 = 0x1234_5678;

fn protected(level: u8, lease: u16) -> Subnet {
    let mut subnet = subnet_of(star());
    let protect = |info: &mut PortInfo| {
        (info.lid, info.sm_lid) = (Lid(1), Lid(7));
        (info.m_key, info.m_key_protection, info.m_key_lease) = (KEY, level, lease);
    };
    subnet.change(0, protect).unwrap();
    subnet
}

/// The M_Key in the answer, if there is one.
fn try_key(subnet: &mut Subnet, method: u8, key: u64) -> Option<u64> {
    let same = PortInfo { state: 0, physical_state: 0, ..subnet.port_info(0) };
    let mut request = smp(method, attribute::PORT_INFO, 0, same);
    request.smp_mut().m_key = key.into();
    subnet.ask(0, &request).map(|reply| PortInfo::decode(&reply.smp().data).m_key)
}

#[test]
fn each_protection_level_hides_more_from_the_wrong_key() {
    for (level, shown) in [(0, Some(KEY)), (1, Some(0)), (2, None), (3, None)] {
        let mut subnet = protected(level, 0);
        assert_eq!(try_key(&mut subnet, method::GET, 1), shown);
        assert_eq!(try_key(&mut subnet, method::SET, 1), None);
        assert_eq!(subnet.port_info(0).m_key_violations, 1 + u16::from(shown.is_none()));
        assert_eq!(try_key(&mut subnet, method::GET, KEY), Some(KEY));
        assert_eq!(try_key(&mut subnet, method::SET, KEY), Some(KEY));
    }
}

#[test]
fn protection_ends_a_lease_after_the_first_violation_unless_the_key_is_used() {
    let mut subnet = protected(2, 10);
    let mut get_at = |now, key| {
        subnet.set_time(now);
        try_key(&mut subnet, method::GET, key)
    };
    assert_eq!(get_at(100 * SECOND, 1), None);
    assert_eq!(get_at(109 * SECOND, KEY), Some(KEY));
    assert_eq!(get_at(111 * SECOND, 1), None);
    assert_eq!(get_at(121 * SECOND - 1, 1), None);
    assert_eq!(get_at(121 * SECOND, 1), Some(KEY));
}

#[test]
fn a_lease_of_zero_is_for_ever() {
    let mut subnet = protected(2, 0);
    for now in [0, 1 << 60] {
        subnet.set_time(now);
        assert_eq!(try_key(&mut subnet, method::GET, 1), None);
    }
}

#[test]
fn an_adapters_open_port_does_not_open_its_other_one() {
    let mut topology = star();
    let node = &mut topology.nodes[0];
    node.port_count = 2;
    node.addresses.push(node.addresses[0]);
    node.addresses[1].guid.0 += 1;
    let mut subnet = subnet_of(topology);
    subnet.change(0, |info| (info.m_key, info.m_key_protection) = (KEY, 1)).unwrap();
    let no_fdr10 = MellanoxPortInfo { state_change_enable: 1, ..Field::ZERO };
    let sets = [
        smp(method::SET, attribute::PORT_INFO, 1, PortInfo::ZERO),
        smp(method::SET, attribute::MELLANOX_PORT_INFO, 1, no_fdr10),
    ];
    for set in sets {
        assert_eq!(status_of(&subnet.ask(1, &set).unwrap()), Err(Status::BAD_VALUE));
    }
    assert!(subnet.ports[0].fdr10.enabled);
    let reply = subnet.ask(1, &smp(method::GET, attribute::PORT_INFO, 1, 0_u8)).unwrap();
    assert_eq!((PortInfo::decode(&reply.smp().data).m_key, subnet.port_info(0).m_key), (0, KEY));
}

#[test]
fn a_violation_sends_trap_256_with_its_sender_and_key() {
    let mut subnet = protected(0, 0);
    try_key(&mut subnet, method::SET, 99);
    let [(0, to, mad)] = subnet.take_due_traps()[..] else { panic!("not one trap") };
    let notice = Notice::decode(&mad.smp().data);
    assert_eq!((to.lid, notice.trap, notice.issuer), (Lid(7), trap::BAD_M_KEY, Lid(1)));
    let BadMKeyNotice { lid, method, attribute, m_key, .. } = Field::decode(&notice.details);
    assert_eq!((lid, method, attribute, m_key), (Lid(7), method::SET, attribute::PORT_INFO, 99));
}

#[test]
fn a_trap_is_repeated_each_second_until_its_own_repress_comes() {
    let mut subnet = protected(0, 0);
    subnet.set_is_sm(0, true);
    let mut repress = subnet.take_due_traps()[0].2;
    assert_eq!(Notice::decode(&repress.smp().data).trap, trap::CAPABILITIES);
    repress.header.method = method::TRAP_REPRESS;
    let (mut for_another, mut with_bad_key) = (repress, repress);
    for_another.header.transaction += 1;
    with_bad_key.smp_mut().m_key += 1;
    for (second, useless) in [(1, for_another), (2, with_bad_key)] {
        subnet.ask(0, &useless);
        assert_eq!(subnet.take_due_traps(), []);
        assert_eq!(subnet.next_trap_time(), Some(second * SECOND));
        subnet.set_time(second * SECOND);
        assert_eq!(subnet.take_due_traps().len(), 1);
    }
    subnet.ask(0, &repress);
    assert_eq!(subnet.next_trap_time(), None);
}

#[test]
fn a_switch_gives_up_a_link_trap_that_nobody_represses() {
    let mut subnet = Managed::new(star()).subnet;
    subnet.unplug(1);
    let mut sent = Vec::new();
    while let Some(time) = subnet.next_trap_time() {
        subnet.set_time(time);
        let traps = subnet.take_due_traps().into_iter();
        sent.extend(traps.map(|(port, _, mad)| (port, Notice::decode(&mad.smp().data).trap)));
    }
    assert_eq!(sent, [(SWITCH, trap::LINK_STATE); 5]);
}

#[test]
fn a_cc_key_guards_sets_and_if_protected_gets_until_its_lease_ends() {
    let mut subnet = subnet_of(star());
    let mut ask = |now, method, key: u64, info: KeyInfo| {
        let mut mad = Mad::request(class::CONGESTION, method, congestion::attribute::KEY_INFO, 0);
        mad.gmp_mut().key = key.into();
        fill(&mut mad.gmp_mut().data, info);
        subnet.set_time(now * SECOND);
        subnet.ask(SWITCH + 1, &mad).map(|reply| KeyInfo::decode(&reply.gmp().data))
    };
    let open = KeyInfo { key: KEY, lease: 5, ..Field::ZERO };
    let closed = KeyInfo { protected: true, ..open };
    assert_eq!(ask(0, method::SET, 0, open), Some(open));
    assert_eq!(ask(0, method::SET, 0, closed), None);
    assert_eq!(ask(0, method::GET, 0, closed), Some(KeyInfo { violations: 1, ..open }));
    assert_eq!(ask(0, method::SET, KEY, closed), Some(closed));
    assert_eq!(ask(10, method::GET, 0, closed), None);
    assert_eq!(ask(14, method::GET, 0, closed), None);
    assert_eq!(ask(15, method::GET, 0, closed), Some(KeyInfo { violations: 2, ..open }));
}
