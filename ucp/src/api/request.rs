//! An operation in flight, which owns its buffer.

use std::cell::Cell;
use std::fmt;
use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, ready};
use std::time::Instant;

use rucx_ucs::{Result, Status};

use super::buffer::InUse;
use super::driver::{Driver, Inside, Waiting};
use super::loan::Loan;
use super::mode::{Mode, Single};
use super::observers::{Receipt, Subscribers};
use super::op::Operation;
use super::slots::Ending;
use super::unread::{self, Undo};
use super::wakers::Topic;
use crate::raw::{EndpointId, Started, UserData};

/// An operation that has started. [`wait`](Request::wait) for it, or `.await` it on any executor.
///
/// It holds the operation's buffer, and gives it back whether the operation succeeds or fails. Dropping a receive
/// cancels it, and what it had taken goes back in its place for the next, so a timeout or a `select!` around it
/// loses nothing. One with a lent buffer has delivered its message once a counter has told of it. Anything else that is
/// dropped goes on unobserved. Either way the buffer is freed only once nothing can touch it. Forgetting a request
/// leaks it and its worker.
///
/// ```
/// use std::time::{Duration, Instant};
/// use rucx_ucp::{Context, Status, Tag};
///
/// let worker = Context::new()?.worker()?;
/// let mut receive = worker.recv(Tag(1), vec![0u8; 64]);
/// if !receive.ready_by(Instant::now() + Duration::from_millis(5)) {
///     receive.cancel();
/// }
/// let failed = receive.wait().unwrap_err();
/// assert_eq!(failed.error.status(), Status::Canceled);
/// assert_eq!(failed.buffer.len(), 64);
/// # Ok::<(), rucx_ucp::Error>(())
/// ```
///
/// The buffer is out of reach meanwhile:
///
/// ```compile_fail,E0382
/// # let worker = rucx_ucp::Context::new().unwrap().worker().unwrap();
/// let room = vec![0u8; 64];
/// let receive = worker.recv(rucx_ucp::Tag(1), room);
/// println!("{}", room[0]);
/// ```
#[must_use = "errors go unseen, and a dropped receive is cancelled"]
pub struct Request<O: Operation, M: Mode = Single> {
    /// `None` once the future has given its output.
    operation: Option<InUse<O>>,
    /// `None` once `ending` is known.
    running: Option<Running<M>>,
    ending: Option<Ending>,
    /// For a receive, until it gives its output.
    undo: Option<Undo<O>>,
    /// The endpoint whose next flush fails if this does unseen.
    endpoint: Option<EndpointId>,
    /// Its worker, once it has ended with a message or a failure to hand back.
    home: Option<M::Handle>,
}

struct Running<M: Mode> {
    driver: M::Handle,
    user_data: UserData,
    is_receive: bool,
    waiting: Waiting,
}

/// What a request has to know about its operation.
#[derive(Clone, Copy, Default)]
pub struct StartOptions {
    pub is_receive: bool,
    pub loan: Option<Loan>,
    /// Whose next flush is to fail if the operation does, and its request is dropped.
    pub endpoint: Option<EndpointId>,
}

impl StartOptions {
    #[inline]
    pub fn on(endpoint: EndpointId) -> StartOptions {
        StartOptions { endpoint: Some(endpoint), ..StartOptions::default() }
    }

    /// False for memory that another worker's scope has lent.
    #[inline]
    pub fn allow(self, driver: &Driver) -> bool {
        self.loan.is_none_or(|loan| loan.is_for(driver))
    }
}

/// The slot of an operation that is starting. One that ends in its first step never needs it.
pub struct LazySlot<'a> {
    inside: &'a Inside<'a>,
    options: StartOptions,
    reserved: Cell<Option<UserData>>,
}

impl LazySlot<'_> {
    /// Call it at most once.
    #[inline]
    pub fn reserve(&self) -> Result<UserData> {
        let user_data =
            self.inside.slots().reserve(self.options.is_receive, self.options.loan.map(Loan::scope))?;
        self.reserved.set(Some(user_data));
        Ok(user_data)
    }
}

impl<O: Operation, M: Mode> Request<O, M> {
    /// Runs `issue`, and leaves `operation` alone until the raw layer reports the end of what it started.
    #[inline(always)]
    pub(super) fn start(
        driver: &M::Handle,
        operation: O,
        options: StartOptions,
        issue: impl FnOnce(&Inside<'_>, &mut O, &LazySlot<'_>) -> Result<Started>,
    ) -> Self {
        if !options.allow(driver) {
            let error = Status::InvalidParam.because("the buffer was lent by a scope of another worker");
            return Request::ended(operation, error.into());
        }
        let inside = driver.enter();
        let slot = LazySlot { inside: &inside, options, reserved: Cell::new(None) };
        let mut operation = InUse::new(operation);
        let started = issue(&inside, operation.get_mut(), &slot);
        driver.note_use();
        let ending = match started {
            Ok(Started::Done(outcome)) => outcome.into(),
            Err(error) => error.into(),
            Ok(Started::Pending(request)) => {
                let user_data = slot.reserved.get().expect("a pending operation has user data");
                inside.slots().set_request(user_data, request);
                let (driver, waiting) = (driver.clone(), Waiting::default());
                let running = Running { driver, user_data, is_receive: options.is_receive, waiting };
                return Request {
                    operation: Some(operation),
                    running: Some(running),
                    ending: None,
                    undo: None,
                    endpoint: options.endpoint,
                    home: None,
                };
            }
        };
        let ending = match slot.reserved.get() {
            Some(user_data) => inside.slots().end_at_once(user_data, ending),
            None => ending,
        };
        let home = ending.error.is_some().then(|| driver.clone());
        Request {
            operation: Some(operation),
            running: None,
            ending: Some(ending),
            undo: None,
            endpoint: options.endpoint,
            home,
        }
    }

    #[inline]
    pub(super) fn ended(operation: O, ending: Ending) -> Self {
        Request {
            operation: Some(InUse::new(operation)),
            running: None,
            ending: Some(ending),
            undo: None,
            endpoint: None,
            home: None,
        }
    }

    /// Makes it a receive that puts back what it has taken, if it is dropped.
    #[inline(always)]
    pub(super) fn set_undo(&mut self, driver: &M::Handle, undo: Undo<O>) {
        self.undo = Some(undo);
        if self.running.is_none() {
            self.home = Some(driver.clone());
        }
    }

    /// Drops a request that the program takes to have succeeded.
    pub(super) fn leave_as_sent(self) {
        if let Some(running) = &self.running {
            let inside = running.driver.enter();
            let request = inside.slots().running_request(running.user_data);
            if let Some(request) = request {
                inside.raw.disown_as_sent(request);
            }
        }
    }

    /// Gives a receive the receipt of a counter, and the counter's copy of it.
    pub(super) fn keep_receipt(&mut self, make: impl FnOnce() -> Arc<Receipt>) -> Option<Arc<Receipt>> {
        Some(self.undo.as_mut()?.receipt.insert(make()).clone())
    }

    /// Blocks until the operation ends: spins briefly, then sleeps.
    ///
    /// # Panics
    /// If it has already given its output as a future.
    #[inline]
    pub fn wait(mut self) -> O::Output {
        self.block(None);
        self.output()
    }

    /// Blocks until the operation ends or `deadline` passes. If it says `true`, [`wait`](Request::wait) returns
    /// at once; if not, the operation goes on.
    pub fn ready_by(&mut self, deadline: Instant) -> bool {
        self.block(Some(deadline))
    }

    /// Whether the operation has ended. Only looks: [`Worker::progress`](crate::Worker::progress) moves it on.
    #[inline]
    pub fn is_ready(&mut self) -> bool {
        let Some(running) = &self.running else { return true };
        let ending = running.driver.enter().slots().take(running.user_data);
        self.settle(ending)
    }

    /// Withdraws a receive or a send that has not been matched, which then ends with [`Status::Canceled`].
    /// An operation that is past that point ends as it would have: waiting tells which happened.
    pub fn cancel(&mut self) {
        if let Some(running) = &self.running {
            running.driver.enter().cancel(running.user_data);
        }
    }

    /// Whether the queues and counters of the worker that is entered can hear of its end.
    pub(super) fn check_reports_to(&self, inside: &Inside<'_>) -> Result<()> {
        let receiver = self.home.as_ref().filter(|_| self.undo.is_some());
        let worker = self.running.as_ref().map(|running| &running.driver).or(receiver);
        if worker.is_some_and(|worker| !inside.is_of(worker)) {
            return Err(Status::InvalidParam.because("the request is another worker's"));
        }
        if self.running.is_none() && self.ending.is_none() {
            return Err(Status::InvalidParam.because("the request has already given its output"));
        }
        Ok(())
    }

    /// Has `subscribers` told of its end, which may be now. The check above must have passed.
    pub(super) fn subscribe(&self, inside: &Inside<'_>, subscribers: Subscribers) {
        match (&self.running, &self.ending) {
            (Some(running), _) => inside.slots().subscribe(running.user_data, subscribers),
            (None, Some(ending)) => inside.slots().observers.tell(subscribers, ending.error.as_ref()),
            (None, None) => {}
        }
    }

    #[inline]
    fn block(&mut self, deadline: Option<Instant>) -> bool {
        let Some(Running { driver, user_data, .. }) = &self.running else { return true };
        let ending =
            driver.block(Topic::Request(user_data.0), deadline, |inside| inside.slots().take(*user_data));
        self.settle(ending)
    }

    #[inline]
    fn settle(&mut self, ending: Option<Ending>) -> bool {
        if ending.is_none() {
            return false;
        }
        let has_failed = ending.as_ref().is_some_and(|ending| ending.error.is_some());
        self.ending = ending;
        if let Some(mut running) = self.running.take() {
            running.driver.stop_waiting(&mut running.waiting);
            self.home = (self.undo.is_some() || has_failed).then_some(running.driver);
        }
        true
    }

    #[inline]
    fn output(&mut self) -> O::Output {
        (self.undo, self.home) = (None, None);
        let ending = self.ending.take().expect("the request has already given its output");
        self.operation.take().expect("an operation stays until its ending").into_inner().finish(ending)
    }

    #[cold]
    fn abandon(&mut self, mut running: Running<M>) {
        // Leaked, rather than freed, if user code panics below.
        let operation = ManuallyDrop::new(self.operation.take());
        running.driver.stop_waiting(&mut running.waiting);
        let inside = running.driver.enter();
        if running.is_receive {
            inside.cancel(running.user_data);
        }
        let undo = self.undo.take().filter(|undo| undo.begin(&inside));
        let request = inside.slots().running_request(running.user_data);
        let owed = undo.as_ref().zip(request).and_then(|(undo, request)| {
            let owed = undo.recall(&inside, request).map(|ordinal| (ordinal, undo.gather));
            if owed.is_none() {
                inside.deliver_events();
            }
            owed
        });
        let ending = inside.slots().take(running.user_data);
        let Some(operation) = ManuallyDrop::into_inner(operation) else { return };
        match (ending, undo) {
            (Some(ending), Some(undo)) => put_back(&inside, &undo, operation, ending),
            (Some(ending), None) => self.report_later(&inside, ending),
            (None, _) => {
                if let Some(request) = request.filter(|_| !running.is_receive || self.endpoint.is_some()) {
                    inside.raw.disown_with_buffer(request);
                }
                let orphan = operation.into_orphan(move |mut operation, raw, ending| {
                    if let Some((ordinal, gather)) = owed {
                        unread::supply(raw, ordinal, &mut operation, gather, ending);
                    }
                });
                inside.slots().abandon(running.user_data, Some(orphan));
                if owed.is_some() {
                    inside.deliver_events();
                }
            }
        }
    }

    /// The same, for a request that has ended.
    #[cold]
    fn leave_unread(&mut self, driver: M::Handle) {
        let inside = driver.enter();
        if let Some(undo) = self.undo.take().filter(|undo| undo.begin(&inside))
            && let Some((operation, ending)) = self.operation.take().zip(self.ending.take())
        {
            put_back(&inside, &undo, operation, ending);
            driver.note_use();
        } else if let Some(ending) = self.ending.take() {
            self.report_later(&inside, ending);
        }
    }

    fn report_later(&self, inside: &Inside<'_>, ending: Ending) {
        if let Some((endpoint, error)) =
            self.endpoint.zip(ending.error).filter(|(_, error)| error.status() != Status::Canceled)
        {
            inside.raw.report_later(endpoint, error);
        }
    }
}

/// Puts back what a receive took, and tells the receive or the probe that was waiting for it.
fn put_back<O>(inside: &Inside<'_>, undo: &Undo<O>, operation: InUse<O>, ending: Ending) {
    if undo.has_taken(&ending) {
        undo.put_back(inside, &mut operation.into_inner(), ending);
        inside.deliver_events();
    }
}

impl<O: Operation, M: Mode> Future for Request<O, M> {
    type Output = O::Output;

    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<O::Output> {
        if let Some(Running { driver, user_data, waiting, .. }) = &mut self.running {
            let take = |inside: &Inside<'_>| inside.slots().take(*user_data);
            let ending = ready!(driver.poll(Topic::Request(user_data.0), waiting, context.waker(), take));
            self.settle(Some(ending));
        }
        Poll::Ready(self.output())
    }
}

impl<O: Operation, M: Mode> Unpin for Request<O, M> {}

impl<O: Operation, M: Mode> Drop for Request<O, M> {
    #[inline]
    fn drop(&mut self) {
        if let Some(running) = self.running.take() {
            self.abandon(running);
        } else if let Some(driver) = self.home.take() {
            self.leave_unread(driver);
        }
    }
}

impl<O: Operation, M: Mode> fmt::Debug for Request<O, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("running", &self.running.is_some()).finish_non_exhaustive()
    }
}
