//! What we may send to one peer.

use super::budget::{FLOOR, OVERHEAD};
use crate::types::{ByClass, Class};

/// Where a class of our traffic stands with the peer.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Standing {
    #[default]
    Open,
    /// It spends nothing until the reply has come, or it could use up what another class was granted.
    Asking(usize),
    /// The peer will say when it has room for this much.
    Refused(usize),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verdict {
    Granted,
    Pending,
    Refused,
}

pub(crate) struct Credit {
    available: usize,
    /// What a refund needs. Kept here, it takes up no register while the transport is called.
    last_length: usize,
    standing: ByClass<Standing>,
    /// Whether the peer has no room even for an RTS.
    pub is_halted: bool,
}

impl Default for Credit {
    fn default() -> Credit {
        Credit { available: FLOOR, last_length: 0, standing: ByClass::default(), is_halted: false }
    }
}

impl Credit {
    #[cfg(test)]
    pub fn available(&self) -> usize {
        self.available
    }

    #[inline(always)]
    pub fn covers(&self, length: usize) -> bool {
        self.available >= length.saturating_add(OVERHEAD)
    }

    /// Pays for a message that it covers.
    #[inline(always)]
    pub fn spend(&mut self, length: usize) {
        self.available -= length + OVERHEAD;
    }

    /// Pays for a message that lies in memory, if it covers that.
    #[inline(always)]
    pub fn try_spend(&mut self, length: usize) -> bool {
        let left = self.available.checked_sub(length + OVERHEAD);
        left.map(|left| (self.available, self.last_length) = (left, length)).is_some()
    }

    /// Undoes the last of those, and gives its length.
    pub fn refund(&mut self) -> usize {
        self.available += self.last_length + OVERHEAD;
        self.last_length
    }

    /// Whether a message may go now; and how much to ask the peer for, if it must be asked.
    pub fn want(&mut self, length: usize, class: Class) -> (Verdict, Option<usize>) {
        let bytes = length.saturating_add(OVERHEAD);
        match self.standing[class as usize] {
            Standing::Asking(_) => (Verdict::Pending, None),
            Standing::Refused(refused) if bytes >= refused => (Verdict::Refused, None),
            _ if self.available >= bytes => (Verdict::Granted, None),
            _ => {
                self.standing[class as usize] = Standing::Asking(bytes);
                (Verdict::Pending, Some(bytes))
            }
        }
    }

    pub fn grant(&mut self, bytes: usize, answers: Option<Class>) {
        self.available = self.available.saturating_add(bytes);
        if let Some(class) = answers {
            self.standing[class as usize] = Standing::Open;
        }
    }

    pub fn refuse(&mut self, bytes: usize, class: Class) {
        // The reply to an earlier wish may have crossed the question.
        let standing = &mut self.standing[class as usize];
        if !matches!(*standing, Standing::Asking(asked) if asked != bytes) {
            *standing = Standing::Refused(bytes);
        }
    }

    /// True if the class had been refused, so that the peer must be asked for nothing in its place.
    pub fn withdraw(&mut self, class: Class) -> bool {
        let was_refused = matches!(self.standing[class as usize], Standing::Refused(_));
        if was_refused {
            self.standing[class as usize] = Standing::Asking(0);
        }
        was_refused
    }

    /// Gives up all above the floor.
    pub fn give_back(&mut self) -> usize {
        let bytes = self.available.saturating_sub(FLOOR);
        self.available -= bytes;
        bytes
    }

    pub fn is_awaited(&self) -> bool {
        self.is_halted || self.standing.iter().any(|standing| *standing != Standing::Open)
    }

    pub fn is_refused(&self) -> bool {
        self.is_halted || self.standing.iter().any(|standing| matches!(standing, Standing::Refused(_)))
    }
}
