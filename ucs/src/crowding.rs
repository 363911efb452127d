//! Whether the calling thread has to share its core.
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

fn of_this_thread() -> libc::rusage {
    // SAFETY: the struct is plain integers, and the kernel writes nothing else.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage
    }
}

/// Yields the core, and says whether another thread took it. That costs two more system calls.
pub fn yield_and_count() -> bool {
    let before = of_this_thread().ru_nivcsw;
    std::thread::yield_now();
    of_this_thread().ru_nivcsw > before
}

/// What the scheduler has given a thread so far.
#[derive(Clone, Copy)]
pub struct Usage {
    at: Instant,
    thread: rustix::thread::Pid,
    running: Duration,
    sleeps: i64,
    preemptions: i64,
}

impl Usage {
    /// The calling thread's, now.
    pub fn now() -> Usage {
        let usage = of_this_thread();
        let running = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
        Usage {
            at: Instant::now(),
            thread: rustix::thread::gettid(),
            running: running.try_into().unwrap_or_default(),
            sleeps: usage.ru_nvcsw,
            preemptions: usage.ru_nivcsw,
        }
    }

    /// When it was taken.
    pub fn at(&self) -> Instant {
        self.at
    }

    /// Whether, since `earlier`, the thread has wanted its core throughout and had under two thirds of it.
    pub fn was_crowded_since(&self, earlier: &Usage) -> bool {
        self.thread == earlier.thread
            && self.sleeps == earlier.sleeps
            && self.preemptions > earlier.preemptions
            && 3 * self.running.saturating_sub(earlier.running) < 2 * (self.at - earlier.at)
    }
}
