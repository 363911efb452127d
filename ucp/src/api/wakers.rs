//! Wakes the tasks and threads that sleep on a worker.
//!
//! A sleeper arms the worker and leaves its waker here. When the worker's descriptor turns readable, the
//! service thread wakes one sleeper, which progresses the worker and so wakes exactly those whose operations
//! have ended. That one may never be polled again, and any other use of the worker may undo the arming. So
//! whenever there are sleepers and the worker is not known to be armed, a timer runs, and wakes them all
//! unless somebody is progressing. An idle worker is armed, and runs no timer.

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::time::Duration;

use rucx_ucs::fork::Fd;
use rucx_ucs::futex::Mutex;
use rucx_ucs::service::{Handler, Watch};
use rucx_ucs::timer::Timer;
use rucx_ucs::{Error, Result};

const GRACE: Duration = Duration::from_millis(1);

/// What a sleeper waits for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    Request(usize),
    ActiveMessage(u16),
    Connection,
    Failure,
    /// What no event announces, such as an unexpected message.
    Anything,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SleeperId(Topic, u64);

pub struct Wakers {
    sleepers: Arc<Sleepers>,
    descriptor: Watch<Fd>,
    _on_readable: Arc<OnReadable>,
}

/// Wakers run user code even when dropped, so none is woken or dropped under the lock.
#[derive(Default)]
struct Sleepers {
    list: Mutex<List>,
    timer: OnceLock<(Arc<Timer>, Watch<Arc<Timer>>)>,
    // These two change only under the lock, and spare the busy path from taking it.
    occupied: AtomicBool,
    armed: AtomicBool,
    progressed: AtomicBool,
}

#[derive(Default)]
struct List {
    wakers: BTreeMap<SleeperId, Waker>,
    ids_given: u64,
}

struct OnReadable(Arc<Sleepers>);

impl Wakers {
    pub fn new(event_fd: BorrowedFd<'_>) -> Result<Wakers> {
        let event_fd =
            event_fd.try_clone_to_owned().map_err(|error| Error::os("copy a descriptor", error))?;
        let event_fd = Fd::new(event_fd);
        let sleepers = Arc::<Sleepers>::default();
        let timer = Arc::new(Timer::new()?);
        let _ = sleepers.timer.set((timer.clone(), Watch::new(timer, Arc::downgrade(&sleepers) as _)?));
        let on_readable = Arc::new(OnReadable(sleepers.clone()));
        Ok(Wakers {
            sleepers,
            descriptor: Watch::new(event_fd, Arc::downgrade(&on_readable) as _)?,
            _on_readable: on_readable,
        })
    }

    /// Adds a sleeper, in place of `previous`. The caller has just armed the worker.
    pub fn sleep(&self, topic: Topic, waker: Waker, previous: Option<SleeperId>) -> SleeperId {
        let mut list = self.sleepers.list.lock();
        list.ids_given += 1;
        let sleeper = previous.unwrap_or(SleeperId(topic, list.ids_given));
        let replaced = list.wakers.insert(sleeper, waker);
        self.sleepers.occupied.store(true, Relaxed);
        self.sleepers.armed.store(true, Relaxed);
        drop(list);
        drop(replaced);
        self.descriptor.arm();
        sleeper
    }

    /// Removes a sleeper. It may be the one that was woken to look after the worker, so another takes over.
    pub fn leave(&self, sleeper: SleeperId) {
        drop(self.sleepers.take(|wakers| wakers.remove(&sleeper)));
        if !self.sleepers.armed.load(Relaxed) {
            self.sleepers.wake_one();
        }
    }

    #[inline]
    pub fn wake(&self, topic: Topic) {
        if self.sleepers.occupied.load(Relaxed) {
            self.sleepers.wake(topic);
        }
    }

    #[inline]
    pub fn note_progress(&self) {
        self.sleepers.progressed.store(true, Relaxed);
        self.note_use();
    }

    /// The worker was used, and may no longer be armed.
    #[inline]
    pub fn note_use(&self) {
        if self.sleepers.armed.load(Relaxed) {
            self.sleepers.disarm();
        }
    }
}

impl Sleepers {
    fn take<T>(&self, take: impl FnOnce(&mut BTreeMap<SleeperId, Waker>) -> T) -> T {
        let mut list = self.list.lock();
        let taken = take(&mut list.wakers);
        self.occupied.store(!list.wakers.is_empty(), Relaxed);
        taken
    }

    fn wake(&self, topic: Topic) {
        // Whoever goes back to sleep meanwhile on another thread has a later id or has seen the news.
        let mut from = SleeperId(topic, 0);
        while let Some((sleeper, waker)) = self.take(|wakers| {
            let sleeper = *wakers.range(from..=SleeperId(topic, u64::MAX)).next()?.0;
            wakers.remove_entry(&sleeper)
        }) {
            from = SleeperId(topic, sleeper.1 + 1);
            waker.wake();
        }
    }

    fn wake_one(&self) {
        if let Some((_, waker)) = self.take(BTreeMap::pop_first) {
            waker.wake();
        }
    }

    #[cold]
    fn disarm(&self) {
        let list = self.list.lock();
        if self.armed.swap(false, Relaxed) && !list.wakers.is_empty() {
            self.start_timer();
        }
    }

    fn start_timer(&self) {
        if let Some((timer, watch)) = self.timer.get() {
            timer.start(GRACE);
            watch.arm();
        }
    }
}

impl Handler for OnReadable {
    fn on_ready(&self) {
        // Taken first, so that a lone sleeper costs no timer.
        let first = self.0.take(|wakers| {
            let first = wakers.pop_first();
            if self.0.armed.swap(false, Relaxed) && !wakers.is_empty() {
                self.0.start_timer();
            }
            first
        });
        if let Some((_, waker)) = first {
            waker.wake();
        }
        self.0.wake(Topic::Anything);
    }
}

/// The timer has run out.
impl Handler for Sleepers {
    fn on_ready(&self) {
        let neglected = self.take(|wakers| {
            if self.armed.load(Relaxed) || wakers.is_empty() {
                return None;
            }
            if self.progressed.swap(false, Relaxed) {
                self.start_timer();
                return None;
            }
            Some(std::mem::take(wakers))
        });
        neglected.into_iter().flatten().for_each(|(_, waker)| waker.wake());
    }
}
