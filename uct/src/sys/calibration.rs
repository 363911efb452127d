//! Estimates that are measured as a process starts, since they differ too much between machines to be built in.

use std::time::Instant;

use rucx_ucs::cost::Seconds;

/// The quickest of these many counts, so that losing the core for some does no harm.
const TIMINGS: usize = 12;
/// An estimate is doubled at most this often. An emulator would otherwise rule a protocol out.
const DOUBLINGS: i32 = 3;

/// How long `work` takes, as `least` times a power of two, so that the processes of a machine mostly agree.
pub(crate) fn time_of(least: Seconds, mut work: impl FnMut()) -> Seconds {
    let timings = (0..TIMINGS).map(|_| {
        let start = Instant::now();
        work();
        start.elapsed()
    });
    step_below(Seconds(timings.min().unwrap_or_default().as_secs_f64()), least)
}

fn step_below(time: Seconds, least: Seconds) -> Seconds {
    let mut steps = (1..=DOUBLINGS).rev().map(|doublings| Seconds(least.0 * 2f64.powi(doublings)));
    steps.find(|step| *step <= time).unwrap_or(least)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_time_is_rounded_down_to_a_step_within_the_bounds() {
        let steps =
            [0.0, 5.9, 6.0, 11.9, 12.0, 24.0, 1e9].map(|time| step_below(Seconds(time), Seconds(3.0)).0);
        assert_eq!(steps, [3.0, 3.0, 6.0, 6.0, 12.0, 24.0, 24.0]);
    }

    #[test]
    fn only_work_that_is_slow_each_time_raises_the_estimate() {
        let least = Seconds(1e-3);
        let with_slow_runs = |mut left: usize| {
            time_of(least, || {
                if left > 0 {
                    left -= 1;
                    std::thread::sleep(Duration::from_millis(9));
                }
            })
        };
        assert_eq!([with_slow_runs(TIMINGS), with_slow_runs(2)], [Seconds(8e-3), least]);
    }
}
