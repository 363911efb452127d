//! The messages that wait for a receive: the oldest that fits is found in constant time for each mask in use.

use rucx_ucs::Result;

use crate::collections::{HashList, Id, Slab};
use crate::types::{MessageId, Ordinal, Tag, TagMask};

/// A message this near the front is found sooner by looking than by an index.
const SCANNED: usize = 8;
/// Each costs every waiting message 24 bytes. MPI needs four: with and without source and tag.
const MAX_INDEXES: usize = 32;

/// A message that waits for a receive.
pub(crate) struct Waiting<T> {
    pub tag: Tag,
    pub ordinal: Ordinal,
    /// Whether no tagged receive matches it: a probe has reserved it, or it has no tag.
    pub claimed: bool,
    pub is_untagged: bool,
    is_by_send: bool,
    pub message: T,
}

/// The unclaimed messages, under a mask that has had to search a long queue.
struct Index {
    mask: TagMask,
    chains: HashList,
    /// The number of the last search that used it.
    used_by: usize,
}

/// The messages that wait for a receive.
pub(crate) struct Unexpected<T> {
    messages: Slab<MessageId, Waiting<T>>,
    /// Those not claimed, by arrival.
    order: HashList,
    indexes: Vec<Index>,
    searches: usize,
    /// Those with no tag, by arrival.
    untagged: HashList,
    /// Those whose send was open when they came.
    by_send: HashList,
    latest: Ordinal,
}

impl<T> Default for Unexpected<T> {
    fn default() -> Self {
        Unexpected {
            messages: Slab::default(),
            order: HashList::single(),
            indexes: Vec::new(),
            searches: 0,
            untagged: HashList::single(),
            by_send: HashList::hashed(),
            latest: Ordinal::NONE,
        }
    }
}

impl<T> Unexpected<T> {
    /// The ordinal of a message that has just arrived, whether it will wait or not.
    #[inline(always)]
    pub fn next_ordinal(&mut self) -> Ordinal {
        self.latest.0 += 1;
        self.latest
    }

    /// Adds the newest message. `send` is the key by which [`Unexpected::find_by_send`] finds it.
    #[inline]
    pub fn add(&mut self, tag: Tag, send: Option<u64>, message: T) -> Result<MessageId> {
        let ordinal = self.next_ordinal();
        self.add_as(ordinal, tag, send, || message).map(|(id, _)| id)
    }

    /// The same for one that has been given its ordinal.
    #[inline(always)]
    pub fn add_as(
        &mut self,
        ordinal: Ordinal,
        tag: Tag,
        send: Option<u64>,
        make: impl FnOnce() -> T,
    ) -> Result<(MessageId, &mut T)> {
        let slot = self.reserve()?;
        if let Some(key) = send {
            self.by_send.reserve(slot)?;
            self.by_send.push(slot, key);
        }
        self.order.push(slot, 0);
        self.indexes.iter_mut().for_each(|index| index.chains.push(slot, tag.0 & index.mask.0));
        let is_by_send = send.is_some();
        let (id, waiting) = self.messages.insert_with(
            #[inline(always)]
            || Waiting { tag, ordinal, claimed: false, is_untagged: false, is_by_send, message: make() },
        );
        Ok((id, &mut waiting.message))
    }

    /// Adds a message that arrived earlier, in its place.
    pub fn put_back(&mut self, tag: Tag, ordinal: Ordinal, message: T) -> Result<MessageId> {
        let slot = self.reserve()?;
        let earlier = earlier_than(ordinal, &self.messages);
        self.order.insert(slot, 0, earlier);
        self.indexes.iter_mut().for_each(|index| index.chains.insert(slot, tag.0 & index.mask.0, earlier));
        let waiting =
            Waiting { tag, ordinal, claimed: false, is_untagged: false, is_by_send: false, message };
        Ok(self.messages.insert(waiting))
    }

    /// Makes room for one more, and gives its slot.
    #[inline(always)]
    fn reserve(&mut self) -> Result<u32> {
        self.messages.reserve()?;
        let slot = self.messages.next_slot();
        self.order.reserve(slot)?;
        // An index can be built again, so they are just dropped if one cannot grow.
        if !self.indexes.iter_mut().all(|index| index.chains.reserve(slot).is_ok()) {
            self.indexes.clear();
        }
        Ok(slot)
    }

    /// Makes sure that the next message to be added can be made untagged.
    pub fn reserve_untagged(&mut self) -> Result<()> {
        self.messages.reserve()?;
        self.untagged.reserve(self.messages.next_slot())
    }

    /// Moves the message that was just added to the order of those with no tag.
    pub fn make_untagged(&mut self, id: MessageId) {
        self.claim(id);
        let Some(waiting) = self.messages.get_mut(id) else { return };
        waiting.is_untagged = true;
        self.untagged.insert(id.slot(), 0, earlier_than(waiting.ordinal, &self.messages));
    }

    /// Whether no message is unclaimed.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.order.len() == 0
    }

    /// The oldest unclaimed message that fits.
    #[inline(always)]
    pub fn find(&mut self, tag: Tag, mask: TagMask) -> Option<MessageId> {
        if self.is_empty() { None } else { self.search(tag, mask) }
    }

    /// False only if `mask` has an index, and that shows that no message fits.
    #[inline(always)]
    pub fn may_have(&mut self, tag: Tag, mask: TagMask) -> bool {
        index_of(&mut self.indexes, &mut self.searches, mask)
            .is_none_or(|chains| chains.may_have(tag.0 & mask.0))
    }

    /// A mask that has an index looks only under its own hash, so that other waiting messages cost it nothing.
    #[inline(never)]
    fn search(&mut self, tag: Tag, mask: TagMask) -> Option<MessageId> {
        let key = tag.0 & mask.0;
        match index_of(&mut self.indexes, &mut self.searches, mask) {
            Some(chains) => chains.candidates(key).find_map(|slot| fit(&self.messages, slot, key, mask)),
            None => self.scan(key, mask),
        }
    }

    #[inline(never)]
    fn scan(&mut self, key: u64, mask: TagMask) -> Option<MessageId> {
        let near =
            self.order.candidates(0).take(SCANNED).find_map(|slot| fit(&self.messages, slot, key, mask));
        if near.is_some() || self.order.len() <= SCANNED {
            return near;
        }
        let chains = self.index_by(mask).map_or(&self.order, |position| &self.indexes[position].chains);
        chains.candidates(key).find_map(|slot| fit(&self.messages, slot, key, mask))
    }

    /// Builds an index for `mask` if there is room for it, and gives its position.
    fn index_by(&mut self, mask: TagMask) -> Option<usize> {
        self.searches += 1;
        // An index goes only after so many searches without it that building it again adds little to each.
        self.indexes.retain(|index| self.searches - index.used_by <= self.order.len().max(MAX_INDEXES));
        if self.indexes.len() == MAX_INDEXES {
            return None;
        }
        let mut chains = HashList::hashed();
        for (id, waiting) in self.order.candidates(0).filter_map(|slot| self.messages.at(slot)) {
            chains.reserve(id.slot()).ok()?;
            chains.push(id.slot(), waiting.tag.0 & mask.0);
        }
        self.indexes.push(Index { mask, chains, used_by: self.searches });
        Some(self.indexes.len() - 1)
    }

    /// The message that is wanted, among those added with `send`.
    pub fn find_by_send(&self, send: u64, wanted: impl Fn(&Waiting<T>) -> bool) -> Option<MessageId> {
        self.listed(&self.by_send, send).find(|(_, waiting)| wanted(waiting)).map(|(id, _)| id)
    }

    #[inline]
    pub fn get(&self, id: MessageId) -> Option<&Waiting<T>> {
        self.messages.get(id)
    }

    #[inline]
    pub fn get_mut(&mut self, id: MessageId) -> Option<&mut T> {
        self.messages.get_mut(id).map(|waiting| &mut waiting.message)
    }

    #[inline(always)]
    pub fn claim(&mut self, id: MessageId) {
        if self.messages.get_mut(id).is_some_and(|waiting| !std::mem::replace(&mut waiting.claimed, true)) {
            self.order.remove(id.slot());
            self.indexes.iter_mut().for_each(|index| index.chains.remove(id.slot()));
        }
    }

    #[inline]
    pub fn remove(&mut self, id: MessageId) -> Option<Waiting<T>> {
        self.unlist(id)?;
        self.messages.remove(id)
    }

    /// Drops it where it lies: moving it out would stall the processor.
    #[inline]
    pub fn discard(&mut self, id: MessageId) {
        self.unlist(id);
        self.messages.discard(id);
    }

    #[inline(always)]
    fn unlist(&mut self, id: MessageId) -> Option<()> {
        self.claim(id);
        let waiting = self.messages.get(id)?;
        if waiting.is_untagged {
            self.untagged.remove(id.slot());
        }
        if waiting.is_by_send {
            self.by_send.remove(id.slot());
        }
        Some(())
    }

    /// The unclaimed messages, oldest first.
    pub fn oldest_first(&self) -> impl Iterator<Item = &Waiting<T>> {
        self.listed(&self.order, 0).map(|(_, waiting)| waiting)
    }

    /// The messages with no tag, oldest first.
    pub fn untagged(&self) -> impl Iterator<Item = (MessageId, &Waiting<T>)> {
        self.listed(&self.untagged, 0)
    }

    fn listed<'a>(
        &'a self,
        chains: &'a HashList,
        key: u64,
    ) -> impl Iterator<Item = (MessageId, &'a Waiting<T>)> {
        chains.candidates(key).filter_map(|slot| self.messages.at(slot))
    }

    pub fn trim_fully(&mut self) {
        self.messages.trim_fully();
    }

    pub fn trim(&mut self) {
        if self.messages.trim() {
            (self.order, self.indexes) = (HashList::single(), Vec::new());
            (self.untagged, self.by_send) = (HashList::single(), HashList::hashed());
        }
    }
}

/// Finds the index of `mask`, and counts that as a search.
#[inline(always)]
fn index_of<'a>(indexes: &'a mut [Index], searches: &mut usize, mask: TagMask) -> Option<&'a HashList> {
    let index = indexes.iter_mut().find(|index| index.mask == mask)?;
    *searches += 1;
    index.used_by = *searches;
    Some(&index.chains)
}

#[inline(always)]
fn fit<T>(messages: &Slab<MessageId, Waiting<T>>, slot: u32, key: u64, mask: TagMask) -> Option<MessageId> {
    messages.at(slot).filter(|(_, waiting)| waiting.tag.0 & mask.0 == key).map(|(id, _)| id)
}

fn earlier_than<T>(ordinal: Ordinal, messages: &Slab<MessageId, Waiting<T>>) -> impl Fn(u32) -> bool + Copy {
    move |slot| messages.at(slot).is_some_and(|(_, waiting)| waiting.ordinal < ordinal)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const MASKS: [u64; 7] = [u64::MAX, 0, 0xf, 0xf0, 0x3c, 0xff, 1];

    proptest! {
        #![proptest_config(ProptestConfig { cases: 48, rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn messages_match_as_a_plain_scan_would(
            steps in prop::collection::vec((4..11u8, 0..256u64, 0..MASKS.len()), 0..1000),
        ) {
            let mut unexpected = Unexpected::default();
            let (mut messages, mut taken) = (Vec::new(), Vec::<Waiting<u64>>::new());
            for (number, (step, tag, mask)) in (1..).zip(steps) {
                let mask = MASKS[mask];
                match step {
                    4..=7 => {
                        unexpected.add(Tag(tag), None, number).unwrap();
                        messages.push((tag, number));
                    }
                    8 if !taken.is_empty() => {
                        let Waiting { tag, ordinal, message, .. } = taken.remove(tag as usize % taken.len());
                        unexpected.put_back(tag, ordinal, message).unwrap();
                        messages.insert(messages.partition_point(|(_, other)| *other < message), (tag.0, message));
                    }
                    _ => {
                        let oldest = messages.iter().position(|(sent, _)| (sent ^ tag) & mask == 0);
                        prop_assert!(oldest.is_none() || unexpected.may_have(Tag(tag), TagMask(mask)));
                        let found = unexpected.find(Tag(tag), TagMask(mask)).and_then(|id| unexpected.remove(id));
                        prop_assert_eq!(found.as_ref().map(|waiting| waiting.message), oldest.map(|at| messages.remove(at).1));
                        taken.extend(found);
                    }
                }
            }
            prop_assert!(unexpected.oldest_first().map(|w| w.message).eq(messages.iter().map(|message| message.1)));
        }
    }

    #[test]
    fn more_masks_than_indexes_rebuild_none_and_idle_ones_give_way() {
        let mut unexpected = Unexpected::default();
        (0..1000).for_each(|tag| _ = unexpected.add(Tag(tag), None, ()).unwrap());
        let mut search = |masks: std::ops::Range<u64>| {
            masks.for_each(|mask| assert!(unexpected.find(Tag(999), TagMask(mask << 16 | 0xffff)).is_some()));
            unexpected.indexes.iter().map(|index| index.mask.0 >> 16).collect::<Vec<_>>()
        };
        let first = search(0..MAX_INDEXES as u64);
        (0..50).for_each(|_| assert_eq!(search(0..MAX_INDEXES as u64 + 8), first));
        (0..1000).for_each(|_| drop(search(99..100)));
        assert!(search(99..100).contains(&99));
    }
}
