//! Functions that take a path, and those that tell what a file is.

use super::{hooks, to_c};
use crate::next::Path;
use crate::{descriptors, device, device_paths, glob, paths};
use libc::{AT_FDCWD, DIR, FILE, c_char, c_int, c_uint, c_void, mode_t};

const DEVICE_MODE: mode_t = libc::S_IFCHR | 0o666;

/// # Safety
/// `path` is null or a C string.
#[inline]
unsafe fn open_by(
    from: c_int,
    path: Path,
    flags: c_int,
    next: impl FnOnce(Path) -> c_int + Copy,
) -> c_int {
    crate::pinning::note_file_flags(flags);
    // SAFETY: by the caller.
    unsafe {
        match device_paths::device_at(from, path) {
            Some(kind) if flags & (libc::O_PATH | libc::O_DIRECTORY) == 0 => {
                to_c(device::open(kind, flags))
            }
            _ => paths::opening(path, next),
        }
    }
}

/// The numbers of the device that a successful `stat` was of, by its path or its descriptor.
///
/// # Safety
/// `path` is null or a C string.
#[inline]
unsafe fn device_at(fd: c_int, path: Path) -> Option<(u32, u32)> {
    // SAFETY: by the caller.
    let kind = if path.is_null() || unsafe { *path } == 0 {
        descriptors::find(fd)?.kind
    } else {
        // SAFETY: by the caller.
        unsafe { device_paths::device_at(fd, path) }?
    };
    kind.device()
}

/// # Safety
/// As for `fstatat`, which `next` does the work of.
#[inline]
unsafe fn stat_by(
    fd: c_int,
    path: Path,
    status: *mut libc::stat,
    next: impl FnOnce(Path) -> c_int + Copy,
) -> c_int {
    // SAFETY: by the caller, and `status` has just been filled.
    unsafe {
        let result = paths::with(path, next);
        if let Some((major, minor)) = (result == 0).then(|| device_at(fd, path)).flatten() {
            ((*status).st_mode, (*status).st_rdev) = (DEVICE_MODE, libc::makedev(major, minor));
        }
        result
    }
}

/// Anybody may write to a device, but only the fabric's owner to the file that stands for it.
///
/// # Safety
/// `path` is null or a C string.
#[inline]
unsafe fn access_by(
    from: c_int,
    path: Path,
    mode: c_int,
    next: impl FnOnce(Path, c_int) -> c_int + Copy,
) -> c_int {
    // SAFETY: by the caller.
    unsafe {
        let is_granted = mode & libc::W_OK != 0 && device_paths::device_at(from, path).is_some();
        paths::with(path, move |path| {
            next(path, if is_granted { mode & !libc::W_OK } else { mode })
        })
    }
}

const NO_PATH: Path = std::ptr::null();

hooks! {
    open | open64: (path: Path, flags: c_int, mode: mode_t) -> c_int =
        |next| open_by(AT_FDCWD, path, flags, |path| next(path, flags, mode));
    __open_2 | __open64_2: (path: Path, flags: c_int) -> c_int =
        |next| open_by(AT_FDCWD, path, flags, |path| next(path, flags));
    openat | openat64: (from: c_int, path: Path, flags: c_int, mode: mode_t) -> c_int =
        |next| open_by(from, path, flags, |path| next(from, path, flags, mode));
    __openat_2 | __openat64_2: (from: c_int, path: Path, flags: c_int) -> c_int =
        |next| open_by(from, path, flags, |path| next(from, path, flags));
    fopen | fopen64: (path: Path, mode: Path) -> *mut FILE = |next| paths::opening(path, |path| next(path, mode));
    freopen | freopen64: (path: Path, mode: Path, stream: *mut FILE) -> *mut FILE =
        |next| paths::opening(path, |path| next(path, mode, stream));
    opendir: (path: Path) -> *mut DIR = |next| paths::with(path, |path| next(path));
    readdir | readdir64: (directory: *mut DIR) -> *mut libc::dirent64 =
        |next| device_paths::with_true_type(directory, next(directory));
    scandir | scandir64: (path: Path, list: *mut c_void, filter: *mut c_void, order: *mut c_void) -> c_int =
        |next| paths::with(path, |path| next(path, list, filter, order));
    scandirat | scandirat64: (from: c_int, path: Path, list: *mut c_void, filter: *mut c_void, order: *mut c_void) -> c_int =
        |next| paths::with(path, |path| next(from, path, list, filter, order));
    glob | glob64: (pattern: Path, flags: c_int, on_error: *mut c_void, matches: *mut c_void) -> c_int =
        |next| glob::through_hooks(pattern, flags, matches.cast(), |flags| next(pattern, flags, on_error, matches));
    getcwd: (buffer: *mut c_char, size: usize) -> *mut c_char = |next| paths::leave_tree(next(buffer, size));
    __getcwd_chk: (buffer: *mut c_char, size: usize, room: usize) -> *mut c_char =
        |next| paths::leave_tree(next(buffer, size, room));
    chdir: (path: Path) -> c_int = |next| paths::with(path, |path| next(path));
    access | euidaccess | eaccess: (path: Path, mode: c_int) -> c_int =
        |next| access_by(AT_FDCWD, path, mode, |path, mode| next(path, mode));
    faccessat: (from: c_int, path: Path, mode: c_int, flags: c_int) -> c_int =
        |next| access_by(from, path, mode, |path, mode| next(from, path, mode, flags));
    readlink | listxattr | llistxattr: (path: Path, buffer: *mut c_char, size: usize) -> isize =
        |next| paths::with(path, |path| next(path, buffer, size));
    __readlink_chk: (path: Path, buffer: *mut c_char, size: usize, room: usize) -> isize =
        |next| paths::with(path, |path| next(path, buffer, size, room));
    readlinkat: (from: c_int, path: Path, buffer: *mut c_char, size: usize) -> isize =
        |next| paths::with(path, |path| next(from, path, buffer, size));
    getxattr | lgetxattr: (path: Path, name: Path, value: *mut c_void, size: usize) -> isize =
        |next| paths::with(path, |path| next(path, name, value, size));
    realpath: (path: Path, buffer: *mut c_char) -> *mut c_char =
        |next| paths::leave_tree(paths::with(path, |path| next(path, buffer)));
    __realpath_chk: (path: Path, buffer: *mut c_char, room: usize) -> *mut c_char =
        |next| paths::leave_tree(paths::with(path, |path| next(path, buffer, room)));
    canonicalize_file_name: (path: Path) -> *mut c_char =
        |next| paths::leave_tree(paths::with(path, |path| next(path)));

    stat | stat64 | lstat | lstat64: (path: Path, status: *mut libc::stat) -> c_int =
        |next| stat_by(AT_FDCWD, path, status, |path| next(path, status));
    __xstat | __xstat64 | __lxstat | __lxstat64: (version: c_int, path: Path, status: *mut libc::stat) -> c_int =
        |next| stat_by(AT_FDCWD, path, status, |path| next(version, path, status));
    fstat | fstat64: (fd: c_int, status: *mut libc::stat) -> c_int =
        |next| stat_by(fd, NO_PATH, status, |_| next(fd, status));
    __fxstat | __fxstat64: (version: c_int, fd: c_int, status: *mut libc::stat) -> c_int =
        |next| stat_by(fd, NO_PATH, status, |_| next(version, fd, status));
    fstatat | fstatat64: (fd: c_int, path: Path, status: *mut libc::stat, flags: c_int) -> c_int =
        |next| stat_by(fd, path, status, |path| next(fd, path, status, flags));
    __fxstatat | __fxstatat64: (version: c_int, fd: c_int, path: Path, status: *mut libc::stat, flags: c_int) -> c_int =
        |next| stat_by(fd, path, status, |path| next(version, fd, path, status, flags));
    statx: (fd: c_int, path: Path, flags: c_int, mask: c_uint, status: *mut libc::statx) -> c_int = |next| {
        let result = paths::with(path, |path| next(fd, path, flags, mask, status));
        if let Some(numbers) = (result == 0).then(|| device_at(fd, path)).flatten() {
            (*status).stx_mode = DEVICE_MODE as u16;
            ((*status).stx_rdev_major, (*status).stx_rdev_minor) = numbers;
        }
        result
    };
}
