//! The kinds of [`Request`](crate::Request), which differ in what they give when they end.

use std::marker::PhantomData;

use rucx_ucs::{Error, Result, Status};

use super::envelope::Envelope;
use super::failed::Failed;
use super::slots::Ending;
use super::word::Word;

/// A kind of request.
pub trait Operation: Send + Sized {
    /// What waiting for it gives.
    type Output;

    #[doc(hidden)]
    fn finish(self, ending: Ending) -> Self::Output;
}

/// A send, a put, a get or a fetching atomic on an array. Gives its buffer back.
pub struct Transfer<B>(pub(super) B);

/// A receive. Gives the message's envelope, and the buffer.
pub struct Receive<B>(pub(super) B);

/// A read from a stream, or of an active message's body. Gives the number of bytes, and the buffer.
pub struct Read<B>(pub(super) B);

/// An atomic operation. Gives the value that the word had before.
pub struct Fetch<W>(pub(super) PhantomData<W>);

/// A flush, a close or an atomic update. Gives nothing.
pub struct Plain(pub(super) ());

impl<B: Send> Operation for Transfer<B> {
    type Output = Result<B, Failed<B>>;

    #[inline]
    fn finish(self, ending: Ending) -> Self::Output {
        match ending.error {
            None => Ok(self.0),
            Some(error) => Err(Failed::new(error, self.0)),
        }
    }
}

impl<B: Send> Operation for Receive<B> {
    type Output = Result<(Envelope, B), Failed<B>>;

    #[inline]
    fn finish(self, ending: Ending) -> Self::Output {
        let Some(error) = ending.error else { return Ok((ending.envelope, self.0)) };
        if error.status() != Status::MessageTruncated {
            return Err(Failed::new(error, self.0));
        }
        let error = explain_truncation(error, ending.envelope.length);
        Err(Failed { error, buffer: self.0, truncated: Some(ending.envelope) })
    }
}

#[cold]
fn explain_truncation(error: Error, length: usize) -> Error {
    if error != Status::MessageTruncated.into() {
        return error;
    }
    Status::MessageTruncated
        .because(format!("a message of {length} bytes is longer than its receive's buffer"))
}

impl<B: Send> Operation for Read<B> {
    type Output = Result<(usize, B), Failed<B>>;

    #[inline]
    fn finish(self, ending: Ending) -> Self::Output {
        let length = ending.envelope.length;
        Transfer(self.0).finish(ending).map(|buffer| (length, buffer))
    }
}

impl<W: Word> Operation for Fetch<W> {
    type Output = Result<W>;

    #[inline]
    fn finish(self, ending: Ending) -> Self::Output {
        ending.error.map_or(Ok(W::from_leading_bytes(ending.word.to_ne_bytes())), Err)
    }
}

impl Operation for Plain {
    type Output = Result<()>;

    #[inline]
    fn finish(self, ending: Ending) -> Self::Output {
        ending.error.map_or(Ok(()), Err)
    }
}
