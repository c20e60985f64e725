//! The sockets that are bound on the nodes, for as long as any process has them open.
//!
//! Holding a socket would keep its port taken. An epoll set does not hold what is in it, and the
//! kernel removes a socket before its last `close` returns. So the set's listing is exact.

use super::stand_ins::Claim;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use rustix::fd::{AsRawFd, BorrowedFd, OwnedFd};
use rustix::io::Errno;
use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::{self, Read, Seek};
use std::net::{IpAddr, Ipv4Addr};
use std::rc::Rc;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    Tcp,
    Udp,
}

/// The addresses at which a socket receives.
#[derive(Clone, Copy)]
pub struct Reach {
    /// As the program sees it. It may be the wildcard.
    pub ipv4: Option<Ipv4Addr>,
    pub all_ipv6: bool,
}

impl Reach {
    pub fn covers(self, address: IpAddr) -> bool {
        match address {
            IpAddr::V4(address) => self.ipv4.is_some_and(|it| it.is_unspecified() || it == address),
            IpAddr::V6(_) => self.all_ipv6,
        }
    }

    pub fn overlaps(self, other: Self) -> bool {
        let covers = |a: Self, b: Self| b.ipv4.is_some_and(|it| a.covers(it.into()));
        covers(self, other) || covers(other, self) || (self.all_ipv6 && other.all_ipv6)
    }
}

pub struct Binding {
    pub host: usize,
    pub protocol: Protocol,
    pub reach: Reach,
    pub port: u16,
    pub real_port: u16,
    /// A TCP socket does once it listens.
    pub receives: bool,
    /// Linux lets two sockets with `SO_REUSEADDR` bind one port, and fails the second `listen`,
    /// when it is too late to move. So until it listens, a socket has a claim on its port.
    pub claim: Option<Rc<Claim>>,
}

pub struct Bindings {
    /// By the socket's inode.
    known: BTreeMap<u64, Binding>,
    set: OwnedFd,
    listing: Option<File>,
    /// Always in the set, so that an empty listing means a kernel that gives none.
    _witness: OwnedFd,
}

impl Bindings {
    pub fn new() -> io::Result<Self> {
        let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let witness = eventfd(0, EventfdFlags::CLOEXEC)?;
        epoll::add(&set, &witness, EventData::new_u64(0), EventFlags::empty())?;
        let listing = File::open(format!("/proc/self/fdinfo/{}", set.as_raw_fd())).ok();
        Ok(Self { known: BTreeMap::new(), set, listing, _witness: witness })
    }

    pub fn all(&self) -> impl Iterator<Item = &Binding> + Clone {
        self.known.values()
    }

    pub fn of(&mut self, socket: BorrowedFd<'_>) -> Option<&mut Binding> {
        self.known.get_mut(&rustix::fs::fstat(socket).ok()?.st_ino)
    }

    pub fn add(&mut self, socket: BorrowedFd<'_>, binding: Binding) -> Result<(), Errno> {
        let inode = rustix::fs::fstat(socket)?.st_ino;
        match epoll::add(&self.set, socket, EventData::new_u64(inode), EventFlags::empty()) {
            Ok(()) | Err(Errno::EXIST) => _ = self.known.insert(inode, binding),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    pub fn forget_closed(&mut self) {
        let Some(listing) = self.listing.as_mut().filter(|_| !self.known.is_empty()) else {
            return;
        };
        let mut text = String::new();
        if listing.rewind().and_then(|()| listing.read_to_string(&mut text)).is_err() {
            return;
        }
        let inode_in = |line: &str| {
            u64::from_str_radix(line.split_once("data:")?.1.split_whitespace().next()?, 16).ok()
        };
        let open: HashSet<u64> = text.lines().filter_map(inode_in).collect();
        if !open.is_empty() {
            self.known.retain(|inode, _| open.contains(inode));
        }
    }
}
