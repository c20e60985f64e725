//! IP socket addresses in a program's memory.

use libc::{sockaddr, sockaddr_in, sockaddr_in6, socklen_t};
use std::mem::offset_of;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

/// The part of a `sockaddr_in6` that Linux insists on.
const SHORT_IPV6: usize = offset_of!(sockaddr_in6, sin6_scope_id);
const PORT: usize = offset_of!(sockaddr_in, sin_port);
const IPV4: usize = offset_of!(sockaddr_in, sin_addr);
const IPV6: usize = offset_of!(sockaddr_in6, sin6_addr);
const MAPPED_IPV4: usize = SHORT_IPV6 - size_of::<Ipv4Addr>();

/// `None` if it is of another family, or too short.
///
/// # Safety
/// `raw` is null or has `length` bytes.
#[inline]
pub unsafe fn read(raw: *const sockaddr, length: socklen_t) -> Option<SocketAddr> {
    (!raw.is_null() && length as usize >= size_of::<sockaddr_in>()).then_some(())?;
    // SAFETY: by the caller, and each field is within the length that has been checked.
    unsafe {
        let ip = match raw.cast::<u16>().read_unaligned().into() {
            libc::AF_INET => IpAddr::from(raw.byte_add(IPV4).cast::<[u8; 4]>().read()),
            libc::AF_INET6 if length as usize >= SHORT_IPV6 => {
                IpAddr::from(raw.byte_add(IPV6).cast::<[u8; 16]>().read())
            }
            _ => return None,
        };
        Some(SocketAddr::new(ip, u16::from_be_bytes(raw.byte_add(PORT).cast::<[u8; 2]>().read())))
    }
}

/// Also out of an IPv6 address that maps one.
#[inline]
pub fn ipv4_of(address: SocketAddr) -> Option<Ipv4Addr> {
    if let IpAddr::V4(address) = address.ip().to_canonical() { Some(address) } else { None }
}

/// # Safety
/// [`read`] has read `raw`, and found an IPv4 address in it if `ipv4` is given.
pub unsafe fn change(raw: *mut sockaddr, ipv4: Option<Ipv4Addr>, port: u16) {
    // SAFETY: by the caller.
    unsafe {
        raw.byte_add(PORT).cast::<[u8; 2]>().write(port.to_be_bytes());
        let is_mapped = raw.cast::<u16>().read_unaligned() == libc::AF_INET6 as u16;
        if let Some(ipv4) = ipv4 {
            let place = if is_mapped { MAPPED_IPV4 } else { IPV4 };
            raw.byte_add(place).cast::<[u8; 4]>().write(ipv4.octets());
        }
    }
}

/// An address for the C library.
#[derive(Clone, Copy)]
#[repr(C)]
pub union Raw {
    pub any: sockaddr,
    four: sockaddr_in,
    six: sockaddr_in6,
}

impl Raw {
    pub fn new(address: SocketAddr) -> Self {
        // SAFETY: zeros are valid in all of its forms.
        let mut raw: Self = unsafe { std::mem::zeroed() };
        match address {
            SocketAddr::V4(address) => {
                raw.four.sin_family = libc::AF_INET as u16;
                raw.four.sin_addr.s_addr = address.ip().to_bits().to_be();
            }
            SocketAddr::V6(address) => {
                raw.six.sin6_family = libc::AF_INET6 as u16;
                raw.six.sin6_addr.s6_addr = address.ip().octets();
                raw.six.sin6_scope_id = address.scope_id();
            }
        }
        raw.four.sin_port = address.port().to_be();
        raw
    }

    pub fn as_ptr(&self) -> *const sockaddr {
        std::ptr::from_ref(self).cast()
    }

    /// Linux takes an address that is longer than its family needs.
    pub const LENGTH: socklen_t = size_of::<Self>() as socklen_t;
}
