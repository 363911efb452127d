//! A worker's waiting: what snapshots say of it, and the warning when it has gone on too long.

use std::env;
use std::time::{Duration, Instant};

use rucx_ucs::cost::Seconds;
use rucx_ucs::identity::Identity;
use rucx_ucs::sync::Mutex;
use rucx_ucs::tree::snapshot::{self, Awaited, Communicator};
use rucx_ucs::tree::tags;

use super::queues;
use crate::types::ConnId;
use crate::worker::{Cause, Driver};

/// How often, in the time after which it warns, it checks whether anything has moved.
const CHECKS: u32 = 16;

pub(super) fn summarize(driver: &Driver) -> snapshot::Waiting {
    let (account, now, mut summary) = (&driver.waiting, Instant::now(), snapshot::Waiting::default());
    let seconds = |time: Duration| Seconds(time.as_secs_f64());
    (summary.over, summary.total) = (seconds(now - account.opened), seconds(account.total));
    (summary.recent_share, summary.current) = (account.recent_share(now), seconds(driver.idle.quiet_for()));
    let causes = account.causes().filter_map(|(cause, time)| Some((awaited(driver, cause)?, seconds(time))));
    summary.causes = causes.collect();
    let recent =
        account.recent_causes(now).filter_map(|(cause, share)| Some((awaited(driver, cause)?, share)));
    summary.recent_causes = recent.collect();
    summary
}

fn awaited(driver: &Driver, cause: Cause) -> Option<Awaited> {
    let peer = |conn: ConnId| Some(driver.state.cx.conns.get(conn)?.profile.as_ref()?.identity.clone());
    Some(match cause {
        Cause::Sender(communicator, source) => Awaited::Sender { communicator, source },
        Cause::Peer(conn) => Awaited::Peer(peer(conn)?),
        Cause::Transfer(conn) => Awaited::Transfer(peer(conn)?),
    })
}

/// Warns, once for each stall, when an MPI's rank has waited long with nothing moving.
pub(crate) struct StallAlarm {
    limit: Duration,
    slurm_job: Option<u32>,
    seen: Mutex<Seen>,
}

/// Times are the worker's total of waiting.
#[derive(Default)]
struct Seen {
    checked_at: Duration,
    activity: Option<u64>,
    moved_at: Duration,
    has_warned: bool,
}

impl StallAlarm {
    pub fn after(limit: Duration) -> StallAlarm {
        StallAlarm {
            limit,
            slurm_job: env::var("SLURM_JOB_ID").ok().and_then(|id| id.parse().ok()),
            seen: Mutex::default(),
        }
    }

    /// To be called when the worker's total of waiting has grown.
    #[cold]
    pub fn check(&self, driver: &Driver) {
        let (mut seen, total) = (self.seen.lock(), driver.waiting.total);
        if driver.waiting.mpi.is_none() || total - seen.checked_at < self.limit / CHECKS {
            return;
        }
        seen.checked_at = total;
        let activity = queues::activity(driver, [0; 3]);
        if seen.activity.replace(activity) != Some(activity) {
            (seen.moved_at, seen.has_warned) = (total, false);
        } else if !seen.has_warned && total - seen.moved_at >= self.limit {
            seen.has_warned = warn(driver, self.slurm_job).is_some();
        }
    }
}

/// A rank that waits for nobody in particular may be a server, and stays quiet.
fn warn(driver: &Driver, slurm_job: Option<u32>) -> Option<()> {
    let (id, cause) = driver.waiting.awaited(&driver.state.cx)?;
    let entry = queues::request_entry(&driver.state, id, driver.state.cx.requests.get(id)?);
    let other = match awaited(driver, cause)? {
        Awaited::Sender { communicator: Communicator::WORLD, source } => format!("rank {}", source.0),
        Awaited::Sender { communicator, source } => format!("rank {} of {communicator}", source.0),
        Awaited::Peer(peer) | Awaited::Transfer(peer) => peer.to_string(),
    };
    let action = match entry.operation.as_str() {
        "receive" => "to receive from".into(),
        "send" => "to send to".into(),
        operation => format!("for its {operation} with"),
    };
    let tag = tags::describe(driver.waiting.mpi, &entry).map(|tag| format!(" ({tag})")).unwrap_or_default();
    let (us, seconds) = (Identity::ours(), entry.age.0);
    let command = match slurm_job {
        Some(job) => format!("`rucx doctor --job {job}`"),
        None => format!("`rucx doctor {}` on {}", us.pid.0, us.host.escape_debug()),
    };
    rucx_ucs::warn!("{us} has waited {seconds:.0} s {action} {other}{tag}, and nothing moves; run {command}");
    Some(())
}
