//! Logged events, and the short history of them that the tree shows.

use std::collections::VecDeque;
use std::fmt;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use super::Level;
use crate::fork::PerProcess;
use crate::identity::Identity;
use crate::sync::Mutex;

/// How many events [`recent`] keeps.
const HISTORY: usize = 128;

static RECENT: PerProcess<Mutex<VecDeque<Event>>> = PerProcess::new(Mutex::default);

/// Something that was logged.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Event {
    /// When, in seconds since 1970.
    pub time: f64,
    /// How much it matters.
    pub level: Level,
    /// What happened.
    pub message: String,
}

impl Event {
    pub(super) fn now(level: Level, message: String) -> Event {
        let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        Event { time, level, message }
    }

    /// As it is printed.
    pub(super) fn line(&self) -> String {
        let (Event { time, level, message }, Identity { host, pid, .. }) = (self, Identity::ours());
        format!("[{time:.6}] [{host}:{}] rucx {level:<5} {message}\n", pid.0)
    }
}

/// `[1766690338.120731] WARN message`
impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{:.6}] {} {}", self.time, self.level, self.message)
    }
}

/// The last events at [`Level::Info`] or above, oldest first, whether or not they were printed.
pub fn recent() -> Vec<Event> {
    RECENT.get().lock().iter().cloned().collect()
}

pub(super) fn remember(event: Event) {
    let mut recent = RECENT.get().lock();
    if recent.len() == HISTORY {
        recent.pop_front();
    }
    recent.push_back(event);
}
