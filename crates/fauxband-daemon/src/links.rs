//! `fauxband link`: pulls cables, and plugs them in.

use crate::Daemon;
use fauxband_link::PortId;
use fauxband_protocol::Reply;
use fauxband_topology::NodeId;
use fauxband_wire::ib::PortState;

fn failed(reason: String, fix: &str) -> Reply {
    Reply::Failed { reason, fix: fix.into() }
}

impl Daemon {
    /// A name may have a colon and digits at its end too, so the whole of it is tried first.
    fn find_place<'a>(&self, place: &'a str) -> (&'a str, Vec<NodeId>, Option<u32>) {
        let whole = self.topology().find_nodes(place);
        let split =
            place.rsplit_once(':').and_then(|(name, port)| Some((name, port.parse().ok()?)));
        match split.filter(|_| whole.is_empty()) {
            Some((name, port)) => (name, self.topology().find_nodes(name), Some(port)),
            None => (place, whole, None),
        }
    }

    /// The cabled ports at `NODE[:PORT]`. A host's ports count on from adapter to adapter.
    pub(crate) fn ports_at(&self, place: &str) -> Result<Vec<PortId>, Reply> {
        let (subnet, (name, nodes, number)) = (&self.kernel.subnet, self.find_place(place));
        if nodes.is_empty() {
            return Err(self.no_such_node(name));
        } else if nodes.len() > 1 && self.topology().find_host(name).is_none() {
            let reason = format!("{} nodes are called {name:?}", nodes.len());
            return Err(failed(reason, "name one by its GUID, which `ibnetdiscover` shows"));
        }
        let all = nodes.iter().flat_map(|&node| subnet.ports_of(node));
        let all: Vec<PortId> = all.filter(|&port| subnet.place(port).number != 0).collect();
        let by_guid = self.topology().find_port(place).map(|end| subnet.port_at(end));
        let mut named =
            match (number, by_guid) {
                (Some(number), _) => {
                    let port = number.checked_sub(1).and_then(|index| all.get(index as usize));
                    let reason = format!("{name} has no port {number}");
                    vec![*port.ok_or_else(|| {
                        failed(reason, &format!("choose from 1 to {}", all.len()))
                    })?]
                }
                (None, Some(port)) => vec![port],
                (None, None) => all,
            };
        named.retain(|&port| subnet.has_cable(port));
        if named.is_empty() {
            return Err(failed(format!("{place} has no cable"), "see `fauxband topology show`"));
        }
        Ok(named)
    }

    pub(crate) fn set_link(&mut self, place: &str, up: bool) -> Reply {
        let ports = match self.ports_at(place) {
            Ok(ports) => ports,
            Err(refusal) => return refusal,
        };
        let subnet = &mut self.kernel.subnet;
        ports.iter().for_each(|&port| if up { subnet.plug_in(port) } else { subnet.unplug(port) });
        self.settle_subnet();
        let cut = ports.iter().find_map(|&port| self.kernel.subnet.cut_by(port));
        if let Some(fault) = cut.filter(|_| up) {
            let reason = format!("a link of {place} stays down because of fault {fault}");
            return failed(reason, &format!("end that with `fauxband fault clear {fault}`"));
        } else if up && ports.iter().any(|&port| self.kernel.subnet.state(port) == PortState::Down)
        {
            let reason =
                format!("a link of {place} stays down: its ends have no width or speed in common");
            return failed(reason, "enable more with `ibportstate`");
        }
        Reply::Done
    }

    pub(crate) fn down_cables(&self) -> Vec<u32> {
        let subnet = &self.kernel.subnet;
        let cables = (0..).zip(&subnet.topology().cables);
        let down =
            cables.filter(|(_, it)| subnet.state(subnet.port_at(it.ends[0])) == PortState::Down);
        down.map(|(index, _)| index).collect()
    }
}
