//! The QPs that are attached to multicast groups, and delivery to all of them.

use crate::Pass;
use crate::delivery::Departure;
use crate::layout::multicast::{Attachment, Attachments};
use crate::layout::send::Progress;
use fauxband_link::{Lot, Owner, PortId};
use fauxband_transport::context::{Path, QpContext, Slot};
use fauxband_transport::fault::Fault;
use fauxband_transport::keys::Denial;
use fauxband_transport::packet::{Payload, Request};
use fauxband_transport::requester::Transmitted;
use fauxband_transport::traffic::Traffic;
use fauxband_wire::ib::{Gid, Qpn};
use fauxband_wire::verbs::Service;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

impl Attachment {
    fn member_of(&self, group: Gid) -> Option<Qpn> {
        let qpn = self.qpn.load(Acquire);
        let own = self.group.each_ref().map(|half| half.load(Relaxed));
        (qpn != 0 && own == [group.prefix(), group.guid().0]).then_some(Qpn(qpn))
    }
}

impl Attachments {
    fn used(&self) -> impl Iterator<Item = &Attachment> {
        self.entries.iter().take(self.used.load(Acquire) as usize)
    }

    fn members(&self, group: Gid) -> impl Iterator<Item = Qpn> {
        self.used().filter_map(move |entry| entry.member_of(group))
    }

    /// Returns whether it was attached already, or `None` if there is no room.
    pub fn add(&self, qpn: Qpn, group: Gid) -> Option<bool> {
        if self.members(group).any(|member| member == qpn) {
            return Some(true);
        }
        let index = self.entries.iter().position(|entry| entry.qpn.load(Relaxed) == 0)?;
        let entry = &self.entries[index];
        entry.group[0].store(group.prefix(), Relaxed);
        entry.group[1].store(group.guid().0, Relaxed);
        entry.qpn.store(qpn.0, Release);
        self.used.fetch_max(index as u32 + 1, Release);
        Some(false)
    }

    /// From one group, or with `None` from all. Returns whether it was in any.
    pub fn remove(&self, qpn: Qpn, group: Option<Gid>) -> bool {
        let is_its = |entry: &&Attachment| match group {
            Some(group) => entry.member_of(group) == Some(qpn),
            None => entry.qpn.load(Relaxed) == qpn.0,
        };
        self.used().filter(is_its).map(|entry| entry.qpn.store(0, Release)).count() > 0
    }
}

impl Pass<'_> {
    fn members_at(&self, port: PortId, group: Gid) -> impl Iterator<Item = (PortId, Qpn)> {
        let adapter = match self.tables.links.port(port).owner() {
            Owner::Adapter(adapter) => self.tables.adapters.get(adapter as usize),
            Owner::Switch(_) => None,
        };
        let members = adapter.into_iter().flat_map(move |it| it.attachments.members(group));
        members.map(move |qpn| (port, qpn))
    }

    #[cold]
    pub(crate) fn deliver_to_group(
        &self,
        (slot, from): (Slot, &QpContext),
        path: &Path,
        (request, payload, lot): (&Request, Payload<'_>, Option<Lot>),
        progress: &mut Progress,
    ) -> Result<Transmitted, Fault> {
        if request.service != Service::Ud
            || request.destination != Qpn::MULTICAST
            || !path.global.get()
        {
            return Err(Fault::BadMulticast);
        }
        let links = &self.tables.links;
        let departure @ Departure { port, heading, .. } = self.depart(slot, from, path, request)?;
        let ports = links.flood_unharmed(port, &heading, Traffic::default(), lot);
        let members = ports.iter().flat_map(|&port| self.members_at(port, path.dgid));
        let members =
            members.filter(|&at| !(from.blocks_own_multicast.get() && at == (port, from.qpn)));
        let members = members.map(|(port, qpn)| Progress { port, qpn });
        let mut members: Vec<Progress> = members.filter(|member| member > progress).collect();
        members.sort_unstable();
        for member @ Progress { port, qpn: destination } in members {
            let request = Request { destination, ..*request };
            let delivered = match self.arrive(&departure, port, path, &request) {
                Ok(mut at) => self.respond(&mut at, from, &request, payload),
                Err(Denial::Busy) => Ok(Transmitted::Busy),
                Err(Denial::Fault(fault)) => Err(fault),
            };
            if let Ok(unsent @ (Transmitted::Busy | Transmitted::BadPayload)) = delivered {
                return Ok(unsent);
            }
            *progress = member;
        }
        *progress = Progress::default();
        links.flood_unharmed(port, &heading, Traffic::of_request(request, true), lot);
        Ok(Transmitted::Sent)
    }
}
