//! Keeps a failure that many operations share, as the blocks of one transfer do, to one line of the log.

use std::time::{Duration, Instant};

use rucx_ucs::Error;
use rucx_ucs::fork::PerProcess;
use rucx_ucs::sync::Mutex;

/// After so long, the same failure is news again.
const QUIET: Duration = Duration::from_secs(5);
/// Transfers to so many peers may fail at once, and each still gets one line.
const KEPT: usize = 64;

static RECENT: PerProcess<Mutex<Vec<(String, Instant)>>> = PerProcess::new(Mutex::default);

/// Whether an operation has just failed for the same cause.
pub fn is_repeat(error: &Error) -> bool {
    let (cause, now) = (error.to_string(), Instant::now());
    let mut recent = RECENT.get().lock();
    recent.retain(|(_, logged)| now - *logged < QUIET);
    let is_known = recent.iter().any(|(known, _)| *known == cause);
    if !is_known && recent.len() < KEPT {
        recent.push((cause, now));
    }
    is_known
}
