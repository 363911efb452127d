//! Choosing which rings to look at, and looking.
//!
//! A few busy rings are polled. The others are visited when their producers ring the doorbell, so
//! idle peers cost nothing.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use rucx_ucs::{Error, Result, Status};

use super::connection::{Attention, Connection, Connections, Tick};
use super::doorbell;
use super::layout::WorkerSegment;
use super::record::MAX_IN_CELL;
use super::second_look::SecondLook;
use super::staging::Pool;
use crate::sys::Registrar;
use crate::types::{Endpoint, Packet, Polled};

const MAX_POLLED: usize = 16;
/// A ring is polled once it has had this many records since we last slept or swept.
const BUSY_RECORDS: usize = 8;
/// Every so many polls, rings that have gone quiet stop being polled.
const SWEEP_POLLS: u64 = 1 << 18;
/// A reply should not wait for the release of what it answers. That is left until the ring has been empty for so many polls.
const QUIET_POLLS: u64 = 64;

/// The rings that each poll looks at.
pub(super) struct Round {
    pub connections: Connections,
    pub ours: WorkerSegment,
    pub pool: Pool,
    members: Vec<Endpoint>,
    now: Tick,
    /// Until then, a poll that finds no record and no doorbell has nothing to do. It is `HEARD` after one that gave packets.
    calm_until: Tick,
    sweep_at: Tick,
    /// How many members are [`Attention::Polled`].
    polled: usize,
    /// A streaming peer that the last poll caught up with.
    caught_up_with: Option<Endpoint>,
    second_look: SecondLook,
    events: Registrar,
}

impl Round {
    pub fn new(ours: WorkerSegment, pool: Pool, events: Registrar) -> Result<Round> {
        Ok(Round {
            connections: Connections::default(),
            ours,
            pool,
            members: Vec::new(),
            now: Tick::AT_ONCE,
            calm_until: Tick::AT_ONCE,
            sweep_at: Tick(SWEEP_POLLS),
            polled: 0,
            caught_up_with: None,
            second_look: SecondLook::new(&events)?,
            events,
        })
    }

    /// See `Am::poll`. What a spinning worker mostly finds, which is nothing, is told without saving a register.
    #[inline(always)]
    pub fn poll(&mut self, out: &mut [Packet]) -> Polled {
        self.now.0 += 1;
        let is_empty = |ep: &Endpoint| self.connections.get(*ep).is_none_or(|it| !it.receiver.has_record());
        if self.now < self.calm_until && !self.ours.doorbell().has_rung() && self.members.iter().all(is_empty)
        {
            return Polled::NOTHING;
        }
        self.look(out)
    }

    #[inline(never)]
    fn look(&mut self, out: &mut [Packet]) -> Polled {
        let was_idle = self.calm_until != Tick::HEARD;
        if self.ours.doorbell().has_rung() || self.caught_up_with.is_some() || self.now >= self.sweep_at {
            self.prepare();
        }
        let (mut index, mut count, mut has_more) = (0, 0, false);
        self.calm_until = self.sweep_at;
        while let Some(&ep) = self.members.get(index) {
            let Some(room @ [_, ..]) = out.get_mut(count..) else { break };
            index += 1;
            let Some(connection) = self.connections.get_mut(ep) else { continue };
            if connection.receiver.is_release_due() {
                connection.receiver.release();
            }
            if !connection.receiver.has_record() {
                if self.now < connection.tend_at {
                    self.calm_until = self.calm_until.min(connection.tend_at);
                } else if let Some(closings) = self.tend(index - 1, &mut room[0]) {
                    (index, count) = (index - 1, count + closings);
                }
                continue;
            }
            let had_caught_up = std::mem::replace(&mut connection.tend_at, Tick::HEARD) != Tick::HEARD;
            let is_alone = connection.streak.begin_batch(connection.sender.next_cell(), had_caught_up);
            let room = if is_alone { &mut room[..1] } else { room };
            let mut taken = connection.receiver.take_run(room);
            let mut is_unusual = connection.attention != Attention::Polled;
            if taken == 0 || taken < room.len() && connection.receiver.has_record() {
                taken += connection.receiver.take_any(&mut room[taken..]);
                is_unusual |= connection.receiver.is_corrupt();
                has_more |= connection.receiver.is_owed();
            }
            connection.streak.lengthen(taken);
            count += taken;
            if !is_alone {
                has_more |= connection.receiver.is_release_due() || is_unusual;
            } else if connection.streak.is_dialogue() && room[0].total <= MAX_IN_CELL {
                // A longer answer takes so long to write that the peer would have the line back first.
                connection.sender.prefetch_next();
            }
            if is_unusual && self.note_visit(index - 1, taken, out.get_mut(count)) {
                (count, has_more) = (count + 1, true);
                break;
            }
            if is_alone && was_idle {
                // The other rings were empty a moment ago.
                break;
            }
        }
        if count > 0 {
            (self.calm_until, self.caught_up_with) = (Tick::HEARD, None);
        }
        if count == out.len() {
            self.pass_turn(index);
            has_more = true;
        }
        Polled { count, has_more }
    }

    /// Puts the rings from `index` on, which a full batch has left out, first in the next poll.
    #[inline(always)]
    fn pass_turn(&mut self, index: usize) {
        self.calm_until = Tick::HEARD;
        if index < self.members.len() {
            rotate(&mut self.members, index);
        }
    }

    #[inline(never)]
    fn prepare(&mut self) {
        if self.ours.doorbell().has_rung() {
            let Round { ours, connections, members, .. } = self;
            let bound = connections.0.bound();
            ours.doorbell().answer(|bit| {
                for number in (bit..bound).step_by(doorbell::BITS as usize) {
                    visit(connections, members, Endpoint(number));
                }
            });
        }
        if let Some(connection) = self.caught_up_with.take().and_then(|ep| self.connections.get_mut(ep))
            && connection.is_streaming_in()
        {
            connection.streak.hang_back();
        }
        if self.now >= self.sweep_at {
            let last =
                Tick(std::mem::replace(&mut self.sweep_at, Tick(self.now.0 + SWEEP_POLLS)).0 - SWEEP_POLLS);
            if self.polled > 1 {
                self.stop_polling(|connection| {
                    connection.tend_at != Tick::HEARD && connection.quiet_since <= last
                });
            }
        }
    }

    /// Does what is due for an empty ring. If that takes it out of the round, it says whether (1) or not (0) it has
    /// reported its end in `packet`.
    #[inline(never)]
    fn tend(&mut self, index: usize, packet: &mut Packet) -> Option<usize> {
        let (ep, now) = (self.members[index], self.now);
        let connection = self.connections.get_mut(ep)?;
        let has_just_caught_up = connection.tend_at == Tick::HEARD;
        if has_just_caught_up {
            connection.quiet_since = now;
        }
        if connection.attention == Attention::Visited {
            connection.receiver.release();
            connection.tend_at = Tick::AT_ONCE;
            connection.attention = Attention::Quiet;
            if connection.ending.is_some() {
                connection.attention = Attention::Closed;
                packet.set_closed(connection.receiver.peer, connection.ending.clone());
            }
            self.members.swap_remove(index);
            return Some(usize::from(connection.attention == Attention::Closed));
        }
        let release_at = Tick(connection.quiet_since.0 + QUIET_POLLS);
        if now >= release_at {
            connection.receiver.release();
        }
        connection.tend_at = if connection.receiver.has_unreleased() { release_at } else { Tick::NEVER };
        if connection.sender.has_cold_lines() {
            connection.sender.warm(&mut self.pool, self.ours.pool());
            connection.tend_at = Tick::AT_ONCE;
        }
        if has_just_caught_up && connection.is_streaming_in() {
            (self.caught_up_with, self.calm_until) = (Some(ep), Tick::AT_ONCE);
        }
        self.calm_until = self.calm_until.min(connection.tend_at);
        None
    }

    /// Follows up on records taken from a ring that is not polled, or is corrupt. True if it has taken the ring out of
    /// the round, and reported its end in `packet`.
    #[inline(never)]
    fn note_visit(&mut self, index: usize, taken: usize, packet: Option<&mut Packet>) -> bool {
        let ep = self.members[index];
        // The record that failed has left its place free.
        if let Some(packet) =
            packet.filter(|_| self.connections.get(ep).is_some_and(|it| it.receiver.is_corrupt()))
        {
            self.end(ep, Status::Io.because("the peer has corrupted the shared ring"));
            self.members.swap_remove(index);
            let Some(connection) = self.connections.get_mut(ep) else { return false };
            connection.attention = Attention::Closed;
            packet.set_closed(connection.receiver.peer, connection.ending.clone());
            return true;
        }
        let Some(connection) = self.connections.get_mut(ep) else { return false };
        // The ring may have held nothing but the end of a lap. Its visit must still end.
        self.calm_until = Tick::AT_ONCE;
        connection.recent_records = connection.recent_records.saturating_add(taken);
        if connection.recent_records >= BUSY_RECORDS
            && connection.ending.is_none()
            && self.polled < MAX_POLLED
        {
            connection.receiver.channel.flags().polled.store(1, Relaxed);
            connection.attention = Attention::Polled;
            self.polled += 1;
        }
        false
    }

    /// Has the next poll look at `ep`'s ring.
    pub fn visit(&mut self, ep: Endpoint) {
        visit(&mut self.connections, &mut self.members, ep);
        self.stir();
    }

    /// Has the next poll tend the rings that ask for it.
    #[inline(always)]
    pub fn stir(&mut self) {
        self.calm_until = self.calm_until.min(Tick::AT_ONCE);
    }

    /// Forgets a connection that has been taken out of the table.
    pub fn forget(&mut self, ep: Endpoint, connection: &Connection) {
        self.polled -= usize::from(connection.attention == Attention::Polled);
        self.members.retain(|other| *other != ep);
    }

    /// Has `ep` report `error` once its ring is empty.
    #[cold]
    pub fn end(&mut self, ep: Endpoint, error: Error) {
        self.visit(ep);
        let Some(connection) = self.connections.get_mut(ep).filter(|it| it.attention != Attention::Closed)
        else {
            return;
        };
        self.events.remove(&*connection.sender.control);
        self.polled -= usize::from(connection.attention == Attention::Polled);
        connection.sender.stop();
        (connection.attention, connection.ending) = (Attention::Visited, Some(error));
        connection.tend_at = connection.tend_at.min(Tick::AT_ONCE);
    }

    pub fn take_second_look(&mut self) {
        self.second_look.take_due().for_each(|ep| visit(&mut self.connections, &mut self.members, ep));
        self.stir();
    }

    /// Hands the polled rings that `is_quiet` picks back to the doorbell, after one more visit.
    #[cold]
    fn stop_polling(&mut self, is_quiet: impl Fn(&Connection) -> bool) {
        let before = self.polled;
        for &ep in &self.members {
            let Some(connection) = self.connections.get_mut(ep) else { continue };
            if connection.attention == Attention::Polled && is_quiet(connection) {
                connection.receiver.channel.flags().polled.store(0, Relaxed);
                connection.attention = Attention::Visited;
                connection.tend_at = connection.tend_at.min(Tick::AT_ONCE);
                self.polled -= 1;
                self.second_look.owe(ep);
            }
            connection.recent_records = 0;
        }
        if self.polled < before {
            // The flags are cleared for all to see before the delay starts.
            fence(SeqCst);
            for &ep in self.second_look.schedule() {
                visit(&mut self.connections, &mut self.members, ep);
            }
        }
    }

    /// Leaves every ring to the doorbell, and releases what has been taken. False if one has something to report.
    pub fn rest(&mut self) -> bool {
        self.stop_polling(|_| true);
        self.members.retain(|&ep| {
            let Some(connection) = self.connections.get_mut(ep) else { return false };
            connection.receiver.release();
            let is_due = connection.receiver.has_record() || connection.ending.is_some();
            if !is_due {
                (connection.attention, connection.tend_at) = (Attention::Quiet, Tick::AT_ONCE);
            }
            is_due
        });
        (self.calm_until, self.caught_up_with) = (Tick::AT_ONCE, None);
        self.members.is_empty()
    }
}

fn visit(connections: &mut Connections, members: &mut Vec<Endpoint>, ep: Endpoint) {
    if let Some(connection) = connections.get_mut(ep).filter(|it| it.attention == Attention::Quiet) {
        (connection.attention, connection.tend_at) = (Attention::Visited, Tick::AT_ONCE);
        members.push(ep);
    }
}

#[inline(never)]
fn rotate(members: &mut [Endpoint], first: usize) {
    members.rotate_left(first);
}
