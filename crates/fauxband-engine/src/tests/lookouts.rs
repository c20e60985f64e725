//! Two engine threads that work in turns, until one stops coming.

use super::fabric::Fabric;
use super::host::Program;
use crate::lookout::Lookout;
use std::sync::atomic::Ordering::Relaxed;

const BEAT: u64 = 20_000;
const TURNS: u64 = 100;

/// How many beats after its partner was due the other reports it, in a thousand.
fn reports(fabric: &mut Fabric, befall: impl FnOnce(&Program)) -> Vec<u64> {
    let mut pair = [(); 2].map(|()| (fabric.admit(), Lookout::default()));
    for now in (0..TURNS).map(|turn| turn * BEAT) {
        for (program, lookout) in &mut pair {
            assert_eq!(lookout.after_look(&program.engine, now, now + BEAT, true), None);
        }
    }
    let [(waiting, mut lookout), (partner, _)] = pair;
    befall(&partner);
    let is_reported = |beats: &u64| {
        let now = (TURNS + beats) * BEAT;
        let late = lookout.after_look(&waiting.engine, now, now + BEAT, false);
        late.inspect(|&thread| assert_eq!(thread, std::process::id())).is_some()
    };
    (0..1000).filter(is_reported).collect()
}

#[test]
fn a_partner_that_is_kept_waiting_is_reported_ever_more_seldom() {
    let beats = reports(&mut Fabric::new(), |_| ());
    assert_eq!(beats[..6], [5, 7, 9, 12, 15, 19]);
    assert_eq!(beats.iter().filter(|&&beats| beats >= 500).count(), 3);
}

#[test]
fn a_partner_whose_thread_id_may_be_anothers_is_never_reported() {
    let mut fabric = Fabric::new();
    assert_eq!(reports(&mut fabric, |it| it.engine.slot().foreign.store(true, Relaxed)), []);
    assert_eq!(reports(&mut fabric, |it| it.engine.slot().heartbeat.stop()), []);
}
