//! Measures what pinning costs.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use rucx_ucs::Result;
use rucx_ucs::cost::{Cost, Seconds};
use rucx_ucs::rcache::{Class, Extent};

use super::pinner::Pinner;

/// No round starts that would take the whole past this. Only the best times count, so a thread that has lost its core
/// for a while does not stop at the round that this spoilt.
const BUDGET: Duration = Duration::from_millis(20);
const ROUNDS: RangeInclusive<u32> = 2..=8;
/// Sizes in pages. The first ones fit in the smallest usual `RLIMIT_MEMLOCK`, 64 KiB.
const SIZES: [usize; 5] = [1, 4, 16, 64, 256];

/// The time that `pinner` takes to pin and unpin resident memory, as a line through the best time at several sizes.
pub fn measure_cost(pinner: &dyn Pinner) -> Result<Cost> {
    let page = rustix::param::page_size();
    let mut memory = Vec::new();
    memory.try_reserve_exact((SIZES[SIZES.len() - 1] + 1) * page)?;
    memory.resize(memory.capacity(), 1_u8);
    let start = Extent::of(&memory).start.next_multiple_of(page);

    let mut best: Vec<(f64, f64)> = Vec::new();
    for round in 1..=*ROUNDS.end() {
        for (index, bytes) in SIZES.map(|pages| pages * page).into_iter().enumerate() {
            let before = Instant::now();
            match pinner.pin(Extent::new(start, bytes), Class::ReadWrite) {
                Ok(pin) => drop(pin),
                Err(error) if best.is_empty() => return Err(error),
                Err(_) => break,
            }
            let time = before.elapsed().as_secs_f64();
            match best.get_mut(index) {
                Some((_, least)) => *least = least.min(time),
                None => best.push((bytes as f64, time)),
            }
        }
        let best_round = Duration::from_secs_f64(best.iter().map(|(_, time)| time).sum());
        if round >= *ROUNDS.start() && best_round * (round + 1) > BUDGET {
            break;
        }
    }
    Ok(fit(&best))
}

/// The least-squares line through `(bytes, seconds)`, with neither term negative.
fn fit(points: &[(f64, f64)]) -> Cost {
    let count = points.len() as f64;
    let (bytes, time) = points.iter().fold((0.0, 0.0), |sum, (x, y)| (sum.0 + x / count, sum.1 + y / count));
    let spread: f64 = points.iter().map(|(x, _)| (x - bytes).powi(2)).sum();
    let together: f64 = points.iter().map(|(x, y)| (x - bytes) * (y - time)).sum();
    let per_byte = if spread > 0.0 { (together / spread).clamp(0.0, time / bytes) } else { 0.0 };
    Cost { fixed: Seconds(time - per_byte * bytes), per_byte: Seconds(per_byte) }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;
    use crate::registration::Pin;

    #[test]
    fn a_round_in_which_the_thread_lost_its_core_is_not_the_last() {
        struct Interrupted(AtomicUsize);
        impl Pinner for Interrupted {
            fn pin(&self, _: Extent, _: Class) -> Result<Pin> {
                if self.0.fetch_add(1, Relaxed) == SIZES.len() - 1 {
                    std::thread::sleep(2 * BUDGET);
                }
                Ok(Pin::new(Default::default(), ()))
            }
        }
        let pinner = Interrupted(0.into());
        measure_cost(&pinner).unwrap();
        assert!(pinner.0.into_inner() >= 2 * SIZES.len());
    }

    #[test]
    fn fits_a_line_and_keeps_its_terms_positive() {
        let line = |fixed, per_byte| Cost { fixed: Seconds(fixed), per_byte: Seconds(per_byte) };
        assert_eq!(fit(&[(2.0, 7.0), (4.0, 9.0), (8.0, 13.0), (10.0, 15.0)]), line(5.0, 1.0));
        assert_eq!(fit(&[(2.0, 9.0), (4.0, 7.0)]), line(8.0, 0.0));
        assert_eq!(fit(&[(2.0, 1.0), (6.0, 15.0)]), line(0.0, 2.0));
        assert_eq!(fit(&[(4096.0, 3.0)]), line(3.0, 0.0));
    }
}
