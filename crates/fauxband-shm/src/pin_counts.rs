//! How many times each page is pinned, kept by ranges.

use fauxband_wire::memory::Extent;
use std::collections::BTreeMap;

/// By address, the count from there to the next entry. No entry repeats the one before it.
#[derive(Default)]
pub struct PinCounts(BTreeMap<u64, u32>);

impl PinCounts {
    pub fn pin(&mut self, pages: Extent) {
        self.change(pages, 1);
    }

    pub fn unpin(&mut self, pages: Extent) {
        self.change(pages, -1);
    }

    pub fn is_any_pinned(&self, pages: Extent) -> bool {
        self.parts(pages).any(|(_, count)| count > 0)
    }

    pub fn pinned(&self, pages: Extent) -> Vec<Extent> {
        self.parts(pages).filter_map(|(part, count)| (count > 0).then_some(part)).collect()
    }

    pub fn unpinned(&self, pages: Extent) -> Vec<Extent> {
        self.parts(pages).filter_map(|(part, count)| (count == 0).then_some(part)).collect()
    }

    fn before(&self, end: u64) -> u32 {
        self.0.range(..end).next_back().map_or(0, |(_, &count)| count)
    }

    fn parts(&self, pages: Extent) -> impl Iterator<Item = (Extent, u32)> {
        let steps = self.0.range(pages.address..pages.end()).map(|(&at, &count)| (at, count));
        let parts = steps.chain([(pages.end(), 0)]).scan(
            (pages.address, self.before(pages.address)),
            |last, step| {
                let (start, count) = std::mem::replace(last, step);
                Some((Extent::between(start, step.0), count))
            },
        );
        parts.filter(|(part, _)| part.length > 0)
    }

    fn change(&mut self, pages: Extent, by: i32) {
        let bounds = [pages.address, pages.end()];
        for bound in bounds {
            let count = self.before(bound);
            self.0.entry(bound).or_insert(count);
        }
        for (_, count) in self.0.range_mut(pages.address..pages.end()) {
            *count = count.saturating_add_signed(by);
        }
        for bound in bounds {
            if self.0.get(&bound) == Some(&self.before(bound)) {
                self.0.remove(&bound);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_pins_count_as_they_do_page_by_page() {
        let all = Vec::from_iter(
            (0..6).flat_map(|start| (start..7).map(move |end| Extent::between(start, end))),
        );
        let pages = |parts: Vec<Extent>| {
            Vec::from_iter(parts.into_iter().flat_map(|it| it.address..it.end()))
        };
        for (index, &first) in all.iter().enumerate() {
            for &second in &all {
                let (mut counts, mut held) =
                    (PinCounts::default(), vec![all[index * 7 % all.len()], second, first]);
                held.iter().rev().for_each(|&pin| counts.pin(pin));
                while let Some(&last) = held.last() {
                    let is_held =
                        |page: &u64| held.iter().any(|pin| pin.contains(Extent::new(*page, 1)));
                    let (pinned, unpinned): (Vec<u64>, _) = (1..5).partition(is_held);
                    let asked = Extent::between(1, 5);
                    assert_eq!(counts.is_any_pinned(asked), !pinned.is_empty());
                    assert_eq!(
                        [counts.pinned(asked), counts.unpinned(asked)].map(pages),
                        [pinned, unpinned]
                    );
                    counts.unpin(last);
                    held.pop();
                }
                assert!(counts.0.is_empty());
            }
        }
    }
}
