//! The daemon's end of a device file's socket has the file's kind in its abstract name. So whoever
//! comes by the other end can tell what it is, in any namespace, and without asking the daemon.
//! Nothing listens at the name.

use crate::FileKind;
use rustix::fd::BorrowedFd;
use rustix::io::Errno;
use rustix::net::{SocketAddrUnix, bind, getpeername};
use rustix::rand::{GetRandomFlags, getrandom};

const PREFIX: &[u8] = b"fauxband/file/";

pub fn give(daemons_end: BorrowedFd<'_>, kind: FileKind) -> Result<(), Errno> {
    // All users share these names, so one that could be foreseen could be taken.
    let mut random = [0; size_of::<u128>()];
    getrandom(&mut random, GetRandomFlags::empty())?;
    let ([family, number], random) = (kind.code(), u128::from_ne_bytes(random));
    let rest = format!("{family:02x}{number:02x}/{random:x}");
    bind(daemons_end, &SocketAddrUnix::new_abstract_name(&[PREFIX, rest.as_bytes()].concat())?)
}

/// `None` for any other descriptor. It takes one system call, and allocates nothing.
pub fn kind_of(descriptor: BorrowedFd<'_>) -> Option<FileKind> {
    let name = SocketAddrUnix::try_from(getpeername(descriptor).ok()??).ok()?;
    let code = name.abstract_name()?.strip_prefix(PREFIX)?.get(..4)?;
    FileKind::from_code(u16::from_str_radix(str::from_utf8(code).ok()?, 16).ok()?.to_be_bytes())
}

impl FileKind {
    /// Its first byte is never 0.
    pub fn code(self) -> [u8; 2] {
        match self {
            Self::AsyncEvents => [1, 0],
            Self::CompletionChannel => [2, 0],
            Self::Uverbs(number) => [3, number],
            Self::Umad(number) => [4, number],
            Self::Issm(number) => [5, number],
            Self::RdmaCm => [6, 0],
            Self::DriverEvents => [7, 0],
            Self::Netlink(protocol) => [8, protocol],
        }
    }

    #[inline]
    pub fn from_code(code: [u8; 2]) -> Option<Self> {
        Some(match code {
            [1, _] => Self::AsyncEvents,
            [2, _] => Self::CompletionChannel,
            [3, number] => Self::Uverbs(number),
            [4, number] => Self::Umad(number),
            [5, number] => Self::Issm(number),
            [6, _] => Self::RdmaCm,
            [7, _] => Self::DriverEvents,
            [8, protocol] => Self::Netlink(protocol),
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use FileKind::*;
    use rustix::fd::AsFd;
    use std::os::unix::net::UnixStream;

    #[test]
    fn every_kind_is_known_from_the_other_end_even_once_the_daemons_is_closed() {
        let numbered = [Uverbs(0), Uverbs(0), Umad(17), Issm(255), Netlink(20)];
        let others = [RdmaCm, AsyncEvents, CompletionChannel, DriverEvents];
        for kind in numbered.into_iter().chain(others) {
            let (daemons, programs) = UnixStream::pair().unwrap();
            assert_eq!(kind_of(programs.as_fd()), None);
            give(daemons.as_fd(), kind).unwrap();
            assert_eq!(kind_of(daemons.as_fd()), None);
            drop(daemons);
            assert_eq!(kind_of(programs.as_fd()), Some(kind));
        }
    }
}
