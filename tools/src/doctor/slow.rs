//! Why a job is slower than it could be.

use std::collections::{BTreeMap, BTreeSet};

use rucx_ucs::cost::Seconds;
use rucx_ucs::identity::Identity;
use rucx_ucs::tree::snapshot::{Endpoint, Snapshot};
use rucx_ucs::tree::tags;

use super::job::Job;
use super::remark::{Kind, Remark};
use crate::snapshot::words;

/// An unexpected queue that is shorter, or grows by less between samples, is ordinary.
const LONG_QUEUE: u64 = 1000;
const GROWTH: u64 = 100;
/// A cache that misses less often between samples costs too little to mention.
const MANY_MISSES: u64 = 100;
/// A sender that is refused room for less time is only being paced.
const STALLED: Seconds = Seconds(1.0);
const BUDGET: &str = "UCX_UNEXPECTED_BUDGET";
const AMPLE_MEMLOCK: u64 = 64 << 20;

pub fn examine(job: &Job) -> Vec<Remark> {
    let mut remarks = Vec::new();
    for (before, now) in job.members().filter_map(|(_, member)| member.before.zip(member.now)) {
        remarks.extend(growing_queues(before, now));
        remarks.extend(thrashing_caches(before, now));
    }
    remarks.extend(over_budget(job));
    remarks.extend(local_tcp(job));
    remarks.extend(rdma_unused(job));
    remarks.extend(cma_refused(job));
    remarks.extend(low_memlock(job));
    remarks.extend(oversubscribed(job));
    remarks
}

fn growing_queues(before: &Snapshot, now: &Snapshot) -> impl Iterator<Item = Remark> {
    now.workers.iter().filter_map(|worker| {
        let then = &before.workers.iter().find(|then| then.path == worker.path)?.unexpected;
        let queue = &worker.unexpected;
        // The root of a gather may hold a message from every rank.
        let long = LONG_QUEUE.max(2 * u64::from(now.ranks.unwrap_or(0)));
        if queue.count < long || queue.count.saturating_sub(then.count) < GROWTH {
            return None;
        }
        let summary = format!(
            "the unexpected queue of {} grew from {} to {} messages ({}) in {}",
            now.process,
            then.count,
            queue.count,
            words::bytes(queue.bytes),
            words::time(Seconds(now.time.0 - before.time.0))
        );
        let oldest = queue.oldest.first().map(|message| {
            let from = message.peer.as_ref().map_or("a peer".into(), words::name);
            let tag = tags::describe(now.mpi, message).unwrap_or_else(|| "no tag".into());
            format!("the oldest came from {from} {} ago ({tag})", words::time(message.age))
        });
        Some(
            Remark::new(Kind::GrowingQueue, summary, [&now.process]).details(oldest).remedy(
                "Receive these messages sooner, or pace the sender with an occasional synchronous send.",
            ),
        )
    })
}

fn over_budget(job: &Job) -> Option<Remark> {
    let (mut senders, mut receivers) = (Vec::new(), BTreeSet::new());
    for snapshot in job.snapshots() {
        for worker in &snapshot.workers {
            let refusing = worker.endpoints.iter().filter(|endpoint| endpoint.is_refused);
            for peer in refusing.filter_map(|endpoint| endpoint.peer.as_ref()) {
                if worker
                    .pending
                    .oldest
                    .iter()
                    .any(|entry| entry.peer.as_ref() == Some(peer) && entry.age >= STALLED)
                {
                    senders.push(&snapshot.process);
                    receivers.extend(job.find(peer));
                }
            }
        }
    }
    let receivers = Vec::from_iter(receivers);
    let details = receivers.iter().filter_map(|id| {
        let now = job[*id].now?;
        let count: u64 = now.workers.iter().map(|worker| worker.unexpected.count).sum();
        let budget = &now.config.iter().find(|setting| setting.name == BUDGET)?.value;
        Some(format!(
            "{} holds {count} messages that it has not received, with {BUDGET}={budget}",
            now.process
        ))
    });
    let summary = format!(
        "{} cannot send, since {BUDGET} is spent at {}",
        words::names(senders),
        job.names(&receivers)
    );
    let remedy = format!("Post the receives sooner, or raise {BUDGET} there.");
    (!receivers.is_empty()).then(|| {
        Remark::new(Kind::OverBudget, summary, job.processes(&receivers)).details(details).remedy(remedy)
    })
}

fn thrashing_caches(before: &Snapshot, now: &Snapshot) -> impl Iterator<Item = Remark> {
    now.caches.iter().filter_map(|cache| {
        let then = before.caches.iter().find(|then| then.domain == cache.domain)?;
        let (hits, misses) = (cache.hits.saturating_sub(then.hits), cache.misses.saturating_sub(then.misses));
        let evictions = cache.evictions.saturating_sub(then.evictions);
        let unmaps = cache.invalidations.saturating_sub(then.invalidations);
        // A cache that is only filling up misses too, but drops nothing.
        if misses < MANY_MISSES || misses <= hits || evictions.saturating_add(unmaps) < misses / 2 {
            return None;
        }
        let summary = format!("the registration cache of {} on {} is thrashing", now.process, cache.domain);
        let counts = format!("{misses} misses, {hits} hits, {evictions} evictions and {unmaps} unmaps between the samples");
        Some(Remark::new(Kind::ThrashingCache, summary, [&now.process]).details([counts]).remedy(if evictions >= unmaps {
            "Raise UCX_RCACHE_MAX_SIZE, and UCX_RCACHE_MAX_STALE and UCX_RCACHE_MAX_REGIONS if they are set, or use fewer buffers."
        } else {
            "Reuse buffers, or keep malloc from unmapping them: raise MALLOC_MMAP_THRESHOLD_ and MALLOC_TRIM_THRESHOLD_."
        }))
    })
}

/// The processes at both ends of same-host endpoints for which `reason` gives one, by that reason.
fn local_pairs<'a>(
    job: &Job<'a>,
    reason: impl Fn(&'a Endpoint) -> Option<&'a str>,
) -> BTreeMap<&'a str, Vec<&'a Identity>> {
    let mut by_reason = BTreeMap::<_, Vec<_>>::new();
    for snapshot in job.snapshots() {
        for endpoint in snapshot.endpoints() {
            if let Some(peer) = &endpoint.peer
                && peer.host == snapshot.process.host
                && *peer != snapshot.process
                && let Some(reason) = reason(endpoint)
            {
                by_reason.entry(reason).or_default().extend([&snapshot.process, peer]);
            }
        }
    }
    by_reason
}

fn uses(endpoint: &Endpoint, transport: &str) -> bool {
    endpoint.lanes.iter().any(|lane| lane.split('/').next() == Some(transport))
}

fn rejection<'a>(endpoint: &'a Endpoint, transport: &str) -> Option<&'a str> {
    endpoint
        .rejected
        .iter()
        .find(|rejection| rejection.transport == transport)
        .map(|rejection| &*rejection.reason)
}

fn local_tcp(job: &Job) -> Option<Remark> {
    let by_reason = local_pairs(job, |endpoint| {
        (uses(endpoint, "tcp") && !uses(endpoint, "shm"))
            .then(|| rejection(endpoint, "shm").unwrap_or("no reason was recorded"))
    });
    let processes = || by_reason.values().flatten().copied();
    let summary = format!("{} talk over TCP to peers on the same host", words::names(processes()));
    let remedy = if by_reason.keys().any(|reason| reason.contains("UCX_TLS")) {
        "Unset UCX_TLS, or add shm to it."
    } else {
        "Shared memory needs both processes to have one user and one network namespace, and to allow shm."
    };
    let reasons = by_reason.keys().map(|reason| format!("shm was rejected: {reason}"));
    (!by_reason.is_empty())
        .then(|| Remark::new(Kind::LocalTcp, summary, processes()).details(reasons).remedy(remedy))
}

/// A process records a rejection of `rdma` only if it has a device, or was asked to use one, and is on TCP.
fn rdma_unused(job: &Job) -> Option<Remark> {
    let mut by_reason = BTreeMap::<&str, (Vec<&Identity>, Vec<&Identity>)>::new();
    for snapshot in job.snapshots() {
        for endpoint in snapshot.endpoints() {
            if let Some(reason) = rejection(endpoint, "rdma") {
                let (processes, peers) = by_reason.entry(reason).or_default();
                processes.push(&snapshot.process);
                peers.extend(&endpoint.peer);
            }
        }
    }
    let processes = || by_reason.values().flat_map(|(processes, _)| processes).copied();
    let summary = format!("RDMA goes unused, and TCP carries traffic of {}", words::names(processes()));
    let reasons = by_reason
        .iter()
        .map(|(reason, (_, peers))| format!("to {}: {reason}", words::names(peers.iter().copied())));
    let remedy = "Check the ports with rucx info -d on both hosts, or set UCX_TLS=^rc if TCP is meant.";
    (!by_reason.is_empty())
        .then(|| Remark::new(Kind::RdmaUnused, summary, processes()).details(reasons).remedy(remedy))
}

fn cma_refused(job: &Job) -> Option<Remark> {
    let by_reason = local_pairs(job, |endpoint| rejection(endpoint, "cma").filter(|_| uses(endpoint, "shm")));
    let processes = || by_reason.values().flatten().copied();
    let summary = format!("{} copy large messages twice, as they cannot use CMA", words::names(processes()));
    let reasons = by_reason.keys().map(|reason| format!("cma was rejected: {reason}"));
    (!by_reason.is_empty()).then(|| Remark::new(Kind::CmaRefused, summary, processes()).details(reasons))
}

fn low_memlock(job: &Job) -> Option<Remark> {
    let limited = || {
        job.snapshots().filter(|snapshot| snapshot.memlock_limit.is_some_and(|limit| limit < AMPLE_MEMLOCK))
    };
    let lowest = limited().filter_map(|snapshot| snapshot.memlock_limit).min()?;
    let summary = format!(
        "only {} of memory may be locked (ulimit -l), which matters only for RDMA",
        words::bytes(lowest)
    );
    Some(Remark::new(Kind::LowMemlock, summary, limited().map(|snapshot| &snapshot.process)))
}

fn oversubscribed(job: &Job) -> Vec<Remark> {
    let mut hosts = BTreeMap::<&str, (Vec<&Identity>, BTreeSet<usize>)>::new();
    for snapshot in job.snapshots().filter(|snapshot| !snapshot.cpus.is_empty()) {
        let (processes, cpus) = hosts.entry(&snapshot.process.host).or_default();
        processes.push(&snapshot.process);
        cpus.extend(&snapshot.cpus);
    }
    let crowded = hosts.into_iter().filter(|(_, (processes, cpus))| processes.len() > cpus.len());
    let remarks = crowded.map(|(host, (processes, cpus))| {
        let cores = if cpus.len() == 1 { "1 core".into() } else { format!("{} cores", cpus.len()) };
        Remark::new(
            Kind::Oversubscribed,
            format!("{} processes share {cores} on {host}", processes.len()),
            processes,
        )
    });
    remarks.collect()
}
