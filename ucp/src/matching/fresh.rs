//! The newest of the messages that wait, for as long as they are short and are taken in the order in which they came.

use rucx_ucs::clock::Stamp;
use rucx_uct::Bytes;

use super::message::INLINE;
use crate::datatype::InlineBytes;
use crate::types::{ConnId, Ordinal, Tag};

/// More than one progress call brings, so that a receiver who keeps up has none indexed.
const MOST: usize = 512;

pub(crate) struct FreshMessage {
    pub tag: Tag,
    pub ordinal: Ordinal,
    pub conn: ConnId,
    pub since: Stamp,
    pub data: InlineBytes<INLINE>,
}

#[derive(Default)]
pub(super) struct Fresh {
    /// Those before `first` have gone.
    all: Vec<FreshMessage>,
    first: usize,
}

impl Fresh {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    #[inline(always)]
    pub fn first(&self) -> Option<&FreshMessage> {
        self.all.get(self.first)
    }

    #[inline(always)]
    pub fn drop_first(&mut self) {
        self.first += 1;
        if self.first == self.all.len() {
            self.first = 0;
            self.all.clear();
        }
    }

    /// False if there is no room.
    #[inline(always)]
    pub fn add(
        &mut self,
        tag: Tag,
        conn: ConnId,
        data: Bytes<'_>,
        ordinal: impl FnOnce() -> Ordinal,
    ) -> bool {
        if self.all.len() == self.all.capacity() && !self.grow() {
            return false;
        }
        self.all.push(FreshMessage {
            tag,
            ordinal: ordinal(),
            conn,
            since: Stamp::now(),
            data: InlineBytes::NONE,
        });
        // Filled in place: moving a value that has just been written stalls.
        self.all.last_mut().map(|message| message.data.fill(data)).is_some()
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self) -> bool {
        self.all.len() < MOST && self.all.try_reserve(1).is_ok()
    }
}
