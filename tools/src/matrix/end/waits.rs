//! Waiting as a case's wait objects say, for a bounded time.

use std::cell::Cell;
use std::time::{Duration, Instant};

use rucx_ucp::{Condition, Descriptor, WaitBy};

use super::channel::Channel;
use crate::matrix::protocol::Report;
use crate::matrix::verdict::{Step, Verdict};
use crate::matrix::words::WaitObject;

pub struct Waits<'a> {
    channel: &'a Channel,
    timeout: Duration,
    last_report: Cell<Instant>,
    /// Whether another thread progresses the worker.
    is_automatic: bool,
    descriptor: Descriptor,
    condition: Condition,
}

impl<'a> Waits<'a> {
    pub fn new(channel: &'a Channel, timeout: Duration, is_automatic: bool) -> Step<Waits<'a>> {
        let (descriptor, condition) = (Descriptor::new()?, Condition::default());
        // It may have come from another host.
        let timeout = timeout.min(Duration::from_secs(3600));
        Ok(Waits {
            channel,
            timeout,
            last_report: Instant::now().into(),
            is_automatic,
            descriptor,
            condition,
        })
    }

    /// Runs `wait`, which gives up at a deadline. `what` is the thing awaited.
    pub fn until<T>(
        &self,
        object: WaitObject,
        what: &str,
        wait: impl FnOnce(WaitBy<'_>, Instant) -> Option<T>,
    ) -> Step<T> {
        let way = match object {
            WaitObject::None if self.is_automatic => WaitBy::Looking,
            WaitObject::None => WaitBy::Polling,
            WaitObject::Unspec => WaitBy::Blocking,
            WaitObject::Fd => WaitBy::Descriptor(&self.descriptor),
            WaitObject::MutexCond => WaitBy::Condition(&self.condition),
        };
        wait(way, self.show_life() + self.timeout)
            .ok_or_else(|| Verdict::Error.because(format!("hung: waited {:?} for {what}", self.timeout)))
    }

    /// Tells the parent now and then that the case is advancing. Gives the time.
    pub fn show_life(&self) -> Instant {
        let now = Instant::now();
        if now - self.last_report.get() > self.timeout / 4 {
            self.last_report.set(now);
            self.channel.report(&Report::Alive);
        }
        now
    }
}
