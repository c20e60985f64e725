//! Automatic path migration.
//!
//! A QP's two halves each have a copy of its paths, under different locks. So its migration state
//! is one atomic word, and each half catches up with that when it is next used. A half whose copy
//! says `Migrated` need not look: only a command, which holds both locks, leaves that state.

use crate::layout::QpSlot;
use crate::layout::qp::SharedMigration;
use crate::{Notice, Pass};
use fauxband_link::Port;
use fauxband_transport::adapter::{Cause, Outcome, Refusal, Stop};
use fauxband_transport::context::{Path, QpAttributes, Slot};
use fauxband_transport::fault::Fault;
use fauxband_transport::migration::{AlternatePath, Migration};
use fauxband_wire::verbs::{AsyncEvent, ObjectKind};
use std::sync::atomic::Ordering::SeqCst;

impl SharedMigration {
    fn get(&self) -> Migration {
        Migration::from_code(self.state.load(SeqCst)).unwrap_or_default()
    }

    pub fn set(&self, state: Migration) {
        self.state.store(state as u8, SeqCst);
        self.has_refused.store(false, SeqCst);
    }

    fn change(&self, from: Migration, to: Migration) -> bool {
        self.state.compare_exchange(from as u8, to as u8, SeqCst, SeqCst).is_ok()
    }
}

impl QpSlot {
    /// Brings one half's copy of the paths up to date.
    #[cold]
    pub(crate) fn catch_up(&self, attributes: &mut QpAttributes) {
        attributes.follow(self.migration.get());
    }
}

/// The way that a packet came: its two ends, and the address vector that it was sent by.
#[derive(Clone, Copy)]
pub struct Way<'a> {
    pub source: &'a Port,
    pub target: &'a Port,
    pub path: &'a Path,
}

impl Way<'_> {
    /// Whether it is the reverse of the target's alternate path.
    fn mirrors(&self, alternate: &AlternatePath) -> bool {
        let (Self { source, target, path: theirs }, ours) = (self, &alternate.path);
        let same_gids = || {
            source.gid(theirs.sgid_index) == Some(ours.dgid)
                && target.gid(ours.sgid_index) == Some(theirs.dgid)
        };
        target.number() == alternate.port
            && source.lid(theirs.source_path_bits) == ours.dlid
            && target.lid(ours.source_path_bits) == theirs.dlid
            && theirs.global == ours.global
            && (!ours.global.get() || same_gids())
    }
}

impl Pass<'_> {
    /// Moves an armed QP to its alternate path. Returns false if it is still waiting to be armed.
    #[cold]
    pub(crate) fn migrate(&self, slot: Slot) -> bool {
        let shared = &self.tables.qp(slot).migration;
        if shared.change(Migration::Armed, Migration::Migrated) {
            self.notify(Notice::Event(ObjectKind::Qp, slot, AsyncEvent::PathMigrated));
        }
        shared.get() == Migration::Migrated
    }

    /// Takes in the MigReq bit of a request or a reply. A fault is why that is dropped.
    #[cold]
    pub(crate) fn hear_of_migration(
        &self,
        (slot, own): (Slot, &QpAttributes),
        peer_has_migrated: bool,
        way: Way<'_>,
    ) -> Result<(), Fault> {
        let shared = &self.tables.qp(slot).migration;
        match (shared.get(), peer_has_migrated) {
            (Migration::Rearm, false) => _ = shared.change(Migration::Rearm, Migration::Armed),
            (Migration::Armed, true) if way.mirrors(&own.alternate) => _ = self.migrate(slot),
            (Migration::Armed, true) => {
                if !shared.has_refused.swap(true, SeqCst) {
                    let event = AsyncEvent::PathMigrationFailed;
                    self.notify(Notice::Event(ObjectKind::Qp, slot, event));
                }
                let AlternatePath { path, port, .. } = own.alternate;
                return Err(Fault::NotAlternatePath {
                    came: (way.source.lid(way.path.source_path_bits), way.target.number()),
                    alternate: (path.dlid, port),
                });
            }
            _ => {}
        }
        Ok(())
    }

    /// What a command's `wanted` attributes come to, given the `current` ones. Both locks are held.
    pub(crate) fn migrate_by_command(
        &self,
        slot: Slot,
        mut current: QpAttributes,
        mut wanted: QpAttributes,
    ) -> Outcome<QpAttributes> {
        self.tables.qp(slot).catch_up(&mut current);
        if current.migrations != wanted.migrations {
            // The command was made up from paths that have changed places since.
            return Err(Stop::Again);
        } else if wanted.migration != Migration::Migrated && wanted.alternate.port == 0 {
            return Err(Refusal::invalid(Cause::NoAlternatePath).into());
        } else if (current.migration, wanted.migration)
            == (Migration::Armed.into(), Migration::Migrated.into())
        {
            wanted.migration = Migration::Armed.into();
            wanted.follow(Migration::Migrated);
            self.migrate(slot);
        }
        Ok(wanted)
    }
}
