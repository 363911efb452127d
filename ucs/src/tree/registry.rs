//! Which live object stands at which path.

use std::collections::BTreeMap;
use std::sync::Weak;

use super::node::{Detail, Dir};
use super::snapshot::Snapshot;
use crate::fork::{Epoch, PerProcess};
use crate::sync::Mutex;

/// An object that shows itself in the tree. It is asked on the service thread, and must not wait long.
pub trait Source: Send + Sync {
    /// Adds the object's files, as they are now, to its directory.
    fn describe(&self, dir: &mut Dir);

    /// Adds what tools need to know of the object to the process's snapshot.
    fn summarize(&self, _snapshot: &mut Snapshot) {}
}

static SOURCES: PerProcess<Mutex<BTreeMap<String, Weak<dyn Source>>>> = PerProcess::new(Mutex::default);

/// Keeps a [`Source`] in the tree until dropped.
#[derive(Debug)]
#[must_use = "the source leaves the tree when this is dropped"]
pub struct Published {
    path: String,
    epoch: Epoch,
}

/// Puts `source` at `path`, or at `path~2`, `path~3` and so on if that is taken.
/// Sources may lie inside one another's directories.
pub fn publish(path: &str, source: Weak<dyn Source>) -> Published {
    let mut sources = SOURCES.get().lock();
    let (mut free, mut copies) = (path.to_owned(), 1);
    while sources.contains_key(&free) {
        copies += 1;
        free = format!("{path}~{copies}");
    }
    sources.insert(free.clone(), source);
    Published { path: free, epoch: Epoch::now() }
}

impl Published {
    /// Where the source stands.
    pub fn path(&self) -> &str {
        &self.path
    }
}

impl Drop for Published {
    fn drop(&mut self) {
        if self.epoch.is_current() {
            SOURCES.get().lock().remove(&self.path);
        }
    }
}

/// This process's tree from its root, holding only what lies at or under `path`.
pub fn read(path: &str) -> Dir {
    render(Dir::focused(path, Detail::Text))
}

/// Like [`read`], but leaves files empty, and goes no deeper than the entries of `path`.
pub fn list(path: &str) -> Dir {
    render(Dir::focused(path, Detail::Names))
}

/// Asks every source for its part of `snapshot`.
pub(super) fn summarize(snapshot: &mut Snapshot) {
    for (_, source) in sources(|_| true) {
        if let Some(source) = source.upgrade() {
            source.summarize(snapshot);
        }
    }
}

fn render(mut root: Dir) -> Dir {
    for (path, source) in sources(|path| root.wants(path)) {
        if let Some(source) = source.upgrade() {
            root.dir(&path, |dir| source.describe(dir));
        }
    }
    root
}

/// A copy, so that the lock is not held while a source runs: the application may be publishing.
fn sources(wanted: impl Fn(&str) -> bool) -> Vec<(String, Weak<dyn Source>)> {
    let sources = SOURCES.get().lock();
    let wanted = sources.iter().filter(|(path, _)| wanted(path));
    wanted.map(|(path, source)| (path.clone(), source.clone())).collect()
}
