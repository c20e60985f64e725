//! Gives each node TCP and UDP ports of its own, on the machine's one loopback interface.

use super::bindings::{Binding, Bindings, Protocol, Reach};
use super::stand_ins::{Claim, StandIns};
use fauxband_protocol::{SocketRoute, Source};
use rustix::fd::BorrowedFd;
use rustix::io::Errno;
use rustix::net::{AddressFamily, bind, getsockname, ipproto, listen, sockopt};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::rc::Rc;

pub struct Sockets {
    pub stand_ins: StandIns,
    pub bindings: Bindings,
}

/// A program's socket.
#[derive(Clone, Copy)]
pub struct Socket<'a> {
    fd: BorrowedFd<'a>,
    host: usize,
    is_ipv6: bool,
    /// `None` for one without ports, such as `ping`'s.
    protocol: Option<Protocol>,
}

impl<'a> Socket<'a> {
    /// `None` if it is no IP socket.
    pub fn new(fd: BorrowedFd<'a>, host: usize) -> Option<Self> {
        let is_ipv6 = match sockopt::socket_domain(fd).ok()? {
            AddressFamily::INET => false,
            AddressFamily::INET6 => true,
            _ => return None,
        };
        let is_raw = sockopt::socket_type(fd).ok()? == rustix::net::SocketType::RAW;
        let protocol = match sockopt::socket_protocol(fd).ok()?.filter(|_| !is_raw) {
            Some(ipproto::TCP | ipproto::MPTCP) => Some(Protocol::Tcp),
            Some(ipproto::UDP) => Some(Protocol::Udp),
            _ => None,
        };
        Some(Self { fd, host, is_ipv6, protocol })
    }

    fn local(self) -> Result<SocketAddr, Errno> {
        getsockname(self.fd)?.try_into()
    }

    fn in_own_family(self, address: Ipv4Addr) -> IpAddr {
        match self.is_ipv6 {
            true if address.is_unspecified() => Ipv6Addr::UNSPECIFIED.into(),
            true => address.to_ipv6_mapped().into(),
            false => address.into(),
        }
    }

    fn reach(self, address: IpAddr) -> Reach {
        match address.to_canonical() {
            IpAddr::V4(address) => Reach { ipv4: Some(address), all_ipv6: false },
            IpAddr::V6(_) => {
                let is_dual = sockopt::ipv6_v6only(self.fd) == Ok(false);
                Reach { ipv4: is_dual.then_some(Ipv4Addr::UNSPECIFIED), all_ipv6: true }
            }
        }
    }

    /// Multicast receivers share their port on purpose, with the machine's own too.
    fn shares_its_port(self) -> bool {
        let options = [sockopt::socket_reuseaddr(self.fd), sockopt::socket_reuseport(self.fd)];
        self.protocol == Some(Protocol::Udp) && options.contains(&Ok(true))
    }

    /// With `SO_REUSEPORT`, it would take a share of another node's connections.
    fn bind_apart(self, address: SocketAddr) -> Result<(), Errno> {
        if self.shares_its_port() || sockopt::socket_reuseport(self.fd) != Ok(true) {
            return bind(self.fd, &address);
        }
        sockopt::set_socket_reuseport(self.fd, false)?;
        let outcome = bind(self.fd, &address);
        sockopt::set_socket_reuseport(self.fd, true).and(outcome)
    }
}

impl Sockets {
    /// To the wildcard, or to an address of the socket's node.
    pub fn bind(&mut self, socket: Socket<'_>, address: SocketAddr) -> Result<(), Errno> {
        let stand_in = match address.ip().to_canonical() {
            IpAddr::V4(own) => self.stand_ins.block.stand_in(own),
            IpAddr::V6(_) => None,
        };
        let ip = match (stand_in, address) {
            (Some(stand_in), SocketAddr::V4(_)) => stand_in.into(),
            (Some(stand_in), SocketAddr::V6(_)) => stand_in.to_ipv6_mapped().into(),
            (None, _) => address.ip(),
        };
        let mut claim = None;
        match socket.protocol.filter(|_| address.port() != 0) {
            Some(protocol) => claim = self.bind_port(socket, protocol, ip, address)?,
            None => bind(socket.fd, &SocketAddr::new(ip, address.port()))?,
        }
        self.enter(socket, claim)
    }

    fn bind_port(
        &mut self,
        socket: Socket<'_>,
        protocol: Protocol,
        ip: IpAddr,
        asked: SocketAddr,
    ) -> Result<Option<Rc<Claim>>, Errno> {
        let (port, reach) = (asked.port(), socket.reach(asked.ip()));
        let others = self.bindings.all().filter(|it| it.protocol == protocol);
        let own = others.clone().filter(|it| it.host == socket.host && it.port == port);
        // Between a node's own sockets, the kernel's verdict is the right one.
        if let Some(rival) = own.clone().find(|it| it.reach.overlaps(reach)) {
            bind(socket.fd, &SocketAddr::new(ip, rival.real_port))?;
            return Ok(rival.claim.clone());
        }
        for real in self.stand_ins.candidates(port) {
            let is_in_the_way = |it: &Binding| {
                it.real_port == real && (it.port != port || it.reach.overlaps(reach))
            };
            if !socket.shares_its_port() && others.clone().any(is_in_the_way) {
                continue;
            }
            let mut claim = None;
            if protocol == Protocol::Tcp {
                let mut neighbours = others.clone().filter(|it| it.real_port == real);
                claim = neighbours.find_map(|it| it.claim.clone());
                claim = claim.or_else(|| Claim::take("port", real.into()).map(Rc::new));
                if claim.is_none() {
                    continue;
                }
            }
            match socket.bind_apart(SocketAddr::new(ip, real)) {
                Err(Errno::ADDRINUSE) => continue,
                outcome => outcome?,
            }
            return self.stand_ins.assign(real, port).map(|()| claim).map_err(|_| Errno::NOBUFS);
        }
        Err(Errno::ADDRINUSE)
    }

    fn enter(&mut self, socket: Socket<'_>, claim: Option<Rc<Claim>>) -> Result<(), Errno> {
        let (Some(protocol), local) = (socket.protocol, socket.local()?) else { return Ok(()) };
        let mut reach = socket.reach(local.ip());
        reach.ipv4 = reach.ipv4.map(|it| self.stand_ins.block.shown(it).unwrap_or(it));
        let (host, real_port) = (socket.host, local.port());
        let (port, receives) = (self.stand_ins.shown_port(real_port), protocol == Protocol::Udp);
        let binding = Binding { host, protocol, reach, port, real_port, receives, claim };
        self.bindings.add(socket.fd, binding)
    }

    pub fn listen(&mut self, socket: Socket<'_>, backlog: i32) -> Result<(), Errno> {
        listen(socket.fd, backlog)?;
        // It may have had no port until now, or have been bound before its process joined.
        if self.bindings.of(socket.fd).is_none_or(|it| it.real_port == 0) {
            self.enter(socket, None)?;
        }
        if let Some(binding) = self.bindings.of(socket.fd) {
            (binding.receives, binding.claim) = (true, None);
        }
        Ok(())
    }

    fn receivers(&self, socket: Socket<'_>, to: SocketAddr) -> impl Iterator<Item = &Binding> {
        let (protocol, address) = (socket.protocol, to.ip().to_canonical());
        self.bindings.all().filter(move |it| {
            it.receives
                && Some(it.protocol) == protocol
                && it.port == to.port()
                && it.reach.covers(address)
        })
    }

    /// `localhost` is the node itself if it listens there, then the fabric, then the machine.
    pub fn route_to_loopback(&self, socket: Socket<'_>, to: SocketAddr) -> Option<SocketRoute> {
        let receivers = self.receivers(socket, to);
        let best = receivers.min_by_key(|it| (it.host != socket.host, it.real_port != it.port))?;
        Some(SocketRoute { address: None, port: best.real_port, source: Source::Settled })
    }

    /// From the socket's node's address `from`, to the address `to` of `host`.
    pub fn route_to_node(
        &mut self,
        socket: Socket<'_>,
        from: Ipv4Addr,
        (host, to, port): (usize, Ipv4Addr, u16),
        connects: bool,
    ) -> Result<SocketRoute, Errno> {
        let block = self.stand_ins.block;
        let receivers = self.receivers(socket, (to, port).into()).filter(|it| it.host == host);
        let receiver = receivers.max_by_key(|it| it.reach.ipv4).map(|it| it.real_port);
        let (local, is_udp) = (socket.local()?, socket.protocol == Some(Protocol::Udp));
        let is_wild = local.ip().to_canonical().is_unspecified();
        let is_unbound = is_wild && local.port() == 0;
        if is_udp && is_unbound {
            let own = if connects { from } else { Ipv4Addr::UNSPECIFIED };
            self.bind(socket, SocketAddr::new(socket.in_own_family(own), 0))?;
        }
        let from = block.stand_in(from).ok_or(Errno::NETUNREACH)?;
        let source = match socket.protocol {
            Some(Protocol::Udp) if !connects && receiver.is_none() => Source::Discard,
            Some(Protocol::Udp) if !connects && is_wild => Source::NameInPacket(from),
            Some(Protocol::Tcp) if is_unbound => Source::BindTo(from),
            _ => Source::Settled,
        };
        // Another node's wildcard socket may have the real port. Nobody has port 0, so the kernel
        // refuses the connection, in the way that suits the socket's mode.
        let unheard = if socket.protocol == Some(Protocol::Tcp) { 0 } else { port };
        let address = Some(block.stand_in(to).ok_or(Errno::HOSTUNREACH)?);
        Ok(SocketRoute { address, port: receiver.unwrap_or(unheard), source })
    }
}
