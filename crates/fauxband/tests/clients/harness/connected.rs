//! Programs that meet at `node1`'s address, and proof that their bytes cross the fabric.

use super::report::parse_number;
use super::{Cluster, Finished, Job, Running, pair, procfs};

/// That of `node1`, where servers run. Their clients run on `node2`.
pub const SERVER: &str = "198.18.0.1";
pub const CLIENT: &str = "198.18.0.2";

impl Cluster {
    /// Returns once `server` has a listening rdma_cm ID.
    #[track_caller]
    pub fn listening(&self, server: Job) -> Running {
        let mut server = server.spawn();
        server.wait_until("it listens", |_| self.sandbox.status("")["listeners"][0].is_object());
        server
    }

    /// `server` is given a TCP port. Returns once it listens there.
    #[track_caller]
    pub fn listening_on_tcp(&self, server: impl FnOnce(u16) -> Job) -> (Running, u16) {
        let port = pair::reserve_port_for(&self.sandbox);
        let mut server = server(port).spawn();
        server.wait_until("it listens", |_| procfs::tcp_port_listens(port));
        (server, port)
    }

    /// Runs both commands, which meet by rdma_cm. Returns them in the same order, successful.
    #[track_caller]
    pub fn connect(&self, server: &str, client: &str) -> [Finished; 2] {
        self.listening(self.job("node1", server)).finish_with(self.job("node2", client))
    }

    /// The bytes that the server's port and the client's have sent and received.
    fn port_bytes(&self) -> [[u64; 2]; 2] {
        let counters = "/sys/class/infiniband/mlx5_0/ports/1/counters";
        let command = format!("cat {counters}/port_xmit_data {counters}/port_rcv_data");
        ["node1", "node2"].map(|node| {
            let words: Vec<u64> = self.on(node, &command).lines().map(parse_number).collect();
            [4 * words[0], 4 * words[1]]
        })
    }

    /// `least` bytes go to the server and to the client, by the counters at both ends.
    #[track_caller]
    pub fn assert_carries<T>(&self, least: [u64; 2], action: impl FnOnce() -> T) -> T {
        let before = self.port_bytes();
        let outcome = action();
        let after = self.port_bytes();
        for (to, from) in [(0, 1), (1, 0)] {
            let (sent, received) = (after[from][0] - before[from][0], after[to][1] - before[to][1]);
            let (node, least) = (to + 1, least[to]);
            assert!(
                sent.min(received) >= least,
                "{least} bytes were to reach node{node}: {sent} were sent and {received} received"
            );
        }
        outcome
    }
}

impl Running {
    /// Returns this server and its client, both successful.
    #[track_caller]
    pub fn finish_with(self, client: Job) -> [Finished; 2] {
        let client = self.serve(client);
        [self.finish().succeeded(), client]
    }

    /// Returns the client, successful.
    #[track_caller]
    pub fn serve(&self, client: Job) -> Finished {
        let client = client.finish();
        assert!(client.status.success(), "{client}\nits server was {}", self.describe());
        client
    }
}
