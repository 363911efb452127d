//! The receives that wait for a message: the oldest that fits is found in constant time for each mask in use.
//!
//! Most receives are matched in about the order in which they were posted, by a message that only has to be copied.
//! So a receive starts as an entry in a queue, and such a one ends there too. It becomes a request only when something
//! else needs it, and is hashed only once a message has passed it by far.

use rucx_ucs::Result;
use rucx_ucs::clock::Stamp;
use rucx_ucs::rare::seldom;
use rucx_uct::Bytes;

use super::posted_index::PostedIndex;
use crate::collections::{List, Paged, no_memory};
use crate::datatype::Plain;
use crate::request::{Op, Requests, Stage};
use crate::types::{Ordinal, RequestId, Success, Tag, TagMask, UserData};

/// A receive this near the front is found sooner by looking than by a hash.
const NEAR: usize = 8;
/// A queue that never empties is moved to the front each time that it reaches the end. This much room makes that rare.
const ROOMY: usize = 128;

#[derive(Clone, Copy)]
struct Entry {
    /// Once it has its message, these two are the message's.
    tag: Tag,
    into: Plain,
    mask: TagMask,
    id: RequestId,
    user_data: UserData,
    ordinal: Ordinal,
    since: Stamp,
    /// Whether it keeps a slot for the request that it may become. It does from one receive to the next.
    is_spare: bool,
}

impl Entry {
    fn unused() -> Entry {
        let (tag, into, id, user_data, ordinal, since) = Default::default();
        Entry { tag, into, mask: TagMask::NONE, id, user_data, ordinal, since, is_spare: false }
    }

    #[inline(always)]
    fn fits(&self, tag: Tag) -> bool {
        (self.tag.0 ^ tag.0) & self.mask.0 == 0
    }

    /// Makes it a request, if it is not one.
    #[inline]
    fn open(&mut self, requests: &mut Requests) -> RequestId {
        let op = Op::TagReceive { mask: self.mask };
        if std::mem::take(&mut self.is_spare)
            && let Some(receive) = requests.open_spare(self.id, self.user_data, op, self.into.into())
        {
            (receive.stage, receive.tag, receive.length, receive.since) =
                (Stage::Posted, self.tag, 0, self.since);
        }
        self.id
    }
}

/// Where the oldest receive that a message fits is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Match {
    /// It has been taken out of the index.
    Hashed(RequestId),
    First,
}

pub(crate) struct Posted {
    hashed: PostedIndex,
    /// Those from `first` to `end` wait, and are newer than any that is hashed. Those from `ended` to `first` have
    /// their messages, unless they have become requests, and their owner has yet to hear of that.
    entries: List<Entry>,
    ended: usize,
    first: usize,
    end: usize,
    /// Those that wait before this are known to be requests.
    opened: usize,
}

impl Default for Posted {
    fn default() -> Posted {
        Posted {
            hashed: PostedIndex::default(),
            entries: List::new_in(Paged),
            ended: 0,
            first: 0,
            end: 0,
            opened: 0,
        }
    }
}

impl Posted {
    /// Makes sure that the next `add` succeeds.
    pub fn reserve(&mut self, requests: &mut Requests) -> Result<()> {
        let (len, used) = (self.entries.len(), self.end - self.ended);
        if self.end == len && (len < ROOMY || used > len / 2) {
            self.entries.try_reserve_exact(len.max(NEAR)).map_err(no_memory)?;
            self.entries.resize(len + len.max(NEAR), Entry::unused());
        } else if self.end == len {
            let (front, back) = self.entries.split_at_mut(self.ended);
            front[..used].swap_with_slice(back);
            (self.opened, self.first) = (self.opened.saturating_sub(self.ended), self.first - self.ended);
            (self.ended, self.end) = (0, used);
        }
        requests.reserve()
    }

    /// Queues a receive, unless that would need an allocation.
    #[inline(always)]
    pub fn add(
        &mut self,
        (tag, mask): (Tag, TagMask),
        into: Plain,
        user_data: UserData,
        requests: &mut Requests,
    ) -> Option<RequestId> {
        let entry = self.entries.get_mut(self.end)?;
        if !entry.is_spare {
            seldom();
            (entry.id, entry.is_spare) = (requests.take_spare()?, true);
        }
        self.end += 1;
        (entry.tag, entry.mask, entry.into, entry.user_data) = (tag, mask, into, user_data);
        entry.id = requests.renew(entry.id);
        entry.since = Stamp::now();
        Some(entry.id)
    }

    /// Makes the newest receive a request.
    pub fn open_last(&mut self, requests: &mut Requests) {
        self.entries[self.first..self.end].last_mut().map(|entry| entry.open(requests));
    }

    /// Makes every receive that waits a request.
    pub fn open_all(&mut self, requests: &mut Requests) {
        let from = std::mem::replace(&mut self.opened, self.end).max(self.first);
        self.entries[from..self.end].iter_mut().for_each(|entry| _ = entry.open(requests));
    }

    /// Whether no receive waits.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.first == self.end && self.hashed.is_empty()
    }

    /// How many receives wait, but for those that have been passed by far.
    #[inline(always)]
    pub fn queued(&self) -> usize {
        self.end - self.first
    }

    /// Whether there is a first receive, and none that is older.
    #[inline(always)]
    pub fn is_first_oldest(&self) -> bool {
        self.first < self.end && self.hashed.is_empty()
    }

    /// Ends the first receive, which must exist, with a message. False if that does not fit, or it is a request.
    #[inline(always)]
    pub fn deliver(&mut self, tag: Tag, data: Bytes<'_>, ordinal: impl FnOnce() -> Ordinal) -> bool {
        let Some(entry) = self.entries.get_mut(self.first) else { return false };
        let into = entry.into;
        if !(entry.fits(tag) && entry.is_spare && data.len() <= into.len()) {
            return false;
        }
        let filled = into.take(data.len());
        (entry.tag, entry.ordinal, entry.into) = (tag, ordinal(), filled);
        self.first += 1;
        filled.room().copy_from(data);
        true
    }

    /// At most how many receives [`Posted::take_success`] has to give.
    #[inline(always)]
    pub fn successes(&self) -> usize {
        self.first - self.ended
    }

    /// Takes the oldest receive that has ended without becoming a request.
    #[inline(always)]
    pub fn take_success(&mut self) -> Option<Success> {
        while self.ended < self.first {
            let &Entry { tag, into, user_data, ordinal, is_spare, .. } = self.entries.get(self.ended)?;
            if is_spare {
                self.drop_ended();
                return Some(Success { user_data, tag, length: into.len(), ordinal });
            }
            seldom();
            self.drop_ended();
        }
        None
    }

    #[inline(always)]
    fn drop_ended(&mut self) {
        self.ended += 1;
        if self.ended == self.end {
            (self.ended, self.first, self.end, self.opened) = (0, 0, 0, 0);
        }
    }

    /// Finds the oldest receive that `tag` fits. It must then be delivered to, or taken.
    #[inline(always)]
    pub fn find(&mut self, tag: Tag, requests: &mut Requests) -> Option<Match> {
        if !self.hashed.is_empty()
            && let Some(id) = self.hashed.take(tag)
        {
            return Some(Match::Hashed(id));
        }
        (self.first < self.end && self.bring_forward(|entry| entry.fits(tag), requests))
            .then_some(Match::First)
    }

    /// Takes that receive, as a request.
    #[inline]
    pub fn take(&mut self, found: Match, requests: &mut Requests) -> RequestId {
        if let Match::Hashed(id) = found {
            return id;
        }
        let id = self.entries[self.first].open(requests);
        self.first += 1;
        if self.successes() == 1 {
            self.drop_ended();
        }
        id
    }

    pub fn remove(&mut self, (tag, mask): (Tag, TagMask), id: RequestId, requests: &mut Requests) {
        if self.hashed.remove(tag, mask, id).is_none() && self.bring_forward(|entry| entry.id == id, requests)
        {
            self.take(Match::First, requests);
        }
    }

    /// Makes the oldest entry that is wanted the first. Those that it passes by far are hashed, if there is memory.
    #[inline(always)]
    fn bring_forward(&mut self, wanted: impl Fn(&Entry) -> bool, requests: &mut Requests) -> bool {
        let waiting = &mut self.entries[self.first..self.end];
        let position = waiting.iter().position(wanted);
        let mut passed = position.unwrap_or(waiting.len());
        if passed >= NEAR {
            passed -= self.hash_first(passed, requests);
        }
        if position.is_some() && passed > 0 {
            let moved = &mut self.entries[self.first..=self.first + passed];
            let found = moved[passed];
            moved.copy_within(..passed, 1);
            moved[0] = found;
        }
        position.is_some()
    }

    /// Hashes up to `count` receives, and says how many.
    #[inline(never)]
    fn hash_first(&mut self, count: usize, requests: &mut Requests) -> usize {
        for done in 0..count {
            let Entry { tag, mask, id, .. } = self.entries[self.first];
            if self.hashed.add(tag.0 & mask.0, mask, id).is_err() {
                return done;
            }
            self.take(Match::First, requests);
        }
        count
    }

    /// Whether no entry is in use.
    pub fn is_idle(&self) -> bool {
        self.end == 0
    }

    /// Frees what a flood has left behind. An idle queue must go too if the requests' slots `are_gone`.
    pub fn trim(&mut self, are_gone: bool) {
        if are_gone {
            self.entries = List::new_in(Paged);
        }
        self.hashed.trim();
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;

    const MASKS: [u64; 7] = [u64::MAX, 0, 0xf, 0xf0, 0x3c, 0xff, 1];

    proptest! {
        #![proptest_config(ProptestConfig { cases: 96, rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        /// The more steps post, the longer the queue. Some messages aim at a receive near its front.
        #[test]
        fn receives_match_and_end_as_a_plain_scan_would(
            posting in 3..7u8,
            steps in prop::collection::vec((0..16u8, 0..256u64, 0..MASKS.len()), 0..2000),
        ) {
            let (mut posted, mut requests) = (Posted::default(), Requests::default());
            let (mut waiting, mut delivered) = (Vec::<(u64, u64, usize, RequestId)>::new(), VecDeque::new());
            let end = |requests: &mut Requests, id| {
                requests.complete(id);
                requests.take(id).map(|(user_data, ..)| user_data.0)
            };
            for (number, (step, tag, mask)) in (1..).zip(steps) {
                match step {
                    _ if step < posting => {
                        let wanted = (Tag(tag), TagMask(MASKS[mask]));
                        posted.reserve(&mut requests).unwrap();
                        let id = posted.add(wanted, Plain::default(), UserData(number), &mut requests).unwrap();
                        waiting.push((tag, MASKS[mask], number, id));
                    }
                    ..=11 => {
                        let tag = Tag(waiting.get(mask / 3).filter(|_| step < 11).map_or(tag, |receive| receive.0));
                        let oldest = waiting.iter().position(|(wanted, mask, ..)| (wanted ^ tag.0) & mask == 0);
                        let expected = oldest.map(|at| waiting.remove(at).2);
                        let found = if posted.is_first_oldest() && step == 9 && posted.entries[posted.first].fits(tag) {
                            Some(Match::First)
                        } else {
                            posted.find(tag, &mut requests)
                        };
                        if found == Some(Match::First) && step != 10 && posted.deliver(tag, Bytes::EMPTY, Ordinal::default) {
                            delivered.push_back((expected.unwrap(), tag));
                        } else {
                            let id = found.map(|found| posted.take(found, &mut requests));
                            prop_assert_eq!(id.and_then(|id| end(&mut requests, id)), expected);
                        }
                    }
                    12 if tag % 8 == 0 && !waiting.is_empty() => {
                        let (tag, mask, number, id) = waiting.remove(tag as usize / 8 % waiting.len());
                        posted.open_all(&mut requests);
                        prop_assert_eq!(requests.iter().count(), waiting.len() + 1);
                        posted.remove((Tag(tag), TagMask(mask)), id, &mut requests);
                        prop_assert_eq!(end(&mut requests, id), Some(number));
                    }
                    _ => {
                        prop_assert!(posted.successes() >= delivered.len());
                        let taken = posted.take_success().map(|success| (success.user_data.0, success.tag));
                        prop_assert_eq!(taken, delivered.pop_front());
                    }
                }
            }
        }
    }

    #[test]
    fn a_receive_that_stays_first_keeps_the_queue_from_growing() {
        let (mut posted, mut requests) = (Posted::default(), Requests::default());
        for tag in (0..10_000).map(Tag) {
            posted.reserve(&mut requests).unwrap();
            posted.add((tag, TagMask::ALL), Plain::default(), UserData(0), &mut requests).unwrap();
            if tag != Tag(0) {
                assert!(posted.find(tag, &mut requests) == Some(Match::First));
                assert!(posted.deliver(tag, Bytes::EMPTY, Ordinal::default));
                assert_eq!(posted.take_success().map(|success| success.tag), Some(tag));
            }
        }
        assert_eq!(posted.entries.len(), ROOMY);
    }
}
