//! perftest between two nodes. Only that every size completes is checked, never a figure.

use crate::harness::report::assert_has;
use crate::harness::{Cluster, Finished, SERVER, Sandbox, installed, run_pair};

const ITERATIONS: u64 = 8;

/// `-F`: on a busy machine perftest cannot calibrate its clock, and would give up.
fn completes(sandbox: &Sandbox, program: &str, options: &str, sizes: &[u64]) {
    installed(program, "perftest");
    // Reporting in cycles saves one calibration, a fifth of a second, for each size.
    let units = if program.ends_with("_lat") { "-C" } else { "" };
    let command = format!("{program} -F -n {ITERATIONS} {units} {options}");
    let [_, client] = run_pair(sandbox, &command);

    let rows = client.stdout.lines().filter_map(|line| {
        let mut columns = line.split_whitespace().map(str::parse::<u64>);
        Some((columns.next()?.ok()?, columns.next()?.ok()?))
    });
    let expected: Vec<_> = sizes.iter().map(|&size| (size, ITERATIONS)).collect();
    assert_eq!(rows.collect::<Vec<_>>(), expected, "{client}");
}

fn largest_power(transport: &str) -> u32 {
    if transport == "UD" { 12 } else { 23 }
}

/// From 2 bytes to 8 MiB, or to the MTU for datagrams.
fn all_sizes(sandbox: &Sandbox, program: &str, transport: &str) {
    let sizes: Vec<u64> = (1..=largest_power(transport)).map(|power| 1 << power).collect();
    sandbox.up("");
    completes(sandbox, program, &format!("-a -c {transport}"), &sizes);
}

fn both_ends_of_the_sizes(sandbox: &Sandbox, program: &str, transport: &str) {
    sandbox.up("");
    for size in [2, 1 << largest_power(transport)] {
        completes(sandbox, program, &format!("-s {size} -c {transport}"), &[size]);
    }
}

fn both_atomics(sandbox: &Sandbox, program: &str) {
    sandbox.up("");
    for operation in ["FETCH_AND_ADD", "CMP_AND_SWAP"] {
        completes(sandbox, program, &format!("-A {operation}"), &[8]);
    }
}

macro_rules! sized_tests {
    ($($name:ident: $program:literal $transport:literal,)*) => {
        $(in_every_variant!($name, |sandbox| both_ends_of_the_sizes(sandbox, $program, $transport));)*

        mod every_size {
            use super::all_sizes;

            $(in_every_variant!(
                #[ignore = "slow: perftest spins for 0.2 s at each size to calibrate its clock"]
                $name,
                |sandbox| all_sizes(sandbox, $program, $transport)
            );)*
        }
    };
}

sized_tests! {
    send_lat_rc: "ib_send_lat" "RC",
    send_lat_uc: "ib_send_lat" "UC",
    send_lat_ud: "ib_send_lat" "UD",
    send_bw_rc: "ib_send_bw" "RC",
    send_bw_uc: "ib_send_bw" "UC",
    send_bw_ud: "ib_send_bw" "UD",
    write_lat_rc: "ib_write_lat" "RC",
    write_lat_uc: "ib_write_lat" "UC",
    write_bw_rc: "ib_write_bw" "RC",
    write_bw_uc: "ib_write_bw" "UC",
    read_lat_rc: "ib_read_lat" "RC",
    read_bw_rc: "ib_read_bw" "RC",
}

in_every_variant!(atomic_lat_rc, |sandbox| both_atomics(sandbox, "ib_atomic_lat"));
in_every_variant!(atomic_bw_rc, |sandbox| both_atomics(sandbox, "ib_atomic_bw"));

#[test]
fn other_ways_to_post_and_complete() {
    let sandbox = Sandbox::new();
    sandbox.up("");
    for (program, options) in [
        ("ib_write_bw", "--use_old_post_send"),
        ("ib_write_bw", "--post_list 4"),
        ("ib_send_bw", "--use-srq"),
        ("ib_send_lat", "--events"),
    ] {
        completes(&sandbox, program, &format!("-s 1000 {options}"), &[1000]);
    }
}

/// `run` gets the command with options for 50 messages of 1000 bytes, and runs both its sides.
fn crosses(cluster: &Cluster, command: &str, run: impl FnOnce(&str) -> [Finished; 2]) {
    installed(command.split(' ').next().unwrap(), "perftest");
    let least = if command.contains("read") { [0, 50_000] } else { [50_000, 0] };
    let [_, client] = cluster.assert_carries(least, || run(&format!("{command} -F -n 50 -s 1000")));
    assert_has(&client.stdout, " 1000 50 ");
}

on_both_link_layers!(connects_by_rdma_cm, |cluster| {
    for command in
        ["ib_send_bw", "ib_write_bw", "ib_read_bw", "ib_send_lat -C -e", "ib_send_bw -c UD"]
    {
        crosses(cluster, &format!("{command} -R"), |server| {
            cluster.connect(server, &format!("{server} {SERVER}"))
        });
    }
});

#[test]
fn roce_v2_over_ipv4_is_gid_3() {
    let cluster = Cluster::up("--link roce");
    for command in ["ib_write_bw", "ib_read_bw", "ib_write_bw -c UC", "ib_send_bw -c UD"] {
        crosses(&cluster, &format!("{command} -x 3"), |command| {
            let side = |node, port| cluster.job(node, &format!("{command} -p {port}"));
            let (server, port) = cluster.listening_on_tcp(|port| side("node1", port));
            let sides = server.finish_with(side("node2", port).arg(SERVER));
            assert_has(&sides[1].stdout, "GID: 00:00:00:00:00:00:00:00:00:00:255:255:198:18:00:01");
            sides
        });
    }
}
