//! The service thread's part in a worker: doing the owner's work while the owner is away.
//!
//! It watches the worker's descriptors and an alarm, which the owner winds when it leaves work
//! behind. It takes over only if the owner has made no progress call for a while.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rucx_ucs::fork::Fd;
use rucx_ucs::service::{Handler, Watch};
use rucx_ucs::sync::Mutex;
use rucx_ucs::timer::Timer;
use rucx_ucs::{Error, Result};
use rucx_uct::Poller;
use rustix::event::{EventfdFlags, eventfd};

use super::Core;
use super::worker::Shared;

/// How long the owner has to answer an event itself. It grows while the owner keeps coming back.
const SHORTEST_GRACE: Duration = Duration::from_millis(1);
const LONGEST_GRACE: Duration = Duration::from_millis(16);
/// An owner that is away for less may only be waiting for a core, and reads its messages at less cost than a takeover.
const TURN_OF_OTHERS: Duration = Duration::from_millis(32);
/// The alarm slows to this while nothing moves, as with a stopped peer.
const SLOWEST_ALARM: Duration = Duration::from_millis(128);
/// The longest that one takeover keeps the owner, and other workers, waiting.
const SLICE: Duration = Duration::from_micros(500);
/// An owner that is inside the library for longer is not away.
const PATIENCE: Duration = Duration::from_millis(2);

/// How soon work that is left behind must be looked at.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Urgency {
    Later = 1,
    /// Gathered sends. Up to two ticks pass before a takeover, and they must leave within 1 ms.
    Soon = 2,
}

impl Urgency {
    fn tick(self) -> Duration {
        Duration::from_micros(if self == Urgency::Soon { 450 } else { 2000 })
    }
}

/// What the owner and the service thread know of each other without the lock.
pub(crate) struct Pulse {
    /// The owner's count of its progress calls.
    pub progress: AtomicU64,
    /// Asks the owner to look at its descriptors.
    pub attention: AtomicBool,
    /// Whether a burst was left in the transport, since every receive had been matched.
    pub is_behind: AtomicBool,
    /// The urgency with which the alarm is ticking, or zero. It changes only under the lock.
    ticking: AtomicU8,
    /// The greatest urgency of the work left behind since the last tick.
    wound: AtomicU8,
    progress_at_tick: AtomicU64,
    alarm: Arc<Timer>,
    wake_up: Fd,
}

impl Pulse {
    pub fn new() -> Result<Pulse> {
        let wake_up = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        Ok(Pulse {
            progress: AtomicU64::default(),
            attention: AtomicBool::default(),
            is_behind: AtomicBool::default(),
            ticking: AtomicU8::default(),
            wound: AtomicU8::default(),
            progress_at_tick: AtomicU64::default(),
            alarm: Arc::new(Timer::new()?),
            wake_up: Fd::new(wake_up.map_err(|error| Error::os("create an eventfd", error))?),
        })
    }

    /// Readable from [`Pulse::signal`] until [`Pulse::take_signal`].
    pub fn wake_up(&self) -> BorrowedFd<'_> {
        self.wake_up.as_fd()
    }

    #[cold]
    pub fn signal(&self) {
        // It fails only if the count is full, and then the descriptor is readable.
        let _ = rustix::io::write(&self.wake_up, &1u64.to_ne_bytes());
    }

    pub fn take_signal(&self) -> bool {
        rustix::io::read(&self.wake_up, &mut [0; 8]).is_ok()
    }

    #[inline(never)]
    fn start_alarm(&self, urgency: Urgency, delay: Duration) {
        self.ticking.store(urgency as u8, Relaxed);
        self.progress_at_tick.store(self.progress.load(Relaxed), Relaxed);
        self.alarm.start(delay);
    }
}

impl Core {
    /// Has the service thread finish what the owner leaves behind. One timer serves a whole burst.
    #[inline(always)]
    pub(super) fn wind_alarm(&self, urgency: Urgency) {
        if self.pulse.wound.load(Relaxed) < urgency as u8 {
            self.pulse.wound.store(urgency as u8, Relaxed);
        }
        if self.pulse.ticking.load(Relaxed) < urgency as u8 {
            self.pulse.start_alarm(urgency, urgency.tick());
        }
    }

    /// Works until there is nothing to do, or for one slice. Says how much it did, and whether that was all.
    fn take_over(&mut self) -> (usize, bool) {
        let start = Instant::now();
        self.counters.takeovers += 1;
        self.served = false;
        // A thread that was asleep before the owner's last progress would have been woken by the descriptors.
        let may_have_sleeper = self.is_unwatched;
        let mut work = self.do_chores();
        let is_drained = loop {
            let done = self.advance();
            work += done;
            if done == 0 && self.arm_transports() {
                break true;
            }
            if start.elapsed() > SLICE {
                break false;
            }
        };
        if work > 0 || self.waiting_events() > 0 {
            self.armed |= may_have_sleeper;
            self.wake_sleeper();
        }
        (work, is_drained)
    }
}

/// What the service thread remembers of one worker.
struct Habits {
    grace: Duration,
    progress_at_event: u64,
    /// When that count was first seen.
    seen_at: Instant,
    /// The progress count at the last takeover, if a peer was then waiting on this worker.
    served_at: Option<u64>,
    alarm_delay: Duration,
}

/// Keeps the service thread watching a worker.
pub(super) struct Sentry {
    events: Watch<Poller>,
    grace: Watch<Timer>,
    alarm: Watch<Arc<Timer>>,
    habits: Mutex<Habits>,
    _hooks: [Arc<dyn Handler>; 3],
}

struct Hook(Weak<Shared>, fn(&Sentry, &Shared));

impl Handler for Hook {
    fn on_ready(&self) {
        if let Some(worker) = self.0.upgrade() {
            worker.sentry.get().into_iter().for_each(|sentry| self.1(sentry, &worker));
        }
    }
}

impl Sentry {
    pub fn post(worker: &Arc<Shared>) -> Result<()> {
        let hook = |call| Arc::new(Hook(Arc::downgrade(worker), call)) as Arc<dyn Handler>;
        let hooks = [hook(Sentry::on_event), hook(Sentry::on_grace_over), hook(Sentry::on_alarm)];
        let habits = Habits {
            grace: SHORTEST_GRACE,
            progress_at_event: 0,
            seen_at: Instant::now(),
            served_at: None,
            alarm_delay: Duration::ZERO,
        };
        let sentry = Sentry {
            events: Watch::new(worker.poller.clone(), Arc::downgrade(&hooks[0]))?,
            grace: Watch::new(Timer::new()?, Arc::downgrade(&hooks[1]))?,
            alarm: Watch::new(worker.pulse.alarm.clone(), Arc::downgrade(&hooks[2]))?,
            habits: Mutex::new(habits),
            _hooks: hooks,
        };
        let sentry = worker.sentry.get_or_init(|| sentry);
        sentry.events.arm();
        sentry.alarm.arm();
        Ok(())
    }

    fn on_event(&self, worker: &Shared) {
        let (mut habits, progress) = (self.habits.lock(), worker.pulse.progress.load(Relaxed));
        worker.pulse.attention.store(true, Relaxed);
        // An owner that has been away since a peer last needed it is not waited for again.
        if habits.served_at == Some(progress) && self.visit(worker, &mut habits, true) {
            return self.events.arm();
        }
        if std::mem::replace(&mut habits.progress_at_event, progress) != progress {
            habits.seen_at = Instant::now();
        }
        self.grace.get().start(habits.grace);
        self.grace.arm();
    }

    fn on_grace_over(&self, worker: &Shared) {
        let mut habits = self.habits.lock();
        let is_away = worker.pulse.progress.load(Relaxed) == habits.progress_at_event;
        let was_needed = is_away && self.visit(worker, &mut habits, true) && habits.served_at.is_some();
        habits.grace = match was_needed || is_away && habits.seen_at.elapsed() >= TURN_OF_OTHERS {
            true => SHORTEST_GRACE,
            false => (2 * habits.grace).min(LONGEST_GRACE),
        };
        self.events.arm();
    }

    fn on_alarm(&self, worker: &Shared) {
        let (pulse, mut habits) = (&*worker.pulse, self.habits.lock());
        let progress = pulse.progress.load(Relaxed);
        let is_away = pulse.progress_at_tick.swap(progress, Relaxed) == progress;
        let (ticking, wound) = (pulse.ticking.load(Relaxed), pulse.wound.swap(0, Relaxed));
        pulse.attention.store(true, Relaxed);
        if !is_away && wound >= ticking.max(1) || !self.visit(worker, &mut habits, is_away) {
            let urgency = if ticking == Urgency::Soon as u8 { Urgency::Soon } else { Urgency::Later };
            pulse.alarm.start(urgency.tick());
        }
        self.alarm.arm();
    }

    /// Sets the alarm to suit what is left, after taking over if the owner `is_away`. False if it is inside.
    fn visit(&self, worker: &Shared, habits: &mut Habits, is_away: bool) -> bool {
        let Some(mut core) = worker.core.lock_remote(PATIENCE) else { return false };
        let (work, is_drained) = if is_away { core.take_over() } else { (0, true) };
        let pulse = &*worker.pulse;
        habits.served_at =
            (is_away && (core.served || !core.busy.is_empty())).then(|| pulse.progress.load(Relaxed));
        let was_wound = pulse.wound.swap(0, Relaxed) != 0;
        let is_holding =
            !is_away && pulse.ticking.load(Relaxed) == Urgency::Soon as u8 && !core.busy.is_empty();
        habits.alarm_delay = match work > 0 || was_wound || !is_away {
            true => Urgency::Later.tick(),
            false => (2 * habits.alarm_delay).clamp(Urgency::Later.tick(), SLOWEST_ALARM),
        };
        if !is_drained {
            pulse.start_alarm(Urgency::Later, Duration::from_micros(20));
        } else if is_holding {
            pulse.start_alarm(Urgency::Soon, Urgency::Soon.tick());
        } else if core.is_unfinished() {
            pulse.start_alarm(Urgency::Later, habits.alarm_delay);
            // New work must not wait for an alarm that has slowed.
            if habits.alarm_delay > Urgency::Later.tick() {
                pulse.ticking.store(0, Relaxed);
            }
        } else {
            pulse.ticking.store(0, Relaxed);
            pulse.alarm.stop();
        }
        true
    }
}
