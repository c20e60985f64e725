//! What link faults do to MADs, and what captures see of them.

use super::MadLayer;
use super::wire::{Flight, Socket};
use fauxband_link::{Course, Heading, Links, Lot, PortId, Record};
use fauxband_transport::context::Path;
use fauxband_transport::fault::Fault;
use fauxband_transport::headers::Headers;
use fauxband_transport::traffic::Traffic;
use fauxband_wire::ib::{Lid, Pkey, Psn, Qpn};
use fauxband_wire::mad::{Mad, Peer};
use fauxband_wire::memory::ProcessId;
use std::collections::{BTreeMap, HashMap};
use zerocopy::IntoBytes;

const GENERAL_SERVICES_QKEY: u32 = 0x8001_0000;

#[derive(Default)]
pub struct Hazards {
    /// How many MADs each QP has sent while a fault or a capture was in force.
    sent: HashMap<Socket, u32>,
    /// By time of arrival, then in the order of sending.
    delayed: BTreeMap<(u64, u64), Flight>,
    launched: u64,
}

/// A MAD's way so far.
#[derive(Clone, Copy, Default)]
pub struct Passage {
    /// `None` while nothing watches the links.
    lot: Option<Lot>,
    has_left: bool,
    delay: u64,
}

impl Hazards {
    pub fn start(&mut self, links: &Links, from: Socket, to: Qpn) -> Passage {
        let lot = links.is_watched().then(|| {
            let sent = self.sent.entry(from).or_default();
            Lot::new(from, to, 0, std::mem::replace(sent, sent.wrapping_add(1)))
        });
        Passage { lot, ..Passage::default() }
    }

    pub fn next_arrival(&self) -> Option<u64> {
        self.delayed.first_key_value().map(|(&(due, _), _)| due)
    }
}

impl Passage {
    pub fn is_late(&self) -> bool {
        self.delay > 0
    }

    /// As [`Links::send`].
    pub fn by_lid(
        &mut self,
        links: &Links,
        (from, heading): (PortId, &Heading),
        to: &Peer,
        mad: &Mad,
    ) -> Result<PortId, Fault> {
        let Some(lot) = self.lot else {
            let entry = links.send(from, heading, Traffic::of_mad(to.global.is_some()));
            return entry.map_err(|loss| links.explain(loss, to.lid));
        };
        let (dlid, service_level, source_path_bits) = (to.lid, to.service_level, to.path_bits);
        let local = Path { dlid, service_level, source_path_bits, ..Path::default() };
        let path = to.global.map_or(local, |global| Path {
            global: true.into(),
            sgid_index: global.gid_index,
            hop_limit: global.hop_limit,
            traffic_class: global.traffic_class,
            flow_label: global.flow_label,
            dgid: global.gid,
            ..local
        });
        self.take(links, (from, links.course(from, heading, lot), lot), (&path, heading.pkey), mad)
    }

    /// As [`Links::cross`].
    pub fn across(&mut self, links: &Links, exit: PortId, mad: &Mad) -> Result<PortId, Fault> {
        let explain = |loss| links.explain(loss, Lid::PERMISSIVE);
        let Some(lot) = self.lot else {
            return links.cross(exit, Traffic::of_mad(false)).map_err(explain);
        };
        let course = links.course_across(exit, lot).map_err(explain)?;
        let path = Path { dlid: Lid::PERMISSIVE, ..Path::default() };
        self.take(links, (exit, course, lot), (&path, None), mad)
    }

    fn take(
        &mut self,
        links: &Links,
        (from, course, lot): (PortId, Course, Lot),
        (path, pkey): (&Path, Option<Pkey>),
        mad: &Mad,
    ) -> Result<PortId, Fault> {
        let (fate, traffic) = (course.fate_of(lot), Traffic::of_mad(path.global.get()));
        for (tap, is_corrupted) in course.witnesses(fate, !self.has_left) {
            let (qps, length) = ((lot.source, lot.destination), Mad::LENGTH as u32);
            let qkey = if pkey.is_some() { GENERAL_SERVICES_QKEY } else { 0 };
            let (pkey, psn) = (pkey.unwrap_or(Pkey::DEFAULT), Psn::new(lot.number));
            let envelope = links.envelope((from, course.end.ok()), path, qps);
            let record = Record::new(envelope, (length, length), |_| {
                Headers::of_datagram(qps, qkey, pkey, psn)
            });
            links.record(tap, ProcessId::DAEMON, record.corrupted(is_corrupted), mad.as_bytes());
        }
        let time = course.launch(lot, fate, traffic, None).saturating_add(fate.detour);
        (self.delay, self.has_left) = (self.delay.saturating_add(time), true);
        course.count(fate, traffic);
        match course.explain(fate) {
            Some(fault) => Err(fault),
            None => course.end.map_err(|loss| links.explain(loss, path.dlid)),
        }
    }
}

impl MadLayer {
    /// Has a MAD arrive when its way has taken its time.
    pub(super) fn launch(&mut self, mut flight: Flight) {
        match std::mem::take(&mut flight.passage.delay) {
            0 => self.in_flight.push_back(flight),
            delay => {
                let Hazards { delayed, launched, .. } = &mut self.hazards;
                *launched += 1;
                delayed.insert((self.now.saturating_add(delay), *launched), flight);
            }
        }
    }

    pub(super) fn take_arrivals(&mut self) {
        while self.hazards.next_arrival().is_some_and(|due| due <= self.now) {
            self.in_flight.extend(self.hazards.delayed.pop_first().map(|(_, flight)| flight));
        }
    }
}
