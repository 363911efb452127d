//! The posted receives that a message has passed over.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::{BuildHasherDefault, Hasher};

use rucx_ucs::Result;

use super::chains::mix;
use super::slab::{KEPT_SLOTS, Slab, ids};
use super::types::{RequestId, Tag, TagMask};

ids! {
    /// The default is none.
    struct LaterId;
}

struct Receive {
    sequence: u64,
    request: RequestId,
    next: LaterId,
}

/// The receives with one key and mask. The oldest lies in the table itself, so a match waits for memory once.
struct Alike {
    oldest: Receive,
    newest: LaterId,
}

#[derive(Default)]
pub(super) struct Passed {
    by_key_and_mask: HashMap<(u64, u64), Alike, BuildHasherDefault<Mixer>>,
    later: Slab<LaterId, Receive>,
    /// The masks in use, and by how many receives.
    masks: Vec<(TagMask, usize)>,
    sequence: u64,
}

impl Passed {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.by_key_and_mask.len() + self.later.len()
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.masks.is_empty()
    }

    pub fn add(&mut self, key: u64, mask: TagMask, request: RequestId) -> Result<()> {
        self.by_key_and_mask.try_reserve(1)?;
        self.later.reserve()?;
        self.masks.try_reserve(1)?;
        self.sequence += 1;
        let receive = Receive { sequence: self.sequence, request, next: LaterId::default() };
        match self.by_key_and_mask.entry((key, mask.0)) {
            Entry::Vacant(place) => _ = place.insert(Alike { oldest: receive, newest: LaterId::default() }),
            Entry::Occupied(place) => {
                let (alike, id) = (place.into_mut(), self.later.insert(receive));
                self.later.get_mut(alike.newest).unwrap_or(&mut alike.oldest).next = id;
                alike.newest = id;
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
        let due = self.is_empty() && (self.later.trim() || self.by_key_and_mask.capacity() > KEPT_SLOTS);
        if due {
            *self = Passed::default();
        }
        due
    }
}

impl Alike {
    /// Whether any other receive is left, or `None` if `request` is not among these.
    fn unlink(&mut self, request: RequestId, later: &mut Slab<LaterId, Receive>) -> Option<bool> {
        let (mut previous, mut id) = (LaterId::default(), self.oldest.next);
        if self.oldest.request == request {
            let Some(second) = later.remove(id) else { return Some(false) };
            self.oldest = second;
        } else {
            while later.get(id)?.request != request {
                (previous, id) = (id, later.get(id)?.next);
            }
            let next = later.remove(id)?.next;
            later.get_mut(previous).unwrap_or(&mut self.oldest).next = next;
        }
        if self.newest == id {
            self.newest = previous;
        }
        Some(true)
    }
}

/// The keys are the program's own, so they need no hash that resists a peer.
#[derive(Default)]
struct Mixer(u64);

impl Hasher for Mixer {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|byte| self.write_u64((*byte).into()));
    }

    #[inline(always)]
    fn write_u64(&mut self, word: u64) {
        self.0 = mix(self.0 ^ word);
    }

    #[inline(always)]
    fn finish(&self) -> u64 {
        self.0
    }
}
