//! Which of this process's pages are in the page file, and where it has them mapped.

use fauxband_wire::memory::Extent;
use std::collections::BTreeMap;

/// Pages that follow each other both in the page file and in the address space.
#[derive(Clone, Copy, Default)]
pub struct Run {
    /// Their offsets in the file.
    pub pages: Extent,
    /// `None` once the program has released them. It can be out of date, because not every way to
    /// unmap memory passes a hook.
    pub address: Option<u64>,
    /// Where the mapping that they came from waits, emptied, with all that Linux knows of it. A
    /// provider's own rings have none, nor has anonymous memory where addresses are scarce.
    pub original: Option<u64>,
    /// They move back only together.
    pub is_indivisible: bool,
    pub is_hugetlb: bool,
    pub holds_only_queues: bool,
}

impl Run {
    pub fn addresses(self) -> Extent {
        self.address.map_or(Extent::default(), |address| Extent::new(address, self.pages.length))
    }

    pub fn part(self, offsets: Extent) -> Self {
        let pages = self.pages.intersection(offsets);
        let skip = |start: u64| start + (pages.address - self.pages.address);
        Self { pages, address: self.address.map(skip), original: self.original.map(skip), ..self }
    }

    /// `addresses` must overlap its own.
    pub fn part_at(self, addresses: Extent) -> Self {
        let (own, part) = (self.addresses(), self.addresses().intersection(addresses));
        self.part(Extent::new(self.pages.address + (part.address - own.address), part.length))
    }
}

#[derive(Default)]
pub struct Runs {
    by_offset: BTreeMap<u64, Run>,
    /// The offsets of those that are mapped.
    by_address: BTreeMap<u64, u64>,
    mapped_queues: usize,
}

/// The entries from the last that starts at or before `range`, to the last that starts in it.
fn around<T>(map: &BTreeMap<u64, T>, range: Extent) -> impl Iterator<Item = &T> {
    let first = map.range(..=range.address).next_back().map_or(range.address, |(&start, _)| start);
    map.range(first..range.end()).map(|(_, value)| value)
}

impl Runs {
    /// How many are mapped that hold only queues, and how many others.
    pub fn mapped(&self) -> (usize, usize) {
        (self.mapped_queues, self.by_address.len() - self.mapped_queues)
    }

    /// Each is whole.
    pub fn in_file(&self, offsets: Extent) -> Vec<Run> {
        around(&self.by_offset, offsets)
            .filter(|run| run.pages.overlaps(offsets))
            .copied()
            .collect()
    }

    /// The parts that are at `addresses`.
    pub fn at(&self, addresses: Extent) -> Vec<Run> {
        let near =
            around(&self.by_address, addresses).filter_map(|offset| self.by_offset.get(offset));
        let there = near.filter(|run| run.addresses().overlaps(addresses));
        there.map(|run| run.part_at(addresses)).collect()
    }

    /// It takes the place of whatever is known of its pages.
    pub fn insert(&mut self, run: Run) {
        self.remove(run.pages);
        self.add(run);
    }

    pub fn remove(&mut self, offsets: Extent) {
        for run in self.in_file(offsets) {
            self.by_offset.remove(&run.pages.address);
            if run.address.is_some_and(|address| self.by_address.remove(&address).is_some()) {
                self.mapped_queues -= usize::from(run.holds_only_queues);
            }
            let rest = [(run.pages.address, offsets.address), (offsets.end(), run.pages.end())];
            for rest in rest.map(|(start, end)| Extent::between(start, end)) {
                if rest.length > 0 {
                    self.add(run.part(rest));
                }
            }
        }
    }

    fn add(&mut self, run: Run) {
        self.by_offset.insert(run.pages.address, run);
        if let Some(address) = run.address {
            self.by_address.insert(address, run.pages.address);
            self.mapped_queues += usize::from(run.holds_only_queues);
        }
    }
}
