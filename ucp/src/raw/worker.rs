//! A worker, and what can be asked of it without entering it.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use rucx_ucs::turns::{Turn, Turns};
use rucx_ucs::{Result, Status};
use rucx_uct::RemoteAddress;

use super::context::Context;
use super::entered::{Entered, Sleeper};
use crate::memory::{RemoteKey, inherited};
use crate::ops::rma;
use crate::report::{StallAlarm, WorkerReport};
use crate::types::{Armed, ConnId, EndpointId, ThreadMode};
use crate::wire::{self, Address};
use crate::worker::{self, AsyncProgress, Driver, NAP, Shared, WakeupFd, sleep_on};

/// Sends and receives. Dropping it shuts it down.
pub struct Worker {
    shared: Arc<Shared>,
    /// Orders the threads in multi-threaded mode. It is held across callbacks, to keep their order too.
    turns: Option<Box<Turns>>,
    context: Context,
    event_fd: OnceLock<WakeupFd>,
    stall_alarm: StallAlarm,
    _async_progress: AsyncProgress,
    _report: Arc<WorkerReport>,
}

impl Worker {
    /// The longest header of an active message.
    pub const MAX_AM_HEADER: usize = wire::MAX_AM_HEADER;

    /// Opens an interface on each of the context's domains, and starts accepting peers.
    ///
    /// # Safety
    /// Unless `mode` is [`ThreadMode::Multi`], no two threads may be in calls of [`Entered`], [`Worker::idle`] or
    /// [`Worker::wait`] at once, and each call must happen before the next.
    pub unsafe fn new(context: &Context, mode: ThreadMode, name: Option<&str>) -> Result<Worker> {
        let shared = Shared::new(&context.0, mode, name)?;
        let _async_progress = AsyncProgress::start(&shared)?;
        worker::enlist(&shared);
        let (turns, _report) =
            ((mode == ThreadMode::Multi).then(Box::default), WorkerReport::publish(&shared));
        Ok(Worker {
            shared,
            turns,
            context: context.clone(),
            event_fd: OnceLock::new(),
            stall_alarm: StallAlarm::after(context.0.selector.tuning.stall_warning),
            _async_progress,
            _report,
        })
    }

    /// The context that it was made from.
    pub fn context(&self) -> &Context {
        &self.context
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
        self.turns.is_some()
    }

    /// The right to use it. In multi-threaded mode this waits for other threads; it may be nested.
    #[inline(always)]
    pub fn enter(&self) -> Entered<'_> {
        let turn = self.turns.as_deref().and_then(
            #[inline(always)]
            |turns| turns.take_if_favoured().or_else(|| self.await_turn(turns)),
        );
        // SAFETY: threads take turns, by the mutex or by the promise made to `new`.
        unsafe { Entered::new(&self.shared, turn) }
    }

    #[inline(never)]
    fn await_turn<'a>(&self, turns: &'a Turns) -> Option<Turn<'a>> {
        // In a forked child, a thread that no longer exists may have its turn.
        (!self.shared.is_inherited()).then(|| turns.take())
    }

    /// What a progress call that [is idle](crate::raw::Progress::is_idle) leaves for this thread to do outside the
    /// worker: it may yield the core, or nap briefly. Non-zero if it has then found work.
    #[inline(never)]
    pub fn idle(&self) -> usize {
        let taken = self.enter().with_state(|driver| {
            if let Some(waited) = driver.idle.take_waited() {
                driver.waiting.add(waited, &mut driver.state);
                self.stall_alarm.check(driver);
            }
            let action = driver.idle.take_action();
            (action, action.naps && driver.arm_transports() && driver.state.waiting_events() == 0)
        });
        let Some((action, may_sleep)) = taken else { return 0 };
        if may_sleep {
            sleep_on(&[&self.shared.poller], Some(NAP));
        }
        let yielded = action.give_way();
        let work = self.enter().with_state(|driver| {
            if let Some(yielded) = yielded {
                driver.idle.note_yield(yielded);
            }
            if action.naps || action.is_slow_due { driver.resume(action.naps) } else { 0 }
        });
        work.unwrap_or(0)
    }

    /// Connects an endpoint, and waits for that for up to `UCX_CONNECT_TIMEOUT`.
    pub fn await_connection(&self, ep: EndpointId) -> Result<()> {
        self.await_if(ep, |_, _| true)
    }

    /// Where a peer's address lies in this process, for as long as `key` exists. To map it, an endpoint to this host
    /// first connects. For a region of device memory it is a device's address.
    pub fn key_pointer(&self, ep: EndpointId, key: &RemoteKey, at: RemoteAddress) -> Result<*mut u8> {
        self.await_if(ep, |driver, id| driver.wireup.is_near(&driver.state.cx, id))?;
        self.enter().change(|driver| rma::pointer(&driver.state.cx, ep, (at, key)))
    }

    /// Other threads have their turns while it sleeps.
    fn await_if(&self, ep: EndpointId, wanted: impl Fn(&Driver, ConnId) -> bool) -> Result<()> {
        let mut deadline = None;
        while !self.enter().dial(ep, &wanted)? {
            let now = Instant::now();
            if now > *deadline.get_or_insert(now + self.shared.context.selector.tuning.connect_timeout) {
                return Err(Status::TimedOut.because("the peer has not answered within UCX_CONNECT_TIMEOUT"));
            }
            if self.enter().with_state(|driver| driver.slow_progress() + driver.advance()) == Some(0) {
                sleep_on(&[&self.shared.poller], Some(Duration::from_millis(1)));
            }
        }
        Ok(())
    }

    /// Wakes whoever sleeps on it, now or next. Any thread may call this.
    pub fn signal(&self) -> Result<()> {
        self.context.0.memory.check_ours().map(|()| self.shared.signal.signal())
    }

    /// Turns readable when there is work, after [`Entered::arm`] has said yes.
    pub fn event_fd(&self) -> Result<BorrowedFd<'_>> {
        self.descriptor().map(WakeupFd::as_fd)
    }

    fn descriptor(&self) -> Result<&WakeupFd> {
        self.context.0.memory.check_ours()?;
        if let Some(descriptor) = self.event_fd.get() {
            return Ok(descriptor);
        }
        let made = WakeupFd::new(&self.shared.poller, &self.shared.signal)?;
        Ok(self.event_fd.get_or_init(|| made))
    }

    /// [`Entered::arm`], after which [`Worker::event_fd`] is readable whenever there may be work, with no further
    /// arming. The program must then progress for as long as it is readable, or arm again.
    pub fn arm_for_good(&self) -> Result<Armed> {
        let descriptor = self.descriptor()?;
        let armed = self.enter().with_state(|driver| {
            driver.wakeup.arm_for_good(descriptor);
            driver.arm()
        });
        armed.ok_or_else(inherited)
    }

    /// Sleeps until there may be work, [`Worker::signal`] is called or `deadline` passes.
    pub fn wait(&self, deadline: Option<Instant>) -> Result<()> {
        let sleeper = self.enter().arm_to_sleep()?;
        if let Some(sleeper) = sleeper {
            self.sleep(sleeper, deadline);
        }
        Ok(())
    }

    /// The second half of [`Worker::wait`], for a thread that has left the worker.
    pub fn sleep(&self, _: Sleeper, deadline: Option<Instant>) {
        let is_signalled = loop {
            let limit = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            match sleep_on(&[&self.shared.poller, &*self.shared.signal], limit) {
                // A signal's handler has run.
                [false, false] if limit != Some(Duration::ZERO) => {}
                [_, is_signalled] => break is_signalled,
            }
        };
        self.enter().with_state(|driver| driver.wakeup.note_waking(is_signalled));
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
