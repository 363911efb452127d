//! Where rucx's messages go: to a short history, and to the program's `tracing` subscriber or, if it has none,
//! to standard output or a file.
//!
//! rucx installs no subscriber. A message is emitted at once, unless its thread holds a worker's lock or is the
//! service thread: then it joins a backlog, which a thread of its own emits.

mod backlog;
mod macros;
mod output;
mod record;

use std::collections::{BTreeSet, VecDeque};
use std::fmt;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
#[doc(hidden)]
pub use tracing;
use tracing::level_filters::LevelFilter;

pub use self::backlog::{Deferral, hand_over};
use self::output::Output;
use self::record::Record;
use crate::config::{AnySetting, Config, Setting, keywords};
use crate::fork::PerProcess;
use crate::identity::Identity;
use crate::sync::Mutex;

/// How many events [`recent`] keeps.
const HISTORY: usize = 128;

/// The least severe level that is printed.
pub static LEVEL: Setting<Level> = Setting::new("LOG_LEVEL", "warn", "The least severe messages to print.");

/// Where messages are printed.
pub static FILE: Setting<String> = Setting::new(
    "LOG_FILE",
    "",
    "Where messages go: stdout (also when empty), stderr, or a file to append to. In a file's name, %p is \
     the process id, %h the host and %r the rank.",
);

static WARN_UNUSED: Setting<bool> = Setting::new(
    "WARN_UNUSED_ENV_VARS",
    "y",
    "Warn about a variable or transport that neither rucx nor UCX has, and a device that this host lacks.",
);

/// This module's settings.
pub static SETTINGS: &[&dyn AnySetting] = &[&LEVEL, &FILE, &WARN_UNUSED];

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
    fn of(level: tracing::Level) -> Level {
        match level {
            tracing::Level::ERROR => Level::Error,
            tracing::Level::WARN => Level::Warn,
            tracing::Level::INFO => Level::Info,
            tracing::Level::DEBUG => Level::Debug,
            tracing::Level::TRACE => Level::Trace,
        }
    }
}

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
    fn now(level: Level, message: String) -> Event {
        let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        Event { time, level, message }
    }

    /// As it is printed.
    fn line(&self) -> String {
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

static PRINTED: AtomicU8 = AtomicU8::new(Level::Warn as u8);
static RECENT: PerProcess<Mutex<VecDeque<Event>>> = PerProcess::new(Mutex::default);

/// Applies the settings, and warns of misspelt variables. A later call changes only what its `config` sets.
pub fn init(config: &Config) {
    if config.is_set(&LEVEL) {
        set_level(config.get(&LEVEL));
    }
    if config.is_set(&FILE)
        && let Err(error) = output::redirect(&config.get(&FILE))
    {
        crate::warn!("UCX_LOG_FILE is ignored: {error}");
    }
    let mistakes = config.unused().into_iter().filter(|unused| !unused.known_to_ucx);
    warn_of_names(config, mistakes.map(|unused| unused.to_string()));
}

/// Warns of names in the settings that stand for nothing: once each in a process, unless `config` says not to.
pub fn warn_of_names(config: &Config, mistakes: impl IntoIterator<Item = String>) {
    static WARNED: PerProcess<Mutex<BTreeSet<String>>> = PerProcess::new(Mutex::default);

    for mistake in mistakes {
        if config.get(&WARN_UNUSED) && WARNED.get().lock().insert(mistake.clone()) {
            crate::warn!("{mistake}");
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

/// The last events at [`Level::Info`] or above, oldest first, whether or not they were printed.
pub fn recent() -> Vec<Event> {
    RECENT.get().lock().iter().cloned().collect()
}

/// Prints `text` on standard output whatever the level, as safely as a message.
pub fn print(text: String) {
    backlog::submit(Record::Text(Output::Stdout, text));
}

/// Gives the backlog its last chance, and then prints `line` on standard error.
pub(crate) fn finish_with(line: &str) {
    backlog::finish();
    Output::Stderr.print(line);
}

/// Whether a message of this level may go anywhere. It asks the subscriber nothing.
#[doc(hidden)]
#[inline]
pub fn is_wanted(level: tracing::Level) -> bool {
    Level::of(level) as u8 <= PRINTED.load(Relaxed).max(Level::Info as u8) || level <= LevelFilter::current()
}

/// The body of the macros. `raise` makes the `tracing` event, which so has the place of the macro's call.
#[doc(hidden)]
#[cold]
pub fn write(severity: tracing::Level, message: fmt::Arguments<'_>, raise: fn(&str)) {
    let event = Event::now(Level::of(severity), message.to_string());
    if event.level <= Level::Info {
        remember(event.clone());
    }
    match record::subscriber() {
        Some(to) if severity <= LevelFilter::current() => backlog::submit(Record::Event { to, event, raise }),
        None if event.level <= level() => backlog::submit(Record::Text(Output::chosen(), event.line())),
        _ => {}
    }
}

fn remember(event: Event) {
    let mut recent = RECENT.get().lock();
    if recent.len() == HISTORY {
        recent.pop_front();
    }
    recent.push_back(event);
}
