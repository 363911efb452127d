//! The state of each shm endpoint, and the table that holds them.

use rucx_ucs::Error;

use super::backoff::Backoff;
use super::heap::PeerHeap;
use super::hints::Streak;
use super::layout::PairSegment;
use super::receiver::Receiver;
use super::record::{MAX_IN_CELL, MAX_INLINE, inline_cells};
use super::sender::Sender;
use crate::types::{Endpoint, PeerToken};

/// How often a ring is looked at.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Attention {
    /// When its producer rings the doorbell.
    Quiet,
    /// In each poll until it is empty.
    Visited,
    /// In each poll. Only such a ring has runs.
    Polled,
    /// Never again, since its end has been reported.
    Closed,
}

pub(super) struct Connection {
    pub ep: Endpoint,
    pub sender: Sender,
    pub receiver: Receiver,
    pub their_heap: PeerHeap,
    pub streak: Streak,
    pub backoff: Backoff,
    pub attention: Attention,
    /// The receiver's count when the rings were last tended, and when we last slept or swept.
    pub tended_at: u64,
    pub swept_at: u64,
    /// Whether a send has found no room since we last slept.
    pub is_refused: bool,
    /// Whether it is in the queue of those that hold some of the pool.
    pub is_holder: bool,
    /// Why it will close once its ring is empty.
    pub ending: Option<Error>,
}

impl Connection {
    pub fn new(ep: Endpoint, sender: Sender, receiver: Receiver, their_heap: PeerHeap) -> Connection {
        Connection {
            ep,
            sender,
            receiver,
            their_heap,
            streak: Streak::default(),
            backoff: Backoff::default(),
            attention: Attention::Quiet,
            tended_at: 0,
            swept_at: 0,
            is_refused: false,
            is_holder: false,
            ending: None,
        }
    }

    #[inline(always)]
    pub fn is_dialogue(&self) -> bool {
        self.streak.is_dialogue(self.sender.next_cell())
    }

    /// Whether an idle poll should fetch lines for its next message.
    #[inline(always)]
    pub fn is_worth_warming(&self) -> bool {
        self.sender.has_cold_lines() && self.attention == Attention::Polled
    }

    /// Backs off, and then fetches all the lines of the next exchange at once, supposing that it is like the last, whose
    /// answer had `length` bytes. True if the answer has come.
    #[inline(always)]
    pub fn await_answer(&mut self, length: usize) -> bool {
        let Connection { backoff, sender, receiver, streak, .. } = self;
        let asked = streak.sent_since(sender.next_cell()).min(inline_cells(MAX_INLINE));
        // The later lines of a watched record travel only after its first, both ways.
        backoff.wait_and(if length > MAX_IN_CELL { 3 } else { 1 }, || {
            receiver.prefetch(inline_cells(length));
            // The peer has read our last record by now, and is backing off too.
            sender.prefetch(asked);
            !receiver.has_caught_up()
        })
    }

    /// Notes that the message just taken answered ours.
    #[inline(always)]
    pub fn note_answer(&mut self) {
        self.streak.restart(self.sender.next_cell(), self.receiver.count());
    }
}

/// What has an endpoint's number.
pub(super) enum Slot {
    /// With the pair's segment, if we made it.
    Offered(PeerToken, Option<PairSegment>),
    Connected,
    /// Closed here, but the peer has yet to read blocks of the pool.
    Unread(Box<Sender>),
}

/// The connected endpoints. Those that each poll looks at, the members of the round, come first.
#[derive(Default)]
pub(super) struct Connections {
    #[allow(clippy::vec_box, reason = "they change places, and finding one takes no multiplication")]
    all: Vec<Box<Connection>>,
    members: usize,
    /// For each endpoint, its index in `all`, or one that lies outside.
    places: Vec<usize>,
}

impl Connections {
    #[inline(always)]
    pub fn get(&self, ep: Endpoint) -> Option<&Connection> {
        Some(self.all.get(*self.places.get(ep.0 as usize)?)?)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, ep: Endpoint) -> Option<&mut Connection> {
        Some(self.all.get_mut(*self.places.get(ep.0 as usize)?)?)
    }

    /// One more than the highest endpoint number ever connected.
    pub fn bound(&self) -> u32 {
        self.places.len() as u32
    }

    pub fn members(&mut self) -> impl Iterator<Item = &mut Connection> {
        self.all.iter_mut().take(self.members).map(|connection| &mut **connection)
    }

    #[inline(always)]
    pub fn members_from(&mut self, index: usize) -> &mut [Box<Connection>] {
        self.all.get_mut(index..self.members).unwrap_or_default()
    }

    #[inline(always)]
    pub fn member(&mut self, index: usize) -> Option<&mut Connection> {
        if index < self.members { Some(self.all.get_mut(index)?) } else { None }
    }

    #[inline(always)]
    pub fn member_count(&self) -> usize {
        self.members
    }

    pub fn insert(&mut self, connection: Connection) {
        let number = connection.ep.0 as usize;
        self.places.resize(self.places.len().max(number + 1), usize::MAX);
        self.places[number] = self.all.len();
        self.all.push(Box::new(connection));
    }

    pub fn remove(&mut self, ep: Endpoint) -> Option<Connection> {
        self.get(ep)?;
        self.dismiss(ep);
        self.move_to(ep, self.all.len() - 1);
        self.places[ep.0 as usize] = usize::MAX;
        self.all.pop().map(|connection| *connection)
    }

    /// Makes `ep` a member, if it is quiet.
    pub fn visit(&mut self, ep: Endpoint) {
        if let Some(connection) = self.get_mut(ep).filter(|it| it.attention == Attention::Quiet) {
            connection.attention = Attention::Visited;
            self.move_to(ep, self.members);
            self.members += 1;
        }
    }

    /// Gives the place of `ep`, which is connected, to the last member, if it has one among them.
    pub fn dismiss(&mut self, ep: Endpoint) {
        if self.places[ep.0 as usize] < self.members {
            self.members -= 1;
            self.move_to(ep, self.members);
        }
    }

    fn move_to(&mut self, ep: Endpoint, place: usize) {
        let (ours, theirs) = (ep.0 as usize, self.all[place].ep.0 as usize);
        self.all.swap(self.places[ours], place);
        self.places.swap(ours, theirs);
    }
}
