//! Why a job makes no progress.

use std::collections::{BTreeMap, BTreeSet};

use rucx_ucs::cost::Seconds;
use rucx_ucs::tree::snapshot::{Entry, State};
use rucx_ucs::tree::tags;

use super::collectives;
use super::doing::{Doing, Party};
use super::job::{Condition, Job, MemberId};
use super::remark::{Kind, Remark};
use super::waits::{Wait, Waits};
use crate::snapshot::words;

/// A rank that computes while others wait for it is named after the first time, and is a finding after the second.
const BUSY: Seconds = Seconds(3.0);
const TOO_BUSY: Seconds = Seconds(600.0);
const PIDS_SHOWN: usize = 16;

pub fn examine(waits: &Waits) -> Vec<Remark> {
    let job = waits.job;
    let mut remarks = lost_peers(job);
    remarks.extend(frozen(job, waits));

    let (stuck, mut mismatched) = (waits.stuck(|id| job[id].is_gone()), BTreeSet::new());
    let awaited: BTreeSet<_> = waits.all().filter_map(Wait::named).collect();
    // Whoever also waits for a rank that has gone may be in a cycle only of receives posted ahead.
    let own_cycles =
        cycles(waits, &waits.stuck(|id| job[id].is_gone() && !awaited.contains(&id)), Traffic::Own);
    // Messages from others pile up behind any fault, so the source is suspected only if nothing else is wrong.
    let is_lost = |id: MemberId| {
        job[id].is_gone() && (job[id].condition == Condition::Ended || !job[id].is_finishing())
    };
    let is_explained = !own_cycles.is_empty() || waits.all().filter_map(Wait::named).any(is_lost);
    for wait in waits.all().filter(|wait| stuck.contains(&wait.waiter)) {
        if !mismatched.contains(&wait.waiter)
            && let Some(remark) = mismatch(job, wait)
            && !(is_explained && remark.kind == Kind::WrongSource)
        {
            mismatched.insert(wait.waiter);
            remarks.push(remark);
        }
    }

    // Ranks that have gone ahead into a barrier are victims, so the program's own messages come first.
    let (mut in_collectives, mut explained) = (Vec::new(), BTreeSet::new());
    if own_cycles.is_empty() && mismatched.is_empty() {
        match collectives::locked_out(waits) {
            Some(remark) => return remarks.into_iter().chain([remark]).collect(),
            None => (in_collectives, explained) = collectives::examine(waits),
        }
    }

    let inert = |id: MemberId| matches!(job[id].condition, Condition::Idle(_) | Condition::Ended);
    // A rank that has gone ahead into MPI_Finalize is not to blame for a mismatch.
    let suspect = |id: &MemberId| {
        inert(*id) && !explained.contains(id) && (mismatched.is_empty() || !job[*id].is_finishing())
    };
    let (held_up, mut by_absentee) = (waits.stuck(inert), BTreeMap::<MemberId, Vec<&Wait>>::new());
    for wait in waits.all().filter(|wait| held_up.contains(&wait.waiter)) {
        if let Some(absentee) = wait.named().filter(suspect) {
            by_absentee.entry(absentee).or_default().push(wait);
        }
    }
    remarks.extend(by_absentee.iter().map(|(absentee, held)| absent(waits, *absentee, held)));
    remarks.extend(busy(waits));

    if !own_cycles.is_empty() || !in_collectives.is_empty() {
        remarks.extend(own_cycles.into_iter().chain(in_collectives));
    } else if mismatched.is_empty() {
        let stuck = waits.stuck(|id| job[id].is_gone() && !by_absentee.contains_key(&id));
        remarks.extend(deadlocks(waits, &stuck));
    }
    remarks
}

/// Whether a finding could rest on a sleep that has been seen only from one sample to the next.
pub fn has_awaited_sleeper(waits: &Waits) -> bool {
    let job = waits.job;
    let sleeps = |id: MemberId| {
        matches!(job[id].condition, Condition::Idle(_)) && job[id].is_gone() && !job[id].is_finishing()
    };
    // A rank that waits for anyone names no sleeper, but is stuck only if that never wakes.
    let if_they_wake = || waits.stuck(|id| job[id].is_gone() && !(sleeps(id) && job[id].is_mpi()));
    waits.all().filter_map(Wait::named).any(sleeps) || waits.stuck(|id| job[id].is_gone()) != if_they_wake()
}

fn lost_peers(job: &Job) -> Vec<Remark> {
    let mut lost = BTreeMap::<Option<MemberId>, Vec<_>>::new();
    for snapshot in job.snapshots() {
        for endpoint in snapshot.endpoints().filter(|endpoint| endpoint.state == State::Failed) {
            let peer = endpoint.peer.as_ref().and_then(|peer| job.find(peer));
            lost.entry(peer)
                .or_default()
                .push((&snapshot.process, endpoint.error.as_deref().unwrap_or("failed")));
        }
    }
    let remarks = lost.into_iter().map(|(peer, losers)| {
        let peer = peer.map(|peer| job[peer].process);
        let name = peer.map_or("a peer".into(), ToString::to_string);
        Remark::new(Kind::DeadPeer, format!("{name} has died or cannot be reached"), peer)
            .details(losers.iter().map(|(loser, error)| format!("{loser} reports: {error}")))
            .remedy(
                "Look at that process's output and its host's kernel log, then at the network between them.",
            )
    });
    remarks.collect()
}

/// Members that cannot answer.
fn frozen(job: &Job, waits: &Waits) -> Vec<Remark> {
    let mut remarks = Vec::new();
    for (condition, kind, state) in [
        (Condition::Stopped, Kind::Stopped, "stopped"),
        (Condition::Unresponsive, Kind::Unresponsive, "not answering"),
    ] {
        let frozen: Vec<_> =
            job.members().map(|(_, member)| member).filter(|member| member.condition == condition).collect();
        let processes = || frozen.iter().map(|member| member.process);
        let summary = match &frozen[..] {
            [] => continue,
            [only] => format!("{} is {state}", only.process),
            _ => format!("{} are {state}", words::names(processes())),
        };
        let pids: Vec<_> = processes().map(|process| process.pid.0.to_string()).collect();
        let remedy = match (condition, processes().all(|process| process.host == frozen[0].process.host)) {
            (Condition::Stopped, true) if pids.len() <= PIDS_SHOWN => {
                format!("Continue it in its debugger, or with kill -CONT {}.", pids.join(" "))
            }
            (Condition::Stopped, _) => "Continue each in its debugger, or with kill -CONT.".into(),
            _ => "Check whether its cgroup is frozen, its host is swapping, or it is out of descriptors."
                .into(),
        };
        let held_up =
            waits.all().filter(|wait| wait.named().is_some_and(|id| job[id].condition == condition));
        remarks.push(Remark::new(kind, summary, processes()).details(waits.describe(held_up)).remedy(remedy));
    }
    remarks
}

/// A message that `wait` would have received, but for its tag or but for its source.
fn mismatch(job: &Job, wait: &Wait) -> Option<Remark> {
    if !wait.is_posted_receive() || wait.is_ahead {
        return None;
    }
    let difference = |message: &Entry| match (wait.envelope(), tags::decode(wait.mpi, message)) {
        (Some(wanted), Some(got))
            if wanted.communicator == got.communicator && wanted.collective.or(got.collective).is_none() =>
        {
            let same_source = wanted.source.is_none() || wanted.source == got.source;
            match (same_source, wanted.tag.is_none() || wanted.tag == got.tag) {
                (true, false) => Some((Kind::WrongTag, "tag")),
                (false, true) => Some((Kind::WrongSource, "source")),
                _ => None,
            }
        }
        (None, _) => message.tag.map(|_| (Kind::WrongTag, "tag")),
        _ => None,
    };
    let messages = wait.worker.unexpected.oldest.iter();
    let (message, (kind, field)) = messages
        .filter_map(|message| Some((message, difference(message)?)))
        .min_by_key(|(_, (kind, _))| *kind)?;
    let (receiver, sender) = (job[wait.waiter].process, message.peer.as_ref());
    let from = sender.map_or("a peer".into(), words::name);
    let summary = format!(
        "{} waits for a message, and holds one from {from} that differs only in its {field}",
        words::name(receiver)
    );
    let held = format!(
        "{} from {from} arrived {} ago ({})",
        words::bytes(message.size),
        words::time(message.age),
        tags::describe(wait.mpi, message)?
    );
    Some(
        Remark::new(kind, summary, [receiver].into_iter().chain(sender))
            .details([wait.describe(job), held])
            .remedy(format!("Make the send and the receive agree on the {field}.")),
    )
}

fn absent(waits: &Waits, absentee: MemberId, held: &[&Wait]) -> Remark {
    let job = waits.job;
    let process = job[absentee].process;
    let is_collective = |wait: &&Wait| wait.envelope().is_some_and(|it| it.collective.is_some());
    let skipped = if held.iter().any(is_collective) { "a collective" } else { "a send or a receive" };
    let remark = match job[absentee].condition {
        _ if Doing::of(waits, absentee).0 == Doing::Call("MPI_Finalize") => Remark::new(
            Kind::NotProgressing,
            format!("{process} is in MPI_Finalize, and others still wait for it"),
            [process],
        )
        .remedy(format!("It has skipped {skipped} that they expect. Look for a branch or an early return.")),
        Condition::Idle(away) => {
            let kind = if job[absentee].is_gone() { Kind::NotProgressing } else { Kind::Pausing };
            let summary = format!(
                "{process} is asleep outside the library, which it last called {} ago",
                words::time(away)
            );
            Remark::new(kind, summary, [process])
                .remedy("See from its stack what holds it, such as a lock, a file or input.")
        }
        _ => Remark::new(
            Kind::DeadPeer,
            format!("{process} has ended, and others still wait for it"),
            [process],
        )
        .remedy("Look at that process's output: it failed, or it left before sending all that is expected."),
    };
    remark.details(waits.describe(held.iter().copied()))
}

/// Ranks that run their own code while others can do nothing without them. A long step looks the same as an endless one.
fn busy(waits: &Waits) -> Option<Remark> {
    let job = waits.job;
    let is_busy =
        |id: MemberId| job[id].condition == Condition::Computing && job[id].away_for() >= Some(BUSY);
    let held_up = waits.stuck(|id| job[id].condition == Condition::Computing);
    let is_long =
        |wait: &&Wait| held_up.contains(&wait.waiter) && wait.entry.age >= BUSY && !wait.is_guessed();
    let direct: Vec<_> =
        waits.all().filter(is_long).filter(|wait| wait.named().is_some_and(is_busy)).collect();
    let party =
        Party::among(waits, direct.iter().filter_map(|wait| wait.named()).collect::<BTreeSet<_>>()).pop()?;
    let is_too_long = party.time >= Some(TOO_BUSY) && direct.iter().any(|wait| wait.entry.age >= TOO_BUSY);
    let held_up = Vec::from_iter(held_up);
    let summary = format!(
        "{}, and {} {}",
        party.sentence(waits),
        words::agree(party.members.len(), "holds up", "hold up"),
        job.names(&held_up)
    );
    Some(
        Remark::new(
            if is_too_long { Kind::NotProgressing } else { Kind::Busy },
            summary,
            job.processes(&party.members),
        )
        .details(waits.describe(direct))
        .remedy("If no step should take so long, look for an endless loop where the stack points."),
    )
}

#[derive(Clone, Copy, PartialEq)]
enum Traffic {
    /// Without collectives.
    Own,
    All,
}

fn is_collective(wait: &Wait) -> bool {
    wait.envelope().is_some_and(|envelope| envelope.collective.is_some())
}

fn cycles(waits: &Waits, stuck: &BTreeSet<MemberId>, traffic: Traffic) -> Vec<Remark> {
    let usable =
        |wait: &Wait| stuck.contains(&wait.waiter) && (traffic == Traffic::All || !is_collective(wait));
    waits.cycles(usable).iter().map(|cycle| cycle_of(waits, cycle)).collect()
}

fn deadlocks(waits: &Waits, stuck: &BTreeSet<MemberId>) -> Vec<Remark> {
    let (job, mut remarks) = (waits.job, cycles(waits, stuck, Traffic::All));
    if !remarks.is_empty() {
        return remarks;
    }
    // A server may wait for anyone for ever, but the ranks of an MPI job have only each other.
    let is_waiter = |id: &MemberId| {
        let is_probing = job[*id].mpi_call().is_some_and(|call| collectives::PROBES.contains(&call));
        stuck.contains(id) && (is_probing || waits.of_member(*id).iter().any(|wait| wait.mpi.is_some()))
    };
    let (waiters, others): (Vec<_>, Vec<_>) = job.ids().partition(is_waiter);
    if !waiters.is_empty() && others.iter().all(|id| job[*id].is_finalizing()) {
        let (summary, remedy) = match others.len() {
            0 => ("every rank is waiting, and none is sending".into(), "One of them must send first."),
            count => (
                format!(
                    "{} {} in MPI_Finalize, and every other rank waits for a message",
                    job.names(&others),
                    words::agree(count, "is", "are")
                ),
                "A send is missing. Look for a branch or an early return that skips it.",
            ),
        };
        let remark = Remark::new(Kind::Deadlock, summary, job.members().map(|(_, member)| member.process));
        remarks.push(remark.details(waits.describe(waits.all())).remedy(remedy));
    }
    remarks
}

fn cycle_of(waits: &Waits, cycle: &[Wait]) -> Remark {
    let processes = || cycle.iter().map(|wait| waits.job[wait.waiter].process);
    let names = words::names(processes());
    let (summary, remedy) = if cycle.len() == 1 {
        (
            format!("{names} waits on itself"),
            "Start the other half of the exchange first, with a call that does not block.",
        )
    } else if cycle.iter().all(|wait| wait.entry.operation == "send") {
        (
            format!("{names} wait on one another in a cycle: all are sending, and none is receiving"),
            "A large or synchronous send ends only when it is received. Post the receives first, or use MPI_Sendrecv.",
        )
    } else if cycle.iter().any(is_collective) {
        (
            format!("{names} wait on one another in a cycle"),
            "Check that all ranks enter the same collectives in the same order, and that every receive has a send.",
        )
    } else {
        (
            format!("{names} wait on one another in a cycle"),
            "Let one of them send first, or use MPI_Sendrecv or MPI_Irecv.",
        )
    };
    Remark::new(Kind::Deadlock, summary, processes()).details(waits.describe(cycle)).remedy(remedy)
}
