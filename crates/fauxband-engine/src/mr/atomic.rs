//! Atomics: a read and a write of the target's memory, under a lock of its adapter.
//!
//! Unrelated programs share these locks, so a holder that is stopped or dead must not keep one.
//! A revocation cancels whatever it has still to copy, after which the lock can simply be broken.

use super::Regions;
use crate::dma::Scope;
use fauxband_transport::context::AdapterId;
use fauxband_transport::packet::{Atomic, Buffers, DmaError, Payload};
use fauxband_wire::memory::{Extent, ProcessId};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

/// How many times as long as for other locks to wait before breaking one.
const WAITS: u32 = 16;

impl Regions<'_> {
    /// Returns the value before.
    pub(crate) fn atomic(
        &self,
        adapter: AdapterId,
        owner: ProcessId,
        address: u64,
        atomic: Atomic,
    ) -> Result<u64, DmaError> {
        let locks = &self.dma.tables().adapter(adapter).atomic_locks;
        // By the place in a page, which is the same through every mapping of the memory.
        let lock = &locks[(address / u64::from(Atomic::LENGTH)) as usize % locks.len()].0;
        // Threads that have the same token are cancelled by the same revocation.
        let token = self.dma.revocations << u32::BITS | u64::from(self.dma.spaces.me.0);
        let take = || lock.compare_exchange(0, token, SeqCst, Relaxed).ok();
        if !(0..WAITS).any(|_| self.dma.spin(take).is_ok()) {
            self.break_lock(lock);
            return Err(DmaError::Busy);
        }
        let original = self.read_and_change(owner, address, atomic);
        _ = lock.compare_exchange(token, 0, SeqCst, Relaxed);
        original
    }

    #[cold]
    fn break_lock(&self, lock: &AtomicU64) {
        if let token @ 1.. = lock.load(SeqCst) {
            self.dma.spaces.revoke_and_wait(Scope::All(ProcessId(token as u32)));
            _ = lock.compare_exchange(token, 0, SeqCst, Relaxed);
        }
    }

    fn read_and_change(
        &self,
        owner: ProcessId,
        address: u64,
        atomic: Atomic,
    ) -> Result<u64, DmaError> {
        let target = Buffers { owner, extents: &[Extent::new(address, Atomic::LENGTH.into())] };
        let mut bytes = [0; Atomic::LENGTH as usize];
        self.copy_out(Payload::Memory(target), &mut bytes).map_err(|error| match error {
            DmaError::BadSource => DmaError::BadTarget,
            other => other,
        })?;
        let original = u64::from_ne_bytes(bytes);
        let changed = atomic.apply(original);
        if changed != original {
            self.copy(Payload::Inline(&changed.to_ne_bytes()), target, false)?;
        }
        Ok(original)
    }
}
