//! What a process is doing, in the program's terms.

use rucx_ucs::cost::Seconds;
use rucx_ucs::tree::snapshot::{Communicator, RankList};
use rucx_ucs::tree::tags::{self, Collective};

use super::job::{Condition, MemberId};
use super::waits::{Wait, Waits};
use crate::snapshot::words::{self, agree};

/// A collective that a process is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Meeting<'a> {
    pub call: &'a str,
    pub communicator: Communicator,
    /// It tells apart the communicators that share an id.
    pub members: Option<&'a RankList>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Doing<'a> {
    Collective(Meeting<'a>),
    /// Any other of MPI's functions, or with no stack to go by, `a receive` or `a send`.
    Call(&'a str),
    Waiting,
    NothingPosted,
    Computing,
    Asleep,
    Stopped,
    Unresponsive,
    Ended,
    Communicating,
    Unknown,
}

impl<'a> Doing<'a> {
    /// With the time for which it has been, if that is known.
    pub fn of(waits: &Waits<'a>, id: MemberId) -> (Doing<'a>, Option<Seconds>) {
        let member = &waits.job[id];
        let newest = |a: &&Wait, b: &&Wait| a.entry.age.0.total_cmp(&b.entry.age.0);
        let in_collective = waits.of_member(id).iter().filter(|wait| wait.blocking_collective().is_some());
        if let Some(wait) = in_collective.min_by(newest)
            && let (Some(mpi), Some(envelope)) = (wait.mpi, wait.envelope())
            && let Some(Collective::Blocking(name)) = envelope.collective
        {
            let communicator = tags::parent(mpi, envelope.communicator);
            // The stack is the better witness, since an MPI builds one collective from others.
            let (call, members) = (member.mpi_call().unwrap_or(name), member.members_of(communicator));
            return (Doing::Collective(Meeting { call, communicator, members }), Some(wait.entry.age));
        }
        let wait = waits.of_member(id).iter().min_by(newest);
        // An operation may be far older than the wait for it.
        let quiet = member.waiting_for().filter(|time| time.0 > 0.0);
        let waited = wait.map(|wait| wait.entry.age.0).into_iter().chain(quiet.map(|time| time.0));
        let waited = waited.reduce(f64::min).map(Seconds);
        match (member.condition, member.mpi_call(), wait.map(|wait| &*wait.entry.operation)) {
            (Condition::Waiting, Some(call), _) => (Doing::Call(call), waited),
            (Condition::Waiting, _, Some("receive")) => (Doing::Call("a receive"), waited),
            (Condition::Waiting, _, Some("send")) => (Doing::Call("a send"), waited),
            (Condition::Waiting, _, Some(_)) => (Doing::Waiting, waited),
            (Condition::Waiting, ..) => (Doing::NothingPosted, waited),
            (Condition::Idle(away), Some(call), _) => (Doing::Call(call), Some(away)),
            (Condition::Idle(away), ..) if member.is_finishing() && member.is_mpi() => {
                (Doing::Call("MPI_Finalize"), Some(away))
            }
            (Condition::Idle(away), ..) => (Doing::Asleep, Some(away)),
            (Condition::Communicating, Some(call), _) if call.starts_with("MPI_Win_lock") => {
                (Doing::Call(call), None)
            }
            (Condition::Communicating, ..) => (Doing::Communicating, None),
            (Condition::Computing, ..) => (Doing::Computing, member.away_for()),
            (Condition::Stopped, ..) => (Doing::Stopped, None),
            (Condition::Unresponsive, ..) => (Doing::Unresponsive, None),
            (Condition::Ended, ..) => (Doing::Ended, None),
            (Condition::Unknown, ..) => (Doing::Unknown, None),
        }
    }

    /// `is in MPI_Recv`, or with a time, `have been in MPI_Recv for 40 s`.
    pub fn said_of(self, count: usize, time: Option<Seconds>) -> String {
        let state = match self {
            Doing::Collective(Meeting { call, communicator, .. }) => format!("in {call} on {communicator}"),
            Doing::Call(call) => format!("in {call}"),
            Doing::Waiting => "in the library".into(),
            Doing::NothingPosted => "in the library with nothing posted".into(),
            Doing::Computing => "computing".into(),
            Doing::Asleep => "asleep outside the library".into(),
            Doing::Stopped => "stopped".into(),
            Doing::Unresponsive => "not answering".into(),
            Doing::Ended => "gone".into(),
            Doing::Communicating => "communicating".into(),
            Doing::Unknown => "out of sight".into(),
        };
        match time.filter(|time| time.0 >= 0.1) {
            Some(time) => format!("{} been {state} for {}", agree(count, "has", "have"), words::time(time)),
            None => format!("{} {state}", agree(count, "is", "are")),
        }
    }
}

/// Members that are doing the same.
pub struct Party<'a> {
    pub doing: Doing<'a>,
    pub members: Vec<MemberId>,
    /// For how long all of them have been.
    pub time: Option<Seconds>,
}

impl<'a> Party<'a> {
    /// The largest first.
    pub fn among(waits: &Waits<'a>, members: impl IntoIterator<Item = MemberId>) -> Vec<Party<'a>> {
        let mut all: Vec<_> = members.into_iter().map(|id| (Doing::of(waits, id), id)).collect();
        all.sort_by_key(|((doing, _), id)| (*doing, *id));
        let parties = all.chunk_by(|a, b| a.0.0 == b.0.0).map(|alike| Party {
            doing: alike[0].0.0,
            members: alike.iter().map(|(_, id)| *id).collect(),
            time: alike.iter().filter_map(|((_, time), _)| *time).min_by(|a, b| a.0.total_cmp(&b.0)),
        });
        let mut parties: Vec<_> = parties.collect();
        parties.sort_by_key(|party| std::cmp::Reverse(party.members.len()));
        parties
    }

    pub fn predicate(&self) -> String {
        self.doing.said_of(self.members.len(), self.time)
    }

    /// `ranks 0 and 1 have been in MPI_Recv for 40 s`
    pub fn sentence(&self, waits: &Waits) -> String {
        format!("{} {}", waits.job.names(&self.members), self.predicate())
    }
}
