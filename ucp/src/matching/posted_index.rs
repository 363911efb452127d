//! The posted receives that a message has passed over.

use std::collections::hash_map::Entry;

use rucx_ucs::Result;

use crate::collections::KEPT_SLOTS;
use crate::types::{RequestId, Tag, TagMask};

/// The keys are the program's own, so they need no hash that resists a peer.
type Table<K, V> = rustc_hash::FxHashMap<K, V>;

/// `next` has the same key and mask, or is the default.
#[derive(Clone, Copy)]
struct Receive {
    sequence: u64,
    request: RequestId,
    next: RequestId,
}

/// The receives with one key and mask. The oldest lies in the table itself, so a match waits for memory once.
struct Alike {
    oldest: Receive,
    newest: RequestId,
}

/// Each receive that is not the oldest of its kind, and the one before it.
type Later = Table<RequestId, (Receive, RequestId)>;

#[derive(Default)]
pub(crate) struct PostedIndex {
    by_key_and_mask: Table<(u64, u64), Alike>,
    later: Later,
    /// The masks in use, and by how many receives.
    masks: Vec<(TagMask, usize)>,
    sequence: u64,
}

impl PostedIndex {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.masks.is_empty()
    }

    pub fn add(&mut self, key: u64, mask: TagMask, request: RequestId) -> Result<()> {
        self.by_key_and_mask.try_reserve(1)?;
        self.later.try_reserve(1)?;
        self.masks.try_reserve(1)?;
        self.sequence += 1;
        let receive = Receive { sequence: self.sequence, request, next: RequestId::default() };
        match self.by_key_and_mask.entry((key, mask.0)) {
            Entry::Vacant(place) => _ = place.insert(Alike { oldest: receive, newest: request }),
            Entry::Occupied(place) => {
                let alike = place.into_mut();
                alike.follow(alike.newest, request, &mut self.later);
                self.later.insert(request, (receive, std::mem::replace(&mut alike.newest, request)));
            }
        }
        match self.masks.iter_mut().find(|(other, _)| *other == mask) {
            Some((_, count)) => *count += 1,
            None => self.masks.push((mask, 1)),
        }
        Ok(())
    }

    /// Takes the oldest receive that `tag` fits.
    pub fn take(&mut self, tag: Tag) -> Option<RequestId> {
        let firsts = self.masks.iter().filter_map(|&(mask, _)| {
            self.by_key_and_mask.get(&(tag.0 & mask.0, mask.0)).map(|alike| (mask, &alike.oldest))
        });
        let (mask, &Receive { request, .. }) = firsts.min_by_key(|(_, receive)| receive.sequence)?;
        self.remove(tag, mask, request)
    }

    /// Gives `request` back if it was here.
    pub fn remove(&mut self, tag: Tag, mask: TagMask, request: RequestId) -> Option<RequestId> {
        let wanted = (tag.0 & mask.0, mask.0);
        if !self.by_key_and_mask.get_mut(&wanted)?.unlink(request, &mut self.later)? {
            self.by_key_and_mask.remove(&wanted);
        }
        let index = self.masks.iter().position(|(other, _)| *other == mask)?;
        self.masks[index].1 -= 1;
        if self.masks[index].1 == 0 {
            self.masks.swap_remove(index);
        }
        Some(request)
    }

    /// Frees the memory that a flood has left behind. True if there was any.
    pub fn trim(&mut self) -> bool {
        let due = self.is_empty() && self.later.capacity().max(self.by_key_and_mask.capacity()) > KEPT_SLOTS;
        if due {
            *self = PostedIndex::default();
        }
        due
    }
}

impl Alike {
    /// Whether any other receive is left, or `None` if `request` is not among these.
    fn unlink(&mut self, request: RequestId, later: &mut Later) -> Option<bool> {
        if self.oldest.request == request {
            if self.newest == request {
                return Some(false);
            }
            (self.oldest, _) = later.remove(&self.oldest.next)?;
            return Some(true);
        }
        let (Receive { next, .. }, previous) = later.remove(&request)?;
        self.follow(previous, next, later);
        match later.get_mut(&next) {
            Some((_, before)) => *before = previous,
            None => self.newest = previous,
        }
        Some(true)
    }

    fn follow(&mut self, previous: RequestId, next: RequestId, later: &mut Later) {
        later.get_mut(&previous).map_or(&mut self.oldest, |(receive, _)| receive).next = next;
    }
}
