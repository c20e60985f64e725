//! Firmware commands that a program writes itself, and the capabilities that a fabric withholds.

use crate::checker::CHECKER;
use crate::harness::{Sandbox, Variant};

/// The cases leave their objects behind, in every order of use, for the daemon to take apart.
fn passes(sandbox: &Sandbox, shape: &str, cases: &str) {
    sandbox.up(shape);
    sandbox.run(sandbox.build(&CHECKER)).arg(cases).succeed();
    sandbox.wait_until_fabric_is_empty();
}

#[test]
fn commands_objects_and_events() {
    passes(&Sandbox::new(), "", "devx");
}

#[test]
fn commands_objects_and_events_with_the_newest_rdma_core() {
    passes(&Sandbox::with(Variant::NewestRdmaCore), "", "devx");
}

#[test]
fn queries_of_an_ethernet_port() {
    passes(&Sandbox::new(), "--link roce", "devx/general_queries_agree_with_the_verbs");
}

#[test]
fn dropped_capabilities_are_part_of_a_fabrics_shape() {
    let sandbox = Sandbox::new();
    let unknown = sandbox.fauxband("up --cap-drop net_admin").finish();
    assert!(!unknown.status.success() && unknown.stderr.contains("NET_RAW"), "{unknown}");
    sandbox.up("--cap-drop net_raw,CAP_NET_RAW");
    assert_eq!(sandbox.status("")["dropped_capabilities"], serde_json::json!(["CAP_NET_RAW"]));
    sandbox.fauxband("run --cap-drop NET_RAW -- true").succeed();
    let other = sandbox.fauxband("run --cap-drop SYS_RAWIO -- true").finish();
    assert!(other.stderr.contains("not what was asked for"), "{other}");
}
