//! A copy of a node's sysfs in a user's directory. A file is changed or removed only while it
//! still holds what was written here, so whatever the user puts in the way stays.

use fauxband_protocol::Entry;
use rustix::fs::{FlockOperation, flock};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

const UNFINISHED: &str = ".fauxband-unfinished";

/// What is written is removed when this is dropped.
pub struct Mirror {
    root: PathBuf,
    written: BTreeMap<String, Entry>,
    /// Those that were made here, each after its parent.
    directories: Vec<PathBuf>,
    /// Keeps a second mirror out of a directory that is still empty.
    lock: Option<File>,
}

fn contents(entry: &Entry) -> &[u8] {
    match entry {
        Entry::File(text) => text.as_bytes(),
        Entry::Binary(bytes) => bytes,
        Entry::Link(_) | Entry::Device => &[],
    }
}

/// Fails if anything is there already.
fn create(path: &Path, entry: &Entry) -> io::Result<()> {
    if let Entry::Link(target) = entry {
        return symlink(target, path);
    }
    let mut file = File::options().write(true).create_new(true).mode(0o444).open(path)?;
    file.write_all(contents(entry)).inspect_err(|_| _ = fs::remove_file(path))
}

fn holds(path: &Path, entry: &Entry) -> bool {
    if let Entry::Link(target) = entry {
        return fs::read_link(path).is_ok_and(|found| found == Path::new(target));
    }
    let expected = contents(entry);
    fs::symlink_metadata(path).is_ok_and(|it| it.is_file() && it.len() == expected.len() as u64)
        && fs::read(path).is_ok_and(|found| found == expected)
}

impl Mirror {
    /// `root` must be empty, or missing.
    pub fn new(root: &Path) -> io::Result<Self> {
        let (written, directories, lock) = Default::default();
        let mut mirror = Self { root: root.into(), written, directories, lock };
        mirror.make_directory(root)?;
        let is_empty = fs::read_dir(root)?.next().is_none();
        let lock = File::open(root)?;
        let locked = flock(&lock, FlockOperation::NonBlockingLockExclusive);
        if !is_empty || locked == Err(rustix::io::Errno::WOULDBLOCK) {
            mirror.directories.clear();
            return Err(io::Error::other("it is not empty"));
        }
        mirror.lock = Some(lock);
        Ok(mirror)
    }

    fn make_directory(&mut self, path: &Path) -> io::Result<()> {
        let is_missing = |it: &&Path| !it.as_os_str().is_empty() && it.symlink_metadata().is_err();
        let missing: Vec<&Path> = path.ancestors().take_while(is_missing).collect();
        for directory in missing.into_iter().rev() {
            fs::create_dir(directory)?;
            self.directories.push(directory.into());
        }
        Ok(())
    }

    /// Paths are relative to the root. A reader sees a changed file as it was or as it is.
    pub fn update(&mut self, tree: BTreeMap<String, Entry>) -> io::Result<()> {
        self.remove(|name| !tree.contains_key(name));
        // Links come last, so that a device is whole when it appears in its class.
        let (links, files): (Vec<_>, Vec<_>) =
            tree.into_iter().partition(|(_, entry)| matches!(entry, Entry::Link(_)));
        for (name, entry) in files.into_iter().chain(links.into_iter().rev()) {
            if self.written.get(&name) != Some(&entry) {
                let path = self.root.join(&name);
                let in_context = |error| io::Error::other(format!("{name}: {error}"));
                self.write(&path, &name, &entry).map_err(in_context)?;
                self.written.insert(name, entry);
            }
        }
        Ok(())
    }

    fn write(&mut self, path: &Path, name: &str, entry: &Entry) -> io::Result<()> {
        if self.written.get(name).is_some_and(|old| holds(path, old)) {
            let unfinished = self.root.join(UNFINISHED);
            create(&unfinished, entry)?;
            return fs::rename(&unfinished, path).inspect_err(|_| _ = fs::remove_file(&unfinished));
        }
        self.make_directory(path.parent().unwrap_or(path))?;
        create(path, entry).map_err(|error| match error.kind() {
            ErrorKind::AlreadyExists => io::Error::other("something else has written it"),
            _ => error,
        })
    }

    fn remove(&mut self, is_unwanted: impl Fn(&str) -> bool) {
        self.written.retain(|name, entry| {
            if is_unwanted(name) && holds(&self.root.join(name), entry) {
                _ = fs::remove_file(self.root.join(name));
            }
            !is_unwanted(name)
        });
    }
}

impl Drop for Mirror {
    fn drop(&mut self) {
        self.remove(|_| true);
        for directory in self.directories.iter().rev() {
            _ = fs::remove_dir(directory);
        }
    }
}
