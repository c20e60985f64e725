//! The parts of a QP that are reached without its locks.

use fauxband_shm::AtomicFlag;
use fauxband_transport::context::DcContext;
use fauxband_transport::counters::QCounter;
use std::sync::atomic::{AtomicU8, AtomicU32};
use zerocopy::FromBytes;

#[derive(FromBytes)]
#[repr(C)]
pub struct SharedMigration {
    pub state: AtomicU8,
    /// A peer that is on the wrong path asks again with every retry, and that is one event.
    pub has_refused: AtomicFlag,
}

/// What commands read and change without a lock.
#[derive(FromBytes)]
#[repr(C)]
pub struct SharedDc {
    /// Of an initiator: one more than the number of each stream that has failed.
    pub failed_streams: [AtomicU32; DcContext::MOST_FAILED_STREAMS as usize],
    /// These two are of a target.
    pub key_violations: AtomicU32,
    pub reports_key_violation: AtomicFlag,
}

/// A QP's errors. Its responder counts the requests that it carries out.
#[derive(FromBytes)]
#[repr(C)]
pub struct Tally(pub [AtomicU32; QCounter::COUNT]);
