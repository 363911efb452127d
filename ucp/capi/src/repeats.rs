//! Keeps a failure that many operations share, as the blocks of one transfer do, to one line of the log.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use rucx_ucs::Error;
use rucx_ucs::fork::PerProcess;

/// After so long without it, the same failure is news again.
const QUIET: Duration = Duration::from_secs(5);
/// Transfers to so many peers may fail at once, and each still gets one line.
const KEPT: usize = 64;

static RECENT: PerProcess<Mutex<Vec<(String, Instant)>>> = PerProcess::new(Mutex::default);

/// Whether an operation has just failed for the same cause.
pub fn is_repeat(error: &Error) -> bool {
    let (cause, now) = (error.to_string(), Instant::now());
    let mut recent = RECENT.get().lock().unwrap_or_else(PoisonError::into_inner);
    recent.retain(|(_, last)| now - *last < QUIET);
    let earlier = recent.iter().position(|(known, _)| *known == cause);
    if let Some(oldest) = earlier.or((recent.len() == KEPT).then_some(0)) {
        recent.remove(oldest);
    }
    recent.push((cause, now));
    earlier.is_some()
}
