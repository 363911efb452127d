//! The promises of time, which a busy machine can break. `make test-timed` checks them, and CI does not.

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
