//! QP numbers that no QP has. rdma_cm tells connections apart by their QPs' numbers, so one that
//! carries its traffic by DC asks for such a number.

use super::{Command, Name, Object, Session, opcode};
use fauxband_transport::adapter::{Outcome, at_most, capacity};
use fauxband_wire::ib::Qpn;
use fauxband_wire::verbs::ObjectKind;

/// CREATE_GENERAL_OBJECT for a block of them. Gives the object, and its first number.
pub struct ReserveQpns {
    pub log_count: u8,
}

impl ReserveQpns {
    pub const OBJECT_TYPE: u16 = 0x2c;
    pub const LOG_BLOCK: u8 = 6;
    /// They come after those of real QPs, and the last block would have that of multicast.
    pub const BLOCKS: std::ops::Range<u32> =
        capacity::QP_NUMBERS >> Self::LOG_BLOCK..Qpn::MULTICAST.0 >> Self::LOG_BLOCK;
}

impl Command for ReserveQpns {
    type Output = (Name, u32);

    fn opcode(&self) -> u16 {
        opcode::CREATE_GENERAL_OBJECT
    }

    fn run(self, session: &mut Session<'_>) -> Outcome<Self::Output> {
        at_most("log2 of the QP numbers to reserve", self.log_count, Self::LOG_BLOCK)?;
        let block = session.free_number(ObjectKind::Vendor, Self::BLOCKS)?;
        session.insert((ObjectKind::Vendor, block), Object::default());
        Ok(((ObjectKind::Vendor, block), block << Self::LOG_BLOCK))
    }
}
