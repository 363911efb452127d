//! The worker's pool of blocks through which it sends what is too long for a ring.

use std::collections::VecDeque;

use super::cache::CACHE_LINE;
use super::hints::Stores;
use super::ring::Position;

pub(super) const BLOCK: usize = 64 << 10;
pub(super) const BLOCKS: usize = 512;

/// The most blocks that one peer holds.
const SHARE: usize = 8;

#[derive(Clone, Copy)]
struct Block(u16);

/// The blocks that no peer holds. The one returned last is given out first, while it is in cache.
pub(super) struct Pool {
    free: Vec<Block>,
    pub stores: Stores,
}

impl Pool {
    pub fn new(stores: Stores) -> Pool {
        Pool { free: (0..BLOCKS as u16).rev().map(Block).collect(), stores }
    }

    /// From here on a peer gets one block only, so that it takes many who stop reading to use them up.
    pub fn is_low(&self) -> bool {
        self.free.len() <= BLOCKS / 2
    }
}

/// The blocks that one peer has yet to read, oldest first. Pieces are laid end to end in the newest.
#[derive(Default)]
pub(super) struct Lease {
    /// Each with the end of the last record that points into it.
    held: VecDeque<(Block, Position)>,
    room: usize,
}

impl Lease {
    /// Whether a piece of `len` bytes needs another block.
    pub fn is_short_of(&self, len: usize) -> bool {
        self.room < len
    }

    /// Whether the peer can have another block.
    pub fn may_grow(&self, pool: &Pool) -> bool {
        self.held.len() < if pool.is_low() { 1 } else { SHARE }
    }

    /// Whether the peer neither has a block nor can get one, so that its reading would make no room.
    pub fn is_shut_out(&self, pool: &Pool) -> bool {
        pool.free.is_empty() && self.held.is_empty()
    }

    /// Where in the pool the byte `ahead` of the next will lie, in pieces of `piece` bytes.
    pub fn foresee(&self, pool: &Pool, ahead: usize, piece: usize) -> Option<usize> {
        let usable = self.room - self.room.checked_rem(piece)?;
        let (block, within) = match ahead.checked_sub(usable) {
            None => (self.held.back()?.0, BLOCK - self.room + ahead),
            Some(beyond) => (*pool.free.iter().nth_back(beyond / BLOCK)?, beyond % BLOCK),
        };
        Some(usize::from(block.0) * BLOCK + within)
    }

    /// Finds room for `len` bytes (at most a block), and gives its offset in the pool. Ask `may_grow` first.
    pub fn reserve(&mut self, pool: &mut Pool, len: usize) -> Option<usize> {
        if self.is_short_of(len) {
            self.held.push_back((pool.free.pop()?, Position::default()));
            self.room = BLOCK;
        }
        let offset = usize::from(self.held.back()?.0.0) * BLOCK + (BLOCK - self.room);
        self.room -= len.next_multiple_of(CACHE_LINE);
        Some(offset)
    }

    /// Notes that the piece just reserved is in use until the consumer reaches `position`.
    pub fn hold_until(&mut self, position: Position) {
        if let Some((_, until)) = self.held.back_mut() {
            *until = position;
        }
    }

    /// Returns the blocks that the consumer is done with.
    pub fn reclaim(&mut self, pool: &mut Pool, consumed: Position) {
        while let Some(&(block, _)) = self.held.front().filter(|(_, until)| *until <= consumed) {
            pool.free.push(block);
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
