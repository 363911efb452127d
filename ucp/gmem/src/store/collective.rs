//! One barrier or allgather, from its first arrival to its last.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use rucx_ucs::{Error, Result, Status};

use super::wire::{Caller, Contribution, Party};
use crate::Rank;

/// The most ranges of ranks that an error lists.
const LISTED: usize = 32;

pub(super) struct Collective {
    party: Party,
    size: usize,
    len: usize,
    patience: Duration,
    pub deadline: Instant,
    arrived: BTreeMap<Rank, (Caller, Vec<u8>)>,
}

impl Collective {
    pub fn new(first: &Contribution) -> Collective {
        Collective {
            party: first.party.clone(),
            size: first.size,
            len: first.bytes.len(),
            patience: first.patience,
            deadline: Instant::now() + first.patience,
            arrived: BTreeMap::new(),
        }
    }

    /// Gives everybody's bytes once this is the last. An error is everybody's too.
    pub fn admit(&mut self, caller: Caller, part: Contribution) -> Result<Option<Vec<u8>>> {
        let Contribution { size, position, bytes, patience, .. } = part;
        if (size, bytes.len()) != (self.size, self.len) {
            let (rank, len) = (position.0, bytes.len());
            let others = format!("the others with {} and {}", self.size, self.len);
            let cause = format!("rank {rank} came with {size} ranks and {len} bytes, and {others}");
            return Err(self.failure(Status::InvalidParam, &cause));
        }
        if self.arrived.contains_key(&position) {
            return Err(self.failure(Status::InvalidParam, &format!("rank {} came twice", position.0)));
        }
        if Instant::now() + patience < self.deadline {
            (self.deadline, self.patience) = (Instant::now() + patience, patience);
        }
        self.arrived.insert(position, (caller, bytes));
        if self.arrived.len() < self.size {
            return Ok(None);
        }
        let mut all = Vec::new();
        all.try_reserve_exact(self.size * self.len)?;
        self.arrived.values().for_each(|(_, bytes)| all.extend_from_slice(bytes));
        Ok(Some(all))
    }

    pub fn callers(&self) -> impl Iterator<Item = Caller> {
        self.arrived.values().map(|(caller, _)| *caller)
    }

    /// Why it cannot end well, if that is known. Who is in a subgroup is known only once they have come.
    pub fn hopeless(&self, lost: &BTreeSet<Rank>) -> Option<Error> {
        let gone = match self.party {
            Party::Subgroup(_) => {
                let is_lost = |(_, (caller, _)): &(_, &(Caller, _))| lost.contains(&caller.rank);
                list(self.arrived.iter().filter(is_lost).map(|(&position, _)| position))
            }
            _ => list(lost.iter().copied()),
        };
        gone.map(|gone| self.failure(Status::NotConnected, &format!("{gone} disconnected")))
    }

    pub fn overdue(&self) -> Error {
        let missing = (0..self.size as u32).map(Rank).filter(|rank| !self.arrived.contains_key(rank));
        let cause = format!("{} did not come within {:?}", list(missing).unwrap_or_default(), self.patience);
        self.failure(Status::TimedOut, &cause)
    }

    fn failure(&self, status: Status, cause: &str) -> Error {
        let what = if self.len == 0 { "barrier" } else { "allgather" };
        status.because(match &self.party {
            Party::World => format!("the {what} failed: {cause}"),
            Party::Creators(space) => format!("cannot create {space}: {cause}"),
            Party::Subgroup(name) => format!("the {what} of subgroup {name:?} failed: its {cause}"),
        })
    }
}

/// `rank 2`, or `ranks 1, 4-7`, from ranks in order.
fn list(ranks: impl Iterator<Item = Rank>) -> Option<String> {
    let ranks: Vec<_> = ranks.map(|rank| rank.0).collect();
    let mut runs = ranks.chunk_by(|one, next| one + 1 == *next).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let listed = runs.by_ref().take(LISTED).collect::<Vec<_>>().join(", ");
    match (ranks.len(), runs.next()) {
        (0, _) => None,
        (1, _) => Some(format!("rank {listed}")),
        (_, None) => Some(format!("ranks {listed}")),
        (count, Some(_)) => Some(format!("ranks {listed} and more, {count} in all,")),
    }
}
