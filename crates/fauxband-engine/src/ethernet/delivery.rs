//! Hands a frame to the queues that the rules name, at each port that it reaches.

use super::way::Way;
use crate::Pass;
use crate::layout::AdapterSlot;
use crate::layout::ethernet::{Place, SteeringTables};
use crate::layout::receive::ReceiveHalf;
use crate::receive::Receiver;
use fauxband_link::{Counter, Lot, Owner, PortId};
use fauxband_transport::Busy;
use fauxband_transport::context::{AdapterId, QpContext};
use fauxband_transport::counters::QCounter;
use fauxband_transport::ethernet::{self, Action, Frame, Marks, Reception, Rule, Stage};
use fauxband_transport::fault::Fault;
use fauxband_transport::keys::Denial;
use fauxband_transport::responder::Environment;
use fauxband_wire::ib::Qpn;
use fauxband_wire::verbs::Service;

struct Copy {
    place: Place,
    adapter: AdapterId,
    queue: Qpn,
    marks: Marks,
}

/// What a frame meets in the adapters that it reaches.
#[derive(Default)]
struct Findings {
    copies: Vec<Copy>,
    counters: Vec<(&'static SteeringTables, u32)>,
    /// Whether a rule that is no sniffer has decided about it.
    is_taken: bool,
}

/// What becomes of a frame whose queue has no receive.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum IfEmpty {
    Drop,
    Keep,
}

impl Findings {
    fn count(&self, frame: &Frame<'_>) {
        let bytes = frame.bytes.len() as u64;
        self.counters.iter().for_each(|(tables, counter)| tables.count(*counter, bytes));
    }
}

impl Pass<'_> {
    /// `number` is its place among its queue's frames. A fault is why no rule took it.
    pub(super) fn transmit_frame(
        &self,
        qp: &QpContext,
        (frame, number): (&Frame<'_>, u32),
        reached: &mut Place,
    ) -> Result<(), Denial> {
        let (links, to) = (&self.tables.links, frame.destination());
        let from =
            self.tables.port(qp.adapter, qp.attributes.port).ok_or(Fault::NoRoute(to.lid()))?;
        let mut found = Findings::default();
        let outbound = self.rules_at(from, Stage::Outbound, frame)?;
        self.note_rules(from, &outbound, frame, &mut found);
        if outbound.iter().any(|rule| rule.action == Action::Drop) {
            found.count(frame);
            return Ok(());
        } else if let Err(fault) = self.check_length(from, frame) {
            links.port(from).count(Counter::TransmitDiscards, 1);
            return Err(fault.into());
        }

        let way = Way::find(links, from, to, Lot::new((from, qp.qpn), Qpn(0), 0, number));
        let now = if links.is_watched() { self.engine.host.now() } else { 0 };
        if way.opens_at() > now {
            return Err(Denial::Busy);
        }
        let mut ports = way.ports();
        let too_small: Vec<PortId> =
            ports.extract_if(.., |port| self.check_length(*port, frame).is_err()).collect();
        for port in ports {
            let mut rules = self.rules_at(port, Stage::Sniffer, frame)?;
            if port != from || links.port(from).has_mac(to) || frame.fields.is_multicast() {
                let own_domain = (port == from).then_some(qp.attributes.ethernet.domain);
                let mut inbound = self.rules_at(port, Stage::Inbound, frame)?;
                inbound.retain(|Rule { receiver, action, .. }| {
                    *action != Action::Deliver
                        || own_domain != Some(receiver.domain)
                        || receiver.takes_from_own_domain(&frame.fields)
                });
                found.is_taken |= inbound.iter().any(|rule| rule.action != Action::Pass);
                rules.extend(inbound);
            }
            self.note_rules(port, &rules, frame, &mut found);
        }

        found.copies.sort_unstable_by_key(|copy| copy.place);
        for &Copy { place, adapter, queue, marks } in &found.copies {
            if place > *reached {
                self.offer_frame(adapter, queue, frame, marks)?;
                *reached = place;
            }
        }
        found.count(frame);
        way.leave_traces(self.engine.me, frame.bytes, now);
        too_small.iter().for_each(|&port| links.port(port).count(Counter::ReceiveErrors, 1));
        match (way.loss(), too_small.first()) {
            _ if found.is_taken => Ok(()),
            (Some(fault), _) => Err(fault.into()),
            (None, Some(&port)) => Ok(self.check_length(port, frame)?),
            (None, None) => Err(Fault::NoFlowRule.into()),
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

    fn note_rules(&self, port: PortId, rules: &[Rule], frame: &Frame<'_>, found: &mut Findings) {
        let Some((adapter, AdapterSlot { steering, .. })) = self.adapter_at(port) else { return };
        for rule in rules {
            found.counters.extend((rule.counter != 0).then_some((steering, rule.counter)));
            if rule.action == Action::Deliver {
                let (queue, marks) = steering.choose_queue(rule, &frame.fields);
                let place =
                    Place { port, stage: rule.stage.get() as u8, receiver: rule.receiver.number };
                found.copies.push(Copy { place, adapter, queue, marks });
            }
        }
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
        let is_it = (qp.adapter, qp.qpn, qp.service) == (adapter, queue, Service::RawPacket.into());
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
