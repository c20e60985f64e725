//! Faults of the packets on a link: loss, corruption, delay, reordering and caps.

use crate::Daemon;
use fauxband_link::PortId;
use fauxband_protocol::faults::{FaultId, Impairment};
use fauxband_wire::ib::Qpn;

impl Daemon {
    /// `ports` are the named ends of the cables. An error is the reason, for the user.
    pub(super) fn impair(
        &mut self,
        _id: FaultId,
        _ports: &[PortId],
        _qp: Option<Qpn>,
        _what: Impairment,
        _seed: u64,
    ) -> Result<(), String> {
        Err("fauxband does not have faults of packets".into())
    }

    pub(super) fn unimpair(&mut self, _id: FaultId) {}

    /// Of a fault that is in force.
    pub(super) fn packets_hit(&self, _id: FaultId) -> u64 {
        0
    }
}
