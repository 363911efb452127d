//! The newest of the messages that wait, for as long as they are short and are taken in the order in which they came.

use rucx_ucs::clock::Stamp;

use super::message::INLINE;
use crate::datatype::InlineBytes;
use crate::types::{ConnId, Ordinal, Tag};

/// More than one progress call brings, so that a receiver who keeps up has none indexed.
const MOST: usize = 512;

#[derive(Clone, Copy)]
pub(crate) struct FreshMessage {
    pub tag: Tag,
    pub ordinal: Ordinal,
    pub conn: ConnId,
    pub since: Stamp,
    pub data: InlineBytes<INLINE>,
}

#[derive(Default)]
pub(super) struct Fresh {
    /// Those from `first` to `end` wait.
    all: Vec<FreshMessage>,
    first: usize,
    end: usize,
}

impl Fresh {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.end == 0
    }

    #[inline(always)]
    pub fn first(&self) -> Option<&FreshMessage> {
        self.all.get(self.first).filter(|_| !self.is_empty())
    }

    #[inline(always)]
    pub fn drop_first(&mut self) {
        self.first += 1;
        if self.first == self.end {
            (self.first, self.end) = (0, 0);
        }
    }

    /// The place of the newest message, if there is room. It is filled there: moving a value just written stalls.
    #[inline(always)]
    pub fn add(&mut self) -> Option<&mut FreshMessage> {
        self.all.get_mut(self.end).inspect(|_| self.end += 1)
    }

    /// Makes room for the next, unless it has grown enough.
    pub fn reserve(&mut self) {
        let (len, (tag, ordinal, conn, since)) = (self.all.len(), Default::default());
        if self.end == len && len < MOST && self.all.try_reserve_exact(len.max(1)).is_ok() {
            self.all.resize(
                len + len.max(1),
                FreshMessage { tag, ordinal, conn, since, data: InlineBytes::NONE },
            );
        }
    }
}
