//! Choosing which rings to look at, and looking.
//!
//! A few busy rings are polled. The others are visited when their producers ring the doorbell, so
//! idle peers cost nothing.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use rucx_ucs::{Error, Result, Status};

use super::connection::{Attention, Connection, Connections};
use super::doorbell;
use super::hints::hang_back;
use super::layout::WorkerSegment;
use super::record::{MAX_IN_CELL, MAX_INLINE};
use super::ring::Miss;
use super::second_look::SecondLook;
use super::staging::Pool;
use crate::sys::Registrar;
use crate::types::{Endpoint, Packet, Polled};

/// An idle poll looks at each of these rings. So many take about as long as the one trip between the cores that the
/// doorbell would cost a message.
const MAX_POLLED: usize = 16;
/// A ring is polled once it has had this many records since we last slept or swept.
const BUSY_RECORDS: u64 = 8;
/// A reply should not wait for the release of what it answers. So every so many polls, the rings that have had no record
/// since the last time are released.
const TEND_POLLS: u32 = 64;
/// Every so many of those times, rings that have gone quiet stop being polled.
const SWEEP_TENDINGS: u32 = (1 << 18) / TEND_POLLS;

/// Stands for the member to look at next when the poll is over.
const LAST: usize = usize::MAX;
const ONE: Polled = Polled { count: 1, has_more: false };

/// Which member a message came from, and how many bytes it had.
#[derive(Clone, Copy)]
struct Answer {
    member: usize,
    length: usize,
}

/// The rings that each poll looks at.
pub(super) struct Round {
    pub connections: Connections,
    pub ours: WorkerSegment,
    pub pool: Pool,
    /// The member that the next poll starts with, since the last was full before its turn.
    first: usize,
    /// How many polls may pass before one does its upkeep.
    countdown: u32,
    /// How many more polls it is, after those, until the rings are tended.
    until_tending: u32,
    tendings: u32,
    /// Whether the last poll gave a packet.
    was_busy: bool,
    owes_hanging_back: bool,
    /// The member that has last sent a short answer, until a reply to that has been prepared for.
    answered: Option<usize>,
    /// The answer that the last poll gave, if the next may back off for another.
    last_answer: Option<Answer>,
    /// How many members are [`Attention::Polled`].
    polled: usize,
    second_look: SecondLook,
    events: Registrar,
}

impl Round {
    pub fn new(ours: WorkerSegment, pool: Pool, events: Registrar) -> Result<Round> {
        Ok(Round {
            connections: Connections::default(),
            ours,
            pool,
            first: 0,
            countdown: 0,
            until_tending: 0,
            tendings: 0,
            was_busy: false,
            owes_hanging_back: false,
            answered: None,
            last_answer: None,
            polled: 0,
            second_look: SecondLook::new(&events)?,
            events,
        })
    }

    /// See `Am::poll`.
    #[inline(always)]
    pub fn poll(&mut self, out: &mut [Packet]) -> Polled {
        if self.countdown > 0 {
            self.countdown -= 1;
            if !self.ours.doorbell().has_rung() {
                return self.take_first(out);
            }
        }
        self.poll_after_upkeep(out)
    }

    /// Looks for the first message. It ends the poll if that finds none, or a short one that is alone, so that a
    /// spinning worker saves hardly a register.
    #[inline(always)]
    fn take_first(&mut self, out: &mut [Packet]) -> Polled {
        let mut index = self.first;
        while let (Some(connection), Some(packet)) = (self.connections.member(index), out.first_mut()) {
            match connection.receiver.take_short(packet) {
                Err(Miss::Empty) => index += 1,
                Err(Miss::OutOfRun) => return self.take_other(out, index),
                Ok(()) if connection.is_dialogue() => {
                    connection.note_answer();
                    self.answered = Some(index);
                    if connection.backoff.is_wanted() {
                        self.expect_another(Answer { member: index, length: MAX_IN_CELL });
                    }
                    // If the last poll found nothing, the other rings were empty a moment ago.
                    let was_busy = std::mem::replace(&mut self.was_busy, true);
                    return if was_busy && self.connections.member_count() > 1 {
                        self.take_rest(out, index + 1, 1, false)
                    } else {
                        ONE
                    };
                }
                Ok(()) if connection.receiver.has_caught_up() => {
                    self.was_busy = true;
                    let is_only = self.connections.member_count() == 1;
                    return if is_only { ONE } else { self.take_rest(out, index + 1, 1, false) };
                }
                Ok(()) => return self.take_followers(out, index),
            }
        }
        if self.was_busy { self.catch_up(out) } else { Polled::NOTHING }
    }

    /// Goes on with a poll whose first packet has come from the member at `index`.
    #[inline(never)]
    fn take_followers(&mut self, out: &mut [Packet], index: usize) -> Polled {
        let (Some(connection), [_, room @ ..]) = (self.connections.member(index), &mut *out) else {
            return ONE;
        };
        let (taken, miss) = connection.receiver.take_shorts(room);
        self.take_rest(out, index + 1, 1 + taken, miss == Some(Miss::OutOfRun))
    }

    /// Goes on with a poll that has no packet yet, and has found no short message at `index`.
    #[inline(never)]
    fn take_other(&mut self, out: &mut [Packet], index: usize) -> Polled {
        match self.take_any(out, index) {
            (polled, LAST) => {
                self.was_busy = true;
                polled
            }
            (polled, next) => self.take_rest(out, next, polled.count, polled.has_more),
        }
    }

    /// Goes on with a poll that has `count` packets, from the member at `index`.
    #[inline(never)]
    fn take_rest(
        &mut self,
        out: &mut [Packet],
        mut index: usize,
        mut count: usize,
        mut has_more: bool,
    ) -> Polled {
        loop {
            let (members, room) = (self.connections.members_from(index), &mut out[count..]);
            let (looked_at, taken, stop) = take_lone(members, room);
            (index, count) = (index + looked_at, count + taken);
            let Some(connection) = self.connections.member(index) else { break };
            if count == out.len() {
                (self.first, self.was_busy) = (index, true);
                return Polled { count, has_more: true };
            }
            if stop == Stop::Followed {
                let (taken, miss) = connection.receiver.take_shorts(&mut out[count..]);
                (index, count, has_more) =
                    (index + 1, count + taken, has_more | (miss == Some(Miss::OutOfRun)));
            } else {
                let (polled, next) = self.take_any(&mut out[count..], index);
                (index, count, has_more) = (next, count + polled.count, has_more | polled.has_more);
            }
        }
        if count == 0 {
            return if self.was_busy { self.catch_up(out) } else { Polled::NOTHING };
        }
        self.was_busy = true;
        Polled { count, has_more: has_more | (std::mem::take(&mut self.first) > 0) | (count == out.len()) }
    }

    /// Takes whatever the member at `index` has, which has given nothing in this poll. `out` is not empty. Also says
    /// which member to look at next.
    #[inline(always)]
    fn take_any(&mut self, out: &mut [Packet], index: usize) -> (Polled, usize) {
        let Some(connection) = self.connections.member(index) else { return (Polled::NOTHING, index) };
        let (ep, is_alone, is_polled) =
            (connection.ep, connection.is_dialogue(), connection.attention == Attention::Polled);
        let (receiver, room) = (&mut connection.receiver, if is_alone { &mut out[..1] } else { &mut *out });
        if receiver.is_release_due() {
            receiver.release();
        }
        let count = if receiver.has_record() { receiver.take_any(room, !is_alone) } else { 0 };
        if receiver.is_corrupt() || count == 0 && !is_polled {
            // A corrupt record has left its place free.
            let count = count + usize::from(self.end_visit(ep, &mut out[count]));
            return (Polled { count, has_more: false }, index);
        }
        if is_polled {
            receiver.open_run();
        }
        // A visit ends, and its records are released, only when a poll finds none.
        let has_more = count > 0
            && (receiver.is_owed() || !is_alone && (receiver.is_release_due() || !is_polled && count > 1));
        if count > 0 && is_alone {
            connection.note_answer();
            // A longer reply takes so long to write that the peer would have the line back first.
            self.answered = (out[0].total <= MAX_IN_CELL).then_some(index);
            if is_polled && !has_more && out[0].total <= MAX_INLINE && connection.backoff.is_wanted() {
                self.expect_another(Answer { member: index, length: out[0].total });
            }
        }
        if !is_polled {
            self.start_polling(ep);
        }
        let is_last = count > 0 && is_alone && !has_more && !self.was_busy;
        (Polled { count, has_more }, if is_last { LAST } else { index + 1 })
    }

    /// Ends the first poll that has found nothing.
    #[inline(never)]
    fn catch_up(&mut self, out: &mut [Packet]) -> Polled {
        if std::mem::take(&mut self.first) > 0 {
            return self.take_rest(out, 0, 0, false);
        }
        self.was_busy = false;
        let mut may_warm = false;
        for connection in self.connections.members() {
            may_warm |= connection.is_worth_warming();
            self.owes_hanging_back |=
                connection.streak.catch_up(connection.sender.next_cell(), connection.receiver.count());
        }
        if self.owes_hanging_back | may_warm {
            self.stir();
        }
        Polled::NOTHING
    }

    #[inline(never)]
    fn poll_after_upkeep(&mut self, out: &mut [Packet]) -> Polled {
        if self.ours.doorbell().has_rung() {
            let bound = self.connections.bound();
            self.ours.doorbell().answer(|bit| {
                (bit..bound)
                    .step_by(doorbell::BITS as usize)
                    .for_each(|number| self.connections.visit(Endpoint(number)));
            });
        }
        self.until_tending += std::mem::take(&mut self.countdown);
        if self.until_tending == 0 {
            self.tend();
        }
        self.until_tending -= 1;
        // With something to take, the fetches would only be in its way.
        let is_idle = !self.was_busy && !self.connections.members().any(|it| it.receiver.has_record());
        let mut is_warming = false;
        for connection in self.connections.members().filter(|it| is_idle && it.is_worth_warming()) {
            connection.sender.warm(&mut self.pool, self.ours.pool());
            is_warming = true;
        }
        if !is_warming {
            self.countdown = std::mem::take(&mut self.until_tending);
        }
        if std::mem::take(&mut self.owes_hanging_back)
            && self.connections.members().any(|it| !it.is_dialogue())
        {
            hang_back();
        }
        if let Some(answer) = self.last_answer.take() {
            self.back_off(answer);
        }
        self.take_first(out)
    }

    #[inline(always)]
    fn expect_another(&mut self, answer: Answer) {
        self.last_answer = Some(answer);
        self.stir();
    }

    /// Waits for the next answer of the same member, if that has been sent something and no other has anything for us.
    #[inline(always)]
    fn back_off(&mut self, Answer { member, length }: Answer) {
        let members = self.connections.members_from(0);
        // One that is only being visited may have its end to report.
        let has_nothing = |it: &Connection| it.attention == Attention::Polled && it.receiver.has_caught_up();
        let is_quiet = members.iter().enumerate().all(|(at, it)| at == member || has_nothing(it));
        let Some(connection) = members.get_mut(member) else { return };
        if !(is_quiet && connection.is_dialogue() && self.first == 0) {
            connection.backoff.pass();
        } else if connection.await_answer(length) {
            self.was_busy = false;
        }
    }

    fn tend(&mut self) {
        for connection in self.connections.members() {
            let count = connection.receiver.count();
            if std::mem::replace(&mut connection.tended_at, count) == count
                && connection.receiver.has_unreleased()
            {
                connection.receiver.release();
            }
        }
        (self.until_tending, self.tendings) = (TEND_POLLS, (self.tendings + 1) % SWEEP_TENDINGS);
        if self.tendings == 0 && self.polled > 1 {
            self.stop_polling(|connection| connection.receiver.count() == connection.swept_at);
        }
    }

    /// Has a ring that is being visited polled from now on, if it is busy and few are.
    #[inline(never)]
    fn start_polling(&mut self, ep: Endpoint) {
        let is_busy =
            |it: &&mut Connection| it.receiver.count() - it.swept_at >= BUSY_RECORDS && it.ending.is_none();
        if let Some(connection) =
            self.connections.get_mut(ep).filter(is_busy).filter(|_| self.polled < MAX_POLLED)
        {
            connection.receiver.channel.flags().polled.store(1, Relaxed);
            connection.attention = Attention::Polled;
            self.polled += 1;
        }
    }

    /// Takes a ring that is empty or corrupt out of the round. True if that reports its end in `packet`.
    #[inline(never)]
    fn end_visit(&mut self, ep: Endpoint, packet: &mut Packet) -> bool {
        if self.connections.get(ep).is_some_and(|connection| connection.receiver.is_corrupt()) {
            self.end(ep, Status::Io.because("the peer has corrupted the shared ring"));
        }
        self.connections.dismiss(ep);
        let Some(connection) = self.connections.get_mut(ep) else { return false };
        if connection.ending.is_some() {
            connection.attention = Attention::Closed;
            packet.set_closed(connection.receiver.peer, connection.ending.clone());
        } else {
            connection.attention = Attention::Quiet;
        }
        // The batch may hold parts of a ring that then turned out corrupt.
        if !connection.receiver.is_corrupt() {
            connection.receiver.release();
        }
        connection.attention == Attention::Closed
    }

    /// Starts taking back the line of the reply. Any sooner, and the peer, which is watching that, would have it again
    /// before the reply is written.
    #[inline(always)]
    pub fn expect_reply(&mut self) {
        if let Some(connection) = self.answered.take().and_then(|index| self.connections.member(index)) {
            connection.sender.prefetch(1);
        }
    }

    /// Has the next poll do its upkeep.
    #[inline(always)]
    pub fn stir(&mut self) {
        self.until_tending += std::mem::take(&mut self.countdown);
    }

    pub fn remove(&mut self, ep: Endpoint) -> Option<Connection> {
        let connection = self.connections.remove(ep)?;
        self.polled -= usize::from(connection.attention == Attention::Polled);
        self.first = 0;
        Some(connection)
    }

    /// Has `ep` report `error` once its ring is empty.
    #[cold]
    pub fn end(&mut self, ep: Endpoint, error: Error) {
        self.connections.visit(ep);
        let Some(connection) = self.connections.get_mut(ep).filter(|it| it.attention != Attention::Closed)
        else {
            return;
        };
        self.events.remove(&*connection.sender.control);
        self.polled -= usize::from(connection.attention == Attention::Polled);
        connection.sender.stop();
        connection.receiver.end_run();
        (connection.attention, connection.ending) = (Attention::Visited, Some(error));
    }

    pub fn take_second_look(&mut self) {
        self.second_look.take_due().for_each(|ep| self.connections.visit(ep));
    }

    /// Hands the polled rings that `is_quiet` picks back to the doorbell, after one more visit.
    #[cold]
    fn stop_polling(&mut self, is_quiet: impl Fn(&Connection) -> bool) {
        let before = self.polled;
        for connection in self.connections.members() {
            if connection.attention == Attention::Polled && is_quiet(connection) {
                connection.receiver.channel.flags().polled.store(0, Relaxed);
                connection.receiver.end_run();
                connection.attention = Attention::Visited;
                self.polled -= 1;
                self.second_look.owe(connection.ep);
            }
            connection.swept_at = connection.receiver.count();
        }
        if self.polled < before {
            // The flags are cleared for all to see before the delay starts.
            fence(SeqCst);
            self.second_look.schedule().iter().for_each(|ep| self.connections.visit(*ep));
        }
    }

    /// Leaves every ring to the doorbell, and releases what has been taken. False if one has something to report.
    pub fn rest(&mut self) -> bool {
        self.stop_polling(|_| true);
        let mut index = 0;
        while let Some(connection) = self.connections.member(index) {
            connection.receiver.release();
            if connection.receiver.has_record() || connection.ending.is_some() {
                index += 1;
            } else {
                connection.attention = Attention::Quiet;
                let ep = connection.ep;
                self.connections.dismiss(ep);
            }
        }
        (self.first, self.owes_hanging_back) = (0, false);
        index == 0
    }
}

/// Why [`take_lone`] has stopped at a member.
#[derive(PartialEq)]
enum Stop {
    /// It has given a message, and has more.
    Followed,
    Other,
}

/// Goes through `members` for as long as each has nothing, or one short message. Says how many it has done with, and
/// how many packets it has filled.
#[inline(never)]
fn take_lone(members: &mut [Box<Connection>], out: &mut [Packet]) -> (usize, usize, Stop) {
    let (total, room) = (members.len(), out.len());
    let (mut members, mut out) = (members, out);
    let stop = loop {
        let ([connection, ..], [packet, ..]) = (&mut *members, &mut *out) else { break Stop::Other };
        let connection = &mut **connection;
        match connection.receiver.take_short(packet) {
            Err(Miss::Empty) => {}
            Err(Miss::OutOfRun) => break Stop::Other,
            Ok(()) => {
                out = &mut out[1..];
                if connection.is_dialogue() {
                    connection.note_answer();
                } else if !connection.receiver.has_caught_up() {
                    break Stop::Followed;
                }
            }
        }
        members = &mut members[1..];
    };
    (total - members.len(), room - out.len(), stop)
}
