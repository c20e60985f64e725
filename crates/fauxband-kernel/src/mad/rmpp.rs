//! The reliable multi-packet protocol (13.6): long messages cut into segments, and put together.

use super::sends::SendKey;
use super::wire::Socket;
use super::{AgentId, Devices, MadLayer, Timer};
use fauxband_wire::ib::Lid;
use fauxband_wire::mad::{Mad, Peer, Segment, class, method};
use std::collections::hash_map::Entry;
use zerocopy::IntoBytes;

pub const MAX_MESSAGE_BYTES: usize = 64 << 20;
/// These three are Linux's.
const WINDOW: u32 = 64;
const RECEIVE_TIME: u64 = 40_000_000_000;
/// A message is remembered so long, in case its last ACK was lost.
const LINGER_TIME: u64 = 10_000_000_000;

/// Why a transfer is ended (table 121).
mod reason {
    pub const NO_RESOURCES: u8 = 1;
    pub const BAD_SEGMENT: u8 = 120;
    pub const BAD_TYPE: u8 = 121;
    pub const WINDOW_TOO_SMALL: u8 = 122;
    pub const SEGMENT_TOO_BIG: u8 = 123;
    pub const BAD_STATUS: u8 = 124;
    pub const BAD_VERSION: u8 = 125;
}

/// How much of each segment is headers, and how much is data.
fn division(class: u8) -> (usize, usize) {
    let headers = class::rmpp_headers(class).unwrap_or(Segment::HEADERS);
    (headers, Mad::LENGTH - headers)
}

/// A sender's progress. Segments count from 1.
pub struct Window {
    count: u32,
    sent: u32,
    acknowledged: u32,
    /// The last that may be sent.
    end: u32,
}

impl Window {
    pub fn new(message: &[u8]) -> Self {
        let (headers, room) = division(Mad::starting(message).header.class);
        let count = (message.len() - headers).div_ceil(room).max(1) as u32;
        Self { count, sent: 0, acknowledged: 0, end: 1 }
    }

    pub fn is_acknowledged(&self) -> bool {
        self.acknowledged == self.count
    }

    pub fn rewind(&mut self) {
        self.sent = self.acknowledged;
    }

    /// Lengths count each segment's class header too.
    pub fn next_segment(&mut self, message: &[u8]) -> Option<Mad> {
        let number = Some(self.sent + 1).filter(|&next| next <= self.end.min(self.count))?;
        let (headers, room) = division(Mad::starting(message).header.class);
        let (mut mad, all_data) = (Mad::starting(&message[..headers]), &message[headers..]);
        let data = all_data.chunks(room).nth(self.sent as usize).unwrap_or_default();
        mad.as_mut_bytes()[headers..][..data.len()].copy_from_slice(data);
        let (segment, class_header) = (mad.segment_mut(), headers - Segment::HEADERS);
        segment.number = number.into();
        if number == 1 {
            segment.flags |= Segment::FIRST;
            segment.length = ((self.count as usize * class_header + all_data.len()) as u32).into();
        }
        if number == self.count {
            segment.flags |= Segment::LAST;
            segment.length = ((class_header + data.len()) as u32).into();
        }
        self.sent = number;
        Some(mad)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ReceiveKey {
    pub agent: AgentId,
    sender: Lid,
    transaction: u64,
    class: u8,
    method: u8,
}

#[derive(Default)]
pub struct Reassembly {
    message: Vec<u8>,
    /// Segments that come out of order are dropped, and sent again.
    received: u32,
    window_end: u32,
    is_complete: bool,
    deadline: u64,
}

/// An ACK, a STOP or an ABORT for the transfer that `about` is of.
fn control(about: &Mad, kind: u8, status: u8, number: u32, window_end: u32) -> Mad {
    let mut mad = Mad::starting(&about.as_bytes()[..division(about.header.class).0]);
    let segment = mad.segment_mut();
    segment.header.method ^= method::RESPONSE;
    (segment.version, segment.kind, segment.flags) = (Segment::VERSION, kind, Segment::ACTIVE);
    (segment.status, segment.number, segment.length) = (status, number.into(), window_end.into());
    mad
}

impl MadLayer {
    pub(super) fn receive_segment(
        &mut self,
        devices: &mut dyn Devices,
        (agent, socket): (AgentId, Socket),
        from: &Peer,
        mad: &Mad,
    ) {
        let (segment, sent) = (mad.segment(), SendKey::answered_by(agent, &mad.header, from.lid));
        let answer = match segment.kind {
            Segment::STOP | Segment::ABORT => {
                return self.abort(sent, "its receiver ended the RMPP transfer");
            }
            _ if segment.version != Segment::VERSION => Err(reason::BAD_VERSION),
            _ if segment.status != 0 => Err(reason::BAD_STATUS),
            Segment::DATA => self.take_data(agent, from, mad),
            Segment::ACK => self.take_ack(devices, sent, mad),
            _ => Err(reason::BAD_TYPE),
        };
        let answer = answer.unwrap_or_else(|reason| {
            self.abort(sent, "its receiver broke the rules of RMPP");
            let kind = if reason == reason::NO_RESOURCES { Segment::STOP } else { Segment::ABORT };
            Some(control(mad, kind, reason, 0, 0))
        });
        if let Some(answer) = answer {
            self.transmit(devices, socket, from, answer, None);
        }
    }

    /// Returns the ACK, if one is due.
    fn take_data(&mut self, agent: AgentId, from: &Peer, mad: &Mad) -> Result<Option<Mad>, u8> {
        let (segment, header, number) = (mad.segment(), &mad.header, mad.segment().number.get());
        if (number == 1) != (segment.flags & Segment::FIRST != 0) {
            return Err(reason::BAD_SEGMENT);
        }
        let (transaction, class, method) = (header.transaction.get(), header.class, header.method);
        let key = ReceiveKey { agent, sender: from.lid, transaction, class, method };
        let request = SendKey::answered_by(agent, header, from.lid);
        let is_awaited = header.is_response() && self.pending.contains_key(&request);
        let is_wanted = is_awaited || !header.is_response();
        let state = match self.receiving.entry(key) {
            // Its sender may have missed the last ACK.
            Entry::Occupied(known) if is_wanted || known.get().is_complete => known.into_mut(),
            Entry::Vacant(new) if is_wanted && number == 1 => new.insert(Reassembly::default()),
            _ => return Ok(None),
        };
        // The request was made again, and this is another response to it.
        if is_awaited && number == 1 && (state.is_complete || state.received > 1) {
            *state = Reassembly { deadline: state.deadline, ..Reassembly::default() };
        }
        let ack =
            |state: &Reassembly| control(mad, Segment::ACK, 0, state.received, state.window_end);
        if state.is_complete || number != state.received + 1 {
            return Ok((number <= state.received).then(|| ack(state)));
        } else if state.message.len() > MAX_MESSAGE_BYTES {
            return Err(reason::NO_RESOURCES);
        }

        let (headers, room) = division(class);
        state.is_complete = segment.flags & Segment::LAST != 0;
        let padding = Segment::PAYLOAD.checked_sub(segment.length.get() as usize);
        let padding = padding.filter(|_| state.is_complete).unwrap_or(0).min(room);
        let start = if number == 1 { 0 } else { headers };
        state.message.extend_from_slice(&mad.as_bytes()[start..Mad::LENGTH - padding]);
        state.received = number;
        if number == 1 || state.is_complete {
            self.timers.remove(&(state.deadline, Timer::Receive(key)));
            state.deadline = self.now + if state.is_complete { LINGER_TIME } else { RECEIVE_TIME };
            self.timers.insert((state.deadline, Timer::Receive(key)));
        }
        if number >= state.window_end {
            state.window_end = number + WINDOW;
        } else if !state.is_complete {
            return Ok(None);
        }
        let ack = ack(state);
        if state.is_complete {
            let message = std::mem::take(&mut state.message);
            self.hand_over(agent, *from, mad, message);
        }
        Ok(Some(ack))
    }

    /// Returns the ACK that turns a transfer round, if a response is to follow.
    fn take_ack(
        &mut self,
        devices: &mut dyn Devices,
        key: SendKey,
        ack: &Mad,
    ) -> Result<Option<Mad>, u8> {
        let (number, end) = (ack.segment().number.get(), ack.segment().length.get());
        if end < number {
            return Err(reason::WINDOW_TOO_SMALL);
        }
        let Some(pending) = self.pending.get_mut(&key) else { return Ok(None) };
        let Some(window) = pending.window.as_mut().filter(|it| !it.is_acknowledged()) else {
            return Ok(None);
        };
        if number > window.end.min(window.count) {
            return Err(reason::SEGMENT_TOO_BIG);
        } else if number < window.acknowledged
            || (number == window.acknowledged && end <= window.end)
        {
            return Ok(None);
        }
        pending.retries_left = pending.send.retries;
        (window.acknowledged, window.end) = (number, end.max(window.end));
        window.sent = window.sent.max(number);
        let is_done = window.is_acknowledged();
        if is_done && pending.send.timeout_ms == 0 {
            self.complete(key);
            return Ok(None);
        }
        self.send_pending(devices, key);
        Ok(is_done.then(|| control(ack, Segment::ACK, 0, 0, 1)))
    }
}
