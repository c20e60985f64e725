//! Links that are down, and programs that are slow. The times are Linux's, in milliseconds.

use super::*;

const TRIES: u64 = 16;
const RESPONSE_TIME: u64 = 4096;
const RECEIPT_TIME: u64 = 65_536;

/// There and back.
fn flight(world: &mut World, client: Handle) -> u64 {
    let route: RouteResponse = world.ask(client, QUERY_ROUTE, 0).unwrap();
    2 << (route.ib_route[0].packet_life_time - 8)
}

#[test]
fn an_address_behind_a_link_that_is_down_times_out_and_can_be_tried_again() {
    on_both_links(|world| {
        let id = world.create(0, port_space::TCP);
        world.set_link(1, false);
        world.resolve(id, address(1, PORT)).unwrap();
        world.wait_exactly(id.file, 2000);
        world.expect(id.file, AddressError, TIMED_OUT);
        world.resolve(id, address(1, PORT)).unwrap();
        world.set_link(1, true);
        world.wait(2000 * MILLISECOND);
        world.expect(id.file, AddressResolved, 0);
    });
}

#[test]
fn a_route_needs_the_administrator_and_its_query_ends_with_the_id() {
    let mut world = World::new(false);
    let id = world.create(0, port_space::TCP);
    world.resolve(id, address(1, PORT)).unwrap();
    world.expect(id.file, AddressResolved, 0);
    world.set_link(0, false);
    world.tell(id, RESOLVE_ROUTE, 500).unwrap();
    world.wait_exactly(id.file, 500);
    world.expect(id.file, RouteError, TIMED_OUT);
    world.tell(id, RESOLVE_ROUTE, u32::MAX).unwrap();
    world.close_everything();
}

#[test]
fn an_unanswered_request_or_lookup_is_unreachable() {
    for space in [port_space::TCP, port_space::UDP] {
        on_both_links(|world| {
            let client = world.client(space);
            let flight = if space == port_space::TCP { flight(world, client) } else { 0 };
            world.set_link(1, false);
            world.connect(client, parameters(1, &[])).unwrap();
            world.wait_exactly(client.file, TRIES * (RESPONSE_TIME + flight));
            world.expect(client.file, Unreachable, TIMED_OUT);
        });
    }
}

#[test]
fn an_unanswered_reply_is_unreachable() {
    on_both_links(|world| {
        let [_, server] = world.requested();
        world.set_link(0, false);
        world.accept(server, parameters(2, &[])).unwrap();
        world.wait_exactly(server.file, TRIES * RESPONSE_TIME);
        world.expect(server.file, Unreachable, TIMED_OUT);
    });
}

#[test]
fn an_unanswered_disconnect_ends_all_the_same() {
    on_both_links(|world| {
        let [client, server] = world.connected();
        world.set_link(0, false);
        world.tell(server, DISCONNECT, 0).unwrap();
        world.wait_exactly(server.file, TRIES * RESPONSE_TIME);
        world.expect(server.file, Disconnected, TIMED_OUT);
        world.wait(10_000 * MILLISECOND);
        world.expect(server.file, TimewaitExit, 0);
        world.expect_nothing(client.file);
    });
}

#[test]
fn a_link_that_comes_back_in_time_for_each_message_gives_one_connection() {
    on_both_links(|world| {
        let (listener, client) =
            (world.listener(port_space::TCP, 0), world.client(port_space::TCP));
        let lose = |world: &mut World, send: &dyn Fn(&mut World) -> Result<(), Errno>| {
            world.set_link(1, false);
            send(world).unwrap();
            world.wait(10_000 * MILLISECOND);
            world.set_link(1, true);
            world.wait(10_000 * MILLISECOND);
        };
        lose(world, &|world| world.connect(client, parameters(1, &[])));
        let server = world.take_request(listener);
        lose(world, &|world| world.accept(server, parameters(2, &[])));
        world.expect(client.file, ConnectResponse, 0);
        lose(world, &|world| world.accept(client, Default::default()));
        world.wait(2 * RECEIPT_TIME * MILLISECOND);
        world.expect(server.file, Established, 0);
        world.expect_nothing(server.file);
        world.expect_nothing(client.file);
        assert_eq!(world.kernel.next_deadline(), None);
    });
}

#[test]
fn a_request_whose_rejection_was_lost_is_new_when_it_comes_again() {
    on_both_links(|world| {
        let [client, server] = world.requested();
        world.set_link(0, false);
        world.reject(server, &[]).unwrap();
        world.set_link(0, true);
        world.wait(10_000 * MILLISECOND);
        let second = world.take_request(server);
        world.destroy(server);
        world.finish([client, second]);
    });
}

#[test]
fn either_program_may_take_ten_minutes_over_its_answer() {
    on_both_links(|world| {
        let [client, server] = world.requested();
        world.wait(600_000 * MILLISECOND);
        world.accept(server, parameters(2, &[])).unwrap();
        world.wait(600_000 * MILLISECOND);
        world.expect(client.file, ConnectResponse, 0);
        world.accept(client, Default::default()).unwrap();
        world.expect(server.file, Established, 0);
    });
}

#[test]
fn a_receipt_lengthens_every_try_that_is_left() {
    on_both_links(|world| {
        let [client, _] = world.requested();
        let flight = flight(world, client);
        world.wait((RESPONSE_TIME + flight) * MILLISECOND);
        world.set_link(1, false);
        world.wait_exactly(client.file, (TRIES - 1) * (RECEIPT_TIME + flight));
        world.expect(client.file, Unreachable, TIMED_OUT);
    });
}

#[test]
fn a_request_beyond_the_backlog_gets_in_at_its_next_try() {
    on_both_links(|world| {
        let listener = world.listener(port_space::TCP, 1);
        let clients = [(); 2].map(|()| world.client(port_space::TCP));
        clients.into_iter().for_each(|client| world.connect(client, parameters(1, &[])).unwrap());
        for client in clients {
            let server = world.take_request(listener);
            world.finish([client, server]);
            world.expect_nothing(listener.file);
            world.wait(10_000 * MILLISECOND);
        }
    });
}
