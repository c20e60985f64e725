//! Knows which memory is registered, so that unmapping it stops its keys from reaching whatever
//! is mapped there next. A card would go on using the old pages; we cannot keep those.

use crate::fork::{self, ForkLock};
use crate::{KeptErrno, attachment, inside, rings};
use fauxband_transport::report::Report;
use fauxband_wire::ib::Key;
use fauxband_wire::memory::Extent;
use std::collections::{BTreeMap, BTreeSet};

/// Regions of a similar length are kept together, by address. Those that overlap a range then lie
/// within a known distance before it.
type Place = (u32, u64, Key);

pub struct Regions {
    by_key: BTreeMap<Key, Extent>,
    by_place: BTreeSet<Place>,
}

pub static REGIONS: ForkLock<Regions> = ForkLock::new(Regions::new());

/// The length is below 2 to this power.
fn magnitude(memory: Extent) -> u32 {
    u64::BITS - memory.length.leading_zeros()
}

impl Regions {
    const fn new() -> Self {
        Self { by_key: BTreeMap::new(), by_place: BTreeSet::new() }
    }

    fn remove(&mut self, key: Key) {
        if let Some(memory) = self.by_key.remove(&key) {
            self.by_place.remove(&(magnitude(memory), memory.address, key));
        }
    }

    fn overlapping(&self, range: Extent) -> Vec<(Key, Extent)> {
        let mut keys = Vec::new();
        let mut from = 0;
        while let Some(&(magnitude, ..)) = self.by_place.range((from, 0, Key(0))..).next() {
            let earliest =
                range.address.saturating_sub(1_u64.checked_shl(magnitude).unwrap_or(u64::MAX));
            let near = self
                .by_place
                .range((magnitude, earliest, Key(0))..(magnitude, range.end(), Key(0)));
            let near = near.map(|&(.., key)| (key, self.by_key[&key]));
            keys.extend(near.filter(|(_, region)| region.overlaps(range)));
            from = magnitude + 1;
        }
        keys
    }
}

pub fn add(key: Key, memory: Extent) {
    REGIONS.with(|regions| {
        regions.remove(key);
        regions.by_key.insert(key, memory);
        regions.by_place.insert((magnitude(memory), memory.address, key));
    });
}

pub fn remove(key: Key) {
    REGIONS.with(|regions| regions.remove(key));
}

/// Without dropping them, which would make a child of `fork` copy all their pages.
pub fn forget_all() {
    REGIONS.with(|regions| std::mem::forget(std::mem::replace(regions, Regions::new())));
}

#[inline]
pub fn is_on() -> bool {
    attachment::current().is_some()
}

/// Call it just before the memory goes.
#[inline(never)]
pub fn unmapping(memory: Extent) {
    Threatened::by(memory).lose(memory);
}

/// The keys over memory that a call may or may not take away. They are found before the call,
/// because afterwards another thread may have mapped and registered the same addresses.
pub struct Threatened(Vec<(Key, Extent)>);

impl Threatened {
    pub fn by(memory: Extent) -> Self {
        let pages = memory.pages(fauxband_shm::page_size());
        let keys = || {
            rings::forget(pages);
            Ok(REGIONS.with(|regions| regions.overlapping(pages)))
        };
        Self(if is_on() && memory.length > 0 {
            inside(keys).unwrap_or_default()
        } else {
            Vec::new()
        })
    }

    pub fn lose(self, memory: Extent) {
        let Some(attachment) = attachment::current().filter(|_| !self.0.is_empty()) else { return };
        let _errno = KeptErrno::new();
        _ = inside(|| {
            let pages = memory.pages(fauxband_shm::page_size());
            if memory.length > 0 && fork::is_own_process() {
                for (key, region) in self.0 {
                    attachment.engine().withdraw(key, pages);
                    if region.overlaps(pages) {
                        let report = Report::Unmapped { key, region, unmapped: pages };
                        crate::unmapping::report(attachment.engine(), report);
                    }
                }
            }
            Ok(())
        });
    }
}
