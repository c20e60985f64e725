//! MADs that go straight through a umad file's socket, each as one datagram, without a call.
//!
//! A `write` has to report its errors, so only one that is sure to succeed may take this way.

use fauxband_wire::ib::Lid;
use fauxband_wire::layout::read_any_length;
use fauxband_wire::mad::{Mad, class};
use fauxband_wire::umad::Header;
use serde::{Deserialize, Serialize};
use zerocopy::FromBytes;

/// In the socket, in place of a message of more than one MAD, which takes a call to read.
pub const LONG_MESSAGE_TOKEN: [u8; 1] = [0];

/// What a process has to know of a umad file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shortcut {
    pub header_length: u8,
    pub port: u8,
    /// A bit for each agent on QP 0 that has no RMPP.
    pub plain_agents: u32,
    /// Of the requests that have been written. One above it cannot be a duplicate.
    pub highest_transaction: Option<u32>,
}

impl Shortcut {
    /// Whether a write that starts with `bytes` and is `length` long is sure to succeed. It must
    /// be shown all that are written.
    pub fn admits(&mut self, bytes: &[u8], length: usize) -> bool {
        let Some((header, message)) = bytes.split_at_checked(self.header_length.into()) else {
            return false;
        };
        let (header, mad): (Header, Mad) = (read_any_length(header), Mad::starting(message));
        let (smp, transaction) = (mad.smp(), Some(mad.header.transaction.get() as u32));
        if mad.header.is_response() || transaction <= self.highest_transaction {
            return false;
        }
        self.highest_transaction = transaction;
        let leaves_by_own_port = !smp.header.is_returning()
            && smp.header.hop_pointer == 0
            && (1..smp.initial_path.len()).contains(&smp.header.hop_count.into())
            && smp.dr_slid == Lid::PERMISSIVE.0
            && smp.initial_path[1] == self.port;
        length == bytes.len()
            && Mad::ref_from_bytes(message).is_ok()
            && self.plain_agents.checked_shr(header.id).is_some_and(|agents| agents & 1 != 0)
            && header.grh_present == 0
            && (mad.header.class != class::DIRECTED_ROUTE || leaves_by_own_port)
    }
}
