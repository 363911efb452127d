//! Pairing receives with messages: the oldest that fits, in constant time for each mask in use.

use rucx_ucs::Result;

use super::chains::Chains;
use super::passed::Passed;
use super::slab::{Id, KEPT_SLOTS, Slab};
use super::types::{MessageId, RequestId, Tag, TagMask};

/// A message this near the front is found sooner by looking than by an index.
const SCANNED: usize = 8;
/// Each costs every waiting message 20 bytes. MPI needs four: with and without source and tag.
const MAX_INDEXES: usize = 4;

/// The receives that wait for a message.
///
/// Most are matched in the order in which they were posted, so one is hashed only once a message has passed it.
#[derive(Default)]
pub(crate) struct Posted {
    hashed: Passed,
    /// Newer than any that is hashed. Those before `first` have gone.
    fresh: Vec<(u64, TagMask, RequestId)>,
    first: usize,
}

impl Posted {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.fresh.len() - self.first + self.hashed.len()
    }

    /// Makes sure that the next `add` allocates nothing.
    #[inline(always)]
    pub fn reserve(&mut self) -> Result<()> {
        if self.has_room() { Ok(()) } else { self.grow() }
    }

    #[inline(always)]
    fn has_room(&self) -> bool {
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
        self.fresh.push((tag.0 & mask.0, mask, request));
    }

    /// `add`, unless it would allocate.
    #[inline(always)]
    pub fn try_add(&mut self, tag: Tag, mask: TagMask, request: RequestId) -> bool {
        let has_room = self.has_room();
        if has_room {
            self.add(tag, mask, request);
        }
        has_room
    }

    /// Takes the oldest receive that `tag` fits.
    #[inline(always)]
    pub fn take(&mut self, tag: Tag) -> Option<RequestId> {
        match self.fresh.get(self.first) {
            Some(&(key, mask, request)) if tag.0 & mask.0 == key && self.hashed.is_empty() => {
                self.drop_first();
                Some(request)
            }
            _ => self.search(tag),
        }
    }

    #[inline(never)]
    fn search(&mut self, tag: Tag) -> Option<RequestId> {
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

    pub fn trim(&mut self) -> bool {
        if self.fresh.is_empty() {
            self.fresh.shrink_to(KEPT_SLOTS);
        }
        self.hashed.trim()
    }
}

/// A message that waits for a receive.
pub(crate) struct Waiting<T> {
    pub tag: Tag,
    /// Whether a probe has reserved it, so that no receive matches it.
    pub claimed: bool,
    pub message: T,
}

/// The messages that wait for a receive.
pub(crate) struct Unexpected<T> {
    messages: Slab<MessageId, Waiting<T>>,
    /// Those not claimed, by arrival.
    order: Chains,
    /// The same, under each mask that has had to search a long queue; the latest used last.
    indexes: Vec<(TagMask, Chains)>,
}

impl<T> Default for Unexpected<T> {
    fn default() -> Self {
        Unexpected { messages: Slab::default(), order: Chains::single(), indexes: Vec::new() }
    }
}

impl<T> Unexpected<T> {
    #[inline]
    pub fn add(&mut self, tag: Tag, message: T) -> Result<MessageId> {
        self.messages.reserve()?;
        let slot = self.messages.next_slot();
        self.order.reserve(slot)?;
        self.order.push(slot, 0);
        // An index can be built again, so one that cannot grow is just dropped.
        self.indexes.retain_mut(|(mask, chains)| {
            chains.reserve(slot).map(|()| chains.push(slot, tag.0 & mask.0)).is_ok()
        });
        Ok(self.messages.insert(Waiting { tag, claimed: false, message }))
    }

    /// Whether no message is unclaimed.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.order.len() == 0
    }

    /// The oldest unclaimed message that fits.
    #[inline(always)]
    pub fn find(&mut self, tag: Tag, mask: TagMask) -> Option<MessageId> {
        if self.is_empty() { None } else { self.find_where(tag, mask, |_| true) }
    }

    #[inline(never)]
    pub fn find_where(&mut self, tag: Tag, mask: TagMask, wanted: impl Fn(&T) -> bool) -> Option<MessageId> {
        let key = tag.0 & mask.0;
        let fit = |messages: &Slab<MessageId, Waiting<T>>, slot| {
            messages.at(slot).filter(|(_, w)| w.tag.0 & mask.0 == key && wanted(&w.message)).map(|(id, _)| id)
        };
        let near = self.order.candidates(0).take(SCANNED).find_map(|slot| fit(&self.messages, slot));
        if near.is_some() || self.order.len() <= SCANNED {
            return near;
        }
        let indexed = self.index_by(mask).is_ok();
        let chains = self.indexes.last().filter(|_| indexed).map_or(&self.order, |(_, chains)| chains);
        chains.candidates(key).find_map(|slot| fit(&self.messages, slot))
    }

    pub fn find_claimed(&self, wanted: impl Fn(&T) -> bool) -> Option<MessageId> {
        self.messages
            .iter()
            .find(|(_, waiting)| waiting.claimed && wanted(&waiting.message))
            .map(|(id, _)| id)
    }

    /// Makes the index for `mask` the last, building it if need be.
    fn index_by(&mut self, mask: TagMask) -> Result<()> {
        if let Some(position) = self.indexes.iter().position(|(other, _)| *other == mask) {
            self.indexes[position..].rotate_left(1);
            return Ok(());
        }
        if self.indexes.len() == MAX_INDEXES {
            self.indexes.remove(0);
        }
        let mut chains = Chains::hashed();
        for (id, waiting) in self.order.candidates(0).filter_map(|slot| self.messages.at(slot)) {
            chains.reserve(id.slot())?;
            chains.push(id.slot(), waiting.tag.0 & mask.0);
        }
        self.indexes.push((mask, chains));
        Ok(())
    }

    #[inline]
    pub fn get(&self, id: MessageId) -> Option<&Waiting<T>> {
        self.messages.get(id)
    }

    #[inline]
    pub fn get_mut(&mut self, id: MessageId) -> Option<&mut T> {
        self.messages.get_mut(id).map(|waiting| &mut waiting.message)
    }

    #[inline]
    pub fn claim(&mut self, id: MessageId) {
        if self.messages.get_mut(id).is_some_and(|waiting| !std::mem::replace(&mut waiting.claimed, true)) {
            self.order.remove(id.slot());
            self.indexes.iter_mut().for_each(|(_, chains)| chains.remove(id.slot()));
        }
    }

    #[inline]
    pub fn remove(&mut self, id: MessageId) -> Option<Waiting<T>> {
        self.claim(id);
        self.messages.remove(id)
    }

    /// The unclaimed messages, oldest first.
    pub fn oldest_first(&self) -> impl Iterator<Item = &Waiting<T>> {
        self.order.candidates(0).filter_map(|slot| self.messages.at(slot)).map(|(_, waiting)| waiting)
    }

    pub fn trim(&mut self) -> bool {
        let trimmed = self.messages.trim();
        if trimmed {
            (self.order, self.indexes) = (Chains::single(), Vec::new());
        }
        trimmed
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const MASKS: [u64; 7] = [u64::MAX, 0, 0xf, 0xf0, 0x3c, 0xff, 1];

    proptest! {
        #![proptest_config(ProptestConfig { cases: 48, rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn both_queues_match_as_a_plain_scan_would(
            steps in prop::collection::vec((0..10u8, 0..256u64, 0..MASKS.len()), 0..1500),
        ) {
            let (mut posted, mut unexpected) = (Posted::default(), Unexpected::default());
            let (mut receives, mut messages) = (Vec::new(), Vec::new());
            for (number, (step, tag, mask)) in (1..).zip(steps) {
                let mask = MASKS[mask];
                match step {
                    0..=2 => {
                        posted.reserve().unwrap();
                        posted.add(Tag(tag), TagMask(mask), RequestId(number));
                        receives.push((tag, mask, number));
                    }
                    3 => {
                        let oldest = receives.iter().position(|(wanted, mask, ..)| (wanted ^ tag) & mask == 0);
                        prop_assert_eq!(posted.take(Tag(tag)), oldest.map(|at| RequestId(receives.remove(at).2)));
                    }
                    4 if !receives.is_empty() => {
                        let (tag, mask, number) = receives.remove(tag as usize % receives.len());
                        posted.remove(Tag(tag), TagMask(mask), RequestId(number));
                    }
                    4..=7 => {
                        unexpected.add(Tag(tag), number).unwrap();
                        messages.push((tag, number));
                    }
                    _ => {
                        let oldest = messages.iter().position(|(sent, _)| (sent ^ tag) & mask == 0);
                        let found = unexpected.find(Tag(tag), TagMask(mask)).and_then(|id| unexpected.remove(id));
                        prop_assert_eq!(found.map(|waiting| waiting.message), oldest.map(|at| messages.remove(at).1));
                    }
                }
            }
            prop_assert!(unexpected.oldest_first().map(|w| w.message).eq(messages.iter().map(|message| message.1)));
        }
    }
}
