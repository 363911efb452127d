//! The promises of time, which a busy machine can break. `make test-full` checks them, and CI does not.

use std::time::{Duration, Instant};

use crate::confine::move_to;
use crate::deaths::kill_with_all_pending;
use crate::networks::crowded_hosts;
use crate::process::alone;
use crate::support::Transport;
use crate::talk::default_worker;

const ROUNDS: usize = 5;

fn check(what: &str, took: Duration, limit: Duration) {
    eprintln!("{what}: {took:.1?}");
    assert!(took < limit, "{what} may take {limit:?}");
}

/// The times that batches of cycles have taken.
pub struct Pace(Vec<Duration>);

impl Pace {
    const BATCH: usize = 100;

    /// It makes room at once, so as not to look like a leak.
    pub fn of(cycles: usize) -> Pace {
        Pace(Vec::with_capacity(cycles.div_ceil(Pace::BATCH)))
    }

    pub fn run(&mut self, cycles: usize, mut cycle: impl FnMut(usize)) {
        for first in (0..cycles).step_by(Pace::BATCH) {
            let start = Instant::now();
            (first..first + Pace::BATCH).for_each(&mut cycle);
            self.0.push(start.elapsed() / Pace::BATCH as u32);
        }
    }

    /// Compares the best batch of the last tenth with that of the first. Other work can only slow a batch.
    pub fn check_level(&self, what: &str) {
        let mut best = self.0.chunks(self.0.len() / 10).map(|tenth| *tenth.iter().min().unwrap());
        let (first, last) = (best.next().unwrap(), best.next_back().unwrap());
        check(&format!("{what}, which took {first:.1?} at first"), last, first * 3 / 2);
    }
}

fn check_death(transport: Transport) {
    let what = format!("failing all operations over {transport:?}");
    (0..ROUNDS)
        .for_each(|_| kill_with_all_pending(transport, |took| check(&what, took, Duration::from_secs(1))));
}

#[test]
#[ignore = "make test-timed"]
fn a_death_fails_every_operation_within_a_second() {
    [Transport::Cma, Transport::Shm, Transport::Tcp].into_iter().for_each(check_death);
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn a_death_fails_every_operation_within_a_second_over_verbs() {
    crate::guest::over_verbs(check_death);
}

#[test]
#[ignore = "make test-timed"]
fn start_up_with_250_interfaces_takes_under_50_ms() {
    let hosts = crowded_hosts();
    for _ in 0..ROUNDS {
        alone(|| {
            move_to(&hosts[0]);
            let start = Instant::now();
            let _worker = default_worker();
            check("making a context and a worker", start.elapsed(), Duration::from_millis(50));
        });
    }
}
