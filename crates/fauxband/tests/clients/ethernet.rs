//! Raw Ethernet queues, flow rules and RSS.

use crate::checker::CHECKER;
use crate::harness::report::assert_has;
use crate::harness::{CProgram, Cluster, Job, Sandbox, Variant, installed};

const ETHERNET: CProgram = CProgram {
    name: "ethernet",
    source: "ethernet checker/check.c checker/check.h",
    flags: "-Wall -Wextra -Werror -libverbs -lmlx5",
};

/// One host, so that one process has every end. Its first adapter is on a switch of its own.
const TWO_SWITCHES: &str = r#"
Switch 2 "left"
[1] "host HCA-1"[1]
[2] "right"[3]

Switch 3 "right"
[1] "host HCA-2"[1]
[2] "host HCA-3"[1]
[3] "left"[2]

Hca 1 "host HCA-1"
[1] "left"[1]

Hca 1 "host HCA-2"
[1] "right"[1]

Hca 1 "host HCA-3"
[1] "right"[2]
"#;

fn job(sandbox: &Sandbox, options: &str, case: &str) -> Job {
    std::fs::write(sandbox.path("topology.txt"), TWO_SWITCHES).unwrap();
    let run = format!("run --link roce --topology topology.txt --explain {options} --");
    sandbox.fauxband(&run).arg(sandbox.build(&ETHERNET)).arg(case)
}

/// Runs a case of the program, whose log must have each of `reasons`.
#[track_caller]
fn case(name: &str, reasons: &[&str]) {
    let explained = job(&Sandbox::new(), "", name).succeed().stderr;
    reasons.iter().for_each(|reason| assert_has(&explained, reason));
}

#[test]
fn frames_arrive_byte_for_byte_and_are_counted() {
    for variant in [Variant::Debian, Variant::NewestRdmaCore] {
        job(&Sandbox::with(variant), "", "frame_bytes").succeed();
    }
}

#[test]
fn checksums_vlan_tags_and_the_fcs_are_offloaded() {
    case("offloads", &[]);
}

#[test]
fn short_frames_are_padded_and_those_over_the_mtu_are_lost() {
    case("lengths", &["1519 bytes, and a port on its way has an MTU of 1500", "bytes, not 13"]);
}

#[test]
fn switches_flood_only_groups_and_unknown_addresses() {
    case("switching", &[]);
}

#[test]
fn a_transport_domain_hears_itself_only_if_it_asks() {
    case("loopback", &["no flow rule takes the frame"]);
}

#[test]
fn no_frame_crosses_a_link_that_is_down() {
    for link in ["left:1", "left:2", "right:1"] {
        let cluster = Cluster::of(TWO_SWITCHES, "--link roce");
        cluster.link(&format!("down {link}"));
        cluster.job("host", "").arg(cluster.sandbox.build(&ETHERNET)).arg("dead_link").succeed();
    }
}

fn fail_flush_and_start_again(sandbox: &Sandbox) {
    let explained = job(sandbox, "", "states").succeed().stderr;
    for reason in ["no receive is posted", "has room for 99 bytes", "cannot go from ERR to RDY"] {
        assert_has(&explained, reason);
    }
}

in_every_variant!(queues_fail_flush_and_start_again, |sandbox| fail_flush_and_start_again(sandbox));

#[test]
fn queues_are_listed_and_not_destroyed_while_they_are_used() {
    installed("rdma", "iproute2");
    let finished = job(&Sandbox::new(), "", "uses").succeed();
    assert_has(&finished.stderr, "the indirection table is still used by 1");
    assert_has(&finished.stdout, "lqpn 73 type RAW_PACKET state RTS");
}

#[test]
fn a_dc_target_is_not_taken_for_an_rss_qp() {
    case("beside_dc_targets", &[]);
}

#[test]
fn a_broken_sq_or_rq_is_reported_to_its_qp_or_work_queue() {
    case("broken_queues", &["its doorbell record is corrupt"]);
}

#[test]
fn rules_match_macs_vlans_addresses_and_ports() {
    case("filters", &[]);
}

#[test]
fn rules_take_turns_by_priority() {
    case("priorities", &[]);
}

#[test]
fn rules_tag_drop_sniff_and_take_the_rest() {
    case("special_rules", &["has another action", "has another tag"]);
}

#[test]
fn bad_rules_are_refused_with_their_reasons() {
    case("bad_rules", &["outside its mask", "its EtherType is not", "two different IP protocols"]);
}

#[test]
fn matchers_steer_by_the_firmwares_layout() {
    case("matchers", &["more than the outer headers"]);
}

#[test]
fn rss_spreads_frames_by_their_toeplitz_hash() {
    for variant in [Variant::Debian, Variant::NewestRdmaCore] {
        job(&Sandbox::with(variant), "", "rss").succeed();
    }
}

#[test]
fn delay_drop_keeps_frames_until_a_receive_or_the_timeout() {
    case("delay_drop", &[]);
}

#[test]
fn raw_queues_need_their_capabilities() {
    let options = "--cap-drop net_raw --cap-drop sys_rawio";
    let explained = job(&Sandbox::new(), options, "unprivileged").succeed().stderr;
    assert_has(&explained, "it needs CAP_NET_RAW");
    assert_has(&explained, "it needs CAP_SYS_RAWIO");
}

#[test]
fn a_lossy_link_loses_and_counts_frames() {
    let sandbox = Sandbox::new();
    std::fs::write(sandbox.path("faults.txt"), "loss --rate 0.5 --on left:1\n").unwrap();
    job(&sandbox, "--scenario faults.txt", "lossy_link").succeed();
}

#[test]
fn a_capture_has_each_frame_once() {
    let sandbox = Sandbox::new();
    job(&sandbox, "--capture frames.pcap", "switching").succeed();
    let tshark = sandbox.command(installed("tshark", "tshark"));
    let fields = tshark.words("-n -r frames.pcap -T fields -e eth.dst -e frame.len").succeed();
    assert_has(&fields.stdout, "02:fa:00:01:00:02 64 01:00:5e:01:02:03 64 02:01:02:03:00:01 64");
    assert_eq!(fields.stdout.lines().count(), 3);
}

#[test]
fn devx_commands_make_queues_that_carry_frames() {
    let sandbox = Sandbox::new();
    sandbox.fauxband("run --link roce --").arg(sandbox.build(&CHECKER)).arg("frames").succeed();
}

#[test]
fn an_infiniband_port_has_no_raw_queues() {
    let sandbox = Sandbox::new();
    let run = sandbox.fauxband("run --explain --").arg(sandbox.build(&ETHERNET)).arg("uses");
    assert_has(&run.finish().stderr, "need an Ethernet port");
}

/// The two sides share no socket: the server only waits for as many frames as it was told of.
#[test]
fn raw_ethernet_bw_passes_between_two_nodes() {
    const FRAMES: &str = "64";
    let cluster = Cluster::up("--link roce");
    let [first, second] =
        ["node1", "node2"].map(|node| cluster.on(node, "cat /sys/class/net/roce0/address"));
    let program = installed("raw_ethernet_bw", "perftest");
    let side = |node, role, own: &str, peer: &str| {
        let addresses = "-j 10.0.0.1 -J 10.0.0.1 -k 4000 -K 4000";
        let options = format!("--{role} -F -n {FRAMES} -B {own} -E {peer} {addresses}");
        cluster.job(node, &format!("stdbuf -oL {program} {options}"))
    };
    let mut server = side("node2", "server", &second, &first).spawn();
    server.wait_until("it has posted its receives", |it| it.stdout().contains("#iterations"));
    let client = side("node1", "client", &first, &second).succeed();
    for finished in [client, server.finish().succeeded()] {
        assert_has(&finished.stdout, &format!("1518 {FRAMES} "));
    }
    assert_eq!(cluster.sysfs("node2", "counters/port_rcv_packets"), FRAMES);
}
