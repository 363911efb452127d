//! A worker's receives and messages that wait for each other, tagged or not.

use rucx_ucs::clock::Stamp;
use rucx_ucs::{Result, Status};
use rucx_uct::Bytes;

use super::fresh::{Fresh, FreshMessage, Sought};
use super::message::{Arrived, Body, INLINE};
use super::posted::Posted;
use super::unexpected::{Unexpected, Waiting};
use crate::collections::{Map, mix, no_memory};
use crate::datatype::{Buffer, InlineBytes};
use crate::request::Requests;
use crate::types::{ConnId, Label, MessageId, Ordinal, RemoteData, RequestId, Tag, TagMask, UserData};

/// What a receive takes: tags that equal this one in the bits of the mask, or with `None`, no tag.
pub(crate) type Wanted = Option<(Tag, TagMask)>;

const ANY: (Tag, TagMask) = (Tag(0), TagMask::NONE);

/// The oldest message that fits a receive.
pub(crate) enum Oldest<T> {
    None,
    Indexed(MessageId),
    Taken(T),
}

#[derive(Default)]
pub(crate) struct Matching {
    tagged: Posted,
    untagged: Posted,
    unexpected: Unexpected<Arrived>,
    /// Newer than any of those.
    fresh: Fresh,
    remote_data: Map<MessageId, RemoteData>,
}

fn send_key(conn: ConnId, send: RequestId) -> u64 {
    mix(conn.0) ^ send.0
}

impl Matching {
    #[inline(always)]
    pub fn posted(&mut self, is_tagged: bool) -> &mut Posted {
        if is_tagged { &mut self.tagged } else { &mut self.untagged }
    }

    /// Posts a receive that no waiting message fits. It takes the buffer unless that fails.
    pub fn post(
        &mut self,
        wanted: Wanted,
        into: &mut Buffer,
        user_data: UserData,
        requests: &mut Requests,
    ) -> Result<RequestId> {
        let (posted, plain) = (self.posted(wanted.is_some()), into.plain().filter(|_| wanted.is_some()));
        posted.reserve(requests)?;
        let id = posted.add(wanted.unwrap_or(ANY), plain.unwrap_or_default(), user_data, requests);
        let id = id.ok_or(Status::NoMemory)?;
        if plain.is_none() {
            posted.open_last(requests);
            let receive = requests.get_mut(id).ok_or(Status::NoElem)?;
            (receive.end, receive.marks.is_untagged) = (into.len(), wanted.is_none());
            receive.buffer = std::mem::take(into);
        }
        Ok(id)
    }

    pub fn withdraw(&mut self, wanted: Wanted, id: RequestId, requests: &mut Requests) {
        self.posted(wanted.is_some()).remove(wanted.unwrap_or(ANY), id, requests);
    }

    /// Takes the oldest receive that a message with this tag fits.
    #[inline(always)]
    pub fn take_receive(&mut self, tag: Option<Tag>, requests: &mut Requests) -> Option<RequestId> {
        let posted = self.posted(tag.is_some());
        posted.find(tag.unwrap_or_default(), requests).map(|found| posted.take(found, requests))
    }

    /// See [`Posted::deliver`]. With `is_found`, the first receive is known to be the oldest that fits.
    #[inline(always)]
    pub fn deliver(&mut self, tag: Tag, data: Bytes<'_>, is_found: bool) -> bool {
        (is_found || self.tagged.is_first_oldest())
            && self.tagged.deliver(tag, data, || self.unexpected.next_ordinal())
    }

    /// At most how many receives have ended without becoming requests, and have yet to be taken.
    #[inline(always)]
    pub fn successes(&self) -> usize {
        self.tagged.successes()
    }

    /// Makes every receive that waits a request.
    pub fn open_all(&mut self, requests: &mut Requests) {
        self.tagged.open_all(requests);
    }

    /// Whether a receive is in a queue, to wait or to be taken.
    pub fn has_receives(&self) -> bool {
        !(self.tagged.is_idle() && self.untagged.is_idle())
    }

    /// False only if no tagged message waits.
    #[inline(always)]
    pub fn has_messages(&self) -> bool {
        !(self.unexpected.is_empty() & self.fresh.is_empty())
    }

    /// False only if no waiting message fits.
    #[inline(always)]
    pub fn may_have(&mut self, (tag, mask): (Tag, TagMask)) -> bool {
        self.has_messages() && (!self.fresh.is_empty() || self.unexpected.may_have(tag, mask))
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

    /// The same for a tagged receive. If it is a fresh one of at most `room` bytes, `take` has it instead.
    #[inline(always)]
    pub fn find_or_take<T>(
        &mut self,
        (tag, mask): (Tag, TagMask),
        room: usize,
        take: impl FnOnce(Tag, &FreshMessage) -> T,
    ) -> Result<Oldest<T>> {
        if let Some(id) = self.unexpected.find(tag, mask) {
            return Ok(Oldest::Indexed(id));
        }
        match self.fresh.find((tag, mask)) {
            Sought::Absent => return Ok(Oldest::None),
            Sought::At(position) => {
                if let Some((tag, message)) =
                    self.fresh.get(position).filter(|(_, it)| it.data.bytes().len() <= room)
                {
                    let taken = take(tag, message);
                    self.fresh.remove(position);
                    return Ok(Oldest::Taken(taken));
                }
            }
            Sought::TooFar => {}
        }
        Ok(self.find(Some((tag, mask)))?.map_or(Oldest::None, Oldest::Indexed))
    }

    /// Keeps the newest message, of `len` bytes, if it is short and there is room. The caller must give it its bytes.
    #[inline(always)]
    pub fn keep_fresh(&mut self, tag: Tag, conn: ConnId, len: usize) -> Option<&mut InlineBytes<INLINE>> {
        let message = if len <= INLINE { self.fresh.add(tag)? } else { return None };
        (message.conn, message.ordinal) = (conn, self.unexpected.next_ordinal());
        message.since = Stamp::now();
        Some(&mut message.data)
    }

    pub fn reserve_fresh(&mut self) {
        self.fresh.reserve();
    }

    /// Gives the fresh messages their places among [`Matching::messages`].
    #[inline(never)]
    pub fn index_fresh(&mut self) -> Result<()> {
        while let Some(first) = self.fresh.first()
            && let Some((tag, &FreshMessage { ordinal, conn, since, ref data, .. })) = self.fresh.get(first)
        {
            // Its bytes go straight to their place, for the same reason as in `Fresh::add`.
            let empty = || Arrived { conn, since, has_data: false, body: Body::Inline(InlineBytes::NONE) };
            if let Body::Inline(bytes) = &mut self.unexpected.add_as(ordinal, tag, None, empty)?.1.body {
                bytes.fill(data.bytes());
            }
            self.fresh.remove(first);
        }
        Ok(())
    }

    /// Keeps the newest message, or with an `ordinal`, puts an earlier one back in its place.
    #[inline(always)]
    pub fn keep(
        &mut self,
        Label { tag, data }: Label,
        ordinal: Option<Ordinal>,
        conn: ConnId,
        body: Body,
    ) -> Result<MessageId> {
        let message = Arrived { conn, since: Stamp::now(), has_data: data.is_some(), body };
        if message.has_data {
            self.remote_data.try_reserve(1).map_err(no_memory)?;
        }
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
        if let Some(data) = data {
            self.remote_data.insert(id, data);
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
        let waiting = self.unexpected.remove(id)?;
        if waiting.message.has_data {
            self.remote_data.remove(&id);
        }
        Some(waiting)
    }

    /// The same for one that has no remote data, and is of no more use.
    #[inline(always)]
    pub fn discard(&mut self, id: MessageId) {
        self.unexpected.discard(id);
    }

    /// What the sender of a waiting message put in its label.
    pub fn remote_data(&self, id: MessageId) -> Option<RemoteData> {
        self.remote_data.get(&id).copied()
    }

    /// Frees what a flood has left behind, and if it `has_ended`, all that is not in use.
    pub fn trim(&mut self, has_ended: bool, requests: &mut Requests) {
        if has_ended {
            self.unexpected.trim_fully();
            self.remote_data.shrink_to_fit();
            if self.fresh.is_empty() {
                self.fresh = Fresh::default();
            }
        }
        self.unexpected.trim();
        let are_gone = requests.trim(has_ended, self.has_receives());
        self.tagged.trim(are_gone);
        self.untagged.trim(are_gone);
    }
}
