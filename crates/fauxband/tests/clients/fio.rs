//! fio's `rdma` engine, between two nodes.

use serde_json::Value;

use crate::harness::{SERVER, installed};

const BYTES: u64 = 1 << 20;

on_both_link_layers!(rdma_engine_writes_reads_and_sends, |cluster| {
    let fio = installed("fio", "fio");
    // It frees its buffers at the end, and never deregisters them.
    cluster.sandbox.allow_warning("were unmapped while key");
    let common = format!(
        "{fio} --output-format=json --output=%.json --name=job --ioengine=rdma --port=8998 \
         --bs=64k --size={BYTES}"
    );
    for (verb, least) in [("write", [BYTES, 0]), ("read", [0, BYTES]), ("send", [BYTES, 0])] {
        // fio allows no RNR retry, so the server has a receive ready for every block.
        let server = format!("{} --rw=read --iodepth=16", common.replace('%', "server"));
        let client = common.replace('%', "client");
        let client = format!("{client} --rw=write --iodepth=4 --hostname={SERVER} --verb={verb}");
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
