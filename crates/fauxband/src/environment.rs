//! The variables that put a process on a node.

use fauxband_protocol::{DIRECTORY_VARIABLE, LIBRARY_FILE, NODE_VARIABLE};
use std::env;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

/// AddressSanitizer otherwise refuses to run behind a preloaded library.
const ASAN_OPTION: &[u8] = b"verify_asan_link_order=0";

/// `first`, then the user's own entries of the variable, less those that `first` replaces.
fn prepend(
    first: &[u8],
    variable: &str,
    separators: &[u8],
    replaces: impl Fn(&[u8]) -> bool,
) -> OsString {
    let before = env::var_os(variable).unwrap_or_default();
    let entries = before.as_bytes().split(|byte| separators.contains(byte));
    let kept = entries.filter(|entry| !entry.is_empty() && !replaces(entry));
    OsString::from_vec([first].into_iter().chain(kept).collect::<Vec<&[u8]>>().join(&b':'))
}

pub fn variables(directory: &Path, node: &str) -> [(&'static str, OsString); 4] {
    let library = directory.join(LIBRARY_FILE);
    let is_ours = |entry: &[u8]| entry.ends_with(LIBRARY_FILE.as_bytes());
    [
        (DIRECTORY_VARIABLE, directory.into()),
        (NODE_VARIABLE, node.into()),
        ("LD_PRELOAD", prepend(library.as_os_str().as_bytes(), "LD_PRELOAD", b": ", is_ours)),
        ("ASAN_OPTIONS", prepend(ASAN_OPTION, "ASAN_OPTIONS", b":", |entry| entry == ASAN_OPTION)),
    ]
}

pub fn as_shell(directory: &Path, node: &str) -> Vec<u8> {
    let line = |(name, value): (&str, OsString)| {
        let quoted = value
            .as_bytes()
            .split(|&byte| byte == b'\'')
            .collect::<Vec<&[u8]>>()
            .join(&b"'\\''"[..]);
        [b"export ", name.as_bytes(), b"='", &quoted, b"'\n"].concat()
    };
    variables(directory, node).into_iter().flat_map(line).collect()
}
