//! What the data path tells the daemon.

use super::fabric::Fabric;
use crate::{Notice, Pass};
use fauxband_transport::fault::{Consequence, Fault};
use fauxband_transport::report::{Action, FailedRequest, Report};
use fauxband_wire::ib::{Key, Lid, Qpn};
use fauxband_wire::memory::{Extent, ProcessId};
use fauxband_wire::verbs::Status;

/// No fault has more in it, and numbers are encoded the longer the larger they are.
fn largest() -> Notice {
    let extent = Extent::new(u64::MAX, u64::MAX);
    Notice::Fault {
        adapter: u32::MAX,
        qpn: Qpn(u32::MAX),
        owner: ProcessId(u32::MAX),
        consequence: Consequence::SendFailed(Status::RnrRetriesExceeded),
        fault: Fault::KeyRange { key: Key(u32::MAX), covers: extent, asked: extent },
    }
}

#[test]
fn the_largest_notice_fits_a_record() {
    let mut fabric = Fabric::new();
    Pass::new(&fabric.admit().engine).notify(largest());
    assert_eq!(fabric.control.take_notices(), [largest()]);
}

#[test]
fn the_largest_failed_request_fits_a_record() {
    let Notice::Fault { adapter, qpn, owner, fault, .. } = largest() else { unreachable!() };
    let failed = FailedRequest {
        adapter,
        qpn,
        action: Action::Other,
        length: u64::MAX,
        destination: (Lid(u16::MAX), qpn),
        status: Status::RetriesExceeded,
        fault: Fault::Unanswered(u8::MAX),
        silence: Some(fault),
    };
    let (notice, mut fabric) = (Notice::Report(owner, Report::Failed(failed)), Fabric::new());
    Pass::new(&fabric.admit().engine).notify(notice);
    assert_eq!(fabric.control.take_notices(), [notice]);
}

#[test]
fn a_flood_of_faults_is_counted_and_leaves_room_for_events() {
    const FLOOD: usize = 10_000;
    let mut fabric = Fabric::new();
    let program = fabric.admit();
    let pass = Pass::new(&program.engine);
    (0..FLOOD).for_each(|_| pass.notify(largest()));
    pass.notify(Notice::Completion(7));
    let notices = fabric.control.take_notices();
    let (faults, rest) = notices.split_last_chunk().unwrap();
    assert_eq!(rest, &[Notice::Completion(7), Notice::Lost((FLOOD - faults.len()) as u32)]);
}
