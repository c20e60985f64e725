//! Protection domains, memory regions and memory windows.

use super::Command;
use crate::objects::Object;
use fauxband_protocol::Effect;
use fauxband_transport::adapter::*;
use fauxband_wire::Errno;
use fauxband_wire::ib::Key;
use fauxband_wire::memory::Extent;
use fauxband_wire::uverbs::write::*;
use fauxband_wire::verbs::{Access, ObjectKind};

fn checked_access(flags: u32) -> Outcome<Access> {
    only_flags(Errno::EINVAL, "access flags", flags, Access::all().bits())?;
    let access = Access::from_bits_retain(flags);
    if access.intersects(Access::REMOTE_CHANGE) && !access.contains(Access::LOCAL_WRITE) {
        return Err(Refusal::invalid(Cause::RemoteWithoutLocalWrite).into());
    }
    if access.contains(Access::ON_DEMAND) {
        // What a driver that is built without it answers.
        return Err(Refusal::not_built("on-demand paging").into());
    }
    Ok(access)
}

impl Command<'_> {
    pub(super) fn create_pd(&mut self) -> Outcome<u32> {
        let number = self.drive(|driver, call| driver.create_pd(call))?;
        Ok(self.add_numbered(ObjectKind::Pd, Object { number, ..Object::default() }))
    }

    fn check_and_pin(&mut self, registration: Registration) -> Outcome<()> {
        let Registration { memory, iova, access, owner, .. } = registration;
        let page_size = self.process.page_size();
        if memory.address % page_size != iova % page_size {
            return Err(
                Refusal::invalid(Cause::IovaOffset { address: memory.address, iova }).into()
            );
        }
        let pages = memory.pages(page_size);
        if pages.length == 0 || pages.end() == u64::MAX || Extent::new(iova, memory.length).wraps()
        {
            return Err(Refusal::bad_value("the length of a region", memory.length).into());
        }
        if owner == self.process.process() {
            self.process.pin(memory, access.needs_writable_memory())?;
        }
        Ok(())
    }

    pub(super) fn register(&mut self, request: RegMr) -> Outcome<RegMrResp> {
        let registration = Registration {
            access: checked_access(request.access_flags)?,
            pd: self.file.objects.number(ObjectKind::Pd, request.pd_handle)?,
            owner: self.process.process(),
            memory: Extent::new(request.start, request.length),
            iova: request.hca_va,
        };
        self.check_and_pin(registration)?;
        let key = self.drive(|driver, call| driver.create_mr(call, registration))?;
        let uses = vec![(ObjectKind::Pd, request.pd_handle)];
        let object =
            Object { number: key.0, uses, registration: Some(registration), ..Object::default() };
        self.effects.push(Effect::Registered(key, registration.memory));
        Ok(RegMrResp {
            mr_handle: self.add_numbered(ObjectKind::Mr, object),
            lkey: key.0,
            rkey: key.0,
        })
    }

    pub(super) fn registration(&mut self, handle: u32) -> Outcome<(Key, Registration)> {
        let object = self.file.objects.get((ObjectKind::Mr, handle))?;
        let registration =
            object.registration.ok_or(Refusal::bad_value("an MR's handle", handle))?;
        Ok((Key(object.number), registration))
    }

    pub(super) fn reregister(&mut self, request: ReregMr) -> Outcome<ReregMrResp> {
        let known = REREG_TRANSLATION | REREG_PD | REREG_ACCESS;
        only_flags(Errno::EOPNOTSUPP, "re-registration flags", request.flags, known)?;
        if request.flags == 0 {
            return Err(Refusal::bad_value("the re-registration flags", request.flags).into());
        }
        let (key, mut registration) = self.registration(request.mr_handle)?;
        if request.flags & REREG_ACCESS != 0 {
            registration.access = checked_access(request.access_flags)?;
        }
        if request.flags & REREG_PD != 0 {
            registration.pd = self.file.objects.number(ObjectKind::Pd, request.pd_handle)?;
        }
        if request.flags & REREG_TRANSLATION != 0 {
            registration.owner = self.process.process();
            registration.memory = Extent::new(request.start, request.length);
            registration.iova = request.hca_va;
        }
        self.check_and_pin(registration)?;
        self.drive(|driver, call| driver.modify_mr(call, key, registration))?;

        let name = (ObjectKind::Mr, request.mr_handle);
        if let Some(mut object) = self.file.objects.remove(name) {
            object.registration = Some(registration);
            if request.flags & REREG_PD != 0 {
                object.uses = vec![(ObjectKind::Pd, request.pd_handle)];
            }
            self.file.objects.insert(name, object);
        }
        if registration.owner == self.process.process() {
            self.process.effect(Effect::Registered(key, registration.memory));
        }
        Ok(ReregMrResp { lkey: key.0, rkey: key.0 })
    }

    pub(super) fn create_mw(&mut self, request: AllocMw) -> Outcome<AllocMwResp> {
        let pd = self.file.objects.number(ObjectKind::Pd, request.pd_handle)?;
        if !matches!(request.mw_type, 1 | 2) {
            return Err(Refusal::bad_value("a window's type", request.mw_type).into());
        }
        let key = self.drive(|driver, call| driver.create_mw(call, pd, request.mw_type == 2))?;
        let uses = vec![(ObjectKind::Pd, request.pd_handle)];
        let object = Object { number: key.0, uses, ..Object::default() };
        Ok(AllocMwResp { mw_handle: self.add_numbered(ObjectKind::Mw, object), rkey: key.0 })
    }
}
