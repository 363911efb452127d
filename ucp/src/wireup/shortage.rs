//! Making room for new connections in a process that is short of descriptors, by giving up the idlest.
//!
//! No message pays for a note of its time. Instead each look compares a connection's counts with those of the last, and
//! moves one that has been used to the end of the line.

use std::time::{Duration, Instant};

use super::descriptors::count_free;
use super::handshakes::Handshakes;
use crate::conn::Cx;
use crate::conn::suspend::{self, Use};
use crate::types::ConnId;

/// Idle connections are given up until so many descriptors are free.
const RESERVE: usize = 32;
/// A dial leaves so many for the peers that dial us, or two workers could each wait for the other to accept.
const FOR_CALLERS: usize = 12;
/// How long a connection must have been unused; and how long one is left alone whose peer has refused. A peer that
/// takes as long to answer may be stopped, so nothing is expected of it.
const IDLE: Duration = Duration::from_millis(20);
const AFTER_REFUSAL: Duration = Duration::from_millis(200);
/// The least time between two looks that find no room, and between two that new connections prompt.
const BETWEEN_LOOKS: Duration = Duration::from_millis(5);
const BETWEEN_SURVEYS: Duration = Duration::from_secs(1);

/// When descriptors may come free.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Relief {
    Never,
    /// Once a connection that is in use has fallen idle.
    Later,
    Soon,
}

#[derive(Clone, Copy)]
pub(crate) struct Outlook {
    free: usize,
    pub relief: Relief,
}

impl Outlook {
    /// Whether a dial should wait for descriptors, though it might find one.
    pub fn defers_dials(self) -> bool {
        self.free < FOR_CALLERS && self.relief == Relief::Soon
    }
}

struct Entry {
    id: ConnId,
    traffic: u64,
    since: Instant,
    was_asked: bool,
    /// When a look first found that it is being given up.
    ending_since: Option<Instant>,
}

impl Entry {
    fn will_end_soon(&self, now: Instant) -> bool {
        self.ending_since.is_some_and(|since| now - since < AFTER_REFUSAL)
    }
}

#[derive(Default)]
pub(crate) struct Shortage {
    /// The open connections, the longest unused first.
    line: Vec<Entry>,
    surveyed_at: Option<Instant>,
    /// The last look, if no dial could go on after it. Thousands may be waiting to ask the same.
    last: Option<(Instant, Outlook)>,
}

impl Shortage {
    /// With no memory for that, the connection is only never given up.
    pub fn note_connected(&mut self, cx: &Cx, id: ConnId) {
        let now = Instant::now();
        if self.surveyed_at.is_none_or(|at| now - at >= BETWEEN_SURVEYS)
            || self.line.len() > 2 * cx.conns.len()
        {
            self.survey(cx, now);
        }
        if self.line.try_reserve(1).is_ok() {
            let traffic = suspend::traffic_of(cx, id);
            self.line.push(Entry { id, traffic, since: now, was_asked: false, ending_since: None });
        }
    }

    fn survey(&mut self, cx: &Cx, now: Instant) {
        self.surveyed_at = Some(now);
        self.line.retain(|entry| cx.link(entry.id).is_some());
        for entry in &mut self.line {
            let traffic = suspend::traffic_of(cx, entry.id);
            if traffic != entry.traffic {
                *entry = Entry { traffic, since: now, was_asked: false, ..*entry };
            }
        }
        self.line.sort_by_key(|entry| entry.since);
    }

    /// Starts to give up as many connections as descriptors are lacking.
    pub fn make_room(&mut self, cx: &mut Cx, handshakes: &Handshakes) -> Outlook {
        let now = Instant::now();
        if let Some((_, outlook)) = self.last.filter(|(at, _)| now - *at < BETWEEN_LOOKS) {
            return outlook;
        }
        let free = count_free(RESERVE);
        if free == RESERVE {
            return Outlook { free, relief: Relief::Never };
        }
        self.survey(cx, now);
        let will_open = handshakes.peers().any(|id| suspend::use_of(cx, id) != Use::Needed);
        let relief = self.give_up(cx, RESERVE - free, now);
        let outlook = Outlook { free, relief: if will_open { Relief::Soon } else { relief } };
        self.last = (free == 0 || outlook.defers_dials()).then_some((now, outlook));
        outlook
    }

    fn give_up(&mut self, cx: &mut Cx, lacking: usize, now: Instant) -> Relief {
        for entry in &mut self.line {
            let is_ending = suspend::use_of(cx, entry.id) == Use::Ending;
            entry.ending_since = is_ending.then(|| entry.ending_since.unwrap_or(now));
        }
        let mut ending = self.line.iter().filter(|entry| entry.will_end_soon(now)).count();
        let mut relief = Relief::Never;
        for entry in &mut self.line {
            let used = suspend::use_of(cx, entry.id);
            let is_due = now - entry.since >= if entry.was_asked { AFTER_REFUSAL } else { IDLE };
            relief = relief.max(match used {
                Use::Needed => Relief::Never,
                Use::Busy => Relief::Later,
                Use::Idle if entry.was_asked => Relief::Later,
                Use::Ending if !entry.will_end_soon(now) => Relief::Later,
                Use::Idle | Use::Ending => Relief::Soon,
            });
            if used == Use::Idle && is_due && ending < lacking && suspend::ask(cx, entry.id) {
                (entry.since, entry.was_asked, entry.ending_since) = (now, true, Some(now));
                ending += 1;
            }
        }
        relief
    }
}
