//! How the command line and the preload library talk to a fabric's daemon.

mod channel;
mod messages;

pub use channel::{Channel, ConnectError, Frames, greeting};
pub use messages::*;

/// The directory of the fabric that a process belongs to.
pub const DIRECTORY_VARIABLE: &str = "FAUXBAND_DIR";
/// The node that a process runs on.
pub const NODE_VARIABLE: &str = "FAUXBAND_NODE";
/// `off` leaves all doorbells to the engine thread.
pub const WRAPPERS_VARIABLE: &str = "FAUXBAND_WRAPPERS";
/// `procfs` keeps a process from trying `process_vm_readv` and `process_vm_writev`.
pub const MEMORY_VARIABLE: &str = "FAUXBAND_MEMORY";

/// Names within a fabric's directory.
pub const SOCKET_FILE: &str = "socket";
pub const LIBRARY_FILE: &str = "libfauxband.so";
/// Holds a directory for each node, with that node's part of `/sys` and `/dev`.
pub const NODES_DIRECTORY: &str = "nodes";

/// The paths that a node's tree stands in for. Each also covers the names that it is the start of.
pub const REDIRECTED: [&str; 4] =
    ["/sys/class/infiniband", "/dev/infiniband", "/sys/class/misc/rdma_cm", PCI_ROOT];
/// In a PCI domain that no machine has.
pub const PCI_ROOT: &str = "/sys/devices/pcifab0:00";
pub const PCI_DOMAIN: &str = "fab0";
