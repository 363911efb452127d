//! Collectives that cannot end, and locks that are not given up.

use std::collections::BTreeSet;

use rucx_ucs::cost::Seconds;
use rucx_ucs::tree::snapshot::{Communicator, Snapshot};
use rucx_ucs::tree::tags::{self, Collective};

use super::doing::{Doing, Meeting, Party};
use super::job::{Condition, LONG_IDLE, Member, MemberId};
use super::remark::{Kind, Remark};
use super::waits::{Wait, Waits};
use crate::snapshot::words::agree;

const ROOTED: [&str; 6] =
    ["MPI_Bcast", "MPI_Reduce", "MPI_Gather", "MPI_Gatherv", "MPI_Scatter", "MPI_Scatterv"];
/// These wait for a message, and post nothing.
pub const PROBES: [&str; 2] = ["MPI_Probe", "MPI_Mprobe"];
/// These wait for other ranks at a window, and post nothing.
const UNPOSTED: [&str; 5] =
    ["MPI_Win_fence", "MPI_Win_wait", "MPI_Win_start", "MPI_Win_complete", "MPI_Win_free"];
/// An MPI may take a lock only when the first operation has to end.
const AFTER_LOCKING: [&str; 2] = ["MPI_Win_unlock", "MPI_Win_flush"];
/// Ranks that contend for a lock do not keep all the others waiting for so long.
const LOCKED_OUT: Seconds = Seconds(2.0);

/// A remark for each collective that is at the root of a hang, and the members that those account for.
pub fn examine(waits: &Waits) -> (Vec<Remark>, BTreeSet<MemberId>) {
    let job = waits.job;
    let is_finalizing = |id: MemberId| job[id].is_finalizing();
    let stuck = waits.stuck(is_finalizing);
    let knots = waits.knots(|wait| stuck.contains(&wait.waiter));
    let (mut remarks, mut explained) = (Vec::new(), BTreeSet::new());
    let parties = Party::among(waits, stuck.iter().copied());
    // An MPI builds one collective from two, so those that wait for a rank which is in none come first.
    for (is_first_round, party) in
        [true, false].into_iter().flat_map(|round| parties.iter().map(move |party| (round, party)))
    {
        let Doing::Collective(meeting) = party.doing else { continue };
        let all_waits = party.members.iter().flat_map(|id| waits.of_member(*id));
        let blocking: Vec<_> = all_waits.filter(|wait| wait.blocking_collective().is_some()).collect();
        // A rank that is held up elsewhere, by others, is only late.
        let is_at_fault = |wait: &Wait, other: MemberId| {
            is_finalizing(other)
                || knots.are_tied(wait.waiter, other)
                || stuck.contains(&other) && waits_for_nobody(waits, other, wait)
        };
        let at_fault =
            blocking.iter().filter_map(|wait| wait.named().filter(|other| is_at_fault(wait, *other)));
        let is_inside = |id: &MemberId| party.members.binary_search(id).is_ok();
        let (mut inside, mut outside): (BTreeSet<_>, BTreeSet<_>) = at_fault.partition(is_inside);
        // A guess proves no cycle, and may stand for a rank that has left.
        if blocking.iter().any(|wait| wait.is_guessed()) {
            inside.clear();
            if meeting.communicator == Communicator::WORLD && !ROOTED.contains(&meeting.call) {
                outside.extend(job.ids().filter(|id| is_finalizing(*id)));
            }
        }
        let is_in_none =
            |id: &MemberId| waits.of_member(*id).iter().all(|wait| wait.blocking_collective().is_none());
        if is_first_round && !outside.iter().any(is_in_none)
            || party.members.iter().chain(&outside).any(|id| explained.contains(id))
        {
            continue;
        }
        let remark = if !outside.is_empty() {
            let absent = with_their_like(waits, meeting, &outside);
            explained.extend(absent.iter().flat_map(|party| &party.members));
            not_joined(waits, party, meeting, &absent)
        } else if !inside.is_empty() {
            disagreeing(waits, party, meeting).details(waits.describe(blocking))
        } else {
            continue;
        };
        explained.extend(&party.members);
        remarks.push(remark);
    }
    (remarks, explained)
}

/// Whether a member that is stuck has no rank in mind. With nothing posted, it might be polling for something else.
fn waits_for_nobody(waits: &Waits, id: MemberId, awaited_by: &Wait) -> bool {
    let member = &waits.job[id];
    match (waits.of_member(id), member.mpi_call()) {
        _ if member.is_bypassed => false,
        ([], Some(call)) => PROBES.contains(&call) || UNPOSTED.contains(&call),
        ([], None) => member.stacks().is_empty() && awaited_by.entry.age >= LONG_IDLE,
        (own, _) => own.iter().all(|wait| wait.named().is_none()),
    }
}

/// Only some of the ranks that are missing are awaited directly. The rest are the members that do as those do.
fn with_their_like<'a>(waits: &Waits<'a>, meeting: Meeting, awaited: &BTreeSet<MemberId>) -> Vec<Party<'a>> {
    let mut members = awaited.clone();
    match (meeting.communicator, meeting.members) {
        (Communicator::WORLD, _) => members.extend(waits.job.ids()),
        (_, Some(ranks)) => members
            .extend(ranks.iter().take(waits.job.ids().count()).filter_map(|rank| waits.job.with_rank(rank))),
        (_, None) => {}
    }
    let mut parties = Party::among(waits, members);
    parties.retain(|party| party.members.iter().any(|id| awaited.contains(id)));
    parties
}

fn not_joined(waits: &Waits, present: &Party, meeting: Meeting, absent: &[Party]) -> Remark {
    let (job, first) = (waits.job, &absent[0]);
    let summary = format!(
        "{} {}; {} {} not, and {}",
        job.names(&present.members),
        present.doing.said_of(present.members.len(), None),
        job.names(&first.members),
        agree(first.members.len(), "is", "are"),
        first.predicate()
    );
    let Meeting { call, communicator, .. } = meeting;
    let (kind, mut remedy) = match first.doing {
        Doing::Collective(other) if other.communicator != communicator => (
            Kind::MismatchedCollective,
            "Pass the same communicator on every rank. Ranks that share two must use them in the same order."
                .into(),
        ),
        Doing::Collective(_) => (
            Kind::MismatchedCollective,
            format!("Make every rank of {communicator} call the same collectives in the same order."),
        ),
        Doing::NothingPosted => (
            Kind::SkippedCollective,
            format!(
                "Every rank of {communicator} must call {call}. The others may be in MPI_Finalize or a probe, or want a window's lock."
            ),
        ),
        _ => (
            Kind::SkippedCollective,
            format!(
                "Every rank of {communicator} must call {call}. Look for a branch or an early return that skips it."
            ),
        ),
    };
    // A rank that takes itself for the root may have sent, and gone on.
    if ROOTED.contains(&call)
        || matches!(first.doing, Doing::Collective(other) if ROOTED.contains(&other.call))
    {
        remedy += " All must give the same root, too.";
    }
    let culprits = || absent.iter().flat_map(|party| &party.members);
    let own_waits = waits.describe(culprits().flat_map(|id| waits.of_member(*id)));
    Remark::new(kind, summary, job.processes(culprits()))
        .details(absent[1..].iter().map(|party| party.sentence(waits)).chain(own_waits))
        .remedy(remedy)
}

/// The ranks of one collective never wait on one another in a cycle, unless their arguments differ.
fn disagreeing(waits: &Waits, party: &Party, meeting: Meeting) -> Remark {
    let (names, state) = (waits.job.names(&party.members), party.doing.said_of(party.members.len(), None));
    let (kind, cause, remedy) = if ROOTED.contains(&meeting.call) {
        (Kind::DifferingRoots, "roots", "Give the same root on every rank, and check that the counts agree.")
    } else {
        (
            Kind::MismatchedCollective,
            "arguments",
            "Give the same collective the same counts and types on every rank.",
        )
    };
    let summary = format!("{names} {state}, and wait on one another as if their {cause} differed");
    Remark::new(kind, summary, waits.job.processes(&party.members)).remedy(remedy)
}

/// Some ranks want a window's lock, and all that could hold it are waiting too.
pub fn locked_out(waits: &Waits) -> Option<Remark> {
    let job = waits.job;
    let wants_lock = |id: &MemberId| match (job[*id].condition, job[*id].mpi_call()) {
        (Condition::Waiting | Condition::Communicating, Some(call)) if call.starts_with("MPI_Win_lock") => {
            true
        }
        (Condition::Waiting, Some(call)) => {
            AFTER_LOCKING.iter().any(|start| call.starts_with(start)) && !job[*id].may_bypass_at_windows()
        }
        _ => false,
    };
    let (wanting, others): (Vec<_>, Vec<_>) = job.ids().partition(wants_lock);
    let is_held = |id: &MemberId| match job[*id].condition {
        Condition::Waiting => Doing::of(waits, *id).1.is_some_and(|time| time >= LOCKED_OUT),
        // It may be answering the attempts on its window.
        Condition::Communicating => job[*id].now.is_some_and(is_long_in_collective),
        _ => job[*id].is_gone() && job[*id].is_finishing(),
    };
    let has_stood_still = |member: &Member| member.waiting_for().is_some_and(|time| time >= LOCKED_OUT);
    if wanting.is_empty()
        || !job.seems_whole([].into_iter())
        || !others.iter().all(is_held)
        || others.is_empty() && !wanting.iter().all(|id| has_stood_still(&job[*id]))
    {
        return None;
    }
    let wait =
        format!("{} {} for a window's lock", job.names(&wanting), agree(wanting.len(), "waits", "wait"));
    let (summary, suspects, remedy) = if others.is_empty() {
        (
            format!("{wait}, and each may hold another"),
            &wanting,
            "Take the locks in the same order on every rank.",
        )
    } else {
        let summary = format!("{wait}, which {} may hold while waiting too", job.names(&others));
        (
            summary,
            &others,
            "Call MPI_Win_unlock before a collective, or any other call that waits for those ranks.",
        )
    };
    let parties = Party::among(waits, job.ids());
    let details = parties.iter().map(|party| party.sentence(waits));
    Some(Remark::new(Kind::WindowLock, summary, job.processes(suspects)).details(details).remedy(remedy))
}

fn is_long_in_collective(now: &Snapshot) -> bool {
    now.workers.iter().flat_map(|worker| &worker.posted.oldest).any(|entry| {
        let collective = tags::decode(now.mpi, entry).and_then(|envelope| envelope.collective);
        entry.age >= LOCKED_OUT && matches!(collective, Some(Collective::Blocking(_)))
    })
}
