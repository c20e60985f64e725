//! Pins shared memory by a second mapping of it, which the program does not know of.
//!
//! The pages cannot move, since other processes have them too. So copies go by that mapping's
//! addresses, through the kernel.

use super::migration::{self, READ_WRITE};
use crate::procfs;
use fauxband_shm::{Backing, PinCounts, Vma, read_all, spare_addresses};
use fauxband_wire::memory::Extent;
use rustix::fd::AsFd;
use rustix::fs::{OFlags, major, minor};
use rustix::mm::{Advice, MapFlags, MremapFlags, ProtFlags, madvise, mmap_anonymous, mremap_fixed};
use std::collections::{BTreeMap, BTreeSet};

/// File systems that do not write pages back, so that `vma_needs_dirty_tracking` is false.
const IN_MEMORY: [&str; 4] = ["tmpfs", "hugetlbfs", "devtmpfs", "ramfs"];

/// Of the aliases that begin before some pages, so many are tried for them.
const CANDIDATES: usize = 4;

#[derive(Default)]
pub struct SharedPages {
    /// By address.
    aliases: BTreeMap<u64, Vma>,
    /// The offsets and addresses of those that still show all of their file's pages.
    by_backing: BTreeSet<(Backing, u64, u64)>,
    counts: PinCounts,
    /// By device.
    is_disk: BTreeMap<u64, bool>,
}

fn is_disk(device: u64) -> bool {
    let mounts =
        procfs::open(c"thread-self/mountinfo", OFlags::RDONLY).and_then(|it| read_all(it.as_fd()));
    let (mounts, numbers) =
        (mounts.unwrap_or_default(), format!("{}:{}", major(device), minor(device)));
    let mounts = String::from_utf8_lossy(&mounts);
    let mount = mounts.lines().find(|line| line.split(' ').nth(2) == Some(&numbers));
    let kind = mount.and_then(|line| line.split_once(" - ")?.1.split(' ').next());
    // The file systems of memfds and of anonymous memory are not mounted.
    kind.map_or(major(device) != 0, |kind| !IN_MEMORY.contains(&kind))
}

/// Copies of pinned pages, each with the addresses whose place it is to take.
pub struct Copies(Vec<(Extent, u64)>);

impl SharedPages {
    pub fn is_empty(&self) -> bool {
        self.aliases.is_empty()
    }

    pub fn is_alias(&self, vma: &Vma) -> bool {
        self.aliases
            .range(..vma.extent.end())
            .next_back()
            .is_some_and(|(_, it)| it.extent.overlaps(vma.extent))
    }

    /// Linux's `writable_file_mapping_allowed` refuses such a mapping a lasting pin for writing.
    pub fn is_of_disk_file(&mut self, vma: &Vma) -> bool {
        let Backing::File { device, .. } = vma.backing else { return false };
        vma.is_shared && *self.is_disk.entry(device).or_insert_with(|| is_disk(device))
    }

    /// Returns the addresses at which the pages of `part`, which is some of `whole`, stay.
    pub fn pin(&mut self, whole: Vma, part: Vma) -> Option<Extent> {
        let serves = |alias: &Vma| {
            alias.protection == part.protection && alias.offsets().contains(part.offsets())
        };
        let before =
            self.by_backing.range((part.backing, 0, 0)..=(part.backing, part.offset, u64::MAX));
        let known =
            before.rev().take(CANDIDATES).map(|(.., address)| self.aliases[address]).find(serves);
        // One for the whole mapping serves all the regions in it.
        let alias = known.or_else(|| self.duplicate(whole)).or_else(|| self.duplicate(part))?;
        let pages =
            Extent::new(alias.extent.address + (part.offset - alias.offset), part.extent.length);
        self.counts.pin(pages);
        Some(pages)
    }

    fn duplicate(&mut self, vma: Vma) -> Option<Vma> {
        let (start, length) = (migration::reserve(vma).ok()?, vma.extent.length as usize);
        let alias = Vma { extent: Extent::new(start, vma.extent.length), ..vma };
        // SAFETY: with an old length of 0, `mremap` maps the same pages at new addresses.
        unsafe {
            let made = mremap_fixed(
                vma.extent.address as *mut _,
                0,
                length,
                MremapFlags::MAYMOVE,
                start as *mut _,
            );
            _ = madvise(
                made.inspect_err(|_| migration::unmap(alias.extent)).ok()?,
                length,
                Advice::LinuxDontFork,
            );
        }
        self.aliases.insert(start, alias);
        self.by_backing.insert((vma.backing, vma.offset, start));
        Some(alias)
    }

    pub fn unpin(&mut self, pages: Extent) {
        self.counts.unpin(pages);
        if let Some((&start, &alias)) = self.aliases.range(..=pages.address).next_back()
            && !self.counts.is_any_pinned(alias.extent)
        {
            self.aliases.remove(&start);
            self.by_backing.remove(&(alias.backing, alias.offset, start));
            // SAFETY: no key reaches it any more.
            unsafe { migration::unmap(alias.extent) };
        }
    }

    /// The pinned pages among those at `offsets` in a file.
    pub fn pinned_in(&self, backing: Backing, offsets: Extent) -> Vec<Extent> {
        let aliases = self.aliases.values().filter(|alias| alias.backing == backing);
        let there = aliases.filter(|alias| {
            alias.protection.contains(ProtFlags::READ) && alias.offsets().overlaps(offsets)
        });
        let addresses = there.map(|alias| {
            let part = alias.offsets().intersection(offsets);
            Extent::new(alias.extent.address + (part.address - alias.offset), part.length)
        });
        addresses.flat_map(|addresses| self.counts.pinned(addresses)).collect()
    }

    /// Before their file gives these pages up. `read` is how a page that is gone already fails.
    pub fn copy(pinned: &[Extent], read: impl Fn(u64, &mut [u8]) -> bool) -> Copies {
        let copy = |&pages: &Extent| {
            let length = pages.length as usize;
            // SAFETY: a new mapping overlaps nothing, and nothing else knows of it.
            unsafe {
                let start = mmap_anonymous(
                    spare_addresses(pages.length),
                    length,
                    READ_WRITE,
                    MapFlags::PRIVATE,
                )
                .ok()?;
                _ = madvise(start, length, Advice::LinuxDontFork);
                read(pages.address, std::slice::from_raw_parts_mut(start.cast(), length));
                Some((Extent::new(start as u64, pages.length), pages.address))
            }
        };
        Copies(pinned.iter().filter_map(copy).collect())
    }

    /// If the file has given the pages up, their keys go on with the copies.
    pub fn settle(&mut self, Copies(copies): Copies, were_given_up: bool) {
        for (copy, place) in copies {
            // SAFETY: only keys reach either, and none does now.
            if !were_given_up || unsafe { migration::remap(copy, place) }.is_err() {
                // SAFETY: as above.
                unsafe { migration::unmap(copy) };
            } else if let Some((&start, alias)) = self.aliases.range(..=place).next_back() {
                self.by_backing.remove(&(alias.backing, alias.offset, start));
            }
        }
    }
}
