//! The variables that put a process on a node.

use fauxband_protocol::{
    DIRECTORY_VARIABLE, LIBRARY_FILE, NODE_VARIABLE, SECRET_FILE, SECRET_VARIABLE,
};
use std::env;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

/// AddressSanitizer otherwise refuses to run behind a preloaded library.
const ASAN_OPTION: &[u8] = b"verify_asan_link_order=0";

/// In a fabric's directory. OpenSM's own places for its files are root's.
pub const OPENSM_DIRECTORY: &str = "opensm";
const OPENSM_VARIABLES: [&str; 2] = ["OSM_CACHE_DIR", "OSM_TMP_DIR"];

/// Each node has its own, as each host would. Folders that the user has named are kept.
fn opensm_folders(directory: &Path, node: &str) -> impl Iterator<Item = (&'static str, OsString)> {
    let is_a_fabrics = |folder: &Path| {
        let parent = folder.parent().filter(|parent| parent.ends_with(OPENSM_DIRECTORY));
        parent
            .and_then(Path::parent)
            .zip(env::var_os(DIRECTORY_VARIABLE))
            .is_some_and(|(a, b)| a == b)
    };
    let folder = directory.join(OPENSM_DIRECTORY).join(node);
    _ = std::fs::create_dir(&folder);
    OPENSM_VARIABLES.into_iter().filter_map(move |name| {
        let own = env::var_os(name).filter(|own| !own.is_empty() && !is_a_fabrics(own.as_ref()));
        own.is_none().then(|| (name, folder.clone().into()))
    })
}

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

pub fn variables(directory: &Path, node: &str) -> Vec<(&'static str, OsString)> {
    let library = directory.join(LIBRARY_FILE);
    let is_ours = |entry: &[u8]| entry.ends_with(LIBRARY_FILE.as_bytes());
    let own = [
        (DIRECTORY_VARIABLE, directory.into()),
        (NODE_VARIABLE, node.into()),
        ("LD_PRELOAD", prepend(library.as_os_str().as_bytes(), "LD_PRELOAD", b": ", is_ours)),
        ("ASAN_OPTIONS", prepend(ASAN_OPTION, "ASAN_OPTIONS", b":", |entry| entry == ASAN_OPTION)),
    ];
    // A process that cannot read it has inherited it, and passes that on.
    let secret = std::fs::read(directory.join(SECRET_FILE)).ok();
    let secret = secret.map(|secret| (SECRET_VARIABLE, OsString::from_vec(secret)));
    own.into_iter().chain(secret).chain(opensm_folders(directory, node)).collect()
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
