//! A link that loses, repeats and reorders packets.

use crate::packet::{Reply, Request};
use proptest::prelude::*;
use std::cell::Cell;
use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, Default)]
pub struct Weather {
    pub dice: u64,
    /// With none, a request is answered before `transmit` returns.
    pub latency: u64,
    /// Whether a packet may stand for several of the MTU's size.
    pub large_segments: bool,
    /// These four are chances in a hundred.
    pub loss: u64,
    pub duplication: u64,
    pub reordering: u64,
    pub busy: u64,
    /// After so many losses, duplicates and reorderings, the link is healthy.
    pub most_mishaps: u32,
}

pub fn weather(most_mishaps: u32) -> impl Strategy<Value = Weather> {
    let chance = || prop_oneof![Just(0), 0..30_u64];
    let link = (any::<u64>(), prop_oneof![Just(0), 1..2000_u64], any::<bool>());
    (link, [chance(), chance(), chance(), chance()]).prop_map(
        move |((dice, latency, large_segments), [loss, duplication, reordering, busy])| Weather {
            dice,
            latency,
            large_segments,
            loss,
            duplication,
            reordering,
            busy,
            most_mishaps,
        },
    )
}

#[derive(Clone)]
pub enum Packet {
    Request(Request, Vec<u8>),
    Reply(Reply),
}

#[derive(Default)]
pub struct Link {
    pub weather: Weather,
    pub now: u64,
    rolls: Cell<u64>,
    /// By time of arrival, then in the order of sending.
    flying: BTreeMap<(u64, u64), Packet>,
    launched: u64,
}

impl Link {
    /// Longer than the ACK timeout of the tests, so that packets meet their own retransmissions.
    const LONGEST_DETOUR: u64 = 50_000;

    fn roll(&self, sides: u64) -> u64 {
        self.rolls.set(self.rolls.get() + 1);
        let mix = |value: u64| (value ^ value >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (mix(mix(self.weather.dice.wrapping_add(self.rolls.get()))) >> 24) % sides
    }

    pub fn is_busy(&self) -> bool {
        self.roll(100) < self.weather.busy
    }

    fn mishap(&mut self, chance: u64) -> bool {
        let happens = self.weather.most_mishaps > 0 && self.roll(100) < chance;
        self.weather.most_mishaps -= u32::from(happens);
        happens
    }

    fn launch(&mut self, packet: Packet, detour: bool) {
        let extra = if detour { self.roll(Self::LONGEST_DETOUR) } else { 0 };
        self.launched += 1;
        self.flying.insert((self.now + self.weather.latency + extra, self.launched), packet);
    }

    /// Returns whether the packet arrives at once, which is for the caller to bring about.
    pub fn carry(&mut self, packet: Packet) -> bool {
        if self.mishap(self.weather.duplication) {
            self.launch(packet.clone(), true);
        }
        if self.mishap(self.weather.loss) {
            return false;
        }
        let detour = self.mishap(self.weather.reordering);
        let at_once = !detour && self.weather.latency == 0;
        if !at_once {
            self.launch(packet, detour);
        }
        at_once
    }

    /// Moves the clock to the next arrival, unless `deadline` comes first.
    pub fn next_arrival(&mut self, deadline: Option<u64>) -> Option<Packet> {
        let next = self.flying.first_entry()?;
        let (time, _) = *next.key();
        deadline.is_none_or(|deadline| time <= deadline).then(|| {
            self.now = time;
            next.remove()
        })
    }
}
