//! Stragglers and slow links, from each worker's own account of its waiting.

use std::collections::{BTreeMap, BTreeSet};

use rucx_ucs::cost::Seconds;
use rucx_ucs::identity::Identity;
use rucx_ucs::tree::snapshot::{Awaited, Communicator, Snapshot, Waiting};

use super::job::{Condition, Job, Member, MemberId};
use super::remark::{Kind, Remark};
use crate::snapshot::words::{self, agree};

/// A younger job is still starting.
const SETTLED: Seconds = Seconds(5.0);
/// A job whose ranks wait for less of their time has no straggler worth naming.
const MUCH_WAITING: f64 = 0.3;
/// A straggler waits under this part of what the others do. Ranks that take turns at being slow all wait.
const HARDLY: f64 = 0.25;
/// Some rank must put at least this part of its waiting down to a straggler, or to a slow link.
const BLAMED: f64 = 0.25;
/// A link is judged once it has carried this much, and been waited on for this long.
const ENOUGH_BYTES: u64 = 1 << 20;
const ENOUGH_TIME: Seconds = Seconds(1.0);
const FAR_SLOWER: f64 = 5.0;
/// Messages of this mean size are waited for while they move. Shorter ones are there at once.
const BULK: u64 = 16 << 10;

/// That of the worker that waits most.
fn account<'a>(member: &Member<'a>) -> Option<&'a Waiting> {
    let accounts =
        member.now?.workers.iter().map(|worker| &worker.waiting).filter(|waiting| waiting.over.0 > 0.0);
    accounts.max_by(|a, b| a.recent_share.total_cmp(&b.recent_share))
}

fn resolve(job: &Job, waiter: MemberId, awaited: &Awaited) -> Option<MemberId> {
    match awaited {
        Awaited::Sender { communicator: Communicator::WORLD, source } => job.with_rank(*source),
        Awaited::Sender { communicator, source } => {
            job.with_rank(job[waiter].members_of(*communicator)?.get(*source)?)
        }
        Awaited::Peer(peer) | Awaited::Transfer(peer) => job.find(peer),
    }
}

/// The mean share of their time that `members` have lately waited, and whom they have waited for most.
pub fn waiting_of(job: &Job, members: &[MemberId]) -> Option<(f64, Option<MemberId>)> {
    let accounts: Vec<_> = members.iter().filter_map(|id| Some((*id, account(&job[*id])?))).collect();
    let mut by_awaited = BTreeMap::<MemberId, f64>::new();
    for (id, waiting) in &accounts {
        for (other, share) in
            waiting.recent_causes.iter().filter_map(|(cause, share)| Some((resolve(job, *id, cause)?, share)))
        {
            *by_awaited.entry(other).or_default() += share;
        }
    }
    let share = accounts.iter().map(|(_, waiting)| waiting.recent_share).sum::<f64>() / accounts.len() as f64;
    let most = by_awaited.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).map(|(id, _)| id);
    (share >= 0.01).then_some((share, most))
}

pub fn straggler(job: &Job) -> Option<Remark> {
    let ranks = job.members().filter(|(_, member)| member.process.rank.is_some() && !member.is_bypassed);
    let accounts =
        ranks.filter_map(|(id, member)| Some((id, account(member).filter(|it| it.over >= SETTLED)?)));
    let mut accounts: Vec<_> = accounts.collect();
    accounts.sort_by(|a, b| b.1.recent_share.total_cmp(&a.1.recent_share));
    let usual = accounts.get(accounts.len().checked_sub(1)? / 2)?.1.recent_share;
    let (others, seldom) =
        accounts.split_at(accounts.partition_point(|it| it.1.recent_share >= HARDLY * usual));
    // An error is a member that blames a rank of some other communicator, which may be any that sends to it.
    let blamed = others.iter().flat_map(|(id, waiting)| {
        let causes = waiting.recent_causes.iter().filter(|(cause, _)| !matches!(cause, Awaited::Transfer(_)));
        causes
            .filter(|(_, share)| *share >= BLAMED * waiting.recent_share)
            .map(|(cause, _)| resolve(job, *id, cause).ok_or(*id))
    });
    let blamed: BTreeSet<_> = blamed.collect();
    let may_be_meant = |id: MemberId| {
        let sent_to =
            job[id].now.into_iter().flat_map(Snapshot::endpoints).filter(|it| it.total_sent().messages > 0);
        let mut sent_to = sent_to.filter_map(|endpoint| job.find(endpoint.peer.as_ref()?));
        !matches!(job[id].condition, Condition::Idle(_)) && sent_to.any(|other| blamed.contains(&Err(other)))
    };
    let is_straggler = |id: MemberId| {
        (blamed.contains(&Ok(id)) || may_be_meant(id))
            && !job[id].is_gone()
            && !job[id].is_finishing()
            && job[id].condition != Condition::Unknown
    };
    let slow: Vec<_> = seldom.iter().filter(|(id, _)| is_straggler(*id)).collect();
    let own = slow.first().filter(|_| usual >= MUCH_WAITING)?.1.recent_share;
    let (slow, count): (Vec<_>, _) = (slow.iter().map(|(id, _)| *id).collect(), slow.len());
    let lost =
        others.iter().map(|(_, waiting)| waiting.recent_share - own).sum::<f64>() / accounts.len() as f64;
    let summary = format!(
        "{} {}, which costs the job {:.0}% of its ranks' time",
        job.names(&slow),
        agree(count, "is a straggler", "are stragglers"),
        100.0 * lost
    );
    let mut hosts: Vec<_> = job.processes(&slow).map(|process| process.host.clone()).collect();
    hosts.sort();
    hosts.dedup();
    let details = [
        format!(
            "lately the usual rank has waited {:.0}% of the time, and {} {:.0}%",
            100.0 * usual,
            job.names(&slow),
            100.0 * own
        ),
        format!(
            "at the others' pace, the job would be up to {:.1} times as fast",
            (1.0 - own) / (1.0 - usual).max(0.01)
        ),
    ];
    let remedy = format!("Even out the work, or see whether {} is slow or shared.", words::list(hosts));
    Some(Remark::new(Kind::Straggler, summary, job.processes(&slow)).details(details).remedy(remedy))
}

/// What one process has received from another.
struct Link<'a> {
    ends: [&'a Identity; 2],
    bytes: u64,
    /// How long the receiver has waited for data that was on its way, and for anything at all.
    in_transit: Seconds,
    waited: Seconds,
}

impl Link<'_> {
    fn seconds_per_byte(&self) -> f64 {
        self.in_transit.0 / self.bytes as f64
    }
}

/// Links are alike if they use the same transports, are both within a host or both between hosts, and both carry
/// long messages or both short ones.
pub fn slow_links(job: &Job) -> Option<Remark> {
    let mut classes = BTreeMap::<_, Vec<Link>>::new();
    for snapshot in job.snapshots() {
        for worker in &snapshot.workers {
            for endpoint in worker.endpoints.iter().filter(|endpoint| endpoint.received.bytes >= ENOUGH_BYTES)
            {
                let Some(peer) = endpoint.peer.as_ref().filter(|peer| **peer != snapshot.process) else {
                    continue;
                };
                let mut causes = worker.waiting.causes.iter();
                let in_transit =
                    causes.find(|(cause, _)| matches!(cause, Awaited::Transfer(from) if from == peer));
                let transports: Vec<_> =
                    endpoint.lanes.iter().filter_map(|lane| lane.split('/').next()).collect();
                let is_bulk = endpoint.received.bytes / endpoint.received.messages.max(1) >= BULK;
                classes.entry((transports, peer.host == snapshot.process.host, is_bulk)).or_default().push(
                    Link {
                        ends: [peer, &snapshot.process],
                        bytes: endpoint.received.bytes,
                        in_transit: in_transit.map_or(Seconds(0.0), |(_, time)| *time),
                        waited: worker.waiting.total,
                    },
                );
            }
        }
    }
    let (mut ends, mut details) = (Vec::new(), Vec::new());
    for ((transports, ..), mut links) in classes {
        links.sort_by(|a, b| b.seconds_per_byte().total_cmp(&a.seconds_per_byte()));
        let usual = links[links.len() / 2].seconds_per_byte();
        let is_slow = |link: &&Link| {
            link.in_transit.0 >= ENOUGH_TIME.0.max(BLAMED * link.waited.0)
                && link.seconds_per_byte() > FAR_SLOWER * usual
        };
        for link in links.iter().filter(is_slow) {
            ends.extend(link.ends);
            details.push(format!(
                "{} from {} to {} over {} took {} of waiting, where the usual link would take {}",
                words::bytes(link.bytes),
                link.ends[0],
                link.ends[1],
                transports.join(" and "),
                words::time(link.in_transit),
                words::time(Seconds(usual * link.bytes as f64))
            ));
        }
    }
    let count = details.len();
    let links = if count == 1 { "a link is".into() } else { format!("{count} links are") };
    let summary = format!("{links} far slower than {} like", agree(count, "its", "their"));
    let remedy = "Check the cables, ports and error counters there, and whether the sender shares its core.";
    (count > 0).then(|| Remark::new(Kind::SlowLink, summary, ends).details(details).remedy(remedy))
}
