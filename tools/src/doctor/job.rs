//! Sorts records into jobs, and works out what each process is doing.

use std::collections::{BTreeMap, BTreeSet};

use rucx_ucs::cost::Seconds;
use rucx_ucs::identity::{Identity, Pid, Rank};
use rucx_ucs::tree::snapshot::{
    Communicator, Endpoint, Inspection, Mpi, RankList, Snapshot, State, Thread, Traffic, Worker,
};

use crate::snapshot::{Evidence, Gap, Interval, Record, Silence, words};

/// A process that spends less than this on each call to progress is doing nothing else.
const SPIN: Seconds = Seconds::nanos(50_000.0);
/// A process that uses this share of a core beyond one for each spinning worker has a thread that computes.
const BESIDE_SPINNING: f64 = 0.25;
/// A process that uses less than this share of a core is asleep.
const ASLEEP: f64 = 0.01;

/// A process that sleeps outside the library for less than this may only be reading a file.
pub const LONG_IDLE: Seconds = Seconds(10.0);

/// A place in [`Job::members`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MemberId(usize);

impl MemberId {
    pub fn index(self) -> usize {
        self.0
    }
}

/// Processes that were launched together or have endpoints to one another, by rank.
pub struct Job<'a> {
    members: Vec<Member<'a>>,
}

pub struct Member<'a> {
    pub process: &'a Identity,
    pub condition: Condition,
    /// Its latest snapshot, unless it has fallen silent since.
    pub now: Option<&'a Snapshot>,
    /// The one before, if that is long enough before.
    pub before: Option<&'a Snapshot>,
    /// What was read out of it between the two.
    pub inspection: Option<&'a Inspection>,
    /// Why its answer could not be understood.
    pub unreadable: Option<&'a str>,
    /// True if some of its messages do not go through rucx.
    pub is_bypassed: bool,
}

/// What a process did between two samples.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Condition {
    /// It sent or received.
    Communicating,
    /// It used the processor outside the library.
    Computing,
    /// It spun or slept in the library, and nothing moved.
    Waiting,
    /// It slept outside the library, which it last called so long ago.
    Idle(Seconds),
    Stopped,
    /// It runs, and answers no questions.
    Unresponsive,
    Ended,
    /// There are not two samples of it.
    Unknown,
}

impl Condition {
    pub fn between(first: &Record, last: &Record) -> Condition {
        match (first, last) {
            _ if last.silence() == Some(&Silence::Ended) => Condition::Ended,
            _ if !far_enough(first, last) => Condition::Unknown,
            (Record::Answered(first), Record::Answered(last)) => Condition::of_live(first, last),
            (Record::Silent(first), Record::Silent(last)) => match (&first.silence, &last.silence) {
                (Silence::Stopped, Silence::Stopped) => Condition::Stopped,
                (Silence::NoAnswer, Silence::NoAnswer) => Condition::Unresponsive,
                _ => Condition::Unknown,
            },
            _ => Condition::Unknown,
        }
    }

    fn of_live(first: &Snapshot, last: &Snapshot) -> Condition {
        let both = || first.workers.iter().zip(&last.workers);
        let moved = |(then, now): (&Worker, &Worker)| then.path != now.path || then.activity != now.activity;
        if both().any(|(then, now)| then.unavailable || now.unavailable) {
            return Condition::Unknown;
        } else if first.workers.len() != last.workers.len() {
            return Condition::Communicating;
        }
        let calls: f64 =
            both().map(|(then, now)| now.progress_calls.saturating_sub(then.progress_calls) as f64).sum();
        let (elapsed, used) = (last.time.0 - first.time.0, last.cpu_time.0 - first.cpu_time.0);
        // Messages may arrive for a process that is away, and takes no notice of them.
        let takes_part = |(then, now): (&Worker, &Worker)| {
            let done = |worker: &Worker| {
                let sent: Traffic = worker.endpoints.iter().map(Endpoint::total_sent).sum();
                (sent, worker.progress_calls, worker.posted.count, worker.pending.count)
            };
            done(then) != done(now) || now.pending.count > 0 || now.unexpected.count <= then.unexpected.count
        };
        if both().any(|pair| moved(pair) && takes_part(pair)) {
            Condition::Communicating
        } else if used >= ASLEEP * elapsed {
            let spinners = both().filter(|(then, now)| now.progress_calls > then.progress_calls).count();
            let spinning = (calls * SPIN.0).min((spinners as f64 + BESIDE_SPINNING) * elapsed);
            if used < spinning { Condition::Waiting } else { Condition::Computing }
        } else if calls > 0.0 || both().any(|(then, now)| then.asleep && now.asleep) {
            Condition::Waiting
        } else {
            let away = last.workers.iter().map(|worker| worker.since_progress.0).reduce(f64::min);
            Condition::Idle(Seconds(away.unwrap_or(elapsed)))
        }
    }
}

fn far_enough(first: &Record, last: &Record) -> bool {
    last.time().0 - first.time().0 >= Interval::SHORTEST.as_secs_f64() / 2.0
}

type Key<'a> = (Option<Rank>, &'a str, Pid);

fn key(process: &Identity) -> Key<'_> {
    (process.rank, &process.host, process.pid)
}

impl<'a> Job<'a> {
    /// A peer of which there is no record is a member too.
    pub fn group(evidence: &'a Evidence) -> Vec<Job<'a>> {
        let mut records: Vec<_> = evidence.records.iter().collect();
        records.sort_by(|a, b| a.time().0.total_cmp(&b.time().0));
        // Each process's latest record and the newest that is long enough before: older ones are of another time.
        let mut spans = BTreeMap::new();
        for record in records.into_iter().rev() {
            let (first, last) = spans.entry(key(record.process())).or_insert((record, record));
            if !far_enough(first, last) {
                *first = record;
            }
        }

        let mut members: BTreeMap<Key, Member> =
            spans.iter().map(|(key, (first, last))| (*key, Member::seen(first, last))).collect();
        let bypassed =
            evidence.gaps.iter().filter(|gap| matches!(gap, Gap::Bypassed { .. })).filter_map(Gap::process);
        let bypassed: BTreeSet<_> = bypassed.map(|process| (&*process.host, process.pid)).collect();
        members
            .iter_mut()
            .for_each(|((_, host, pid), member)| member.is_bypassed = bypassed.contains(&(*host, *pid)));
        let (mut ties, mut launches) = (BTreeMap::<Key, Vec<Key>>::new(), BTreeMap::new());
        let mut tie = |a, b| {
            ties.entry(a).or_default().push(b);
            ties.entry(b).or_default().push(a);
        };
        for (&own, (_, last)) in &spans {
            // Processes without a rank may only have been started from the same shell.
            if last.process().rank.is_some() {
                tie(own, *launches.entry(last.job()).or_insert(own));
            }
            for endpoint in last.snapshot().into_iter().flat_map(Snapshot::endpoints) {
                let Some(peer) = &endpoint.peer else { continue };
                tie(own, key(peer));
                let member = members.entry(key(peer)).or_insert_with(|| Member::unseen(peer));
                if endpoint.state == State::Closed && !spans.contains_key(&key(peer)) {
                    member.condition = Condition::Ended;
                }
            }
        }

        let mut jobs = Vec::new();
        while let Some(&start) = members.keys().next() {
            let (mut job, mut reached) = (BTreeMap::new(), vec![start]);
            while let Some(next) = reached.pop() {
                job.extend(members.remove_entry(&next));
                reached.extend(ties.remove(&next).unwrap_or_default());
            }
            jobs.push(Job { members: job.into_values().collect() });
        }
        jobs
    }

    pub fn members(&self) -> impl Iterator<Item = (MemberId, &Member<'a>)> {
        self.members.iter().enumerate().map(|(index, member)| (MemberId(index), member))
    }

    pub fn ids(&self) -> impl Iterator<Item = MemberId> + use<> {
        (0..self.members.len()).map(MemberId)
    }

    pub fn processes<'b>(
        &self,
        ids: impl IntoIterator<Item = &'b MemberId>,
    ) -> impl Iterator<Item = &'a Identity> {
        ids.into_iter().map(|id| self[*id].process)
    }

    /// `ranks 0 and 2-63`
    pub fn names(&self, ids: &[MemberId]) -> String {
        words::names(self.processes(ids))
    }

    /// The latest snapshot of each member that has one.
    pub fn snapshots(&self) -> impl Iterator<Item = &'a Snapshot> {
        self.members.iter().filter_map(|member| member.now)
    }

    pub fn find(&self, process: &Identity) -> Option<MemberId> {
        self.members.binary_search_by_key(&key(process), |member| key(member.process)).ok().map(MemberId)
    }

    /// The member with this rank, unless several have it, as after `MPI_Comm_spawn`.
    pub fn with_rank(&self, rank: Rank) -> Option<MemberId> {
        let first = self.members.partition_point(|member| member.process.rank < Some(rank));
        let has_it =
            |index| self.members.get(index).is_some_and(|member: &Member| member.process.rank == Some(rank));
        (has_it(first) && !has_it(first + 1)).then_some(MemberId(first))
    }

    /// False if the launcher's count, a gap in the ranks or one of the `mentioned` shows that some are missing.
    pub fn seems_whole(&self, mentioned: impl Iterator<Item = Rank>) -> bool {
        let mut ranks = self.members.iter().filter_map(|member| member.process.rank).chain(mentioned);
        ranks.all(|Rank(rank)| (rank as usize) < self.members.len())
            && self.snapshots().filter_map(|now| now.ranks).all(|ranks| ranks as usize <= self.members.len())
    }
}

impl<'a> std::ops::Index<MemberId> for Job<'a> {
    type Output = Member<'a>;

    fn index(&self, id: MemberId) -> &Member<'a> {
        &self.members[id.0]
    }
}

impl<'a> Member<'a> {
    /// True if it is not going to send or receive again by itself.
    pub fn is_gone(&self) -> bool {
        match self.condition {
            Condition::Idle(away) => away >= LONG_IDLE || self.is_finishing(),
            condition => condition == Condition::Ended,
        }
    }

    /// True if it has ended, has closed all its endpoints, or is in `MPI_Finalize`.
    pub fn is_finishing(&self) -> bool {
        let closed = |now: &Snapshot| !now.workers.is_empty() && now.workers.iter().all(|w| w.finishing);
        self.condition == Condition::Ended
            || self.now.is_some_and(closed)
            || self.mpi_call() == Some("MPI_Finalize")
    }

    /// True if it is in `MPI_Finalize`, and will send nothing more.
    pub fn is_finalizing(&self) -> bool {
        self.is_gone() && self.is_finishing() && self.condition != Condition::Ended
    }

    /// Open MPI's windows may not use rucx, and then a rank that is busy with one only seems to wait.
    pub fn may_bypass_at_windows(&self) -> bool {
        self.now.is_some_and(|now| {
            now.mpi == Some(Mpi::OpenMpi) && now.workers.iter().all(|worker| worker.pending.count == 0)
        })
    }

    pub fn is_mpi(&self) -> bool {
        self.now.is_some_and(|now| now.mpi.is_some())
    }

    pub fn stacks(&self) -> &'a [Thread] {
        self.inspection.map_or(&[], |inspection| &inspection.threads)
    }

    /// The MPI function that its stacks show it in.
    pub fn mpi_call(&self) -> Option<&'a str> {
        self.stacks().iter().find_map(|thread| thread.mpi_call.as_deref())
    }

    pub fn members_of(&self, communicator: Communicator) -> Option<&'a RankList> {
        let known = self.inspection?.communicators.iter().find(|known| known.communicator == communicator);
        known.map(|known| &known.members)
    }

    /// The time since it last called progress.
    pub fn away_for(&self) -> Option<Seconds> {
        self.now?.workers.iter().map(|worker| worker.since_progress.0).reduce(f64::min).map(Seconds)
    }

    /// For how long its calls to progress have found nothing.
    pub fn waiting_for(&self) -> Option<Seconds> {
        let time = |worker: &Worker| {
            if worker.asleep { worker.since_progress.0 } else { 0.0 }.max(worker.waiting.current.0)
        };
        self.now?.workers.iter().map(time).reduce(f64::max).map(Seconds)
    }

    fn unseen(process: &'a Identity) -> Member<'a> {
        let (condition, is_bypassed) = (Condition::Unknown, false);
        Member {
            process,
            condition,
            now: None,
            before: None,
            inspection: None,
            unreadable: None,
            is_bypassed,
        }
    }

    fn seen(first: &'a Record, last: &'a Record) -> Member<'a> {
        let condition = Condition::between(first, last);
        let before = first.snapshot().filter(|_| condition != Condition::Unknown);
        let unreadable =
            if let Some(Silence::Unreadable(why)) = last.silence() { Some(&**why) } else { None };
        let (now, inspection) = (last.snapshot(), last.inspection());
        let mut member =
            Member { condition, now, before, inspection, unreadable, ..Member::unseen(last.process()) };
        // Open MPI makes progress while it waits for the others to finalize, but will send nothing more.
        let has_operations = |worker: &Worker| worker.posted.count > 0 || worker.pending.count > 0;
        if condition == Condition::Waiting
            && member.mpi_call() == Some("MPI_Finalize")
            && !now.is_some_and(|now| now.workers.iter().any(has_operations))
        {
            member.condition = Condition::Idle(member.waiting_for().unwrap_or_default());
        }
        member
    }
}
