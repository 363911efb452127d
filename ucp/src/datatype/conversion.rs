//! A generic datatype that is packed or unpacked a piece at a time, while its other pieces travel.
//!
//! The pieces stay under the worker's lock. The datatype is lent out in a [`Job`], which the owner runs outside it.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;

use rucx_ucs::{Error, Result};
use rucx_uct::{Loan, Span};

use super::generic::{GRAIN, Generic, pack_evenly};
use super::heap_buf::HeapBuf;

/// Data up to this size is converted whole, since a message that short need not wait for its receiver.
pub(crate) const WHOLE: usize = 256 << 10;
/// Short enough to stay in a core's cache between its conversion and its copy. As a power of two, it cuts no number.
pub(crate) const PIECE: usize = 128 << 10;

#[derive(Default)]
struct Piece {
    offset: usize,
    len: usize,
    room: HeapBuf,
    /// Its bytes, if they are still in the transport's memory. It then has no room.
    loan: Option<Loan>,
    /// See [`GRAIN`].
    is_even: bool,
}

impl Piece {
    fn end(&self) -> usize {
        self.offset + self.len
    }

    /// It ends its loan, so that the sender has its room back at once.
    fn unpack(&mut self, generic: &mut dyn Generic, is_last: bool) -> Result<()> {
        match self.loan.take() {
            Some(loan) => generic.unpack_shared(self.offset, loan.bytes(), is_last),
            None if is_last => generic.unpack(self.offset, &self.room[..self.len]),
            None => generic.unpack_piece(self.offset, &self.room[..self.len]),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    Pack { total: usize },
    Unpack,
}

pub(crate) struct Conversion {
    direction: Direction,
    /// It is gone while it is lent, once it has packed all, and after a failure.
    generic: Option<Box<dyn Generic>>,
    is_lent: bool,
    /// Whether an event waits to tell the owner that there is a job.
    pub is_announced: bool,
    /// In order, with no gaps. The last ends at `end`.
    pieces: VecDeque<Piece>,
    end: usize,
    spare: Vec<HeapBuf>,
    /// Why unpacking failed. The rest is still received, so that the send ends.
    failure: Option<Error>,
}

/// One piece to convert. Running it runs the caller's code, and so may dropping it.
#[must_use]
pub(crate) struct Job {
    direction: Direction,
    generic: Option<Box<dyn Generic>>,
    piece: Piece,
    failure: Option<Error>,
}

impl Conversion {
    pub(super) fn new(generic: Box<dyn Generic>, direction: Direction) -> Conversion {
        let (is_lent, is_announced, pieces, end, spare, failure) = Default::default();
        Conversion { direction, generic: Some(generic), is_lent, is_announced, pieces, end, spare, failure }
    }

    pub fn is_lent(&self) -> bool {
        self.is_lent
    }

    /// Shows `each` the memory of the `len` bytes at `offset`, for as long as it says true.
    pub(super) fn walk(&self, offset: usize, len: usize, mut each: impl FnMut(Span) -> bool) {
        let first = self.pieces.partition_point(|piece| piece.end() <= offset);
        for piece in self.pieces.range(first..).take_while(|piece| piece.offset < offset + len) {
            let used = piece.room.span().take(piece.len.min(offset + len - piece.offset));
            if !each(used.skip(offset.saturating_sub(piece.offset))) {
                break;
            }
        }
    }

    /// How many bytes are packed from `offset` to the end of its piece. A receiver that unpacks each message by
    /// itself then cuts the data only where `pack` did.
    pub fn packed_at(&self, offset: usize) -> usize {
        let index = self.pieces.partition_point(|piece| piece.end() <= offset);
        self.pieces.get(index).map_or(0, |piece| piece.end() - offset)
    }

    /// Whether the piece that was packed from `offset` on is even.
    pub fn is_even_at(&self, offset: usize) -> bool {
        let index = self.pieces.binary_search_by_key(&offset, |piece| piece.offset);
        index.is_ok_and(|index| self.pieces[index].is_even)
    }

    /// Makes room for the next `len` bytes that arrive, which will be unpacked together unless they are even.
    pub fn expect(&mut self, len: usize, is_even: bool) -> Result<()> {
        self.pieces.try_reserve(1)?;
        let spare = self.spare.pop().filter(|room| room.len() >= len);
        let room = spare.map_or_else(|| HeapBuf::unfilled(len), Ok)?;
        self.pieces.push_back(Piece { offset: self.end, len, room, loan: None, is_even });
        self.end += len;
        Ok(())
    }

    /// Makes a piece of the `len` expected bytes at `offset`, if they can be unpacked by themselves and `lend` gives
    /// them. Otherwise they must be copied, and so must the rest of their message.
    pub fn borrow(&mut self, offset: usize, len: usize, lend: impl FnOnce() -> Option<Loan>) -> Option<()> {
        self.pieces.try_reserve(1).ok()?;
        let rest = self.pieces.back_mut().filter(|rest| rest.offset == offset)?;
        let can_cut = rest.is_even && (1..rest.len).contains(&len) && len.is_multiple_of(GRAIN);
        let loan = Some((can_cut || len == rest.len).then(lend)??);
        (rest.offset, rest.len) = (offset + len, rest.len - len);
        self.pieces.insert(self.pieces.len() - 1, Piece { offset, len, loan, ..Piece::default() });
        if offset + len == self.end
            && let Some(unused) = self.pieces.pop_back()
        {
            self.keep_spare(unused.room);
        }
        Some(())
    }

    /// Copies what it has borrowed, and ends the loans.
    pub fn return_loans(&mut self) -> Result<()> {
        for piece in &mut self.pieces {
            if let Some(loan) = &piece.loan {
                (piece.room, piece.loan) = (HeapBuf::copy_of(loan.bytes())?, None);
            }
        }
        Ok(())
    }

    fn keep_spare(&mut self, room: HeapBuf) {
        if !room.is_empty() && self.spare.try_reserve(1).is_ok() {
            self.spare.push(room);
        }
    }

    /// The next job, given that `moved` bytes have left or arrived. A send has one only if it has nothing left to
    /// send, unless it is to pack `all`.
    pub fn lend(&mut self, moved: usize, all: bool) -> Option<Job> {
        let piece = match self.direction {
            _ if self.is_lent => return None,
            Direction::Pack { total }
                if self.generic.is_some() && self.end < total && (all || self.end == moved) =>
            {
                let sent = self.take_piece(moved).map(|piece| piece.room);
                Piece { offset: self.end, room: sent.unwrap_or_default(), ..Piece::default() }
            }
            Direction::Pack { .. } => return None,
            Direction::Unpack => self.take_piece(moved)?,
        };
        self.is_lent = true;
        Some(Job { direction: self.direction, generic: self.generic.take(), piece, failure: None })
    }

    fn take_piece(&mut self, moved: usize) -> Option<Piece> {
        self.pieces.front().filter(|piece| piece.end() <= moved)?;
        self.pieces.pop_front()
    }

    /// Takes back a job that has run. An error means that a send cannot go on.
    pub fn take_back(&mut self, Job { generic, piece, failure, .. }: Job) -> Result<()> {
        (self.is_lent, self.generic) = (false, generic);
        if self.direction == Direction::Unpack {
            self.failure = self.failure.take().or(failure);
            self.keep_spare(piece.room);
            return Ok(());
        }
        failure.map_or(Ok(()), Err)?;
        self.pieces.try_reserve(1)?;
        self.end = piece.end();
        self.pieces.push_back(piece);
        Ok(())
    }

    /// Unpacks what is left of a receive that has all of its data. Never call it under the lock.
    pub(super) fn finish(mut self) -> Result<()> {
        let Some(generic) = self.generic.as_mut().filter(|_| self.direction == Direction::Unpack) else {
            return self.failure.map_or(Ok(()), Err);
        };
        self.pieces.iter_mut().try_for_each(|piece| piece.unpack(&mut **generic, piece.end() == self.end))
    }
}

impl Job {
    /// The bytes that it has converted, once it has run.
    pub fn bytes(&self) -> Range<usize> {
        self.piece.offset..self.piece.end()
    }

    /// Never call it under the lock.
    pub fn run(&mut self) {
        let Some(mut generic) = self.generic.take() else { return };
        let piece = &mut self.piece;
        let is_needed = match self.direction {
            Direction::Pack { total } => {
                pack_piece(&mut *generic, piece, total).map(|()| piece.end() < total)
            }
            Direction::Unpack => piece.unpack(&mut *generic, false).map(|()| true),
        };
        match is_needed {
            Ok(is_needed) => self.generic = is_needed.then_some(generic),
            Err(error) => self.failure = Some(error),
        }
    }
}

fn pack_piece(generic: &mut dyn Generic, piece: &mut Piece, total: usize) -> Result<()> {
    let (left, spare) = (total - piece.offset, mem::take(&mut piece.room));
    let len = left.min(PIECE);
    piece.room = if spare.len() >= len { spare } else { HeapBuf::unfilled(len)? };
    // A datatype may pack only whole elements, so it is never offered a scrap of room while it has more.
    let least = if len == left { len } else { len / 2 };
    (piece.len, piece.is_even) = pack_evenly(generic, piece.offset, piece.room.span().take(len), least)?;
    Ok(())
}
