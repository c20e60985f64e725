//! The files from which a program reads a driver's own events, or the answers to its commands.

use crate::events::SourceId;
use crate::{Process, Signal, copy_out};
use fauxband_protocol::FileId;
use fauxband_transport::adapter::{DriverFile, Happening, Messages};
use fauxband_transport::context::AdapterId;
use fauxband_wire::Errno;
use fauxband_wire::memory::Extent;
use std::collections::{HashMap, HashSet, VecDeque};

/// Beyond this, events are lost, and the next read says so.
const MAX_UNREAD: usize = 1 << 16;
const COOKIE: usize = size_of::<u64>();

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Origin {
    Queue(SourceId),
    Ports(AdapterId),
}

struct Subscription {
    id: u64,
    file: FileId,
    messages: Messages,
    eventfd: Option<Signal>,
}

struct File {
    kind: DriverFile,
    adapter: AdapterId,
    /// With the subscription that each is of.
    unread: VecDeque<(u64, Vec<u8>)>,
    unread_bytes: usize,
    /// The subscriptions that have a cookie in `unread`.
    pending: HashSet<u64>,
    has_overflowed: bool,
}

impl File {
    /// Returns whether there is more to read than before.
    fn push(&mut self, subscription: u64, mut message: &[u8]) -> bool {
        if self.kind == DriverFile::Cookies {
            if !self.pending.insert(subscription) {
                return false;
            }
            message = message.get(..COOKIE).unwrap_or(message);
        } else if self.unread.len() >= MAX_UNREAD {
            self.has_overflowed = true;
            return false;
        }
        self.unread_bytes += message.len();
        self.unread.push_back((subscription, message.to_vec()));
        true
    }
}

#[derive(Default)]
pub struct DriverFiles {
    files: HashMap<FileId, File>,
    subscriptions: HashMap<Origin, Vec<Subscription>>,
    last_id: u64,
    /// A file is here once for each message that it has gained.
    pub woken: Vec<FileId>,
}

impl DriverFiles {
    pub fn open(&mut self, id: FileId, kind: DriverFile, adapter: AdapterId) {
        let (unread, unread_bytes, pending, has_overflowed) = Default::default();
        self.files
            .insert(id, File { kind, adapter, unread, unread_bytes, pending, has_overflowed });
    }

    /// Each file, with the adapter that it is of.
    pub fn adapters(&mut self) -> impl Iterator<Item = (FileId, &mut AdapterId)> {
        self.files.iter_mut().map(|(&id, file)| (id, &mut file.adapter))
    }

    pub fn close(&mut self, id: FileId) {
        if self.files.remove(&id).is_some() {
            self.subscriptions.retain(|_, all| {
                all.retain(|subscription| subscription.file != id);
                !all.is_empty()
            });
        }
    }

    pub fn count(&self) -> usize {
        self.files.len()
    }

    pub fn kind(&self, id: FileId) -> Option<(DriverFile, AdapterId)> {
        self.files.get(&id).map(|file| (file.kind, file.adapter))
    }

    /// How many messages, and their bytes.
    pub fn unread(&self, id: FileId) -> (usize, usize) {
        self.files.get(&id).map_or((0, 0), |file| (file.unread.len(), file.unread_bytes))
    }

    pub fn post(&mut self, id: FileId, message: &[u8]) {
        if self.files.get_mut(&id).is_some_and(|file| file.push(0, message)) {
            self.woken.push(id);
        }
    }

    pub fn subscribe(
        &mut self,
        file: FileId,
        origin: Origin,
        messages: Messages,
        eventfd: Option<Signal>,
    ) {
        self.last_id += 1;
        let subscription = Subscription { id: self.last_id, file, messages, eventfd };
        self.subscriptions.entry(origin).or_default().push(subscription);
    }

    /// What it has raised can still be read.
    pub fn forget(&mut self, queue: SourceId) {
        self.subscriptions.remove(&Origin::Queue(queue));
    }

    pub fn raise(&mut self, origin: Origin, happening: Happening) {
        for subscription in self.subscriptions.get(&origin).into_iter().flatten() {
            let Subscription { id, file, messages, eventfd } = subscription;
            let Some((_, message)) = messages.iter().find(|it| it.0 == happening) else { continue };
            if let Some(signal) = eventfd {
                signal();
            } else if self.files.get_mut(file).is_some_and(|file| file.push(*id, message)) {
                self.woken.push(*file);
            }
        }
    }

    pub fn read(
        &mut self,
        id: FileId,
        process: &mut dyn Process,
        into: Extent,
    ) -> Result<u64, Errno> {
        let file = self.files.get_mut(&id).ok_or(Errno::EINVAL)?;
        if std::mem::take(&mut file.has_overflowed) {
            return Err(Errno::EOVERFLOW);
        }
        if file.unread.front().ok_or(Errno::EAGAIN)?.1.len() as u64 > into.length {
            return Err(if file.kind == DriverFile::Answers {
                Errno::ENOSPC
            } else {
                Errno::EINVAL
            });
        }
        let (subscription, message) = file.unread.pop_front().ok_or(Errno::EAGAIN)?;
        file.pending.remove(&subscription);
        file.unread_bytes -= message.len();
        copy_out(process, into.address, &message).map_err(|_| Errno::EFAULT)?;
        Ok(message.len() as u64)
    }
}
