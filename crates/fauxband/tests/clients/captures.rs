//! Captures, as tshark and scapy read them.

use std::collections::BTreeMap;
use std::fs;

use rustix::process::Signal;

use crate::harness::report::{assert_has, between, parse_number};
use crate::harness::{Cluster, Running, SERVER, Sandbox, installed, programs_dir};

const NODES: [&str; 2] = ["node1", "node2"];
const FIELDS: [&str; 17] = [
    "_ws.malformed",
    "_ws.col.Info",
    "frame.len",
    "frame.cap_len",
    "frame.protocols",
    "infiniband.lrh.slid",
    "infiniband.lrh.pktlen",
    "infiniband.grh.paylen",
    "infiniband.bth.opcode",
    "infiniband.bth.destqp",
    "infiniband.bth.psn",
    "infiniband.bth.padcnt",
    "infiniband.reth.dmalen",
    "infiniband.aeth.syndrome",
    "infiniband.aeth.msn",
    "ip.checksum.status",
    "udp.dstport",
];

// Opcodes.
const SEND: [u64; 3] = [0, 1, 2];
const WRITE: [u64; 3] = [6, 7, 8];
const READ: u64 = 12;
const READ_RESPONSE: [u64; 3] = [13, 14, 15];
const ACK: u64 = 17;
const UD_SEND: u64 = 100;

#[derive(Debug)]
struct Packet(BTreeMap<&'static str, String>);

impl Packet {
    /// A field is named by its end.
    fn text(&self, field: &str) -> &str {
        self.0.iter().find(|(name, _)| name.ends_with(field)).unwrap().1
    }

    #[track_caller]
    fn number(&self, field: &str) -> u64 {
        parse_number(self.text(field))
    }
}

/// Also checks that none is malformed.
#[track_caller]
fn decode(sandbox: &Sandbox, file: &str) -> Vec<Packet> {
    let tshark = sandbox.command(installed("tshark", "tshark"));
    let tshark =
        tshark.words("-n -o ip.check_checksum:TRUE -T fields -E occurrence=f -r").arg(file);
    let tshark = tshark.args(FIELDS.iter().flat_map(|field| ["-e", field])).succeed();
    let packets = tshark.stdout.lines().map(|line| {
        let packet = Packet(FIELDS.into_iter().zip(line.split('\t').map(String::from)).collect());
        assert!(packet.text("malformed").is_empty(), "{packet:?}");
        assert!(!packet.text("opcode").is_empty(), "{packet:?}");
        packet
    });
    packets.collect()
}

#[track_caller]
fn start(cluster: &Cluster, options: &str) -> Running {
    let mut capture = cluster.sandbox.fauxband("capture").words(options).spawn();
    capture.wait_until("it captures", |it| it.stderr().contains("capturing"));
    capture
}

/// How many packets it has captured, and dropped.
#[track_caller]
fn stop(capture: Running) -> [u64; 2] {
    capture.signal(Signal::INT);
    let said = capture.finish().succeeded().stderr;
    let last = said.lines().last().unwrap();
    [(": ", " packets"), (", ", " dropped")]
        .map(|(open, close)| parse_number(between(last, open, close)))
}

/// The opcode and length of each packet of the first message that is of this family, whose PSNs
/// have to follow each other.
#[track_caller]
fn first_message(packets: &[Packet], family: [u64; 3]) -> Vec<[u64; 2]> {
    let start = packets.iter().position(|it| it.number("opcode") == family[0]).unwrap();
    let length = packets[start..].iter().position(|it| it.number("opcode") == family[2]).unwrap();
    let message = &packets[start..=start + length];
    for (index, packet) in (0..).zip(message) {
        assert_eq!(packet.number("psn"), (message[0].number("psn") + index) % (1 << 24));
    }
    message.iter().map(|packet| ["opcode", "frame.len"].map(|it| packet.number(it))).collect()
}

fn rping(cluster: &Cluster, size: u32) {
    let common = format!("{} -a {SERVER} -V -C 2 -S {size}", installed("rping", "rdmacm-utils"));
    cluster.connect(&format!("{common} -s"), &format!("{common} -c"));
}

#[track_caller]
fn assert_shows(packets: &[Packet], summaries: &[&str]) {
    for summary in summaries {
        assert!(
            packets.iter().any(|it| it.text("Info").contains(summary)),
            "no {summary}: {packets:#?}"
        );
    }
}

#[test]
fn tshark_decodes_native_infiniband() {
    let cluster = Cluster::up("");
    let capture = start(&cluster, "-w all.pcap");
    let client = cluster.exchange(NODES, "ibv_rc_pingpong -e -n 2 -s 2501 -m 1024").stdout;
    cluster.exchange(NODES, "ibv_ud_pingpong -e -n 2 -s 100 -g 0");
    cluster.exchange(NODES, "ibv_uc_pingpong -e -n 1 -s 100");
    rping(&cluster, 9000);
    cluster.ask("smpquery nodeinfo 2");
    cluster.ask("smpquery -D portinfo 0,1,2");
    cluster.ask("perfquery 2 1");
    let [captured, dropped] = stop(capture);

    let packets = decode(&cluster.sandbox, "all.pcap");
    assert_eq!((packets.len() as u64, dropped), (captured, 0));
    for packet in &packets {
        assert_eq!(packet.number("pktlen") * 4 + 2, packet.number("frame.len"), "{packet:?}");
    }
    // Each has 26 bytes of LRH, BTH and CRCs. The last is padded.
    assert_eq!(first_message(&packets, SEND), [[0, 1050], [1, 1050], [2, 26 + 456]]);
    let (local, remote) = client.split_once("remote address").unwrap();
    assert_eq!(packets[0].number("psn"), parse_number(between(local, "PSN ", ",")));
    assert_eq!(packets[0].number("destqp"), parse_number(between(remote, "QPN ", ",")));
    assert_eq!(packets[2].number("padcnt"), 3);
    let ack = ["opcode", "psn", "slid", "msn"].map(|field| packets[3].number(field));
    assert_eq!(ack, [ACK, packets[2].number("psn"), 2, 1]);

    assert_eq!(first_message(&packets, WRITE), [[6, 4122 + 16], [7, 4122], [8, 26 + 808]]);
    assert_eq!(first_message(&packets, READ_RESPONSE), [[13, 4126], [14, 4122], [15, 30 + 808]]);
    let read = packets.iter().position(|it| it.number("opcode") == READ).unwrap();
    assert_eq!(packets[read].number("dmalen"), 9000);
    assert_eq!(packets[read].number("psn"), packets[read + 1].number("psn"));

    let global = packets.iter().filter(|it| !it.text("paylen").is_empty());
    let global: Vec<_> =
        global.map(|it| ["opcode", "paylen"].map(|field| it.number(field))).collect();
    assert_eq!(global, [[UD_SEND, 12 + 8 + 100 + 4]; 4]);
    let management = ["SubnGet(NodeInfo)", "SubnGetResp(PortInfo)", "PathRecord", "PortCounters"];
    assert_shows(&packets, &management);
    assert_shows(&packets, &["UC Send Only", "ConnectRequest", "ConnectReply", "ReadyToUse"]);
}

#[test]
fn tshark_decodes_roce_and_scapy_agrees_with_each_icrc_that_no_fault_spoiled() {
    let cluster = Cluster::up("--link roce");
    let capture = start(&cluster, "-w all.pcap");
    rping(&cluster, 2500);
    for gid_index in [0, 1, 3] {
        cluster.exchange(NODES, &format!("ibv_ud_pingpong -e -n 2 -s 101 -g {gid_index}"));
    }
    cluster.inject("corrupt --on node1 --rate 0.05");
    cluster.exchange(NODES, "ibv_rc_pingpong -e -n 5 -s 9001 -g 3");
    let corrupted = cluster.hits_once("active");
    stop(capture);

    let packets = decode(&cluster.sandbox, "all.pcap");
    // Each has 58 bytes of Ethernet, IP, UDP, BTH and ICRC.
    assert_eq!(first_message(&packets, WRITE), [[6, 1082 + 16], [7, 1082], [8, 58 + 452]]);
    assert_shows(&packets, &["ConnectRequest", "ReadyToUse", "RC RDMA Read Request"]);
    let with = |layers: &'static str| {
        packets.iter().filter(move |it| it.text("protocols").starts_with(layers))
    };
    assert_eq!(with("eth:ethertype:infiniband").count(), 4);
    assert_eq!(with("eth:ethertype:ipv6:udp:infiniband").count(), 4);
    let ipv4 = with("eth:ethertype:ip:udp:infiniband");
    assert!(ipv4.clone().all(|it| [it.number("status"), it.number("dstport")] == [1, 4791]));
    assert!(packets.iter().any(|it| it.text("syndrome") == "96"), "no NAK of a sequence error");

    installed("scapy", "python3-scapy");
    let script = cluster.sandbox.reachable(&programs_dir().join("check_icrc.py"));
    let checked = cluster.sandbox.command("/usr/bin/python3").arg(script).arg("all.pcap").succeed();
    assert!(corrupted > 0);
    assert_eq!(checked.stdout.trim(), format!("{} {corrupted}", ipv4.count() as u64 - corrupted));
}

#[test]
fn a_capture_of_one_link_has_only_what_crossed_it_up_to_its_snap_length() {
    let cluster = Cluster::up("--nodes 3");
    let (capture, few) =
        (start(&cluster, "-w link.pcap --on node3 -s 64"), start(&cluster, "-w few.pcap -c 2"));
    cluster.exchange(NODES, "ibv_rc_pingpong -e -n 3");
    cluster.exchange(["node3", "node2"], "ibv_rc_pingpong -e -n 3 -s 4096 -m 1024");
    assert_eq!(stop(capture), [6 * 5, 0]);
    assert_has(&few.finish().succeeded().stderr, "2 packets captured");

    let packets = decode(&cluster.sandbox, "link.pcap");
    assert_eq!(first_message(&packets, SEND), [[0, 1050], [1, 1050], [1, 1050], [2, 1050]]);
    assert!(packets.iter().all(|it| it.number("cap_len") == it.number("frame.len").min(64)));
    assert!(packets.iter().all(|it| it.number("slid") != 1));
}

#[test]
fn a_full_disk_ends_a_capture_and_harms_no_traffic() {
    let cluster = Cluster::up("");
    let full = cluster.sandbox.fauxband("capture -w /dev/full").finish();
    assert_eq!(full.status.code(), Some(125), "{full}");
    assert_has(&full.stderr, "cannot write /dev/full: No space left on device");

    // The limit is 40 blocks of 512 bytes, and it comes in the middle of a packet.
    let script =
        "ulimit -f 40; exec fauxband run --capture small.pcap -- sh -c 'echo on; exec sleep 999'";
    let mut holder = cluster.sandbox.shell(script).spawn();
    holder.wait_for_line("on");
    cluster.exchange(NODES, "ibv_rc_pingpong -c -e -n 20");
    holder.wait_until("it fails", |it| it.stderr().contains("cannot write small.pcap"));
    cluster.assert_can_talk(NODES);
    let kept = parse_number(between(&holder.stderr(), "ended after ", " packets"));
    assert_eq!((decode(&cluster.sandbox, "small.pcap").len() as u64, kept), (22, 22));
}

#[test]
fn a_capture_that_falls_behind_says_how_many_packets_it_dropped() {
    let cluster = Cluster::up("");
    let capture = start(&cluster, "-w /dev/null -s 1000");
    capture.signal(Signal::STOP);
    cluster.exchange(NODES, "ibv_rc_pingpong -e -n 40 -s 1048576 -m 1024");
    capture.signal(Signal::CONT);
    let [captured, dropped] = stop(capture);
    assert!(dropped > 0);
    assert_eq!(captured + dropped, 2 * 40 * (1024 + 1));
}

#[test]
fn run_captures_its_command_and_a_mistake_touches_no_file() {
    let sandbox = Sandbox::new();
    installed("smpquery", "infiniband-diags");
    let run = sandbox.fauxband("run --capture smp.pcap -- smpquery nodeinfo 2").succeed();
    assert_eq!(run.stderr, "");
    let (file, one_mad) = (fs::read(sandbox.path("smp.pcap")).unwrap(), 32 + 290);
    assert_eq!(file.len(), 24 + 2 * one_mad);

    let refused = sandbox.fauxband("run --capture smp.pcap --capture-on node9 -- true").finish();
    assert_eq!(refused.status.code(), Some(125), "{refused}");
    assert_has(&refused.stderr, "node9");
    assert_eq!(fs::read(sandbox.path("smp.pcap")).unwrap(), file);
    let refused = sandbox.fauxband("run --capture no/such.pcap -- true").finish();
    assert_has(&refused.stderr, "cannot create no/such.pcap");
}

#[test]
fn a_signal_ends_a_capture_whose_reader_does_not_come_or_does_not_read() {
    let cluster = Cluster::up("");
    let sandbox = &cluster.sandbox;
    sandbox.shell("mkfifo pipe gate").succeed();
    // Only the last gets as far as its command, whose packets are more than a pipe holds.
    let scripts = [
        "exec fauxband capture -w pipe",
        "exec fauxband run --capture pipe -- true",
        "exec fauxband run --capture pipe -- sh -c 'echo on; read line <gate' 3<>pipe",
    ];
    for script in scripts {
        let script = format!("echo $$ >pid; echo ready; {script}");
        let mut capture = sandbox.shell(&script).spawn();
        capture.wait_for_line("ready");
        if script.contains("echo on") {
            capture.wait_for_line("on");
            cluster.exchange(NODES, "ibv_rc_pingpong -e -n 2 -s 1048576");
            sandbox.shell("echo >gate").succeed();
        }
        let process = format!("/proc/{}", fs::read_to_string(sandbox.path("pid")).unwrap().trim());
        let has =
            |file, text| fs::read_to_string(format!("{process}/{file}")).unwrap().contains(text);
        capture.wait_until("it waits, and heeds signals", |_| {
            has("maps", "memfd:")
                && has("status", "State:\tS")
                && has("status", "SigBlk:\t0000000000000000")
        });
        capture.signal(Signal::TERM);
        assert_eq!(capture.finish().status.code(), None);
    }
}

#[test]
fn a_script_ends_its_background_capture_with_sigint() {
    let script = "mkfifo said; fauxband capture -w /dev/null 2>said &
        exec <said; read ready; kill -INT $!; wait $!; cat";
    assert_has(&Sandbox::new().run_shell(script).succeed().stdout, "0 packets captured");
}
