//! Injects faults, and reads what came of them.

use serde_json::Value;

use super::report::{assert_has, parse_number};
use super::{Cluster, Finished, wait_until};

impl Cluster {
    #[track_caller]
    pub fn inject(&self, fault: &str) {
        self.sandbox.fauxband("fault add").words(fault).succeed();
    }

    #[track_caller]
    pub fn clear_faults(&self) {
        self.sandbox.fauxband("fault clear").succeed();
    }

    #[track_caller]
    pub fn listed_faults(&self) -> Vec<Value> {
        serde_json::from_str(&self.sandbox.fauxband("fault list --json").succeed().stdout).unwrap()
    }

    /// Waits until the first fault is in `state`, and returns its hits.
    #[track_caller]
    pub fn hits_once(&self, state: &str) -> u64 {
        wait_until(&format!("the fault is {state}"), || self.listed_faults()[0]["state"] == state);
        self.listed_faults()[0]["hits"].as_u64().unwrap()
    }

    /// `file` is in `counters` or `hw_counters` of the first port of the node's only adapter.
    #[track_caller]
    pub fn port_counter(&self, node: &str, file: &str) -> u64 {
        let script = format!("cat /sys/class/infiniband/*/ports/1/*counters/{file}");
        parse_number(self.job(node, "sh -c").arg(script).succeed().stdout.trim())
    }

    #[track_caller]
    pub fn assert_log_has(&self, parts: &[&str]) {
        let log = self.sandbox.fauxband("log").succeed().stdout;
        parts.iter().for_each(|part| assert_has(&log, part));
    }

    /// Runs `command` on `node1` against its server on `node2`, which may be left waiting.
    #[track_caller]
    pub fn failing_client(&self, command: &str) -> Finished {
        let (_server, client) = self.serve(["node1", "node2"], command);
        let client = client.finish();
        assert_eq!(client.status.code(), Some(1), "{client}");
        client
    }
}
