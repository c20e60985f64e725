//! Loss, corruption, delay, reordering and caps under stock clients, and the Q counters.

use std::time::{Duration, Instant};

use crate::checker::CHECKER;
use crate::harness::report::{assert_has, number};
use crate::harness::{CLIENT, Cluster, SERVER, installed};

const NODES: [&str; 2] = ["node1", "node2"];
/// That of the pingpong programs, which retry seven times.
const ACK_TIMEOUT: Duration = Duration::from_nanos(4096 << 14);

fn on_both(cluster: &Cluster, counter: &str) -> u64 {
    NODES.map(|node| cluster.port_counter(node, counter)).iter().sum()
}

#[track_caller]
fn exchange(cluster: &Cluster, command: &str) -> Duration {
    let report = cluster.exchange(NODES, command).stdout;
    let line = report.lines().find(|line| line.contains("iters in")).unwrap();
    // It is rounded to the nearest hundredth.
    Duration::from_secs_f64(line.split(' ').nth(3).unwrap().parse::<f64>().unwrap() + 0.005)
}

#[test]
fn pingpong_outlives_one_percent_of_loss_and_a_seed_loses_the_same_packets() {
    let runs = [1, 1, 2].map(|seed| {
        let cluster = Cluster::up("");
        cluster.inject(&format!("loss --on node1 --rate 0.01 --seed {seed}"));
        exchange(&cluster, "ibv_rc_pingpong -c -e -n 20 -s 32768");
        let naks = NODES.map(|node| cluster.port_counter(node, "packet_seq_err"));
        assert!(naks[0] > 0 && naks[1] > 0 && on_both(&cluster, "out_of_sequence") > 0);
        let at_switch = number(&cluster.ask("perfquery 3 1"), "PortXmitDiscards");
        let lost = cluster.hits_once("active");
        assert_eq!(cluster.port_counter("node1", "port_xmit_discards") + at_switch, lost);
        (naks, lost)
    });
    assert!(runs[0] == runs[1] && runs[1] != runs[2], "{runs:?}");
}

on_both_link_layers!(rping_outlives_one_percent_of_loss, |cluster| {
    cluster.inject("loss --on node1 --rate 0.01");
    let common = format!("{} -a {SERVER} -V -C 12 -S 65000", installed("rping", "rdmacm-utils"));
    let [_, client] = cluster.connect(&format!("{common} -s"), &format!("{common} -c -v"));
    assert_eq!(client.stdout.matches("ping data: rdma-ping-").count(), 12, "{client}");
    assert!(!client.stderr.contains("mismatch"), "{client}");
    for counter in ["rx_read_requests", "rx_write_requests"] {
        assert_eq!(cluster.port_counter("node2", counter), 12);
    }
    for counter in ["packet_seq_err", "implied_nak_seq_err", "duplicate_request"] {
        assert!(on_both(cluster, counter) > 0, "{counter}");
    }
});

on_both_link_layers!(total_loss_fails_the_sender_after_all_its_timeouts, |cluster| {
    cluster.inject("loss --on node2 --rate 1 --after-messages 10");
    let (_server, client) = cluster.serve(NODES, "ibv_rc_pingpong -e -s 64 -g 0");
    let (start, client) = (Instant::now(), client.finish());
    assert!(start.elapsed() >= 8 * ACK_TIMEOUT);
    assert_has(&client.stderr, "transport retry counter exceeded");
    let is_roce = cluster.sysfs("node1", "link_layer") == "Ethernet";
    let counters = ["local_ack_timeout_err", "req_cqe_error", "roce_adp_retrans"];
    let counts = counters.map(|counter| cluster.port_counter("node1", counter));
    assert_eq!(counts, [8, 1, if is_roce { 8 } else { 0 }]);
    cluster.assert_log_has(&["in 8 tries: fault 1 loses packets on the cable at port 1 of node2"]);
});

#[test]
fn corruption_counts_at_the_cable_and_at_the_destination() {
    let cluster = Cluster::up("");
    cluster.inject("corrupt --on node1 --rate 0.02");
    exchange(&cluster, "ibv_rc_pingpong -c -e -n 10 -s 32768");
    let corrupted = cluster.hits_once("active");
    cluster.clear_faults();
    let [inward, outward] = NODES.map(|node| cluster.port_counter(node, "rx_icrc_encapsulated"));
    assert!(inward > 0 && outward > 0 && inward + outward == corrupted);
    for counter in ["symbol_error", "port_rcv_errors"] {
        assert_eq!(NODES.map(|node| cluster.port_counter(node, counter)), [inward, 0]);
    }
    assert_eq!(number(&cluster.ask("perfquery 3 1"), "PortRcvErrors"), outward);
    assert_eq!(cluster.port_counter("node2", "port_rcv_remote_physical_errors"), outward);
    cluster.assert_log_has(&["fault 1 corrupts packets on the cable at port 1 of node1"]);
}

#[test]
fn a_delay_holds_back_data_and_mads() {
    let (cluster, delay) = (Cluster::up(""), Duration::from_millis(5));
    cluster.inject("delay --on node2 --delay 5ms --jitter 1ms");
    for program in ["ibv_rc_pingpong", "ibv_ud_pingpong"] {
        assert!(exchange(&cluster, &format!("{program} -c -e -n 10")) >= 2 * 10 * delay);
    }
    assert!(cluster.hits_once("active") >= 2 * 10 * (5 + 1));
    cluster.clear_faults();
    cluster.inject("delay --on node2 --delay 150ms");
    for query in ["nodedesc 2", "-D nodedesc 0,1,2"] {
        let start = Instant::now();
        assert_has(&cluster.ask(&format!("smpquery {query}")), "node2");
        assert!(start.elapsed() >= Duration::from_millis(300));
    }
    cluster.assert_log_has(&["fault 1 was injected: delay --on node2"]);
}

#[test]
fn a_timeout_names_the_delay_that_outlasted_it() {
    let cluster = Cluster::up("");
    cluster.inject("delay --on node2 --delay 60s");
    assert_has(&cluster.failing_client("ibv_rc_pingpong -e").stderr, "retry counter exceeded");
    cluster.assert_log_has(&["in 8 tries, while fault 1 held packets back for up to 60s"]);
}

#[test]
fn reordered_packets_are_sent_again_and_received_once() {
    let cluster = Cluster::up("");
    cluster.inject("reorder --on node1 --rate 0.05 --delay 200us");
    exchange(&cluster, "ibv_rc_pingpong -c -e -n 30 -s 16384");
    for counter in ["out_of_sequence", "packet_seq_err", "duplicate_request"] {
        assert!(on_both(&cluster, counter) > 0, "{counter}");
    }
    assert_eq!(on_both(&cluster, "port_xmit_discards"), 0);
    cluster.assert_log_has(&["fault 1 was injected: reorder --on node1"]);
}

#[test]
fn a_cap_slows_a_message_that_outlasts_the_timeout_without_a_retry() {
    let cluster = Cluster::up("");
    cluster.inject("bandwidth --on node1 --bandwidth 10MB/s");
    let time = exchange(&cluster, "ibv_rc_pingpong -c -e -n 2 -s 1000000");
    assert!(time >= Duration::from_millis(400), "{time:?}");
    assert_eq!(on_both(&cluster, "duplicate_request"), 0);
    assert!(cluster.hits_once("active") >= 4 * 977);
    cluster.assert_log_has(&["fault 1 was injected: bandwidth --on node1"]);
}

#[test]
fn a_fault_on_one_qp_spares_the_mads_that_others_lose() {
    let cluster = Cluster::up("");
    cluster.inject("loss --on node2 --rate 1 --qp 0x48");
    assert_has(&cluster.ask("smpquery nodedesc 2"), "node2");
    assert_has(&cluster.failing_client("ibv_rc_pingpong -e").stderr, "retry counter exceeded");
    cluster.assert_can_talk(NODES);

    cluster.inject("loss --on node2 --rate 1");
    for query in ["nodedesc 2", "-D nodedesc 0,1,2"] {
        assert!(!cluster.attempt(&format!("smpquery -t 20 {query}")).status.success());
    }
    cluster.assert_log_has(&["was lost: fault 2 loses packets"]);
}

#[test]
fn a_multicast_is_lost_on_one_branch_and_late_on_all() {
    let cluster = Cluster::up("--nodes 3");
    let common = format!("stdbuf -oL {} -m 239.1.2.3 -C 40", installed("mckey", "rdmacm-utils"));
    let [served, _starved] = [("node1", SERVER), ("node3", "198.18.0.3")].map(|(node, address)| {
        let mut receiver = cluster.job(node, &format!("{common} -b {address}")).spawn();
        receiver.wait_until("it has joined", |receiver| receiver.stdout().contains("joined dgid"));
        receiver
    });
    cluster.inject("loss --on node3 --rate 1");
    // The sender destroys its QP at once, with no wait for a completion.
    cluster.inject("delay --on node1 --delay 200ms");
    served.finish_with(cluster.job("node2", &format!("{common} -b {CLIENT} -s")));
    let received =
        ["node1", "node3"].map(|node| cluster.port_counter(node, "multicast_rcv_packets"));
    assert_eq!((received, cluster.hits_once("active")), ([40, 0], 40));
}

#[test]
fn errors_that_programs_make_move_the_q_counters() {
    let cluster = Cluster::up("");
    let checker = cluster.sandbox.build(&CHECKER);
    let moved = [
        "out_of_buffer",
        "rnr_nak_retry_err",
        "resp_local_length_error",
        "resp_cqe_error",
        "resp_cqe_flush_error",
        "resp_remote_access_errors",
        "req_cqe_error",
        "req_cqe_flush_error",
        "req_remote_invalid_request",
        "req_remote_access_errors",
    ];
    let cases = [
        "errors/rnr_retries_wait_for_the_responders_timer",
        "errors/short_receive_is_a_length_error",
        "errors/refusal_flushes_the_receives_of_both_sides",
        "errors/range_past_the_region_is_a_remote_access_error",
        "errors/error_state_flushes_in_order_even_what_is_posted_later",
    ];
    // From within the directory, where a file is known only by its name.
    let read = format!("cd /sys/class/infiniband/*/ports/1/hw_counters; cat {}", moved.join(" "));
    let have_moved = || {
        let [one, other] =
            NODES.map(|node| cluster.job(node, "sh -ec").arg(&read).succeed().stdout);
        one.lines().zip(other.lines()).map(|counts| counts != ("0", "0")).collect::<Vec<bool>>()
    };
    assert_eq!(have_moved(), [false; 10]);
    for case in cases {
        cluster.sandbox.run(&checker).arg(case).succeed();
    }
    assert_eq!(have_moved(), [true; 10], "{moved:?}");
}
