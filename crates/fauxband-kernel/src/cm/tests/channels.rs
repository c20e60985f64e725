//! Which events are on which channel, and the counts that librdmacm waits for.

use super::*;

#[test]
fn destroying_an_id_withdraws_its_unread_events_and_counts_the_others() {
    on_both_links(|world| {
        let file = world.open(0);
        let [doomed, other] = [(); 2].map(|()| world.create_on(file, port_space::TCP));
        [doomed, other].into_iter().for_each(|id| world.resolve(id, address(1, PORT)).unwrap());
        world.tell(doomed, RESOLVE_ROUTE, 1).unwrap();
        assert_eq!(world.expect(file, AddressResolved, 0).id, doomed.id);
        assert_eq!(world.destroy(doomed), 1);
        assert_eq!(world.ask::<u32>(doomed, DESTROY_ID, 0), Err(Errno::ENOENT));
        assert_eq!(world.expect(file, AddressResolved, 0).id, other.id);
        world.expect_nothing(file);
    });
}

#[test]
fn an_event_that_cannot_be_copied_out_stays_and_is_not_counted() {
    let mut world = World::new(false);
    let id = world.create(0, port_space::TCP);
    world.resolve(id, address(1, PORT)).unwrap();
    let request = Query { response: u64::MAX, ..Query::default() };
    assert_eq!(world.call::<()>(id.file, GET_EVENT, request), Err(Errno::EFAULT));
    assert_eq!(world.kernel.unread_events(id.file), 1);
    assert_eq!(world.destroy(id), 0);
}

#[test]
fn a_listener_takes_with_it_only_the_requests_that_nobody_has_read() {
    on_both_links(|world| {
        let listener = world.listener(port_space::TCP, 0);
        let [heard, unheard] = [(); 2].map(|()| world.client(port_space::TCP));
        [heard, unheard].into_iter().for_each(|id| world.connect(id, parameters(1, &[])).unwrap());
        let server = world.take_request(listener);
        assert_eq!(world.destroy(listener), 1);
        world.expect(unheard.file, Rejected, reject::BY_CONSUMER.into());
        world.finish([heard, server]);
    });
}

#[test]
fn unread_events_migrate_in_order() {
    on_both_links(|world| {
        let (id, [file, foreign]) =
            (world.client(port_space::TCP), [0, 1].map(|it| world.open(it)));
        let other = world.create_on(id.file, port_space::TCP);
        world.resolve(other, address(1, PORT)).unwrap();
        world.tell(other, RESOLVE_ROUTE, 1).unwrap();
        assert_eq!(world.migrate(other, foreign), Err(Errno::EINVAL));
        assert_eq!([id, other].map(|id| world.migrate(id, file)), [Ok(2), Ok(0)]);
        assert_eq!(world.tell(id, DISCONNECT, 0), Err(Errno::EINVAL));
        world.expect_nothing(id.file);
        world.close(id.file);
        world.expect(file, AddressResolved, 0);
        world.expect(file, RouteResolved, 0);
        assert_eq!([id, other].map(|id| world.destroy(Handle { file, ..id })), [2, 2]);
    });
}

#[test]
fn a_listener_migrates_with_a_connection_that_was_accepted_before_it_was_read_of() {
    on_both_links(|world| {
        let (listener, client) =
            (world.listener(port_space::TCP, 0), world.client(port_space::TCP));
        world.connect(client, parameters(1, &[])).unwrap();
        world.accept(Handle { id: listener.id + 1, ..listener }, parameters(2, &[])).unwrap();
        world.accept(client, Default::default()).unwrap();
        let file = world.open(1);
        world.migrate(listener, file).unwrap();
        world.expect_nothing(listener.file);
        let server = world.take_request(Handle { file, ..listener });
        world.expect(file, Established, 0);
        assert_eq!(world.destroy(server), 1);
    });
}

/// Were each to search the channel, this would take a minute.
#[test]
fn ten_thousand_ids_with_unread_events_are_closed_together() {
    let mut world = World::new(true);
    let file = world.open(0);
    for _ in 0..10_000 {
        let id = world.create_on(file, port_space::TCP);
        world.resolve(id, address(0, PORT)).unwrap();
    }
    assert_eq!(world.kernel.unread_events(file), 10_000);
    world.close_everything();
}
