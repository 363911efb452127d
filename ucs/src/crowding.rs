//! Whether the calling thread has to share its core.

use std::fs::File;
use std::io::Read;
use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};

/// How often the calling thread has lost its core.
#[derive(Default)]
struct Switches {
    sleeps: i64,
    preemptions: i64,
}

fn switches() -> Switches {
    getrusage(UsageWho::RUSAGE_THREAD).map_or_else(
        |_| Switches::default(),
        |usage| Switches {
            sleeps: usage.voluntary_context_switches(),
            preemptions: usage.involuntary_context_switches(),
        },
    )
}

/// Yields the core, and says whether another thread took it. That costs two more system calls.
pub fn yield_and_count() -> bool {
    let before = switches().preemptions;
    std::thread::yield_now();
    switches().preemptions > before
}

/// The processor time that the calling thread has used.
pub fn time_running() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

/// What the scheduler has given a thread so far.
#[derive(Clone, Copy)]
pub struct Usage {
    at: Instant,
    thread: rustix::thread::Pid,
    running: Duration,
    sleeps: i64,
    preemptions: i64,
    /// How long it has waited for a core that another thread had, if the kernel was asked.
    queued: Option<Duration>,
}

impl Usage {
    /// The calling thread's, now.
    pub fn now() -> Usage {
        let switches = switches();
        Usage {
            at: Instant::now(),
            thread: rustix::thread::gettid(),
            running: time_running(),
            sleeps: switches.sleeps,
            preemptions: switches.preemptions,
            queued: None,
        }
    }

    /// [`Usage::now`], with what tells another thread from a hypervisor that took the core. That reads a file.
    pub fn in_full() -> Usage {
        Usage { queued: time_queued(), ..Usage::now() }
    }

    /// When it was taken.
    pub fn at(&self) -> Instant {
        self.at
    }

    /// Whether, since `earlier`, the thread has wanted its core throughout and had under two thirds of it.
    pub fn was_crowded_since(&self, earlier: &Usage) -> bool {
        let (passed, queued) = (self.at - earlier.at, self.queued.zip(earlier.queued));
        self.thread == earlier.thread
            && self.sleeps == earlier.sleeps
            && self.preemptions > earlier.preemptions
            && 3 * self.running.saturating_sub(earlier.running) < 2 * passed
            && queued.is_none_or(|(now, before)| 4 * now.saturating_sub(before) > passed)
    }
}

/// Progress calls this, so it does not allocate.
fn time_queued() -> Option<Duration> {
    let mut room = [0; 64];
    let length = File::open("/proc/thread-self/schedstat").ok()?.read(&mut room).ok()?;
    let figures = str::from_utf8(&room[..length]).ok()?;
    // A kernel that keeps no such figures gives zeros.
    figures.split(' ').nth(1)?.parse().ok().filter(|nanos| *nanos > 0).map(Duration::from_nanos)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_that_a_hypervisor_took_is_not_crowding() {
        let millis = Duration::from_millis;
        let earlier = Usage { queued: Some(millis(100)), ..Usage::now() };
        let verdicts = [Some(105), Some(100), None].map(|queued| {
            let (at, running) = (earlier.at + millis(10), earlier.running + millis(5));
            let preemptions = earlier.preemptions + 1;
            Usage { at, running, preemptions, queued: queued.map(millis), ..earlier }
                .was_crowded_since(&earlier)
        });
        assert_eq!(verdicts, [true, false, true]);
    }
}
