//! Bugs that hardware hides. That stock clients raise no warning is checked by every sandbox.

use crate::checker::CHECKER;
use crate::explanations::{find, records};
use crate::harness::{Finished, Sandbox};

const WARNED: i32 = 123;

fn strictly(sandbox: &Sandbox, case: &str) -> Finished {
    sandbox.fauxband("run --strict --").arg(sandbox.build(&CHECKER)).arg(case).finish()
}

/// Declares a test for each case of the checker: it passes, with so many warnings like this one.
macro_rules! warned {
    ($($case:ident => $count:literal, $pattern:literal;)*) => {$(
        #[test]
        fn $case() {
            let sandbox = Sandbox::new();
            let run = strictly(&sandbox, concat!("hidden/", stringify!($case)));
            assert_eq!((run.status.code(), run.stderr.lines().count()), (Some(WARNED), $count), "{run}");
            let records = records(&sandbox, "");
            let warning = find(&records, concat!(": warning: ", $pattern, "*. Fix: "));
            assert_eq!(warning["severity"], "warning");
            assert!(run.stderr.contains(warning["text"].as_str().unwrap()), "{run}");
        }
    )*};
}

warned! {
    unmapped_while_registered => 1, "* bytes at 0x* were unmapped while key 0x* registered";
    freed_while_registered => 1, "* were unmapped while key 0x* had 4096 bytes at 0x";
    unsignalled_posts => 1, "its send queue has filled with 64 unsignalled requests";
    unsignalled_batches => 1, "its send queue has filled with 64 unsignalled requests";
    small_cq => 1, "a CQ with room for 128 completions serves its max_recv_wr 1024";
    more_receives_than_a_shared_cq_holds => 1, "*room for 128 completions had 192 receives posted";
    different_mtus => 1, "its path_mtu is * and that of its peer, node*over 512 bytes will fail";
    deeper_reads_than_the_peer_serves => 2, "its max_rd_atomic is 16 and the max_dest_rd_atomic*is 2";
    post_to_an_inherited_qp => 1, "it has posted to a QP that it inherited across fork";
    events_never_acknowledged => 1, "CQ 0x* has unacknowledged completion events (2 read, 0 ack";
}

#[test]
fn cq_that_overruns() {
    let sandbox = Sandbox::new();
    let run = strictly(&sandbox, "errors/cq_overrun_raises_cq_err");
    assert_eq!(run.status.code(), Some(WARNED), "{run}");
    find(&records(&sandbox, ""), "warning: a CQ with room for 8 completions got more than that");
}

#[test]
fn destroy_that_waits_for_an_acknowledgement() {
    let sandbox = Sandbox::new();
    sandbox.up("");
    let checker = sandbox.build(&CHECKER);
    for (case, counts) in [
        ("destroying_a_cq_with_an_unacknowledged_event", "completion events (3 read, 2 ack"),
        ("destroying_a_qp_on_another_thread", "asynchronous events (1 read, 0 ack"),
    ] {
        let mut hung = sandbox.run(&checker).arg(format!("hangs/{case}")).spawn();
        let log = sandbox.path("run/default/log");
        hung.wait_until("it is warned", |_| {
            std::fs::read_to_string(&log).unwrap().contains(counts)
        });
        find(&records(&sandbox, ""), &format!("{counts}*the call that destroys it waits"));
    }
}

#[test]
fn programs_that_only_look_wrong_are_not_warned() {
    let run = strictly(&Sandbox::new(), "sound").succeeded();
    assert_eq!(run.stderr, "");
}

#[test]
fn without_strict_a_warning_is_only_logged() {
    let sandbox = Sandbox::new();
    let run = sandbox.run(sandbox.build(&CHECKER)).arg("hidden/small_cq").succeed();
    assert_eq!(run.stderr, "");
    find(&records(&sandbox, ""), "warning: a CQ");
}

#[test]
fn strict_keeps_a_failing_status_and_ignores_earlier_warnings() {
    let sandbox = Sandbox::new();
    sandbox.up("");
    let script = sandbox.fauxband("run --strict -- sh -c").arg("\"$0\" hidden/small_cq; exit 3");
    let run = script.arg(sandbox.build(&CHECKER)).finish();
    assert!(run.status.code() == Some(3) && run.stderr.contains("warning: a CQ"), "{run}");
    assert_eq!(sandbox.fauxband("run --strict -- true").succeed().stderr, "");
}
