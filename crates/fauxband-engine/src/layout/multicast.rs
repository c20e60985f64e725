//! The QPs that are attached to multicast groups.

use fauxband_transport::adapter::capacity;
use std::sync::atomic::{AtomicU32, AtomicU64};
use zerocopy::FromBytes;

#[derive(FromBytes)]
#[repr(C)]
pub struct Attachment {
    pub group: [AtomicU64; 2],
    /// 0, which no program's QP has, if the entry is free.
    pub qpn: AtomicU32,
}

/// Those of one adapter. Only the daemon changes them.
#[derive(FromBytes)]
#[repr(C)]
pub struct Attachments {
    pub used: AtomicU32,
    pub entries: [Attachment; capacity::ATTACHMENTS as usize],
}
