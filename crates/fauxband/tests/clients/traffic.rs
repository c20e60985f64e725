//! What verbs traffic does to the ports' counters, and what failing links do to it.

use std::collections::BTreeMap;

use rustix::process::Signal;

use crate::harness::report::{assert_has, between, number, parse_number, values};
use crate::harness::{Cluster, MIXED, Port, Running};

/// The LRH, the BTH and the ICRC, in words of four bytes.
const HEADERS: u64 = 6;
const RETH: u64 = 4;
const AETH: u64 = 1;
const DETH: u64 = 2;
const GRH: u64 = 10;
const MAD: u64 = HEADERS + DETH + 64;

/// By port and name. A counter that is left out is 0.
type Counts = BTreeMap<(Port, &'static str), u64>;

const COUNTERS: [&str; 4] = ["PortXmitPkts", "PortXmitData", "PortRcvPkts", "PortRcvData"];

fn less(mut after: Counts, before: &Counts) -> Counts {
    for (counter, count) in before {
        *after.get_mut(counter).unwrap() -= count;
    }
    after.retain(|_, count| *count != 0);
    after
}

/// Two leaves and two spines. Traffic goes from `node2` to `node3`; `node1` looks on.
struct Tree {
    cluster: Cluster,
    there: Vec<[Port; 2]>,
    back: Vec<[Port; 2]>,
}

impl Tree {
    const NODES: [&str; 2] = ["node2", "node3"];

    fn new() -> Self {
        let cluster = Cluster::up("--topology fat-tree:4");
        let [from, to] = Self::NODES.map(|node| cluster.lid(node));
        let (there, back) = (cluster.route(from, to), cluster.route(to, from));
        assert_eq!((there.len(), back.len()), (4, 4));
        Self { cluster, there, back }
    }

    fn read_counters(&self) -> Counts {
        let script = "for lid in 1 2 3 4 5 6 7 8; do perfquery -x -a -l $lid; done";
        let text = self.cluster.sandbox.run_shell(script).succeed().stdout;
        let mut counts = Counts::new();
        for block in text.split("# Port extended counters:").skip(1) {
            let port = ["Lid ", "port "].map(|name| parse_number(between(block, name, " "))).into();
            counts.extend(COUNTERS.map(|name| ((port, name), number(block, name))));
        }
        assert!(counts.len() >= COUNTERS.len() * (4 + 2 * 8), "{text}");
        counts
    }

    /// What `action` adds to every counter of the fabric. Reading them adds the same each time.
    fn moved_by(&self, action: impl FnOnce()) -> Counts {
        let [first, second] = [(); 2].map(|()| self.read_counters());
        action();
        less(less(self.read_counters(), &second), &less(second, &first))
    }

    /// Each way's load is its packets and its words.
    fn expected(&self, there: [u64; 2], back: [u64; 2]) -> Counts {
        let mut counts = Counts::new();
        for (route, [packets, words]) in [(&self.there, there), (&self.back, back)] {
            for &[exit, entry] in route.iter().filter(|_| packets != 0) {
                let places = [exit, exit, entry, entry].into_iter().zip(COUNTERS);
                counts.extend(places.zip([packets, words, packets, words]));
            }
        }
        counts
    }

    /// Ten messages, one at a time so that each has an acknowledgement of its own.
    #[track_caller]
    fn assert_each_message_moves(&self, command: &str, there: [u64; 2], back: [u64; 2]) {
        let command = format!("{command} -F -n 10 --tx-depth 1");
        let moved = self.moved_by(|| _ = self.cluster.exchange(Self::NODES, &command));
        let [there, back] = [there, back].map(|load| load.map(|count| 10 * count));
        assert_eq!(moved, self.expected(there, back), "{command}");
    }

    fn sent_by(&self, (lid, port): Port) -> u64 {
        number(&self.cluster.ask(&format!("perfquery -x {lid} {port}")), "PortXmitData")
    }

    /// The ports of `leaf1` that lead to a spine: the one that the traffic takes, and the other.
    fn uplinks(&self) -> [Port; 2] {
        let [(leaf, port), _] = self.there[1];
        [(leaf, port), (leaf, if port == 3 { 4 } else { 3 })]
    }
}

#[test]
fn writes_move_their_route_and_acknowledgements_the_way_back() {
    let tree = Tree::new();
    // 10,001 bytes are three packets, and are padded to 2,501 words.
    let there = [3, 3 * HEADERS + RETH + 2501];
    tree.assert_each_message_moves("ib_write_bw -s 10001 -m 4096", there, [1, HEADERS + AETH]);
}

#[test]
fn reads_move_the_way_back_by_their_payload() {
    let back = [4, 4 * HEADERS + 2 * AETH + 1024];
    Tree::new().assert_each_message_moves("ib_read_bw -s 4096 -m 1024", [1, HEADERS + RETH], back);
}

#[test]
fn datagrams_move_only_their_own_route() {
    let there = [1, HEADERS + GRH + DETH + 250];
    Tree::new().assert_each_message_moves("ib_send_bw -c UD -s 1000 -x 0", there, [0, 0]);
}

#[test]
fn a_mad_moves_its_route_by_72_words() {
    let tree = Tree::new();
    let query = format!("smpquery nodeinfo {}", tree.cluster.lid("node3"));
    let moved = tree.moved_by(|| _ = tree.cluster.on("node2", &query));
    assert_eq!(moved, tree.expected([1, MAD], [1, MAD]));
}

#[test]
fn sysfs_counters_are_current_by_any_path() {
    let cluster = Cluster::up("");
    let script = "cd /sys/class/infiniband/mlx5_0/ports/1/counters
        cat port_xmit_data
        smpquery nodeinfo 2 >/dev/null
        cat port_xmit_data
        smpquery nodeinfo 2 >/dev/null
        cat ../counters/port_rcv_data $PWD/port_xmit_packets";
    assert_eq!(cluster.sandbox.run_shell(script).succeed().stdout, "0\n72\n144\n2\n");

    cluster.exchange(["node1", "node2"], "ibv_rc_pingpong -e -n 7 -s 400");
    let words = 2 * MAD + 7 * (HEADERS + 100) + 7 * (HEADERS + AETH);
    for (file, name) in [("port_xmit_data", "PortXmitData"), ("port_rcv_data", "PortRcvData")] {
        assert_eq!(cluster.sysfs("node2", &format!("counters/{file}")), words.to_string());
        assert_eq!(values(&cluster.on("node2", "perfquery -x"), name), [words.to_string()]);
    }
}

#[test]
fn a_second_port_has_its_own_traffic() {
    let cluster = Cluster::of(MIXED, "");
    let (server, client) = cluster.serve(["beta", "delta"], "ibv_ud_pingpong -e -n 3 -s 400");
    assert_has(&client.words("--ib-port 2").succeed().stdout, "local address: LID 0x0017");
    server.finish().succeeded();
    let sent =
        |port| number(&cluster.on("beta", &format!("perfquery -x -P {port}")), "PortXmitData");
    assert_eq!([1, 2].map(sent), [0, 3 * (HEADERS + DETH + 100)]);
}

/// More than the MADs that watch for it come to.
const UNDER_WAY: u64 = 1 << 24;

#[test]
fn a_run_finishes_by_another_route_when_a_spine_link_goes_down() {
    const MESSAGES: u64 = 5000;
    let (tree, size) = (Tree::new(), 1 << 20);
    let [used, spare] = tree.uplinks();
    let command = format!("ib_write_bw -F -s {size} -n {MESSAGES} --noPeak");
    let (server, client) = tree.cluster.serve(Tree::NODES, &command);
    let mut client = client.spawn();
    // It runs only between two looks, so it cannot finish while a look takes long.
    client.wait_until("its traffic flows", |client: &Running| {
        client.signal(Signal::STOP);
        let flows = tree.sent_by(used) > UNDER_WAY;
        if !flows {
            client.signal(Signal::CONT);
        }
        flows
    });
    tree.cluster.link(&format!("down leaf1:{}", used.1));
    client.signal(Signal::CONT);

    assert_has(&client.finish().succeeded().stdout, &format!("{size} {MESSAGES}"));
    server.finish().succeeded();
    let [before, after] = [used, spare].map(|port| tree.sent_by(port));
    assert!(after > UNDER_WAY && before + after > MESSAGES * size / 4, "{before} and {after}");
}

#[test]
fn a_run_ends_with_retries_exceeded_when_the_last_path_goes() {
    let tree = Tree::new();
    let (_server, client) = tree.cluster.serve(Tree::NODES, "ib_write_bw -F --run_infinitely");
    let mut client = client.spawn();
    for uplink in tree.uplinks() {
        client.wait_until("its traffic flows", |_| tree.sent_by(uplink) > UNDER_WAY);
        tree.cluster.link(&format!("down leaf1:{}", uplink.1));
    }
    let client = client.finish();
    assert!(!client.status.success(), "{client}");
    assert_has(&client.stderr, "Failed status 12");
}

#[test]
fn a_link_going_down_and_up_raises_port_events() {
    let cluster = Cluster::up("");
    let mut watcher = cluster.job("node2", "ibv_asyncwatch").spawn();
    watcher.wait_until("it watches", |watcher| watcher.stdout().contains("async event FD"));
    cluster.link("down node1");
    cluster.link("down node2");
    cluster.link("up switch1:2");
    watcher.wait_for_line("  event_type IBV_EVENT_PORT_ACTIVE (9), port 1");
    let printed = watcher.stdout();
    let events: Vec<_> = printed.lines().skip(1).map(|line| between(line, "EVENT_", " ")).collect();
    assert_eq!(events, ["PORT_ERR", "CLIENT_REREGISTER", "PORT_ACTIVE"]);
}
