//! Where a user's fabrics have their directories.

use crate::problem::{Problem, Result};
use rustix::fs::{StatVfsMountFlags, statvfs};
use rustix::process::geteuid;
use std::env;
use std::fs::{self, DirBuilder, Permissions};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

const VARIABLE: &str = "FAUXBAND_RUNTIME_DIR";
pub const LONGEST_NAME: usize = 24;
/// A socket's path has at most 107 bytes, of which a name and `/socket` take the rest.
const LONGEST_PATH: usize = 107 - LONGEST_NAME - 8;
/// Root's programs may become another user, and must then still reach their fabric's files.
const ROOTS_MODE: u32 = 0o711;

/// Makes it if need be. `shared` if others may have been able to put something at that path.
fn prepare(path: &Path, shared: bool) -> std::result::Result<PathBuf, String> {
    let failed = |error: std::io::Error| format!("cannot be made ({error})");
    let missing: Vec<&Path> = path.ancestors().take_while(|it| !it.exists()).collect();
    DirBuilder::new()
        .recursive(!shared)
        .mode(0o700)
        .create(path)
        .or_else(|error| if path.is_dir() { Ok(()) } else { Err(failed(error)) })?;
    let found = fs::symlink_metadata(path).map_err(failed)?;
    if shared && (!found.is_dir() || found.uid() != geteuid().as_raw() || found.mode() & 0o022 != 0)
    {
        return Err("is not this user's alone".into());
    }
    if geteuid().is_root() {
        // One that the user has made keeps its mode.
        for made in if shared { vec![path] } else { missing } {
            _ = fs::set_permissions(made, Permissions::from_mode(ROOTS_MODE));
        }
    }
    let path = fs::canonicalize(path).map_err(failed)?;
    let bytes = path.as_os_str().as_bytes();
    if bytes.len() > LONGEST_PATH {
        Err(format!("is longer than the {LONGEST_PATH} bytes that leave room for a socket's name"))
    } else if bytes.iter().any(|byte| b" :$".contains(byte)) {
        Err("has a space, a colon or a dollar sign, which LD_PRELOAD cannot hold".into())
    } else if statvfs(&path).is_ok_and(|mount| mount.f_flag.contains(StatVfsMountFlags::NOEXEC)) {
        Err("is mounted noexec, so the preload library cannot be loaded from it".into())
    } else if rustix::fs::access(&path, rustix::fs::Access::WRITE_OK).is_err() {
        Err("cannot be written".into())
    } else {
        Ok(path)
    }
}

/// Whether root's programs would lose their way through it when they become another user.
fn shuts_out_others(directory: &Path) -> bool {
    let is_closed = |path: &Path| path.metadata().is_ok_and(|found| found.mode() & 0o001 == 0);
    geteuid().is_root() && directory.ancestors().any(is_closed)
}

/// Returns whether a link may take its place. One with fabrics in it stays in use.
fn vacate(directory: &Path) -> bool {
    !fs::remove_dir(directory).is_err_and(|error| error.kind() == ErrorKind::DirectoryNotEmpty)
}

fn unusable(path: &Path, why: String) -> Problem {
    Problem::new(
        format!("{} {why}", path.display()),
        format!("set {VARIABLE} to a short path where you may write and execute files"),
    )
}

fn prepare_shared(path: &Path) -> Result<PathBuf> {
    prepare(path, true).map_err(|why| unusable(path, why))
}

fn prepare_temporary(name: &str) -> Result<PathBuf> {
    let attempt = |parent| prepare_shared(&Path::new(parent).join(name));
    attempt("/tmp").or_else(|problem| {
        ["/var/tmp", "/dev/shm"].into_iter().find_map(|parent| attempt(parent).ok()).ok_or(problem)
    })
}

pub fn find() -> Result<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    if let Some(path) = variable(VARIABLE) {
        return prepare(&path, false).map_err(|why| unusable(&path, why));
    }
    let name = format!("fauxband-{}", geteuid().as_raw());
    let parent = variable("XDG_RUNTIME_DIR").and_then(|parent| parent.canonicalize().ok());
    let Some(parent) = parent else { return prepare_temporary(&name) };
    let preferred = parent.join(&name);
    if shuts_out_others(&parent) && vacate(&preferred) {
        // Each `XDG_RUNTIME_DIR` has fabrics of its own, and scripts look for their files there.
        let mark = crc32fast::hash(parent.as_os_str().as_bytes());
        if let Ok(found) = prepare_temporary(&format!("{name}.{mark:08x}")) {
            _ = symlink(&found, &preferred);
            return Ok(found);
        }
    }
    prepare_shared(&preferred).or_else(|_| prepare_temporary(&name))
}
