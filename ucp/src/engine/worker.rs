//! A worker: its state under the biased lock, and what can be asked of it without that.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use rucx_ucs::lock::BiasedLock;
use rucx_ucs::sync::ReentrantMutex;
use rucx_ucs::{Result, clock};
use rucx_uct::Poller;
use rustix::event::{PollFd, PollFlags, poll};

use super::address::Address;
use super::calls::Entered;
use super::context::Context;
use super::service::{Pulse, Sentry};
use super::types::{Armed, ThreadMode};
use super::wakeup::{EventFd, Sleeper};
use super::{Core, linger, wire};
use crate::report::WorkerReport;

/// What the owner shares with the service thread.
pub(crate) struct Shared {
    pub core: ManuallyDrop<BiasedLock<Core>>,
    pub context: Context,
    pub name: String,
    pub mode: ThreadMode,
    pub address: Address,
    pub(super) pulse: Arc<Pulse>,
    pub(super) poller: Poller,
    pub(super) sentry: OnceLock<Sentry>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        // In a forked child it may be in the middle of a change, and its connections are the parent's.
        if !self.core.is_inherited() {
            // SAFETY: this is its last use.
            unsafe { ManuallyDrop::drop(&mut self.core) };
        }
    }
}

/// Sends and receives. Dropping it shuts it down.
pub struct Worker {
    pub(crate) shared: Arc<Shared>,
    /// Orders the threads in multi-threaded mode. It is held across callbacks, to keep their order too.
    turn: Option<ReentrantMutex<()>>,
    event_fd: OnceLock<EventFd>,
    _report: Arc<WorkerReport>,
}

impl Worker {
    /// The longest header of an active message.
    pub const MAX_AM_HEADER: usize = wire::MAX_AM_HEADER;

    /// Opens an interface on each of the context's domains, and starts accepting peers.
    ///
    /// # Safety
    /// Unless `mode` is [`ThreadMode::Multi`], no two threads may be in calls of [`Entered`] or
    /// [`Worker::wait`] at once, and each call must happen before the next.
    pub unsafe fn new(context: &Context, mode: ThreadMode, name: Option<&str>) -> Result<Worker> {
        context.check_ours()?;
        clock::prepare();
        let (poller, pulse) = (Poller::new()?, Arc::new(Pulse::new()?));
        let core = Core::new(context, poller.clone(), pulse.clone())?;
        let shared = Arc::new_cyclic(|this| Shared {
            address: core.wireup.address.clone(),
            core: ManuallyDrop::new(BiasedLock::new(core)),
            context: context.clone(),
            name: name.map_or_else(|| format!("{:p}", this.as_ptr()), str::to_owned),
            mode,
            pulse,
            poller,
            sentry: OnceLock::new(),
        });
        Sentry::post(&shared)?;
        linger::enlist(&shared);
        let turn = (mode == ThreadMode::Multi).then(ReentrantMutex::default);
        Ok(Worker { _report: WorkerReport::publish(&shared), shared, turn, event_fd: OnceLock::new() })
    }

    /// The context that it was made from.
    pub fn context(&self) -> &Context {
        &self.shared.context
    }

    /// Its name in logs and in the mounted tree.
    pub fn name(&self) -> &str {
        &self.shared.name
    }

    /// Which threads may use it.
    pub fn thread_mode(&self) -> ThreadMode {
        self.shared.mode
    }

    /// What a peer needs to connect to it.
    pub fn address(&self) -> &Address {
        &self.shared.address
    }

    /// Whether entering it takes a mutex.
    #[inline(always)]
    pub fn takes_turns(&self) -> bool {
        self.turn.is_some()
    }

    /// The right to use it. In multi-threaded mode this waits for other threads; it may be nested.
    #[inline(always)]
    pub fn enter(&self) -> Entered<'_> {
        // In a forked child, a thread that no longer exists may hold the mutex.
        let turn = self.turn.as_ref().filter(|_| !self.shared.core.is_inherited()).map(ReentrantMutex::lock);
        Entered::new(&self.shared, turn)
    }

    /// Wakes whoever sleeps on it, now or next. Any thread may call this.
    pub fn signal(&self) -> Result<()> {
        self.context().check_ours().map(|()| self.shared.pulse.signal())
    }

    /// Turns readable when there is work, after [`Entered::arm`] has said yes.
    pub fn event_fd(&self) -> Result<BorrowedFd<'_>> {
        self.descriptor().map(EventFd::as_fd)
    }

    fn descriptor(&self) -> Result<&EventFd> {
        self.context().check_ours()?;
        if let Some(descriptor) = self.event_fd.get() {
            return Ok(descriptor);
        }
        let made = EventFd::new(&self.shared.poller, &self.shared.pulse)?;
        Ok(self.event_fd.get_or_init(|| made))
    }

    /// [`Entered::arm`], after which [`Worker::event_fd`] is readable whenever there may be work, with no further
    /// arming. The program must then progress for as long as it is readable, or arm again.
    pub fn arm_for_good(&self) -> Result<Armed> {
        self.enter().arm_with(self.descriptor()?)
    }

    /// Sleeps until there may be work, [`Worker::signal`] is called or `deadline` passes.
    pub fn wait(&self, deadline: Option<Instant>) -> Result<()> {
        let sleeper = self.enter().arm_to_sleep()?;
        sleeper.into_iter().for_each(|sleeper| self.sleep(sleeper, deadline));
        Ok(())
    }

    /// The second half of [`Worker::wait`], for a thread that has left the worker.
    pub fn sleep(&self, _: Sleeper, deadline: Option<Instant>) {
        let is_signalled = loop {
            let limit = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            match sleep_on(&[&self.shared.poller, &self.shared.pulse.wake_up()], limit) {
                // A signal's handler has run.
                [false, false] if limit != Some(Duration::ZERO) => {}
                [_, is_signalled] => break is_signalled,
            }
        };
        self.enter().look(|core| core.note_waking(is_signalled));
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let entered = self.enter();
        entered.shut_down();
        // What is left may own the caller's datatypes, which must not be dropped on the service thread.
        while entered.next_event().is_some() {}
    }
}

/// Sleeps until one of `fds` is readable, and says which are. It may return early.
pub(crate) fn sleep_on<const N: usize>(fds: &[&dyn AsFd; N], limit: Option<Duration>) -> [bool; N] {
    let mut watched = fds.map(|fd| PollFd::from_borrowed_fd(fd.as_fd(), PollFlags::IN));
    let _ = poll(&mut watched, limit.and_then(|limit| limit.try_into().ok()).as_ref());
    watched.map(|fd| !fd.revents().is_empty())
}
