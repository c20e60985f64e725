//! The `ioctl` methods and attributes that a driver adds to those of the core.

use super::Outcome;
use fauxband_wire::verbs::ObjectKind;

/// The attributes of an `ioctl` method.
pub trait Attributes {
    fn has(&self, id: u16) -> bool;
    /// A number of 4 or 8 bytes that must fit in 4.
    fn word(&self, id: u16) -> Outcome<u32>;
    fn constant(&self, id: u16) -> Outcome<u64>;
    /// Checks that an attribute has `length` bytes at least, and returns how many.
    fn room(&self, id: u16, length: usize) -> Outcome<usize>;
    fn output(&mut self, id: u16, bytes: &[u8]);
}

/// What a driver's own method is given.
pub trait Arguments: Attributes {
    /// One of [`DriverMethod::inputs`]. Empty if it was left out.
    fn input(&self, id: u16) -> &[u8];
    /// The driver's number for the object whose handle is in this attribute.
    fn object(&mut self, id: u16, kind: ObjectKind) -> Outcome<u32>;
    /// The same, and the object that the method creates keeps that one from being destroyed.
    fn uses(&mut self, id: u16, kind: ObjectKind) -> Outcome<u32>;
}

/// A method in the driver's own namespace.
#[derive(Clone, Copy)]
pub struct DriverMethod {
    pub name: &'static str,
    pub attributes: &'static [u16],
    /// The attributes whose bytes are copied from the program.
    pub inputs: &'static [u16],
    pub role: MethodRole,
}

/// What the core does for a method, with the attribute that has the handle.
#[derive(Clone, Copy)]
pub enum MethodRole {
    Plain,
    Creates(ObjectKind, u16),
    /// The driver is asked to destroy the object, and not to run the method.
    Destroys(ObjectKind, u16),
}
