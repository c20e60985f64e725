//! The sockets that stand for devices' open files. The program has one end, so `dup`, `fork`,
//! `close` and `poll` mean what they always do. The bytes in it only make it readable.

use crate::Watched;
use fauxband_protocol::FileId;
use fauxband_wire::memory::ProcessId;
use rustix::event::epoll::{self, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fd::OwnedFd;
use rustix::io::Errno;
use rustix::net::*;
use std::collections::HashMap;
use std::rc::Rc;

/// A byte goes out with each event, as an edge for `epoll`, until so many are waiting.
const MAX_TOKENS: usize = 64;

struct File {
    socket: OwnedFd,
    opener: ProcessId,
    tokens: usize,
}

pub struct Files {
    epoll: Rc<OwnedFd>,
    open: HashMap<FileId, File>,
}

fn identity(descriptor: &OwnedFd) -> Result<FileId, Errno> {
    Ok(FileId(rustix::fs::fstat(descriptor)?.st_ino))
}

impl Files {
    pub fn new(epoll: Rc<OwnedFd>) -> Self {
        Self { epoll, open: HashMap::new() }
    }

    /// Returns the program's end.
    pub fn create(&mut self, opener: ProcessId) -> Result<(FileId, OwnedFd), Errno> {
        let (socket, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        let id = identity(&theirs)?;
        // A hang-up is reported without being asked for.
        epoll::add(&self.epoll, &socket, Watched::File(id).data(), EventFlags::empty())?;
        self.open.insert(id, File { socket, opener, tokens: 0 });
        Ok((id, theirs))
    }

    pub fn is_open(&self, id: FileId) -> bool {
        self.open.contains_key(&id)
    }

    /// Forgets a file of which no descriptor is left, and returns who opened it.
    pub fn remove_if_closed(&mut self, id: FileId) -> Option<ProcessId> {
        let mut query = [PollFd::new(&self.open.get(&id)?.socket, PollFlags::empty())];
        poll(&mut query, Some(&Timespec::default())).ok().filter(|&ready| ready > 0)?;
        self.open.remove(&id).map(|file| file.opener)
    }

    /// Shows that one more event can be read.
    pub fn signal(&mut self, id: FileId) {
        if let Some(file) = self.open.get_mut(&id).filter(|file| file.tokens < MAX_TOKENS) {
            let sent = send(&file.socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
            file.tokens += sent.unwrap_or(0);
        }
    }

    /// Makes the program's end readable just if there is something to read.
    pub fn level(&mut self, id: FileId, theirs: &OwnedFd, readable: bool) {
        let Some(file) = self.open.get_mut(&id).filter(|_| identity(theirs) == Ok(id)) else {
            return;
        };
        let surplus = file.tokens.saturating_sub(readable.into());
        if surplus > 0 {
            _ = recv(theirs, &mut [0; MAX_TOKENS][..surplus], RecvFlags::DONTWAIT);
            file.tokens -= surplus;
        }
    }
}
