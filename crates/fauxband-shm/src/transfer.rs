//! Copies between this process and another, done by the kernel so that a bad address is an error
//! and not a crash, and that can be cancelled while the copying process is stopped.

use fauxband_wire::memory::{Extent, ProcessId};
use rustix::fd::{AsRawFd, BorrowedFd};
use rustix::io::Errno;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
use zerocopy::FromZeros;

/// The most local extents in one copy.
pub const MAX_EXTENTS: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    ToPeer,
    FromPeer,
}

/// The other side of a copy.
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

/// Copies, and returns how many bytes moved. This is DMA: extents that are written must be a
/// program's own registered memory, or come from `extent_of_mut`.
pub fn copy(direction: Direction, local: &[Extent], peer: Peer<'_>) -> Result<u64, Errno> {
    system_call(direction, local.as_ptr(), local.len(), peer)
}

#[inline]
fn system_call(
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
    // SAFETY: `Extent` is laid out as `iovec`, and the kernel checks every address.
    let moved = unsafe { libc::syscall(number, target, local, count, fourth, fifth, 0_usize) };
    u64::try_from(moved)
        .map_err(|_| Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO))
}

/// Where one copy in progress keeps its local `iovec`s. They are in shared memory so that a
/// revoker can spoil them: the kernel then refuses the whole call, if it has not started.
#[derive(FromZeros)]
#[repr(C, align(64))]
pub struct Gate {
    /// How many copies have passed, above the id of the thread that is passing, or 0.
    state: AtomicU64,
    /// The process on the other side.
    peer: AtomicU32,
    vector: [[AtomicU64; 2]; MAX_EXTENTS],
}

const THREAD_MASK: u64 = u32::MAX as u64;

impl Gate {
    /// Announces a copy. The caller must check afterwards that it is still allowed: a revoker
    /// either sees the announcement or has already made its change visible.
    #[inline]
    pub fn enter(&self, thread: u32, peer: ProcessId, local: &[Extent]) -> Option<Passage<'_>> {
        let idle = self.state.load(Ordering::Relaxed) & !THREAD_MASK;
        let passing = idle.wrapping_add(THREAD_MASK + 1) | u64::from(thread);
        self.state.compare_exchange(idle, passing, Ordering::Acquire, Ordering::Relaxed).ok()?;
        self.peer.store(peer.0, Ordering::Relaxed);
        for (entry, extent) in self.vector.iter().zip(local) {
            entry[0].store(extent.address, Ordering::Relaxed);
            entry[1].store(extent.length, Ordering::Relaxed);
        }
        fence(Ordering::SeqCst);
        Some(Passage { gate: self, state: passing, count: local.len().min(MAX_EXTENTS) })
    }

    /// The copy in progress: a ticket that changes when it ends, its thread, and its other side.
    pub fn occupant(&self) -> Option<(u64, u32, ProcessId)> {
        let state = self.state.load(Ordering::SeqCst);
        let peer = ProcessId(self.peer.load(Ordering::SeqCst));
        (state & THREAD_MASK != 0).then_some((state, state as u32, peer))
    }

    /// Makes the copy in progress fail with `EINVAL`, unless the kernel has started it.
    pub fn cancel(&self) {
        self.vector[0][1].store(u64::MAX, Ordering::SeqCst);
    }

    /// Frees the gate of a process that is gone.
    pub fn reset(&self) {
        self.state.fetch_and(!THREAD_MASK, Ordering::SeqCst);
    }
}

pub struct Passage<'a> {
    gate: &'a Gate,
    state: u64,
    count: usize,
}

impl Passage<'_> {
    /// As [`copy`].
    #[inline]
    pub fn copy(self, direction: Direction, peer: Peer<'_>) -> Result<u64, Errno> {
        system_call(direction, self.gate.vector.as_ptr().cast(), self.count, peer)
    }
}

impl Drop for Passage<'_> {
    #[inline]
    fn drop(&mut self) {
        self.gate.state.store(self.state & !THREAD_MASK, Ordering::Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rustix::fd::AsFd;

    #[test]
    fn a_cancelled_copy_moves_nothing_by_either_way() {
        let gate = Gate::new_zeroed();
        let file = std::fs::File::options().write(true).open("/proc/self/mem").unwrap();
        let source = [extent_of(b"ab"), extent_of(b"cd")];
        for by_file in [false, true] {
            let mut target = [0; 4];
            let remote = [extent_of_mut(&mut target)];
            let peer = match by_file {
                true => Peer::MemoryFile(file.as_fd(), remote[0].address),
                false => Peer::Thread(std::process::id(), &remote),
            };
            let passage = gate.enter(7, ProcessId(1), &source).unwrap();
            assert!(gate.enter(8, ProcessId(1), &source).is_none());
            gate.cancel();
            assert_eq!(passage.copy(Direction::ToPeer, peer), Err(Errno::INVAL));
            assert_eq!((target, gate.occupant()), ([0; 4], None));

            let passage = gate.enter(7, ProcessId(1), &source).unwrap();
            assert_eq!(passage.copy(Direction::ToPeer, peer), Ok(4));
            assert_eq!(&target, b"abcd");
        }
    }
}
