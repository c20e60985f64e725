//! Carries a frame to the ports that the switches would, and there to the queues that rules name.

use crate::Pass;
use crate::receive::{ReceiveHalf, Receiver};
use crate::tables::AdapterSlot;
use fauxband_link::{Counter, Heading, Loss, Owner, PortId};
use fauxband_transport::Busy;
use fauxband_transport::context::{AdapterId, QpContext};
use fauxband_transport::counters::QCounter;
use fauxband_transport::ethernet::{self, Action, FCS_BYTES, Frame, Marks, Reception, Rule, Stage};
use fauxband_transport::fault::{Discard, Fault};
use fauxband_transport::keys::Denial;
use fauxband_transport::responder::Environment;
use fauxband_transport::traffic::Traffic;
use fauxband_wire::ib::{Pkey, PortState, Qpn};
use fauxband_wire::net::Mac;
use fauxband_wire::verbs::Service;
use zerocopy::FromZeros;

/// One copy of a frame. They are delivered in this order, and the default comes before all.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, FromZeros)]
#[repr(C)]
pub struct Place {
    port: PortId,
    /// Counts from 1.
    stage: u8,
    receiver: u32,
}

struct Copy {
    place: Place,
    adapter: AdapterId,
    queue: Qpn,
    marks: Marks,
}

/// What the switches do with a frame.
#[derive(Clone, Copy)]
enum Way {
    /// It is for the sender's own port.
    Nowhere,
    To(PortId),
    /// It is for a group, or for an address that no port has.
    Everywhere,
    Lost(Loss),
}

/// What becomes of a frame whose queue has no receive.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum IfEmpty {
    Drop,
    Keep,
}

fn heading(to: Mac) -> Heading {
    Heading { dlid: to.lid(), service_level: 0, pkey: Some(Pkey::DEFAULT), payload: 0 }
}

impl Pass<'_> {
    /// A fault is why no rule took it.
    pub(super) fn transmit_frame(
        &self,
        qp: &QpContext,
        frame: &Frame<'_>,
        reached: &mut Place,
    ) -> Result<(), Denial> {
        let (links, to) = (&self.tables.links, frame.destination());
        let from =
            self.tables.port(qp.adapter, qp.attributes.port).ok_or(Fault::NoRoute(to.lid()))?;
        if self.rules_at(from, Stage::Outbound, frame)?.iter().any(|it| it.action == Action::Drop) {
            return Ok(());
        }
        if let Err(fault) = self.check_length(from, frame) {
            links.port(from).count(Counter::TransmitDiscards, 1);
            return Err(fault.into());
        }
        let way = self.way(from, to);
        let mut ports = match way {
            Way::Nowhere | Way::Lost(_) => vec![from],
            Way::To(port) => vec![from, port],
            Way::Everywhere => links.flood(from, &heading(Mac::MULTICAST), Traffic::default()),
        };
        let too_small: Vec<_> =
            ports.extract_if(.., |port| self.check_length(*port, frame).is_err()).collect();
        let (mut copies, mut is_taken) = (Vec::new(), false);
        for port in ports {
            let comes_in =
                port != from || matches!(way, Way::Nowhere) || frame.fields.is_multicast();
            let own_domain = (port == from).then_some(qp.attributes.ethernet.domain);
            let mut rules = self.rules_at(port, Stage::Sniffer, frame)?;
            if comes_in {
                let mut inbound = self.rules_at(port, Stage::Inbound, frame)?;
                inbound.retain(|Rule { receiver, action, .. }| {
                    *action != Action::Deliver
                        || own_domain != Some(receiver.domain)
                        || receiver.takes_from_own_domain(&frame.fields)
                });
                is_taken |= inbound.iter().any(|rule| rule.action != Action::Pass);
                rules.extend(inbound);
            }
            copies.extend(rules.iter().filter_map(|rule| self.copy_for(port, rule, frame)));
        }

        copies.sort_unstable_by_key(|copy| copy.place);
        for Copy { place, adapter, queue, marks } in copies {
            if place > *reached {
                self.offer_frame(adapter, queue, frame, marks)?;
                *reached = place;
            }
        }
        self.count_frame(from, way, frame);
        too_small.iter().for_each(|&port| links.port(port).count(Counter::ReceiveErrors, 1));
        match (way, too_small.first()) {
            _ if is_taken => Ok(()),
            (Way::Lost(loss), _) => Err(links.explain(loss, to.lid()).into()),
            (_, Some(&port)) => Ok(self.check_length(port, frame)?),
            _ => Err(Fault::NoFlowRule.into()),
        }
    }

    fn way(&self, from: PortId, to: Mac) -> Way {
        let links = &self.tables.links;
        if links.port(from).has_mac(to) {
            return Way::Nowhere;
        } else if links.port(from).state() != PortState::Active {
            return Way::Lost(Loss { port: from, why: Discard::Down });
        }
        match links.trace(from, &heading(to)).end {
            Ok(port) if links.port(port).has_mac(to) => Way::To(port),
            _ => Way::Everywhere,
        }
    }

    fn count_frame(&self, from: PortId, way: Way, frame: &Frame<'_>) {
        let links = &self.tables.links;
        let words = (frame.bytes.len() + FCS_BYTES).div_ceil(4) as u64;
        let traffic = Traffic { packets: 1, words };
        match way {
            Way::Nowhere => {}
            Way::To(_) => _ = links.send(from, &heading(frame.destination()), traffic),
            Way::Everywhere => _ = links.flood(from, &heading(Mac::MULTICAST), traffic),
            Way::Lost(loss) => links.port(loss.port).count(Counter::TransmitDiscards, 1),
        }
    }

    fn check_length(&self, port: PortId, frame: &Frame<'_>) -> Result<(), Fault> {
        let (length, mtu) = (frame.bytes.len(), self.tables.links.port(port).ethernet_mtu());
        if length > ethernet::longest_frame(mtu) {
            return Err(Fault::FrameMtu { length: length as u32, mtu });
        }
        Ok(())
    }

    fn adapter_at(&self, port: PortId) -> Option<(AdapterId, &'static AdapterSlot)> {
        match self.tables.links.port(port).owner() {
            Owner::Adapter(id) => Some((id, self.tables.adapters.get(id as usize)?)),
            Owner::Switch(_) => None,
        }
    }

    fn rules_at(&self, port: PortId, stage: Stage, frame: &Frame<'_>) -> Result<Vec<Rule>, Busy> {
        let Some((_, adapter)) = self.adapter_at(port) else { return Ok(Vec::new()) };
        let number = self.tables.links.port(port).number();
        adapter.steering.search(self, (stage, number), &frame.fields)
    }

    fn copy_for(&self, port: PortId, rule: &Rule, frame: &Frame<'_>) -> Option<Copy> {
        let (adapter, slot) = self.adapter_at(port).filter(|_| rule.action == Action::Deliver)?;
        let (queue, marks) = slot.steering.choose_queue(rule, &frame.fields);
        let place = Place { port, stage: rule.stage as u8, receiver: rule.receiver.number };
        Some(Copy { place, adapter, queue, marks })
    }

    /// A frame for a queue that is gone, or not ready, is over too.
    pub(super) fn place_frame(
        &self,
        (adapter, queue): (AdapterId, Qpn),
        frame: &Frame<'_>,
        marks: Marks,
        if_empty: IfEmpty,
    ) -> Result<Reception, Busy> {
        let Some((slot, shared)) = self.tables.find_qp(adapter, queue) else {
            return Ok(Reception::Over);
        };
        let mut half = self.lock(&shared.receive.0)?;
        let ReceiveHalf { queue: receives, context: qp, .. } = &mut *half;
        let is_it = (qp.adapter, qp.qpn, qp.service) == (adapter, queue, Service::RawPacket);
        let state = shared.state().filter(|_| is_it);
        let Some(state) = state.filter(|_| self.tables.thread_of(shared.owner()).is_some()) else {
            return Ok(Reception::Over);
        };
        let mut receiver = Receiver { pass: self, slot, qp, queue: receives, arrived: None };
        if !state.receives() {
            receiver.dropped(Fault::QueueNotReady);
            return Ok(Reception::Over);
        }
        let reception = ethernet::receive(qp, frame, marks, &mut receiver)?;
        if reception == Reception::NoReceive && if_empty == IfEmpty::Drop {
            receiver.count(QCounter::OutOfBuffer, 1);
            receiver.dropped(Fault::NoReceive);
        }
        Ok(reception)
    }
}
