//! Where a user's fabrics have their directories.

use crate::problem::{Problem, Result};
use rustix::fs::{StatVfsMountFlags, statvfs};
use std::env;
use std::fs::{self, DirBuilder};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

const VARIABLE: &str = "FAUXBAND_RUNTIME_DIR";
pub const LONGEST_NAME: usize = 24;
/// A socket's path has at most 107 bytes, of which a name and `/socket` take the rest.
const LONGEST_PATH: usize = 107 - LONGEST_NAME - 8;

/// Makes it if need be. `shared` if others may have been able to put something at that path.
fn prepare(path: &Path, shared: bool) -> std::result::Result<PathBuf, String> {
    let failed = |error: std::io::Error| format!("cannot be made ({error})");
    DirBuilder::new()
        .recursive(!shared)
        .mode(0o700)
        .create(path)
        .or_else(|error| if path.is_dir() { Ok(()) } else { Err(failed(error)) })?;
    let found = fs::symlink_metadata(path).map_err(failed)?;
    if shared
        && (!found.is_dir()
            || found.uid() != rustix::process::geteuid().as_raw()
            || found.mode() & 0o022 != 0)
    {
        return Err("is not this user's alone".into());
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

pub fn find() -> Result<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let unusable = |path: &Path, why| {
        Problem::new(
            format!("{} {why}", path.display()),
            format!("set {VARIABLE} to another directory"),
        )
    };
    if let Some(path) = variable(VARIABLE) {
        return prepare(&path, false).map_err(|why| unusable(&path, why));
    }
    let name = format!("fauxband-{}", rustix::process::geteuid().as_raw());
    let attempt = |parent: PathBuf| {
        let path = parent.join(&name);
        prepare(&path, true).map_err(|why| unusable(&path, why))
    };
    let preferred = variable("XDG_RUNTIME_DIR").and_then(|parent| attempt(parent).ok());
    preferred.map_or_else(
        || {
            attempt("/tmp".into()).or_else(|problem| {
                ["/var/tmp", "/dev/shm"]
                    .into_iter()
                    .find_map(|parent| attempt(parent.into()).ok())
                    .ok_or(problem)
            })
        },
        Ok,
    )
}
