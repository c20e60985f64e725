//! The late device: it shows the samples' bugs, and stock clients have neither.

use crate::harness::report::assert_has;
use crate::harness::{CProgram, Cluster, SERVER, Sandbox, installed};

const REUSED_BUFFER: CProgram = CProgram {
    name: "reused_buffer",
    source: "../../../../examples/reused_buffer.c ../../../../examples/loopback.h",
    flags: "-libverbs",
};

const FIRST_POLL: CProgram = CProgram {
    name: "first_poll",
    source: "../../../../examples/first_poll.c ../../../../examples/loopback.h",
    flags: "-libverbs",
};

fn bug_is_shown(sample: &CProgram, symptom: &str) {
    for adapter in ["connectx6", "hip09"] {
        let sandbox = Sandbox::new();
        let sample = sandbox.build(sample);
        sandbox.up(&format!("--adapter {adapter}"));
        sandbox.run(&sample).succeed();
        for seed in 0..5 {
            let late = || {
                let fault = format!("late --seed {seed}");
                sandbox.fauxband("run --fault").args([&fault, "--"]).arg(&sample)
            };
            let failed = late().finish();
            assert_eq!(failed.status.code(), Some(1), "{failed}");
            assert_has(&failed.stdout, symptom);
            late().arg("fixed").succeed();
        }
    }
}

#[test]
fn reusing_a_buffer_before_its_completion_fails() {
    bug_is_shown(&REUSED_BUFFER, "and \"second message\" arrived");
}

#[test]
fn expecting_the_first_poll_to_succeed_fails() {
    bug_is_shown(&FIRST_POLL, "found 0 completion");
}

#[test]
fn programs_that_poll_or_sleep_pass() {
    let cluster = Cluster::up("--fault late");
    for program in ["ibv_rc_pingpong -N", "ibv_uc_pingpong", "ibv_ud_pingpong", "ibv_srq_pingpong"]
    {
        for events in ["", "-e"] {
            let command = format!("{program} -c -n 40 {events}");
            assert_has(&cluster.exchange(["node1", "node2"], &command).stdout, "40 iters in");
        }
    }
    installed("rping", "rdmacm-utils");
    cluster.connect("rping -s -C 10 -V", &format!("rping -c -C 10 -V -a {SERVER}"));
    assert!(cluster.hits_once("active") >= 400);
    cluster.assert_log_has(&["fault 1 was injected: late"]);
    assert_eq!(cluster.port_counter("node1", "req_cqe_error"), 0);
}

#[test]
fn perftest_passes() {
    let cluster = Cluster::up("--fault late");
    for test in ["ib_write_lat -n 50", "ib_send_bw -n 500", "ib_read_bw -n 500 -s 16"] {
        cluster.exchange(["node1", "node2"], &format!("{test} -F"));
    }
}
