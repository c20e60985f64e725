//! A netlink socket is one end of a pair of Unix sockets, and the daemon has the other. The port
//! that a program binds its end to is in that end's name, where both can read it.

use rustix::fd::BorrowedFd;
use rustix::io::Errno;
use rustix::net::{SocketAddrAny, SocketAddrUnix, bind};

const PREFIX: &[u8] = b"fauxband-netlink";

/// `unique` keeps sockets apart that ask for the same port.
pub fn bind_port(socket: BorrowedFd<'_>, unique: u64, port: u32) -> Result<(), Errno> {
    let name = [PREFIX, &unique.to_ne_bytes(), &port.to_ne_bytes()].concat();
    bind(socket, &SocketAddrUnix::new_abstract_name(&name)?)
}

/// `None` if the socket is not bound.
pub fn port_in(name: SocketAddrAny) -> Option<u32> {
    let name = SocketAddrUnix::try_from(name).ok()?;
    name.abstract_name()?.strip_prefix(PREFIX)?.last_chunk().copied().map(u32::from_ne_bytes)
}

/// The port of a socket that has not asked for one.
pub fn automatic_port(socket: crate::FileId) -> u32 {
    socket.0 as u32
}
