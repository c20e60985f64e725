//! `glob` reads directories by calls inside the C library, unless it is given functions to use.

use crate::next::Path;
use crate::paths;
use libc::{c_char, c_int, c_void};

/// glibc's `glob_t`.
#[repr(C)]
pub struct Matches {
    count: usize,
    paths: *mut *mut c_char,
    reserved_paths: usize,
    flags: c_int,
    /// `closedir`, `readdir`, `opendir`, `lstat` and `stat`.
    functions: [*const c_void; 5],
}

/// Has `search` run with flags that make it go through the hooks, if the pattern needs that.
///
/// # Safety
/// As for `glob`.
#[inline]
pub unsafe fn through_hooks(
    pattern: Path,
    flags: c_int,
    matches: *mut Matches,
    search: impl FnOnce(c_int) -> c_int + Copy,
) -> c_int {
    // SAFETY: by the caller.
    unsafe {
        if flags & libc::GLOB_ALTDIRFUNC != 0 || matches.is_null() || !paths::is_redirected(pattern)
        {
            return search(flags);
        }
        (*matches).functions = [
            libc::closedir as *const c_void,
            libc::readdir64 as *const c_void,
            libc::opendir as *const c_void,
            libc::lstat64 as *const c_void,
            libc::stat64 as *const c_void,
        ];
        let result = search(flags | libc::GLOB_ALTDIRFUNC);
        (*matches).flags &= !libc::GLOB_ALTDIRFUNC;
        result
    }
}
