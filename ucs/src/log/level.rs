//! How much a message matters, and which are printed.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use serde::{Deserialize, Serialize};
use tracing::level_filters::LevelFilter;

use crate::config::keywords;

static PRINTED: AtomicU8 = AtomicU8::new(Level::Warn as u8);

keywords! {
    /// How much matters, most severe first. The names are UCX's.
    #[derive(PartialOrd, Ord, Serialize, Deserialize)]
    #[serde(rename_all = "UPPERCASE")]
    pub enum Level {
        /// Nothing that the process survives.
        Fatal = "FATAL",
        /// Something failed.
        Error = "ERROR",
        /// Something is probably wrong.
        Warn = "WARN" | "warning",
        /// The same as `Warn`, here.
        Diag = "DIAG",
        /// Connections, choices and fallbacks.
        Info = "INFO",
        /// Steps of set-up and teardown.
        Debug = "DEBUG",
        /// Everything.
        Trace = "TRACE" | "req" | "data" | "async" | "func" | "poll",
    }
}

impl Level {
    const ALL: [Level; 7] =
        [Level::Fatal, Level::Error, Level::Warn, Level::Diag, Level::Info, Level::Debug, Level::Trace];

    #[inline]
    pub(super) fn of(level: tracing::Level) -> Level {
        match level {
            tracing::Level::ERROR => Level::Error,
            tracing::Level::WARN => Level::Warn,
            tracing::Level::INFO => Level::Info,
            tracing::Level::DEBUG => Level::Debug,
            tracing::Level::TRACE => Level::Trace,
        }
    }
}

/// The least severe level that is printed.
pub fn level() -> Level {
    Level::ALL[usize::from(PRINTED.load(Relaxed))]
}

/// Changes what is printed from now on.
pub fn set_level(level: Level) {
    PRINTED.store(level as u8, Relaxed);
}

/// Whether a message of this level may go anywhere. It asks the subscriber nothing.
#[doc(hidden)]
#[inline]
pub fn is_wanted(level: tracing::Level) -> bool {
    Level::of(level) as u8 <= PRINTED.load(Relaxed).max(Level::Info as u8) || level <= LevelFilter::current()
}
