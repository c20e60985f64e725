//! The firmware: one set of typed commands over one table of objects, whoever sends them.

mod management;
mod memory;
mod qp;
mod queues;

#[cfg(test)]
mod tests;

pub use management::*;
pub use memory::*;
pub use qp::*;
pub use queues::*;

use arrayvec::ArrayVec;
use fauxband_transport::adapter::{Cause, Hardware, Outcome, QueuePages, Refusal, Stop};
use fauxband_transport::context::Slot;
use fauxband_wire::Errno;
use fauxband_wire::ib::Key;
use fauxband_wire::verbs::ObjectKind;
use std::collections::HashMap;
use std::ops::Range;

/// The user context that a command comes from. Objects belong to the one that made them.
pub type Uid = u32;

pub trait Command {
    type Output;

    /// `MLX5_CMD_OP_*`.
    fn opcode(&self) -> u16;
    fn run(self, session: &mut Session<'_>) -> Outcome<Self::Output>;
}

/// `MLX5_CMD_STAT_*`, and the errno that Linux makes of it.
fn status_of(cause: &Cause) -> (u8, Errno) {
    match cause {
        Cause::NoSuchObject { .. } => (0x05, Errno::EINVAL),
        Cause::Exhausted(_) | Cause::TooManyAttachments => (0x08, Errno::ENOMEM),
        Cause::InUse { .. } => (0x09, Errno::EINVAL),
        Cause::WrongState { .. } => (0x10, Errno::EINVAL),
        Cause::CqTooFull { .. } => (0x40, Errno::EINVAL),
        _ => (0x03, Errno::EINVAL),
    }
}

fn failed(opcode: u16, cause: Cause) -> Stop {
    let (status, errno) = status_of(&cause);
    Refusal::new(errno, Cause::Firmware { opcode, status, cause: cause.into() }).into()
}

/// An object's kind and number. A key, of a region or a window, is an `Mr` by its index.
type Name = (ObjectKind, u32);

#[derive(Default)]
struct Object {
    uid: Uid,
    slot: Slot,
    users: u32,
    uses: ArrayVec<Name, 5>,
    /// The ring, then the doorbell record.
    pages: ArrayVec<QueuePages, 2>,
    /// Of a CQ.
    entry_size: u32,
    qp: Option<Box<QpExtras>>,
}

#[derive(Default)]
pub struct Firmware {
    objects: HashMap<Name, Object>,
    /// Numbers rise and wrap, so that a stale one seldom names a new object.
    last_numbers: HashMap<ObjectKind, u32>,
}

impl Firmware {
    pub fn execute<C: Command>(
        &mut self,
        hardware: &mut dyn Hardware,
        uid: Uid,
        command: C,
    ) -> Outcome<C::Output> {
        let opcode = command.opcode();
        command.run(&mut Session { firmware: self, hardware, uid }).map_err(|stop| match stop {
            Stop::Again => Stop::Again,
            Stop::Refused(Refusal { cause, .. }) => failed(opcode, cause),
        })
    }

    pub fn owns(&self, uid: Uid, kind: ObjectKind, number: u32) -> bool {
        self.objects.get(&(kind, number)).is_some_and(|object| object.uid == uid)
    }
}

pub struct Session<'a> {
    firmware: &'a mut Firmware,
    hardware: &'a mut dyn Hardware,
    uid: Uid,
}

impl Session<'_> {
    fn object(&mut self, (kind, number): Name) -> Outcome<&mut Object> {
        let found = self.firmware.objects.get_mut(&(kind, number));
        let missing = || Refusal::invalid(Cause::NoSuchObject { kind, handle: number }).into();
        found.filter(|object| object.uid == self.uid).ok_or_else(missing)
    }

    fn free_number(&mut self, kind: ObjectKind, numbers: Range<u32>) -> Outcome<u32> {
        let next = self.firmware.last_numbers.get(&kind).map_or(numbers.start, |last| last + 1);
        let is_free = |number: &u32| !self.firmware.objects.contains_key(&(kind, *number));
        let mut candidates = (next..numbers.end).chain(numbers.start..next);
        Ok(candidates.find(is_free).ok_or(Refusal::exhausted(kind))?)
    }

    /// Adds an object. The caller has looked up all that it uses.
    fn insert(&mut self, name: Name, object: Object) {
        self.count_uses(&object.uses, 1);
        self.firmware.last_numbers.insert(name.0, name.1);
        self.firmware.objects.insert(name, Object { uid: self.uid, ..object });
    }

    fn count_uses(&mut self, uses: &[Name], change: i32) {
        for name in uses {
            if let Some(used) = self.firmware.objects.get_mut(name) {
                used.users = used.users.saturating_add_signed(change);
            }
        }
    }
}

/// The commands that destroy an object, which differ only in their opcode.
pub struct Destroy {
    pub kind: ObjectKind,
    pub number: u32,
}

impl Command for Destroy {
    type Output = ();

    fn opcode(&self) -> u16 {
        match self.kind {
            ObjectKind::Mr | ObjectKind::Mw => 0x202,
            ObjectKind::Cq => 0x401,
            ObjectKind::Qp => 0x501,
            ObjectKind::Srq => 0x701,
            ObjectKind::Pd | ObjectKind::Ah => 0x801,
            ObjectKind::Uar => 0x803,
        }
    }

    fn run(self, session: &mut Session<'_>) -> Outcome<()> {
        let Self { kind, number } = self;
        let &mut Object { slot, users, .. } = session.object((kind, number))?;
        if users > 0 {
            return Err(Refusal::invalid(Cause::InUse { kind, users }).into());
        }
        match kind {
            ObjectKind::Mr => session.hardware.destroy_key(Key::new(number, 0))?,
            ObjectKind::Cq => session.hardware.destroy_cq(slot),
            ObjectKind::Srq => session.hardware.destroy_srq(slot),
            ObjectKind::Qp => session.hardware.destroy_qp(slot),
            ObjectKind::Pd | ObjectKind::Uar | ObjectKind::Mw | ObjectKind::Ah => {}
        }
        if let Some(object) = session.firmware.objects.remove(&(kind, number)) {
            session.count_uses(&object.uses, -1);
        }
        Ok(())
    }
}
