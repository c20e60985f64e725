//! Automatic path migration (17.2.8): a connection's spare path, and when it takes over.

use crate::context::{Path, QpAttributes};
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

/// `enum ib_mig_state`. Packets carry MigReq only in the first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub enum Migration {
    #[default]
    Migrated,
    /// It has an alternate path, and waits to hear that its peer has one too.
    Rearm,
    Armed,
}

impl Migration {
    pub fn from_code(code: u8) -> Option<Self> {
        [Self::Migrated, Self::Rearm, Self::Armed].get(usize::from(code)).copied()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes)]
#[repr(C)]
pub struct AlternatePath {
    pub path: Path,
    /// 0 if no path has been loaded.
    pub port: u8,
    pub timeout: u8,
    pub pkey_index: u16,
}

impl QpAttributes {
    /// Takes on a new state. Going to `Migrated` makes the alternate path the primary one.
    pub fn follow(&mut self, state: Migration) {
        if self.migration == Migration::Migrated {
            return;
        }
        if state == Migration::Migrated {
            let AlternatePath { path, port, timeout, pkey_index } = self.alternate;
            (self.path, self.port) = (path, port);
            (self.timeout, self.pkey_index) = (timeout, pkey_index);
            self.migrations = self.migrations.wrapping_add(1);
        }
        self.migration = state.into();
    }
}
