//! Shows packets to the captures that are on their way.

use crate::Pass;
use arrayvec::ArrayVec;
use fauxband_link::{Course, Draft, Fate, MAX_TAPS, Record};
use fauxband_transport::packet::{Buffers, DmaError, Payload};
use fauxband_wire::memory::Extent;
use std::ops::Range;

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
        match payload {
            Payload::Inline(bytes) => room.write(&record.keep_of(bytes)),
            _ if size == record.length() => self.mr.copy_to_region(payload, room, size)?,
            Payload::Memory(Buffers { owner, extents: &[whole] }) => {
                let part = |it: Range<usize>| {
                    Extent::new(whole.address + it.start as u64, it.len() as u64)
                };
                let extents = &Vec::from_iter(record.kept_parts().map(part));
                self.mr.copy_to_region(Payload::Memory(Buffers { owner, extents }), room, size)?;
            }
            _ => room.write(&record.keep_of(&self.gather(payload, record.length())?)),
        }
        Ok(())
    }

    pub(super) fn gather(&self, payload: Payload<'_>, length: usize) -> Result<Vec<u8>, DmaError> {
        let mut bytes = vec![0; length];
        if length > 0 {
            self.mr.copy_out(payload, &mut bytes)?;
        }
        Ok(bytes)
    }
}
