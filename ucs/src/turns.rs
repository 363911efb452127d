//! A recursive mutex that costs a thread only plain stores for as long as no other wants it.
//!
//! A thread that has locked it many times running is *favoured*: it then enters through a seat of its own, as the
//! owner of a biased lock does. The next thread that comes closes that seat, and all use the mutex again.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::dekker::Flags;
use crate::rare::seldom;
use crate::sync::{AtomicUsize, ReentrantMutex, ReentrantMutexGuard};
use crate::sys::this_thread;
use crate::{barrier, tsan};

/// A seat never passes to another thread, since its last one may yet write to it. Further threads use the mutex.
const SEATS: usize = 8;
/// Closing a seat takes a few microseconds. So the run that earns one starts at a length which costs about as much in
/// locking, and doubles each time. At its longest, closing adds next to nothing however the threads alternate.
const SHORTEST_RUN: u32 = if cfg!(loom) { 1 } else { 1 << 8 };
const LONGEST_RUN: u32 = 1 << 20;

#[derive(Default)]
struct Seat {
    thread: AtomicUsize,
    /// How many turns that thread has nested. No other reads it.
    depth: AtomicUsize,
    flags: Flags,
}

/// Who has had the mutex lately.
#[derive(Clone, Copy)]
struct Run {
    thread: usize,
    length: u32,
    needed: u32,
}

/// Lets threads take turns.
pub struct Turns {
    /// The seat that is open, or [`SEATS`]. It changes only under the mutex, and while nobody is in a seat.
    open: AtomicUsize,
    seats: [Seat; SEATS],
    mutex: ReentrantMutex<Cell<Run>>,
}

/// One thread's turn.
#[must_use]
pub struct Turn<'a>(Hold<'a>);

enum Hold<'a> {
    Seat(&'a Seat),
    Mutex(#[expect(dead_code, reason = "it is held")] ReentrantMutexGuard<'a, Cell<Run>>),
}

impl Default for Turns {
    fn default() -> Turns {
        let run = Cell::new(Run { thread: 0, length: 0, needed: SHORTEST_RUN });
        Turns { open: SEATS.into(), seats: Default::default(), mutex: ReentrantMutex::new(run) }
    }
}

impl Turns {
    /// This thread's turn, if it is favoured. It never waits.
    #[inline(always)]
    pub fn take_if_favoured(&self) -> Option<Turn<'_>> {
        let thread = this_thread();
        let seat = self.seats.get(self.open.load(Relaxed)).filter(|it| it.thread.load(Relaxed) == thread)?;
        let (depth, turn) = (seat.depth.load(Relaxed), Turn(Hold::Seat(seat)));
        seat.depth.store(depth + 1, Relaxed);
        (depth > 0 || seat.flags.owner_enters(thread)).then_some(turn)
    }

    /// Waits for this thread's turn. It may be nested.
    pub fn take(&self) -> Turn<'_> {
        self.take_if_favoured().unwrap_or_else(|| self.lock())
    }

    fn lock(&self) -> Turn<'_> {
        let (guard, thread) = (self.mutex.lock(), this_thread());
        let mut run = guard.get();
        if let Some(seat) = self.seats.get(self.open.load(Relaxed)) {
            // Its thread cannot come back, since this side does not leave.
            while !seat.flags.remote_enters(Instant::now() + Duration::from_secs(3600), barrier::heavy) {}
            self.open.store(SEATS, Relaxed);
            (run.length, run.needed) = (0, LONGEST_RUN.min(2 * run.needed));
        }
        (run.thread, run.length) =
            (thread, if run.thread == thread { run.length.saturating_add(1) } else { 1 });
        if run.length == run.needed {
            self.favour(thread);
        }
        guard.set(run);
        Turn(Hold::Mutex(guard))
    }

    #[cold]
    fn favour(&self, thread: usize) {
        // Seats are given out in order, so a thread finds its own before a free one.
        let found = self.seats.iter().position(|seat| [thread, 0].contains(&seat.thread.load(Relaxed)));
        // ThreadSanitizer can follow only the mutex.
        if let Some(index) = found.filter(|_| barrier::is_available() && !tsan::is_present()) {
            self.seats[index].thread.store(thread, Relaxed);
            self.seats[index].flags.remote_leaves();
            self.open.store(index, Relaxed);
        }
    }
}

impl Drop for Turn<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Hold::Seat(seat) = self.0 {
            let depth = seat.depth.load(Relaxed) - 1;
            seat.depth.store(depth, Relaxed);
            if depth == 0 && !seat.flags.owner_leaves() {
                seldom();
                seat.flags.finish_leaving();
            }
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::sync::atomic::AtomicBool;

    use super::*;

    fn earn_a_seat(turns: &Turns) {
        (0..=LONGEST_RUN).take_while(|_| turns.take_if_favoured().is_none()).for_each(|_| drop(turns.take()));
    }

    #[test]
    fn a_lone_thread_is_favoured_until_another_comes_and_then_again() {
        barrier::prepare();
        let turns = Turns::default();
        for _ in 0..3 {
            assert!(turns.take_if_favoured().is_none());
            earn_a_seat(&turns);
            assert!(turns.take_if_favoured().is_some());
            std::thread::scope(|threads| _ = threads.spawn(|| drop(turns.take())));
        }
    }

    #[test]
    fn a_newcomer_waits_for_the_last_of_a_favoured_threads_nested_turns() {
        barrier::prepare();
        let (turns, has_entered) = (Turns::default(), AtomicBool::new(false));
        earn_a_seat(&turns);
        let first = turns.take();
        std::thread::scope(|threads| {
            threads.spawn(|| {
                let _turn = turns.take();
                has_entered.store(true, Relaxed);
            });
            while !turns.mutex.is_locked() {
                std::thread::yield_now();
            }
            let second = turns.take();
            drop(first);
            std::thread::sleep(Duration::from_millis(20));
            assert!(!has_entered.load(Relaxed));
            drop(second);
        });
        assert!(has_entered.load(Relaxed));
    }

    #[test]
    fn no_update_is_lost_among_more_threads_than_seats() {
        const THREADS: usize = SEATS + 3;
        const EACH: usize = 8 * SHORTEST_RUN as usize;
        barrier::prepare();
        for _ in 0..20 {
            let (turns, count) = (Turns::default(), AtomicUsize::new(0));
            let add = |step: usize| {
                let _turn = turns.take();
                let before = count.load(Relaxed);
                if step % 400 == 399 {
                    std::thread::yield_now();
                }
                count.store(before + 1, Relaxed);
            };
            std::thread::scope(|threads| {
                (0..THREADS).for_each(|_| _ = threads.spawn(|| (0..EACH).for_each(add)))
            });
            assert_eq!(count.load(Relaxed), THREADS * EACH);
        }
    }
}
