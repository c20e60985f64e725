//! What the faults on a packet's way do to it, and which captures see it.
//!
//! A packet's fate is a hash of the fault's seed, the cable and the packet's place in its flow. So
//! it can be asked for any number of times, in any process, and the next run gives the same.

use crate::impairment::bits;
use crate::{Counter, Heading, Links, Loss, MAX_TAPS, Owner, PortId, Rule, RuleKind};
use fauxband_transport::fault::Fault;
use fauxband_transport::traffic::Traffic;
use fauxband_wire::ib::Qpn;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

// In nanoseconds.
/// How far ahead a capped cable takes packets. It is what keeps the cable busy while their sender
/// sleeps, and what others' packets may have to wait.
const BACKLOG: u64 = 4_000_000;
/// The longest that one run of packets takes on a capped cable.
const QUANTUM: u64 = 1_000_000;
const SECOND: u128 = 1_000_000_000;

/// Which packet it is.
#[derive(Clone, Copy, Debug, Default)]
pub struct Lot {
    pub source: Qpn,
    pub destination: Qpn,
    /// Tells flows apart, and the times that one sends the same packet.
    pub flow: u64,
    /// Its place in its flow.
    pub number: u32,
    /// A raw Ethernet frame has no ICRC, and cannot be held back.
    pub is_raw: bool,
}

/// SplitMix64's finaliser.
fn mix(mut value: u64) -> u64 {
    value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

fn hash(parts: impl IntoIterator<Item = u64>) -> u64 {
    parts.into_iter().fold(0, |all, part| mix(all.wrapping_add(0x9e37_79b9_7f4a_7c15) ^ part))
}

impl Lot {
    pub fn new(from: (PortId, Qpn), destination: Qpn, round: u64, number: u32) -> Self {
        let flow = hash([from.0.into(), from.1.0.into(), round]);
        Self { source: from.1, destination, flow, number, is_raw: false }
    }

    pub fn plus(self, packets: u32) -> Self {
        Self { number: self.number.wrapping_add(packets), ..self }
    }

    /// That of the answer to it.
    pub fn turned(self) -> Self {
        Self { source: self.destination, destination: self.source, flow: !self.flow, ..self }
    }
}

/// A rule, where a packet meets it.
#[derive(Clone, Copy)]
struct Hazard {
    hop: usize,
    index: usize,
    rule: Rule,
    dice: u64,
    /// Of a cap: this direction, and the other.
    free_at: [&'static AtomicU64; 2],
}

impl Hazard {
    /// From 0 up to, and not including, 1.
    fn roll(&self, lot: Lot) -> f64 {
        (hash([self.dice ^ lot.flow, lot.number.into()]) >> 11) as f64 / (1_u64 << 53) as f64
    }

    fn hits(&self, lot: Lot) -> bool {
        self.roll(lot) < self.rule.rate
    }

    fn time_for(&self, traffic: Traffic) -> u64 {
        let bits = u128::from(traffic.words) * 32;
        (bits * SECOND).div_ceil(self.rule.bits_per_second.max(1).into()) as u64
    }
}

/// What becomes of a packet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fate {
    /// The hazard that loses or corrupts it.
    harm: Option<usize>,
    /// A bit for each rule that has it overtaken.
    overtaken_by: u64,
    /// For how long they hold it back.
    pub detour: u64,
}

impl Fate {
    pub fn is_harmed(&self) -> bool {
        self.harm.is_some()
    }
}

pub struct Course {
    links: Links,
    /// The ports at which it enters and leaves each cable.
    cables: Vec<(PortId, PortId)>,
    hazards: Vec<Hazard>,
    is_raw: bool,
    /// Where it would end with no faults.
    pub end: Result<PortId, Loss>,
}

impl Links {
    pub fn course(&self, from: PortId, heading: &Heading, lot: Lot) -> Course {
        let route = self.trace(from, heading);
        Course::new(self, self.crossings(&route.hops).collect(), route.end, lot)
    }

    /// That of an SMP which follows a directed route out of `exit`.
    pub fn course_across(&self, exit: PortId, lot: Lot) -> Result<Course, Loss> {
        let entry = self.cross(exit, Traffic::default())?;
        Ok(Course::new(self, vec![(exit, entry)], Ok(entry), lot))
    }

    /// That of a multicast packet. It reaches all members at once, so each rule holds it back once.
    /// Loss and corruption are for [`Self::flood_unharmed`].
    pub fn course_to_group(&self, from: PortId, heading: &Heading, lot: Lot) -> Course {
        let mut cables = Vec::new();
        self.flood_where(from, heading, Traffic::default(), &mut |exit, entry| {
            cables.push((exit, entry));
            true
        });
        let (mut course, mut met) = (Course::new(self, cables, Ok(from), lot), 0_u64);
        course.hazards.retain(|hazard| {
            let is_new = met >> hazard.index & 1 == 0;
            met |= 1 << hazard.index;
            is_new && !matches!(hazard.rule.kind.get(), RuleKind::Loss | RuleKind::Corruption)
        });
        course
    }

    /// As [`Self::flood`], but a copy that a fault harms goes no further.
    pub fn flood_unharmed(
        &self,
        from: PortId,
        heading: &Heading,
        traffic: Traffic,
        lot: Option<Lot>,
    ) -> Vec<PortId> {
        let Some(lot) = lot else { return self.flood(from, heading, traffic) };
        self.flood_where(from, heading, traffic, &mut |exit, entry| {
            let course = Course::new(self, vec![(exit, entry)], Ok(entry), lot);
            let fate = course.fate_of(lot);
            if fate.is_harmed() {
                course.count(fate, traffic);
            }
            !fate.is_harmed()
        })
    }
}

impl Course {
    fn new(
        links: &Links,
        cables: Vec<(PortId, PortId)>,
        end: Result<PortId, Loss>,
        lot: Lot,
    ) -> Self {
        let mut hazards: Vec<Hazard> = Vec::new();
        for (hop, &(exit, entry)) in cables.iter().enumerate() {
            let ends = [exit, entry].map(|port| &links.cable_ends[port as usize]);
            let [at_exit, at_entry] = ends.map(|end| end.rules.load(Acquire));
            for index in bits(at_exit | at_entry) {
                let slot = &links.rules[index];
                let Some(rule) = slot.rule.read() else { continue };
                if lot.is_raw && matches!(rule.kind.get(), RuleKind::Delay | RuleKind::Reordering) {
                    continue;
                }
                // A switch has no QPs of its own, so there either end's will do.
                let names = |named: u64, port: PortId, own: Qpn, other: Qpn| {
                    let is_switch = matches!(links.port(port).owner(), Owner::Switch(_));
                    named >> index & 1 != 0 && (rule.qp == own || (is_switch && rule.qp == other))
                };
                if rule.is_aimed.get()
                    && !names(at_exit, exit, lot.source, lot.destination)
                    && !names(at_entry, entry, lot.destination, lot.source)
                {
                    continue;
                }
                let way = usize::from(at_exit >> index & 1 == 0);
                let free_at = match rule.is_aimed.get() {
                    true => [&slot.free_at[way], &slot.free_at[1 - way]],
                    false => ends.map(|end| &end.free_at),
                };
                let dice = hash([rule.seed, rule.kind.get() as u64, exit.into()]);
                let hazard = Hazard { hop, index, rule, dice, free_at };
                // Of two caps on one queue, only the lower counts.
                let shares_queue = |other: &&mut Hazard| {
                    [rule.kind, other.rule.kind] == [RuleKind::Cap; 2]
                        && std::ptr::eq(other.free_at[0], free_at[0])
                };
                match hazards.iter_mut().find(shares_queue) {
                    Some(cap) if cap.rule.bits_per_second > rule.bits_per_second => *cap = hazard,
                    Some(_) => {}
                    None => hazards.push(hazard),
                }
            }
        }
        Self { links: *links, cables, hazards, is_raw: lot.is_raw, end }
    }

    pub fn fate_of(&self, lot: Lot) -> Fate {
        let mut fate = Fate::default();
        for (at, hazard) in self.hazards.iter().enumerate() {
            match hazard.rule.kind.get() {
                RuleKind::Loss | RuleKind::Corruption if hazard.hits(lot) => {
                    return Fate { harm: Some(at), ..Fate::default() };
                }
                RuleKind::Reordering if hazard.hits(lot) => {
                    fate.overtaken_by |= 1 << hazard.index;
                    fate.detour = fate.detour.saturating_add(hazard.rule.delay);
                }
                _ => {}
            }
        }
        fate
    }

    fn caps(&self) -> impl Iterator<Item = &Hazard> {
        self.hazards.iter().filter(|hazard| hazard.rule.kind == RuleKind::Cap)
    }

    /// The fate of the first of `packets` that have `bytes` each, and how many can go with it.
    pub fn run_from(&self, lot: Lot, packets: u32, bytes: u32) -> (Fate, u32) {
        if self.hazards.is_empty() {
            return (Fate::default(), packets);
        }
        let one = Traffic { packets: 1, words: (bytes / 4).into() };
        let fitting = self.caps().map(|cap| (QUANTUM / cap.time_for(one).max(1)).max(1) as u32);
        let (fate, most) = (self.fate_of(lot), fitting.fold(packets, u32::min));
        (fate, (1..most).find(|&later| self.fate_of(lot.plus(later)) != fate).unwrap_or(most))
    }

    /// When its caps will have room for a packet, and with `both_ways` for the answer too.
    pub fn opens_at(&self, both_ways: bool) -> u64 {
        let queues =
            self.caps().flat_map(|cap| cap.free_at.iter().take(1 + usize::from(both_ways)));
        queues.map(|free_at| free_at.load(Relaxed).saturating_sub(BACKLOG)).max().unwrap_or(0)
    }

    /// Whether it can take any time at all, apart from a detour.
    pub fn is_slow(&self) -> bool {
        self.hazards.iter().any(|it| matches!(it.rule.kind.get(), RuleKind::Delay | RuleKind::Cap))
    }

    /// Sends packets, and returns how long they take, without their detour. With the time, they
    /// take their place in the caps' queues. With `None` they go ahead, as small and urgent ones do.
    pub fn launch(&self, lot: Lot, fate: Fate, traffic: Traffic, now: Option<u64>) -> u64 {
        let (mut queueing, mut delay) = (0, 0_u64);
        let last_hop = fate.harm.map_or(usize::MAX, |at| self.hazards[at].hop);
        for hazard in self.hazards.iter().filter(|hazard| hazard.hop <= last_hop) {
            match hazard.rule.kind.get() {
                RuleKind::Cap => {
                    let own = hazard.time_for(traffic);
                    let wait = now.map_or(0, |now| {
                        let queue = |free_at: u64| Some(free_at.max(now).saturating_add(own));
                        let before = hazard.free_at[0].fetch_update(Relaxed, Relaxed, queue);
                        before.unwrap_or(0).saturating_sub(now)
                    });
                    queueing = queueing.max(wait.saturating_add(own));
                }
                RuleKind::Delay => {
                    let jitter = (hazard.roll(lot) * hazard.rule.jitter as f64) as u64;
                    delay = delay.saturating_add(hazard.rule.delay).saturating_add(jitter);
                }
                _ => continue,
            }
            self.links.rules[hazard.index].hits.fetch_add(traffic.packets, Relaxed);
        }
        for index in bits(fate.overtaken_by) {
            self.links.rules[index].hits.fetch_add(traffic.packets, Relaxed);
        }
        queueing.saturating_add(delay)
    }

    /// The hop at which it is harmed, and whether it goes on from there, corrupted.
    fn harm(&self, fate: Fate) -> Option<(usize, bool)> {
        let hazard = &self.hazards[fate.harm?];
        Some((hazard.hop, hazard.rule.kind == RuleKind::Corruption))
    }

    /// Moves the ports' counters. A port that finds a bad CRC has begun to pass the packet on, so
    /// it marks it, and only the adapter at the end drops it (7.5.2).
    pub fn count(&self, fate: Fate, traffic: Traffic) {
        let (links, packets) = (&self.links, traffic.packets);
        if let Some(at) = fate.harm {
            links.rules[self.hazards[at].index].hits.fetch_add(packets, Relaxed);
        }
        let harm = self.harm(fate);
        for (hop, &(exit, entry)) in self.cables.iter().enumerate() {
            let (exit, entry) = (links.port(exit), links.port(entry));
            match harm {
                Some((at, false)) if at == hop => {
                    return exit.count(Counter::TransmitDiscards, packets);
                }
                Some((at, true)) if at == hop => {
                    entry.count(Counter::SymbolErrors, packets);
                    entry.count(Counter::ReceiveErrors, packets);
                }
                Some((at, true)) if at < hop => entry.count(Counter::RemotePhysicalErrors, packets),
                _ => {}
            }
            exit.count_transmitted(traffic);
            entry.count_received(traffic);
        }
        match self.end {
            Ok(end) if harm.is_some() && !self.is_raw => {
                links.port(end).count(Counter::IcrcErrors, packets)
            }
            Ok(_) => {}
            Err(loss) => links.count_loss(loss, packets),
        }
    }

    /// Why a packet with this fate does not arrive.
    pub fn explain(&self, fate: Fate) -> Option<Fault> {
        let Hazard { hop, index, rule, .. } = self.hazards[fate.harm?];
        let (exit, entry) = self.cables[hop];
        let is_at_exit = self.links.cable_ends[exit as usize].rules.load(Relaxed) >> index & 1 != 0;
        let port = self.links.port(if is_at_exit { exit } else { entry });
        let corrupted = rule.kind == RuleKind::Corruption;
        Some(Fault::Impaired {
            id: rule.id,
            node: port.node_guid(),
            port: port.number(),
            corrupted,
        })
    }

    /// The taps that see it, each with whether it is corrupted there. One that is on the whole
    /// fabric sees a packet once, if it `starts` here.
    pub fn witnesses(&self, fate: Fate, starts: bool) -> impl Iterator<Item = (usize, bool)> {
        let (shared, harm) = (self.links.shared, self.harm(fate));
        bits(shared.taps.load(Acquire).into()).take_while(|&tap| tap < MAX_TAPS).filter_map(
            move |tap| {
                if shared.taps_everywhere.load(Relaxed) >> tap & 1 != 0 {
                    return starts.then_some((tap, harm.is_some_and(|(_, corrupted)| corrupted)));
                }
                let is_tapped = |port: PortId| {
                    self.links.cable_ends[port as usize].taps.load(Relaxed) >> tap & 1
                };
                let hop =
                    self.cables.iter().position(|&(a, b)| is_tapped(a) | is_tapped(b) != 0)?;
                match harm {
                    Some((at, corrupted)) if at <= hop => corrupted.then_some((tap, true)),
                    _ => Some((tap, false)),
                }
            },
        )
    }
}
