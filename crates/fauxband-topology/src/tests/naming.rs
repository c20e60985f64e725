use super::*;

#[test]
fn adapters_with_one_first_word_are_one_host_in_natural_order() {
    let topology = load(adapters(&["n10 HCA-10", "n2 mlx5_10", "N10 HCA-2", "n2 mlx5_2", "n1"]));
    assert_eq!(host_names(&topology), ["N10", "n1", "n2"]);
    assert_eq!((topology.find_nodes("n10"), topology.find_nodes("N2")), (vec![3, 1], vec![4, 2]));
}

#[test]
fn an_adapter_that_names_no_host_is_one_named_by_guid() {
    for description in [
        "Mellanox Technologies Aggregation Node",
        "MT4129 ConnectX7   Mellanox Technologies",
        "MT25408 ConnectX",
        "",
        " HCA-1",
        "localhost mlx5_0",
        "localhost.localdomain HCA-1",
        "(none) HCA-1",
        "../etc HCA-1",
        "a/b",
        "-rf",
        "a\x01b",
        "0x0000000000000200",
    ] {
        let topology = load(adapters(&[description, description, "mt4129 HCA-1"]));
        assert_eq!(host_names(&topology), ["mt4129", "0x0000000000000100", "0x0000000000000200"]);
    }
}

#[test]
fn a_router_is_a_host_named_by_guid() {
    let topology = load(adapters(&["gate", "gate"]).replacen("Ca", "Rt", 1));
    assert_eq!(host_names(&topology), ["gate", "0x0000000000000100"]);
}

#[test]
fn adapters_past_a_hosts_limits_are_hosts_of_their_own() {
    let file = adapters(&(1..=34).map(|n| format!("big HCA-{n}")).collect::<Vec<_>>());
    assert_eq!(host_names(&load(&file)), ["big", "0x0000000000002100", "0x0000000000002200"]);
    assert_eq!(load(file.replace("Ca 1", "Ca 4")).hosts[0].adapters.len(), 16);
}

#[test]
fn the_first_host_is_where_the_listing_was_made_or_else_has_a_name_and_a_cable() {
    let file = format!("Ca 1 \"spare\"\n{}", adapters(&["localhost", "b", "a"]));
    let first = |node: u64| {
        load(format!("# Initiated from node {node:016x} port 1\n{file}")).hosts[0].name.clone()
    };
    assert_eq!([first(0x300), first(0x100), first(0x999)], ["a", "0x0000000000000100", "b"]);
}

#[test]
fn a_guid_in_any_spelling_works_as_a_name() {
    let topology = load(PLAIN);
    for guid in [
        "0x2c90300000300",
        "0X0002C90300000302",
        "0002c90300000301",
        "0002:c903:0000:0300",
        "00:02:c9:03:00:00:03:00",
        "h-0002c90300000300",
    ] {
        assert_eq!((topology.find_host(guid), topology.find_nodes(guid)), (Some(0), vec![3]));
    }
    assert_eq!(topology.find_port("0x2c90300000302"), Some(End { node: 3, port: 2 }));
    assert_eq!(topology.find_port("0x2c90300000100"), None);
    assert_eq!(topology.find_host("0x2c90300000100"), None);
}

#[test]
fn a_switch_is_found_by_any_of_its_names() {
    let topology = load(PLAIN);
    let found = ["EDGE", "MF0;edge:SX6036/U1", "top", "top  switch", "S-0002c90300000200"];
    assert_eq!(found.map(|name| topology.find_nodes(name)), [[0], [0], [1], [1], [1]]);
    assert!(["", "switch", "MT4129"].iter().all(|name| topology.find_nodes(name).is_empty()));
    assert_eq!(load(PLAIN.replace("top switch", "edge 2")).find_nodes("edge"), [0, 1]);
}

#[test]
fn a_node_is_called_by_the_shortest_name_that_is_its_alone() {
    let topology = load(adapters(&["a HCA-1", "a HCA-2", "b HCA-1", "c x", "c x"]));
    let names = [0, 1, 3, 4].map(|node| topology.name_of(node));
    assert_eq!(names, ["edge", "a HCA-1", "b", "0x0000000000000400"]);
}
