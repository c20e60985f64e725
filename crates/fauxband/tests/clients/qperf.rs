//! qperf between two nodes. Only its counts of messages are checked, never a figure.

use crate::harness::report::{between, parse_number};
use crate::harness::{Cluster, SERVER, installed};

const SIZE: u64 = 1000;

const RC_TRANSFERS: &str = "rc_bw rc_bi_bw rc_lat rc_rdma_read_bw rc_rdma_read_lat \
    rc_rdma_write_bw rc_rdma_write_lat rc_rdma_write_poll_lat";
/// The last two check their results.
const RC_ATOMICS: &str = "rc_compare_swap_mr rc_fetch_add_mr ver_rc_compare_swap ver_rc_fetch_add";
const UNRELIABLE: &str = "uc_bw uc_bi_bw uc_lat uc_rdma_write_bw uc_rdma_write_lat \
    uc_rdma_write_poll_lat ud_bw ud_bi_bw ud_lat";

/// Each test lasts a second, qperf's least.
fn completes(cluster: &Cluster, options: &str, tests: &[&str]) {
    let qperf =
        |node, port| cluster.job(node, installed("qperf", "qperf")).words(&format!("-lp {port}"));
    let (server, port) = cluster.listening_on_tcp(|port| qperf("node1", port));
    for test in tests.iter().flat_map(|names| names.split(' ')) {
        let bytes = 5 * if RC_ATOMICS.contains(test) { 8 } else { SIZE };
        let least = if test.contains("read") { [0, bytes] } else { [bytes, 0] };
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
    completes(&Cluster::up(""), "", &[RC_TRANSFERS, RC_ATOMICS, UNRELIABLE]);
}

#[test]
fn rc_by_rdma_cm_on_roce() {
    completes(&Cluster::up("--link roce"), "-cm1", &[RC_TRANSFERS, RC_ATOMICS]);
}

#[test]
fn rc_by_rdma_cm_on_infiniband() {
    completes(&Cluster::up(""), "-cm1", &["rc_lat rc_rdma_write_bw"]);
}
