//! Mellanox's own classes.

use super::Query;
use crate::Subnet;
use fauxband_wire::layout::read_any_length;
use fauxband_wire::mad::vendor::{GENERAL_INFO, GeneralInfo};
use fauxband_wire::mad::{CLASS_PORT_INFO, ClassPortInfo, Mad, Status, class, fill};

/// A Quantum switch's, which every switch here reports.
const SWITCH_FIRMWARE: [u16; 3] = [27, 2010, 5042];
const SWITCH_BOARD: &str = "MT_0000000063";

impl Subnet {
    pub(super) fn answer_vendor(&self, query: Query, reply: &mut Mad) -> Result<(), Status> {
        let node = &self.nodes[self.place(query.port).node as usize];
        match (reply.header.class, query.attribute, query.is_set) {
            (_, CLASS_PORT_INFO, false) => {
                fill(&mut reply.body[size_of::<u64>()..], ClassPortInfo::of(1, 0))
            }
            (class::VENDOR_10, GENERAL_INFO, false) => {
                let (firmware, board_id) = match node.model {
                    Some(model) => (model.firmware, model.board_id),
                    None => (SWITCH_FIRMWARE, SWITCH_BOARD),
                };
                let info = GeneralInfo {
                    device_id: node.device_id,
                    uptime: (self.now / 1_000_000_000) as u32,
                    short_firmware: firmware.map(|part| part as u8),
                    firmware: firmware.map(u32::from),
                    board_id: read_any_length(board_id.as_bytes()),
                    ..GeneralInfo::default()
                };
                fill(&mut reply.body, info);
            }
            _ => return Err(Status::NO_SUCH_ATTRIBUTE),
        }
        Ok(())
    }
}
