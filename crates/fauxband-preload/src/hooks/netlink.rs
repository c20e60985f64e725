//! Functions on sockets.

use super::{hooks, to_c};
use crate::{netlink, providers, settings};
use fauxband_wire::{Errno, nldev};
use libc::{c_int, c_void, msghdr, sockaddr, socklen_t};

/// Has `receive` take a message, which on a netlink socket of ours is from the kernel.
///
/// # Safety
/// As for `recvfrom`.
#[inline]
unsafe fn receiving(
    fd: c_int,
    sender: *mut sockaddr,
    length: *mut socklen_t,
    receive: impl FnOnce() -> isize + Copy,
) -> isize {
    if length.is_null() || netlink::find(fd).is_none() {
        return receive();
    }
    // SAFETY: by the caller.
    unsafe {
        let (room, received) = (*length, receive());
        if received >= 0 {
            netlink::give_address(0, sender, room, length);
        }
        received
    }
}

/// # Safety
/// As for `getsockname`.
unsafe fn name(port: u32, address: *mut sockaddr, length: *mut socklen_t) -> c_int {
    if address.is_null() || length.is_null() {
        return to_c(Err(Errno::EFAULT));
    }
    // SAFETY: by the caller.
    unsafe { netlink::give_address(port, address, *length, length) };
    0
}

hooks! {
    socket: (family: c_int, kind: c_int, protocol: c_int) -> c_int = |next| {
        if family == libc::AF_NETLINK && protocol == libc::NETLINK_RDMA && settings::get().is_some() {
            providers::note_netlink();
            to_c(netlink::open(nldev::PROTOCOL, kind))
        } else {
            next(family, kind, protocol)
        }
    };
    bind: (fd: c_int, address: *const sockaddr, length: socklen_t) -> c_int = |next| match netlink::find(fd) {
        Some(id) => to_c(netlink::bind((fd, id), address, length)),
        None => next(fd, address, length),
    };
    connect: (fd: c_int, address: *const sockaddr, length: socklen_t) -> c_int = |next| match netlink::find(fd) {
        Some(_) => to_c(netlink::connect(address, length)),
        None => next(fd, address, length),
    };
    getsockname: (fd: c_int, address: *mut sockaddr, length: *mut socklen_t) -> c_int = |next| {
        match netlink::find(fd) {
            Some(id) => name(netlink::own_port(fd, id), address, length),
            None => next(fd, address, length),
        }
    };
    getpeername: (fd: c_int, address: *mut sockaddr, length: *mut socklen_t) -> c_int = |next| {
        if netlink::find(fd).is_some() { name(0, address, length) } else { next(fd, address, length) }
    };
    // Netlink's options only add to answers, or shorten them.
    setsockopt: (fd: c_int, level: c_int, option: c_int, value: *const c_void, length: socklen_t) -> c_int = |next| {
        if level == libc::SOL_NETLINK && netlink::find(fd).is_some() { 0 } else { next(fd, level, option, value, length) }
    };
    recvfrom: (fd: c_int, buffer: *mut c_void, size: usize, flags: c_int, sender: *mut sockaddr, length: *mut socklen_t) -> isize =
        |next| receiving(fd, sender, length, || next(fd, buffer, size, flags, sender, length));
    __recvfrom_chk: (fd: c_int, buffer: *mut c_void, size: usize, room: usize, flags: c_int, sender: *mut sockaddr, length: *mut socklen_t) -> isize =
        |next| receiving(fd, sender, length, || next(fd, buffer, size, room, flags, sender, length));
    recvmsg: (fd: c_int, message: *mut msghdr, flags: c_int) -> isize = |next| {
        if message.is_null() || netlink::find(fd).is_none() {
            next(fd, message, flags)
        } else {
            receiving(fd, (*message).msg_name.cast(), &raw mut (*message).msg_namelen, || next(fd, message, flags))
        }
    };
}
