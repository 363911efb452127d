//! Where rucx's messages go: to a short history, and to the program's `tracing` subscriber or, if it has none,
//! to standard output or a file.
//!
//! rucx installs no subscriber. A message is emitted at once, unless its thread holds a worker's lock or is the
//! service thread: then it joins a backlog, which a thread of its own emits.

mod backlog;
mod event;
mod level;
mod macros;
mod output;
mod record;

use std::collections::BTreeSet;

#[doc(hidden)]
pub use tracing;

pub use self::backlog::{Deferral, hand_over};
pub use self::event::{Event, recent};
pub use self::level::{Level, is_wanted, level, set_level};
pub use self::macros::write;
use self::output::Output;
use self::record::Record;
use crate::config::{AnySetting, Config, Setting};
use crate::fork::PerProcess;
use crate::sync::Mutex;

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

/// Applies the settings, and warns of misspelt variables. A later call changes only what its `config` sets.
pub fn init(config: &Config) {
    backlog::finish_at_end();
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

/// Prints `text` on standard output whatever the level, as safely as a message.
pub fn print(text: String) {
    backlog::submit(Record::Text(Output::Stdout, text));
}

/// Gives the backlog its last chance, and then prints `line` on standard error.
pub(crate) fn finish_with(line: &str) {
    backlog::finish();
    Output::Stderr.print(line);
}
