//! A QP's packets that are on their way over a slow link, and the answers to them. They wait in
//! the sender's process, each with a copy of its payload.

use fauxband_link::Lot;
use fauxband_transport::context::{Path, Slot};
use fauxband_transport::packet::{Reply, Request};
use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// With more than this on its way, a sender waits, as it does for a link's credits.
const MOST_BYTES: usize = 16 << 20;

pub enum Packet {
    Request(Path, Request, Lot),
    /// The extent of a read's data is in `Flight::payload`.
    Reply(Reply),
}

pub struct Flight {
    pub packet: Packet,
    pub payload: Vec<u8>,
    /// Whether those after it may overtake it.
    pub is_astray: bool,
}

#[derive(Clone, Copy)]
pub enum Direction {
    Outward,
    Homeward,
}

impl Flight {
    fn direction(&self) -> usize {
        match self.packet {
            Packet::Request(..) => Direction::Outward as usize,
            Packet::Reply(_) => Direction::Homeward as usize,
        }
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.payload.len()
    }
}

#[derive(Default)]
pub struct Line {
    /// By time of arrival, then in the order of sending.
    flights: BTreeMap<(u64, u64), Flight>,
    launched: u64,
    bytes: usize,
    /// By direction, how many are in order, and when the last of them arrives.
    queues: [(usize, u64); 2],
}

impl Line {
    pub fn is_empty(&self) -> bool {
        self.flights.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= MOST_BYTES
    }

    /// Whether a packet that is sent now has to stay behind others.
    pub fn has_queue(&self, direction: Direction) -> bool {
        self.queues[direction as usize].0 > 0
    }

    pub fn next_arrival(&self) -> Option<u64> {
        self.flights.first_key_value().map(|(&(due, _), _)| due)
    }

    pub fn last_arrival(&self) -> Option<u64> {
        self.flights.last_key_value().map(|(&(due, _), _)| due)
    }

    pub fn push(&mut self, mut due: u64, flight: Flight) {
        if !flight.is_astray {
            let (count, last) = &mut self.queues[flight.direction()];
            due = if *count > 0 { due.max(*last) } else { due };
            (*count, *last) = (*count + 1, due);
        }
        (self.launched, self.bytes) = (self.launched + 1, self.bytes + flight.size());
        self.flights.insert((due, self.launched), flight);
    }

    /// The first that is due, with the time at which it was.
    pub fn pop(&mut self, now: u64) -> Option<(u64, Flight)> {
        let first = self.flights.first_entry().filter(|entry| entry.key().0 <= now)?;
        let ((due, _), flight) = first.remove_entry();
        self.bytes -= flight.size();
        self.queues[flight.direction()].0 -= usize::from(!flight.is_astray);
        Some((due, flight))
    }

    /// Undoes the last [`Self::pop`].
    pub fn put_back(&mut self, due: u64, flight: Flight) {
        self.bytes += flight.size();
        self.queues[flight.direction()].0 += usize::from(!flight.is_astray);
        self.flights.insert((due, 0), flight);
    }
}

/// Those of a process's QPs that nobody is serving just now.
#[derive(Default)]
pub struct Lines {
    parked: Mutex<BTreeMap<Slot, Line>>,
    /// When the last packet of each UC or UD QP arrives.
    unreliable: Mutex<BTreeMap<Slot, u64>>,
}

impl Lines {
    fn all(&self) -> MutexGuard<'_, BTreeMap<Slot, Line>> {
        self.parked.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn unreliable(&self) -> MutexGuard<'_, BTreeMap<Slot, u64>> {
        self.unreliable.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn take(&self, qp: Slot) -> Line {
        self.all().remove(&qp).unwrap_or_default()
    }

    pub fn put(&self, qp: Slot, line: Line) {
        self.all().insert(qp, line);
    }

    /// Nothing announces that a QP has been reset or destroyed, so this looks now and then.
    pub fn sweep(&self, still_sends: impl Fn(Slot) -> bool) {
        let mut all = self.all();
        if all.len().is_power_of_two() {
            all.retain(|&qp, _| still_sends(qp));
        }
    }
}
