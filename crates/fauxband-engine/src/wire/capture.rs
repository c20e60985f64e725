//! Shows packets to the captures that are on their way.

use crate::Pass;
use arrayvec::ArrayVec;
use fauxband_link::{Course, Draft, Fate, MAX_TAPS, Record};
use fauxband_shm::MAX_EXTENTS;
use fauxband_transport::packet::{Buffers, DmaError, Payload};
use fauxband_wire::memory::Extent;

/// One packet's records. They are written before it is delivered, while its payload is as it was
/// sent, and count only once it is sure to have been sent.
#[derive(Default)]
pub struct Drafts(Vec<Draft>);

impl Drafts {
    pub fn commit(self) {
        self.0.into_iter().for_each(Draft::commit);
    }
}

impl Pass<'_> {
    /// A payload that cannot be read for a capture cannot be read for its receiver either.
    pub(super) fn draft(
        &self,
        (course, fate): (&Course, Fate),
        record: impl FnOnce() -> Record,
        payload: Payload<'_>,
    ) -> Result<Drafts, DmaError> {
        let witnesses: ArrayVec<_, MAX_TAPS> = course.witnesses(fate, true).collect();
        if witnesses.is_empty() {
            return Ok(Drafts::default());
        }
        let record = record();
        let drafts = witnesses.into_iter().map(|(tap, is_corrupted)| {
            let draft =
                self.tables.links.draft(tap, self.engine.me, record.corrupted(is_corrupted));
            self.fill(&draft, payload).map(|()| draft)
        });
        drafts.collect::<Result<Vec<Draft>, DmaError>>().map(Drafts)
    }

    fn fill(&self, draft: &Draft, payload: Payload<'_>) -> Result<(), DmaError> {
        let (record, size) = (draft.record(), draft.record().kept_bytes());
        let Some(room) = draft.payload().filter(|_| size > 0) else { return Ok(()) };
        let copy = |from: Payload<'_>, offset: u64, length: u64| {
            let extents = &[Extent::new(room.address() + offset, length)];
            self.copy(from, Buffers { owner: self.engine.me, extents }, false)
        };
        match payload {
            Payload::Inline(bytes) => room.write(&record.keep_of(bytes)),
            _ if size == record.length() => copy(payload, 0, size as u64)?,
            Payload::Memory(Buffers { owner, extents: &[whole] }) => {
                let parts = record.kept_parts();
                let parts =
                    parts.map(|it| Extent::new(whole.address + it.start as u64, it.len() as u64));
                let mut done = 0;
                for extents in parts.collect::<Vec<Extent>>().chunks(MAX_EXTENTS) {
                    let length = extents.iter().map(|extent| extent.length).sum();
                    copy(Payload::Memory(Buffers { owner, extents }), done, length)?;
                    done += length;
                }
            }
            _ => room.write(&record.keep_of(&self.gather(payload, record.length())?)),
        }
        Ok(())
    }

    pub(super) fn gather(&self, payload: Payload<'_>, length: usize) -> Result<Vec<u8>, DmaError> {
        let mut bytes = vec![0; length];
        if length > 0 {
            self.copy_out(payload, &mut bytes)?;
        }
        Ok(bytes)
    }
}
