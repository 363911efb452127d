//! Drives a raw worker: hands its events to whoever waits for them, and does the waiting.
#![allow(unsafe_code)]

use std::cell::{RefCell, RefMut};
use std::ops::Deref;
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use rucx_ucs::Result;

use super::arrivals::Arrivals;
use super::slots::Slots;
use super::wakers::{SleeperId, Topic, Wakers};
use crate::raw::{self, Armed, CloseMode, Event, Next, Outcome, Started, ThreadMode, UserData};

/// How long a wait polls an idle worker before it sleeps: a few times the cost of being woken.
const SPIN: Duration = Duration::from_micros(100);
const POLLS_PER_CLOCK_READING: u32 = 32;
/// How often a wait polls when it cannot get the descriptors to sleep on.
const NAP: Duration = Duration::from_millis(1);

pub trait Sharing {
    /// `Rc` or `Arc`. Every type that can reach the driver holds one, and takes its `Send` and `Sync` from it.
    type Handle: Deref<Target = Driver> + From<Driver> + Clone;
    const THREAD_MODE: ThreadMode;
}

/// Each injected operation that waits to leave holds a clone.
#[derive(Clone, Default)]
pub struct Backlog(Arc<()>);

impl Backlog {
    pub fn waiting(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }
}

pub struct Driver {
    pub raw: Arc<raw::Worker>,
    // Reached only through `Inside`, and never borrowed while user code or the raw layer runs.
    slots: RefCell<Slots>,
    arrivals: RefCell<Arrivals>,
    wakers: OnceLock<Wakers>,
    pub backlog: Backlog,
}

// SAFETY: the cells are reached only while the raw worker is entered. In multi-threaded mode that holds its
// mutex; in the other modes the driver is behind an `Rc`, which keeps all its users on one thread.
unsafe impl Sync for Driver {}

/// The right to use a worker.
pub struct Inside<'a> {
    pub raw: raw::Entered<'a>,
    driver: &'a Driver,
}

/// What a future remembers between polls.
#[derive(Default)]
pub struct Waiting {
    since: Option<Instant>,
    sleeper: Option<SleeperId>,
}

impl Driver {
    pub fn start<M: Sharing>(context: &raw::Context, name: Option<&str>) -> Result<M::Handle> {
        // SAFETY: only a driver enters this worker, and `M::Handle` is an `Rc` unless the mode is `Multi`.
        let raw = Arc::new(unsafe { raw::Worker::new(context, M::THREAD_MODE, name) }?);
        let (slots, arrivals, wakers, backlog) = Default::default();
        Ok(Driver { raw, slots, arrivals, wakers, backlog }.into())
    }

    #[inline]
    pub fn enter(&self) -> Inside<'_> {
        Inside { raw: self.raw.enter(), driver: self }
    }

    /// Moves what data can move, and says how much happened. An idle worker is left while it may yield or nap.
    #[inline(always)]
    pub fn progress<'a>(&'a self, mut inside: Inside<'a>) -> (Inside<'a>, usize) {
        if let Some(wakers) = self.wakers.get() {
            wakers.note_progress();
        }
        let progress = inside.raw.progress();
        let mut work = progress.work();
        if progress.is_idle() {
            drop(inside);
            work += self.raw.idle();
            inside = self.enter();
            self.note_use();
        }
        if work != 0 {
            inside.deliver_events();
        }
        (inside, work)
    }

    /// Progresses until `check` gives a value or the deadline passes, sleeping when nothing happens.
    #[inline(always)]
    pub fn block<T>(
        &self,
        topic: Topic,
        deadline: Option<Instant>,
        mut check: impl FnMut(&Inside<'_>) -> Option<T>,
    ) -> Option<T> {
        if let Some(value) = check(&self.enter()) {
            return Some(value);
        }
        let (mut waiting, mut polls) = (Waiting::default(), 0u32);
        let value = loop {
            let (inside, work) = self.progress(self.enter());
            let busy = work != 0;
            if let Some(value) = check(&inside) {
                break Some(value);
            }
            polls = polls.wrapping_add(1);
            if busy || polls % POLLS_PER_CLOCK_READING == 0 {
                let now = Instant::now();
                if deadline.is_some_and(|deadline| now >= deadline) {
                    break None;
                } else if busy {
                    waiting.since = None;
                } else if waiting.has_spun_enough(now) {
                    self.sleep(inside, topic, deadline, &mut waiting);
                }
            }
        };
        self.stop_waiting(&mut waiting);
        value
    }

    #[cold]
    fn sleep(&self, inside: Inside<'_>, topic: Topic, deadline: Option<Instant>, waiting: &mut Waiting) {
        let slept = if self.raw.thread_mode() == ThreadMode::Multi {
            // Another thread may take the very event that this one waits for, so it has to be woken by name.
            let waker = Arc::new(Unpark(thread::current())).into();
            let asleep = inside.leave_waker(topic, waker, waiting);
            drop(inside);
            asleep.map(|armed| match (armed, deadline) {
                (Armed::Busy, _) => {}
                (Armed::Yes, None) => thread::park(),
                (Armed::Yes, Some(end)) => {
                    thread::park_timeout(end.saturating_duration_since(Instant::now()))
                }
            })
        } else {
            drop(inside);
            self.wait_for_activity(deadline)
        };
        if slept.is_err() {
            thread::sleep(NAP);
        }
    }

    pub fn wait_for_activity(&self, deadline: Option<Instant>) -> Result<()> {
        self.note_use();
        let waited = self.raw.wait(deadline);
        self.note_use();
        self.wake(Topic::Anything);
        waited
    }

    /// One step of [`Driver::block`], for a future. It spins by yielding to the executor.
    pub fn poll<T>(
        &self,
        topic: Topic,
        waiting: &mut Waiting,
        waker: &Waker,
        mut check: impl FnMut(&Inside<'_>) -> Option<T>,
    ) -> Poll<T> {
        let mut inside = self.enter();
        let mut value = check(&inside);
        if value.is_none() {
            (inside, _) = self.progress(inside);
            value = check(&inside);
        }
        if let Some(value) = value {
            self.stop_waiting(waiting);
            return Poll::Ready(value);
        }
        let asleep = waiting.has_spun_enough(Instant::now())
            && matches!(inside.leave_waker(topic, waker.clone(), waiting), Ok(Armed::Yes));
        if !asleep {
            waker.wake_by_ref();
        }
        Poll::Pending
    }

    #[inline]
    pub fn stop_waiting(&self, waiting: &mut Waiting) {
        if let Some(sleeper) = waiting.sleeper.take()
            && let Some(wakers) = self.wakers.get()
        {
            wakers.leave(sleeper);
        }
    }

    #[inline]
    fn wake(&self, topic: Topic) {
        if let Some(wakers) = self.wakers.get() {
            wakers.wake(topic);
        }
    }

    #[inline]
    pub fn note_use(&self) {
        if let Some(wakers) = self.wakers.get() {
            wakers.note_use();
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        // Orphans are dropped with the slots, once no peer can reach them.
        self.raw.enter().shut_down();
        while self.raw.enter().next_event().is_some() {}
    }
}

impl Inside<'_> {
    #[inline]
    pub fn slots(&self) -> RefMut<'_, Slots> {
        self.driver.slots.borrow_mut()
    }

    #[inline]
    pub fn arrivals(&self) -> RefMut<'_, Arrivals> {
        self.driver.arrivals.borrow_mut()
    }

    pub fn is_of(&self, driver: &Driver) -> bool {
        std::ptr::eq(self.driver, driver)
    }

    /// Wakes whoever waits on a queue or a counter, which has changed with no progress.
    pub fn wake_all(&self) {
        self.driver.wake(Topic::Anything);
    }

    /// Wakes whoever waits for an active message with this id, which is back with no progress.
    pub fn wake_for_message(&self, id: u16) {
        self.driver.wake(Topic::ActiveMessage(id));
    }

    #[inline(always)]
    pub fn deliver_events(&self) {
        let is_unawaited = self.driver.wakers.get().is_none();
        loop {
            // SAFETY: the closure only writes to a slot.
            match unsafe {
                self.raw.next_success(
                    #[inline(always)]
                    |success| is_unawaited && self.slots().succeed(success),
                )
            } {
                Next::Success(success) => self.end(success.user_data, success.into()),
                Next::Last(success) => break self.end(success.user_data, success.into()),
                Next::Other => break self.deliver_other_events(),
                Next::Nothing => break,
            }
        }
        self.driver.wake(Topic::Anything);
    }

    #[inline(never)]
    fn deliver_other_events(&self) {
        while let Some((event, charge)) = self.raw.next_event() {
            match event {
                Event::Completed(user_data, outcome) => self.end(user_data, outcome),
                Event::Message(message) => {
                    let id = message.id.0;
                    self.arrivals().messages.entry(id).or_default().push_back((message, charge));
                    self.driver.wake(Topic::ActiveMessage(id));
                }
                Event::Accessed(access) => {
                    self.slots().observers.count(&access);
                    match access.data {
                        Some(_) => self.arrivals().puts.push_back((access, charge)),
                        None => self.raw.discharge(charge),
                    }
                }
                Event::EndpointFailed(endpoint, _) => {
                    let owned = self.arrivals().owned.contains(&endpoint);
                    if !owned {
                        self.start_detached(|user_data| {
                            self.raw.close(endpoint, CloseMode::Force, user_data)
                        });
                    }
                    self.driver.wake(Topic::Failure);
                }
                Event::ConnectionRequest(listener, request) => {
                    if let Some(queue) = self.arrivals().connections.get_mut(&listener) {
                        queue.push_back(request);
                    }
                    self.driver.wake(Topic::Connection);
                }
            }
        }
    }

    #[inline(never)]
    fn end(&self, user_data: UserData, outcome: Outcome) {
        let orphan = self.slots().end(user_data, outcome);
        // First, since the scope that lent an orphan's memory may end from now on.
        if let Some((orphan, outcome)) = orphan {
            orphan(&self.raw, outcome.into());
        }
        self.driver.wake(Topic::Request(user_data.0));
    }

    pub fn cancel(&self, user_data: UserData) {
        let request = self.slots().running_request(user_data);
        if let Some((user_data, outcome)) = request.and_then(|request| self.raw.cancel(request)) {
            self.end(user_data, outcome);
            self.wake_all();
        }
        self.driver.note_use();
    }

    /// Starts an operation that has no buffer, with nobody waiting for the result.
    pub fn start_detached(&self, start: impl FnOnce(UserData) -> Result<Started>) {
        let Ok(user_data) = self.slots().reserve(false, None) else { return };
        match start(user_data) {
            Ok(Started::Pending(request)) => {
                self.raw.disown_with_buffer(request);
                self.slots().abandon(user_data, None);
            }
            Ok(Started::Done(outcome)) => drop(self.slots().end_at_once(user_data, outcome.into())),
            Err(error) => drop(self.slots().end_at_once(user_data, error.into())),
        }
        self.driver.note_use();
    }

    pub fn arm(&self) -> Result<Armed> {
        let armed = self.raw.arm();
        if !matches!(armed, Ok(Armed::Yes)) {
            // Arming has used up the signal that the wakers were waiting for.
            self.driver.note_use();
            self.driver.wake(Topic::Anything);
        }
        armed
    }

    fn leave_waker(&self, topic: Topic, waker: Waker, waiting: &mut Waiting) -> Result<Armed> {
        let wakers = match self.driver.wakers.get() {
            Some(wakers) => wakers,
            None => {
                let wakers = Wakers::new(self.driver.raw.event_fd()?)?;
                self.driver.wakers.get_or_init(|| wakers)
            }
        };
        let armed = self.arm()?;
        if matches!(armed, Armed::Yes) {
            waiting.sleeper = Some(wakers.sleep(topic, waker, waiting.sleeper));
        }
        Ok(armed)
    }
}

impl Waiting {
    fn has_spun_enough(&mut self, now: Instant) -> bool {
        now - *self.since.get_or_insert(now) >= SPIN
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
