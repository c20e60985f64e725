//! What it costs to register memory.

use anyhow::Result;

use crate::probe::{Quantity, Readings, last_numbers};
use crate::rig::{Build, Rig, Side, Threads, output};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Registration {
    /// 10 GiB that was never touched.
    Untouched,
    /// 1 GiB in use.
    InUse,
    /// The same, watched for its peak of memory, which would disturb the timing.
    InUseWatched,
    /// 4 KiB, registered and deregistered.
    Small,
    /// The same with another page each time.
    SmallOnce,
}

pub fn measure(rig: &Rig, what: Registration, threads: Threads, build: Build) -> Result<Readings> {
    let mut fabric = rig.fabric_of(build, &[])?;
    fabric.threads = threads;
    let program = rig.path("registration");
    let on_one_core = |mode| output(fabric.run(Side::Client, &program).arg(mode));
    Ok(match what {
        Registration::Untouched => {
            let [time, resident] = last_numbers(&on_one_core("untouched")?)?;
            vec![(Quantity::WallTime, time), (Quantity::PeakMemory, resident)]
        }
        Registration::InUse => {
            let [time, faulting] = last_numbers(&on_one_core("in-use")?)?;
            vec![(Quantity::WallTime, time), (Quantity::FaultingTime, faulting)]
        }
        Registration::InUseWatched => {
            // The watcher needs a core of its own.
            let [twice] = last_numbers(&output(fabric.run_unpinned(&program).arg("held-twice"))?)?;
            vec![(Quantity::PeakMemory, twice)]
        }
        Registration::Small | Registration::SmallOnce => {
            let mode = if what == Registration::Small { "small" } else { "small-once" };
            let [time] = last_numbers(&on_one_core(mode)?)?;
            vec![(Quantity::CycleTime, time)]
        }
    })
}
