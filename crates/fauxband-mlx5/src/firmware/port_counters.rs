//! The PPCNT register: a port's counters, by groups.

use super::{failed, opcode};
use fauxband_transport::adapter::{Cause, Outcome, Ports};
use fauxband_wire::mad::performance::{PortCounters, PortCountersExtended};

/// What the register holds for one value of `grp`.
pub trait CounterGroup: Sized {
    /// `None` for a port that is another function's.
    fn read(ports: &mut dyn Ports, port: u8) -> Option<Self>;
}

/// `ACCESS_REG`, reading PPCNT.
pub struct ReadPpcnt {
    pub local_port: u8,
}

impl ReadPpcnt {
    pub fn run<G: CounterGroup>(self, ports: &mut dyn Ports) -> Outcome<G> {
        let exists = (1..=ports.count()).contains(&self.local_port);
        let cause = Cause::BadValue { what: "PPCNT's local_port", value: self.local_port.into() };
        let group = exists.then(|| G::read(ports, self.local_port)).flatten();
        group.ok_or_else(|| failed(opcode::ACCESS_REG, cause))
    }
}

/// The InfiniBand group, 0x20, which has the errors and no traffic.
impl CounterGroup for PortCounters {
    fn read(ports: &mut dyn Ports, port: u8) -> Option<Self> {
        Some(Self {
            port: 0,
            transmitted_words: 0,
            received_words: 0,
            transmitted_packets: 0,
            received_packets: 0,
            ..ports.counters(port)?.0
        })
    }
}

/// The extended InfiniBand group, 0x21, which has the traffic.
impl CounterGroup for PortCountersExtended {
    fn read(ports: &mut dyn Ports, port: u8) -> Option<Self> {
        Some(Self { port: 0, ..ports.counters(port)?.1 })
    }
}

/// The extended Ethernet group, 0x5, which a port of either link layer has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EthernetExtended {
    pub rx_icrc_encapsulated: u64,
}

impl CounterGroup for EthernetExtended {
    fn read(ports: &mut dyn Ports, port: u8) -> Option<Self> {
        Some(Self { rx_icrc_encapsulated: ports.icrc_errors(port) })
    }
}
