//! The newest of the messages that wait, for as long as they are short and are found without an index.
//!
//! They lie in the order in which they came, and are mostly taken in it. Otherwise each kind of receive goes on looking
//! from where it last stopped, so a receiver that takes turns among a few senders passes each message a few times.

use arrayvec::ArrayVec;
use rucx_ucs::clock::Stamp;

use super::message::INLINE;
use crate::datatype::InlineBytes;
use crate::types::{ConnId, Ordinal, Tag, TagMask};

/// More than several senders have on their way, so that a receiver who keeps up has none indexed. A power of two.
const MOST: usize = 2048;
/// Passing so many messages takes about as long as indexing one.
const PASSES_PER_MESSAGE: usize = 32;
const MOST_PASSES_SAVED: usize = 2 * MOST;
/// What a search counts as if no message has come since the last. Those that wait are then likely to stay, and an index
/// lets each later receive pass them by.
const IN_VAIN: usize = MOST_PASSES_SAVED / 8;

#[derive(Clone, Copy)]
pub(crate) struct FreshMessage {
    pub ordinal: Ordinal,
    pub conn: ConnId,
    pub since: Stamp,
    pub data: InlineBytes<INLINE>,
    is_taken: bool,
}

/// A message's number. Numbers only grow, and their low bits are the place in the ring.
#[derive(Clone, Copy)]
pub(super) struct Position(usize);

/// What a search has found.
pub(super) enum Sought {
    At(Position),
    Absent,
    /// Looking has cost more than an index would.
    TooFar,
}

/// No message before `next` fits `wanted`.
struct Cursor {
    wanted: (Tag, TagMask),
    next: usize,
}

#[derive(Default)]
pub(super) struct Fresh {
    ring: Vec<FreshMessage>,
    /// Their tags, which lie together to be searched.
    tags: Vec<Tag>,
    /// Those from `first` to `end` wait, unless they are taken. The first is not.
    first: usize,
    end: usize,
    cursors: ArrayVec<Cursor, PASSES_PER_MESSAGE>,
    /// How many more messages have been passed than were paid for by those that were found.
    debt: usize,
}

#[inline(always)]
fn fits(tag: Tag, (wanted, mask): (Tag, TagMask)) -> bool {
    (tag.0 ^ wanted.0) & mask.0 == 0
}

impl Fresh {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.first == self.end
    }

    #[inline(always)]
    fn place(&self, number: usize) -> usize {
        number & self.ring.len().wrapping_sub(1)
    }

    #[inline(always)]
    pub fn first(&self) -> Option<Position> {
        (!self.is_empty()).then_some(Position(self.first))
    }

    #[inline(always)]
    pub fn get(&self, Position(number): Position) -> Option<(Tag, &FreshMessage)> {
        Some((*self.tags.get(self.place(number))?, self.ring.get(self.place(number))?))
    }

    /// Looks for the oldest that fits.
    #[inline(always)]
    pub fn find(&mut self, wanted: (Tag, TagMask)) -> Sought {
        match self.first() {
            None => Sought::Absent,
            Some(first) if self.get(first).is_some_and(|(tag, _)| fits(tag, wanted)) => Sought::At(first),
            Some(_) => self.search(wanted),
        }
    }

    #[inline(never)]
    fn search(&mut self, wanted: (Tag, TagMask)) -> Sought {
        let known = self.cursors.iter().position(|cursor| cursor.wanted == wanted);
        let start = known.map_or(0, |index| self.cursors[index].next).max(self.first);
        let is_it = |place: usize| fits(self.tags[place], wanted) && !self.ring[place].is_taken;
        let found = (start..self.end).find(|number| is_it(self.place(*number)));
        let next = found.unwrap_or(self.end);
        match known {
            Some(index) => self.cursors[index].next = next,
            None if self.cursors.is_full() => self.cursors.clear(),
            None => self.cursors.push(Cursor { wanted, next }),
        }
        self.debt += if start == self.end { IN_VAIN } else { next - start };
        if self.debt > MOST_PASSES_SAVED {
            return Sought::TooFar;
        }
        let Some(number) = found else { return Sought::Absent };
        self.debt = self.debt.saturating_sub(PASSES_PER_MESSAGE);
        Sought::At(Position(number))
    }

    #[inline(always)]
    pub fn remove(&mut self, Position(number): Position) {
        if number != self.first {
            let place = self.place(number);
            return self.ring.get_mut(place).into_iter().for_each(|message| message.is_taken = true);
        }
        self.first += 1;
        while !self.is_empty() && self.ring.get(self.place(self.first)).is_some_and(|it| it.is_taken) {
            self.first += 1;
        }
        if self.is_empty() {
            // The start of the ring is then the part that stays in the cache.
            let start = (self.end | (MOST - 1)) + 1;
            (self.first, self.end, self.debt) = (start, start, 0);
        }
    }

    /// The place of the newest message, if there is room. It is filled there: moving a value just written stalls.
    #[inline(always)]
    pub fn add(&mut self, tag: Tag) -> Option<&mut FreshMessage> {
        let (place, has_room) = (self.place(self.end), self.end - self.first < self.ring.len());
        let message = self.ring.get_mut(place).filter(|_| has_room)?;
        (*self.tags.get_mut(place)?, message.is_taken) = (tag, false);
        self.end += 1;
        Some(message)
    }

    /// Makes room for the next, unless it has grown enough.
    #[inline(always)]
    pub fn reserve(&mut self) {
        if self.end - self.first == self.ring.len() && self.ring.len() < MOST {
            self.grow();
        }
    }

    #[cold]
    fn grow(&mut self) {
        let more = self.ring.len().max(1);
        if self.ring.try_reserve_exact(more).is_err() || self.tags.try_reserve_exact(more).is_err() {
            return;
        }
        if self.ring.is_empty() {
            let (ordinal, conn, since) = Default::default();
            self.ring.push(FreshMessage { ordinal, conn, since, data: InlineBytes::NONE, is_taken: false });
            return self.tags.push(Tag::default());
        }
        // Each message is then at its new place, whichever half that is in.
        self.ring.extend_from_within(..);
        self.tags.extend_from_within(..);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(fresh: &mut Fresh, tag: u64, number: u64) -> bool {
        fresh.reserve();
        fresh.add(Tag(tag)).map(|message| message.ordinal = Ordinal(number)).is_some()
    }

    /// The number of the message that was taken. `Err` if that would take an index.
    fn take(fresh: &mut Fresh, tag: u64, mask: u64) -> Result<Option<u64>, ()> {
        match fresh.find((Tag(tag), TagMask(mask))) {
            Sought::At(at) => {
                Ok(fresh.get(at).map(|(_, message)| message.ordinal.0).inspect(|_| fresh.remove(at)))
            }
            Sought::Absent => Ok(None),
            Sought::TooFar => Err(()),
        }
    }

    #[test]
    fn messages_match_as_a_plain_scan_would() {
        let (mut random, mut fresh, mut plain) = (fastrand::Rng::with_seed(1), Fresh::default(), Vec::new());
        let (mut taken, mut emptied) = (0, 0);
        for number in 0..200_000 {
            let (tag, mask) = (random.u64(..(4 << (number / 5000 % 6))), [!0, !0, 3, 0][random.usize(..4)]);
            let has_room = if random.u32(..100) < [45, 60][number as usize / 7000 % 2] {
                plain.push((tag, number));
                add(&mut fresh, tag, number)
            } else {
                take(&mut fresh, tag, mask)
                    .inspect(|found| {
                        let oldest = plain.iter().position(|(sent, _)| (sent ^ tag) & mask == 0);
                        assert_eq!(*found, oldest.map(|at| plain.remove(at).1));
                        taken += usize::from(found.is_some());
                    })
                    .is_ok()
            };
            if !has_room {
                let left = std::iter::from_fn(|| take(&mut fresh, 0, 0).unwrap());
                assert!(left.eq(plain.drain(..).map(|(_, it)| it).filter(|it| *it != number)));
                emptied += 1;
            }
        }
        assert!(taken > 10_000 && emptied > 10, "{taken} and {emptied}");
    }

    #[test]
    fn a_message_that_nobody_asks_for_is_soon_left_to_the_index() {
        let mut fresh = Fresh::default();
        add(&mut fresh, 1, 0);
        assert_eq!((0..100).position(|_| take(&mut fresh, 2, !0).is_err()), Some(8));
    }

    #[test]
    fn taking_turns_among_senders_needs_no_index_but_searching_for_ever_new_tags_does() {
        let mut fresh = Fresh::default();
        let batch = |fresh: &mut Fresh| assert!((0..512).all(|at| add(fresh, at / 64, at % 64)));
        batch(&mut fresh);
        for _ in 0..20 {
            batch(&mut fresh);
            assert!((0..512).all(|at| take(&mut fresh, at % 8, !0) == Ok(Some(at / 8))));
        }
        assert!((100..200).any(|tag| take(&mut fresh, tag, !0).is_err()));
    }
}
