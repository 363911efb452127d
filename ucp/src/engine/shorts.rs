//! The quick way in for short messages, of whichever kind came last: tagged or active.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;

use rucx_ucs::Result;
use rucx_uct::{Glance, Line, PeerToken, Short, Span};

use super::Core;
use super::active::is_short;
use super::buffer::Bytes;
use super::inbox::TURN;
use super::peer::{IfaceId, PeerId};
use super::types::{Tag, TagMask};
use super::wire::{AmLabel, Message, Word, violation};

/// Short messages are taken this many at a time.
const BATCH: usize = 16;
/// A message that these looks miss takes the slower way, through a progress call.
const ACTIVE_LOOKS: u8 = 8;

/// What the last short messages say about the next.
pub(super) struct Lookout {
    pub kind: u8,
    /// Where the answer to the last will be written, if one is likely.
    pub answer_line: Option<Line>,
    /// The interface of the last, and how many receives may look there before a progress call serves the others.
    iface: IfaceId,
    looks_left: u8,
}

impl Default for Lookout {
    fn default() -> Lookout {
        Lookout { kind: Message::eager_kind(), answer_line: None, iface: IfaceId(0), looks_left: 0 }
    }
}

/// What a receive found by looking in the transport itself.
pub(crate) enum Sighting {
    Received(Tag, usize),
    NothingYet,
    /// It has to be posted.
    Unclear,
}

impl Core {
    #[inline(always)]
    pub(super) fn receive_from(&mut self, iface: IfaceId) -> usize {
        let mut short = Short::default();
        match self.ifaces[iface.index()].glance(self.lookout.kind, &mut short) {
            Glance::Nothing => 0,
            Glance::Short if self.lookout.kind == Message::eager_kind() => self.receive_tagged(iface, &short),
            Glance::Short => self.receive_active(iface, &short),
            Glance::Unclear => self.receive_all(iface),
        }
    }

    #[inline(never)]
    fn receive_tagged(&mut self, iface: IfaceId, short: &Short) -> usize {
        (self.lookout.iface, self.lookout.looks_left) = (iface, u8::MAX);
        if !self.on_tagged(short.peer, short.word, short.data) || short.is_alone {
            self.lookout.answer_line = short.answer_line;
            return 1;
        }
        1 + self.receive_followers::<false>(iface, short.peer)
    }

    #[inline(never)]
    fn receive_active(&mut self, iface: IfaceId, short: &Short) -> usize {
        if !self.on_short_active(short.peer, short.word, short.data) || short.is_alone {
            self.lookout.answer_line = short.answer_line;
            return 1;
        }
        1 + self.receive_followers::<true>(iface, short.peer)
    }

    /// Takes the rest of a burst. While receives keep up with it, it takes no more than have been posted: the next
    /// receive finds its message in the transport, which spares buffering it.
    #[inline(never)]
    fn receive_followers<const ACTIVE: bool>(&mut self, iface: IfaceId, peer: PeerToken) -> usize {
        let (mut work, mut batch) = (0, [(0, Span::EMPTY); BATCH]);
        let kind = if ACTIVE { Message::active_kind() } else { Message::eager_kind() };
        loop {
            let room =
                if ACTIVE || !self.unexpected.is_empty() { BATCH } else { self.posted.len().min(BATCH) };
            if room == 0 {
                self.pulse.is_behind.store(true, Relaxed);
                return work;
            }
            let count = self.ifaces[iface.index()].take_followers(kind, &mut batch[..room]);
            work += count;
            let is_open = batch[..count].iter().all(|&(word, data)| match ACTIVE {
                true => self.on_short_active(peer, word, data),
                false => self.on_tagged(peer, word, data),
            });
            if !is_open || count < room || work >= TURN {
                return work;
            }
        }
    }

    #[inline(always)]
    fn on_tagged(&mut self, peer: PeerToken, word: u64, data: Span) -> bool {
        self.on_short(
            peer,
            data,
            #[inline(always)]
            |core, peer, data| core.on_eager(peer, Tag(word), None, data.len(), data),
        )
    }

    #[inline(always)]
    fn on_short_active(&mut self, peer: PeerToken, word: u64, data: Span) -> bool {
        self.on_short(
            peer,
            data,
            #[inline(always)]
            |core, peer, data| {
                let label = AmLabel::decode(word).ok_or_else(|| violation("a header is too long"))?;
                core.on_whole_active(peer, label, data.len(), data)
            },
        )
    }

    /// False if it has ended the connection.
    #[inline(always)]
    fn on_short(
        &mut self,
        peer: PeerToken,
        data: Span,
        handle: impl FnOnce(&mut Core, PeerId, Bytes<'_>) -> Result<()>,
    ) -> bool {
        // SAFETY: it stays readable until the next look or `close`, and neither comes before its last use.
        let (peer, data) = (PeerId(peer.0), unsafe { Bytes::new(data) });
        handle(self, peer, data).map_err(|error| self.fail_peer(peer, error)).is_ok()
    }

    /// Receives the next message of the transport, if no other receive or message comes before these two.
    ///
    /// # Safety
    /// `into` must be writable.
    #[inline(always)]
    pub(super) unsafe fn look_for(&mut self, tag: Tag, mask: TagMask, into: Span) -> Sighting {
        let mut short = Short::default();
        let is_first = self.lookout.looks_left > 0 && self.unexpected.is_empty() && self.posted.len() == 0;
        let seen = match is_first {
            true => self.ifaces[self.lookout.iface.index()].glance(Message::eager_kind(), &mut short),
            false => Glance::Unclear,
        };
        match seen {
            Glance::Short if (short.word ^ tag.0) & mask.0 == 0 && short.data.len() <= into.len() => {
                self.lookout.looks_left -= 1;
                let is_received = self.take_sighted(
                    &short,
                    #[inline(always)]
                    // SAFETY: the caller's promise, and `Bytes` are readable.
                    |data| _ = unsafe { into.copy_from(data.span()) },
                );
                if is_received {
                    short.answer_line.into_iter().for_each(Line::summon);
                    return Sighting::Received(Tag(short.word), short.data.len());
                }
            }
            Glance::Short => self.keep_sighted(&short),
            Glance::Nothing => {
                self.pulse.is_behind.store(false, Relaxed);
                return Sighting::NothingYet;
            }
            Glance::Unclear => {}
        }
        self.lookout.looks_left = 0;
        self.pulse.is_behind.store(false, Relaxed);
        Sighting::Unclear
    }

    /// Hands the transport's next message to `take`, if it is a short active one. No event may be waiting.
    #[inline(always)]
    pub(super) fn look_for_active(
        &mut self,
        short: &mut Short,
        take: impl FnOnce(AmLabel, Bytes<'_>),
    ) -> Option<AmLabel> {
        let iface = &mut self.ifaces[self.receiving.only_memory()?.index()];
        let mut glances = (0..ACTIVE_LOOKS).map(|_| iface.glance(Message::active_kind(), short));
        if glances.find(|seen| *seen != Glance::Nothing)? == Glance::Unclear {
            return None;
        }
        let Some(label) = AmLabel::decode(short.word).filter(|label| is_short(*label, short.data.len()))
        else {
            self.keep_sighted_active(short);
            return None;
        };
        let is_taken = self.take_sighted(
            short,
            #[inline(always)]
            |data| take(label, data),
        );
        is_taken.then_some(label)
    }

    /// Charges a message to its sender's credit, and hands it to `take` unbuffered. False if it has ended the connection.
    #[inline(always)]
    fn take_sighted(&mut self, short: &Short, take: impl FnOnce(Bytes<'_>)) -> bool {
        self.on_short(
            short.peer,
            short.data,
            #[inline(always)]
            |core, peer, data| {
                let is_low = core.admit(peer, data.len())?;
                take(data);
                is_low.then(|| core.top_up(peer));
                Ok(())
            },
        )
    }

    #[cold]
    #[inline(never)]
    fn keep_sighted_active(&mut self, short: &Short) {
        self.on_short_active(short.peer, short.word, short.data);
    }

    #[cold]
    #[inline(never)]
    fn keep_sighted(&mut self, short: &Short) {
        self.on_tagged(short.peer, short.word, short.data);
    }
}
