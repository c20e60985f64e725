//! Reaches programs' memory: their registered buffers, and rings that are not in the region.

use crate::{Engine, Pass};
use arrayvec::ArrayVec;
use fauxband_shm::{Direction, MAX_EXTENTS, Peer, extent_of, extent_of_mut};
use fauxband_transport::Busy;
use fauxband_transport::adapter::QueueMemory;
use fauxband_transport::context::Location;
use fauxband_transport::fault::Fault;
use fauxband_transport::indirect::Place;
use fauxband_transport::keys::{Denial, KeyContext};
use fauxband_transport::packet::{Buffers, DmaError, Payload};
use fauxband_wire::ib::Key;
use fauxband_wire::memory::{Extent, ProcessId};
use rustix::io::Errno;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

/// The most bytes that one packet stands for, and so one copy moves.
pub const SEGMENT: u32 = 1 << 20;
const CACHE_LINE: u64 = 64;

/// Splits `extent` so that its last cache line is written after the rest. The kernel copies
/// extents in order, but the stores within one may become visible in any order.
#[inline]
pub fn in_order(extent: Extent) -> impl Iterator<Item = Extent> {
    let last_line = extent.end().saturating_sub(1) & !(CACHE_LINE - 1);
    let head = last_line.saturating_sub(extent.address);
    let parts = [
        Extent::new(extent.address, head),
        Extent::new(extent.address + head, extent.length - head),
    ];
    parts.into_iter().filter(|part| part.length > 0)
}

fn total(extents: &[Extent]) -> u64 {
    extents.iter().map(|extent| extent.length).sum()
}

/// The bytes of `extents` from `skip` on, and at most `length` of them.
fn part(extents: &[Extent], mut skip: u64, mut length: u64) -> Vec<Extent> {
    let mut part = Vec::new();
    for extent in extents {
        let taken = extent.length.saturating_sub(skip).min(length);
        if taken > 0 {
            part.push(Extent::new(extent.address + skip, taken));
        }
        skip = skip.saturating_sub(extent.length);
        length -= taken;
    }
    part
}

/// Why a copy between this process and another did not happen.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Failure {
    Cancelled,
    Gone,
    Denied,
    /// After so many bytes.
    BadAddress(u64),
}

impl Engine {
    #[inline]
    pub(crate) fn shares_pids_with(&self, peer: ProcessId) -> bool {
        peer == self.me
            || !(self.slot().foreign.load(Relaxed)
                || self.tables.process(peer).foreign.load(Relaxed))
    }

    /// Whether `process_vm_*` are how this process reaches `peer`.
    #[inline]
    fn uses_process_vm(&self, peer: ProcessId) -> bool {
        self.shares_pids_with(peer)
            && self.denied[peer.slot()].load(Relaxed) != peer.0
            && self.host.tries_process_vm()
    }

    /// Reads a process's memory as the kernel would a system call's argument.
    pub fn read(&self, process: ProcessId, address: u64, into: &mut [u8]) -> bool {
        self.access(Direction::FromPeer, process, address, extent_of_mut(into))
    }

    pub fn write(&self, process: ProcessId, address: u64, from: &[u8]) -> bool {
        self.access(Direction::ToPeer, process, address, extent_of(from))
    }

    fn access(
        &self,
        direction: Direction,
        process: ProcessId,
        address: u64,
        local: Extent,
    ) -> bool {
        let remote = [Extent::new(address, local.length)];
        // A revoker may spoil the copy after the one that it saw. That is no bad address.
        let mut attempts =
            (0..1000).map(|_| Pass::new(self).transfer(direction, process, &[local], &remote));
        attempts.find(|outcome| *outcome != Err(Failure::Cancelled)) == Some(Ok(()))
    }
}

impl Pass<'_> {
    #[inline]
    pub(crate) fn copy(
        &self,
        from: Payload<'_>,
        to: Buffers<'_>,
        ordered: bool,
    ) -> Result<(), DmaError> {
        let me = self.engine.me;
        match from {
            _ if to.extents.is_empty() => Ok(()),
            _ if !Place::all_in_process(to.extents) => self.copy_pieces(from, to, ordered),
            Payload::Memory(buffers) | Payload::Mixed(&(_, buffers))
                if !Place::all_in_process(buffers.extents) =>
            {
                self.copy_pieces(from, to, ordered)
            }
            Payload::Inline(bytes) => self.push_in_order(&[extent_of(bytes)], to, ordered),
            Payload::Memory(from) if from.owner == me => {
                self.push_in_order(from.extents, to, ordered)
            }
            Payload::Memory(from) if to.owner == me => self.pull(from, to.extents),
            Payload::Memory(from) => {
                let mut bounce = vec![0; total(from.extents) as usize];
                self.pull(from, &[extent_of_mut(&mut bounce)])?;
                self.push_in_order(&[extent_of(&bounce)], to, ordered)
            }
            Payload::Mixed(&(head, rest)) => self.copy_mixed(head, rest, to, ordered),
        }
    }

    #[inline(never)]
    fn copy_mixed(
        &self,
        head: &[u8],
        rest: Buffers<'_>,
        to: Buffers<'_>,
        ordered: bool,
    ) -> Result<(), DmaError> {
        let mut local = ArrayVec::<Extent, MAX_EXTENTS>::from_iter([extent_of(head)]);
        if rest.owner == self.engine.me && local.try_extend_from_slice(rest.extents).is_ok() {
            return self.push_in_order(&local, to, ordered);
        }
        let mut bounce = vec![0; total(rest.extents) as usize];
        self.pull(rest, &[extent_of_mut(&mut bounce)])?;
        self.push_in_order(&[extent_of(head), extent_of(&bounce)], to, ordered)
    }

    /// Only RDMA writes ask for order, and they have one remote extent.
    #[inline]
    fn push_in_order(
        &self,
        local: &[Extent],
        to: Buffers<'_>,
        ordered: bool,
    ) -> Result<(), DmaError> {
        let remote: ArrayVec<Extent, 2> = match to.extents {
            &[extent] if ordered => in_order(extent).collect(),
            _ => return self.push(local, to.owner, to.extents),
        };
        match (local, &remote[..]) {
            // Each remote extent is pinned by itself, which costs half a microsecond. Where one
            // copy's stores come before the next one's anyway, cutting the source does as well.
            (&[source], &[head, tail]) if cfg!(target_arch = "x86_64") => {
                let last = Extent::new(source.address + head.length, tail.length);
                self.push(&[Extent::new(source.address, head.length), last], to.owner, to.extents)
            }
            _ => self.push(local, to.owner, &remote),
        }
    }

    #[inline]
    fn push(&self, local: &[Extent], peer: ProcessId, remote: &[Extent]) -> Result<(), DmaError> {
        self.transfer(Direction::ToPeer, peer, local, remote).map_err(|failure| {
            blame(
                failure,
                || fauxband_shm::is_usable(local, false),
                DmaError::BadTarget,
                DmaError::BadSource,
            )
        })
    }

    #[inline]
    pub(crate) fn pull(&self, from: Buffers<'_>, local: &[Extent]) -> Result<(), DmaError> {
        if !Place::all_in_process(from.extents) {
            let to = Buffers { owner: self.engine.me, extents: local };
            return self.copy_pieces(Payload::Memory(from), to, false);
        }
        self.transfer(Direction::FromPeer, from.owner, local, from.extents).map_err(|failure| {
            blame(
                failure,
                || fauxband_shm::is_usable(local, true),
                DmaError::BadSource,
                DmaError::BadTarget,
            )
        })
    }

    #[inline(always)]
    fn transfer(
        &self,
        direction: Direction,
        peer: ProcessId,
        local: &[Extent],
        remote: &[Extent],
    ) -> Result<(), Failure> {
        match self.in_one_call(direction, peer, local, remote) {
            Err(Failure::Denied) => self.through_memory_file(direction, peer, local, remote),
            outcome => outcome,
        }
    }

    /// Cannot be cancelled half-way.
    #[inline(always)]
    pub(crate) fn in_one_call(
        &self,
        direction: Direction,
        peer: ProcessId,
        local: &[Extent],
        remote: &[Extent],
    ) -> Result<(), Failure> {
        let thread = self.tables.thread_of(peer).ok_or(Failure::Gone)?;
        if !self.engine.uses_process_vm(peer) {
            return Err(Failure::Denied);
        }
        let outcome = self.through_gate(direction, peer, local, Peer::Thread(thread, remote));
        if outcome == Err(Failure::Denied) {
            self.engine.denied[peer.slot()].store(peer.0, Relaxed);
        }
        outcome
    }

    #[inline(never)]
    fn through_memory_file(
        &self,
        direction: Direction,
        peer: ProcessId,
        local: &[Extent],
        remote: &[Extent],
    ) -> Result<(), Failure> {
        let mut outcome = Err(Failure::Gone);
        self.engine.host.with_memory_file(peer, &mut |file| {
            let mut done = 0;
            outcome = remote.iter().try_for_each(|extent| {
                let local = part(local, done, extent.length);
                done += extent.length;
                self.through_gate(direction, peer, &local, Peer::MemoryFile(file, extent.address))
            });
        });
        outcome
    }

    #[inline(always)]
    fn through_gate(
        &self,
        direction: Direction,
        peer: ProcessId,
        local: &[Extent],
        way: Peer<'_>,
    ) -> Result<(), Failure> {
        let (slot, thread) = (self.engine.slot(), self.engine.host.thread_id());
        let passage = (1..).zip(&slot.gates).find_map(|(used, gate)| {
            if slot.gates_used.load(Relaxed) < used {
                slot.gates_used.fetch_max(used, SeqCst);
            }
            gate.enter(thread, peer, local)
        });
        let passage = passage.filter(|_| !self.is_stale()).ok_or(Failure::Cancelled)?;
        match passage.copy(direction, way) {
            Ok(moved) if moved == total(local) => Ok(()),
            Err(Errno::INVAL | Errno::NOMEM | Errno::INTR) => Err(Failure::Cancelled),
            Ok(0) | Err(Errno::SRCH) => Err(Failure::Gone),
            Err(Errno::PERM | Errno::NOSYS | Errno::ACCESS) => Err(Failure::Denied),
            _ if self.tables.thread_of(peer).is_none() => Err(Failure::Gone),
            short => Err(Failure::BadAddress(short.unwrap_or(0))),
        }
    }

    #[inline(always)]
    pub(crate) fn key(&self, key: Key) -> Result<KeyContext, Busy> {
        let Some(cell) = self.tables.key(key) else { return Ok(KeyContext::default()) };
        cell.read().map_or_else(|| self.patiently(|| cell.read()), Ok)
    }

    pub(crate) fn change_key(
        &self,
        key: Key,
        change: &dyn Fn(&mut KeyContext) -> Result<(), Denial>,
    ) -> Result<(), Denial> {
        let cell = self.tables.key(key).ok_or(Fault::NoSuchKey(key))?;
        let before = self.patiently(|| {
            cell.update(self.engine.me, |entry| {
                let before = *entry;
                change(entry).map(|()| before)
            })
        })??;
        if before.valid {
            self.revoke_and_wait(before.owner);
        }
        Ok(())
    }

    #[cold]
    fn private_queue(
        &self,
        direction: Direction,
        at: Location,
        local: Extent,
    ) -> Result<(), Denial> {
        // The last byte goes last.
        let body = local.length.saturating_sub(1);
        let split = [Extent::new(at.address, body), Extent::new(at.address.wrapping_add(body), 1)];
        let whole = [Extent::new(at.address, local.length)];
        let remote = if direction == Direction::ToPeer && body > 0 { &split[..] } else { &whole };
        self.transfer(direction, at.owner, &[local], remote).map_err(|failure| match failure {
            Failure::Cancelled => Denial::Busy,
            _ => Fault::QueueBroken.into(),
        })
    }
}

#[cold]
fn blame(
    failure: Failure,
    local_is_good: impl Fn() -> bool,
    remote: DmaError,
    local: DmaError,
) -> DmaError {
    match failure {
        Failure::Cancelled => DmaError::Busy,
        Failure::Gone | Failure::Denied => DmaError::Gone,
        Failure::BadAddress(_) if local_is_good() => remote,
        Failure::BadAddress(_) => local,
    }
}

impl QueueMemory for Pass<'_> {
    #[inline(always)]
    fn read(&self, at: Location, into: &mut [u8]) -> Result<(), Denial> {
        if !at.shared {
            return self.private_queue(Direction::FromPeer, at, extent_of_mut(into));
        }
        self.tables.arena_bytes(at.address, into.len()).ok_or(Fault::QueueBroken)?.read(into);
        Ok(())
    }

    #[inline(always)]
    fn word(&self, at: Location) -> Result<[u8; 4], Denial> {
        if at.shared {
            let word = self.tables.arena_bytes(at.address, 4).and_then(|bytes| bytes.load_word());
            return Ok(word.ok_or(Fault::QueueBroken)?);
        }
        // The kernel may copy byte by byte, so a value counts once it has been seen twice.
        let (mut word, mut again) = ([0; 4], [0; 4]);
        self.read(at, &mut again)?;
        for _ in 0..64 {
            self.read(at, &mut word)?;
            if word == std::mem::replace(&mut again, word) {
                return Ok(word);
            }
        }
        Err(Denial::Busy)
    }

    #[inline(always)]
    fn publish(&self, at: Location, bytes: &[u8]) -> Result<(), Denial> {
        if !at.shared {
            return self.private_queue(Direction::ToPeer, at, extent_of(bytes));
        }
        self.tables.arena_bytes(at.address, bytes.len()).ok_or(Fault::QueueBroken)?.publish(bytes);
        Ok(())
    }
}

/// Implements `Keys` and `Dma` for a type with a `pass` field.
macro_rules! reaches_memory_by_pass {
    ($type:ty) => {
        reaches_memory_by_pass!($type, |_: &$type, _| crate::memory::SEGMENT);
    };
    ($type:ty, $segment:expr) => {
        impl fauxband_transport::keys::Keys for $type {
            #[inline(always)]
            fn key(
                &self,
                key: fauxband_wire::ib::Key,
            ) -> Result<fauxband_transport::keys::KeyContext, Busy> {
                self.pass.key(key)
            }

            fn change_key(
                &mut self,
                key: fauxband_wire::ib::Key,
                change: &dyn Fn(&mut fauxband_transport::keys::KeyContext) -> Result<(), Denial>,
            ) -> Result<(), Denial> {
                self.pass.change_key(key, change)
            }

            fn list_entry(
                &self,
                key: &fauxband_transport::keys::KeyContext,
                index: u32,
            ) -> fauxband_transport::indirect::Entry {
                self.pass.list_entry(key, index)
            }

            fn change_list(
                &mut self,
                key: fauxband_wire::ib::Key,
                change: &dyn Fn(
                    &mut fauxband_transport::keys::KeyContext,
                )
                    -> Result<Vec<fauxband_transport::indirect::Entry>, Denial>,
            ) -> Result<(), Denial> {
                self.pass.change_list(key, change)
            }
        }

        impl fauxband_transport::packet::Dma for $type {
            #[inline]
            fn copy(
                &mut self,
                from: Payload<'_>,
                to: fauxband_transport::packet::Buffers<'_>,
                ordered: bool,
            ) -> Result<(), fauxband_transport::packet::DmaError> {
                self.pass.copy(from, to, ordered)
            }

            #[inline]
            fn copy_out(
                &mut self,
                from: Payload<'_>,
                into: &mut [u8],
            ) -> Result<(), fauxband_transport::packet::DmaError> {
                self.pass.copy_out(from, into)
            }

            #[inline]
            fn segment(&self, mtu: fauxband_wire::ib::Mtu) -> u32 {
                $segment(self, mtu)
            }
        }
    };
}
pub(crate) use reaches_memory_by_pass;
