//! The service thread's part in a worker: doing the owner's work while the owner is away.
//!
//! It watches the worker's descriptors, and a timer that the owner arms when it leaves work behind. It takes over only
//! if the owner has made no progress call for a while.

use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use rucx_ucs::Result;
use rucx_ucs::service::{Handler, Watch};
use rucx_ucs::sync::Mutex;
use rucx_ucs::timer::Timer;
use rucx_uct::Poller;

use super::driver::Driver;
use super::shared::Shared;
use crate::signals::Urgency;

/// How long the owner has to answer an event itself. It grows while the owner keeps coming back.
const SHORTEST_GRACE: Duration = Duration::from_millis(1);
const LONGEST_GRACE: Duration = Duration::from_millis(16);
/// An owner that is away for less may only be waiting for a core, and reads its messages at less cost than a takeover.
const TURN_OF_OTHERS: Duration = Duration::from_millis(32);
/// The timer slows to this while nothing moves, as with a stopped peer.
const SLOWEST_TICK: Duration = Duration::from_millis(128);
/// The longest that one takeover keeps the owner, and other workers, waiting.
const SLICE: Duration = Duration::from_micros(500);
/// An owner that is inside the library for longer is not away.
const PATIENCE: Duration = Duration::from_millis(2);

/// Works until there is nothing to do, or for one slice. Says how much it did, and whether that was all.
fn take_over(driver: &mut Driver) -> (usize, bool) {
    let start = Instant::now();
    driver.takeovers += 1;
    driver.state.cx.has_served = false;
    // A thread that was asleep before the owner's last progress would have been woken by the descriptors.
    let may_have_sleeper = driver.is_unwatched;
    let mut work = driver.slow_progress();
    let is_drained = loop {
        let done = driver.advance();
        work += done;
        if done == 0 && driver.arm_transports() {
            break true;
        }
        if start.elapsed() > SLICE {
            break false;
        }
    };
    if work > 0 || driver.state.waiting_events() > 0 {
        driver.wakeup.is_armed |= may_have_sleeper;
        driver.wakeup.wake_if_armed();
    }
    (work, is_drained)
}

/// What the service thread remembers of one worker.
struct Backoff {
    grace: Duration,
    progress_at_event: u64,
    /// When that count was first seen.
    seen_at: Instant,
    /// The progress count at the last takeover, if a peer was then waiting on this worker.
    served_at: Option<u64>,
    tick: Duration,
}

/// Keeps the service thread watching a worker.
pub(crate) struct AsyncProgress(#[expect(dead_code, reason = "it is held")] Arc<OnceLock<Watches>>);

struct Watches {
    worker: Weak<Shared>,
    events: Watch<Poller>,
    grace: Watch<Timer>,
    timer: Watch<Arc<Timer>>,
    backoff: Mutex<Backoff>,
    _hooks: [Arc<dyn Handler>; 3],
}

struct Hook(Weak<OnceLock<Watches>>, fn(&Watches, &Shared));

impl Handler for Hook {
    fn on_ready(&self) {
        if let Some(watches) = self.0.upgrade().as_deref().and_then(OnceLock::get)
            && let Some(worker) = watches.worker.upgrade()
        {
            self.1(watches, &worker);
        }
    }
}

impl AsyncProgress {
    pub fn start(worker: &Arc<Shared>) -> Result<AsyncProgress> {
        let cell = Arc::new(OnceLock::new());
        let hook = |call| Arc::new(Hook(Arc::downgrade(&cell), call)) as Arc<dyn Handler>;
        let hooks = [hook(Watches::on_event), hook(Watches::on_grace_over), hook(Watches::on_tick)];
        let backoff = Backoff {
            grace: SHORTEST_GRACE,
            progress_at_event: 0,
            seen_at: Instant::now(),
            served_at: None,
            tick: Duration::ZERO,
        };
        let watches = Watches {
            worker: Arc::downgrade(worker),
            events: Watch::new(worker.poller.clone(), Arc::downgrade(&hooks[0]))?,
            grace: Watch::new(Timer::new()?, Arc::downgrade(&hooks[1]))?,
            timer: Watch::new(worker.timer.clone(), Arc::downgrade(&hooks[2]))?,
            backoff: Mutex::new(backoff),
            _hooks: hooks,
        };
        let watches = cell.get_or_init(|| watches);
        watches.events.arm();
        watches.timer.arm();
        Ok(AsyncProgress(cell))
    }
}

impl Watches {
    fn on_event(&self, worker: &Shared) {
        let (mut backoff, progress) = (self.backoff.lock(), worker.signals.progress_calls());
        worker.signals.call_attention();
        // An owner that has been away since a peer last needed it is not waited for again.
        if backoff.served_at == Some(progress) && self.visit(worker, &mut backoff, true) {
            return self.events.arm();
        }
        if std::mem::replace(&mut backoff.progress_at_event, progress) != progress {
            backoff.seen_at = Instant::now();
        }
        self.grace.get().start(backoff.grace);
        self.grace.arm();
    }

    fn on_grace_over(&self, worker: &Shared) {
        let mut backoff = self.backoff.lock();
        let is_away = worker.signals.progress_calls() == backoff.progress_at_event;
        let was_needed = is_away && self.visit(worker, &mut backoff, true) && backoff.served_at.is_some();
        backoff.grace = match was_needed || is_away && backoff.seen_at.elapsed() >= TURN_OF_OTHERS {
            true => SHORTEST_GRACE,
            false => (2 * backoff.grace).min(LONGEST_GRACE),
        };
        self.events.arm();
    }

    fn on_tick(&self, worker: &Shared) {
        let (signals, mut backoff) = (&worker.signals, self.backoff.lock());
        let (is_away, ticking, wanted) =
            (signals.tick(), signals.ticking().unwrap_or(Urgency::Later), signals.take_wanted());
        signals.call_attention();
        if !is_away && wanted >= Some(ticking) || !self.visit(worker, &mut backoff, is_away) {
            worker.timer.start(ticking.tick());
        }
        self.timer.arm();
    }

    /// Sets the timer to suit what is left, after taking over if the owner `is_away`. False if it is inside.
    fn visit(&self, worker: &Shared, backoff: &mut Backoff, is_away: bool) -> bool {
        let Some(mut driver) = worker.lock_remote(PATIENCE) else { return false };
        let (work, is_drained) = if is_away { take_over(&mut driver) } else { (0, true) };
        let (signals, is_sending, usual) =
            (&worker.signals, !driver.state.cx.lists.sending.is_empty(), Urgency::Later.tick());
        backoff.served_at =
            (is_away && (driver.state.cx.has_served || is_sending)).then(|| signals.progress_calls());
        let is_lively = signals.take_wanted().is_some() || work > 0 || !is_away;
        backoff.tick = if is_lively { usual } else { (2 * backoff.tick).clamp(usual, SLOWEST_TICK) };
        if !is_drained {
            signals.start_timer(Some(Urgency::Later), Duration::from_micros(20));
        } else if !is_away && is_sending && signals.ticking() == Some(Urgency::Soon) {
            signals.start_timer(Some(Urgency::Soon), Urgency::Soon.tick());
        } else if driver.state.is_unfinished() || driver.is_unwatched {
            // New work must not wait for a timer that has slowed.
            signals.start_timer((backoff.tick == usual).then_some(Urgency::Later), backoff.tick);
        } else {
            signals.stop_timer();
        }
        true
    }
}
