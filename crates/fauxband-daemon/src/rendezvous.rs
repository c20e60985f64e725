//! How a process connects once it has lost the path of the fabric's socket, as after `chroot`.
//! All processes share one end of a socket pair, and send one end of a new pair through it.

use crate::{Daemon, Watched};
use fauxband_protocol::{Frames, NETWORK_FILE, Reply};
use fauxband_transport::adapter::Cause;
use fauxband_wire::Errno;
use rustix::event::epoll::{self, EventFlags};
use rustix::fd::{AsFd, OwnedFd};
use rustix::io::ioctl_fionbio;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use std::{fs, io};

pub struct Rendezvous {
    own: OwnedFd,
    theirs: OwnedFd,
}

impl Rendezvous {
    pub fn new(epoll: &OwnedFd) -> io::Result<Self> {
        let (own, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        ioctl_fionbio(&own, true)?;
        let events = EventFlags::IN | EventFlags::RDHUP;
        epoll::add(epoll, &own, Watched::Rendezvous.data(), events)?;
        Ok(Self { own, theirs })
    }
}

fn lend(file: io::Result<OwnedFd>) -> Result<(Reply, Vec<OwnedFd>), (Errno, String)> {
    let file = file.map_err(|error| match error.raw_os_error().map(Errno) {
        Some(Errno::EMFILE) | None => (Errno::ENFILE, Cause::OutOfDescriptors.to_string()),
        Some(errno) => (errno, format!("a process cannot be given a file of its fabric: {error}")),
    });
    Ok((Reply::Descriptor, vec![file?]))
}

impl Daemon {
    pub(crate) fn serve_rendezvous(&mut self, ready: EventFlags) {
        if ready.contains(EventFlags::RDHUP) {
            // A program has shut it down. Those that attach from now on get another.
            _ = epoll::delete(&self.epoll, &self.rendezvous.own);
            if let Ok(new) = Rendezvous::new(&self.epoll) {
                self.rendezvous = new;
            }
            return;
        }
        let mut message = Frames::default();
        _ = message.fill(self.rendezvous.own.as_fd());
        if let Some(socket) = message.descriptors.pop().filter(|it| ioctl_fionbio(it, true).is_ok())
        {
            self.add_connection(socket);
        }
    }

    pub(crate) fn lend_rendezvous(&self) -> Result<(Reply, Vec<OwnedFd>), (Errno, String)> {
        lend(self.rendezvous.theirs.try_clone())
    }

    /// The one file that such a process still needs from the fabric's directory.
    pub(crate) fn lend_network_map(&self) -> Result<(Reply, Vec<OwnedFd>), (Errno, String)> {
        lend(fs::File::open(self.settings.directory.join(NETWORK_FILE)).map(OwnedFd::from))
    }
}
