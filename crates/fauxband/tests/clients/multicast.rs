//! UD multicast, with groups of the embedded subnet administrator and of OpenSM.

use crate::harness::report::{assert_has, number};
use crate::harness::{Cluster, MANAGEMENT, wait_until};

/// One host, so that one process sees every port.
const FOUR_ADAPTERS: &str = r#"
Switch 3 "left"
[1] "host HCA-1"[1]
[2] "host HCA-2"[1]
[3] "right"[3]

Switch 3 "right"
[1] "host HCA-3"[1]
[2] "host HCA-4"[1]
[3] "left"[3]

Hca 1 "host HCA-1"
[1] "left"[1]

Hca 1 "host HCA-2"
[1] "left"[2]

Hca 1 "host HCA-3"
[1] "right"[1]

Hca 1 "host HCA-4"
[1] "right"[2]
"#;

/// How many ports of all switches a group leaves by. OpenSM answers a join before it routes it.
fn wait_for_branches(cluster: &Cluster, mlid: &str, expected: usize) {
    wait_until("the group is routed", || {
        let tables = cluster.attempt(&format!("dump_fts -M {mlid} {mlid}")).stdout;
        let rows = tables.lines().filter(|row| row.starts_with(mlid));
        rows.map(|row| row.matches(" x").count()).sum::<usize>() == expected
    });
}

fn members_get_one_copy(cluster: &Cluster) {
    let program = cluster.sandbox.build(&MANAGEMENT);
    let run = |words: &str| cluster.sandbox.run(&program).words(words).succeed().stdout;
    let [mlid, others @ ..] = [0, 1, 2].map(|adapter| run(&format!("join {adapter}")));
    assert_eq!(others, [mlid.clone(), mlid.clone()]);
    let mlid = mlid.trim();

    // Each adapter has two QPs that are attached, and one that is not.
    wait_for_branches(cluster, mlid, 5);
    assert_eq!(run(&format!("multicast {mlid}")), "110 110 110 000 \n");
    run("leave 2");
    wait_for_branches(cluster, mlid, 2);
    assert_eq!(run(&format!("multicast {mlid}")), "110 110 000 000 \n");

    for (adapter, counter, packets) in
        [(0, "Xmit", 2), (0, "Rcv", 0), (1, "Rcv", 2), (2, "Rcv", 1), (3, "Rcv", 0)]
    {
        let counters = cluster.ask(&format!("perfquery -x -C mlx5_{adapter}"));
        assert_eq!(number(&counters, &format!("PortMulticast{counter}Pkts")), packets, "{adapter}");
    }
}

#[test]
fn attached_qps_of_members_get_one_copy() {
    members_get_one_copy(&Cluster::of(FOUR_ADAPTERS, ""));
}

#[test]
fn attached_qps_of_members_get_one_copy_under_opensm() {
    let cluster = Cluster::of(FOUR_ADAPTERS, "--sm none");
    let _opensm = cluster.opensm("host", "");
    members_get_one_copy(&cluster);
}

fn perftest_multicasts(cluster: &Cluster) {
    let client = cluster.exchange(["node1", "node4"], "ib_send_bw -F -c UD -g -s 1000 -n 20");
    assert_has(&client.stdout, "1000 20");
    assert_eq!(cluster.sysfs("node4", "counters/multicast_rcv_packets"), "20");
    assert_eq!(cluster.sysfs("node3", "counters/multicast_rcv_packets"), "0");
}

#[test]
fn perftest_sends_to_a_group() {
    perftest_multicasts(&Cluster::up("--topology fat-tree:4"));
}

#[test]
fn perftest_sends_to_a_group_under_opensm() {
    let cluster = Cluster::up("--topology fat-tree:4 --sm none");
    let _opensm = cluster.opensm("node2", "");
    // perftest does not wait for its joins to be routed.
    let program = cluster.sandbox.build(&MANAGEMENT);
    let join = |node| cluster.job(node, "").arg(&program).arg("join").succeed().stdout;
    let [mlid, _] = ["node1", "node4"].map(join);
    wait_for_branches(&cluster, mlid.trim(), 6);
    perftest_multicasts(&cluster);
}
