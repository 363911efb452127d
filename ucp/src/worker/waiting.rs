//! How long a worker's owner spins with nothing to do, and for whom.
//!
//! All of it is done in progress calls that found nothing, so no message pays for it. Nothing here allocates.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use rucx_ucs::clock::Stamp;
use rucx_ucs::identity::Rank;
use rucx_ucs::tree::snapshot::{Bits, Communicator, Mpi};
use rucx_ucs::tree::tags::Envelope;
use rucx_ucs::{crowding, tree};

use crate::conn::Cx;
use crate::ops::State;
use crate::request::{Op, Request, Stage};
use crate::types::{ConnId, RequestId};

/// A caller that uses more of the processor for each call to progress is computing between them.
const SPIN: Duration = Duration::from_micros(50);
/// Each time that so much waiting has gathered, it is put down to whatever is then awaited.
const SAMPLE: Duration = Duration::from_millis(4);
/// So much of the pool of requests may be searched for each sample. A larger one is searched that much more seldom.
const SEARCHED_PER_SAMPLE: usize = 512 << 10;
/// The time over which the recent share is averaged.
const MEMORY: Duration = Duration::from_secs(60);
const CAUSES: usize = 16;

/// Open MPI may yield in each call. It then makes few calls in a whole wait, and the time before the first reading is
/// lost. So after a long gap, its next few readings are this close together.
const CALLS_PER_CLOSE_READING: u32 = 4;
const CLOSE_READINGS: u8 = 16;

/// Measures the gaps between an idle worker's readings of the clock.
pub(super) struct Stopwatch {
    last_reading: Instant,
    may_yield: bool,
    close_readings: u8,
    unsampled: Duration,
    /// Long gaps, which are judged together because that takes a system call.
    unjudged: Duration,
    /// The thread's processor time and the count of empty calls, when this wait's gaps were last judged.
    mark: Option<(Duration, u32)>,
}

impl Stopwatch {
    pub fn new(now: Instant, mpi: Option<Mpi>) -> Stopwatch {
        let may_yield = mpi == Some(Mpi::OpenMpi);
        Stopwatch {
            last_reading: now,
            may_yield,
            close_readings: 0,
            unsampled: Duration::ZERO,
            unjudged: Duration::ZERO,
            mark: None,
        }
    }

    /// The last reading was `calls` before this one, unless those are all of this wait's `empty_calls`.
    pub fn read(&mut self, now: Instant, empty_calls: u32, calls: u32) {
        let gap = now - std::mem::replace(&mut self.last_reading, now);
        let is_long = gap >= SPIN * calls;
        self.close_readings = if is_long { CLOSE_READINGS } else { self.close_readings.saturating_sub(1) };
        if empty_calls == calls {
            (self.mark, self.unjudged) = (None, Duration::ZERO);
        } else if !is_long {
            self.unsampled += gap;
        } else if self.unjudged + gap < SAMPLE {
            self.unjudged += gap;
        } else {
            let gaps = std::mem::take(&mut self.unjudged) + gap;
            if self.was_off_core(empty_calls) {
                self.unsampled += gaps;
            }
        }
    }

    pub fn most_calls_per_reading(&self) -> u32 {
        if self.may_yield && self.close_readings > 0 { CALLS_PER_CLOSE_READING } else { u32::MAX }
    }

    /// A long gap is waiting too if the thread slept through it, or another had its core.
    #[cold]
    fn was_off_core(&mut self, empty_calls: u32) -> bool {
        let used = crowding::time_running();
        self.mark.replace((used, empty_calls)).is_some_and(|(used_before, calls_before)| {
            used.saturating_sub(used_before) < SPIN * empty_calls.wrapping_sub(calls_before)
        })
    }

    pub fn has_sample(&self) -> bool {
        self.unsampled >= SAMPLE
    }

    pub fn take_sample(&mut self) -> Option<Duration> {
        self.has_sample().then(|| std::mem::take(&mut self.unsampled))
    }
}

/// What a wait is put down to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cause {
    /// A message that this rank of an MPI's communicator has yet to send.
    Sender(Communicator, Rank),
    /// A peer that has yet to receive, or to answer.
    Peer(ConnId),
    /// Data that is on its way from a peer.
    Transfer(ConnId),
}

/// The waiting that has been put down to one cause.
#[derive(Clone, Copy)]
struct Blame {
    cause: Cause,
    total: Duration,
    /// Seconds, weighted as the account's `recent` ones are.
    recent: f64,
}

/// The account of a worker's waiting.
pub(crate) struct Waiting {
    pub mpi: Option<Mpi>,
    pub opened: Instant,
    pub total: Duration,
    /// The seconds of waiting, each weighted by how recent it was at that moment.
    recent: (f64, Instant),
    /// What has been waited since the requests were last searched for a cause.
    unblamed: Duration,
    /// The greatest causes of late. A new one takes the place of the least.
    causes: [Option<Blame>; CAUSES],
}

impl Waiting {
    pub fn new() -> Waiting {
        let opened = Instant::now();
        let (mpi, total) = (tree::loaded_mpi(), Duration::ZERO);
        Waiting { mpi, opened, total, recent: (0.0, opened), unblamed: total, causes: [None; CAUSES] }
    }

    pub fn add(&mut self, waited: Duration, state: &mut State) {
        self.add_at(Instant::now(), waited);
        if !self.is_search_due(state.cx.requests.bytes_held()) {
            return;
        }
        // Only an MPI's posted receives name a sender.
        if self.mpi.is_some() {
            state.with_all_open();
        }
        self.blame(self.awaited(&state.cx).map(|(_, cause)| cause));
    }

    fn add_at(&mut self, now: Instant, waited: Duration) {
        let fading = weight(now - self.recent.1);
        self.total += waited;
        self.unblamed += waited;
        self.recent = (self.recent.0 * fading + waited.as_secs_f64(), now);
        self.causes.iter_mut().flatten().for_each(|blame| blame.recent *= fading);
    }

    fn is_search_due(&self, pool_bytes: usize) -> bool {
        self.unblamed.div_duration_f64(SAMPLE) >= (pool_bytes / SEARCHED_PER_SAMPLE) as f64
    }

    fn blame(&mut self, cause: Option<Cause>) {
        let waited = std::mem::take(&mut self.unblamed);
        let Some(cause) = cause else { return };
        let recent = |slot: &Option<Blame>| slot.map_or(-1.0, |blame| blame.recent);
        if let Some(known) = self.causes.iter_mut().flatten().find(|known| known.cause == cause) {
            known.total += waited;
            known.recent += waited.as_secs_f64();
        } else if let Some(least) = self.causes.iter_mut().min_by(|a, b| recent(a).total_cmp(&recent(b))) {
            *least = Some(Blame { cause, total: waited, recent: waited.as_secs_f64() });
        }
    }

    /// A receive whose data is on its way, or else the newest operation that names another process. Older ones are
    /// likelier to have been posted ahead, as is a named receive that one from any source has followed.
    pub fn awaited(&self, cx: &Cx) -> Option<(RequestId, Cause)> {
        let (now, mut named, mut receive) = (Stamp::read(), None, None);
        for (id, request) in cx.requests.iter() {
            // Ids wrap round, so they only order the requests of one tick.
            let newness = (Reverse(request.since.age_at(now)), id);
            if let Some(wanted) = self.wanted(request) {
                let cause = wanted.source.map(|source| Cause::Sender(wanted.communicator, source));
                receive = receive.into_iter().chain([(newness, cause)]).max_by_key(|it| it.0);
            } else if let Some(cause) = connected_cause(cx, request) {
                let order = (matches!(cause, Cause::Transfer(_)), newness);
                named = named.into_iter().chain([(order, cause)]).max_by_key(|it| it.0);
            }
        }
        let receive = receive.and_then(|(newness, cause)| Some(((false, newness), cause?)));
        named.into_iter().chain(receive).max_by_key(|it| it.0).map(|((_, (_, id)), cause)| (id, cause))
    }

    /// What an MPI's posted receive asks for.
    fn wanted(&self, request: &Request) -> Option<Envelope> {
        let (Op::TagReceive { mask }, Stage::Posted) = (&request.op, request.stage) else { return None };
        Envelope::decode(self.mpi?, Bits(request.label().tag?.0), Some(Bits(mask.0)))
    }

    pub fn causes(&self) -> impl Iterator<Item = (Cause, Duration)> {
        self.causes.iter().flatten().map(|blame| (blame.cause, blame.total))
    }

    /// Each cause's part of the recent share.
    pub fn recent_causes(&self, now: Instant) -> impl Iterator<Item = (Cause, f64)> {
        self.causes.iter().flatten().map(move |blame| (blame.cause, self.share(blame.recent, now)))
    }

    /// The part of about the last minute that went on waiting, from 0 to 1.
    pub fn recent_share(&self, now: Instant) -> f64 {
        self.share(self.recent.0, now)
    }

    fn share(&self, recent: f64, now: Instant) -> f64 {
        let whole = MEMORY.as_secs_f64() * (1.0 - weight(now - self.opened));
        if whole > 0.0 { (recent * weight(now - self.recent.1) / whole).min(1.0) } else { 0.0 }
    }
}

fn connected_cause(cx: &Cx, request: &Request) -> Option<Cause> {
    let conn = cx.endpoints.get(request.endpoint).map_or(request.conn, |endpoint| endpoint.conn);
    match (&request.op, request.stage) {
        (Op::TagReceive { .. }, Stage::Posted) => None,
        _ if cx.conns.get(conn).is_none() => None,
        (Op::TagReceive { .. }, _) => Some(Cause::Transfer(conn)),
        _ => Some(Cause::Peer(conn)),
    }
}

fn weight(age: Duration) -> f64 {
    (-age.div_duration_f64(MEMORY)).exp()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_share_follows_the_last_minutes_and_the_greatest_cause_is_kept() {
        let (mut waiting, second) = (Waiting::new(), Duration::from_secs(1));
        let start = waiting.opened;
        for step in 1..=600 {
            let cause = Cause::Peer(ConnId(if step % 2 == 0 { 0 } else { step.into() }));
            waiting.add_at(start + step * second, second / 2);
            waiting.blame(Some(cause));
        }
        assert!((waiting.recent_share(start + 600 * second) - 0.5).abs() < 0.01);
        assert!(waiting.recent_share(start + 900 * second) < 0.01);
        let greatest = waiting.causes().max_by_key(|(_, time)| *time);
        assert!(greatest == Some((Cause::Peer(ConnId(0)), 150 * second)));
    }

    #[test]
    fn a_cause_that_comes_late_soon_outweighs_hours_of_others() {
        let (mut waiting, second) = (Waiting::new(), Duration::from_secs(1));
        let (start, late, hours) = (waiting.opened, Cause::Peer(ConnId(99)), 36_000);
        for step in 1..=hours + 60 {
            let is_late = step > hours && step % 4 != 0;
            waiting.add_at(start + step * second, second / 2);
            waiting.blame(Some(if is_late { late } else { Cause::Peer(ConnId((step % 26).into())) }));
        }
        let now = start + (hours + 60) * second;
        let (cause, share) = waiting.recent_causes(now).max_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
        assert!(cause == late && share > waiting.recent_share(now) / 3.0, "{share}");
    }

    #[test]
    fn a_large_pool_is_searched_more_seldom_and_no_waiting_is_lost() {
        let (mut waiting, mut searches) = (Waiting::new(), 0);
        for step in 1..=80 {
            waiting.add_at(waiting.opened + step * SAMPLE, SAMPLE);
            if waiting.is_search_due(8 * SEARCHED_PER_SAMPLE) {
                waiting.blame(Some(Cause::Peer(ConnId(0))));
                searches += 1;
            }
        }
        assert_eq!((searches, waiting.causes().map(|(_, time)| time).sum()), (10, 80 * SAMPLE));
    }

    #[test]
    fn computing_between_calls_is_not_waiting_and_sleeping_is() {
        let gathered = |between: fn()| {
            let start = Instant::now();
            let mut stopwatch = Stopwatch::new(start, None);
            for calls in 1..=3 {
                between();
                stopwatch.read(start + calls * SAMPLE, 100 * calls, 1);
            }
            stopwatch.take_sample()
        };
        let compute = || {
            let start = crowding::time_running();
            while crowding::time_running() - start < 200 * SPIN {}
        };
        assert_eq!([gathered(compute), gathered(|| ())], [None, Some(2 * SAMPLE)]);
    }
}
