//! An error that gives a buffer back.

use std::fmt;

use rucx_ucs::Error;

use super::envelope::Envelope;

/// An error, with the buffer of the operation that failed. `?` turns it into an [`Error`].
#[non_exhaustive]
pub struct Failed<B> {
    /// Why it failed.
    pub error: Error,
    /// The buffer, which no peer can touch any more.
    pub buffer: B,
    /// The tag and the full length of a tagged message that did not fit.
    pub truncated: Option<Envelope>,
}

impl<B> Failed<B> {
    pub(super) fn new(error: Error, buffer: B) -> Failed<B> {
        Failed { error, buffer, truncated: None }
    }
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Error {
        failed.error
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<B> fmt::Display for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<B> std::error::Error for Failed<B> {}
