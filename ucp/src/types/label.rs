//! What travels beside a message's bytes.

/// What a message is matched by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tag(pub u64);

/// The bits of a [`Tag`] that a receive compares.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TagMask(pub u64);

impl TagMask {
    /// Every bit.
    pub const ALL: TagMask = TagMask(u64::MAX);
    /// No bit, so that any tag matches.
    pub const NONE: TagMask = TagMask(0);
}

/// Sixty-four bits that travel beside a message or a put, and come out in its completion at the other side.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RemoteData(pub u64);

/// What a message has beside its bytes. A [`Tag`] converts to the label of just that tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    /// What it is matched by. Without one, only untagged receives take it.
    pub tag: Option<Tag>,
    /// What its receive is told.
    pub data: Option<RemoteData>,
}

impl Label {
    /// No tag and no data.
    pub const UNTAGGED: Label = Label { tag: None, data: None };

    /// The tag, if there is nothing else.
    #[inline(always)]
    pub(crate) fn plain(self) -> Option<Tag> {
        self.tag.filter(|_| self.data.is_none())
    }
}

impl From<Tag> for Label {
    #[inline]
    fn from(tag: Tag) -> Label {
        Label { tag: Some(tag), data: None }
    }
}

/// The kind of an active message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AmId(pub u16);

/// A class of traffic. Each keeps its own order, and one that is refused credit holds back no other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    /// Also the data of any rendezvous that is handed over. Both can wait at their sender instead.
    Tagged,
    Active,
    Stream,
    /// One-sided operations, of which only a notice takes credit.
    OneSided,
}

impl Class {
    pub const ALL: [Class; 4] = [Class::Tagged, Class::Active, Class::Stream, Class::OneSided];
}

/// One of something for each [`Class`].
pub(crate) type ByClass<T> = [T; Class::ALL.len()];
