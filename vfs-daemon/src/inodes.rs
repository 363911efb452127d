//! What the kernel's inode numbers stand for.
//!
//! Each text is an inode of its own, shared by all the read-only files that have it. The kernel can therefore open it
//! without asking, read it once for all of them, and never mix two texts in one read.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Weak};

use fuser::{FileType, INodeNo};
use rucx_ucs::tree::{LOG_LEVEL_FILE, Node};

use crate::subject::Subject;

/// Something in the mount.
#[derive(Clone)]
pub(crate) struct Item {
    pub number: INodeNo,
    pub kind: FileType,
    /// Absent for the root and the metrics.
    pub place: Option<Place>,
    /// Absent for a file that has only been listed, which the kernel must look up before it uses it.
    pub text: Option<Arc<str>>,
}

#[derive(Clone)]
pub(crate) struct Place {
    pub subject: Weak<Subject>,
    /// In the subject's tree, and empty for its top.
    pub path: String,
}

impl Item {
    pub const ROOT: Item = Item { number: INodeNo::ROOT, kind: FileType::Directory, place: None, text: None };

    pub fn metrics(text: Option<&str>) -> Item {
        Item::new(FileType::RegularFile, None, text)
    }

    pub fn top_of(subject: &Arc<Subject>) -> Item {
        Item::new(
            FileType::Directory,
            Some(Place { subject: Arc::downgrade(subject), path: String::new() }),
            None,
        )
    }

    pub fn inner(place: Place, node: &Node, has_text: bool) -> Item {
        match node {
            Node::Dir(_) => Item::new(FileType::Directory, Some(place), None),
            Node::File(text) => Item::new(FileType::RegularFile, Some(place), has_text.then_some(text)),
            Node::Link(_) | Node::Peer(_) => Item::new(FileType::Symlink, Some(place), None),
        }
    }

    /// A process that reuses a pid gets other numbers, since our `Weak` keeps the old subject's address taken.
    fn new(kind: FileType, place: Option<Place>, text: Option<&str>) -> Item {
        let mut hasher = DefaultHasher::new();
        let own = place.as_ref().filter(|place| text.is_none() || place.is_writable());
        (kind, text, place.is_some(), own.map(|place| (place.subject.as_ptr(), &place.path)))
            .hash(&mut hasher);
        // A write leaves its bytes in the kernel's copy, so that inode must not come back.
        let writable = place.as_ref().filter(|place| place.is_writable());
        writable.and_then(|place| place.subject.upgrade()).map(|subject| subject.writes()).hash(&mut hasher);
        Item { number: INodeNo(hasher.finish().max(2)), kind, place, text: text.map(Arc::from) }
    }

    pub fn is_writable(&self) -> bool {
        self.place.as_ref().is_some_and(Place::is_writable)
    }
}

impl Place {
    pub fn child(&self, name: &str) -> Place {
        let path = if self.path.is_empty() { name.into() } else { [&self.path, name].join("/") };
        Place { subject: self.subject.clone(), path }
    }

    pub fn is_writable(&self) -> bool {
        self.path == LOG_LEVEL_FILE
    }
}

/// The items that the kernel holds.
#[derive(Default)]
pub(crate) struct Inodes(HashMap<INodeNo, Held>);

struct Held {
    item: Item,
    /// How often the kernel has been told of it.
    times: u64,
    /// Those that have shown its text.
    subjects: Vec<Weak<Subject>>,
}

impl Inodes {
    pub fn get(&self, number: INodeNo) -> Option<Item> {
        if number == INodeNo::ROOT {
            Some(Item::ROOT)
        } else {
            self.0.get(&number).map(|held| held.item.clone())
        }
    }

    pub fn remember(&mut self, item: &Item) {
        let new = || Held { item: item.clone(), times: 0, subjects: Vec::new() };
        let held = self.0.entry(item.number).or_insert_with(new);
        held.times += 1;
        let Some(text) = &item.text else { return };
        held.item.text.get_or_insert_with(|| text.clone());
        if let Some(Place { subject, .. }) = &item.place
            && !held.subjects.iter().rev().any(|known| known.ptr_eq(subject))
        {
            held.subjects.push(subject.clone());
        }
    }

    /// The kernel keeps an ended process's inodes until it is short of memory.
    pub fn drop_texts_of_the_ended(&mut self) {
        for held in self.0.values_mut().filter(|held| held.item.place.is_some()) {
            held.subjects.retain(|subject| subject.strong_count() > 0);
            held.item.text.take_if(|_| held.subjects.is_empty());
        }
    }

    pub fn forget(&mut self, number: INodeNo, times: u64) {
        if let Some(held) = self.0.get_mut(&number) {
            held.times = held.times.saturating_sub(times);
            if held.times == 0 {
                self.0.remove(&number);
            }
        }
    }
}
