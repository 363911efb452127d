//! What the doctor could not see, and how to let it.

use std::collections::BTreeMap;

use rucx_ucs::identity::{Identity, Rank};

use super::doing::{Doing, Party};
use super::job::{Condition, Job, LONG_IDLE, MemberId};
use super::remark::{Kind, Remark};
use super::waits::{Wait, Waits};
use crate::snapshot::Gap;
use crate::snapshot::words::{self, agree};

pub const LOOK_FURTHER: &str = "Look at every host, with rucx doctor --job ID or --hosts A,B. \
    In a container, run it inside. A process with UCX_VFS_ENABLE=n is hidden.";

/// The members of which there are not two samples, and the ranks of which nothing is known at all.
pub fn members(job: &Job) -> Option<Remark> {
    let unknown =
        job.members().map(|(_, member)| member).filter(|member| member.condition == Condition::Unknown);
    let unknown: Vec<_> = unknown.collect();
    let known: Vec<_> = job.members().filter_map(|(_, member)| member.process.rank).collect();
    // Outside MPI, the launcher's other processes need not use rucx.
    let size = job.snapshots().filter(|now| now.mpi.is_some()).filter_map(|now| now.ranks).max().unwrap_or(0);
    let mut ranks: Vec<_> =
        (0..size.min(1 << 24)).map(Rank).filter(|rank| known.binary_search(rank).is_err()).collect();
    let names = match (&unknown[..], &ranks[..]) {
        ([], []) => return None,
        (_, []) => words::names(unknown.iter().map(|member| member.process)),
        _ => {
            ranks.extend(unknown.iter().filter_map(|member| member.process.rank));
            ranks.sort();
            words::ranks(&ranks)
        }
    };
    let mut hosts: Vec<_> = unknown.iter().map(|member| member.process.host.clone()).collect();
    hosts.sort();
    hosts.dedup();
    let hosts = (!hosts.is_empty()).then(|| format!("on {}", words::list(hosts)));
    let unreadable =
        unknown.iter().filter_map(|member| Some(format!("{}: {}", member.process, member.unreadable?)));
    let summary = format!("without two samples of {names}, a fault may have been missed");
    let remark = Remark::new(Kind::NotSampled, summary, unknown.iter().map(|member| member.process));
    Some(remark.details(hosts.into_iter().chain(unreadable)).remedy(LOOK_FURTHER))
}

/// The ranks that have waited long for something that only their stacks could tell.
pub fn unexplained(waits: &Waits) -> Option<Remark> {
    let job = waits.job;
    let is_obscure = |id: &MemberId| {
        let (member, own) = (&job[*id], waits.of_member(*id));
        member.condition == Condition::Waiting
            && member.is_mpi()
            && member.stacks().is_empty()
            && (own.is_empty() || own.iter().any(Wait::is_guessed))
            && Doing::of(waits, *id).1 >= Some(LONG_IDLE)
    };
    let obscure: Vec<_> = job.ids().filter(is_obscure).collect();
    let summary = format!("without stacks, it cannot tell what holds up {}", job.names(&obscure));
    let details = Party::among(waits, obscure.iter().copied()).into_iter().map(|party| party.sentence(waits));
    (!obscure.is_empty()).then(|| {
        Remark::new(Kind::Unexplained, summary, job.processes(&obscure))
            .details(details)
            .remedy("Let it read the stacks: run it as root, or start the ranks with rucx run --watchdog.")
    })
}

/// The ranks of Open MPI that wait at a window with nothing under way in rucx. Its windows have other ways.
pub fn windows(job: &Job) -> Option<Remark> {
    let is_at_window = |id: &MemberId| {
        let member = &job[*id];
        member.condition == Condition::Waiting
            && member.mpi_call().is_some_and(|call| call.starts_with("MPI_Win_"))
            && member.may_bypass_at_windows()
    };
    let waiting: Vec<_> = job.ids().filter(is_at_window).collect();
    let summary = format!("the traffic of a window may bypass rucx, and may hold up {}", job.names(&waiting));
    (!waiting.is_empty()).then(|| {
        Remark::new(Kind::Bypassed, summary, job.processes(&waiting))
            .remedy("Open MPI sends that through rucx only if the job is started with --mca osc ucx,sm.")
    })
}

pub fn gaps(gaps: &[Gap]) -> Vec<Remark> {
    let (mut hosts, mut by_cause) = (BTreeMap::new(), BTreeMap::<_, Vec<&Identity>>::new());
    for gap in gaps {
        match gap {
            Gap::Host { host, cause } => _ = hosts.insert(host, cause),
            Gap::OnUcx { process, library } => {
                let cause = format!("some processes have loaded UCX ({library}), and not rucx");
                by_cause.entry((Kind::OnUcx, cause)).or_default().push(process);
            }
            Gap::Bypassed { process, cause } => {
                by_cause.entry((Kind::Bypassed, cause.clone())).or_default().push(process)
            }
        }
    }
    let remarks = by_cause.into_iter().map(|((kind, cause), processes)| {
        Remark::new(kind, cause, processes.iter().copied()).details([words::names(processes)]).remedy(match kind {
            Kind::OnUcx => "Start each rank with rucx run. LD_LIBRARY_PATH is not enough for a program that has an RPATH.",
            _ => "Those messages cannot be seen until the job is started again with that changed.",
        })
    });
    let names = words::list(hosts.keys().map(|host| host.to_string()).collect());
    let missing = (!hosts.is_empty()).then(|| {
        Remark::new(
            Kind::HostMissing,
            format!("{} {names} gave no snapshots", agree(hosts.len(), "host", "hosts")),
            [],
        )
        .details(hosts.iter().map(|(host, cause)| format!("{host}: {cause}")))
        .remedy("A host that is down or hung may itself be the fault. If it is only slow, raise --timeout.")
    });
    missing.into_iter().chain(remarks).collect()
}
