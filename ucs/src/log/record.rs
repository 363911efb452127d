//! A message on its way out, and the only place where the program's subscriber runs.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use tracing::level_filters::LevelFilter;
use tracing::subscriber::NoSubscriber;
use tracing::{Dispatch, dispatcher};

use super::event::{Event, remember};
use super::level::{Level, level};
use super::output::Output;

thread_local!(static IS_IN_SUBSCRIBER: Cell<bool> = const { Cell::new(false) });

/// This thread's subscriber. It is not fed what its own calls of rucx log, which might never end.
fn subscriber() -> Option<Dispatch> {
    let current = dispatcher::get_default(Dispatch::clone);
    (!IS_IN_SUBSCRIBER.get() && !current.is::<NoSubscriber>()).then_some(current)
}

pub(super) enum Record {
    Text(Output, String),
    Event { to: Dispatch, event: Event, raise: fn(&str) },
}

impl Record {
    /// Adds a message to the history, and gives its record if it is to go anywhere else.
    pub fn new(severity: tracing::Level, message: String, raise: fn(&str)) -> Option<Record> {
        let event = Event::now(Level::of(severity), message);
        if event.level <= Level::Info {
            remember(event.clone());
        }
        match subscriber() {
            Some(to) => (severity <= LevelFilter::current()).then_some(Record::Event { to, event, raise }),
            None => (event.level <= level()).then(|| Record::Text(Output::chosen(), event.line())),
        }
    }

    /// Whether the call that made it should give it time to come out, in case the process is about to crash.
    /// A subscriber may itself be waiting for that call to return, so only its warnings are worth the delay.
    pub fn is_awaited(&self) -> bool {
        !matches!(self, Record::Event { event, .. } if event.level > Level::Warn)
    }

    /// It may block, and may call rucx.
    pub fn emit(self) {
        match self {
            Record::Text(output, text) => output.print(&text),
            Record::Event { to, event, raise } => {
                IS_IN_SUBSCRIBER.set(true);
                // The panic hook has told of a panic, and our callers may hold what must not be unwound.
                let _ = catch_unwind(AssertUnwindSafe(move || {
                    dispatcher::with_default(&to, || raise(&event.message))
                }));
                IS_IN_SUBSCRIBER.set(false);
            }
        }
    }

    /// Emits it with no help from the program.
    pub fn print(self) {
        match self {
            Record::Event { event, .. } if event.level > level() => {}
            Record::Event { event, .. } => Output::chosen().print(&event.line()),
            text => text.emit(),
        }
    }
}
