//! Copies that another process can cancel, even while the copying one is stopped.
//!
//! The CPU copies between mappings of this process. The kernel copies to and from other processes'
//! addresses, so that a bad one is an error and not a crash.

use crate::atomic::{AtomicU64, fence};
use crate::rseq::ThreadRseq;
use fauxband_wire::memory::{Extent, ProcessId};
use rustix::fd::{AsRawFd, BorrowedFd};
use rustix::io::Errno;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use zerocopy::FromBytes;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    ToPeer,
    FromPeer,
}

/// The other side of a copy by the kernel.
#[derive(Clone, Copy)]
pub enum Peer<'a> {
    /// Extents in the process of this thread, reached by `process_vm_readv` or `process_vm_writev`.
    Thread(u32, &'a [Extent]),
    /// An address in the process that opened this `/proc/self/mem`.
    MemoryFile(BorrowedFd<'a>, u64),
}

pub fn extent_of(bytes: &[u8]) -> Extent {
    Extent::new(bytes.as_ptr().expose_provenance() as u64, bytes.len() as u64)
}

pub fn extent_of_mut(bytes: &mut [u8]) -> Extent {
    Extent::new(bytes.as_mut_ptr().expose_provenance() as u64, bytes.len() as u64)
}

/// Reads another process's memory by `process_vm_readv`, and returns how many bytes came.
pub fn read_process(thread: u32, address: u64, into: &mut [u8]) -> Result<u64, Errno> {
    let (local, remote) = (extent_of_mut(into), [Extent::new(address, into.len() as u64)]);
    // SAFETY: only `into` is written.
    unsafe { system_call(Direction::FromPeer, &local, 1, Peer::Thread(thread, &remote)) }
}

#[inline]
unsafe fn system_call(
    direction: Direction,
    local: *const Extent,
    count: usize,
    peer: Peer<'_>,
) -> Result<u64, Errno> {
    use libc::{SYS_preadv, SYS_process_vm_readv, SYS_process_vm_writev, SYS_pwritev};
    let writes = direction == Direction::ToPeer;
    let (number, target, fourth, fifth) = match peer {
        Peer::Thread(thread, remote) => {
            let number = if writes { SYS_process_vm_writev } else { SYS_process_vm_readv };
            (number, thread as usize, remote.as_ptr() as usize, remote.len())
        }
        Peer::MemoryFile(file, address) => {
            let number = if writes { SYS_pwritev } else { SYS_preadv };
            (number, file.as_raw_fd() as usize, address as usize, 0)
        }
    };
    // SAFETY: `Extent` is laid out as `iovec`, and the caller answers for what is written.
    let moved = unsafe { libc::syscall(number, target, local, count, fourth, fifth, 0_usize) };
    u64::try_from(moved)
        .map_err(|_| Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO))
}

/// Where a thread announces its copy, so that whoever takes access away can cancel it.
#[derive(FromBytes)]
#[repr(C, align(64))]
pub struct DmaSlot {
    /// A [`DmaState`].
    state: AtomicU64,
    /// The local `iovec`s of a system call. Spoiling them makes the kernel refuse it.
    vector: [[AtomicU64; 2]; 2],
}

/// From the lowest bit: the thread, two flags, the slots of the two processes whose memory it is,
/// and a count of copies. One word, so that announcing a copy takes one atomic operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DmaState(u64);

impl DmaState {
    /// `PID_MAX_LIMIT` is 2^22.
    const THREAD: u64 = (1 << 22) - 1;
    const CANCELLED: u64 = 1 << 22;
    const BY_ADDRESS: u64 = 1 << 23;
    const OWNER_SHIFTS: [u32; 2] = [24, 24 + ProcessId::SLOTS.ilog2()];
    const COUNT_SHIFT: u32 = 24 + 2 * ProcessId::SLOTS.ilog2();

    pub fn thread(self) -> u32 {
        (self.0 & Self::THREAD) as u32
    }

    /// Whether it names some process's memory by address, and not by page.
    pub fn is_by_address(self) -> bool {
        self.0 & Self::BY_ADDRESS != 0
    }

    /// Whether either side may be memory of `owner`. [`ProcessId::NONE`] stands for any process.
    pub fn concerns(self, owner: ProcessId) -> bool {
        let any = ProcessId::NONE.slot();
        let slots = Self::OWNER_SHIFTS.map(|shift| (self.0 >> shift) as usize % ProcessId::SLOTS);
        owner.slot() == any || slots.iter().any(|&slot| slot == any || slot == owner.slot())
    }
}

impl DmaSlot {
    /// Announces a copy. The caller must check afterwards that it is still allowed: a revoker
    /// either sees the announcement or has already made its change visible.
    #[inline(always)]
    pub fn enter(
        &self,
        thread: u32,
        owners: [ProcessId; 2],
        by_address: bool,
    ) -> Option<DmaGuard<'_>> {
        let idle = Some(self.state.load(Relaxed)).filter(|state| state & DmaState::THREAD == 0)?;
        let [first, second] = DmaState::OWNER_SHIFTS;
        let state = ((idle >> DmaState::COUNT_SHIFT) + 1) << DmaState::COUNT_SHIFT
            | (owners[0].slot() as u64) << first
            | (owners[1].slot() as u64) << second
            | if by_address { DmaState::BY_ADDRESS } else { 0 }
            | u64::from(thread) & DmaState::THREAD;
        self.state.compare_exchange(idle, state, SeqCst, Relaxed).ok()?;
        Some(DmaGuard { slot: self, state })
    }

    /// The copy in progress. It compares equal until that one ends.
    pub fn occupant(&self) -> Option<DmaState> {
        let state = self.state.load(SeqCst) & !DmaState::CANCELLED;
        (state & DmaState::THREAD != 0).then_some(DmaState(state))
    }

    /// After this, `copy` stores nothing more unless its thread is running right now.
    pub fn cancel(&self, copy: DmaState) {
        _ = self.state.compare_exchange(copy.0, copy.0 | DmaState::CANCELLED, SeqCst, SeqCst);
        if self.occupant() == Some(copy) {
            self.vector[0][1].store(u64::MAX, SeqCst);
        }
    }

    /// Frees the slot of a process that is gone.
    pub fn reset(&self) {
        self.state.fetch_and(!DmaState::THREAD, SeqCst);
    }
}

pub struct DmaGuard<'a> {
    slot: &'a DmaSlot,
    state: u64,
}

impl DmaGuard<'_> {
    /// Returns false if the copy has been cancelled. Otherwise a cancellation comes after these
    /// stores, and so is not overwritten by them.
    #[inline]
    fn set_vector(&self, local: [Extent; 2]) -> bool {
        for (entry, extent) in self.slot.vector.iter().zip(local) {
            entry[0].store(extent.address, Relaxed);
            entry[1].store(extent.length, Relaxed);
        }
        fence(SeqCst);
        self.slot.state.load(SeqCst) == self.state
    }

    /// Copies the `local` extents in order, and returns how many bytes moved. It gives `EINVAL` if
    /// it was cancelled, and then none has.
    ///
    /// # Safety
    /// What it writes in this process must be memory that nothing holds a reference to.
    #[inline]
    pub unsafe fn copy_by_kernel(
        &self,
        direction: Direction,
        local: [Extent; 2],
        peer: Peer<'_>,
    ) -> Result<u64, Errno> {
        if !self.set_vector(local) {
            return Err(Errno::INVAL);
        }
        // SAFETY: by the caller.
        unsafe { system_call(direction, self.slot.vector.as_ptr().cast(), local.len(), peer) }
    }

    /// Returns false if it was cancelled, perhaps half-way.
    ///
    /// # Safety
    /// Both sides are mapped, and nothing holds a reference to what is written.
    #[inline(always)]
    pub unsafe fn copy_by_cpu(&self, rseq: ThreadRseq, from: u64, to: Extent) -> bool {
        let check: (&std::sync::atomic::AtomicU64, u64) = (&self.slot.state, self.state);
        // SAFETY: by the caller.
        unsafe { rseq.copy(from as *const u8, to.address as *mut u8, to.length as usize, check) }
    }
}

impl Drop for DmaGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        self.slot.state.store(self.state & !DmaState::THREAD, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model;
    use rustix::fd::AsFd;
    use std::sync::atomic::Ordering::Acquire;
    use zerocopy::FromZeros;

    #[derive(FromBytes)]
    #[repr(C)]
    struct Revocation {
        slot: DmaSlot,
        is_forbidden: AtomicU64,
        has_returned: AtomicU64,
    }

    /// `goes_ahead` is a copy up to its last check, which the CPU or the kernel makes.
    fn check_revocation(goes_ahead: fn(&DmaGuard<'_>, &dyn Fn()) -> bool) {
        model::check(move |shared: &'static Revocation| {
            let revoker = loom::thread::spawn(|| {
                shared.is_forbidden.store(1, SeqCst);
                shared.slot.occupant().into_iter().for_each(|copy| shared.slot.cancel(copy));
                shared.has_returned.store(1, Release);
            });
            let copier = loom::thread::spawn(move || {
                let guard = shared.slot.enter(7, [ProcessId(1); 2], true).unwrap();
                let is_late = std::cell::Cell::new(false);
                let resume = || is_late.set(shared.has_returned.load(Acquire) == 1);
                let copies = shared.is_forbidden.load(SeqCst) == 0 && goes_ahead(&guard, &resume);
                assert!(!(copies && is_late.get()));
            });
            [revoker, copier].into_iter().for_each(|thread| thread.join().unwrap());
        });
    }

    #[test]
    #[cfg_attr(miri, ignore = "loom switches stacks")]
    fn in_every_interleaving_the_cpu_stores_nothing_after_a_revocation() {
        check_revocation(|guard, resume| {
            resume();
            guard.slot.state.load(Relaxed) == guard.state
        });
    }

    #[test]
    #[cfg_attr(miri, ignore = "loom switches stacks")]
    fn in_every_interleaving_the_kernel_refuses_a_call_after_a_revocation() {
        check_revocation(|guard, resume| {
            let is_called = guard.set_vector([Extent::new(8, 8); 2]);
            resume();
            is_called && guard.slot.vector[0][1].load(Relaxed) != u64::MAX
        });
    }

    #[test]
    #[cfg_attr(miri, ignore = "loom switches stacks")]
    fn in_every_interleaving_a_slot_has_one_occupant_at_a_time() {
        model::check(|slot: &'static DmaSlot| {
            let threads = [7, 8].map(|thread| {
                loom::thread::spawn(move || {
                    if let Some(_guard) = slot.enter(thread, [ProcessId(1); 2], false) {
                        assert_eq!(slot.occupant().map(DmaState::thread), Some(thread));
                    }
                })
            });
            threads.into_iter().for_each(|thread| thread.join().unwrap());
            assert_eq!(slot.occupant(), None);
        });
    }

    #[test]
    #[cfg_attr(miri, ignore = "it makes system calls")]
    fn a_cancelled_system_call_moves_nothing_by_either_way() {
        let slot = DmaSlot::new_zeroed();
        let file = std::fs::File::options().write(true).open("/proc/self/mem").unwrap();
        let source = [extent_of(b"ab"), extent_of(b"cd")];
        for (by_file, is_cancelled) in [(false, true), (false, false), (true, true), (true, false)]
        {
            let mut target = [0; 4];
            let remote = [extent_of_mut(&mut target)];
            let peer = match by_file {
                true => Peer::MemoryFile(file.as_fd(), remote[0].address),
                false => Peer::Thread(std::process::id(), &remote),
            };
            let guard = slot.enter(7, [ProcessId(1); 2], true).unwrap();
            assert!(slot.enter(8, [ProcessId(1); 2], true).is_none());
            if is_cancelled {
                slot.cancel(slot.occupant().unwrap());
            }
            // SAFETY: it writes `target`, to which there is no reference.
            let moved = unsafe { guard.copy_by_kernel(Direction::ToPeer, source, peer) };
            let expected =
                if is_cancelled { (Err(Errno::INVAL), [0; 4]) } else { (Ok(4), *b"abcd") };
            assert_eq!((moved, target), expected);
            drop(guard);
            assert_eq!(slot.occupant(), None);
        }
    }

    #[test]
    fn a_copy_concerns_its_two_owners_and_no_later_copy_is_taken_for_it() {
        let (slot, [a, b, c]) = (DmaSlot::new_zeroed(), [1, 1023, 3].map(ProcessId::first_in));
        let announce = |owners| {
            let _guard = slot.enter(DmaState::THREAD as u32, owners, false).unwrap();
            slot.occupant().unwrap()
        };
        let copy = announce([a, b]);
        assert_eq!(
            [a, b, c, ProcessId::NONE].map(|it| copy.concerns(it)),
            [true, true, false, true]
        );
        assert_eq!((copy.thread(), copy.is_by_address()), (DmaState::THREAD as u32, false));
        assert_ne!(announce([a, b]), copy);
        assert!(announce([a, ProcessId::NONE]).concerns(c));
    }
}
