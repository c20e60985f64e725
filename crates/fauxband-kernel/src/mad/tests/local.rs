//! The checks on an outgoing SMP, and those that never leave their port.

use super::*;
use fauxband_wire::bits::Field;
use fauxband_wire::mad::Header;
use fauxband_wire::mad::subnet::NodeInfo;

/// An agent on an adapter, and then one on a switch.
fn on_each_kind_of_node(test: impl Fn(&mut World, AgentId, PortId)) {
    for port in [0, SWITCH] {
        let mut world = World::new(star());
        let agent = world.register(client(port, class::DIRECTED_ROUTE));
        test(&mut world, agent, port);
        assert_eq!((world.events(), world.layer.next_deadline()), (vec![], None));
    }
}

fn errno(world: &mut World, agent: AgentId, mad: &Mad) -> Result<(), Errno> {
    world.post(agent, send(0, mad)).map_err(|refusal| refusal.errno)
}

fn reply_with(world: &mut World, spoil: fn(&mut Header)) {
    world.devices.meddler = Box::new(move |_, _, request| {
        let mut reply = request.answered(Ok(()));
        reply.header.status |= Header::RETURNING;
        spoil(&mut reply.header);
        Some(Verdict::Reply(reply))
    });
}

#[test]
fn a_bad_outgoing_route_is_refused() {
    on_each_kind_of_node(|world, agent, _| {
        let (mut too_long, mut past_its_end) = (directed(&[1]), directed(&[1]));
        (too_long.header.hop_count, past_its_end.header.hop_pointer) = (64, 3);
        for mad in [too_long, past_its_end, directed(&[0])] {
            assert_eq!(errno(world, agent, &mad), Err(Errno::EINVAL));
        }
    });
}

#[test]
fn an_adapter_sends_only_from_the_start_of_a_route_and_by_its_own_port() {
    let mut world = World::new(star());
    let agent = world.register(client(0, class::DIRECTED_ROUTE));
    let (mut midway, mut on_by_lid) = (directed(&[1, 1]), directed(&[]));
    (midway.header.hop_pointer, on_by_lid.smp_mut().dr_dlid) = (1, 2.into());
    for mad in [directed(&[2]), midway, on_by_lid] {
        assert_eq!(errno(&mut world, agent, &mad), Err(Errno::EINVAL));
    }
}

#[test]
fn a_send_without_a_header_is_refused() {
    on_each_kind_of_node(|world, agent, _| {
        for length in [0, Header::LENGTH - 1] {
            let mut send = send(0, &directed(&[]));
            send.message.truncate(length);
            assert_eq!(world.post(agent, send).unwrap_err().errno, Errno::EINVAL);
        }
    });
}

#[test]
fn a_local_smp_stays_off_the_wire_and_is_answered_before_its_send_completes() {
    on_each_kind_of_node(|world, agent, port| {
        let links = world.devices.subnet().links;
        let counters = || links.ports.iter().map(|port| port.counters()).collect::<Vec<_>>();
        world.devices.subnet().unplug(0);
        let before = counters();
        let reply = world.ask(agent, send(0, &directed(&[])));
        assert_eq!(NodeInfo::decode(&reply.smp().data).guid, links.port(port).node_guid());
        assert_eq!((reply.header.status.get(), reply.header.hop_pointer), (Header::RETURNING, 0));
        assert_eq!(counters(), before);
    });
}

#[test]
fn a_local_response_that_fails_the_route_check_is_einval() {
    let spoilers: [fn(&mut Header); 3] = [
        |header| header.hop_pointer = 2,
        |header| header.hop_count = 64,
        |header| (header.hop_pointer, header.hop_count) = (2, 2),
    ];
    on_each_kind_of_node(|world, agent, _| {
        for spoil in spoilers {
            reply_with(world, spoil);
            assert_eq!(errno(world, agent, &directed(&[])), Err(Errno::EINVAL));
        }
        world.devices.meddler = Box::new(|_, _, _| Some(Verdict::Failed));
        assert_eq!(errno(world, agent, &directed(&[])), Err(Errno::EINVAL));
    });
}

#[test]
fn an_unsolicited_local_reply_is_dropped_and_the_send_completes() {
    on_each_kind_of_node(|world, agent, _| {
        reply_with(world, |header| header.method = method::TRAP);
        world.post(agent, Send { tag: 9, ..send(0, &directed(&[])) }).unwrap();
        assert_eq!(world.events(), [(agent, Event::Completed { tag: 9 })]);
    });
}

#[test]
fn a_local_smp_that_the_device_passes_goes_to_the_ports_agent() {
    on_each_kind_of_node(|world, agent, port| {
        let manager = world.register(server(port, class::DIRECTED_ROUTE, 1 << method::GET));
        let mut mad = directed(&[]);
        mad.header.attribute = attribute::SM_INFO.into();
        world.post(agent, send(0, &mad)).unwrap();
        let events = world.events();
        assert!(matches!(events[0], (to, Event::Received { .. }) if to == manager));
        assert_eq!(events[1..], [(agent, Event::Completed { tag: 0 })]);
    });
}

#[test]
fn a_list_of_sends_stops_at_the_bad_one() {
    on_each_kind_of_node(|world, agent, _| {
        let headless = Send::default();
        for bad in [send(0, &directed(&[0])), headless] {
            let good = |tag, exits| Send { tag, ..send(0, &directed(exits)) };
            let list = [good(1, &[]), good(2, &[1]), bad, good(4, &[])];
            let (index, refusal) = world.layer.post(&mut world.devices, agent, list).unwrap_err();
            assert_eq!((index, refusal.errno), (2, Errno::EINVAL));
            let mut events = world.events();
            assert_eq!(events.len(), 4);
            events.retain(|(_, event)| !matches!(event, Event::Received { .. }));
            assert_eq!(events, [1, 2].map(|tag| (agent, Event::Completed { tag })));
        }
    });
}
