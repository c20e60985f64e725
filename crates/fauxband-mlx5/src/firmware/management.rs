//! The commands that reach a port, and no object.

use super::{failed, opcode};
use fauxband_transport::adapter::{Bypass, Cause, Outcome, Ports};
use fauxband_wire::mad::performance::PortCountersExtended;
use fauxband_wire::mad::{Mad, Peer};

/// `MAD_IFC`: hands a MAD to the agents in the firmware.
pub struct MadIfc<'a> {
    pub modifier: u8,
    pub port: u8,
    pub mad: &'a Mad,
    pub sender: Option<&'a Peer>,
}

impl MadIfc<'_> {
    pub const IGNORE_M_KEY: u8 = 1;
    pub const IGNORE_B_KEY: u8 = 2;

    /// The inner error is why the agent, having taken the MAD, keeps silent.
    pub fn run(self, ports: &mut dyn Ports) -> Outcome<Result<Mad, &'static str>> {
        if !(1..=ports.count()).contains(&self.port) {
            let cause = Cause::BadValue { what: "a port's number", value: self.port.into() };
            return Err(failed(opcode::MAD_IFC, cause));
        }
        let bypass = Bypass {
            m_key: self.modifier & Self::IGNORE_M_KEY != 0,
            b_key: self.modifier & Self::IGNORE_B_KEY != 0,
        };
        Ok(ports.answer(self.port, self.mad, self.sender, bypass))
    }
}

/// `QUERY_VPORT_COUNTER`, which has the traffic.
pub fn query_vport_counters(ports: &mut dyn Ports, port: u8) -> Option<PortCountersExtended> {
    super::ReadPpcnt { local_port: port }.run(ports).ok()
}
