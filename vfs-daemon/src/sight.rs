//! What a process has lately said of itself, and for how long that may be shown.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rucx_ucs::tree::{Dir, Node};

/// How old a file may be: enough for one command to `stat` it and then open it.
pub(crate) const FILE_LIFE: Duration = Duration::from_millis(50);
/// The same during a walk: enough for `cat` to follow `find`.
pub(crate) const WALK_LIFE: Duration = Duration::from_millis(500);

/// One answer.
#[derive(Clone)]
pub(crate) struct Sight {
    pub tree: Arc<Dir>,
    pub extent: Extent,
    pub until: Instant,
}

/// Which files of an answer have their text.
#[derive(Clone, PartialEq)]
pub(crate) enum Extent {
    Names,
    File(String),
    Whole,
}

impl Sight {
    pub fn new(tree: Dir, extent: Extent) -> Sight {
        let life = if extent == Extent::Whole { WALK_LIFE } else { FILE_LIFE };
        Sight { tree: Arc::new(tree), extent, until: Instant::now() + life }
    }

    /// True if it can stand for a new question about `path`.
    pub fn covers(&self, path: &str) -> bool {
        let has_it = match &self.extent {
            Extent::Names => false,
            Extent::File(file) => file == path,
            Extent::Whole => true,
        };
        has_it && Instant::now() < self.until
    }

    pub fn directory(&self, path: &str) -> Option<&Dir> {
        match self.tree.get(path) {
            Some(Node::Dir(directory)) => Some(directory),
            _ => path.is_empty().then_some(&self.tree),
        }
    }
}
