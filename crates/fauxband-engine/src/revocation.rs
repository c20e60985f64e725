//! Takes access to memory away without hanging on a copier that is stopped, and without letting it
//! copy when it resumes.
//!
//! A copier enters a gate, then checks that the count of revocations is what it was before it
//! looked at any key. A revoker changes the key, raises the count, then looks at the gates. So a
//! copy is either abandoned or seen. One that is seen is cancelled, which works unless the kernel
//! has started it; and a thread that is stopped is not in the middle of that system call.

use crate::Pass;
use crate::tables::Tables;
use fauxband_wire::memory::ProcessId;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

/// How long to wait for a thread that seems to run and gets nowhere, in nanoseconds: one in a
/// frozen cgroup, or spinning in a signal handler. No copy takes nearly so long.
pub const PATIENCE: u64 = 5_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ThreadState {
    Running,
    /// Stopped, or asleep in a way that no copy is.
    Idle,
    Zombie,
    Missing,
}

pub fn thread_state(pid: u32, thread: u32) -> ThreadState {
    let stat = match fauxband_shm::read_file(&format!("/proc/{pid}/task/{thread}/stat")) {
        Ok(stat) => stat,
        Err(rustix::io::Errno::NOENT | rustix::io::Errno::SRCH) => return ThreadState::Missing,
        Err(_) => return ThreadState::Running,
    };
    // The state follows the name, which is in brackets and may hold anything.
    match stat.iter().rposition(|&byte| byte == b')').and_then(|end| stat.get(end + 2)) {
        Some(b'T' | b't' | b'S') => ThreadState::Idle,
        Some(b'Z' | b'X') => ThreadState::Zombie,
        _ => ThreadState::Running,
    }
}

/// A copy that was under way when access was taken away.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Straggler {
    process: usize,
    gate: usize,
    ticket: u64,
    deadline: u64,
}

impl Straggler {
    fn has_left(&self, tables: &Tables) -> bool {
        let occupant = tables.processes[self.process].gates[self.gate].occupant();
        occupant.is_none_or(|(ticket, ..)| ticket != self.ticket)
    }

    pub fn is_harmless(&self, tables: &Tables) -> bool {
        let slot = &tables.processes[self.process];
        let pid = slot.pid.load(Relaxed);
        let thread = if slot.foreign.load(Relaxed) { pid } else { self.ticket as u32 };
        self.has_left(tables)
            || thread_state(pid, thread) != ThreadState::Running
            || fauxband_shm::now() > self.deadline
    }
}

/// Cancels the copies to, from or by `owner`, or with [`ProcessId::NONE`] all. Call it after the
/// change that forbids them.
pub fn revoke(tables: &Tables, owner: ProcessId) -> Vec<Straggler> {
    tables.header.revocations.fetch_add(1, SeqCst);
    let used = tables.header.processes_used.load(SeqCst) as usize;
    let mut stragglers = Vec::new();
    for (process, slot) in tables.processes.iter().enumerate().take(used) {
        let gates = slot.gates.iter().enumerate().take(slot.gates_used.load(SeqCst) as usize);
        for (index, gate) in gates {
            if let Some((ticket, _, peer)) = gate.occupant()
                && (peer == owner || process == owner.slot() || owner == ProcessId::NONE)
            {
                gate.cancel();
                let deadline = fauxband_shm::now() + PATIENCE;
                stragglers.push(Straggler { process, gate: index, ticket, deadline });
            }
        }
    }
    stragglers
}

impl Pass<'_> {
    pub(crate) fn revoke_and_wait(&self, owner: ProcessId) {
        for straggler in revoke(self.tables, owner) {
            while self.patiently(|| straggler.has_left(self.tables).then_some(())).is_err()
                && !straggler.is_harmless(self.tables)
            {}
        }
    }
}
