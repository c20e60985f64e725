//! The umad and issm files themselves, for what no stock tool shows.

use rustix::process::{Signal, kill_process};

use crate::harness::report::{assert_fields, assert_has};
use crate::harness::{Cluster, Job, MANAGEMENT, MIXED, daemon_pid};

/// The cases count on the mixed fabric's LIDs.
fn case(cluster: &Cluster, words: &str) -> Job {
    cluster.sandbox.run(cluster.sandbox.build(&MANAGEMENT)).words(words)
}

macro_rules! cases {
    ($($name:ident,)*) => {$(
        #[test]
        fn $name() {
            let cluster = Cluster::of(MIXED, "");
            case(&cluster, stringify!($name)).succeed();
            cluster.sandbox.wait_until_fabric_is_empty();
        }
    )*};
}

cases! {
    header_has_a_pkey_index_only_on_request,
    a_file_has_32_agents,
    a_method_has_one_owner_on_a_port,
    bad_writes_are_refused,
    bad_reads_keep_the_message,
    a_pending_transaction_cannot_be_repeated,
    a_request_is_retried_and_then_reported,
    a_long_message_waits_for_a_buffer_that_fits,
    a_signal_interrupts_a_blocking_read,
    poll_shows_whether_a_message_waits,
    unread_mads_are_kept_in_order,
    issm_has_one_holder_until_it_dies,
}

#[test]
fn a_reader_learns_of_the_daemons_death() {
    let cluster = Cluster::of(MIXED, "");
    let mut reader = case(&cluster, "outlive_the_daemon").spawn();
    reader.wait_for_line("ready");
    kill_process(daemon_pid(&cluster.sandbox.status("")), Signal::KILL).unwrap();
    reader.finish().succeeded();
}

#[test]
fn random_mads_that_set_no_tables_leave_the_fabric_working() {
    let cluster = Cluster::of(MIXED, "");
    case(&cluster, "random_queries 1").succeed();
    assert_eq!(cluster.ask("iblinkinfo").matches("Active/").count(), 18);
    assert_has(&cluster.ask("saquery NodeRecord 24"), "gamma qib0");
    cluster.assert_can_talk(["alpha", "gamma"]);
}

#[test]
fn random_mads_of_every_kind_leave_the_daemon_answering() {
    for (seed, options) in [(2, ""), (3, ""), (4, "--sm none")] {
        let cluster = Cluster::of(MIXED, options);
        case(&cluster, &format!("random_mads {seed}")).succeed();
        cluster.link("down edge");
        assert_fields(&cluster.on("gamma", "smpquery -D nodeinfo 0"), "Guid=0x0011750000004000");
        cluster.sandbox.wait_until_fabric_is_empty();
    }
}
