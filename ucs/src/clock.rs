//! A clock cheap enough to stamp every queued message.
//!
//! Even the kernel's coarse clock takes a good part of a small message's time. So a process that
//! asks often reuses one reading, until the service thread says that it is too old.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use crate::Result;
use crate::fork::PerProcess;
use crate::rare::{RareCall, call_rarely};
use crate::service::{Handler, Watch};
use crate::timer::Timer;

const REUSED_FOR: Duration = Duration::from_millis(50);
/// Reusing a reading takes a timer, which would only slow a process that seldom asks.
const READINGS_PER_REUSE: u32 = 256;
const NONE: u32 = 0;

static REUSED: AtomicU32 = AtomicU32::new(NONE);
static READINGS: AtomicU32 = AtomicU32::new(0);
static EXPIRY: PerProcess<OnceLock<Arc<Expiry>>> = PerProcess::new(OnceLock::new);

/// A moment, up to 60 ms early. Ages wrap after 49 days.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamp(u32);

impl Stamp {
    /// Now, or a little before. A forked child must call [`prepare`] first.
    #[inline(always)]
    pub fn now() -> Stamp {
        match REUSED.load(Relaxed) {
            NONE => Stamp(call_rarely(&Reading) as u32),
            reading => Stamp(reading),
        }
    }

    /// Now, to within a kernel tick.
    pub fn read() -> Stamp {
        let time = clock_gettime(ClockId::MonotonicCoarse);
        Stamp((time.tv_sec as u32).wrapping_mul(1000).wrapping_add(time.tv_nsec as u32 / 1_000_000))
    }

    fn read_and_share() -> Stamp {
        let (now, readings) = (Stamp::read(), READINGS.load(Relaxed).wrapping_add(1));
        READINGS.store(readings, Relaxed);
        if readings.is_multiple_of(READINGS_PER_REUSE)
            && let Some(timer) = EXPIRY.get().get().and_then(|expiry| expiry.0.as_ref().ok())
        {
            REUSED.store(now.0, Relaxed);
            timer.get().start(REUSED_FOR);
        }
        now
    }

    /// How long ago this was.
    pub fn age(self) -> Duration {
        self.age_at(Stamp::read())
    }

    /// How long before `now` this was.
    pub fn age_at(self, now: Stamp) -> Duration {
        Duration::from_millis(now.0.wrapping_sub(self.0).into())
    }
}

struct Reading;

impl RareCall for Reading {
    #[cold]
    extern "C" fn call(&self) -> usize {
        Stamp::read_and_share().0 as usize
    }
}

/// Lets readings be reused from now on. Without a descriptor to spare, each stamp asks the kernel's clock.
pub fn prepare() {
    EXPIRY.get().get_or_init(|| {
        // A reading that came through a fork has no timer.
        REUSED.store(NONE, Relaxed);
        let watch = |this: &Weak<Expiry>| Timer::new().and_then(|timer| Watch::new(timer, this.clone()));
        let expiry = Arc::new_cyclic(|this| Expiry(watch(this)));
        expiry.0.iter().for_each(Watch::arm);
        expiry
    });
}

struct Expiry(Result<Watch<Timer>>);

impl Handler for Expiry {
    fn on_ready(&self) {
        let Ok(timer) = &self.0 else { return };
        // In this order, a reading that is shared meanwhile is either cleared or has its timer running.
        timer.get().stop();
        REUSED.store(NONE, Relaxed);
        timer.arm();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reused_reading_expires_each_time() {
        prepare();
        let start = Stamp::read();
        let wait_until = |condition: &dyn Fn() -> bool| {
            while !condition() {
                assert!(start.age() < Duration::from_secs(30));
            }
        };
        for _ in 0..3 {
            wait_until(&|| Stamp::now().0 == REUSED.load(Relaxed));
            let reused = Stamp::now();
            wait_until(&|| Stamp::now() != reused);
        }
    }
}
