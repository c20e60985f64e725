//! A query's components, and the table that answers it (15.4.4).

use fauxband_wire::bits::Field;
use fauxband_wire::ib::Lid;
use fauxband_wire::mad::Status;
use fauxband_wire::mad::administration::{NO_RESOURCES, RATES, selector};

pub const MAX_TABLE_BYTES: usize = 60 << 20;
/// A record fits in one MAD.
const MAX_RECORD_BYTES: usize = 200;

#[derive(Clone, Copy)]
pub struct Query<'a> {
    pub method: u8,
    pub attribute: u16,
    pub modifier: u32,
    pub components: u64,
    /// It has an SM_Key. There is none to compare it with, so any will do.
    pub is_trusted: bool,
    pub sender: Lid,
    pub record: &'a [u8],
}

impl Query<'_> {
    pub fn has(&self, component: u8) -> bool {
        self.components >> component & 1 != 0
    }

    pub fn without(self, components: &[u8]) -> Self {
        let bits = components.iter().fold(0, |bits, component| bits | 1 << component);
        Self { components: self.components & !bits, ..self }
    }

    pub fn template<T: Field>(&self) -> T {
        T::decode(self.record)
    }

    pub fn matcher<T: Field>(&self) -> impl Fn(&T) -> bool {
        let mut widths = Vec::new();
        T::components(T::BITS, &mut widths);
        self.matcher_by(widths)
    }

    /// Whether a record equals the template in the components that were asked for.
    pub fn matcher_by<T: Field>(&self, widths: Vec<usize>) -> impl Fn(&T) -> bool {
        let (mut mask, mut at) = ([0_u8; MAX_RECORD_BYTES], 0);
        for (component, width) in (0..u64::BITS as u8).zip(widths) {
            for bit in (at..at + width).filter(|_| self.has(component)) {
                mask[bit / 8] |= 0x80 >> (bit % 8);
            }
            at += width;
        }
        move |record| {
            let mut bytes = [0; MAX_RECORD_BYTES];
            record.encode(&mut bytes);
            let pairs = bytes.iter().zip(self.record).zip(mask).take(T::BITS / 8);
            pairs.fold(0, |differs, ((own, asked), mask)| differs | (own ^ asked) & mask) == 0
        }
    }

    pub fn select<T: Field>(&self, records: impl Iterator<Item = T>) -> Result<Table, Status> {
        Table::of(records.filter(self.matcher()))
    }

    /// The bound that it puts on the component after `selector_component`.
    pub fn bound(&self, selector_component: u8, selector: u8, value: u8) -> Bound {
        match (self.has(selector_component), self.has(selector_component + 1)) {
            (true, true) => Bound { selector, value },
            (false, true) => Bound { selector: selector::EXACTLY, value },
            (_, false) => Bound { selector: selector::BEST, value },
        }
    }
}

/// What is asked of an MTU, a rate or a lifetime.
#[derive(Clone, Copy)]
pub struct Bound {
    selector: u8,
    value: u8,
}

/// The size that a rate's code stands for.
pub fn rate_size(code: u8) -> u32 {
    RATES.iter().find(|rate| rate.0 == code).map_or(0, |rate| rate.1)
}

impl Bound {
    pub fn admits(self, code: u8, size: fn(u8) -> u32) -> bool {
        match self.selector {
            selector::MORE => size(code) > size(self.value),
            selector::LESS => size(code) < size(self.value),
            selector::EXACTLY => size(code) == size(self.value),
            _ => true,
        }
    }

    /// The largest code that it admits, of those up to `most`.
    pub fn best_mtu(self, most: u8) -> Option<u8> {
        (1..=most).rfind(|&code| self.admits(code, u32::from))
    }

    pub fn best_rate(self, most_tenths: u32) -> Option<u8> {
        let possible = RATES.iter().filter(|rate| rate.1 <= most_tenths);
        possible.map(|rate| rate.0).rfind(|&code| self.admits(code, rate_size))
    }
}

pub struct Table {
    pub bytes: Vec<u8>,
    stride: usize,
}

impl Table {
    pub fn of<T: Field>(records: impl IntoIterator<Item = T>) -> Result<Self, Status> {
        let (mut bytes, stride) = (Vec::new(), (T::BITS / 8).next_multiple_of(8));
        for record in records {
            let start = bytes.len();
            if start + stride > MAX_TABLE_BYTES {
                return Err(NO_RESOURCES);
            }
            bytes.resize(start + stride, 0);
            record.encode(&mut bytes[start..]);
        }
        Ok(Self { bytes, stride })
    }

    pub fn count(&self) -> usize {
        self.bytes.len() / self.stride
    }

    pub fn record_words(&self) -> u16 {
        if self.bytes.is_empty() { 0 } else { (self.stride / 8) as u16 }
    }
}
