//! Finds the program to run, and checks that the preload library will get into it. The loader
//! itself would only warn, or say nothing.

use crate::problem::{CANNOT_RUN, NOT_FOUND, Problem, Result};
use object::elf::{DT_SONAME, FileHeader64, PT_INTERP};
use object::read::ReadCache;
use object::read::elf::{Dyn, FileHeader, ProgramHeader};
use object::{Endianness, FileKind};
use rustix::fs::{Access, access};
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub struct Program {
    pub path: PathBuf,
    /// What to say if it fails.
    pub doubt: Option<Problem>,
}

#[derive(PartialEq, Eq)]
enum Linking {
    /// Or a script, or unreadable.
    Dynamic,
    Static,
    /// Go links statically by default, its own tools too. They can start programs that use cgo.
    StaticGo,
    NarrowWords,
}

fn linking(path: &Path) -> Option<Linking> {
    let file = &ReadCache::new(File::open(path).ok()?);
    if FileKind::parse(file).ok()? == FileKind::Elf32 {
        return Some(Linking::NarrowWords);
    }
    let header = FileHeader64::<Endianness>::parse(file).ok()?;
    let endian = header.endian().ok()?;
    let segments = header.program_headers(endian, file).ok()?;
    let mut dynamic =
        segments.iter().filter_map(|segment| segment.dynamic(endian, file).ok()?).flatten();
    // The loader itself has no interpreter, but it has a library's name.
    if segments.iter().any(|segment| segment.p_type(endian) == PT_INTERP)
        || dynamic.any(|entry| entry.tag32(endian) == Some(DT_SONAME))
    {
        return Some(Linking::Dynamic);
    }
    let sections = header.sections(endian, file).unwrap_or_default();
    Some(if sections.section_by_name(endian, b".go.buildinfo").is_some() {
        Linking::StaticGo
    } else {
        Linking::Static
    })
}

fn is_runnable(path: &Path) -> bool {
    path.is_file() && access(path, Access::EXEC_OK).is_ok()
}

/// As `execvp` does: the first that can be run, or else the first that is there.
fn search(name: &OsStr) -> Option<PathBuf> {
    if name.as_bytes().contains(&b'/') {
        return Some(PathBuf::from(name)).filter(|path| path.exists());
    }
    let directories = std::env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
    let in_directory = |directory: PathBuf| Path::new(".").join(directory).join(name);
    let found: Vec<PathBuf> = std::env::split_paths(&directories)
        .map(in_directory)
        .filter(|path| path.is_file())
        .collect();
    found.iter().find(|path| is_runnable(path)).or(found.first()).cloned()
}

pub fn find(name: &OsStr) -> Result<Program> {
    const SET_USER: u32 = 0o4000;
    const SET_GROUP: u32 = 0o2010;
    let path = search(name).ok_or_else(|| {
        Problem::new(format!("there is no program {name:?}"), "install it, or give its path")
            .exiting(NOT_FOUND)
    })?;
    let unusable = |why: &str, fix: &str| {
        Problem::new(format!("{} {why}", path.display()), fix).exiting(CANNOT_RUN)
    };
    let is_static = || {
        let fix = "link it dynamically, or if it only starts RDMA programs, put `env` before it";
        unusable("is statically linked, so it cannot be shown the devices", fix)
    };
    if !is_runnable(&path) {
        return Err(unusable("cannot be executed", "name a program, or `chmod +x` it"));
    }
    let Some(linking) = linking(&path) else { return Ok(Program { path, doubt: None }) };
    let mode = path.metadata().map_or(0, |found| found.mode());
    let has_capabilities = !rustix::process::geteuid().is_root()
        && rustix::fs::getxattr(&path, "security.capability", &mut [0_u8; 0][..]).is_ok();
    if mode & SET_USER != 0 || mode & SET_GROUP == SET_GROUP || has_capabilities {
        let why = "is setuid, setgid or has file capabilities, so the loader ignores LD_PRELOAD";
        return Err(unusable(why, "run a plain copy of it, since fauxband needs no privileges"));
    }
    match linking {
        Linking::Static => Err(is_static()),
        Linking::NarrowWords => Err(unusable("is a 32-bit program", "build it for 64 bits")),
        _ => Ok(Program { doubt: (linking == Linking::StaticGo).then(is_static), path }),
    }
}
