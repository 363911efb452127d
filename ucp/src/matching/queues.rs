//! A worker's receives and messages that wait for each other, tagged or not.

use rucx_ucs::Result;
use rucx_uct::Bytes;

use super::fresh::{Fresh, FreshMessage};
use super::message::{Arrived, Body, INLINE};
use super::posted::Posted;
use super::unexpected::{Unexpected, Waiting};
use crate::collections::mix;
use crate::types::{ConnId, MessageId, Ordinal, RequestId, Tag, TagMask};

/// What a receive takes: tags that equal this one in the bits of the mask, or with `None`, no tag.
pub(crate) type Wanted = Option<(Tag, TagMask)>;

const ANY: (Tag, TagMask) = (Tag(0), TagMask::NONE);

#[derive(Default)]
pub(crate) struct Matching {
    tagged: Posted,
    untagged: Posted,
    unexpected: Unexpected<Arrived>,
    /// Newer than any of those.
    fresh: Fresh,
}

fn send_key(conn: ConnId, send: RequestId) -> u64 {
    mix(conn.0) ^ send.0
}

impl Matching {
    #[inline(always)]
    fn posted(&mut self, is_tagged: bool) -> &mut Posted {
        if is_tagged { &mut self.tagged } else { &mut self.untagged }
    }

    /// Makes sure that there is room for the next receive of this kind.
    pub fn reserve(&mut self, wanted: Wanted) -> Result<()> {
        self.posted(wanted.is_some()).reserve()
    }

    /// Queues the receive that `make` makes, if there is room for it.
    #[inline(always)]
    pub fn post(&mut self, wanted: Wanted, make: impl FnOnce() -> Option<RequestId>) -> Option<RequestId> {
        let (posted, (tag, mask)) = (self.posted(wanted.is_some()), wanted.unwrap_or(ANY));
        let id = if posted.has_room() { make()? } else { return None };
        posted.add(tag, mask, id);
        Some(id)
    }

    pub fn withdraw(&mut self, wanted: Wanted, id: RequestId) {
        let (tag, mask) = wanted.unwrap_or(ANY);
        self.posted(wanted.is_some()).remove(tag, mask, id);
    }

    /// Takes the oldest receive that a message with this tag fits.
    #[inline(always)]
    pub fn take_receive(&mut self, tag: Option<Tag>) -> Option<RequestId> {
        self.posted(tag.is_some()).take(tag.unwrap_or_default())
    }

    /// False only if no tagged message waits.
    #[inline(always)]
    pub fn has_messages(&self) -> bool {
        !(self.unexpected.is_empty() & self.fresh.is_empty())
    }

    /// The oldest unclaimed message that fits.
    #[inline(always)]
    pub fn find(&mut self, wanted: Wanted) -> Result<Option<MessageId>> {
        let Some((tag, mask)) = wanted else {
            return Ok(self.unexpected.untagged().next().map(|(id, _)| id));
        };
        if !self.fresh.is_empty() {
            self.index_fresh()?;
        }
        Ok(self.unexpected.find(tag, mask))
    }

    /// Lets `take` have that message, if it is the first of the fresh ones and has at most `room` bytes.
    #[inline(always)]
    pub fn take_fresh<T>(
        &mut self,
        (tag, mask): (Tag, TagMask),
        room: usize,
        take: impl FnOnce(&FreshMessage) -> T,
    ) -> Option<T> {
        let first = self
            .fresh
            .first()
            .filter(|first| (first.tag.0 ^ tag.0) & mask.0 == 0 && first.data.bytes().len() <= room)?;
        let taken = if self.unexpected.find(tag, mask).is_none() { take(first) } else { return None };
        self.fresh.drop_first();
        Some(taken)
    }

    /// Keeps the newest message if it is short. False if it needs [`Matching::keep`].
    #[inline(always)]
    pub fn keep_fresh(&mut self, tag: Tag, conn: ConnId, data: Bytes<'_>) -> bool {
        data.len() <= INLINE && self.fresh.add(tag, conn, data, || self.unexpected.next_ordinal())
    }

    /// Gives the fresh messages their places among [`Matching::messages`].
    #[inline(never)]
    pub fn index_fresh(&mut self) -> Result<()> {
        while let Some(&FreshMessage { tag, ordinal, conn, since, data }) = self.fresh.first() {
            self.unexpected.add_as(
                ordinal,
                tag,
                None,
                Arrived { conn, since, data: None, body: Body::Inline(data) },
            )?;
            self.fresh.drop_first();
        }
        Ok(())
    }

    /// Keeps the newest message, or with an `ordinal`, puts an earlier one back in its place.
    #[inline(always)]
    pub fn keep(
        &mut self,
        tag: Option<Tag>,
        ordinal: Option<Ordinal>,
        message: Arrived,
    ) -> Result<MessageId> {
        if !self.fresh.is_empty() {
            self.index_fresh()?;
        }
        if tag.is_none() {
            self.unexpected.reserve_untagged()?;
        }
        let send = message.body.send().map(|send| send_key(message.conn, send));
        let id = match ordinal {
            None => self.unexpected.add(tag.unwrap_or_default(), send, message),
            Some(ordinal) => self.unexpected.put_back(tag.unwrap_or_default(), ordinal, message),
        }?;
        if tag.is_none() {
            self.unexpected.make_untagged(id);
        }
        Ok(id)
    }

    /// The waiting message of a peer's send that is still open.
    pub fn find_by_send(&self, conn: ConnId, send: RequestId) -> Option<MessageId> {
        let is_it = |waiting: &Waiting<Arrived>| {
            (waiting.message.conn, waiting.message.body.send()) == (conn, Some(send))
        };
        self.unexpected.find_by_send(send_key(conn, send), is_it)
    }

    /// The ordinal of a message that has just arrived and will not wait.
    #[inline(always)]
    pub fn next_ordinal(&mut self) -> Ordinal {
        self.unexpected.next_ordinal()
    }

    #[inline(always)]
    pub fn messages(&self) -> &Unexpected<Arrived> {
        &self.unexpected
    }

    #[inline(always)]
    pub fn message_mut(&mut self, id: MessageId) -> Option<&mut Arrived> {
        self.unexpected.get_mut(id)
    }

    /// Keeps a message from every receive but one that names it.
    pub fn claim(&mut self, id: MessageId) {
        self.unexpected.claim(id);
    }

    #[inline(always)]
    pub fn remove(&mut self, id: MessageId) -> Option<Waiting<Arrived>> {
        self.unexpected.remove(id)
    }

    /// Frees what a flood has left behind, and if it `has_ended`, all that is not in use.
    pub fn trim(&mut self, has_ended: bool) {
        if has_ended {
            self.unexpected.trim_fully();
        }
        self.unexpected.trim();
        self.tagged.trim();
        self.untagged.trim();
    }
}
