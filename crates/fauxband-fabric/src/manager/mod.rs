//! The embedded subnet manager. It sets ports and tables directly, without SMPs, which is why it is
//! quick, and why it also manages parts of a fabric that are cut off from its own port.

mod groups;
mod lids;
mod routing;

pub(crate) use groups::{Group, Groups, join_state};

use crate::Subnet;
use crate::administration::Services;
use fauxband_link::PortId;
use fauxband_wire::ib::{Gid, Lid, PortState};
use fauxband_wire::mad::subnet::{PortInfo, SmInfo, SwitchInfo, attribute};
use fauxband_wire::mad::{Header, Mad, Peer, Status, class, fill, method};
use lids::Lids;
use routing::SwitchGraph;
use zerocopy::IntoBytes;

/// The highest, so that any other subnet manager stands by.
const PRIORITY: u8 = 15;
const MASTER: u8 = 3;
/// 4.096 µs times 2 to this power, as OpenSM has it.
pub(crate) const SUBNET_TIMEOUT: u8 = 18;

pub struct Manager {
    port: PortId,
    pub(crate) lids: Lids,
    pub(crate) graph: SwitchGraph,
    pub(crate) groups: Groups,
    pub(crate) services: Services,
    activity: u32,
}

impl Manager {
    /// The classes whose requests [`Self::answer`] is to get, each with its version.
    pub const CLASSES: [(u8, u8); 3] =
        [(class::SUBNET, 1), (class::DIRECTED_ROUTE, 1), (class::ADMINISTRATION, 2)];

    /// Brings the subnet up. It runs on the switch that the first host with a cable is cabled to,
    /// or else on that host.
    pub fn start(subnet: &mut Subnet) -> Self {
        let adapters = subnet.topology.hosts.iter().flat_map(|host| &host.adapters);
        let own: Vec<PortId> = adapters.flat_map(|&node| subnet.ports_of(node)).collect();
        let cabled = own.iter().find_map(|&port| Some((port, subnet.far_end(port)?)));
        let port = cabled.map_or(own[0], |(port, neighbour)| {
            Some(subnet.place(neighbour).home).filter(|&home| home != neighbour).unwrap_or(port)
        });
        subnet.set_is_sm(port, true);
        let mut manager = Self {
            port,
            lids: Lids::assign(subnet),
            graph: SwitchGraph::default(),
            groups: Groups::default(),
            services: Services::default(),
            activity: 0,
        };
        manager.sweep_if_needed(subnet);
        manager
    }

    pub fn port(&self) -> PortId {
        self.port
    }

    pub fn sweep_if_needed(&mut self, subnet: &mut Subnet) {
        if !std::mem::take(&mut subnet.needs_sweep) {
            return;
        }
        self.activity = self.activity.wrapping_add(1);
        self.graph = SwitchGraph::of(subnet);
        self.graph.route(subnet, &self.lids);
        for node in self.graph.nodes() {
            let old = subnet.nodes[node as usize].switch_info;
            let new = SwitchInfo { linear_top: self.lids.top(), port_state_changed: true, ..old };
            _ = subnet.set_switch_info(node, new);
        }
        for port in 0..subnet.ports.len() as PortId {
            self.configure(subnet, port);
        }
        self.groups.follow_links(subnet, &self.graph);
    }

    fn configure(&self, subnet: &mut Subnet, port: PortId) {
        let (old, state) = (subnet.port_info(port), subnet.state(port));
        let mut new = PortInfo { state: 0, physical_state: 0, ..old };
        if let Some((lid, lmc)) = self.lids.of(port) {
            let sm_lid = self.lids.of(self.port).map_or(Lid(0), |(lid, _)| lid);
            let (gid_prefix, subnet_timeout) = (Gid::DEFAULT_PREFIX, SUBNET_TIMEOUT);
            new = PortInfo { lid, lmc, sm_lid, gid_prefix, subnet_timeout, ..new };
        }
        let is_in_order = (new.lid, new.lmc, new.sm_lid) == (old.lid, old.lmc, old.sm_lid);
        if state == PortState::Down || (state == PortState::Active && is_in_order) {
            return;
        }
        if state == PortState::Init {
            let neighbour = subnet.far_end(port).unwrap_or(port);
            let operational_vls = old.vl_capacity.min(subnet.port_info(neighbour).vl_capacity);
            new = PortInfo { operational_vls, ..new };
            let armed = PortInfo { state: PortState::Armed as u8, client_reregister: true, ..new };
            _ = subnet.set_port_info(port, &armed, false);
        }
        if state != PortState::Active {
            new.state = PortState::Active as u8;
        }
        _ = subnet.set_port_info(port, &new, false);
    }

    pub(crate) fn info(&self, subnet: &Subnet) -> SmInfo {
        let guid = subnet.links.port(self.port).guid(0).unwrap_or_default();
        SmInfo { guid, key: 0, activity: self.activity, priority: PRIORITY, state: MASTER }
    }

    /// The message to send back to a request of one of [`Self::CLASSES`].
    pub fn answer(&mut self, subnet: &mut Subnet, from: &Peer, request: &Mad) -> Option<Vec<u8>> {
        self.activity = self.activity.wrapping_add(1);
        let header = &request.header;
        let mut reply = match (header.class, header.method) {
            (class::ADMINISTRATION, _) => return Some(self.administer(subnet, from, request)),
            (_, method::TRAP) => {
                let mut repress = *request;
                repress.header.method = method::TRAP_REPRESS;
                repress
            }
            (_, method::GET) if header.attribute == attribute::SM_INFO => {
                let mut reply = request.answered(Ok(()));
                fill(&mut reply.smp_mut().data, self.info(subnet));
                reply
            }
            // It never hands over.
            (_, method::GET | method::SET) => request.answered(Err(Status::NO_SUCH_ATTRIBUTE)),
            _ => return None,
        };
        if header.class == class::DIRECTED_ROUTE {
            reply.header.status |= Header::RETURNING;
        }
        Some(reply.as_bytes().to_vec())
    }
}
