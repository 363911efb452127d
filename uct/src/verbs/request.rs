//! A work request that has not been seen to end, with all that it takes to do it again by another way.

use rucx_ucs::Result;

use super::queues::Segment;
use crate::types::{Piece, Seq, Span, Target, TransferToken};

/// The place of a copy of bytes that the device took inline.
#[derive(Clone, Copy)]
pub struct Slot(pub u32);

/// Where the interface has a request's bytes.
#[derive(Clone, Copy)]
pub enum Held {
    Nothing,
    Segment(Segment),
    Inline(Slot),
}

/// The protocols post one piece at a time, which needs no allocation.
pub enum Pieces {
    One(Piece),
    Many(Vec<Piece>),
}

impl Pieces {
    #[inline]
    pub fn of(pieces: &[Piece]) -> Result<Pieces> {
        if let [piece] = pieces {
            return Ok(Pieces::One(*piece));
        }
        let mut copy = Vec::new();
        copy.try_reserve_exact(pieces.len())?;
        copy.extend_from_slice(pieces);
        Ok(Pieces::Many(copy))
    }

    #[inline]
    pub fn all(&self) -> &[Piece] {
        match self {
            Pieces::One(piece) => std::slice::from_ref(piece),
            Pieces::Many(pieces) => pieces,
        }
    }

    fn skip(&mut self, mut len: usize) {
        let pieces = match self {
            Pieces::One(piece) => std::slice::from_mut(piece),
            Pieces::Many(pieces) => pieces,
        };
        for Piece { span, .. } in pieces {
            (*span, len) = (span.skip(len), len.saturating_sub(span.len()));
        }
    }

    /// The first piece that has bytes, if any has.
    pub fn first(&self) -> Span {
        self.all().iter().map(|piece| piece.span).find(|span| !span.is_empty()).unwrap_or(Span::EMPTY)
    }
}

pub enum Transfer {
    Read(Pieces),
    Write(Pieces),
    /// Through a segment, into this place.
    ReadCopy(Span),
    /// So many of the bytes that are held.
    WriteCopy(usize),
    /// The old value of either atomic comes to the start of a segment.
    FetchAdd(u64),
    CompareSwap {
        expected: u64,
        new: u64,
    },
}

impl Transfer {
    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Transfer::Read(pieces) | Transfer::Write(pieces) => {
                pieces.all().iter().map(|piece| piece.span.len()).sum()
            }
            Transfer::ReadCopy(into) => into.len(),
            Transfer::WriteCopy(len) => *len,
            Transfer::FetchAdd(_) | Transfer::CompareSwap { .. } => 8,
        }
    }

    /// Leaves out the first `len` bytes of a read or a write. The caller moves those that are held.
    pub fn skip(&mut self, len: usize) {
        match self {
            Transfer::Read(pieces) | Transfer::Write(pieces) => pieces.skip(len),
            Transfer::ReadCopy(into) => *into = into.skip(len),
            Transfer::WriteCopy(left) => *left = left.saturating_sub(len),
            Transfer::FetchAdd(_) | Transfer::CompareSwap { .. } => {}
        }
    }

    pub fn is_write(&self) -> bool {
        matches!(self, Transfer::Write(_) | Transfer::WriteCopy(_))
    }

    pub fn is_atomic(&self) -> bool {
        matches!(self, Transfer::FetchAdd(_) | Transfer::CompareSwap { .. })
    }
}

pub enum Action {
    /// An empty write.
    Nothing,
    /// A send that carries a frame of the bypass, which has its own way of making up for a loss.
    Frame {
        len: u32,
    },
    /// The `ordinal`th send, counting from 1. Its length and credits are set as it leaves the batch.
    Send {
        ordinal: Seq,
        len: u32,
        credits: u32,
    },
    Transfer(TransferToken, Target, Transfer),
    /// A transfer whose outcome is known, and is reported in its turn.
    Ended(TransferToken, Result<()>),
}

impl Action {
    pub fn transfer(&self) -> Option<&Transfer> {
        if let Action::Transfer(.., transfer) = self { Some(transfer) } else { None }
    }

    /// How many bytes it moves when it is posted.
    #[inline(always)]
    pub fn len(&self) -> usize {
        match self {
            &Action::Send { len, .. } | &Action::Frame { len } => len as usize,
            Action::Transfer(.., transfer) => transfer.len(),
            Action::Nothing | Action::Ended(..) => 0,
        }
    }

    /// Whether nothing is lost with it.
    pub fn is_chore(&self) -> bool {
        matches!(self, Action::Nothing | Action::Frame { .. })
    }

    /// Settles a transfer's outcome. Any other request is left as it is.
    pub fn end(&mut self, outcome: Result<()>) {
        if let &mut Action::Transfer(token, ..) = self {
            *self = Action::Ended(token, outcome);
        }
    }
}

pub struct Request {
    pub held: Held,
    pub action: Action,
}
