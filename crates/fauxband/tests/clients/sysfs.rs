//! `fauxband sysfs`, and Prometheus' node exporter, a Go program, on the tree that it keeps.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use rustix::process::Signal;

use crate::harness::{Running, Sandbox, installed, repository_root, run_pair, wait_until};

const PORT: &str = "class/infiniband/mlx5_0/ports/1";

fn keep(sandbox: &Sandbox, directory: &str) -> Running {
    let mut keeper = sandbox.fauxband("sysfs --on node2").arg(directory).spawn();
    keeper.wait_for_line(&format!("{directory} is the sysfs of node2"));
    keeper
}

/// Returns it with its address.
fn start_exporter(sandbox: &Sandbox) -> (Running, String) {
    const NAME: &str = "prometheus-node-exporter";
    let unpacked = repository_root().join("target").join(NAME).join("usr/bin").join(NAME);
    let program = match unpacked.exists() {
        true => sandbox.reachable(&unpacked),
        false => installed(NAME, NAME).into(),
    };
    let script = r#"exec "$0" --path.sysfs tree --collector.disable-defaults \
        --collector.infiniband --web.listen-address 127.0.0.1:0 2>&1"#;
    let address = |running: &Running| {
        let printed = running.stdout();
        Some(printed.split_once("address=")?.1.split_once('\n')?.0.to_owned())
    };
    let mut exporter = sandbox.shell(script).arg(program).spawn();
    exporter.wait_until("it listens", |running| address(running).is_some());
    let address = address(&exporter).unwrap();
    (exporter, address)
}

fn metric(address: &str, name: &str) -> f64 {
    let (mut connection, mut page) = (TcpStream::connect(address).unwrap(), String::new());
    connection.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    connection.read_to_string(&mut page).unwrap();
    let start = format!(r#"node_infiniband_{name}{{device="mlx5_0",port="1"}} "#);
    let value = page.lines().find_map(|line| line.strip_prefix(&start)?.parse().ok());
    value.unwrap_or_else(|| panic!("no {name} in {page}"))
}

#[test]
fn node_exporter_follows_traffic_and_the_ports_state() {
    let sandbox = Sandbox::new();
    sandbox.up("");
    let keeper = keep(&sandbox, "tree");
    let (_exporter, address) = start_exporter(&sandbox);
    let metric = |name| metric(&address, name);
    assert_eq!([metric("state_id"), metric("rate_bytes_per_second")], [4.0, 25e9]);
    let before = metric("port_data_transmitted_bytes_total");

    run_pair(&sandbox, &format!("{} -n 50 -s 4096", installed("ibv_rc_pingpong", "ibverbs-utils")));
    let words = format!("run --on node2 -- cat /sys/{PORT}/counters/port_xmit_data");
    let bytes = 4.0 * sandbox.fauxband(&words).succeed().stdout.trim().parse::<f64>().unwrap();
    assert!((1.0..1.1).contains(&((bytes - before) / (50.0 * 4096.0))), "{before} to {bytes}");
    wait_until("it shows the bytes", || metric("port_data_transmitted_bytes_total") == bytes);

    sandbox.fauxband("link down node2").succeed();
    wait_until("it shows the port down", || metric("state_id") == 1.0);
    assert_eq!(metric("link_downed_total"), 1.0);

    sandbox.fauxband("down").succeed();
    assert_eq!(keeper.finish().succeeded().stderr, "");
    assert!(!sandbox.path("tree").exists());
}

#[test]
fn tree_is_kept_under_run_and_goes_when_interrupted() {
    let script = format!(
        "mkfifo ready; fauxband sysfs deep/tree --on node2 >ready & read line <ready
        env -i cat deep/tree/{PORT}/lid; kill $!; wait $!; test ! -e deep"
    );
    assert_eq!(Sandbox::new().run_shell(&script).succeed().stdout, "0x2\n");
}

#[test]
fn directory_with_anything_in_it_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.up("");
    sandbox.shell("mkdir full; echo mine >full/.notes; echo mine >file").succeed();
    let _keeper = keep(&sandbox, "taken");
    for directory in ["full", "file", "taken"] {
        let run = sandbox.fauxband("sysfs").arg(directory).finish();
        assert!(run.status.code() == Some(125) && run.stderr.contains(directory), "{run}");
    }
    let left = sandbox.shell(&format!("ls -A full; cat full/.notes file taken/{PORT}/lid"));
    assert_eq!(left.succeed().stdout, ".notes\nmine\nmine\n0x2\n");
}

#[test]
fn users_files_in_the_tree_are_neither_removed_nor_overwritten() {
    let sandbox = Sandbox::new();
    sandbox.up("");
    let tamper = |directory: &str| {
        let script =
            format!("cd {directory}/{PORT}; echo a >notes; chmod u+w state; echo b >state");
        sandbox.shell(&script).succeed();
    };
    let left = |directory: &str| {
        let script = format!("find {directory} ! -type d | sort | xargs cat");
        sandbox.shell(&script).succeed().stdout
    };
    sandbox.shell("mkdir empty").succeed();
    let keepers = ["empty", "interrupted", "in-the-way"].map(|directory| keep(&sandbox, directory));
    let [untouched, interrupted, in_the_way] = keepers;
    tamper("interrupted");
    tamper("in-the-way");
    for keeper in [untouched, interrupted] {
        keeper.signal(Signal::TERM);
        keeper.finish().succeeded();
    }
    assert_eq!(fs::read_dir(sandbox.path("empty")).unwrap().count(), 0);
    assert_eq!(left("interrupted"), "a\nb\n");

    sandbox.fauxband("link down node2").succeed();
    let stopped = in_the_way.finish();
    assert!(stopped.stderr.contains("state: something else has written it"), "{stopped}");
    assert_eq!((stopped.status.code(), left("in-the-way").as_str()), (Some(125), "a\nb\n"));
}
