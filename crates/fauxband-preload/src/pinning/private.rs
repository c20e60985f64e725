//! Pins private memory, by moving its pages to the page file for as long as they are pinned.
//!
//! The file then keeps them whatever becomes of their addresses. What is mapped at an address is
//! always asked of the kernel before anything is put in its place.

use super::exclusion::{self, Threads};
use super::migration::{self, Migration, READ_WRITE};
use super::runs::{Run, Runs};
use crate::attachment::Attachment;
use crate::private_fd::PrivateFd;
use crate::{procfs, valgrind};
use fauxband_shm::{Backing, Maps, PageFile, PinCounts, Vma, page_size, read_all};
use fauxband_transport::ranges::FreeRanges;
use fauxband_wire::memory::{Extent, Unpinned};
use rustix::fd::AsFd;
use rustix::fs::{OFlags, readlinkat_raw};
use rustix::mm::ProtFlags;
use rustix::process::{Resource, getrlimit};
use std::ffi::CStr;
use std::sync::atomic::Ordering::Relaxed;

pub const EVERYWHERE: Extent = Extent::new(0, u64::MAX);
/// Once there are many runs, all of an aligned block of this size moves together.
const BLOCK: u64 = 2 << 20;
/// So many are many, with and without a quick way to find a mapping.
const MANY_RUNS: [usize; 2] = [2048, 256];
/// Linux's default for `vm.max_map_count`.
const MAPPINGS: usize = 65_530;

/// The engine thread's files in `/proc`, which last as long as the process does.
pub struct ProcFiles {
    maps: PrivateFd,
    has_query: bool,
    pagemap: Option<PrivateFd>,
    status: Option<PrivateFd>,
    pub threads: Option<Threads>,
}

fn open(path: &CStr) -> Option<PrivateFd> {
    PrivateFd::new(procfs::open(path, OFlags::RDONLY).ok()?).ok()
}

impl ProcFiles {
    pub fn open() -> Option<Self> {
        let maps = open(c"thread-self/maps")?;
        // Valgrind would print that it does not know the request.
        let has_query = !valgrind::is_present() && Maps::has_query(maps.as_fd());
        let [pagemap, status] = [c"thread-self/pagemap", c"thread-self/status"].map(open);
        Some(Self { maps, has_query, pagemap, status, threads: Threads::new() })
    }

    pub fn vmas(&self, range: Extent) -> rustix::io::Result<Vec<Vma>> {
        Maps { file: self.maps.as_fd(), has_query: self.has_query }.overlapping(range)
    }

    /// A disk would fill the pages that we left. Stopping a thread waits only for its own call.
    fn may_have_direct_io_in_flight(&self) -> bool {
        let has_ring = |vmas: Vec<Vma>| vmas.iter().any(|vma| vma.backing == Backing::AsyncIo);
        super::HAS_DIRECT_FILES.load(Relaxed) && self.vmas(EVERYWHERE).is_ok_and(has_ring)
    }

    /// As for the buffers of an io_uring. The kernel would go on using the pages that we left.
    fn has_pins_of_the_kernels(&self) -> bool {
        let status =
            self.status.as_ref().and_then(|file| read_all(file.as_fd()).ok()).unwrap_or_default();
        let line =
            status.split(|&byte| byte == b'\n').find_map(|line| line.strip_prefix(b"VmPin:"));
        line.is_some_and(|size| size.trim_ascii() != b"0 kB")
    }
}

/// A mapping that is moved aside counts against `RLIMIT_AS`, and an anonymous one can be made anew.
pub fn keeps_original(vma: Vma) -> bool {
    vma.backing != Backing::Anonymous
        || vma.extent.length < BLOCK
        || getrlimit(Resource::As).current.is_none()
}

pub struct PrivatePages {
    pub attachment: &'static Attachment,
    pub proc: &'static ProcFiles,
    pub file: &'static PageFile,
    pub backing: Backing,
    pub runs: Runs,
    /// By offset.
    counts: PinCounts,
    /// Of those pins, the ones by which queues are reached with plain loads and stores.
    queue_counts: PinCounts,
    free: FreeRanges,
    /// Offsets that nothing pins, and that could not move back when they were unpinned.
    overdue: Extent,
    /// A run takes up to three mappings, and the program keeps a third of its limit.
    most_runs: usize,
}

impl PrivatePages {
    pub fn new(
        attachment: &'static Attachment,
        proc: &'static ProcFiles,
        mut slice: Extent,
    ) -> Option<Self> {
        let file: &PageFile = attachment.engine().page_file();
        let status = rustix::fs::fstat(file).ok()?;
        let limit = procfs::open(c"sys/vm/max_map_count", OFlags::RDONLY)
            .and_then(|it| read_all(it.as_fd()));
        let limit =
            String::from_utf8_lossy(&limit.unwrap_or_default()).trim().parse().unwrap_or(MAPPINGS);
        // So that the first run does not look like a window.
        slice.take(page_size());
        Some(Self {
            attachment,
            proc,
            file,
            backing: Backing::File { device: status.st_dev, inode: status.st_ino },
            runs: Runs::default(),
            counts: PinCounts::default(),
            queue_counts: PinCounts::default(),
            free: FreeRanges::new(slice),
            overdue: Extent::default(),
            most_runs: limit * 2 / 9,
        })
    }

    pub fn migration(&self) -> Migration<'static> {
        Migration { file: self.file.as_fd(), pagemap: self.proc.pagemap.as_ref().map(AsFd::as_fd) }
    }

    fn has_room(&self) -> bool {
        let (queues, others) = self.runs.mapped();
        queues + others < self.most_runs
    }

    pub fn has_many_runs(&self) -> bool {
        self.runs.mapped().1 >= MANY_RUNS[usize::from(!self.proc.has_query)]
    }

    /// Runs `work` while nothing else touches `addresses`, unless no page may move now.
    pub fn exclusively(
        &mut self,
        addresses: Extent,
        work: impl FnOnce(&mut Self),
    ) -> Result<(), Unpinned> {
        super::check_is_on(self.attachment)?;
        if super::HAS_USERFAULTFD.load(Relaxed) {
            // Its reader would be told of the move, and have to answer while it is stopped.
            return Err(Unpinned::Userfaultfd);
        } else if self.proc.has_pins_of_the_kernels() {
            return Err(Unpinned::PinnedByKernel);
        } else if self.proc.may_have_direct_io_in_flight() {
            return Err(Unpinned::DirectIo);
        }
        let (threads, attachment) = (self.proc.threads.as_ref(), self.attachment);
        let done =
            threads.and_then(|threads| threads.exclusively(attachment, addresses, || work(self)));
        done.ok_or(Unpinned::ThreadsNotStopped)
    }

    /// For pages that have to move, even if other threads go on running.
    pub fn at_any_rate(&mut self, addresses: Extent, mut work: impl FnMut(&mut Self)) {
        if self.exclusively(addresses, &mut work).is_err() {
            exclusion::without_stopping_threads(self.attachment, || work(self));
        }
    }

    /// Whether `pages` are in a block that is still mapped as it was. This spares an older kernel
    /// the printing of all mappings for each of very many small regions.
    pub fn are_in_known_block(&self, pages: Extent) -> bool {
        let is_ours = |mapping: Extent| {
            let (path, mut target) =
                (format!("self/map_files/{:x}-{:x}", mapping.address, mapping.end()), [0; 64]);
            let length = procfs::kept_directory()
                .and_then(|proc| readlinkat_raw(proc, path, &mut target[..]).ok());
            target[..length.unwrap_or(0)]
                .starts_with(format!("/memfd:{} ", PageFile::NAME).as_bytes())
        };
        let part = self.runs.at(pages).pop().filter(|run| run.addresses() == pages);
        let whole = part
            .filter(|run| run.is_indivisible && !self.proc.has_query)
            .and_then(|run| self.runs.in_file(run.pages).pop());
        whole.is_some_and(|run| {
            // Its last page has been set apart.
            let mut last = run.addresses();
            let first = last.take(last.length - page_size());
            pages.length < BLOCK
                && [first, last].into_iter().filter(|it| it.overlaps(pages)).all(is_ours)
        })
    }

    /// Whether `run` is what `vma` maps at its addresses.
    fn is_in(&self, run: Run, vma: Vma) -> bool {
        vma.is_shared
            && vma.backing == self.backing
            && vma.clipped(run.addresses()).offsets() == run.pages
    }

    /// The runs at `range` with their protection, and the parts that are not where they were.
    fn compare(&self, vmas: &[Vma], range: Extent) -> (Vec<(Run, ProtFlags)>, Vec<Run>) {
        let (mut found, mut missing, mut next) = (Vec::new(), Vec::new(), range.address);
        for vma in vmas.iter().map(|vma| vma.clipped(range)) {
            missing.extend(self.runs.at(Extent::between(next, vma.extent.address)));
            for run in self.runs.at(vma.extent) {
                if self.is_in(run, vma) {
                    found.push((run, vma.protection))
                } else {
                    missing.push(run)
                }
            }
            next = vma.extent.end();
        }
        missing.extend(self.runs.at(Extent::between(next, range.end())));
        (found, missing)
    }

    /// Brings the runs at `range` up to date with `vmas`, which are the mappings there.
    pub fn reconcile(&mut self, vmas: &[Vma], range: Extent) -> Vec<(Run, ProtFlags)> {
        let (found, missing) = self.compare(vmas, range);
        let known = found.iter().map(|(run, _)| run.pages.length).sum::<u64>();
        let moved = vmas
            .iter()
            .filter(|vma| self.may_be_runs(vma))
            .map(|vma| vma.clipped(range).extent.length);
        if missing.is_empty() && known >= moved.sum() {
            return found;
        }
        self.search_everywhere();
        self.compare(vmas, range).0
    }

    pub fn mapped_at(&mut self, range: Extent) -> Vec<(Run, ProtFlags)> {
        self.proc.vmas(range).map(|vmas| self.reconcile(&vmas, range)).unwrap_or_default()
    }

    /// It rules out the windows through which copies reach the file.
    fn may_be_runs(&self, vma: &Vma) -> bool {
        let is_window = vma.offset.is_multiple_of(PageFile::WINDOW)
            && (vma.extent.length.is_multiple_of(PageFile::WINDOW)
                || vma.extent.length == page_size());
        vma.is_shared
            && vma.backing == self.backing
            && !is_window
            && !self.runs.in_file(vma.offsets()).is_empty()
    }

    /// Pages that are not where they were are unmapped, unless a bare `mremap` has moved them.
    fn search_everywhere(&mut self) {
        let Ok(vmas) = self.proc.vmas(EVERYWHERE) else { return };
        let mut lost = Runs::default();
        for run in self.compare(&vmas, EVERYWHERE).1 {
            self.runs.insert(Run { address: None, ..run });
            lost.insert(run);
        }
        for &vma in Vec::from_iter(vmas.iter().filter(|vma| self.may_be_runs(vma))) {
            for run in lost.in_file(vma.offsets()).into_iter().map(|run| run.part(vma.offsets())) {
                let address = Some(vma.extent.address + (run.pages.address - vma.offset));
                self.runs.insert(Run { address, ..run });
                lost.remove(run.pages);
            }
        }
        lost.in_file(EVERYWHERE).into_iter().for_each(|run| self.note_unmapped(run));
    }

    /// After a call that has unmapped `range`. Another thread may have mapped it again.
    pub fn unmapped(&mut self, range: Extent) {
        if !self.runs.at(range).is_empty()
            && let Ok(vmas) = self.proc.vmas(range)
        {
            self.compare(&vmas, range).1.into_iter().for_each(|run| self.note_unmapped(run));
        }
    }

    fn note_unmapped(&mut self, run: Run) {
        if let Some(original) = run.original {
            // SAFETY: only this run knew of the mapping.
            unsafe { migration::unmap(Extent::new(original, run.pages.length)) };
        }
        self.note_released(run.pages);
    }

    /// These pages have neither an address nor an original mapping any more.
    pub fn note_released(&mut self, pages: Extent) {
        self.runs.insert(Run { pages, ..Run::default() });
        self.counts.unpinned(pages).into_iter().for_each(|pages| self.give_back(pages));
    }

    fn give_back(&mut self, pages: Extent) {
        if pages.length > 0 {
            self.runs.remove(pages);
            self.file.discard(pages);
            self.free.give_back(pages);
        }
    }

    /// # Safety
    /// As for [`Migration::move_out`].
    unsafe fn move_out(&mut self, vma: Vma, holds_only_queues: bool, is_block: bool) {
        let pages =
            self.has_room().then(|| self.free.take_first(0, vma.extent.length, 1)).flatten();
        let Some(mut pages) = pages else { return };
        // SAFETY: by the caller.
        if let Some(run) = unsafe {
            self.migration().move_out(vma, pages.address, !holds_only_queues && keeps_original(vma))
        } {
            self.runs.insert(Run {
                is_indivisible: run.is_indivisible || is_block,
                holds_only_queues,
                ..run
            });
            pages.take(run.pages.length);
        }
        self.give_back(pages);
    }

    /// # Safety
    /// `pages` are one block that a provider has just allocated, and it waits for this call.
    pub unsafe fn move_queue(&mut self, pages: Extent) {
        let (backing, page_size) = (Backing::Anonymous, page_size());
        let vma = Vma {
            extent: pages,
            protection: READ_WRITE,
            is_shared: false,
            backing,
            offset: 0,
            page_size,
        };
        // SAFETY: by the caller.
        unsafe { self.move_out(vma, true, false) };
    }

    /// From now on a `fork` leaves `run` in the file, unless other data has moved with it.
    pub fn dedicate_to_queues(&mut self, run: Run) -> bool {
        let may = run.holds_only_queues || !run.is_indivisible && self.has_room();
        if may {
            self.runs.insert(Run { holds_only_queues: true, ..run });
            self.queue_counts.pin(run.pages);
        }
        may
    }

    /// What a region keeps in the file may hold any data from now on.
    pub fn unpin_queue(&mut self, pages: Extent) {
        self.queue_counts.unpin(pages);
        self.unpin(&[pages]);
        for part in self.queue_counts.unpinned(pages) {
            for run in self.runs.in_file(part) {
                self.runs.insert(Run { holds_only_queues: false, ..run.part(part) });
            }
        }
    }

    /// Moves what it can of the private memory at `pages`, whose mappings are `vmas`.
    pub fn move_regions(&mut self, vmas: &[Vma], pages: Extent) -> Result<(), Unpinned> {
        // Another thread, or the move itself, may be running the code in it.
        let can_move = |vma: &Vma| {
            !vma.is_shared
                && vma.backing != Backing::Special
                && !vma.protection.contains(ProtFlags::EXEC)
        };
        if !vmas.iter().any(can_move) {
            return Ok(());
        } else if !self.has_room() {
            return Err(Unpinned::NoRoom);
        }
        let block = if self.has_many_runs() { BLOCK } else { page_size() };
        self.exclusively(pages.pages(block), |this| {
            let moving = |vma: Vma| match vma.backing {
                Backing::Anonymous => vma.clipped(pages.pages(block)),
                _ => vma.clipped(pages.pages(vma.page_size)),
            };
            for whole in this.proc.vmas(pages).unwrap_or_default().into_iter().filter(can_move) {
                let vma = moving(whole);
                if vma.extent.address == whole.extent.address && vma.backing == Backing::Anonymous {
                    this.leave_stack_room_to_grow(vma.extent.address);
                }
                this.reconcile(&[whole], vma.extent);
                // SAFETY: it has just been found private, and nothing else runs.
                unsafe { this.move_out(vma, false, block > page_size()) };
            }
        })?;
        let left =
            vmas.iter().filter(|vma| can_move(vma)).map(|vma| vma.extent.intersection(pages));
        let is_moved = |part: Extent| {
            self.runs.at(part).iter().map(|run| run.pages.length).sum::<u64>() == part.length
        };
        if { left }.all(is_moved) { Ok(()) } else { Err(Unpinned::NoRoom) }
    }

    /// A stack grows from its lowest mapping, so that must not be ours. If the one that begins at
    /// `start` is a stack, the kernel extends it when it reads from just below.
    fn leave_stack_room_to_grow(&self, start: u64) {
        let below = Extent::new(start - size_of::<u64>() as u64, size_of::<u64>() as u64);
        if self.proc.vmas(below).is_ok_and(|vmas| vmas.is_empty()) {
            // SAFETY: the call reads the set, and then refuses the operation.
            unsafe {
                libc::syscall(
                    libc::SYS_rt_sigprocmask,
                    -1_isize,
                    below.address,
                    0_usize,
                    below.length,
                )
            };
        }
    }

    pub fn pin(&mut self, pages: Extent) {
        self.counts.pin(pages);
    }

    /// The parts of the runs at `offsets` that are to leave the file.
    fn unneeded(&self, offsets: Extent) -> Vec<Run> {
        let mut parts = Vec::new();
        for run in self.runs.in_file(offsets) {
            if !self.counts.is_any_pinned(run.pages) {
                parts.push(run);
            } else if run.address.is_none() || !(run.is_indivisible || self.has_many_runs()) {
                let unpinned = self.counts.unpinned(run.pages.intersection(offsets));
                parts.extend(unpinned.into_iter().map(|pages| run.part(pages)));
            }
        }
        parts
    }

    pub fn unpin(&mut self, all: &[Extent]) {
        all.iter().for_each(|&pages| self.counts.unpin(pages));
        let overdue = std::mem::take(&mut self.overdue);
        let (mut offsets, mut addresses) = (Vec::new(), Extent::default());
        for &pages in all.iter().chain([&overdue]) {
            for run in self.unneeded(pages) {
                match (run.address, run.original) {
                    (None, _) => self.give_back(run.pages),
                    // SAFETY: the provider frees a ring only after this call.
                    (_, None) if run.holds_only_queues => unsafe {
                        self.move_back((run, READ_WRITE))
                    },
                    _ => {
                        offsets.push(run.pages);
                        addresses = addresses.hull(run.addresses());
                    }
                }
            }
        }
        let move_all =
            |this: &mut Self| offsets.iter().for_each(|&pages| this.find_and_move_back(pages));
        if !offsets.is_empty() && self.exclusively(addresses, move_all).is_err() {
            self.overdue = offsets.into_iter().fold(self.overdue, Extent::hull);
        }
    }

    /// While nothing else runs.
    fn find_and_move_back(&mut self, pages: Extent) {
        // A second round finds those that the first has seen to be elsewhere.
        for _ in 0..2 {
            for run in self.runs.in_file(pages).into_iter().map(|run| run.part(pages)) {
                let mapped = self.mapped_at(run.addresses()).into_iter();
                for found in mapped.filter(|(found, _)| pages.contains(found.pages)) {
                    // SAFETY: it has just been found there.
                    unsafe { self.move_back(found) };
                }
            }
        }
    }

    /// # Safety
    /// As for [`Migration::move_back`].
    unsafe fn move_back(&mut self, (run, protection): (Run, ProtFlags)) {
        // SAFETY: by the caller.
        let moved = unsafe {
            self.migration().move_back((run, protection), true, |pages| self.give_back(pages))
        };
        if moved < run.pages.length {
            self.overdue = self.overdue.hull(run.pages);
        }
    }
}
