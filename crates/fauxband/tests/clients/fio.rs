//! fio's `rdma` engine, between two nodes.

use serde_json::Value;

use crate::harness::{SERVER, installed};

const BYTES: u64 = 1 << 20;

on_both_link_layers!(rdma_engine_writes_reads_and_sends, |cluster| {
    let fio = installed("fio", "fio");
    let common = format!(
        "{fio} --output-format=json --output=%.json --name=job --ioengine=rdma --port=8998 \
         --bs=64k --size={BYTES} --iodepth=4"
    );
    for (verb, least) in [("write", [BYTES, 0]), ("read", [0, BYTES]), ("send", [BYTES, 0])] {
        let server = format!("{} --rw=read", common.replace('%', "server"));
        let client = common.replace('%', "client");
        let client = format!("{client} --rw=write --hostname={SERVER} --verb={verb}");
        cluster.assert_carries(least, || cluster.connect(&server, &client));
        let report = std::fs::read_to_string(cluster.sandbox.path("client.json")).unwrap();
        let report: Value = serde_json::from_str(&report[report.find('{').unwrap()..]).unwrap();
        let job = &report["jobs"][0];
        assert_eq!(
            (&job["error"], &job["write"]["io_bytes"]),
            (&0.into(), &BYTES.into()),
            "{verb}"
        );
    }
});
