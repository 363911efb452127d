//! Measures what pinning costs.

use std::time::{Duration, Instant};

use rucx_ucs::Result;
use rucx_ucs::cost::{Cost, Seconds};
use rucx_ucs::rcache::{Class, Extent};

use super::pinner::Pinner;

/// No round starts that would end after this, so the whole stays under 50 ms.
const BUDGET: Duration = Duration::from_millis(20);
const ROUNDS: usize = 8;
/// Sizes in pages. The first ones fit in the smallest usual `RLIMIT_MEMLOCK`, 64 KiB.
const SIZES: [usize; 5] = [1, 4, 16, 64, 256];

/// The time that `pinner` takes to pin and unpin resident memory, as a line through the best time at several sizes.
pub fn measure_cost(pinner: &dyn Pinner) -> Result<Cost> {
    let started = Instant::now();
    let page = rustix::param::page_size();
    let mut memory = Vec::new();
    memory.try_reserve_exact((SIZES[SIZES.len() - 1] + 1) * page)?;
    memory.resize(memory.capacity(), 1_u8);
    let start = Extent::of(&memory).start.next_multiple_of(page);

    let mut best: Vec<(f64, f64)> = Vec::new();
    let mut last_round = Duration::ZERO;
    for _ in 0..ROUNDS {
        let round = Instant::now();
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
        last_round = if last_round.is_zero() { round.elapsed() } else { last_round.min(round.elapsed()) };
        if started.elapsed() + last_round > BUDGET {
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
    use super::*;

    #[test]
    fn fits_a_line_and_keeps_its_terms_positive() {
        let line = |fixed, per_byte| Cost { fixed: Seconds(fixed), per_byte: Seconds(per_byte) };
        assert_eq!(fit(&[(2.0, 7.0), (4.0, 9.0), (8.0, 13.0), (10.0, 15.0)]), line(5.0, 1.0));
        assert_eq!(fit(&[(2.0, 9.0), (4.0, 7.0)]), line(8.0, 0.0));
        assert_eq!(fit(&[(2.0, 1.0), (6.0, 15.0)]), line(0.0, 2.0));
        assert_eq!(fit(&[(4096.0, 3.0)]), line(3.0, 0.0));
    }
}
