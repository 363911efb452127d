//! An operation in flight, which owns its buffer.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::fmt;
use std::mem::{self, ManuallyDrop, MaybeUninit};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, ready};
use std::time::Instant;

use super::bell::Topic;
use super::driver::{Driver, Inside, Waiting};
use super::observers::{Audience, Receipt};
use super::op::Operation;
use super::scope::Loan;
use super::slots::{Abandoned, Ending};
use super::unread::{self, Gather, WayBack};
use super::{EndpointId, Envelope, Error, Mode, Result, Single, Status};
use crate::raw::{Ordinal, Started, UserData};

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
    operation: Option<Untouched<O>>,
    /// `None` once `ending` is known.
    running: Option<Running<M>>,
    ending: Option<Ending>,
    /// For a receive, until it gives its output.
    way_back: Option<WayBack<O>>,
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

/// Holds a value that raw pointers point into. Moving a plain `Box` would assert that there are none.
struct Untouched<T>(MaybeUninit<T>);

impl<T> Untouched<T> {
    #[inline]
    fn into_inner(self) -> T {
        // SAFETY: it is always initialised, and is not dropped a second time.
        unsafe { ManuallyDrop::new(self).0.assume_init_read() }
    }
}

impl<T> Drop for Untouched<T> {
    fn drop(&mut self) {
        // SAFETY: it is always initialised.
        unsafe { self.0.assume_init_drop() }
    }
}

/// The operation of a dropped request, and the message that waits for its bytes.
struct Orphan<O> {
    operation: Untouched<O>,
    owed: Option<(Ordinal, Gather<O>)>,
}

impl<O: Send> Abandoned for Orphan<O> {
    fn end(self: Box<Self>, inside: &Inside<'_>, ending: Ending) {
        let mut operation = self.operation.into_inner();
        if let Some((ordinal, gather)) = self.owed {
            unread::supply(inside, ordinal, &mut operation, gather, ending);
        }
    }
}

/// What a request has to know about its operation.
#[derive(Clone, Copy, Default)]
pub struct Terms {
    pub is_receive: bool,
    pub loan: Option<Loan>,
    /// Whose next flush is to fail if the operation does, and its request is dropped.
    pub endpoint: Option<EndpointId>,
}

impl Terms {
    #[inline]
    pub fn on(endpoint: EndpointId) -> Terms {
        Terms { endpoint: Some(endpoint), ..Terms::default() }
    }

    /// False for memory that another worker's scope has lent.
    #[inline]
    pub fn suit(self, driver: &Driver) -> bool {
        self.loan.is_none_or(|loan| loan.is_for(driver))
    }
}

/// The slot of an operation that is starting. One that ends in its first step never needs it.
pub struct LazySlot<'a> {
    inside: &'a Inside<'a>,
    terms: Terms,
    reserved: Cell<Option<UserData>>,
}

impl LazySlot<'_> {
    /// Call it at most once.
    #[inline]
    pub fn reserve(&self) -> Result<UserData> {
        let user_data =
            self.inside.slots().reserve(self.terms.is_receive, self.terms.loan.map(Loan::scope))?;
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
        terms: Terms,
        issue: impl FnOnce(&Inside<'_>, &mut O, &LazySlot<'_>) -> Result<Started>,
    ) -> Self {
        if !terms.suit(driver) {
            let error = Status::InvalidParam.because("the buffer was lent by a scope of another worker");
            return Request::ended(operation, error.into());
        }
        let inside = driver.enter();
        let slot = LazySlot { inside: &inside, terms, reserved: Cell::new(None) };
        let mut operation = Untouched(MaybeUninit::new(operation));
        // SAFETY: it was initialised just above.
        let started = issue(&inside, unsafe { operation.0.assume_init_mut() }, &slot);
        driver.note_use();
        let ending = match started {
            Ok(Started::Done(outcome)) => outcome.into(),
            Err(error) => error.into(),
            Ok(Started::Pending(request)) => {
                let user_data = slot.reserved.get().expect("a pending operation has user data");
                inside.slots().set_request(user_data, request);
                let (driver, waiting) = (driver.clone(), Waiting::default());
                let running = Running { driver, user_data, is_receive: terms.is_receive, waiting };
                return Request {
                    operation: Some(operation),
                    running: Some(running),
                    ending: None,
                    way_back: None,
                    endpoint: terms.endpoint,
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
            way_back: None,
            endpoint: terms.endpoint,
            home,
        }
    }

    #[inline]
    pub(super) fn ended(operation: O, ending: Ending) -> Self {
        Request {
            operation: Some(Untouched(MaybeUninit::new(operation))),
            running: None,
            ending: Some(ending),
            way_back: None,
            endpoint: None,
            home: None,
        }
    }

    /// Makes it a receive that puts back what it has taken, if it is dropped.
    #[inline(always)]
    pub(super) fn set_way_back(&mut self, driver: &M::Handle, way_back: WayBack<O>) {
        self.way_back = Some(way_back);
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
        Some(self.way_back.as_mut()?.receipt.insert(make()).clone())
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
        let receiver = self.home.as_ref().filter(|_| self.way_back.is_some());
        let worker = self.running.as_ref().map(|running| &running.driver).or(receiver);
        if worker.is_some_and(|worker| !inside.is_of(worker)) {
            return Err(Status::InvalidParam.because("the request is another worker's"));
        }
        if self.running.is_none() && self.ending.is_none() {
            return Err(Status::InvalidParam.because("the request has already given its output"));
        }
        Ok(())
    }

    /// Has `audience` told of its end, which may be now. The check above must have passed.
    pub(super) fn add_audience(&self, inside: &Inside<'_>, audience: Audience) {
        match (&self.running, &self.ending) {
            (Some(running), _) => inside.slots().add_audience(running.user_data, audience),
            (None, Some(ending)) => inside.slots().observers.tell(audience, ending.error.as_ref()),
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
            self.home = (self.way_back.is_some() || has_failed).then_some(running.driver);
        }
        true
    }

    #[inline]
    fn output(&mut self) -> O::Output {
        (self.way_back, self.home) = (None, None);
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
        let way_back = self.way_back.take().filter(|way_back| way_back.begin(&inside));
        let request = inside.slots().running_request(running.user_data);
        let owed = way_back.as_ref().zip(request).and_then(|(way_back, request)| {
            let owed = way_back.recall(&inside, request).map(|ordinal| (ordinal, way_back.gather));
            if owed.is_none() {
                inside.deliver_events();
            }
            owed
        });
        let ending = inside.slots().take(running.user_data);
        let Some(operation) = ManuallyDrop::into_inner(operation) else { return };
        match (ending, way_back) {
            (Some(ending), Some(way_back)) => put_back(&inside, &way_back, operation, ending),
            (Some(ending), None) => self.report_later(&inside, ending),
            (None, _) => {
                if let Some(request) = request.filter(|_| !running.is_receive || self.endpoint.is_some()) {
                    inside.raw.disown_with_buffer(request);
                }
                let orphan = Box::new(Orphan { operation, owed });
                // SAFETY: only the lifetime changes. The only buffers that are not `'static` are loans. Their drop
                // does not touch what they borrow, and their scope lasts until the orphan has been ended.
                let orphan = unsafe { mem::transmute::<Box<dyn Abandoned + '_>, Box<dyn Abandoned>>(orphan) };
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
        if let Some(way_back) = self.way_back.take().filter(|way_back| way_back.begin(&inside))
            && let Some((operation, ending)) = self.operation.take().zip(self.ending.take())
        {
            put_back(&inside, &way_back, operation, ending);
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
fn put_back<O>(inside: &Inside<'_>, way_back: &WayBack<O>, operation: Untouched<O>, ending: Ending) {
    if way_back.has_taken(&ending) {
        way_back.put_back(inside, &mut operation.into_inner(), ending);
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

/// An error, with the buffer of the operation that failed. `?` turns it into an [`Error`].
#[non_exhaustive]
pub struct Failed<B> {
    /// Why it failed.
    pub error: Error,
    /// The buffer, which no peer can touch any more.
    pub buffer: B,
    /// The tag and the full length of a tagged message that did not fit.
    pub truncated: Option<Envelope>,
}

impl<B> Failed<B> {
    pub(super) fn new(error: Error, buffer: B) -> Failed<B> {
        Failed { error, buffer, truncated: None }
    }
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Error {
        failed.error
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<B> fmt::Display for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<B> std::error::Error for Failed<B> {}
