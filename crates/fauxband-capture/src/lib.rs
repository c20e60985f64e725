//! Turns what senders tell a tap into whole packets, and those into a pcap file. No I/O.

mod checks;
mod packet;
mod pcap;

#[cfg(test)]
mod tests;

pub use pcap::{Pcap, WHOLE_PACKETS};
