//! The `ioctl` methods in a driver's own namespace.

use super::Command;
use super::attributes::Bundle;
use crate::objects::{Name, Object, Objects};
use fauxband_transport::adapter::*;
use fauxband_wire::verbs::ObjectKind;

struct Invocation<'a> {
    bundle: &'a mut Bundle,
    objects: &'a mut Objects,
    inputs: Vec<(u16, Vec<u8>)>,
    uses: Vec<Name>,
}

impl Attributes for Invocation<'_> {
    fn has(&self, id: u16) -> bool {
        self.bundle.has(id)
    }

    fn word(&self, id: u16) -> Outcome<u32> {
        self.bundle.word(id)
    }

    fn constant(&self, id: u16) -> Outcome<u64> {
        self.bundle.constant(id)
    }

    fn room(&self, id: u16, length: usize) -> Outcome<usize> {
        self.bundle.room(id, length)
    }

    fn output(&mut self, id: u16, bytes: &[u8]) {
        self.bundle.output(id, bytes);
    }
}

impl Arguments for Invocation<'_> {
    fn input(&self, id: u16) -> &[u8] {
        self.inputs.iter().find(|input| input.0 == id).map_or(&[], |input| &input.1)
    }

    fn object(&mut self, id: u16, kind: ObjectKind) -> Outcome<u32> {
        self.objects.number(kind, self.bundle.handle(id)?)
    }

    fn uses(&mut self, id: u16, kind: ObjectKind) -> Outcome<u32> {
        let number = self.object(id, kind)?;
        self.uses.push((kind, self.bundle.handle(id)?));
        Ok(number)
    }
}

impl Command<'_> {
    pub(super) fn run_driver_method(
        &mut self,
        bundle: &mut Bundle,
        method: DriverMethod,
    ) -> Outcome<()> {
        self.name = method.name;
        bundle.check_against(method.attributes)?;
        self.require_context()?;
        match method.role {
            MethodRole::Destroys(kind, id) => {
                return self.destroy((kind, bundle.handle(id)?)).map(drop);
            }
            MethodRole::Creates(_, id) => _ = bundle.handle(id)?,
            MethodRole::Plain => {}
        }
        let copy = |&id: &u16| Ok((id, bundle.bytes(self.process, id)?));
        let inputs = method.inputs.iter().map(copy).collect::<Outcome<_>>()?;
        let id = (bundle.header.object_id, bundle.header.method_id);
        let mut objects = std::mem::take(&mut self.file.objects);
        let mut invocation = Invocation { bundle, objects: &mut objects, inputs, uses: Vec::new() };
        let outcome = self.drive(|driver, call| driver.run_method(call, id, &mut invocation));
        let uses = invocation.uses;
        self.file.objects = objects;
        let number = outcome?;
        if let MethodRole::Creates(kind, id) = method.role {
            let handle = self.add_numbered(kind, Object { number, uses, ..Object::default() });
            bundle.set_handle(id, handle);
        }
        Ok(())
    }
}
