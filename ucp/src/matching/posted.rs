//! The receives that wait for a message: the oldest that fits is found in constant time for each mask in use.

use rucx_ucs::Result;

use super::posted_index::PostedIndex;
use crate::collections::KEPT_SLOTS;
use crate::types::{RequestId, Tag, TagMask};

/// A receive this near the front is found sooner by looking than by a hash.
const NEAR: usize = 8;

/// Most are matched in about the order in which they were posted, so one is hashed only once a message has passed it by far.
#[derive(Default)]
pub(crate) struct Posted {
    hashed: PostedIndex,
    /// Newer than any that is hashed. Those before `first` have gone.
    fresh: Vec<(u64, TagMask, RequestId)>,
    first: usize,
}

impl Posted {
    /// Makes sure that the next `add` allocates nothing.
    #[inline(always)]
    pub fn reserve(&mut self) -> Result<()> {
        if self.has_room() { Ok(()) } else { self.grow() }
    }

    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.fresh.len() != self.fresh.capacity()
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self) -> Result<()> {
        self.fresh.drain(..std::mem::take(&mut self.first));
        Ok(self.fresh.try_reserve(self.fresh.len() + 1)?)
    }

    #[inline(always)]
    pub fn add(&mut self, tag: Tag, mask: TagMask, request: RequestId) {
        // Looking again shows the compiler that this cannot grow.
        if self.has_room() {
            self.fresh.push((tag.0 & mask.0, mask, request));
        }
    }

    /// Takes the oldest receive that `tag` fits.
    #[inline(always)]
    pub fn take(&mut self, tag: Tag) -> Option<RequestId> {
        match self.fresh.get(self.first) {
            Some(&(key, mask, request)) if tag.0 & mask.0 == key && self.hashed.is_empty() => {
                self.drop_first();
                Some(request)
            }
            None if self.hashed.is_empty() => None,
            _ => self.search(tag),
        }
    }

    #[inline(never)]
    fn search(&mut self, tag: Tag) -> Option<RequestId> {
        let near = self.fresh.get_mut(self.first..).filter(|_| self.hashed.is_empty()).unwrap_or_default();
        let Some(position) = near.iter().take(NEAR).position(|&(key, mask, _)| tag.0 & mask.0 == key) else {
            return self.search_far(tag);
        };
        let (_, _, request) = near[position];
        near.copy_within(..position, 1);
        self.drop_first();
        Some(request)
    }

    #[inline(never)]
    fn search_far(&mut self, tag: Tag) -> Option<RequestId> {
        self.hashed.take(tag).or_else(|| self.take_fresh(|key, mask, _| tag.0 & mask.0 == key))
    }

    pub fn remove(&mut self, tag: Tag, mask: TagMask, request: RequestId) {
        self.hashed.remove(tag, mask, request).or_else(|| self.take_fresh(|_, _, other| other == request));
    }

    /// Takes the oldest fresh receive that is wanted, and hashes those before it as far as there is memory.
    fn take_fresh(&mut self, wanted: impl Fn(u64, TagMask, RequestId) -> bool) -> Option<RequestId> {
        loop {
            let &(key, mask, request) = self.fresh.get(self.first)?;
            if wanted(key, mask, request) {
                self.drop_first();
                return Some(request);
            }
            if self.hashed.add(key, mask, request).is_err() {
                let position =
                    self.fresh[self.first..].iter().position(|&(key, mask, id)| wanted(key, mask, id))?;
                return Some(self.fresh.remove(self.first + position).2);
            }
            self.drop_first();
        }
    }

    #[inline(always)]
    fn drop_first(&mut self) {
        self.first += 1;
        if self.first == self.fresh.len() {
            self.first = 0;
            self.fresh.clear();
        }
    }

    pub fn trim(&mut self) {
        if self.fresh.is_empty() {
            self.fresh.shrink_to(KEPT_SLOTS);
        }
        self.hashed.trim();
    }
}
