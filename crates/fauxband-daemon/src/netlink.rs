//! Carries requests and answers between programs' netlink sockets and the kernel.

use crate::connection::ConnectionId;
use crate::explain::Party;
use crate::processes::Process;
use crate::{Daemon, Watched};
use fauxband_engine::control::Control;
use fauxband_kernel::netlink::{Answers, Asker, Bystanders};
use fauxband_protocol::{FileId, Reply, netlink};
use fauxband_transport::adapter::{Cause, Hardware};
use fauxband_transport::context::AdapterId;
use fauxband_wire::memory::ProcessId;
use fauxband_wire::{Errno, nldev};
use rustix::event::epoll::{self, EventFlags};
use rustix::fd::OwnedFd;
use rustix::net::{RecvFlags, SendFlags, getpeername, recv, send};
use std::collections::{HashMap, VecDeque};

/// No request comes near it. What is cut off is ignored, like any message that is too short.
const LONGEST_REQUEST: usize = 1 << 15;

pub struct Socket {
    end: OwnedFd,
    host: usize,
    pid: u32,
    /// Until it is bound to another.
    port: u32,
    /// No request is read while there are any, so one that does not read costs one answer.
    unsent: VecDeque<Vec<u8>>,
}

struct Others<'a> {
    control: &'a mut Control,
    processes: &'a HashMap<ProcessId, Process>,
}

impl Bystanders for Others<'_> {
    fn pid_of(&self, process: ProcessId) -> Option<u32> {
        self.processes.get(&process).map(|process| process.pid)
    }

    fn hardware(&mut self, adapter: AdapterId) -> Box<dyn Hardware + '_> {
        Box::new(self.control.hardware(adapter))
    }
}

impl Daemon {
    pub(crate) fn adopt_netlink_socket(
        &mut self,
        connection: ConnectionId,
        (node, protocol): (&str, u8),
        id: FileId,
        end: Option<OwnedFd>,
    ) -> Result<(Reply, Vec<OwnedFd>), (Errno, String)> {
        let pid = self.connections[connection].pid;
        let refused =
            |errno, why: String| (errno, format!("pid {pid} gets no netlink socket: {why}"));
        let host = self.topology().find_host(node).filter(|_| protocol == nldev::PROTOCOL);
        let host = host.ok_or_else(|| {
            refused(Errno::EPROTONOSUPPORT, format!("no node {node:?} has protocol {protocol}"))
        })?;
        let is_watched = |end: &OwnedFd| {
            epoll::add(&self.epoll, end, Watched::File(id).data(), EventFlags::IN).is_ok()
        };
        let end = end.filter(is_watched);
        let end = end.ok_or_else(|| refused(Errno::ENFILE, Cause::OutOfDescriptors.to_string()))?;
        let port = netlink::automatic_port(id);
        self.netlink.insert(id, Socket { end, host, pid, port, unsent: VecDeque::new() });
        Ok((Reply::Done, Vec::new()))
    }

    pub(crate) fn serve_netlink_socket(&mut self, id: FileId, ready: EventFlags) {
        let Some(mut socket) = self.netlink.remove(&id) else { return };
        let mut request = vec![0; LONGEST_REQUEST];
        if ready.intersects(EventFlags::HUP | EventFlags::RDHUP) {
            // A child of the program may still have a copy of this end, which keeps it in the set.
            _ = epoll::delete(&self.epoll, &socket.end);
            return;
        } else if socket.unsent.is_empty()
            && let Ok((length, _)) = recv(&socket.end, &mut request[..], RecvFlags::DONTWAIT)
        {
            socket.unsent = self.answer_netlink(&socket, &request[..length]).into();
        }
        while let Some(datagram) = socket.unsent.front() {
            match send(&socket.end, datagram, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
                Err(rustix::io::Errno::AGAIN) => break,
                _ => _ = socket.unsent.pop_front(),
            }
        }
        let awaited = match socket.unsent.is_empty() {
            true => EventFlags::IN | EventFlags::RDHUP,
            false => EventFlags::OUT,
        };
        _ = epoll::modify(&self.epoll, &socket.end, Watched::File(id).data(), awaited);
        self.netlink.insert(id, socket);
    }

    fn answer_netlink(&mut self, socket: &Socket, request: &[u8]) -> Vec<Vec<u8>> {
        let bound = getpeername(&socket.end).ok().flatten().and_then(netlink::port_in);
        let devices = self.devices_of(socket.host);
        let asker = Asker { port: bound.unwrap_or(socket.port), devices: &devices };
        let mut others = Others { control: &mut self.control, processes: &self.processes };
        let Answers { datagrams, refusals } =
            self.kernel.answer_rdma_netlink(asker, &mut others, request);
        for refusal in refusals {
            let who = Party::process(&self.topology().hosts[socket.host].name, socket.pid);
            self.explain_refusal(who, "a netlink request", &refusal);
        }
        datagrams
    }
}
