//! How fabrics start, are joined, are shown and end.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Running, Sandbox, daemon_pid, installed, procfs, wait_until};

const PRINT_LID: &str = "cat /sys/class/infiniband/mlx5_0/ports/1/lid";

fn status_under_run(sandbox: &Sandbox, options: &str) -> Value {
    let run = sandbox.fauxband(&format!("run {options} -- fauxband status --json")).succeed();
    serde_json::from_str(&run.stdout).unwrap()
}

/// Holds the device open, and prints its asynchronous events.
fn watcher(sandbox: &Sandbox, node: &str) -> Running {
    let program = installed("ibv_asyncwatch", "ibverbs-utils");
    let mut watcher = sandbox.fauxband(&format!("run --on {node} -- {program}")).spawn();
    watcher
        .wait_until("it has opened the device", |_| sandbox.status("")["objects"]["contexts"] == 1);
    watcher
}

#[test]
fn private_fabric_is_gone_when_run_returns() {
    let sandbox = Sandbox::new();
    let daemon = daemon_pid(&status_under_run(&sandbox, ""));
    sandbox.assert_nothing_is_left(daemon);
}

#[test]
fn private_fabric_is_gone_after_run_is_killed() {
    let sandbox = Sandbox::new();
    let script = "fauxband status --json >status; echo ready; exec sleep 1000";
    let mut run = sandbox.run_shell(script).spawn();
    run.wait_for_line("ready");
    let status = std::fs::read(sandbox.path("status")).unwrap();
    let daemon = daemon_pid(&serde_json::from_slice(&status).unwrap());

    run.signal(Signal::KILL);

    wait_until("the daemon has ended", || procfs::has_ended(daemon));
    wait_until("its directory is gone", || sandbox.runtime_files().is_empty());
}

#[test]
fn private_fabrics_are_not_shared() {
    let sandbox = Sandbox::new();
    let mut first =
        sandbox.fauxband("run --nodes 3 -- sh -c").arg("echo ready; sleep 1000").spawn();
    first.wait_for_line("ready");
    assert_eq!(status_under_run(&sandbox, "")["nodes"].as_array().unwrap().len(), 2);
}

#[test]
fn nested_run_joins_the_fabric_and_leaves_it_up() {
    let script = format!(
        r#"[ "$(fauxband run -- printenv FAUXBAND_DIR)" = "$FAUXBAND_DIR" ]
        fauxband run --on node3 -- {PRINT_LID}
        {PRINT_LID}"#
    );
    let run = Sandbox::new().fauxband("run --nodes 3 -- sh -ec").arg(script).succeed();
    assert_eq!(run.stdout, "0x3\n0x1\n");
}

#[test]
fn fabric_that_is_up_outlives_commands_until_down() {
    let sandbox = Sandbox::new();
    let daemon = sandbox.up("");
    assert_eq!(daemon_pid(&status_under_run(&sandbox, "")), daemon);
    assert_eq!(daemon_pid(&sandbox.status("")), daemon);
    sandbox.fauxband("down").succeed();
    sandbox.assert_nothing_is_left(daemon);
}

#[test]
fn daemon_does_not_hold_the_callers_pipes_open() {
    let sandbox = Sandbox::new();
    sandbox.shell("fauxband up 2>&1 7>&1 | cat").succeed();
    assert!(!procfs::has_ended(daemon_pid(&sandbox.status(""))));
}

#[test]
fn named_fabrics_are_independent() {
    let sandbox = Sandbox::new();
    let red = sandbox.up("--nodes 3 --fabric red");
    let blue = sandbox.up("--adapter connectx7 --fabric blue");
    assert_ne!(red, blue);
    assert_eq!(daemon_pid(&status_under_run(&sandbox, "--on node3 --fabric red")), red);

    sandbox.fauxband("down --fabric red").succeed();
    assert_eq!(sandbox.runtime_files(), [sandbox.path("run/blue")]);
    assert_eq!(daemon_pid(&status_under_run(&sandbox, "--fabric blue")), blue);

    sandbox.fauxband("down --fabric blue").succeed();
    sandbox.assert_nothing_is_left(blue);
}

#[test]
fn env_lets_a_shell_join_without_run() {
    let sandbox = Sandbox::new();
    sandbox.up("--fabric lab");
    let script = format!(r#"eval "$(fauxband env --on node2 --fabric lab)"; {PRINT_LID}"#);
    assert_eq!(sandbox.shell(&script).succeed().stdout, "0x2\n");
}

#[test]
fn status_describes_the_fabric() {
    let sandbox = Sandbox::new();
    sandbox.up("--nodes 3 --fabric lab");
    let status = sandbox.status("--fabric lab");
    assert_eq!(status["version"], env!("CARGO_PKG_VERSION"));
    assert_eq!(status["fabric"], "lab");
    assert_eq!(status["directory"], json!(sandbox.path("run/lab")));

    let nodes = status["nodes"].as_array().unwrap();
    assert_eq!(nodes.len(), 3);
    let text = sandbox.fauxband("status --fabric lab").succeed();
    for (node, number) in nodes.iter().zip(1..) {
        let name = format!("node{number}");
        let adapter = &node["adapters"][0];
        let port = &adapter["ports"][0];
        assert_eq!(
            json!([node["name"], adapter["device"], port["port"], port["lid"]]),
            json!([name, "mlx5_0", 1, number])
        );
        assert!(port["state"].as_str().unwrap().eq_ignore_ascii_case("active"), "{port}");
        assert!(text.stdout.contains(&name), "{text}");
    }
}

#[test]
fn status_lists_a_process_for_as_long_as_it_lives() {
    let sandbox = Sandbox::new();
    sandbox.up("");
    let watcher = watcher(&sandbox, "node2");
    let status = sandbox.status("");
    let [process] = &status["processes"].as_array().unwrap()[..] else { panic!("{status:#}") };
    assert_eq!(process["node"], "node2");
    assert!(process["command"].as_str().unwrap().contains("ibv_asyncwatch"), "{process}");
    watcher.signal(Signal::TERM);
    sandbox.wait_until_fabric_is_empty();
}

#[test]
fn down_removes_the_device_from_programs_that_still_run() {
    let sandbox = Sandbox::new();
    sandbox.up("");
    let mut watcher = watcher(&sandbox, "node1");
    sandbox.fauxband("down").succeed();
    watcher.wait_until("it reports the event", |it| it.stdout().contains("DEVICE_FATAL"));
}

#[test]
fn fabric_directory_is_private() {
    let sandbox = Sandbox::new();
    sandbox.up("");
    let status = sandbox.status("");
    let directory = Path::new(status["directory"].as_str().unwrap());
    assert_eq!(directory.metadata().unwrap().permissions().mode() & 0o777, 0o700);
    assert!(directory.join("socket").exists());
}

in_every_variant!(doctor_accepts_a_working_machine, |sandbox| {
    let doctor = sandbox.fauxband("doctor").succeed();
    assert!(doctor.stdout.contains("mlx5") && doctor.stdout.contains("process_vm"), "{doctor}");
    assert!(sandbox.runtime_files().is_empty());
});

#[test]
fn process_that_dies_during_a_call_is_not_blamed_for_its_memory() {
    const DIE_IN_A_WRITE: &str = "
import os, signal, sys
file = os.open('/dev/infiniband/rdma_cm', os.O_RDWR)
os.kill(int(sys.argv[1]), signal.SIGSTOP)
signal.setitimer(signal.ITIMER_REAL, 0.2)
os.write(file, bytes(32))";
    let sandbox = Sandbox::new();
    let daemon = sandbox.up("");
    let python = sandbox.run(installed("python3", "python3")).args(["-c", DIE_IN_A_WRITE]);
    let run = python.arg(daemon.as_raw_nonzero().to_string()).finish();
    rustix::process::kill_process(daemon, Signal::CONT).unwrap();
    assert!(!run.status.success() && run.stderr.is_empty(), "{run}");
    sandbox.wait_until_fabric_is_empty();
    let log = Path::new(sandbox.status("")["directory"].as_str().unwrap()).join("log");
    assert_eq!(std::fs::read_to_string(log).unwrap(), "");
}
