//! Completion channels and asynchronous event files.
//!
//! libibverbs waits at an object's destruction until as many events are acknowledged as it is
//! told were read. So that count must be exact, and events that were not read are withdrawn.

use crate::driver_files::{DriverFiles, Origin};
use crate::{Process, copy_out};
use fauxband_protocol::{Effect, FileId, FileKind};
use fauxband_transport::adapter::Happening;
use fauxband_transport::context::{AdapterId, Slot};
use fauxband_wire::Errno;
use fauxband_wire::memory::Extent;
use fauxband_wire::uverbs::write::{AsyncEventDesc, DestroyCqResp};
use fauxband_wire::verbs::{AsyncEvent, ObjectKind};
use std::collections::{HashMap, VecDeque};
use zerocopy::IntoBytes;

pub type SourceId = (ObjectKind, Slot);

/// An object that raises events.
pub struct Source {
    pub user_handle: u64,
    pub async_file: Option<FileId>,
    pub channel: Option<FileId>,
    pub reported: DestroyCqResp,
}

struct EventFile {
    kind: FileKind,
    adapter: AdapterId,
    unread: VecDeque<Unread>,
}

#[derive(Clone, Copy)]
enum Unread {
    /// `None` is a completion event.
    OfObject(SourceId, Option<AsyncEvent>),
    OfPort(u8, AsyncEvent),
}

/// Ports' events need no acknowledgement, and many programs never read them.
const MAX_UNREAD_FOR_PORTS: usize = 1 << 16;

#[derive(Default)]
pub struct Events {
    files: HashMap<FileId, EventFile>,
    sources: HashMap<SourceId, Source>,
    last_spare_id: u32,
    /// By slot, the object that each raw receive queue belongs to.
    pub receive_queues: HashMap<Slot, SourceId>,
    pub driver_files: DriverFiles,
}

impl Events {
    pub fn open(&mut self, file: FileId, kind: FileKind, adapter: AdapterId) {
        self.files.insert(file, EventFile { kind, adapter, unread: VecDeque::new() });
    }

    pub fn close(&mut self, file: FileId) {
        self.files.remove(&file);
        self.driver_files.close(file);
    }

    /// Returns an adapter's files, and makes them no adapter's.
    pub fn disown(&mut self, adapter: AdapterId) -> Vec<FileId> {
        let own = self.files.iter_mut().map(|(&id, file)| (id, &mut file.adapter));
        let disown = |(id, of): (FileId, &mut AdapterId)| {
            *of = AdapterId::MAX;
            id
        };
        let all = own.chain(self.driver_files.adapters());
        all.filter(|(_, of)| **of == adapter).map(disown).collect()
    }

    pub fn kind(&self, file: FileId) -> Option<FileKind> {
        self.files.get(&file).map(|file| file.kind)
    }

    pub fn file_count(&self) -> usize {
        self.files.len() + self.driver_files.count()
    }

    pub fn unread(&self, file: FileId) -> usize {
        self.files.get(&file).map_or(self.driver_files.unread(file).0, |file| file.unread.len())
    }

    /// For a QP that has no slot: a number that no slot has, and no other such QP.
    pub fn spare_id(&mut self) -> u32 {
        let first = fauxband_transport::adapter::capacity::QPS;
        loop {
            self.last_spare_id = ((self.last_spare_id + 1) % i32::MAX as u32).max(first);
            if !self.sources.contains_key(&(ObjectKind::Qp, self.last_spare_id)) {
                return self.last_spare_id;
            }
        }
    }

    pub fn user_handle(&self, id: SourceId) -> Option<u64> {
        self.sources.get(&id).map(|source| source.user_handle)
    }

    pub fn add_source(&mut self, id: SourceId, source: Source) {
        self.sources.insert(id, source);
    }

    pub fn source(&self, id: SourceId) -> Option<&Source> {
        self.sources.get(&id)
    }

    /// Returns how many of its events were read.
    pub fn remove_source(&mut self, id: SourceId, process: &mut dyn Process) -> DestroyCqResp {
        let Some(source) = self.sources.remove(&id) else { return DestroyCqResp::default() };
        for file_id in [source.async_file, source.channel].into_iter().flatten() {
            let Some(file) = self.files.get_mut(&file_id) else { continue };
            let before = file.unread.len();
            file.unread
                .retain(|unread| !matches!(unread, Unread::OfObject(from, _) if *from == id));
            if file.unread.len() != before {
                process.effect(Effect::Withdrawn(file_id));
            }
        }
        source.reported
    }

    pub fn raise(&mut self, id: SourceId, event: Option<AsyncEvent>) -> Option<FileId> {
        let happening = event.map_or(Happening::Completion, Happening::Event);
        self.driver_files.raise(Origin::Queue(id), happening);
        let owner = self.receive_queues.get(&id.1).filter(|_| id.0 == ObjectKind::Qp);
        let (id, event) = match owner {
            None => (id, event),
            // A failure is all that a receive queue can report.
            Some(_) if event != Some(AsyncEvent::QpFatal) => return None,
            Some(&wq @ (ObjectKind::Wq, _)) => (wq, Some(AsyncEvent::WqFatal)),
            Some(&qp) => (qp, event),
        };
        let source = self.sources.get(&id)?;
        let file = if event.is_some() { source.async_file? } else { source.channel? };
        self.files.get_mut(&file)?.unread.push_back(Unread::OfObject(id, event));
        Some(file)
    }

    /// Returns the files that have one more event to read.
    pub fn raise_on_port(
        &mut self,
        adapter: AdapterId,
        port: u8,
        event: AsyncEvent,
    ) -> Vec<FileId> {
        self.driver_files.raise(Origin::Ports(adapter), Happening::OnPort(port, event));
        let listening = self.files.iter_mut().filter(|(_, file)| {
            (file.kind, file.adapter) == (FileKind::AsyncEvents, adapter)
                && file.unread.len() < MAX_UNREAD_FOR_PORTS
        });
        let tell = |(&id, file): (&FileId, &mut EventFile)| {
            file.unread.push_back(Unread::OfPort(port, event));
            id
        };
        listening.map(tell).chain(self.driver_files.woken.drain(..)).collect()
    }

    pub fn read(
        &mut self,
        file: FileId,
        process: &mut dyn Process,
        into: Extent,
    ) -> Result<u64, Errno> {
        let Some(file) = self.files.get_mut(&file) else {
            return self.driver_files.read(file, process, into);
        };
        let (element, event, source) = match *file.unread.front().ok_or(Errno::EAGAIN)? {
            Unread::OfPort(port, event) => (port.into(), Some(event), None),
            Unread::OfObject(id, event) => {
                let source = self.sources.get_mut(&id).ok_or(Errno::EIO)?;
                (source.user_handle, event, Some(&mut source.reported))
            }
        };
        let description =
            event.map(|event| AsyncEventDesc { element, event_type: event as u32, reserved: 0 });
        let bytes = description.as_ref().map_or(element.as_bytes(), IntoBytes::as_bytes);
        if into.length < bytes.len() as u64 {
            return Err(Errno::EINVAL);
        }
        file.unread.pop_front();
        if let Some(reported) = source {
            let count = match event {
                Some(_) => &mut reported.async_events_reported,
                None => &mut reported.comp_events_reported,
            };
            *count = count.wrapping_add(1);
        }
        copy_out(process, into.address, bytes).map_err(|_| Errno::EFAULT)?;
        Ok(bytes.len() as u64)
    }
}
