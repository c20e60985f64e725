use super::*;
use fauxband_transport::fault::Discard;
use fauxband_transport::traffic::Traffic;
use fauxband_wire::ib::{Guid, Lid, Mtu, Pkey, PortState};
use fauxband_wire::memory::ProcessId;

const SETTINGS: PortSettings = PortSettings {
    state: PortState::Active,
    lid: Lid(0),
    lmc: 0,
    prefix: 0,
    mtu: Mtu::Bytes4096,
    enforces_inbound: false,
    enforces_outbound: false,
};
const TO_SECOND: Heading =
    Heading { dlid: Lid(2), service_level: 0, pkey: Some(Pkey::DEFAULT), payload: 4096 };
const ONE: Traffic = Traffic { packets: 1, words: 10 };

/// Adapters at ports 0 and 1, with LIDs 1 and 2. Each is on port 1 of a switch, whose ports are 2
/// to 5 and 6 to 9. The switches are joined by their ports 2, and by their ports 3.
fn two_switches() -> Links {
    let links = Links::alone(10, 2).unwrap();
    for side in 0..2 {
        let (first, switch) = (2 + 4 * side, &links.switches[side as usize]);
        links.port(side).install(Owner::Adapter(side), Guid(1), 1, Guid(1));
        links.port(side).configure(PortSettings { lid: Lid(side as u16 + 1), ..SETTINGS });
        switch.install(first, 3);
        switch.set_tops(Lid(10), Lid(0));
        for number in 0..4 {
            links.port(first + number).install(Owner::Switch(side), Guid(2), number as u8, Guid(2));
            links.port(first + number).configure(SETTINGS);
        }
        links.connect(side, first + 1);
        switch.set_entry(Lid(2), 2 - side as u8);
    }
    links.connect(4, 8);
    links.connect(5, 9);
    links
}

fn counts(links: &Links, counter: Counter) -> Vec<u64> {
    links.ports.iter().map(|port| port.counters()[counter as usize]).collect()
}

#[test]
fn packets_follow_the_tables_and_a_loop_loses_them() {
    let links = two_switches();
    let end = |lid| links.trace(0, &Heading { dlid: Lid(lid), ..TO_SECOND }).end;
    assert_eq!((end(1), end(2)), (Ok(0), Ok(1)));
    for unknown in [0, 3, 11, 0xffff] {
        assert_eq!(end(unknown), Err(Loss { port: 3, why: Discard::NoRoute }));
    }
    links.switches[1].set_entry(Lid(2), 3);
    assert_eq!(end(2).unwrap_err().why, Discard::Loop);
}

#[test]
fn a_port_answers_to_all_the_lids_of_its_lmc() {
    let links = two_switches();
    links.port(1).configure(PortSettings { lid: Lid(4), lmc: 1, ..SETTINGS });
    let ends = [4, 5, 6].map(|lid| {
        links.switches[0].set_entry(Lid(lid), 2);
        links.switches[1].set_entry(Lid(lid), 1);
        links.trace(0, &Heading { dlid: Lid(lid), ..TO_SECOND }).end.map_err(|loss| loss.why)
    });
    assert_eq!(ends, [Ok(1), Ok(1), Err(Discard::OtherLid)]);
    assert_eq!((links.port(1).lid(0x7f), links.port(1).path_bits(Lid(5))), (Lid(5), 1));
}

#[test]
fn each_check_of_a_port_drops_data_and_lets_smps_by() {
    let limited = |links: &Links, port| _ = links.port(port).set_pkey(0, Pkey(0x7fff));
    type Sabotage<'a> = &'a dyn Fn(&Links);
    let cases: [(Sabotage<'_>, _, _, _); 5] = [
        (&|_| {}, PortSettings { state: PortState::Init, ..SETTINGS }, 4, Discard::NotActive),
        (&|_| {}, PortSettings { mtu: Mtu::Bytes1024, ..SETTINGS }, 4, Discard::Mtu(1024)),
        (
            &|links| links.switches[0].set_dropped_levels(1, 2, 1),
            SETTINGS,
            4,
            Discard::ServiceLevel(0),
        ),
        (
            &|links| limited(links, 3),
            PortSettings { enforces_inbound: true, ..SETTINGS },
            3,
            Discard::InboundPartition(Pkey::DEFAULT),
        ),
        (
            &|links| _ = links.port(7).set_pkey(0, Pkey(0x8001)),
            PortSettings { enforces_outbound: true, ..SETTINGS },
            7,
            Discard::OutboundPartition(Pkey::DEFAULT),
        ),
    ];
    for (prepare, settings, port, why) in cases {
        let links = two_switches();
        prepare(&links);
        links.port(port).configure(settings);
        assert_eq!(links.send(0, &TO_SECOND, ONE), Err(Loss { port, why }));
        let errors = &links.port(port).counters()[Counter::LinkDowns as usize..];
        assert_eq!(errors.iter().sum::<u64>(), 1, "{why}");
        assert_eq!(links.send(0, &Heading { pkey: None, ..TO_SECOND }, ONE), Ok(1));
    }
}

#[test]
fn traffic_is_counted_on_the_route_that_it_took_even_if_that_has_changed() {
    let links = two_switches();
    links.use_trails(0);
    let send = |times| {
        for _ in 0..times {
            let trail = &links.trails[0].outward;
            assert_eq!(links.follow(trail, ProcessId(7), 0, &TO_SECOND), Ok(1));
            links.charge(trail, 0, &TO_SECOND, ONE);
        }
    };
    send(3);
    links.switches[0].set_entry(Lid(2), 3);
    links.publish_changes();
    send(2);
    links.gather_traffic();
    links.gather_traffic();
    assert_eq!(counts(&links, Counter::TransmittedWords), [50, 0, 0, 0, 30, 20, 0, 50, 0, 0]);
    assert_eq!(counts(&links, Counter::ReceivedPackets), [0, 5, 0, 5, 0, 0, 0, 0, 3, 2]);
}

#[test]
fn multicast_spreads_by_the_masks_and_ends_even_in_a_loop() {
    let links = two_switches();
    let heading = Heading { dlid: Lid(0xc001), ..TO_SECOND };
    assert_eq!(links.flood(0, &heading, Traffic::default()), [0]);
    for switch in links.switches {
        switch.set_multicast_mask(1, 0, 0b0110);
    }
    assert_eq!(links.flood(0, &heading, ONE), [0, 1]);
    assert_eq!(counts(&links, Counter::ReceivedMulticast), [0, 1, 0, 1, 0, 0, 0, 0, 1, 0]);
    for switch in links.switches {
        switch.set_multicast_mask(1, 0, 0b1110);
    }
    assert_eq!(links.flood(0, &heading, ONE), [0, 1]);
}
