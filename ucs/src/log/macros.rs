//! The macros through which all of rucx logs. Each takes what `format!` does.

use std::fmt;

use super::backlog;
use super::record::Record;

/// The body of the macros. `raise` makes the `tracing` event, which so has the place of the macro's call.
#[doc(hidden)]
#[cold]
pub fn write(severity: tracing::Level, message: fmt::Arguments<'_>, raise: fn(&str)) {
    if let Some(record) = Record::new(severity, message.to_string(), raise) {
        backlog::submit(record);
    }
}

#[doc(hidden)]
#[macro_export]
macro_rules! log_at {
    ($level:ident, $($message:tt)+) => {{
        if $crate::log::is_wanted($crate::log::tracing::Level::$level) {
            $crate::log::write($crate::log::tracing::Level::$level, format_args!($($message)+), |message| {
                $crate::log::tracing::event!($crate::log::tracing::Level::$level, "{message}")
            })
        }
    }};
}

/// Logs that something failed.
#[macro_export]
macro_rules! error {
    ($($message:tt)+) => { $crate::log_at!(ERROR, $($message)+) };
}

/// Logs that something is probably wrong.
#[macro_export]
macro_rules! warn {
    ($($message:tt)+) => { $crate::log_at!(WARN, $($message)+) };
}

/// Logs a connection, a choice or a fallback.
#[macro_export]
macro_rules! info {
    ($($message:tt)+) => { $crate::log_at!(INFO, $($message)+) };
}

/// Logs a step of set-up or teardown.
#[macro_export]
macro_rules! debug {
    ($($message:tt)+) => { $crate::log_at!(DEBUG, $($message)+) };
}

/// Logs a detail.
#[macro_export]
macro_rules! trace {
    ($($message:tt)+) => { $crate::log_at!(TRACE, $($message)+) };
}
