//! qperf between two nodes. Only its counts of messages are checked, never a figure.

use crate::harness::report::{between, parse_number};
use crate::harness::{Cluster, SERVER, installed};

const SIZE: u64 = 1000;

/// Each test lasts a second, qperf's least. Those of latency wait for events, and so cost least.
fn completes(cluster: &Cluster, options: &str, tests: &[&str]) {
    let qperf =
        |node, port| cluster.job(node, installed("qperf", "qperf")).words(&format!("-lp {port}"));
    let (server, port) = cluster.listening_on_tcp(|port| qperf("node1", port));
    for test in tests {
        let least = if test.contains("read") { [0, 5 * SIZE] } else { [5 * SIZE, 0] };
        let client = qperf("node2", port)
            .words(&format!("{SERVER} -t 1 -m {SIZE} -vvs -uu -e 12 {options} {test}"));
        let client = cluster.assert_carries(least, || server.serve(client));
        let messages = between(&client.stdout, "recv_msgs", "\n").trim_start_matches([' ', '=']);
        assert!(parse_number(&messages.trim().replace(',', "")) > 0, "{client}");
    }
    server.finish_with(qperf("node2", port).args([SERVER, "quit"]));
}

#[test]
fn rc_uc_and_ud_on_infiniband() {
    let tests = ["rc_bw", "rc_rdma_read_lat", "rc_rdma_write_lat", "uc_lat", "ud_lat"];
    completes(&Cluster::up(""), "", &tests);
}

on_both_link_layers!(rc_by_rdma_cm, |cluster| {
    completes(cluster, "-cm1", &["rc_lat", "rc_rdma_write_bw"]);
});
