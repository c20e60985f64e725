//! How Linux describes a network interface: `linux/if.h`, `linux/if_arp.h` and `linux/rtnetlink.h`.

use crate::net::{Interface, NETWORK, PREFIX_LENGTH};
use std::net::Ipv4Addr;

pub const NETMASK: Ipv4Addr = Ipv4Addr::from_bits(u32::MAX << (32 - PREFIX_LENGTH as u32));
pub const BROADCAST: Ipv4Addr = Ipv4Addr::from_bits(NETWORK.to_bits() | !NETMASK.to_bits());
pub const LINK_LOCAL_PREFIX_LENGTH: u8 = 64;

pub mod flag {
    pub const UP: u32 = 0x1;
    pub const BROADCAST: u32 = 0x2;
    pub const RUNNING: u32 = 0x40;
    pub const MULTICAST: u32 = 0x1000;
    pub const LOWER_UP: u32 = 0x1_0000;
}

impl Interface {
    pub fn flags(&self) -> u32 {
        let carrier = if self.is_running { flag::RUNNING | flag::LOWER_UP } else { 0 };
        flag::UP | flag::BROADCAST | flag::MULTICAST | carrier
    }

    /// `ARPHRD_ETHER` or `ARPHRD_INFINIBAND`.
    pub fn hardware_type(&self) -> u16 {
        if self.is_ethernet { 1 } else { 32 }
    }

    /// On IPoIB, the multicast QPN and the default partition's broadcast group (RFC 4391).
    pub fn hardware_broadcast(&self) -> &'static [u8] {
        const IPOIB: [u8; 20] = [
            0, 0xff, 0xff, 0xff, 0xff, 0x12, 0x40, 0x1b, 0xff, 0xff, 0, 0, 0, 0, 0, 0, 0xff, 0xff,
            0xff, 0xff,
        ];
        if self.is_ethernet { &[0xff; 6] } else { &IPOIB }
    }

    pub fn queue_length(&self) -> u32 {
        if self.is_ethernet { 1000 } else { 256 }
    }
}

crate::c_structs! {
    struct Link = ifinfomsg {
        ifi_family: u8, _pad: u8, ifi_type: u16, ifi_index: u32, ifi_flags: u32, ifi_change: u32,
    }
    struct Address = ifaddrmsg {
        ifa_family: u8, ifa_prefixlen: u8, ifa_flags: u8, ifa_scope: u8, ifa_index: u32,
    }
    struct Route = rtmsg {
        rtm_family: u8, rtm_dst_len: u8, rtm_src_len: u8, rtm_tos: u8, rtm_table: u8,
        rtm_protocol: u8, rtm_scope: u8, rtm_type: u8, rtm_flags: u32,
    }
    struct Neighbour = ndmsg {
        ndm_family: u8, _pad1: u8, _pad2: u16, ndm_ifindex: u32, ndm_state: u16, ndm_flags: u8,
        ndm_type: u8,
    }
}

/// Of `nlmsg_type`.
pub mod message {
    pub const NEW_LINK: u16 = 16;
    pub const GET_LINK: u16 = 18;
    pub const SET_LINK: u16 = 19;
    pub const NEW_ADDRESS: u16 = 20;
    pub const GET_ADDRESS: u16 = 22;
    pub const NEW_ROUTE: u16 = 24;
    pub const GET_ROUTE: u16 = 26;
    pub const NEW_NEIGHBOUR: u16 = 28;
    pub const GET_NEIGHBOUR: u16 = 30;
}

pub mod neighbour_attribute {
    pub const DESTINATION: u16 = 1;
    pub const HARDWARE_ADDRESS: u16 = 2;
    pub const INTERFACE: u16 = 8;
}

pub mod link_attribute {
    pub const ADDRESS: u16 = 1;
    pub const BROADCAST: u16 = 2;
    pub const NAME: u16 = 3;
    pub const MTU: u16 = 4;
    pub const QDISC: u16 = 6;
    pub const MASTER: u16 = 10;
    pub const QUEUE_LENGTH: u16 = 13;
    pub const STATE: u16 = 16;
    pub const MODE: u16 = 17;
    pub const INFO: u16 = 18;
    pub const GROUP: u16 = 27;
    pub const CARRIER: u16 = 33;
}

pub mod address_attribute {
    pub const ADDRESS: u16 = 1;
    pub const LOCAL: u16 = 2;
    pub const LABEL: u16 = 3;
    pub const BROADCAST: u16 = 4;
    pub const LIFETIMES: u16 = 6;
}

pub mod route_attribute {
    pub const DESTINATION: u16 = 1;
    pub const INTERFACE: u16 = 4;
    pub const SOURCE: u16 = 7;
    pub const TABLE: u16 = 15;
}

#[cfg(test)]
mod tests {
    #[test]
    fn layouts_match_the_headers() {
        crate::layout::check_against_headers(&["linux/rtnetlink.h"], super::LAYOUTS).unwrap();
    }
}
