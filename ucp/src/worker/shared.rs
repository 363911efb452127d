//! What a worker's owner shares with other threads, and the lock between them.
//!
//! Under the lock nothing sleeps, waits for a peer, or runs the program's code; and log records are only queued.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

use rucx_ucs::eventfd::EventFd;
use rucx_ucs::lock::{BiasedLock, RemoteGuard};
use rucx_ucs::timer::Timer;
use rucx_ucs::{Result, clock};
use rucx_uct::{GpuRole, Poller};

use super::driver::Driver;
use crate::context;
use crate::signals::Signals;
use crate::types::ThreadMode;
use crate::wire::Address;

pub(crate) struct Shared {
    driver: ManuallyDrop<BiasedLock<Driver>>,
    pub context: Arc<context::Shared>,
    pub name: String,
    pub mode: ThreadMode,
    pub address: Address,
    pub signals: Arc<Signals>,
    pub timer: Arc<Timer>,
    pub poller: Poller,
    /// Wakes whoever sleeps on the worker.
    pub signal: Arc<EventFd>,
}

impl Shared {
    pub fn new(context: &Arc<context::Shared>, mode: ThreadMode, name: Option<&str>) -> Result<Arc<Shared>> {
        context.memory.check_ours()?;
        clock::prepare();
        // Measuring takes a while, so it is not left to the first connection, which is made under the lock.
        context
            .memory
            .domains()
            .iter()
            .filter(|domain| domain.gpu_role() != Some(GpuRole::Copying))
            .for_each(|domain| domain.calibrate());
        let (poller, timer, signal) = (Poller::new()?, Arc::new(Timer::new()?), Arc::new(EventFd::new()?));
        let signals = Arc::new(Signals::with(timer.clone()));
        let driver = Driver::new(context, poller.clone(), signals.clone(), signal.clone())?;
        Ok(Arc::new_cyclic(|this| Shared {
            address: driver.wireup.address().clone(),
            driver: ManuallyDrop::new(BiasedLock::new(driver)),
            context: context.clone(),
            name: name.map_or_else(|| format!("{:p}", this.as_ptr()), str::to_owned),
            mode,
            signals,
            timer,
            poller,
            signal,
        }))
    }

    /// True in a forked child, where nobody gets the lock.
    #[inline(always)]
    pub fn is_inherited(&self) -> bool {
        self.driver.is_inherited()
    }

    /// Locks it as its owner. `None` in a forked child.
    ///
    /// # Safety
    /// The owner's threads must take turns, and `call` must not come back here.
    #[inline(always)]
    pub unsafe fn with_state<T>(&self, call: impl FnOnce(&mut Driver) -> T) -> Option<T> {
        // SAFETY: the caller's promise.
        Some(unsafe { self.driver.own() }?.leave_after(call))
    }

    /// The same for a call that seldom gives `None`.
    ///
    /// # Safety
    /// As above.
    #[inline(always)]
    pub unsafe fn try_with_state<T>(&self, call: impl FnOnce(&mut Driver) -> Option<T>) -> Option<T> {
        // SAFETY: the caller's promise.
        unsafe { self.driver.own() }?.leave_after_try(call)
    }

    /// Locks it from any other thread, unless that takes longer than `patience`.
    pub fn lock_remote(&self, patience: Duration) -> Option<RemoteGuard<'_, Driver>> {
        self.driver.lock_remote(patience)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // In a forked child it may be in the middle of a change, and its connections are the parent's.
        if !self.is_inherited() {
            // SAFETY: this is its last use.
            unsafe { ManuallyDrop::drop(&mut self.driver) };
        }
    }
}
