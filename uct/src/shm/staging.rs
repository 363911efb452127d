//! The worker's pool, through which it sends what is too long for a ring.
//!
//! The pool's memory comes into being as it is first written, and stays. A peer writes its way through the whole of
//! a block however little is unread at a time, so only a few peers, and the busy ones, have blocks. The others have
//! pages, which come back one by one.

use std::collections::VecDeque;

use super::cache::CACHE_LINE;
use super::hints::{Distance, Stores};
use super::ring::Position;

/// A staged payload up to this long is one record.
pub(super) const SHORTEST_PIECE: usize = 4 << 10;

/// Two of the longest pieces. The sender asks how far the peer has read once for each block, and that trip between
/// the cores is then a few hundredths of the time to fill it.
pub(super) const BLOCK: usize = 64 << 10;
/// Half of them are a full share for 32 peers, and the rest are one each for a large host's other ranks.
pub(super) const BLOCKS: usize = 512;
/// The most blocks that one peer holds: enough to go on writing while it reads, and few enough to stay in cache.
const SHARE: usize = 8;
/// What a peer with a whole share can leave unread. One more block may be read and not yet released, and one begun.
pub(super) const CAPACITY: usize = (SHARE - 2) * BLOCK;
/// Free blocks are used in turn, so many of them that each has left the cores' own caches by then. Lines that the
/// peer's core still holds take twice as long to write.
const ROTATION: usize = 24;
/// While fewer blocks are out, any peer gets one. It is two each for the six neighbours of a rank in a grid.
const UNCROWDED: usize = 12;

/// A message of up to four such pieces has none that is longer.
const PAGE: usize = SHORTEST_PIECE;
/// A peer that leaves so many pages unread is busy. It is two of the longest messages that take pages.
const PAGE_SHARE: usize = 8;
/// The most blocks that are cut into pages, for good. That is four pages for each of 256 peers.
const MOST_CUT: usize = 64;

/// How far into a page of memory each block starts. A long buffer from `malloc` starts just past the start of one,
/// and AMD's processors copy more slowly to an address just past its source's.
pub(super) const SKEW: usize = PAGE / 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Unit {
    Page,
    Block,
}

impl Unit {
    fn len(self) -> usize {
        match self {
            Unit::Page => PAGE,
            Unit::Block => BLOCK,
        }
    }
}

/// Where a page or a block starts in the pool.
#[derive(Clone, Copy)]
struct Offset(u32);

impl Offset {
    fn plus(self, bytes: usize) -> usize {
        self.0 as usize + bytes
    }
}

/// The blocks and pages that no peer holds.
pub(super) struct Pool {
    /// The next to be used is first.
    rotation: VecDeque<Offset>,
    /// The other blocks. The one returned last is given out first, so that no more memory comes into being.
    reserve: Vec<Offset>,
    pages: Vec<Offset>,
    /// How many blocks have been cut into pages.
    cut: usize,
    stores: Stores,
    /// It is the pool's and not a peer's, since a block's lines lie with whichever peer read it last.
    distance: Distance,
}

impl Pool {
    pub fn new(stores: Stores) -> Pool {
        let mut blocks = (0..BLOCKS).map(|index| Offset((index * BLOCK) as u32));
        let rotation = blocks.by_ref().take(ROTATION).collect();
        Pool {
            rotation,
            reserve: blocks.rev().collect(),
            pages: Vec::new(),
            cut: 0,
            stores,
            distance: Distance::default(),
        }
    }

    /// How it is best written now.
    #[inline(always)]
    pub fn stores(&self) -> Stores {
        self.distance.resolve(self.stores)
    }

    /// Whether it is now written past the caches.
    #[inline(always)]
    pub fn is_streamed(&self) -> bool {
        self.stores() == Stores::Streaming
    }

    /// See [`Distance::time`].
    #[inline(always)]
    pub fn time_trip(&mut self, load: impl FnOnce() -> bool) {
        self.distance.time(self.stores, load);
    }

    /// From here on only a busy peer gets a block, and what the others have read is taken back.
    pub fn is_crowded(&self) -> bool {
        BLOCKS - self.cut - self.free_blocks() >= UNCROWDED
    }

    fn free_blocks(&self) -> usize {
        self.rotation.len() + self.reserve.len()
    }

    /// From here on a peer gets one block only, so that it takes many who stop reading to use them up.
    fn is_low(&self) -> bool {
        self.free_blocks() <= BLOCKS / 2
    }

    fn has(&self, unit: Unit) -> bool {
        match unit {
            Unit::Page => !self.pages.is_empty() || self.cut < MOST_CUT && self.has(Unit::Block),
            Unit::Block => self.free_blocks() > 0,
        }
    }

    /// A page or a block for pieces of `len` bytes.
    fn take(&mut self, unit: Unit, len: usize) -> Option<Offset> {
        if unit == Unit::Block {
            // Long pieces that are written past the caches gain more from having few pages to look up.
            let is_in_turn = len <= PAGE || !self.is_streamed();
            let next = if is_in_turn { self.rotation.pop_front() } else { self.rotation.pop_back() };
            return next.or_else(|| self.reserve.pop());
        }
        if self.pages.is_empty() {
            let block = self.take(Unit::Block, len)?;
            self.pages.extend((0..BLOCK).step_by(PAGE).rev().map(|within| Offset(block.plus(within) as u32)));
            self.cut += 1;
        }
        self.pages.pop()
    }

    fn give_back(&mut self, unit: Unit, start: Offset) {
        match unit {
            Unit::Page => self.pages.push(start),
            Unit::Block if self.rotation.len() < ROTATION => self.rotation.push_back(start),
            Unit::Block => self.reserve.push(start),
        }
    }
}

/// Where a peer's next piece can go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Room {
    /// After its last.
    Held,
    New(Unit),
    /// It can get no block, and its reading would make no room.
    InRecord,
    /// It has its share.
    Full,
}

struct Held {
    unit: Unit,
    start: Offset,
    /// The end of the last record that points into it.
    until: Position,
}

/// The blocks and pages that one peer has yet to read, oldest first. Pieces are laid end to end in the newest.
#[derive(Default)]
pub(super) struct Lease {
    held: VecDeque<Held>,
    /// How many of those are blocks.
    blocks: usize,
    room: usize,
}

impl Lease {
    /// Whether a piece of `len` bytes needs more of the pool.
    #[inline]
    pub fn is_short_of(&self, len: usize) -> bool {
        self.room < len.max(1)
    }

    /// The length of the pieces of a message of `total` bytes.
    #[inline(always)]
    pub fn piece_for(&self, pool: &Pool, total: usize) -> usize {
        if total <= PAGE {
            return PAGE;
        }
        // The receiver starts on the first piece while we copy the second, unless it has over a block to read already.
        let pieces = if self.blocks > 2 { 1 } else { 4 };
        // A piece in a block starts in the middle of a page of memory, and a copy gathers speed anew in each page. So
        // there a piece of one page loses more than it gains.
        let shortest = if pool.is_crowded() { PAGE } else { 2 * PAGE };
        (total / pieces).clamp(shortest, BLOCK / 2).next_power_of_two()
    }

    #[inline]
    pub fn room_for(&self, pool: &Pool, len: usize) -> Room {
        if self.is_short_of(len) { self.new_room_for(pool, len) } else { Room::Held }
    }

    fn new_room_for(&self, pool: &Pool, len: usize) -> Room {
        let is_busy = self.blocks > 0 || self.held.len() >= PAGE_SHARE || len > PAGE;
        if !is_busy && pool.is_crowded() && pool.has(Unit::Page) {
            Room::New(Unit::Page)
        } else if self.blocks >= if pool.is_low() { 1 } else { SHARE } {
            Room::Full
        } else if pool.has(Unit::Block) {
            Room::New(Unit::Block)
        } else {
            Room::InRecord
        }
    }

    /// Where in the pool the byte `ahead` of the next will lie, in pieces of `piece` bytes. Pages are not foreseen.
    pub fn foresee(&self, pool: &Pool, ahead: usize, piece: usize) -> Option<usize> {
        let usable = self.room - self.room.checked_rem(piece)?;
        match ahead.checked_sub(usable) {
            None => Some(self.next_offset()? + ahead),
            Some(_) if self.new_room_for(pool, piece) == Room::New(Unit::Page) => None,
            Some(beyond) => Some(pool.rotation.get(beyond / BLOCK)?.plus(beyond % BLOCK)),
        }
    }

    fn next_offset(&self) -> Option<usize> {
        self.held.back().map(|newest| newest.start.plus(newest.unit.len() - self.room))
    }

    /// Takes the `room` that has just been found for `len` bytes, and gives its offset if it is in the pool.
    #[inline(always)]
    pub fn reserve(&mut self, pool: &mut Pool, room: Room, len: usize, is_whole: bool) -> Option<usize> {
        match room {
            Room::Held => {}
            Room::New(unit) => {
                self.held.push_back(Held { unit, start: pool.take(unit, len)?, until: Position::default() });
                self.blocks += usize::from(unit == Unit::Block);
                self.room = unit.len();
                if is_whole && unit == Unit::Block {
                    self.keep_in_one_page(len);
                }
            }
            Room::InRecord | Room::Full => return None,
        }
        let offset = self.next_offset()?;
        self.room -= len.max(1).next_multiple_of(CACHE_LINE);
        // The next message is likely as long.
        if is_whole && self.held.back().is_some_and(|newest| newest.unit == Unit::Block) {
            self.keep_in_one_page(len);
        }
        Some(offset)
    }

    /// Skips the rest of the block's current page of memory, if a message of `len` bytes would otherwise lie in two.
    /// A process with many peers has to look up each page anew.
    fn keep_in_one_page(&mut self, len: usize) {
        let rest = (self.room + PAGE - SKEW) % PAGE;
        if (rest + 1..=PAGE).contains(&len) {
            self.room = self.room.saturating_sub(rest);
        }
    }

    /// Whether the peer should release the message just reserved, in pieces of `piece` bytes, without waiting for a
    /// batch. It may not poll again for long. For a stream of short messages in blocks, that would cost too much.
    #[inline]
    pub fn is_urgent(&self, pool: &Pool, piece: usize) -> bool {
        if piece > PAGE {
            pool.is_crowded()
        } else {
            self.held.back().is_some_and(|it| it.unit == Unit::Page)
        }
    }

    /// Notes that the piece just reserved is in use until the consumer reaches `position`.
    pub fn hold_until(&mut self, position: Position) {
        if let Some(newest) = self.held.back_mut() {
            newest.until = position;
        }
    }

    /// Whether no unread record points into it.
    pub fn is_read(&self, consumed: Position) -> bool {
        self.held.back().is_none_or(|newest| newest.until <= consumed)
    }

    /// Returns what the consumer is done with.
    pub fn reclaim(&mut self, pool: &mut Pool, consumed: Position) {
        while let Some(oldest) = self.held.front().filter(|oldest| oldest.until <= consumed) {
            pool.give_back(oldest.unit, oldest.start);
            self.blocks -= usize::from(oldest.unit == Unit::Block);
            self.held.pop_front();
        }
        if self.held.is_empty() {
            self.room = 0;
        }
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn like_messages_of_up_to_a_page_lie_in_one_each_and_never_overlap() {
        for len in [1, 600, 2048, 2049, 3000, PAGE] {
            let (mut pool, mut lease, mut end) = (Pool::new(Stores::Cached), Lease::default(), 0);
            for _ in 0..CAPACITY / PAGE {
                let room = lease.room_for(&pool, len);
                let offset = lease.reserve(&mut pool, room, len, true).expect("it has its whole share");
                assert!(offset >= end && offset % BLOCK + len <= BLOCK, "{len} bytes at {offset}");
                end = offset + len;
                assert_eq!((SKEW + offset) / PAGE, (SKEW + end - 1) / PAGE, "{len} bytes at {offset}");
            }
        }
    }
}
