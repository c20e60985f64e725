//! librdmacm's own programs, between two nodes.

use std::fs;

use serde_json::json;

use crate::harness::report::assert_has;
use crate::harness::{CLIENT, Cluster, SERVER, Sandbox, Variant, installed};

fn utility(program: &str) -> &str {
    installed(program, "rdmacm-utils")
}

/// The server reads each buffer and writes it back, and `-V` compares the two.
fn rping(cluster: &Cluster) {
    let common = format!("{} -a {SERVER} -V -C 20 -S 30000", utility("rping"));
    let [_, client] = cluster.assert_carries([600_000; 2], || {
        cluster.connect(&format!("{common} -s"), &format!("{common} -c -v"))
    });
    assert_eq!(client.stdout.matches("ping data: rdma-ping-").count(), 20, "{client}");
    assert!(!client.stderr.contains("mismatch"), "{client}");
}

on_both_link_layers!(rping_validates_its_data, |cluster| {
    rping(cluster);
    cluster.sandbox.wait_until_fabric_is_empty();
});

#[test]
fn rping_finds_its_path_under_opensm() {
    let cluster = Cluster::up("--nodes 3 --sm none");
    let opensm = cluster.opensm("node3", "");
    rping(&cluster);
    ucmatose(&cluster, "", &format!("-s {SERVER}"));
    opensm.assert_no_errors();
}

/// Not its rping, which can hang if an ID is destroyed between its poll and its read of an event.
#[test]
fn the_newest_librdmacm_connects() {
    for link in ["--link ib", "--link roce"] {
        let cluster = Cluster::up_in(Sandbox::with(Variant::NewestRdmaCore), link);
        let own = cluster.sandbox.rdma_core().join("bin/rstream");
        assert_eq!(
            cluster.sandbox.shell("command -v rstream").succeed().stdout.trim(),
            own.to_str().unwrap()
        );
        stream(&cluster, "rstream", "-T blocking");
        ucmatose(&cluster, "-m", &format!("-m -s {SERVER}"));
    }
}

#[test]
fn the_status_lists_a_listener_while_it_listens() {
    let cluster = Cluster::up("");
    let server = cluster.listening(cluster.job("node2", utility("rping")).words("-s -p 4791"));
    let expected = json!([{"node": "node2", "port_space": "tcp", "port": 4791}]);
    assert_eq!(cluster.sandbox.status("")["listeners"], expected);
    drop(server);
    cluster.sandbox.wait_until_fabric_is_empty();
    assert_eq!(cluster.sandbox.status("")["listeners"], json!([]));
}

/// Three connections, with ten messages each way on each.
fn exchange(cluster: &Cluster, program: &str, size: u64, options: [&str; 2]) {
    let [server, client] =
        options.map(|options| format!("{} -c 3 -C 10 -S {size} {options}", utility(program)));
    for side in cluster.assert_carries([30 * size; 2], || cluster.connect(&server, &client)) {
        assert_has(&side.stdout, "data transfers complete");
        assert_has(&side.stdout, "return status 0");
    }
}

fn ucmatose(cluster: &Cluster, server: &str, client: &str) {
    exchange(cluster, "ucmatose", 5000, [server, client]);
}

on_both_link_layers!(ucmatose_connects_and_migrates, |cluster| {
    ucmatose(cluster, "", &format!("-s {SERVER}"));
    ucmatose(
        cluster,
        &format!("-m -b {SERVER}"),
        &format!("-m -t 32 -a 16 -b {CLIENT} -s {SERVER}"),
    );
    cluster.sandbox.wait_until_fabric_is_empty();
});

#[test]
fn ucmatose_connects_by_gid() {
    let cluster = Cluster::up("");
    let [server, client] = ["node1", "node2"].map(|node| cluster.sysfs(node, "gids/0"));
    for space in ["tcp", "ib"] {
        let common = format!("-f gid -P {space}");
        let client = format!("{common} -b {client} -s {server}");
        ucmatose(&cluster, &format!("{common} -b {server}"), &client);
    }
}

on_both_link_layers!(udaddy_looks_a_service_up, |cluster| {
    exchange(cluster, "udaddy", 1000, ["", &format!("-s {SERVER}")]);
    cluster.sandbox.wait_until_fabric_is_empty();
});

on_both_link_layers!(mckey_sends_to_a_group, |cluster| {
    let common = format!("stdbuf -oL {} -m 239.1.2.3 -C 40 -S 1000", utility("mckey"));
    cluster.assert_carries([40_000, 0], || {
        let mut receiver = cluster.job("node1", &format!("{common} -b {SERVER}")).spawn();
        receiver.wait_until("it has joined", |receiver| receiver.stdout().contains("joined dgid"));
        for side in receiver.finish_with(cluster.job("node2", &format!("{common} -b {CLIENT} -s")))
        {
            assert_has(&side.stdout, "data transfers complete");
        }
    });
    assert_eq!(cluster.sysfs("node1", "counters/multicast_rcv_packets"), "40");
    cluster.sandbox.wait_until_fabric_is_empty();
});

on_both_link_layers!(rdma_server_answers_rdma_client, |cluster| {
    let client = format!("{} -s {SERVER}", utility("rdma_client"));
    let [server, client] =
        cluster.assert_carries([16; 2], || cluster.connect(utility("rdma_server"), &client));
    assert_has(&server.stdout, "rdma_server: end 0");
    assert_has(&client.stdout, "rdma_client: end 0");
});

/// Each side compares what it receives. A wrong byte is printed, but the exit status may stay 0.
fn stream(cluster: &Cluster, program: &str, options: &str) {
    let server = format!("{} -T verify -S 70000 -C 4 -I 3 {options}", utility(program));
    let client = format!("{server} -s {SERVER}");
    for side in cluster.assert_carries([12 * 70_000; 2], || cluster.connect(&server, &client)) {
        assert_has(&side.stdout, "custom 68k 4 3");
        assert!(!side.stdout.contains("verification failed"), "{side}");
    }
}

// Not `-T async`, with which it fails if its peer closes while data is still unread.
on_both_link_layers!(rstream_verifies_its_data, |cluster| {
    for waiting in ["-T blocking", "-T nonblocking"] {
        stream(cluster, "rstream", waiting);
    }
});

on_both_link_layers!(riostream_verifies_its_data, |cluster| {
    stream(cluster, "riostream", "-T blocking");
});

on_both_link_layers!(rcopy_copies_a_file, |cluster| {
    let original: Vec<u8> = (0..300_001_u32).flat_map(u32::to_le_bytes).collect();
    fs::write(cluster.sandbox.path("original"), &original).unwrap();
    let mut server = cluster.listening(cluster.job("node1", utility("rcopy")));
    cluster.assert_carries([original.len() as u64, 0], || {
        server.serve(cluster.job("node2", "rcopy original node1:copy"))
    });
    server.wait_until("it waits again", |server| server.stdout().matches("waiting").count() == 2);
    assert!(fs::read(cluster.sandbox.path("copy")).unwrap() == original, "the copy differs");
});
