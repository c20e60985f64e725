//! A thread that gives up its core while it waits first does the work that it has posted.

use super::hooks;
use crate::{KeptErrno, attachment, inside};
use libc::c_int;
use std::sync::atomic::Ordering::Relaxed;

/// Otherwise its messages would wait for the engine thread, behind every other process that spins.
fn serve_own_doorbells() {
    let queues = attachment::current().map(|attachment| &attachment.queues);
    if let Some(queues) = queues.filter(|queues| queues.rings_by_itself.load(Relaxed)) {
        let _errno = KeptErrno::new();
        _ = inside(|| {
            queues.serve_doorbells_in_passing();
            Ok(())
        });
    }
}

hooks! {
    sched_yield: () -> c_int = |next| {
        serve_own_doorbells();
        next()
    };
}
