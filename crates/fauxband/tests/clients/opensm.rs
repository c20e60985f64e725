//! Stock OpenSM, as an ordinary user, on a fabric with no subnet manager of its own.

use std::fs;

use crate::harness::report::{assert_fields, assert_has, between, number, value};
use crate::harness::{Cluster, MANAGEMENT, MIXED, wait_until};

/// `node1` and `node2` are on one leaf, and `node3` and `node4` on the other.
fn unmanaged_tree() -> Cluster {
    Cluster::up("--topology fat-tree:4 --sm none")
}

#[test]
fn ports_wait_in_init_until_opensm_has_run_once() {
    let cluster = Cluster::of(MIXED, "--sm none");
    assert_fields(&cluster.ask("ibstat"), "State=Initializing, Physical state=LinkUp, SM lid=0");
    assert_fields(&cluster.on("gamma", "ibv_devinfo"), "state=PORT_INIT (2)");
    assert_eq!(cluster.ask("iblinkinfo").matches("Initialize/").count(), 18);

    cluster.job("alpha", "").arg(cluster.opensm_program()).words("--once -f osm.log").succeed();
    assert_has(&fs::read_to_string(cluster.sandbox.path("osm.log")).unwrap(), "SUBNET UP");
    assert_eq!(cluster.ask("iblinkinfo").matches("Active/").count(), 18);
    assert_fields(&cluster.on("gamma", "ibstat"), "State=Active, Base lid=24, SM lid=11");
    cluster.assert_can_talk(["beta", "delta"]);
}

fn routes_with(engine: &str) {
    let cluster = Cluster::up("--topology fat-tree:hosts=8,radix=4,levels=3 --sm none");
    let switches = cluster.ask("ibswitches");
    let cores = switches.lines().filter(|line| line.contains("\"core"));
    let roots: String = cores.map(|line| format!("{}\n", between(line, ": ", " "))).collect();
    fs::write(cluster.sandbox.path("roots"), roots).unwrap();
    let roots = if engine == "updn" { "root_guid_file roots" } else { "" };

    let opensm = cluster.opensm("node1", &format!("routing_engine {engine},no_fallback\n{roots}"));
    assert_has(&opensm.log(), &format!("{engine} tables configured on all switches"));
    assert_eq!(cluster.route(cluster.lid("node1"), cluster.lid("node8")).len(), 6);
    cluster.assert_can_talk(["node1", "node8"]);
    cluster.assert_can_talk(["node6", "node3"]);
}

#[test]
fn minhop_routes_carry_traffic() {
    routes_with("minhop");
}

#[test]
fn updn_routes_carry_traffic() {
    routes_with("updn");
}

#[test]
fn ftree_routes_carry_traffic() {
    routes_with("ftree");
}

/// Each host has its partition at index 1.
fn partitioned_tree() -> Cluster {
    let cluster = unmanaged_tree();
    let [one, two, three, four] = ["node1", "node2", "node3", "node4"]
        .map(|node| cluster.on(node, "ibstat -p").trim().to_owned());
    let partitions = format!(
        "Default=0x7fff: ALL=limited, SELF=full;
         red=0x0011: {one}=full, {two}=limited, {three}=limited;
         blue=0x0022: {four}=full;\n"
    );
    fs::write(cluster.sandbox.path("partitions.conf"), partitions).unwrap();
    cluster
}

const WRITE_IN_PARTITION: &str = "ib_write_bw -F -n 5 -s 64 --pkey_index 1";

#[track_caller]
fn assert_cannot_talk(cluster: &Cluster, nodes: [&str; 2]) {
    let (_server, client) = cluster.serve(nodes, &format!("{WRITE_IN_PARTITION} --qp-timeout 8"));
    assert_has(&client.finish().stderr, "Failed status 12");
}

#[test]
fn partition_file_shows_everywhere_and_switches_enforce_it() {
    let cluster = partitioned_tree();
    let _opensm = cluster.opensm("node1", "");
    for (node, keys) in
        [("node1", "0xffff 0x8011"), ("node3", "0x7fff 0x0011"), ("node4", "0x7fff 0x8022")]
    {
        let sysfs = ["pkeys/0", "pkeys/1"].map(|file| cluster.sysfs(node, file));
        assert_eq!(sysfs.join(" "), keys);
        let table = cluster.ask(&format!("smpquery pkeys {}", cluster.lid(node)));
        assert_has(&table, &format!("0: {keys} 0x0000"));
        let program = cluster.sandbox.build(&MANAGEMENT);
        assert_eq!(cluster.job(node, "").arg(program).arg("pkeys").succeed().stdout.trim(), keys);
    }
    cluster.exchange(["node3", "node1"], WRITE_IN_PARTITION);

    let [(leaf, port), _] = cluster.route(cluster.lid("node1"), cluster.lid("node4"))[3];
    let refused =
        || number(&cluster.ask(&format!("perfquery {leaf} {port}")), "PortXmitConstraintErrors");
    assert_eq!(refused(), 0);
    assert_cannot_talk(&cluster, ["node1", "node4"]);
    assert_ne!(refused(), 0);
    assert_cannot_talk(&cluster, ["node2", "node3"]);
}

#[test]
fn adapters_enforce_partitions_and_tell_opensm() {
    let cluster = partitioned_tree();
    let mut opensm = cluster.opensm("node1", "part_enforce off");
    for (from, to) in [("node1", "node4"), ("node2", "node3")] {
        let in_verbs = || number(&cluster.on(to, "ibv_devinfo -v"), "bad_pkey_cntr");
        assert_eq!(in_verbs(), 0);
        assert_cannot_talk(&cluster, [from, to]);
        assert_ne!(in_verbs(), 0);
        assert_eq!(number(&cluster.on(to, "smpquery -D portinfo 0"), "PkeyViolations"), in_verbs());
    }
    opensm.wait_for("num:257", 1);
}

#[test]
fn quality_of_service_reaches_the_tables_and_the_traffic() {
    let cluster = unmanaged_tree();
    let policy = "qos-levels\nqos-level\nname: default\nsl: 6\nend-qos-level\nend-qos-levels\n";
    fs::write(cluster.sandbox.path("qos-policy.conf"), policy).unwrap();
    let _opensm = cluster.opensm(
        "node1",
        "qos TRUE
         qos_max_vls 4
         qos_high_limit 6
         qos_sl2vl 0,1,2,3,3,2,1,15,0,0,0,0,1,1,1,1
         qos_vlarb_high 0:4,1:8
         qos_vlarb_low 2:16,3:192",
    );
    let host = cluster.lid("node3");
    let [(leaf, port), _] = cluster.route(cluster.lid("node1"), host)[3];
    for place in [format!("{host} 1"), format!("{leaf} {port}")] {
        let lanes = cluster.ask(&format!("smpquery sl2vl {place}"));
        let rows: Vec<_> = lanes.lines().filter(|line| line.starts_with("ports")).collect();
        assert!(!rows.is_empty(), "{lanes}");
        for row in rows {
            assert_has(row, "| 0| 1| 2| 3| 3| 2| 1|15| 0| 0| 0| 0| 1| 1| 1| 1|");
        }
        let arbitration = cluster.ask(&format!("smpquery vlarb {place}")).replace(' ', "");
        let (low, high) = arbitration.split_once("#Highpriority").unwrap();
        assert!(value(low, "VL").starts_with("|0x2|0x3|0x0|"), "{low}");
        assert!(value(low, "WEIGHT").starts_with("|0x10|0xC0|0x0|"), "{low}");
        assert!(value(high, "WEIGHT").starts_with("|0x4|0x8|0x0|"), "{high}");
        assert_fields(&cluster.ask(&format!("smpquery portinfo {place}")), "VLHighLimit=6");
    }
    let path = format!("saquery --src-to-dst {}:{host}", cluster.lid("node1"));
    assert_fields(&cluster.ask(&path), "sl=0x6");
    cluster.exchange(["node1", "node3"], "ibv_rc_pingpong -e -n 5 --sl 6");
    // Lane 15 is not for data.
    let (_server, client) = cluster.serve(["node1", "node3"], "ibv_rc_pingpong -e -n 5 --sl 7");
    assert_has(&client.finish().stderr, "transport retry counter exceeded");
}

#[test]
fn an_lmc_gives_each_host_several_routes() {
    let cluster = unmanaged_tree();
    let _opensm = cluster.opensm("node1", "lmc 1");
    assert_eq!(cluster.sysfs("node4", "lid_mask_count"), "1");
    let [from, to] = ["node1", "node4"].map(|node| cluster.lid(node));
    assert_ne!(cluster.route(from, to)[1], cluster.route(from, to + 1)[1]);
    assert_has(&cluster.ask(&format!("smpquery nodedesc {}", to + 1)), "node4");
    cluster.assert_can_talk(["node1", "node4"]);
}

#[test]
fn an_m_key_locks_out_tools_that_lack_it() {
    let cluster = unmanaged_tree();
    let mut opensm = cluster.opensm("node1", "m_key 0x1234\nm_key_protection_level 2");
    let lid = cluster.lid("node4");
    let with_key = || cluster.ask(&format!("smpquery -y 0x1234 -K portinfo {lid}"));
    assert_fields(&with_key(), "Mkey=0x0000000000001234, ProtectBits=2, MkeyViolations=0");
    assert!(!cluster.attempt(&format!("smpquery -t 10 portinfo {lid}")).status.success());
    assert_ne!(number(&with_key(), "MkeyViolations"), 0);
    opensm.wait_for("num:256", 1);
    // The driver's own queries bypass the key.
    assert_fields(&cluster.on("node4", "ibv_devinfo"), &format!("port_lid={lid}"));
    cluster.assert_can_talk(["node1", "node4"]);
}

#[test]
fn a_standby_takes_over_when_the_master_is_killed() {
    let cluster = unmanaged_tree();
    let master = cluster.opensm("node1", "sm_priority 9");
    let mut standby = cluster
        .start_opensm("node4", "sm_priority 1\nsminfo_polling_timeout 500\npolling_retry_number 4");
    standby.wait_for("Entering STANDBY state", 1);
    let lids = || ["node1", "node2", "node3", "node4"].map(|node| cluster.lid(node));
    let before = lids();
    assert_has(&cluster.on("node2", "sminfo"), "priority 9 state 3 SMINFO_MASTER");
    assert_has(&cluster.ask(&format!("sminfo {}", before[3])), "priority 1 state 2 SMINFO_STANDBY");

    drop(master);
    standby.wait_for("SUBNET UP", 1);
    let manager = cluster.on("node2", "sminfo");
    assert_has(&manager, &format!("sm lid {} ", before[3]));
    assert_has(&manager, "priority 1 state 3 SMINFO_MASTER");
    assert_eq!(lids(), before);
    cluster.assert_can_talk(["node1", "node3"]);
}

#[test]
fn traps_make_opensm_reroute_and_bring_links_back() {
    let cluster = unmanaged_tree();
    let mut opensm = cluster.opensm("node1", "");
    let [from, to] = ["node1", "node4"].map(|node| cluster.lid(node));
    let [(_, port), _] = cluster.route(from, to)[1];

    cluster.link(&format!("down leaf1:{port}"));
    opensm.wait_for("num:128", 1);
    opensm.wait_for("SUBNET UP", 2);
    assert_ne!(cluster.route(from, to)[1][0].1, port);
    cluster.assert_can_talk(["node1", "node4"]);

    cluster.link("down node4");
    cluster.link("up node4");
    wait_until("the port is active again", || cluster.sysfs("node4", "state") == "4: ACTIVE");
    assert_eq!(cluster.lid("node4"), to);
}

#[test]
fn a_port_has_one_opensm_at_a_time() {
    let cluster = unmanaged_tree();
    let first = cluster.opensm("node1", "");
    let second = cluster.job("node1", "").arg(cluster.opensm_program());
    let second = second.words("--once -f second.log").finish();
    assert_has(&second.stdout, "Perhaps another instance of OpenSM is already running");
    assert_has(&cluster.on("node3", "sminfo"), "SMINFO_MASTER");

    let is_sm = || cluster.on("node1", "smpquery -D portinfo 0").contains("IsSM\n");
    assert!(is_sm());
    first.terminate();
    assert!(!is_sm());
    cluster.opensm("node1", "");
}

#[test]
fn two_adapters_need_no_switch_under_either_manager() {
    let topology = "Hca 1 \"a\"\n[1] \"b\"[1]\n\nHca 1 \"b\"\n[1] \"a\"[1]\n";
    let [embedded, managed] = ["", "--sm none"].map(|options| Cluster::of(topology, options));
    let _opensm = managed.opensm("b", "");
    for cluster in [&embedded, &managed] {
        let [a, b] = ["a", "b"].map(|node| cluster.lid(node));
        assert_eq!(cluster.route(a, b), [[(a, 1), (b, 1)]]);
        cluster.assert_can_talk(["a", "b"]);
    }
}
