//! How operations end.

use rucx_ucs::Error;

use super::ids::{MessageId, Ordinal, RequestId};
use super::label::{RemoteData, Tag};

/// The caller's own name for an operation, handed back when that ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct UserData(pub usize);

/// How starting an operation went.
#[derive(Debug)]
pub enum Started {
    /// It has ended, and there will be no event.
    Done(Outcome),
    /// An `Event::Completed` will follow.
    Pending(RequestId),
}

/// How an operation ended.
#[derive(Clone, Debug, Default)]
pub struct Outcome {
    /// Why it failed, if it did.
    pub error: Option<Error>,
    /// The sender's tag, for a tagged receive.
    pub tag: Tag,
    /// The bytes received. For a truncated message, its whole length.
    pub length: usize,
    /// What the sender put in a message's label.
    pub data: Option<RemoteData>,
    /// Whether this is a failure that the program has not asked to hear of.
    pub unhandled: bool,
    /// The place of what a receive took, by which that can be put back.
    pub ordinal: Ordinal,
}

impl Outcome {
    /// Whether it tells of nothing but a length, as that of a send which has succeeded does.
    #[inline(always)]
    pub(crate) fn is_only_length(&self) -> bool {
        let Outcome { error, tag, length: _, data, unhandled, ordinal } = self;
        error.is_none() && data.is_none() && (*tag, *unhandled, *ordinal) == Default::default()
    }
}

impl Started {
    #[inline(always)]
    pub(crate) fn done(length: usize) -> Started {
        Started::Done(Outcome { length, ..Outcome::default() })
    }
}

/// An operation that has succeeded, with no remote data and nothing to unpack.
#[derive(Clone, Copy, Debug)]
pub struct Success {
    /// The caller's name for it.
    pub user_data: UserData,
    /// As in [`Outcome`].
    pub tag: Tag,
    /// As in [`Outcome`].
    pub length: usize,
    /// As in [`Outcome`].
    pub ordinal: Ordinal,
}

/// What a worker has next for its owner.
#[derive(Clone, Copy, Debug)]
pub enum Next {
    /// A success, which has been taken.
    Success(Success),
    /// The same, with no event behind it.
    Last(Success),
    /// Another event, which has not.
    Other,
    /// No event.
    Nothing,
}

impl From<Success> for Outcome {
    #[inline(always)]
    fn from(Success { tag, length, ordinal, .. }: Success) -> Outcome {
        Outcome { tag, length, ordinal, ..Outcome::default() }
    }
}

/// A message that a probe has found.
#[derive(Clone, Copy, Debug)]
pub struct Probed {
    /// The sender's tag.
    pub tag: Tag,
    /// Its length in bytes.
    pub length: usize,
    /// What the sender put in its label.
    pub data: Option<RemoteData>,
    /// What to receive it by, if it was claimed.
    pub message: Option<MessageId>,
}

/// Whether a worker may sleep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Armed {
    /// It may: the next event makes its descriptor readable.
    Yes,
    /// It must progress first.
    Busy,
}
