//! Who waits for whom.
//!
//! A process may hold receives that it is not yet waiting on, and a snapshot cannot tell which. So
//! it counts as stuck only if *nobody* who could end any of its operations can run.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use petgraph::graph::{DiGraph, NodeIndex};
use rucx_ucs::cost::Seconds;
use rucx_ucs::identity::Rank;
use rucx_ucs::tree::plain;
use rucx_ucs::tree::snapshot::{Communicator, Entry, Mpi, Snapshot, Worker};
use rucx_ucs::tree::tags::{self, Collective, Envelope};

use super::job::{Condition, Job, LONG_IDLE, MemberId};
use crate::snapshot::words;

/// More operations than this are told by kind, and not one by one.
const TOLD_APART: usize = 8;

/// An operation that another process must end.
#[derive(Clone, Copy)]
pub struct Wait<'a> {
    pub waiter: MemberId,
    pub worker: &'a Worker,
    pub entry: &'a Entry,
    pub mpi: Option<Mpi>,
    pub awaited: Awaited,
    /// True if the waiter is in a blocking collective, and has started this before.
    pub is_ahead: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Awaited {
    Known(MemberId),
    /// The tag gives a rank in some communicator, and this member has that rank in the job.
    Guessed(MemberId),
    Anyone,
}

impl Wait<'_> {
    pub fn named(&self) -> Option<MemberId> {
        match self.awaited {
            Awaited::Known(member) | Awaited::Guessed(member) => Some(member),
            Awaited::Anyone => None,
        }
    }

    pub fn envelope(&self) -> Option<Envelope> {
        tags::decode(self.mpi, self.entry)
    }

    /// The rank that it waits for, if that is no member because nothing was seen of it.
    pub fn unseen_rank(&self) -> Option<Rank> {
        let is_open = self.awaited == Awaited::Anyone && self.is_posted_receive();
        self.envelope().filter(|envelope| is_open && envelope.communicator == Communicator::WORLD)?.source
    }

    pub fn is_guessed(&self) -> bool {
        matches!(self.awaited, Awaited::Guessed(_))
    }

    /// Its name, if this is a part of a collective that the waiter cannot leave before it has ended.
    pub fn blocking_collective(&self) -> Option<&'static str> {
        if let Collective::Blocking(name) = self.envelope()?.collective? { Some(name) } else { None }
    }

    pub fn is_posted_receive(&self) -> bool {
        self.entry.mask.is_some()
    }

    /// `rank 0 (node:7) has waited 12 s to receive 4 B from rank 1 (tag 7, MPI_COMM_WORLD)`
    pub fn describe(&self, job: &Job) -> String {
        let other = match self.awaited {
            Awaited::Known(member) => words::name(job[member].process),
            Awaited::Guessed(member) => format!("{}, at a guess", words::name(job[member].process)),
            Awaited::Anyone => strangers([self]),
        };
        let action = self.action();
        let tag = tags::describe(self.mpi, self.entry).map(|tag| format!(" ({tag})")).unwrap_or_default();
        format!(
            "{} has waited {} {action} {other}{tag}",
            job[self.waiter].process,
            words::time(self.entry.age)
        )
    }

    fn action(&self) -> String {
        let size = words::bytes(self.entry.size);
        match self.entry.operation.as_str() {
            "receive" => format!("to receive {size} from"),
            "send" => format!("to send {size} to"),
            operation => format!("for its {} of {size} with", plain(operation)),
        }
    }
}

/// Sets of members in which each waits, in the end, for each.
pub struct Knots(Vec<usize>);

impl Knots {
    pub fn are_tied(&self, a: MemberId, b: MemberId) -> bool {
        self.0[a.index()] == self.0[b.index()]
    }
}

/// The operations of each member that is waiting.
pub struct Waits<'a> {
    pub job: &'a Job<'a>,
    by_waiter: BTreeMap<MemberId, Vec<Wait<'a>>>,
}

impl<'a> Waits<'a> {
    pub fn of(job: &'a Job<'a>) -> Waits<'a> {
        let waiting = job.members().filter(|(_, member)| member.condition == Condition::Waiting);
        let by_waiter =
            waiting.filter_map(|(id, member)| Some((id, operations(job, id, member.now?)))).collect();
        Waits { job, by_waiter }
    }

    pub fn all(&self) -> impl Iterator<Item = &Wait<'a>> {
        self.by_waiter.values().flatten()
    }

    pub fn of_member(&self, id: MemberId) -> &[Wait<'a>] {
        self.by_waiter.get(&id).map_or(&[], Vec::as_slice)
    }

    /// A line for each of a few operations, or for each kind among many.
    pub fn describe<'b>(&self, waits: impl IntoIterator<Item = &'b Wait<'b>>) -> Vec<String> {
        let waits: Vec<_> = waits.into_iter().collect();
        if waits.len() <= TOLD_APART {
            return waits.iter().map(|wait| wait.describe(self.job)).collect();
        }
        let mut kinds = BTreeMap::<_, Vec<&Wait>>::new();
        for wait in waits {
            let tag = wait.envelope().map(|envelope| format!(" ({})", Envelope { source: None, ..envelope }));
            kinds.entry((wait.action(), tag.unwrap_or_default())).or_default().push(wait);
        }
        let mut kinds = Vec::from_iter(kinds);
        kinds.sort_by_key(|(_, alike)| usize::MAX - alike.len());
        let lines = kinds.into_iter().map(|((action, tag), alike)| {
            let waiters = Vec::from_iter(alike.iter().map(|wait| wait.waiter).collect::<BTreeSet<_>>());
            let awaited: Vec<_> = alike.iter().filter_map(|wait| wait.named()).collect();
            let others =
                if awaited.is_empty() { strangers(alike.iter().copied()) } else { self.job.names(&awaited) };
            let time = alike.iter().map(|wait| wait.entry.age.0).fold(f64::INFINITY, f64::min);
            let (names, have) = (self.job.names(&waiters), words::agree(waiters.len(), "has", "have"));
            format!("{names} {have} waited {} {action} {others}{tag}", words::time(Seconds(time)))
        });
        lines.collect()
    }

    /// The knots that the waits form which `usable` accepts.
    pub fn knots(&self, usable: impl Fn(&Wait) -> bool) -> Knots {
        let (mut graph, count) = (DiGraph::<(), ()>::new(), self.job.ids().count());
        (0..count).for_each(|_| _ = graph.add_node(()));
        let node = |id: MemberId| NodeIndex::new(id.index());
        let edges = self
            .all()
            .filter(|wait| !wait.is_ahead && usable(wait))
            .filter_map(|wait| Some((node(wait.waiter), node(wait.named()?))));
        graph.extend_with_edges(edges);
        let mut knots = vec![0; count];
        for (number, knot) in petgraph::algo::kosaraju_scc(&graph).into_iter().enumerate() {
            knot.into_iter().for_each(|node| knots[node.index()] = number);
        }
        Knots(knots)
    }

    /// One cycle from each knot of the waits that `usable` accepts.
    pub fn cycles(&self, usable: impl Fn(&Wait) -> bool) -> Vec<Vec<Wait<'a>>> {
        let (knots, mut tried) = (self.knots(&usable), BTreeSet::new());
        let is_inside = |wait: &Wait| {
            !wait.is_ahead && usable(wait) && wait.named().is_some_and(|id| knots.are_tied(wait.waiter, id))
        };
        let starts = self.by_waiter.keys().filter(|id| tried.insert(knots.0[id.index()]));
        starts.filter_map(|start| self.cycle(*start, is_inside)).collect()
    }

    /// The waiting members that can never go on, supposing that those for which `halted` holds never do.
    pub fn stuck(&self, halted: impl Fn(MemberId) -> bool) -> BTreeSet<MemberId> {
        let mut stuck: BTreeSet<_> = self.by_waiter.keys().copied().collect();
        let members = self.job.members().map(|(id, _)| id);
        let mut can_run: Vec<_> = members
            .filter(|id| {
                if stuck.contains(id) {
                    self.may_wait_unseen(*id) || self.may_only_poll(*id)
                } else {
                    !halted(*id)
                }
            })
            .collect();
        if can_run.is_empty() && self.job.seems_whole(self.all().filter_map(|wait| wait.envelope()?.source)) {
            return stuck;
        }
        can_run.extend(stuck.iter().filter(|id| self.anyone_could_help(**id)));
        let mut helps = BTreeMap::<_, Vec<_>>::new();
        for wait in self.all() {
            helps.entry(wait.named()).or_default().push(wait.waiter);
        }
        while let Some(member) = can_run.pop() {
            stuck.remove(&member);
            can_run.extend(helps.remove(&Some(member)).unwrap_or_default());
        }
        stuck
    }

    /// A shortest cycle through `start` of the waits that `usable` accepts.
    fn cycle(&self, start: MemberId, usable: impl Fn(&Wait) -> bool) -> Option<Vec<Wait<'a>>> {
        let (mut reached_by, mut frontier) = (BTreeMap::new(), VecDeque::from([start]));
        while !reached_by.contains_key(&start) {
            let waits = self.by_waiter.get(&frontier.pop_front()?).into_iter().flatten();
            for (next, wait) in
                waits.filter(|wait| usable(wait)).filter_map(|wait| Some((wait.named()?, *wait)))
            {
                reached_by.entry(next).or_insert_with(|| {
                    frontier.push_back(next);
                    wait
                });
            }
        }
        let before = |wait: &Wait| (wait.waiter != start).then(|| reached_by[&wait.waiter]);
        let mut cycle: Vec<_> = std::iter::successors(Some(reached_by[&start]), before).collect();
        cycle.reverse();
        Some(cycle)
    }

    /// A rank that is in no blocking call may be computing between its tests, until it has waited for long.
    fn may_only_poll(&self, id: MemberId) -> bool {
        let member = &self.job[id];
        let is_test =
            |call: &str| call.starts_with("MPI_Test") || ["MPI_Iprobe", "MPI_Improbe"].contains(&call);
        member.is_mpi()
            && !member.stacks().is_empty()
            && member.mpi_call().is_none_or(is_test)
            && self.of_member(id).iter().any(|wait| wait.entry.age < LONG_IDLE)
    }

    /// What rucx holds for it may have been posted ahead, while it is busy with messages that take another way.
    fn may_wait_unseen(&self, member: MemberId) -> bool {
        self.job[member].is_bypassed
            && self.of_member(member).iter().all(|wait| wait.blocking_collective().is_none())
    }

    /// With nothing posted it may be probing, and a guess may be wrong.
    fn anyone_could_help(&self, member: MemberId) -> bool {
        let waits = &self.by_waiter[&member];
        waits.is_empty()
            || waits.iter().any(|wait| {
                !matches!(wait.awaited, Awaited::Known(_))
                    || wait.worker.posted.is_cut()
                    || wait.worker.pending.is_cut()
            })
    }
}

/// Whom `waits` are for, of which none names a member.
pub fn strangers<'a>(waits: impl IntoIterator<Item = &'a Wait<'a>>) -> String {
    let ranks: BTreeSet<_> = waits.into_iter().filter_map(Wait::unseen_rank).collect();
    if ranks.is_empty() { "anyone".into() } else { words::ranks(&Vec::from_iter(ranks)) }
}

fn operations<'a>(job: &Job, waiter: MemberId, snapshot: &'a Snapshot) -> Vec<Wait<'a>> {
    let mut waits = Vec::new();
    for worker in &snapshot.workers {
        for entry in worker.pending.oldest.iter().chain(&worker.posted.oldest) {
            let awaited = match &entry.peer {
                Some(peer) => job.find(peer).map(Awaited::Known),
                None => sender(job, waiter, snapshot.mpi, worker, entry),
            };
            waits.push(Wait {
                waiter,
                worker,
                entry,
                mpi: snapshot.mpi,
                awaited: awaited.unwrap_or(Awaited::Anyone),
                is_ahead: false,
            });
        }
    }
    if waits.iter().any(|wait| wait.blocking_collective().is_some()) {
        waits.iter_mut().for_each(|wait| wait.is_ahead = wait.blocking_collective().is_none());
    }
    waits
}

/// Who a posted receive is for.
fn sender(
    job: &Job,
    waiter: MemberId,
    mpi: Option<Mpi>,
    worker: &Worker,
    receive: &Entry,
) -> Option<Awaited> {
    let wanted = tags::decode(mpi, receive)?;
    let source = wanted.source?;
    if let Some(members) = job[waiter].members_of(wanted.communicator) {
        return job.with_rank(members.get(source)?).map(Awaited::Known);
    }
    // A message that came over an endpoint shows who has that rank in that communicator.
    let same_sender = |message: &&Entry| {
        tags::decode(mpi, message)
            .is_some_and(|got| (got.communicator, got.source) == (wanted.communicator, wanted.source))
    };
    if let Some(peer) =
        worker.unexpected.oldest.iter().find(same_sender).and_then(|message| message.peer.as_ref())
    {
        return job.find(peer).map(Awaited::Known);
    }
    job.with_rank(source).map(if wanted.communicator == Communicator::WORLD {
        Awaited::Known
    } else {
        Awaited::Guessed
    })
}
