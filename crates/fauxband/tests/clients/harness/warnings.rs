//! Fails a test in which a stock client raised a warning, from the logs that are there anyway.

use std::fs;
use std::path::PathBuf;

use super::Sandbox;

impl Sandbox {
    /// For a test that gives a client a bug on purpose. One that builds a program of its own need
    /// not say so.
    pub fn allow_warnings(&self) {
        self.allow_warning("");
    }

    /// For a client that has the bug which these words are about.
    pub fn allow_warning(&self, words: &'static str) {
        self.allowed_warning.set(Some(words));
    }

    pub(super) fn assert_no_other_warning(&self) {
        let mut warnings = self.warnings();
        warnings.retain(|line| !self.allowed_warning.get().is_some_and(|it| line.contains(it)));
        assert!(warnings.is_empty(), "a stock client was warned: {warnings:#?}");
    }

    fn entries(&self, directory: &str) -> impl Iterator<Item = PathBuf> {
        fs::read_dir(self.path(directory)).into_iter().flatten().flatten().map(|it| it.path())
    }

    /// Of the fabrics that are up, and of the private ones that have ended.
    pub fn warnings(&self) -> Vec<String> {
        let running = self.entries("run").map(|fabric| fabric.join("log"));
        let ended = self.entries(".local/state/fauxband").filter(|path| !path.is_symlink());
        let logs: String = running.chain(ended).flat_map(fs::read_to_string).collect();
        logs.lines().filter(|line| line.contains(": warning: ")).map(String::from).collect()
    }
}
