//! Other processes' `/proc/self/mem`, for where `process_vm_*` are denied. A few are kept open.

use crate::private_fd::PrivateFd;
use crate::settings::Settings;
use fauxband_protocol::Request;
use fauxband_wire::memory::ProcessId;
use rustix::fd::{AsFd, BorrowedFd};
use std::sync::{PoisonError, RwLock};

const KEPT: usize = 32;

/// By the process's slot.
#[derive(Default)]
pub struct MemoryFiles([RwLock<Option<(ProcessId, PrivateFd)>>; KEPT]);

/// On a connection of its own, because a command may be waiting for the copy that needs this.
fn fetch(settings: &Settings, process: ProcessId) -> Option<PrivateFd> {
    let mut channel = crate::connection::open(settings).ok()?;
    channel.send(&Request::MemoryFile(process), &[]).ok()?;
    PrivateFd::new(channel.receive().ok()?.1.pop()?).ok()
}

impl MemoryFiles {
    pub fn with(
        &self,
        settings: &Settings,
        process: ProcessId,
        with: &mut dyn FnMut(BorrowedFd<'_>),
    ) {
        let place = &self.0[process.slot() % KEPT];
        if let Some((owner, file)) = &*place.read().unwrap_or_else(PoisonError::into_inner)
            && *owner == process
        {
            return with(file.as_fd());
        }
        let mut place = place.write().unwrap_or_else(PoisonError::into_inner);
        *place = None;
        if let Some(file) = fetch(settings, process) {
            with(file.as_fd());
            *place = Some((process, file));
        }
    }
}
