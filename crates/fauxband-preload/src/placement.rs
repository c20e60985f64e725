//! Which cores the engine thread runs on.

use fauxband_engine::Engine;
use rustix::process::{Pid, getpid};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// An adapter does not run on its program's core. If the program is bound to some of the fabric's
/// cores, the calling thread moves to the others. Returns whether it has.
pub fn leave_programs_cores(engine: &Engine) -> bool {
    other_cores(engine).is_some_and(|cores| sched_setaffinity(None, &cores).is_ok())
}

fn other_cores(engine: &Engine) -> Option<CpuSet> {
    let daemon = Pid::from_raw(engine.daemon_thread()?.try_into().ok()?)?;
    let mut cores = sched_getaffinity(Some(daemon)).ok()?;
    let programs = sched_getaffinity(Some(getpid())).ok()?;
    (0..CpuSet::MAX_CPU).filter(|&core| programs.is_set(core)).for_each(|core| cores.unset(core));
    (cores.count() > 0).then_some(cores)
}
