use super::*;
use proptest::prelude::*;
use std::net::{Ipv4Addr, Ipv6Addr};

/// UDP from 192.168.0.1:1234 to 192.168.0.199:5678 in VLAN 5, without checksums.
fn tagged_datagram() -> Vec<u8> {
    let ethernet = [2, 0, 0, 0, 0, 2, 2, 0, 0, 0, 0, 1, 0x81, 0, 0xa0, 5, 8, 0];
    let ip = [0x45, 0, 0, 0x73, 0, 0, 0x40, 0, 64, 17, 0, 0, 192, 168, 0, 1, 192, 168, 0, 199];
    [&ethernet[..], &ip, &[0x04, 0xd2, 0x16, 0x2e, 0, 0x5f, 0, 0], &[7; 0x57]].concat()
}

const BOTH: Checksums = Checksums { ip: true, transport: true };

#[test]
fn fields_are_found_behind_a_vlan_tag() {
    let bytes = tagged_datagram();
    let frame = Frame::parse(&bytes);
    let expected = Fields {
        destination_mac: [2, 0, 0, 0, 0, 2],
        source_mac: [2, 0, 0, 0, 0, 1],
        has_customer_vlan: 1,
        vlan: 0xa005.into(),
        ether_type: ether_type::IPV4.into(),
        ip_version: 4,
        protocol: protocol::UDP,
        hop_limit: 64,
        source_ip: Fields::ipv4([192, 168, 0, 1]),
        destination_ip: Fields::ipv4([192, 168, 0, 199]),
        udp_ports: [1234.into(), 5678.into()],
        ..Fields::default()
    };
    assert_eq!(frame.fields, expected);
    let stripped = frame.without_vlan().unwrap();
    let untagged = Fields { has_customer_vlan: 0, vlan: 0.into(), ..expected };
    assert_eq!(Frame::parse(&stripped).fields, untagged);
}

#[test]
fn inserted_checksums_are_right_and_cover_the_payload() {
    let mut bytes = tagged_datagram();
    assert_eq!(Frame::parse(&bytes).verify(), Checksums { ip: false, transport: true });
    finish(&mut bytes, BOTH);
    assert_eq!(bytes[28..30], [0xb8, 0x61]);
    assert_eq!(Frame::parse(&bytes).verify(), BOTH);
    *bytes.last_mut().unwrap() ^= 1;
    assert_eq!(Frame::parse(&bytes).verify(), Checksums { ip: true, transport: false });
}

/// The vectors of Microsoft's specification of receive-side scaling.
#[test]
fn the_hash_is_toeplitz() {
    let key = [0x6d5a56da255b0ec2_u64, 0x4167253d43a38fb0, 0xd0ca2bcbae7b30b4, 0x77cb2da38030f20c];
    let key = [key.map(u64::to_be_bytes).concat(), 0x6a42b73bbeac01fa_u64.to_be_bytes().into()];
    let hash = |ip_version, ports, fields| {
        let (key, protocol) = (key.concat().try_into().unwrap(), protocol::TCP);
        Hash { key, ip_version, protocol, addresses: [true.into(); 2], ports: [ports; 2] }
            .of(fields)
            .hash
    };
    let ipv4 = |text: &str| Fields::ipv4(text.parse::<Ipv4Addr>().unwrap().octets());
    let ipv6 = |text: &str| text.parse::<Ipv6Addr>().unwrap().octets();
    let four = Fields {
        ip_version: 4,
        protocol: protocol::TCP,
        source_ip: ipv4("66.9.149.187"),
        destination_ip: ipv4("161.142.100.80"),
        tcp_ports: [2794.into(), 1766.into()],
        ..Fields::default()
    };
    let six = Fields {
        ip_version: 6,
        source_ip: ipv6("3ffe:2501:200:1fff::7"),
        destination_ip: ipv6("3ffe:2501:200:3::1"),
        ..four
    };
    let udp = Fields { protocol: protocol::UDP, ..four };
    assert_eq!(
        [hash(4, false.into(), &four), hash(4, true.into(), &four)],
        [0x323e8fc2, 0x51ccc178]
    );
    assert_eq!([hash(6, false.into(), &six), hash(6, true.into(), &six)], [0x2cc18cd5, 0x40207d3d]);
    assert_eq!([hash(4, true.into(), &udp), hash(6, false.into(), &four)], [0x323e8fc2, 0]);
}

#[test]
fn the_first_entry_of_the_first_level_wins_unless_it_lets_the_search_go_on() {
    let winners = |rules: &[(u8, u64, u8)]| {
        let rule =
            |&(level, entry, next_level)| Rule { level, entry, next_level, ..Rule::default() };
        let mut rules = rules.iter().map(rule).collect();
        keep_winners(&mut rules);
        rules.iter().map(|rule| rule.entry).collect::<Vec<_>>()
    };
    const END: u8 = Rule::END;
    assert_eq!(winners(&[(3, 1, END), (1, 5, END), (1, 4, END), (1, 4, END)]), [4, 4]);
    assert_eq!(winners(&[(0, 7, 1), (0, 8, 1), (5, 2, END), (6, 1, END)]), [7, 2]);
    assert_eq!(winners(&[(1, 1, 33), (3, 2, END), (33, 3, END)]), [1, 3]);
}

proptest! {
    #[test]
    fn any_damage_to_the_headers_is_survived(
        changes in prop::collection::vec((12..60_usize, any::<u8>()), 0..6),
        kind in prop::sample::select(vec![[8, 0, 0x45], [0x86, 0xdd, 0x60], [0x81, 0, 0]]),
        length in 0..140_usize,
    ) {
        let mut bytes = tagged_datagram();
        bytes[16..19].copy_from_slice(&kind);
        changes.into_iter().for_each(|(at, byte)| bytes[at] = byte);
        bytes.truncate(length);
        bytes.resize(bytes.len().max(SHORTEST_FRAME) - length % 2 * SHORTEST_FRAME / 2, 0);
        let whole = bytes.len() >= SHORTEST_FRAME;
        let before = Frame::parse(&bytes).fields;
        finish(&mut bytes, BOTH);
        let after = Frame::parse(&bytes);
        prop_assert!(bytes.len() >= SHORTEST_FRAME);
        prop_assert!(!whole || after.fields == before);
        prop_assert!(!whole || after.verify().ip == (before.ip_version != 0));
    }
}
