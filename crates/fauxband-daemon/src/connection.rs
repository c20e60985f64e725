//! Clients' connections. One that does not read holds up nobody else.

use crate::admission::Standing;
use crate::{Daemon, Watched};
use fauxband_protocol::{Frames, Reply, Severity, greeting};
use fauxband_wire::memory::ProcessId;
use rustix::event::epoll::{self, EventFlags};
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::io::Errno;
use rustix::net::sockopt::socket_peercred;
use rustix::net::{Shutdown, SocketFlags, accept_with, shutdown};
use std::collections::VecDeque;
use std::rc::Rc;

slotmap::new_key_type! { pub struct ConnectionId; }

pub struct Connection {
    socket: OwnedFd,
    epoll: Rc<OwnedFd>,
    pub pid: u32,
    pub standing: Standing,
    incoming: Frames,
    pub outgoing: VecDeque<(Vec<u8>, Vec<OwnedFd>)>,
    waits_for_room: bool,
    pub process: Option<ProcessId>,
    /// The least severe lines of the log that it wants, and how many it has missed by not reading.
    pub follows: Option<Severity>,
    pub missed_lines: u64,
    pub last_refusal: Option<String>,
    pub tap: Option<usize>,
}

impl Connection {
    /// Sends what the socket has room for.
    fn flush(&mut self) -> Result<(), Errno> {
        while let Some((bytes, descriptors)) = self.outgoing.front_mut() {
            let borrowed: Vec<BorrowedFd<'_>> = descriptors.iter().map(AsFd::as_fd).collect();
            let sent = Frames::send(self.socket.as_fd(), bytes, &borrowed)?;
            descriptors.clear();
            bytes.drain(..sent);
            if bytes.is_empty() {
                self.outgoing.pop_front();
            }
        }
        Ok(())
    }
}

impl Drop for Connection {
    /// Closing is not enough for a socket that a program has made: its child may have a copy.
    fn drop(&mut self) {
        _ = epoll::delete(&self.epoll, &self.socket);
        _ = shutdown(&self.socket, Shutdown::Both);
    }
}

impl Daemon {
    pub(crate) fn accept(&mut self) {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = match accept_with(&self.listener, flags) {
            Ok(socket) => socket,
            Err(Errno::MFILE | Errno::NFILE) => {
                self.spare_descriptor = None;
                drop(accept_with(&self.listener, flags));
                self.spare_descriptor = self.doorbell.try_clone().ok();
                let cause = fauxband_transport::adapter::Cause::OutOfDescriptors;
                return self.record(format!("a process was turned away: {cause}"), Severity::Setup);
            }
            Err(_) => return,
        };
        self.add_connection(socket);
    }

    pub(crate) fn add_connection(&mut self, socket: OwnedFd) {
        let Ok(peer) = socket_peercred(&socket) else { return };
        let Some(standing) = self.standing_of(peer.uid) else { return };
        let id = self.connections.insert(Connection {
            socket,
            epoll: self.epoll.clone(),
            pid: peer.pid.as_raw_nonzero().get() as u32,
            standing,
            incoming: Frames::default(),
            outgoing: [(Frames::frame(greeting().as_bytes()), Vec::new())].into(),
            waits_for_room: false,
            process: None,
            follows: None,
            missed_lines: 0,
            last_refusal: None,
            tap: None,
        });
        let data = Watched::Connection(id).data();
        match epoll::add(&self.epoll, &self.connections[id].socket, data, EventFlags::IN) {
            Ok(()) => self.flush(id),
            Err(_) => _ = self.connections.remove(id),
        }
        if standing != Standing::Owner {
            self.await_secret(id);
        }
    }

    pub(crate) fn serve_connection(&mut self, id: ConnectionId) {
        self.flush(id);
        let Some(connection) = self.connections.get_mut(id) else { return };
        match connection.incoming.fill(connection.socket.as_fd()) {
            Ok(()) => {}
            Err(Errno::AGAIN) => return,
            Err(_) => return self.disconnect(id),
        }
        if let Standing::Stranger(user) = connection.standing {
            let first = connection.incoming.next_request().and_then(Result::ok);
            self.admit(id, user, first);
        }
        while let Some(connection) = self.connections.get_mut(id) {
            match connection.incoming.next_request() {
                Some(Ok(request)) => {
                    let descriptor =
                        request.has_descriptor().then(|| connection.incoming.descriptors.pop());
                    self.answer(id, request, descriptor.flatten());
                }
                Some(Err(_)) => self.disconnect(id),
                None => break,
            }
        }
    }

    pub(crate) fn reply(&mut self, id: ConnectionId, reply: &Reply, descriptors: Vec<OwnedFd>) {
        if let Some(connection) = self.connections.get_mut(id) {
            connection.outgoing.push_back((Frames::encode(reply), descriptors));
            self.flush(id);
        }
    }

    /// A connection that has failed is left for its next event to remove.
    fn flush(&mut self, id: ConnectionId) {
        let Some(connection) = self.connections.get_mut(id) else { return };
        let waits_for_room = connection.flush() == Err(Errno::AGAIN);
        if waits_for_room != std::mem::replace(&mut connection.waits_for_room, waits_for_room) {
            let flags =
                if waits_for_room { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
            _ = epoll::modify(
                &self.epoll,
                &connection.socket,
                Watched::Connection(id).data(),
                flags,
            );
        }
    }

    pub(crate) fn disconnect(&mut self, id: ConnectionId) {
        self.end_capture(id);
        let process = self.connections.remove(id).and_then(|connection| connection.process);
        if let Some(process) = process.and_then(|process| self.processes.get_mut(&process)) {
            process.connection = None;
            self.bury_the_dead();
        }
    }
}
