//! Copies in which some bytes are not one range of a process: those behind indirect keys, in an
//! adapter's own memory, or of the sink.

use crate::Pass;
use fauxband_shm::{Bytes, MAX_EXTENTS, extent_of, extent_of_mut};
use fauxband_transport::Busy;
use fauxband_transport::fault::Fault;
use fauxband_transport::indirect::{self, Entry, Place};
use fauxband_transport::keys::{Denial, KeyContext, Keys};
use fauxband_transport::packet::{Buffers, DmaError, Payload};
use fauxband_wire::ib::Key;
use fauxband_wire::memory::{Extent, ProcessId};
use zerocopy::IntoBytes;

/// A range of a process, or with [`ProcessId::NONE`] of the sink.
type Piece = (ProcessId, Extent);

/// What one system call can move.
#[derive(Default)]
struct Batch {
    owners: (ProcessId, ProcessId),
    sources: Vec<Extent>,
    targets: Vec<Extent>,
}

impl Batch {
    fn add(&mut self, pass: &Pass<'_>, from: Piece, to: Piece) -> Result<(), DmaError> {
        // One is kept for the last cache line.
        let is_full = self.sources.len().max(self.targets.len()) == MAX_EXTENTS - 1;
        if is_full || self.owners != (from.0, to.0) {
            self.copy(pass, false)?;
        }
        self.owners = (from.0, to.0);
        for (list, extent) in [(&mut self.sources, from.1), (&mut self.targets, to.1)] {
            match list.last_mut() {
                Some(last) if last.end() == extent.address => last.length += extent.length,
                _ => list.push(extent),
            }
        }
        Ok(())
    }

    fn copy(&mut self, pass: &Pass<'_>, ordered: bool) -> Result<(), DmaError> {
        let from = Payload::Memory(Buffers { owner: self.owners.0, extents: &self.sources });
        let to = Buffers { owner: self.owners.1, extents: &self.targets };
        // A system call copies its extents in order, so only the last needs cutting.
        let last = self.targets.last().filter(|_| ordered && self.targets.len() > 1);
        match last.map(|&last| crate::memory::in_order(last)) {
            None => pass.copy(from, to, ordered)?,
            Some(parts) => {
                let rest = self.targets[..self.targets.len() - 1].iter().copied();
                let extents: Vec<Extent> = rest.chain(parts).collect();
                pass.copy(from, Buffers { extents: &extents, ..to }, false)?;
            }
        }
        self.sources.clear();
        self.targets.clear();
        Ok(())
    }
}

impl Pass<'_> {
    /// As [`Self::copy`].
    #[cold]
    #[inline(never)]
    pub(crate) fn copy_pieces(
        &self,
        from: Payload<'_>,
        to: Buffers<'_>,
        ordered: bool,
    ) -> Result<(), DmaError> {
        let me = self.engine.me;
        let none = Buffers { owner: me, extents: &[] };
        let (head, rest) = match from {
            Payload::Inline(head) => (head, none),
            Payload::Memory(rest) => (&[][..], rest),
            Payload::Mixed(&both) => both,
        };
        let mut sources = self.flatten(rest, false).map_err(self.blame(DmaError::BadSource))?;
        let targets = self.flatten(to, true).map_err(self.blame(DmaError::BadTarget))?;
        let filled = sources.iter().filter(|(owner, _)| *owner == ProcessId::NONE);
        let zeros = vec![0; filled.map(|(_, it)| it.length as usize).max().unwrap_or(0)];
        for piece in sources.iter_mut().filter(|(owner, _)| *owner == ProcessId::NONE) {
            *piece = (me, extent_of(&zeros[..piece.1.length as usize]));
        }

        let (mut sources, mut source) = (sources.into_iter(), (me, extent_of(head)));
        let mut batch = Batch::default();
        for (owner, mut target) in targets {
            while target.length > 0 {
                while source.1.length == 0 {
                    source = sources.next().ok_or(DmaError::BadSource)?;
                }
                let length = target.length.min(source.1.length);
                let (from, to) = (take(&mut source.1, length), take(&mut target, length));
                if owner != ProcessId::NONE {
                    batch.add(self, (source.0, from), (owner, to))?;
                }
            }
        }
        batch.copy(self, ordered)
    }

    /// Entries that were read while their key changed say nothing of the program.
    fn blame(&self, side: DmaError) -> impl Fn(Denial) -> DmaError {
        move |denial| if denial == Denial::Busy || self.is_stale() { DmaError::Busy } else { side }
    }

    fn flatten(&self, buffers: Buffers<'_>, writes: bool) -> Result<Vec<Piece>, Denial> {
        let mut pieces = Vec::new();
        for &extent in buffers.extents {
            if let Place::Pieces { index, offset } = Place::of(extent.address) {
                let part = Extent::new(offset, extent.length);
                indirect::pieces(&KeysOf(self), index, part, writes, &mut pieces)?;
            } else {
                pieces.push((buffers.owner, extent));
            }
        }
        for (owner, extent) in &mut pieces {
            match Place::of(extent.address) {
                Place::Process => {}
                // By a system call all the same, so that the copy can be cancelled.
                Place::Device(offset) => {
                    let bytes = self.tables.arena_bytes(offset, extent.length as usize);
                    extent.address = bytes.ok_or(Fault::MemoryGone)?.address();
                    *owner = self.engine.me;
                }
                Place::Sink | Place::Pieces { .. } => *owner = ProcessId::NONE,
            }
        }
        Ok(pieces)
    }

    #[inline]
    pub(crate) fn copy_out(&self, from: Payload<'_>, into: &mut [u8]) -> Result<(), DmaError> {
        match from {
            Payload::Inline(bytes) if bytes.len() == into.len() => into.copy_from_slice(bytes),
            Payload::Memory(from) => self.pull(from, &[extent_of_mut(into)])?,
            _ => {
                let to = Buffers { owner: self.engine.me, extents: &[extent_of_mut(into)] };
                self.copy_pieces(from, to, false)?;
            }
        }
        Ok(())
    }

    fn entry_bytes(&self, key: &KeyContext, first: u32, count: usize) -> Option<Bytes> {
        let size = size_of::<Entry>();
        let list = self.tables.arena_bytes(key.base, key.list.room as usize * size)?;
        list.part(first as usize * size, count * size)
    }

    pub(crate) fn list_entry(&self, key: &KeyContext, index: u32) -> Entry {
        let mut entry = Entry::default();
        if let Some(bytes) = self.entry_bytes(key, index, 1) {
            bytes.read(entry.as_mut_bytes());
        }
        entry
    }

    pub(crate) fn write_entries(&self, key: &KeyContext, entries: &[Entry]) {
        if let Some(bytes) = self.entry_bytes(key, 0, entries.len()) {
            bytes.write(entries.as_bytes());
        }
    }

    /// The entries are written under the key's lock, so their room cannot go to another key first.
    pub(crate) fn change_list(
        &self,
        key: Key,
        change: &dyn Fn(&mut KeyContext) -> Result<Vec<Entry>, Denial>,
    ) -> Result<(), Denial> {
        self.change_key(key, &|context| change(context).map(|it| self.write_entries(context, &it)))
    }
}

/// Cuts the first `length` bytes off.
fn take(extent: &mut Extent, length: u64) -> Extent {
    let first = Extent::new(extent.address, length);
    *extent = Extent::new(first.end(), extent.length - length);
    first
}

struct KeysOf<'a>(&'a Pass<'a>);

impl Keys for KeysOf<'_> {
    fn key(&self, key: Key) -> Result<KeyContext, Busy> {
        self.0.key(key)
    }

    fn list_entry(&self, key: &KeyContext, index: u32) -> Entry {
        self.0.list_entry(key, index)
    }

    fn change_key(
        &mut self,
        key: Key,
        change: &dyn Fn(&mut KeyContext) -> Result<(), Denial>,
    ) -> Result<(), Denial> {
        self.0.change_key(key, change)
    }

    fn change_list(
        &mut self,
        key: Key,
        change: &dyn Fn(&mut KeyContext) -> Result<Vec<Entry>, Denial>,
    ) -> Result<(), Denial> {
        self.0.change_list(key, change)
    }
}
