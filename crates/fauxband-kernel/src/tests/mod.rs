//! Commands on a uverbs file, good and bad, down to the hardware's tables.

pub mod machine;
mod multicast;
mod netlink;
mod requests;

use fauxband_protocol::Effect;
use fauxband_transport::adapter::Stop;
use fauxband_wire::Errno;
use fauxband_wire::verbs::{AsyncEvent, ObjectKind};
use machine::Machine;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use requests::{Request, creations, uses};

fn errno(failure: crate::Failure) -> Errno {
    match failure.stop {
        Stop::Refused(refusal) => refusal.errno,
        Stop::Again => panic!("{} waits, though no lock is held", failure.command),
    }
}

#[derive(Clone, Debug)]
enum Damage {
    Byte(Index, u8),
    Word(Index, u32),
    Cut(Index),
    Noise(Index, Vec<u8>),
}

fn damage() -> impl Strategy<Value = Damage> {
    let edge =
        select(&[0, 1, 2, 0xff, 1 << 15, 0xffff, 1 << 22, i32::MAX as u32, 1 << 31, u32::MAX]);
    let byte = prop_oneof![0..40_u8, any::<u8>()];
    prop_oneof![
        4 => (any::<Index>(), byte).prop_map(|(at, to)| Damage::Byte(at, to)),
        4 => (any::<Index>(), edge).prop_map(|(at, to)| Damage::Word(at, to)),
        1 => any::<Index>().prop_map(Damage::Cut),
        1 => (any::<Index>(), vec(any::<u8>(), 200)).prop_map(|(at, to)| Damage::Noise(at, to)),
    ]
}

impl Damage {
    fn apply(&self, Request { bytes, .. }: &mut Request) {
        let length = bytes.len();
        let (start, new) = match self {
            Self::Byte(at, byte) => (at.index(length), vec![*byte]),
            Self::Word(at, word) => (at.index(length) & !3, word.to_ne_bytes().to_vec()),
            Self::Noise(at, noise) => (at.index(length), noise.clone()),
            Self::Cut(at) => return bytes.truncate(1 + at.index(length)),
        };
        bytes[start..].iter_mut().zip(new).for_each(|(byte, new)| *byte = new);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn damaged_requests_are_answered_and_leave_nothing_behind(
        good_ones in 0..40_usize,
        damaged in vec((any::<Index>(), vec(damage(), 1..4)), 100),
    ) {
        let script = [creations(), uses()].concat();
        let mut machine = Machine::after(&script[..good_ones.min(script.len())]);
        for (which, damages) in damaged {
            let mut request = which.get(&script).clone();
            damages.iter().for_each(|damage| damage.apply(&mut request));
            let before = machine.holdings();
            // A destruction stands even if its answer cannot be written.
            if machine.call(&request).is_err_and(|failure| errno(failure) != Errno::EFAULT) {
                assert_eq!(machine.holdings(), before, "{request:?}");
            }
        }
        machine.close_everything();
        assert_eq!(machine.holdings(), Default::default());
    }
}

#[test]
fn release_frees_every_object_and_its_pages() {
    let mut machine = Machine::after(&creations());
    let (counts, pages) = machine.holdings();
    assert_eq!([counts.pds, counts.mrs, counts.mws, counts.ahs], [2, 1, 1, 1]);
    assert_eq!([counts.cqs, counts.srqs, counts.qps, pages], [3, 1, 3, 15]);
    assert_eq!(machine.call(&requests::free_pd()).map_err(errno), Err(Errno::EBUSY));
    machine.close_everything();
    assert_eq!(machine.holdings(), Default::default());
}

#[test]
fn what_the_program_cannot_be_told_of_is_taken_back() {
    let script = creations();
    for (position, request) in script.iter().enumerate() {
        for writes in 0.. {
            let mut machine = Machine::after(&script[..position]);
            let before = machine.holdings();
            machine.program.writes_left = writes;
            let Err(failure) = machine.call(request) else {
                assert!(writes > 0 && machine.holdings() != before, "request {position}");
                break;
            };
            assert_eq!(
                (errno(failure), machine.holdings()),
                (Errno::EFAULT, before),
                "request {position}"
            );
            let undoes =
                |effect: &Effect| matches!(effect, Effect::Destroyed(..) | Effect::Deregistered(_));
            assert!(machine.program.effects.iter().all(undoes), "request {position}");
        }
    }
}

#[test]
fn events_reach_a_context_that_was_opened_at_the_second_try() {
    let mut machine = Machine::new();
    machine.program.writes_left = 0;
    assert_eq!(machine.call(&requests::open_context()).map_err(errno), Err(Errno::EFAULT));
    machine.program.writes_left = u32::MAX;
    machine.call(&requests::open_context()).unwrap();
    machine.call(&requests::new_cq()).unwrap();
    let reader = machine.kernel.raise_event(ObjectKind::Cq, 0, AsyncEvent::CqError);
    assert_eq!(reader, Some(machine.program.last_file));
}
