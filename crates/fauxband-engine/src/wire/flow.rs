//! Numbers a QP's packets so that faults hit the same ones in every run, whatever its first PSN
//! was, and whenever it had to send some again.

use crate::layout::send::Flow;
use fauxband_link::{Lot, PortId};
use fauxband_transport::packet::{Operation, Request};
use fauxband_wire::ib::Psn;

/// A packet that is further behind than this is new: `end` is from before a time with no faults.
const LONGEST_WAY_BACK: u32 = 1 << 22;

impl Flow {
    pub fn starting_at(first: Psn) -> Self {
        Self { first, next: first, end: first, ..Self::default() }
    }

    /// How many packets from `psn` on have been sent before, if any have.
    pub fn repeats_from(&self, psn: Psn) -> Option<u32> {
        Some(self.end.since(psn)).filter(|behind| (1..=LONGEST_WAY_BACK).contains(behind))
    }

    /// The flow after this request, and the lot of the request's first packet.
    pub fn after(mut self, port: PortId, request: &Request) -> (Self, Lot) {
        let (psn, repeats) = (request.psn, self.repeats_from(request.psn));
        if repeats.is_some() && (psn != self.next || self.tries == 0) {
            self.tries = 1 + if psn == self.resumed_at { self.tries } else { 0 };
            self.resumed_at = psn;
        }
        let packets = request.mtu.packets(match request.operation {
            Operation::Read { total, .. } => total,
            _ => request.length,
        });
        self.next = psn.plus(packets);
        if repeats.is_none_or(|repeats| repeats < packets) {
            self.end = self.next;
        }
        let round = u64::from(self.tries) << 32 | u64::from(self.resumed_at.since(self.first));
        let (from, round) = ((port, request.source), if repeats.is_some() { round } else { 0 });
        (self, Lot::new(from, request.destination, round, psn.since(self.first)))
    }
}
