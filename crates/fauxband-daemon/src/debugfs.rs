//! Each node's part of `/sys/kernel/debug`. Programs write to these files in ways that no hook
//! sees, such as `stdio`, so they are real ones, and inotify says when to read them. They are
//! rewritten only while a program waits to use one, so that a writer does not lose its file.
//!
//! Nothing here exists until a program names such a path.

use crate::{Daemon, Watched};
use fauxband_protocol::{NODES_DIRECTORY, Reply, Severity};
use fauxband_transport::adapter::Stop;
use fauxband_transport::context::AdapterId;
use rustix::event::epoll::{self, EventFlags};
use rustix::fd::OwnedFd;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::mem::MaybeUninit;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

/// No more of a file is read.
const LONGEST: u64 = 4096;

struct Writable {
    host: usize,
    adapter: AdapterId,
    /// The driver's.
    name: String,
    /// It has been changed and not yet closed, so it must not be replaced.
    is_being_written: bool,
}

#[derive(Default)]
pub struct DebugFiles {
    watcher: Option<OwnedFd>,
    /// By watch.
    directories: HashMap<i32, PathBuf>,
    writable: BTreeMap<PathBuf, Writable>,
}

fn contents(path: &Path) -> String {
    let mut bytes = Vec::new();
    _ = File::open(path).and_then(|file| file.take(LONGEST).read_to_end(&mut bytes));
    String::from_utf8_lossy(&bytes).into()
}

impl DebugFiles {
    fn watch(&mut self, epoll: &OwnedFd, directory: &Path) -> io::Result<()> {
        let watcher = match &mut self.watcher {
            Some(watcher) => watcher,
            none => {
                let watcher = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
                epoll::add(epoll, &watcher, Watched::DebugFiles.data(), EventFlags::IN)?;
                none.insert(watcher)
            }
        };
        let events = WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE;
        self.directories.insert(inotify::add_watch(watcher, directory, events)?, directory.into());
        Ok(())
    }

    /// A change that has not been taken yet may be to any file.
    fn may_be_in_use(&self, path: &Path) -> bool {
        let has_news = |watcher| rustix::io::ioctl_fionread(watcher).is_ok_and(|bytes| bytes > 0);
        let file = self.writable.get(path);
        file.is_some_and(|file| file.is_being_written || self.watcher.iter().any(has_news))
    }

    /// The files that have been written to.
    fn take_changes(&mut self) -> Vec<PathBuf> {
        let mut written = Vec::new();
        let Some(watcher) = &self.watcher else { return written };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(watcher, &mut buffer);
        while let Ok(event) = events.next() {
            let name = event.file_name().and_then(|name| name.to_str().ok());
            let Some((directory, name)) = self.directories.get(&event.wd()).zip(name) else {
                continue;
            };
            let path = directory.join(name);
            let Some(file) = self.writable.get_mut(&path) else { continue };
            file.is_being_written = event.events().contains(ReadFlags::MODIFY);
            if file.is_being_written && written.last() != Some(&path) {
                written.push(path);
            }
        }
        written
    }
}

impl Daemon {
    pub(crate) fn prepare_debug_files(&mut self, node: &str) -> Reply {
        let Some(host) = self.topology().find_host(node) else { return self.no_such_node(node) };
        self.take_debug_writes();
        if let Err(error) = self.write_debug_files(host) {
            self.record(format!("{node}'s debugfs is out of date: {error}"), Severity::Setup);
        }
        Reply::Done
    }

    pub(crate) fn take_debug_writes(&mut self) {
        for path in self.debug_files.take_changes() {
            let (text, file) = (contents(&path), &self.debug_files.writable[&path]);
            // A second write through one descriptor lands after the first.
            let Some(line) = text.lines().next_back() else { continue };
            let mut hardware = self.control.hardware(file.adapter);
            let taken = self.kernel.write_debug_file(file.adapter, &mut hardware, &file.name, line);
            if let Err(Stop::Refused(refusal)) = taken {
                let (node, name) = (&self.topology().hosts[file.host].name, &file.name);
                let (errno, cause) = (refusal.errno, refusal.cause);
                let line: String = line.chars().take(20).collect();
                let text =
                    format!("{node}: writing {line:?} to {name} was refused with {errno}: {cause}");
                self.record(text, Severity::Failure);
            }
        }
    }

    fn write_debug_files(&mut self, host: usize) -> io::Result<()> {
        let nodes = self.settings.directory.join(NODES_DIRECTORY);
        let root = nodes.join(&self.topology().hosts[host].name);
        if !root.exists() {
            // Its program has used no path of the node's yet, so this one is not either.
            return Ok(());
        }
        for (number, (adapter, _)) in self.devices_of(host).into_iter().enumerate() {
            let (directory, files) =
                self.kernel.debug_files(adapter, number, &mut self.control.hardware(adapter));
            for file in files {
                let path = root.join(directory.trim_start_matches('/')).join(&file.path);
                let (known, text) = (&mut self.debug_files, format!("{}\n", file.value));
                if contents(&path) == text || known.may_be_in_use(&path) {
                    continue;
                }
                let parent = path.parent().unwrap_or(&root);
                fs::create_dir_all(parent)?;
                if file.writable && !known.writable.contains_key(&path) {
                    known.watch(&self.epoll, parent)?;
                    let entry =
                        Writable { host, adapter, name: file.path, is_being_written: false };
                    known.writable.insert(path.clone(), entry);
                }
                // Written where nothing watches, so that it is not taken for a program's.
                let (unfinished, mode) =
                    (nodes.join(".debug"), if file.writable { 0o600 } else { 0o400 });
                let mut options = File::options();
                let options = options.write(true).create(true).truncate(true).mode(mode);
                options.open(&unfinished)?.write_all(text.as_bytes())?;
                fs::rename(unfinished, path)?;
            }
        }
        Ok(())
    }
}
