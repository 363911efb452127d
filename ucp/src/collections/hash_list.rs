//! A hash index over a slab's slots that keeps the order in which they were added.

use allocator_api2::vec;
use rucx_ucs::Result;

use super::paged::{List, Paged, no_memory};

const END: u32 = u32::MAX;
const FIRST_BUCKETS: usize = 64;

#[derive(Clone, Copy)]
struct Link {
    previous: u32,
    next: u32,
    hash: u32,
}

#[derive(Clone, Copy)]
struct Bucket {
    first: u32,
    last: u32,
    /// Where the last `insert` ended, or a slot before that.
    finger: u32,
}

const EMPTY: Bucket = Bucket { first: END, last: END, finger: END };

/// Doubly linked chains of slot numbers, one for each bucket.
pub(crate) struct HashList {
    buckets: List<Bucket>,
    links: List<Link>,
    len: usize,
    grows_at: usize,
}

impl HashList {
    pub fn hashed() -> HashList {
        HashList {
            buckets: vec![in Paged; EMPTY; FIRST_BUCKETS],
            links: List::new_in(Paged),
            len: 0,
            grows_at: FIRST_BUCKETS,
        }
    }

    /// One chain, whatever the key.
    pub fn single() -> HashList {
        HashList {
            buckets: vec![in Paged; EMPTY; 1],
            links: List::new_in(Paged),
            len: 0,
            grows_at: usize::MAX,
        }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Makes sure that pushing `slot` allocates nothing.
    #[inline(always)]
    pub fn reserve(&mut self, slot: u32) -> Result<()> {
        if slot as usize >= self.links.len() || self.len >= self.grows_at { self.grow(slot) } else { Ok(()) }
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self, slot: u32) -> Result<()> {
        let wanted = self.links.len().max(slot as usize + 1);
        self.links.try_reserve(wanted - self.links.len()).map_err(no_memory)?;
        self.links.resize(wanted, Link { previous: END, next: END, hash: 0 });
        if self.len >= self.grows_at {
            let mut buckets = List::new_in(Paged);
            buckets.try_reserve_exact(2 * self.buckets.len()).map_err(no_memory)?;
            buckets.resize(2 * self.buckets.len(), EMPTY);
            (self.grows_at, self.len) = (buckets.len(), 0);
            for bucket in std::mem::replace(&mut self.buckets, buckets) {
                let mut slot = bucket.first;
                while let Some(&Link { next, hash, .. }) = self.links.get(slot as usize) {
                    self.link(slot, hash);
                    slot = next;
                }
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub fn push(&mut self, slot: u32, key: u64) {
        self.link(slot, hash(key));
    }

    #[inline(always)]
    fn link(&mut self, slot: u32, hash: u32) {
        let index = self.index(hash);
        let bucket = &mut self.buckets[index];
        self.links[slot as usize] = Link { previous: bucket.last, next: END, hash };
        match self.links.get_mut(bucket.last as usize) {
            Some(last) => last.next = slot,
            None => bucket.first = slot,
        }
        bucket.last = slot;
        self.len += 1;
    }

    /// Adds `slot` behind those that are `earlier`. That is quick at either end, and near the one inserted before.
    pub fn insert(&mut self, slot: u32, key: u64, earlier: impl Fn(u32) -> bool) {
        let (hash, links) = (hash(key), &self.links);
        let index = self.index(hash);
        let Bucket { first, last, finger } = self.buckets[index];
        if last == END || earlier(last) {
            return self.link(slot, hash);
        }
        let after = |slot: u32| links.get(slot as usize).map_or(first, |link| link.next);
        let mut previous = if earlier(first) { finger } else { END };
        while previous != END && !earlier(previous) {
            previous = links[previous as usize].previous;
        }
        while earlier(after(previous)) {
            previous = after(previous);
        }
        let next = after(previous);
        self.links[slot as usize] = Link { previous, next, hash };
        self.links[next as usize].previous = slot;
        match self.links.get_mut(previous as usize) {
            Some(link) => link.next = slot,
            None => self.buckets[index].first = slot,
        }
        self.buckets[index].finger = slot;
        self.len += 1;
    }

    #[inline(always)]
    pub fn remove(&mut self, slot: u32) {
        let Link { previous, next, hash } = self.links[slot as usize];
        let index = self.index(hash);
        let bucket = &mut self.buckets[index];
        match self.links.get_mut(previous as usize) {
            Some(link) => link.next = next,
            None => bucket.first = next,
        }
        match self.links.get_mut(next as usize) {
            Some(link) => link.previous = previous,
            None => bucket.last = previous,
        }
        if bucket.finger == slot {
            bucket.finger = previous;
        }
        self.len -= 1;
    }

    /// False only if no slot was pushed under `key`. It is for a list that is hashed.
    #[inline(always)]
    pub fn may_have(&self, key: u64) -> bool {
        let wanted = hash(key);
        let mut slot = self.buckets.get(self.index(wanted)).map_or(END, |bucket| bucket.first);
        while let Some(link) = self.links.get(slot as usize) {
            if link.hash == wanted {
                return true;
            }
            slot = link.next;
        }
        false
    }

    /// The slots pushed under `key`, oldest first, among a few others.
    #[inline(always)]
    pub fn candidates(&self, key: u64) -> impl Iterator<Item = u32> {
        let (wanted, is_single) = (hash(key), self.buckets.len() == 1);
        let mut slot = self.buckets[self.index(wanted)].first;
        let chain = std::iter::from_fn(move || {
            let link = self.links.get(slot as usize)?;
            Some((std::mem::replace(&mut slot, link.next), link.hash))
        });
        chain.filter(move |&(_, hash)| hash == wanted || is_single).map(|(slot, _)| slot)
    }

    #[inline(always)]
    fn index(&self, hash: u32) -> usize {
        hash as usize & (self.buckets.len() - 1)
    }
}

const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

/// Spreads a small number over the whole word.
#[inline(always)]
pub(crate) fn mix(key: u64) -> u64 {
    key.wrapping_mul(GOLDEN)
}

/// MPIs keep ranks, tags and communicators in different parts of the word, so every bit must reach the low ones.
#[inline(always)]
fn hash(key: u64) -> u32 {
    ((key ^ key >> 32).wrapping_mul(GOLDEN) >> 32) as u32
}
