//! What a message is selected by, and what is known of it apart from its bytes.

use crate::raw::{RemoteData, Tag, TagMask};

/// Which messages a receive or a probe accepts. A plain [`Tag`] converts to the selector of just that tag.
#[derive(Clone, Copy, Debug)]
pub struct Selector {
    pub(super) tag: Tag,
    pub(super) mask: TagMask,
}

impl Selector {
    /// Accepts every message.
    pub const ANY: Selector = Selector::masked(Tag(0), TagMask::NONE);

    /// Accepts the tags that agree with `tag` in the bits that `mask` sets.
    pub const fn masked(tag: Tag, mask: TagMask) -> Selector {
        Selector { tag, mask }
    }
}

impl From<Tag> for Selector {
    #[inline]
    fn from(tag: Tag) -> Selector {
        Selector::masked(tag, TagMask::ALL)
    }
}

/// What is known of a message apart from its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Envelope {
    /// The tag that it was sent with, or zero if it had none.
    pub tag: Tag,
    /// Its length in bytes.
    pub length: usize,
    /// The remote data in its [`Label`](crate::Label).
    pub data: Option<RemoteData>,
}
