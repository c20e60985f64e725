//! `RLIMIT_MEMLOCK`, as it bears on pins and on `mlockall`.

use super::Pins;
use super::private::EVERYWHERE;
use fauxband_protocol::Answer;
use fauxband_shm::{Backing, Vma, page_size};
use fauxband_wire::memory::Extent;
use rustix::fd::AsFd;
use rustix::mm::{Advice, madvise, mlock};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

fn limit() -> u64 {
    getrlimit(Resource::Memlock).current.unwrap_or(u64::MAX)
}

/// As `ib_umem_get` checks it. The limit that the fabric `started_with` is the machine's own, which
/// a user could not raise as a cluster's administrator has.
pub fn check(asked: u64, pinned: u64, started_with: u64) -> Result<(), Answer> {
    let limit = limit();
    let is_exempt =
        || capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    if limit >= started_with || pinned.saturating_add(asked) <= limit || is_exempt() {
        return Ok(());
    }
    Err(Answer::OverMemlockLimit { asked, pinned, limit })
}

/// This library's code and data.
fn library() -> Extent {
    unsafe extern "C" {
        static __ehdr_start: u8;
        static _end: u8;
    }
    Extent::between(&raw const __ehdr_start as u64, &raw const _end as u64).pages(page_size())
}

/// Keeps memory of the library's own from merging with a mapping of the program's, and so from
/// moving with it. Any flag that the neighbours lack will do, and this one changes nothing else.
pub fn set_apart(pages: Extent) {
    // SAFETY: the advice changes no contents.
    _ = unsafe { madvise(pages.address as *mut _, pages.length as usize, Advice::Random) };
}

/// On the engine thread. Below its stack is a guard, and below the library's data is its file.
pub fn set_stack_and_data_apart() {
    // SAFETY: it has no conditions.
    let tops = [unsafe { libc::pthread_self() }, library().end() - 1];
    tops.into_iter().for_each(|top| set_apart(Extent::new(top, 1).pages(page_size())));
}

impl Pins {
    /// `mlockall(MCL_CURRENT)` counts every mapping against the limit, the library's sparse ones
    /// too. This locks the program's own, and returns whether they fit.
    pub fn lock_programs_mappings(&self) -> bool {
        let Some(private) = &self.private else { return false };
        let region = rustix::fs::fstat(self.attachment.region_file.as_fd());
        let region = region.ok().map(|it| Backing::File { device: it.st_dev, inode: it.st_ino });
        let is_programs = |vma: &Vma| {
            let is_window =
                vma.backing == private.backing && private.runs.at(vma.extent).is_empty();
            let is_own = [library(), Extent::new(self.engine_stack, 1)]
                .iter()
                .any(|it| it.overlaps(vma.extent));
            !(is_window || is_own || Some(vma.backing) == region || self.shared.is_alias(vma))
        };
        let Ok(mut vmas) = private.proc.vmas(EVERYWHERE) else { return false };
        vmas.retain(|vma| vma.backing != Backing::Special && is_programs(vma));
        let runs = private.runs.in_file(EVERYWHERE);
        let originals =
            runs.iter().filter(|run| run.original.is_some()).map(|run| run.pages.length);
        let fits =
            vmas.iter().map(|vma| vma.extent.length).sum::<u64>().saturating_sub(originals.sum())
                <= limit();
        for vma in vmas.iter().filter(|vma| fits && private.runs.at(vma.extent).is_empty()) {
            // SAFETY: locking changes no contents. It fails for what cannot be brought in.
            _ = unsafe { mlock(vma.extent.address as *mut _, vma.extent.length as usize) };
        }
        fits
    }
}
