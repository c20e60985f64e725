//! Knows the files of `/dev/infiniband` when they are reached from their directory. Only a file
//! with a device's name costs system calls.

use crate::next::Path;
use crate::{paths, settings};
use fauxband_protocol::FileKind;
use libc::{c_int, dirent64};
use rustix::fd::BorrowedFd;
use rustix::fs::{AtFlags, stat, statat};
use std::ffi::CStr;

/// The device that `path` leads to, from the directory `from`.
///
/// # Safety
/// `path` is null or a C string.
#[inline]
pub unsafe fn device_at(from: c_int, path: Path) -> Option<FileKind> {
    // SAFETY: by the caller.
    let whole = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) })?;
    if whole.to_bytes().starts_with(b"/") {
        // SAFETY: by the caller.
        return unsafe { paths::device_named(path) };
    }
    let name = whole.to_bytes().rsplit(|&byte| byte == b'/').next()?;
    let kind = FileKind::named(std::str::from_utf8(name).ok()?)?;
    is_the_nodes(from, whole, name).map(|()| kind)
}

#[cold]
fn is_the_nodes(from: c_int, path: &CStr, name: &[u8]) -> Option<()> {
    let mut own = [0_u8; 600];
    let bytes = settings::get()?.root().iter().chain(b"/dev/infiniband/").chain(name);
    own.iter_mut().zip(bytes).for_each(|(place, byte)| *place = *byte);
    let own = stat(CStr::from_bytes_until_nul(&own).ok()?).ok()?;
    // SAFETY: the kernel checks the number.
    let from =
        (from >= 0 || from == libc::AT_FDCWD).then(|| unsafe { BorrowedFd::borrow_raw(from) })?;
    let found = statat(from, path, AtFlags::SYMLINK_NOFOLLOW).ok()?;
    ((own.st_dev, own.st_ino) == (found.st_dev, found.st_ino)).then_some(())
}

/// Gives a device's entry the type that `stat` shows.
///
/// # Safety
/// `entry` is what `readdir` has just returned for `directory`.
#[inline]
pub unsafe fn with_true_type(directory: *mut libc::DIR, entry: *mut dirent64) -> *mut dirent64 {
    // SAFETY: by the caller.
    unsafe {
        if !entry.is_null()
            && (*entry).d_type == libc::DT_REG
            && device_at(libc::dirfd(directory), (&raw const (*entry).d_name).cast()).is_some()
        {
            (*entry).d_type = libc::DT_CHR;
        }
    }
    entry
}
