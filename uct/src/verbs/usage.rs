//! When this end last used a queue pair. No request pays for a note of its time: the ticks compare counts.

use std::time::Instant;

use crate::types::Seq;

/// Whether the peer has been asked to give the queue pair up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Question {
    Unasked,
    Open,
    Refused(Instant),
}

/// When an interface asked the first and the last of the questions that no answer has followed.
#[derive(Clone, Copy)]
pub struct Unanswered {
    pub first: Instant,
    pub last: Instant,
}

pub struct Usage {
    /// How many of the staged requests were empty writes or frames of the bypass, which are no use of it.
    pub chores: u64,
    /// How many of the others there were at the last look, and when that was first found.
    work: u64,
    since: Instant,
    pub question: Question,
}

impl Usage {
    pub fn new(now: Instant) -> Usage {
        Usage { chores: 0, work: 0, since: now, question: Question::Unasked }
    }

    pub fn look(&mut self, staged: Seq, now: Instant) {
        if self.idle_since(staged).is_none() {
            (self.work, self.since) = (staged.0 - self.chores, now);
        }
    }

    /// `None` if it has been used since the last look.
    pub fn idle_since(&self, staged: Seq) -> Option<Instant> {
        (staged.0 - self.chores == self.work).then_some(self.since)
    }
}
