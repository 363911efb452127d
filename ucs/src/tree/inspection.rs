//! What a tool has read out of a process from outside, and adds to its snapshot.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::identity::Rank;

/// A process's stacks and communicators, read between two snapshots of it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Inspection {
    /// Its threads, but for rucx's own. The main thread is first.
    pub threads: Vec<Thread>,
    /// The communicators on which it has operations open, other than `MPI_COMM_WORLD`.
    pub communicators: Vec<Membership>,
    /// Why some or all of it could not be read.
    pub obstacle: Option<String>,
}

/// Where a thread is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Thread {
    /// Innermost first.
    pub frames: Vec<Frame>,
    /// The MPI function that it was in each time that it was looked at, such as `MPI_Allreduce`.
    pub mpi_call: Option<String>,
}

/// One call on a stack.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Frame {
    /// The function, or an offset in the module if that has no symbol for it.
    pub function: String,
    /// The source file, if there is debug information.
    pub file: Option<String>,
    /// The line in that file.
    pub line: Option<u32>,
    /// The name of the program or library. A Python frame has none.
    pub module: Option<String>,
    /// True for the insides of the MPI, of rucx, of the C library and of the Python interpreter.
    pub is_internal: bool,
}

/// An MPI communicator's id in tags.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Communicator(pub u32);

impl Communicator {
    /// The only one whose ranks are the launcher's.
    pub const WORLD: Communicator = Communicator(0);
}

impl fmt::Display for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Communicator::WORLD => f.write_str("MPI_COMM_WORLD"),
            Communicator(id) => write!(f, "communicator {id:#x}"),
        }
    }
}

/// Who is in a communicator.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    /// Its id in tags. Communicators with no member in common may have the same.
    pub communicator: Communicator,
    /// Its members' ranks in `MPI_COMM_WORLD`, in the order of their ranks in it.
    pub members: RankList,
}

/// A list of ranks, which is short if they are evenly spaced.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RankList(Vec<Run>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Run {
    first: u32,
    step: i32,
    count: u32,
}

impl Run {
    fn at(self, index: u32) -> Rank {
        Rank(self.first.wrapping_add_signed(self.step.wrapping_mul(index as i32)))
    }
}

impl RankList {
    /// The entry whose place in the list is `rank`.
    pub fn get(&self, Rank(mut rank): Rank) -> Option<Rank> {
        for run in &self.0 {
            if rank < run.count {
                return Some(run.at(rank));
            }
            rank -= run.count;
        }
        None
    }

    /// All, in order.
    pub fn iter(&self) -> impl Iterator<Item = Rank> {
        self.0.iter().flat_map(|run| (0..run.count).map(|index| run.at(index)))
    }
}

impl FromIterator<Rank> for RankList {
    fn from_iter<I: IntoIterator<Item = Rank>>(ranks: I) -> RankList {
        let mut runs = Vec::<Run>::new();
        for rank in ranks {
            match runs.last_mut() {
                Some(run) if run.count == 1 => {
                    (run.step, run.count) = (rank.0.wrapping_sub(run.first) as i32, 2);
                }
                Some(run) if run.at(run.count) == rank => run.count += 1,
                _ => runs.push(Run { first: rank.0, step: 0, count: 1 }),
            }
        }
        RankList(runs)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_keeps_its_order_and_even_steps_take_no_room() {
        let ranks: Vec<_> = (0..1000).rev().step_by(2).chain([4, 8, 6]).map(Rank).collect();
        let list: RankList = ranks.iter().copied().collect();
        assert_eq!((list.iter().collect::<Vec<_>>(), list.0.len()), (ranks, 3));
        assert_eq!([1, 502, 503].map(|place| list.get(Rank(place))), [Some(Rank(997)), Some(Rank(6)), None]);
    }
}
