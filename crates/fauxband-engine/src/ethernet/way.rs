//! What the switches and cables do with a frame.
//!
//! A switch knows the address of every port that it can reach, and floods frames for all others.

use fauxband_link::{Course, Fate, Heading, Links, Loss, Lot, PortId, Record};
use fauxband_transport::ethernet::FCS_BYTES;
use fauxband_transport::fault::Fault;
use fauxband_transport::traffic::Traffic;
use fauxband_wire::ib::Pkey;
use fauxband_wire::memory::ProcessId;
use fauxband_wire::net::Mac;

pub struct Way<'a> {
    links: &'a Links,
    from: PortId,
    to: Mac,
    lot: Lot,
    /// `None` if it is flooded.
    direct: Option<(Course, Fate)>,
    /// If it is flooded while anything watches the links.
    tree: Option<Course>,
}

fn heading(to: Mac) -> Heading {
    Heading { dlid: to.lid(), service_level: 0, pkey: Some(Pkey::DEFAULT), payload: 0 }
}

impl<'a> Way<'a> {
    /// Nothing is counted yet.
    pub fn find(links: &'a Links, from: PortId, to: Mac, lot: Lot) -> Self {
        let lot = Lot { is_raw: true, ..lot };
        let course = links.course(from, &heading(to), lot);
        let is_direct = match course.end {
            Ok(port) => links.port(port).has_mac(to),
            Err(Loss { port, .. }) => port == from,
        };
        let fate = course.fate_of(lot);
        let tree = (!is_direct && links.is_watched())
            .then(|| links.course_to_group(from, &heading(Mac::MULTICAST), lot));
        Self { links, from, to, lot, direct: is_direct.then_some((course, fate)), tree }
    }

    fn course(&self) -> Option<(&Course, Fate)> {
        let direct = self.direct.as_ref().map(|(course, fate)| (course, *fate));
        direct.or(self.tree.as_ref().map(|tree| (tree, Fate::default())))
    }

    /// When the caps on it have room. A frame is never held back on its way, so its queue waits.
    pub fn opens_at(&self) -> u64 {
        self.course().map_or(0, |(course, _)| course.opens_at(false))
    }

    fn flood(&self, traffic: Traffic) -> Vec<PortId> {
        let lot = self.links.is_watched().then_some(self.lot);
        self.links.flood_unharmed(self.from, &heading(Mac::MULTICAST), traffic, lot)
    }

    /// The adapters' ports that see it, the sender's own first.
    pub fn ports(&self) -> Vec<PortId> {
        let Some((course, fate)) = &self.direct else { return self.flood(Traffic::default()) };
        let end = course.end.ok().filter(|&end| end != self.from && !fate.is_harmed());
        [self.from].into_iter().chain(end).collect()
    }

    pub fn loss(&self) -> Option<Fault> {
        let (course, fate) = self.direct.as_ref()?;
        course.explain(*fate).or_else(|| Some(self.links.explain(course.end.err()?, self.to.lid())))
    }

    /// Moves the counters, and shows it to the captures.
    pub fn leave_traces(&self, me: ProcessId, frame: &[u8], now: u64) {
        let traffic = Traffic { packets: 1, words: (frame.len() + FCS_BYTES).div_ceil(4) as u64 };
        match &self.direct {
            Some((course, fate)) => course.count(*fate, traffic),
            None => _ = self.flood(traffic),
        }
        let Some((course, fate)) = self.course() else { return };
        course.launch(self.lot, fate, traffic, Some(now));
        for (tap, is_corrupted) in course.witnesses(fate, true) {
            let record = Record::of_frame(frame.len() as u32).corrupted(is_corrupted);
            self.links.record(tap, me, record, frame);
        }
    }
}
