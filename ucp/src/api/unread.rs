//! Putting back what a receive has taken, when it is dropped before it has given its output.

use std::sync::Arc;

use rucx_ucs::{Error, Result, Status};

use super::driver::Inside;
use super::envelope::Envelope;
use super::fetch::Fetch;
use super::observers::Receipt;
use super::slots::Ending;
use crate::raw::{EndpointId, Entered, HeapBuf, Home, Label, MessageId, Ordinal, Recalled, RequestId};

/// Where a receive takes from.
pub enum Origin {
    Tagged,
    Untagged,
    Stream(EndpointId),
    Active(Arc<Fetch>),
}

/// Copies so many bytes out of the buffer of an operation that has ended.
pub type Gather<O> = fn(&mut O, usize) -> Result<HeapBuf>;

/// What a receive needs to be undone.
pub struct Undo<O> {
    pub origin: Origin,
    pub gather: Gather<O>,
    /// Whether the program can have its bytes with no request.
    is_lent: bool,
    /// If it is counted.
    pub receipt: Option<Arc<Receipt>>,
}

impl<O> Undo<O> {
    pub fn new(origin: Origin, gather: Gather<O>, is_lent: bool) -> Undo<O> {
        Undo { origin, gather, is_lent, receipt: None }
    }

    /// Begins to undo the receive. False if the program has discarded the message, or has it in a lent buffer and has
    /// heard so from a counter.
    pub fn begin(&self, inside: &Inside<'_>) -> bool {
        if matches!(&self.origin, Origin::Active(fetch) if fetch.is_rejected()) {
            return false;
        }
        let is_unheard = self.receipt.as_ref().is_none_or(|receipt| inside.slots().observers.undo(receipt));
        is_unheard || !self.is_lent
    }

    /// Undoes a receive that is past cancelling. If it goes on, this gives the ordinal for [`supply`].
    pub fn recall(&self, inside: &Inside<'_>, request: RequestId) -> Option<Ordinal> {
        let recalled = inside.raw.recall(request, matches!(self.origin, Origin::Active(_)));
        let (message, ordinal) = match recalled.inspect_err(report_loss).ok()? {
            Recalled::Ended => return None,
            Recalled::Cancelled(message) => (message, None),
            Recalled::Arriving(message, ordinal) => (message, Some(ordinal)),
        };
        self.tell_message(inside, Some(message));
        ordinal
    }

    /// Whether a receive that has ended has anything to put back.
    pub fn has_taken(&self, ending: &Ending) -> bool {
        match &self.origin {
            Origin::Active(fetch) => !fetch.is_undone(),
            _ => ending.ordinal != Ordinal::NONE,
        }
    }

    /// Undoes a receive that has ended, and [has taken](Undo::has_taken) something.
    pub fn put_back(&self, inside: &Inside<'_>, operation: &mut O, ending: Ending) {
        let Ending { envelope: Envelope { tag, length, data }, ordinal, .. } = ending;
        let home = match &self.origin {
            Origin::Active(fetch) if fetch.has_body() => return self.tell_message(inside, None),
            Origin::Active(_) => Home::Aside,
            Origin::Tagged => Home::Queue(Label { tag: Some(tag), data }),
            Origin::Untagged => Home::Queue(Label { tag: None, data }),
            Origin::Stream(endpoint) => {
                let bytes = (self.gather)(operation, length);
                return inside
                    .raw
                    .put_back_bytes(*endpoint, ordinal, bytes)
                    .unwrap_or_else(|e| report_loss(&e));
            }
        };
        match inside.raw.put_back(home, ordinal, length, message_of(operation, self.gather, ending)) {
            Ok(message) => self.tell_message(inside, Some(message)),
            Err(error) => report_loss(&error),
        }
    }

    fn tell_message(&self, inside: &Inside<'_>, kept: Option<MessageId>) {
        if let Origin::Active(fetch) = &self.origin {
            fetch.undo(inside, kept);
        }
    }
}

/// Gives a message that was put back while it was arriving its bytes, now that its receive has ended.
pub fn supply<O>(raw: &Entered<'_>, ordinal: Ordinal, operation: &mut O, gather: Gather<O>, ending: Ending) {
    raw.supply(ordinal, message_of(operation, gather, ending));
}

/// The bytes that a receive has brought, or what the next one has to report in their place.
fn message_of<O>(operation: &mut O, gather: Gather<O>, ending: Ending) -> Result<HeapBuf> {
    let length = ending.envelope.length;
    match ending.error {
        None => gather(operation, length).map_err(|error| {
            error.context(format_args!("a dropped receive could not put back a message of {length} bytes"))
        }),
        Some(error) if error == Status::MessageTruncated.into() => Err(Status::MessageTruncated.because(
            format!("a message of {length} bytes was cut short by a receive that was then dropped"),
        )),
        Some(error) => Err(error),
    }
}

/// In a forked child there is no message to lose.
#[cold]
fn report_loss(error: &Error) {
    if error.status() == Status::NoMemory {
        rucx_ucs::error!("the message of a dropped receive is lost: {error}");
    }
}
