//! libibverbs' own examples, between two nodes.

use crate::harness::{Sandbox, installed, run_pair};

/// More than the receive queue holds, so that it wraps and is refilled.
const EXCHANGES: u32 = 150;
const RECEIVE_DEPTH: u32 = 64;

fn exchanges(sandbox: &Sandbox, program: &str, option_sets: &[&str]) {
    installed(program, "ibverbs-utils");
    sandbox.up("");
    for options in option_sets {
        let command = format!("{program} -n {EXCHANGES} -r {RECEIVE_DEPTH} {options}");
        for (side, peer_lid) in run_pair(sandbox, &command).iter().zip([2, 1]) {
            let printed = |text: &str| side.stdout.contains(text);
            assert!(printed(&format!("remote address: LID {peer_lid:#06x}")), "{side}");
            assert!(printed(&format!("{EXCHANGES} iters in")), "{side}");
            // With -c a wrong byte is printed, but the exit status stays 0.
            assert!(!printed("invalid data"), "{side}");
        }
    }
}

in_every_variant!(rc_exchanges_messages, |sandbox| {
    exchanges(
        sandbox,
        "ibv_rc_pingpong",
        &["-c", "-c -e", "-c -N", "-c -e -N -g 0 -s 70001", "-c -t"],
    )
});
in_every_variant!(uc_exchanges_messages, |sandbox| {
    exchanges(sandbox, "ibv_uc_pingpong", &["-c", "-c -e"])
});
in_every_variant!(ud_exchanges_messages, |sandbox| {
    exchanges(sandbox, "ibv_ud_pingpong", &["-c", "-c -e", "-c -g 0"])
});
in_every_variant!(srq_exchanges_messages, |sandbox| {
    exchanges(sandbox, "ibv_srq_pingpong", &["-c", "-c -e"])
});
