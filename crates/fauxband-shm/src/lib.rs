//! Memory that several processes use: the shared region, the locks in it, and copies to and from
//! other processes. The data path's only `unsafe` code is here.
#![allow(unsafe_code)]

mod heartbeat;
mod lock;
mod pin;
mod region;
mod transfer;

pub use heartbeat::Heartbeat;
pub use lock::{Guard, Locked, Published};
pub use pin::{check_pinnable, is_usable, read_file};
pub use region::{Bytes, Region};
pub use transfer::{Direction, Gate, MAX_EXTENTS, Passage, Peer, copy, extent_of, extent_of_mut};

pub fn page_size() -> u64 {
    rustix::param::page_size() as u64
}

/// Nanoseconds on the clock that all processes of a fabric share.
pub fn now() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
