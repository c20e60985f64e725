//! When fauxband cannot do as asked, it gives one line: the reason and a fix.

use std::fs;
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::net::UnixListener;

use rustix::process::{Signal, geteuid, kill_process};

use crate::harness::{CProgram, Job, Sandbox, installed, procfs, wait_until};

const OTHER_FAILURE: i32 = 125;
const UNUSABLE_PROGRAM: i32 = 126;
const MISSING_PROGRAM: i32 = 127;

const STATIC_PROGRAM: CProgram =
    CProgram { name: "unhookable", source: "empty.c", flags: "-static" };

const HIDE_PROVIDERS: CProgram =
    CProgram { name: "hide_providers.so", source: "hide_providers.c", flags: "-shared -fPIC" };

#[track_caller]
fn assert_refused(job: Job, code: i32, mentions: &[&str]) {
    let run = job.finish();
    assert_eq!((run.status.code(), run.stdout.as_str()), (Some(code), ""), "{run}");
    assert_eq!(run.stderr.lines().count(), 1, "{run}");
    let parts = run.stderr.trim_end().strip_prefix("fauxband: ").and_then(|it| it.split_once("; "));
    assert!(parts.is_some_and(|(reason, fix)| !reason.is_empty() && !fix.is_empty()), "{run}");
    for text in mentions {
        assert!(run.stderr.contains(text), "{text:?} is not mentioned: {run}");
    }
}

#[test]
fn missing_program() {
    let sandbox = Sandbox::new();
    for program in ["no-such-program", "./no/such/path"] {
        assert_refused(sandbox.run(program), MISSING_PROGRAM, &[program]);
    }
    assert!(sandbox.runtime_files().is_empty());
}

#[test]
fn file_that_is_not_executable() {
    let sandbox = Sandbox::new();
    sandbox.shell("echo text >notes").succeed();
    assert_refused(sandbox.run("./notes"), UNUSABLE_PROGRAM, &["notes"]);
}

#[test]
fn static_program() {
    let sandbox = Sandbox::new();
    let run = sandbox.run(sandbox.build(&STATIC_PROGRAM));
    assert_refused(run, UNUSABLE_PROGRAM, &["unhookable", "static"]);
}

#[test]
fn setuid_program() {
    const ANOTHER_UNPRIVILEGED_USER: u32 = 65533;
    let sandbox = Sandbox::new();
    sandbox.shell("cp /bin/true privileged").succeed();
    let program = sandbox.path("privileged");
    if geteuid().is_root() {
        chown(&program, Some(ANOTHER_UNPRIVILEGED_USER), None).unwrap();
    }
    fs::set_permissions(&program, fs::Permissions::from_mode(0o4755)).unwrap();
    assert_refused(sandbox.run(program), UNUSABLE_PROGRAM, &["privileged", "setuid"]);
}

#[test]
fn unknown_node() {
    let sandbox = Sandbox::new();
    let refused =
        |words| assert_refused(sandbox.fauxband(words), OTHER_FAILURE, &["node9", "node1"]);
    refused("run --on node9 -- true");
    assert!(sandbox.runtime_files().is_empty());
    sandbox.up("");
    refused("run --on node9 -- true");
    refused("env --on node9");
}

#[test]
fn fabric_that_is_not_up() {
    let sandbox = Sandbox::new();
    for command in ["env", "status"] {
        let job = sandbox.fauxband(command).words("--fabric absent");
        assert_refused(job, OTHER_FAILURE, &["absent", "fauxband up"]);
    }
}

#[test]
fn stale_fabric_directory_which_down_then_clears() {
    let sandbox = Sandbox::new();
    let daemon = sandbox.up("--fabric lab");
    kill_process(daemon, Signal::KILL).unwrap();
    wait_until("the daemon has ended", || procfs::has_ended(daemon));

    let run = sandbox.fauxband("run --fabric lab -- true");
    assert_refused(run, OTHER_FAILURE, &["lab", "fauxband down"]);

    sandbox.fauxband("down --fabric lab").succeed();
    sandbox.assert_nothing_is_left(daemon);
}

#[test]
fn daemon_of_another_version() {
    let sandbox = Sandbox::new();
    sandbox.shell("mkdir run/old").succeed();
    let socket = sandbox.path("run/old/socket");
    let listener = UnixListener::bind(&socket).unwrap();
    fs::set_permissions(&socket, fs::Permissions::from_mode(0o777)).unwrap();
    let daemon = std::thread::spawn(move || {
        listener.accept().unwrap().0.write_all(b"\x0e\0\0\0fauxband 0.0.1").unwrap();
    });

    let run = sandbox.fauxband("run --fabric old -- true");
    let mentions = ["0.0.1", env!("CARGO_PKG_VERSION"), "fauxband down --fabric old"];
    assert_refused(run, OTHER_FAILURE, &mentions);
    daemon.join().unwrap();
}

#[test]
fn missing_provider() {
    let sandbox = Sandbox::new();
    let list = || sandbox.run(installed("ibv_devinfo", "ibverbs-utils"));
    assert_eq!(list().succeed().stderr, "");

    let run = list().env("LD_PRELOAD", sandbox.build(&HIDE_PROVIDERS)).finish();
    let ours: Vec<_> = run.stderr.lines().filter(|line| line.starts_with("fauxband: ")).collect();
    assert!(!run.status.success(), "{run}");
    assert!(
        matches!(ours[..], [line] if line.contains("no libmlx5 provider; ") && line.contains("ibverbs-providers")),
        "{run}"
    );
}

#[test]
fn fabric_of_another_shape() {
    let sandbox = Sandbox::new();
    sandbox.up("--nodes 3");
    sandbox.fauxband("run --nodes 3 --adapter connectx6 -- true").succeed();
    for shape in ["--nodes 4", "--adapter connectx7"] {
        let job = sandbox.fauxband("run").words(shape).words("-- true");
        assert_refused(job, OTHER_FAILURE, &["3 connectx6 nodes"]);
    }
}

#[test]
fn names_and_sizes_out_of_bounds() {
    let sandbox = Sandbox::new();
    assert_refused(sandbox.fauxband("run --nodes 255 -- true"), OTHER_FAILURE, &["254"]);
    assert_refused(sandbox.fauxband("up --fabric ../up"), OTHER_FAILURE, &["../up"]);
    let job = sandbox.fauxband("run --on").arg("a\n\x1b[2J").words("-- true");
    assert_refused(job, OTHER_FAILURE, &[r"a\n\u{1b}[2J"]);
    let job = sandbox.run("true").env("FAUXBAND_RUNTIME_DIR", sandbox.path("a b"));
    assert_refused(job, OTHER_FAILURE, &["LD_PRELOAD", "FAUXBAND_RUNTIME_DIR"]);
    assert!(sandbox.runtime_files().is_empty());
}
