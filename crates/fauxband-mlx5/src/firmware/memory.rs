//! Protection domains, doorbell pages and memory keys.

use super::{Command, Object, Session, opcode};
use crate::models::{MAX_PDS, MAX_UARS};
use fauxband_transport::adapter::Outcome;
use fauxband_transport::keys::KeyContext;
use fauxband_wire::ib::Key;
use fauxband_wire::verbs::ObjectKind;

/// The commands that make an object that is nothing but a number.
#[derive(Clone, Copy)]
pub enum Allocate {
    Pd,
    Uar,
}

impl Command for Allocate {
    type Output = u32;

    fn opcode(&self) -> u16 {
        match self {
            Self::Pd => opcode::ALLOC_PD,
            Self::Uar => opcode::ALLOC_UAR,
        }
    }

    fn run(self, session: &mut Session<'_>) -> Outcome<u32> {
        let (kind, numbers) = match self {
            Self::Pd => (ObjectKind::Pd, 1..MAX_PDS + 1),
            Self::Uar => (ObjectKind::Uar, 1..MAX_UARS),
        };
        let number = session.free_number(kind, numbers)?;
        session.insert((kind, number), Object::default());
        Ok(number)
    }
}

pub struct CreateMkey(pub KeyContext);

impl Command for CreateMkey {
    type Output = Key;

    fn opcode(&self) -> u16 {
        opcode::CREATE_MKEY
    }

    fn run(self, session: &mut Session<'_>) -> Outcome<Key> {
        let pd = (ObjectKind::Pd, self.0.pd);
        session.object(pd)?;
        let key = session.hardware.create_key(self.0)?;
        let object = Object { uses: [pd].into_iter().collect(), ..Object::default() };
        session.insert((ObjectKind::Mr, key.index()), object);
        Ok(key)
    }
}

/// Gives a key a new context. Linux does this by a UMR request on a QP of its own, so the opcode
/// is that of the request.
pub struct ReplaceMkey(pub KeyContext);

impl Command for ReplaceMkey {
    type Output = ();

    fn opcode(&self) -> u16 {
        0x25
    }

    fn run(self, session: &mut Session<'_>) -> Outcome<()> {
        let (name, pd) = ((ObjectKind::Mr, self.0.key.index()), (ObjectKind::Pd, self.0.pd));
        session.object(name)?;
        session.object(pd)?;
        session.hardware.replace_key(self.0)?;
        let before = std::mem::replace(&mut session.object(name)?.uses, [pd].into_iter().collect());
        session.count_uses(&before, -1);
        session.count_uses(&[pd], 1);
        Ok(())
    }
}
