//! What an interface carries: a few header words, then a payload of any length, in parts.

use std::fmt;

use rucx_ucs::Error;

use super::span::Span;

/// The header of a message. Transports carry it without looking inside.
#[derive(Clone, Copy, Default, Eq)]
pub struct Header {
    pub(crate) kind: u8,
    pub(crate) count: u8,
    pub(crate) words: [u64; Header::MAX_WORDS],
}

impl Header {
    /// The most words that a header holds.
    pub const MAX_WORDS: usize = 7;

    /// A header of the protocol layer's `kind`.
    #[inline(always)]
    pub fn new<const N: usize>(kind: u8, words: [u64; N]) -> Header {
        const { assert!(N <= Header::MAX_WORDS) };
        let mut header = Header { kind, count: N as u8, words: [0; Header::MAX_WORDS] };
        header.words[..N].copy_from_slice(&words);
        header
    }

    /// A header whose length is known only at run time. `None` if there are too many words.
    pub fn from_slice(kind: u8, words: &[u64]) -> Option<Header> {
        let mut header = Header { kind, count: words.len() as u8, ..Header::default() };
        header.words.get_mut(..words.len())?.copy_from_slice(words);
        Some(header)
    }

    /// The protocol layer's kind of message.
    #[inline(always)]
    pub fn kind(&self) -> u8 {
        self.kind
    }

    /// The first word, if it has any.
    #[inline(always)]
    pub fn first_word(&self) -> u64 {
        self.words[0]
    }

    /// The words.
    #[inline(always)]
    pub fn words(&self) -> &[u64] {
        &self.words[..usize::from(self.count) & Header::MAX_WORDS]
    }
}

/// A header that is used again keeps old words beyond its count.
impl PartialEq for Header {
    fn eq(&self, other: &Header) -> bool {
        (self.kind, self.words()) == (other.kind, other.words())
    }
}

impl fmt::Debug for Header {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Header({}, {:x?})", self.kind, self.words())
    }
}

/// How a payload is to travel. An interface that lacks the method asked for uses its nearest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// Beside the header.
    Inline,
    /// Through the transport's own buffers.
    Copy,
    /// Straight from the caller's buffer.
    ZeroCopy,
}

/// A position in all that an endpoint has been given to send.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Seq(pub u64);

/// What an interface took of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sent {
    /// Payload bytes taken. The rest must follow, by `send_more`, before any other message.
    pub bytes: usize,
    /// Set while those bytes could still be lost with this process: until `flushed` reaches it.
    pub buffered: Option<Seq>,
    /// Whether the kernel has them, and only holds them back until the next `push`. The send need not wait for that.
    pub is_corked: bool,
}

/// The protocol layer's name for the peer behind an endpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PeerToken(pub u64);

/// One thing that `Am::poll` found. Only the fields that mean something for it are written.
#[derive(Debug, Default)]
pub struct Packet {
    /// What it is.
    pub found: Found,
    /// Whom it concerns.
    pub peer: PeerToken,
    /// The header of a new message.
    pub header: Header,
    /// The whole length of a new message's payload.
    pub total: usize,
    /// The next part of the payload. It is readable until the interface's next `poll` or `arm`, or the `close` of its
    /// own endpoint.
    pub part: Span,
    /// Why the endpoint closed.
    pub error: Option<Error>,
}

impl Packet {
    /// Makes this a whole message whose header has one word.
    #[inline(always)]
    pub(crate) fn set_short(&mut self, peer: PeerToken, kind: u8, word: u64, data: Span) {
        (self.found, self.peer, self.total, self.part) = (Found::Short, peer, data.len(), data);
        (self.header.kind, self.header.count, self.header.words[0]) = (kind, 1, word);
    }

    #[cold]
    pub(crate) fn set_closed(&mut self, peer: PeerToken, error: Option<Error>) {
        (self.found, self.peer, self.error) = (Found::Closed, peer, error);
    }
}

/// What a [`Packet`] is. Parts never add up to more than the message's total.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Found {
    /// A new message, with the first part of its payload.
    #[default]
    Message,
    /// The same, known to be whole and to have a header of one word. Such a message may also be a plain `Message`.
    Short,
    /// The next part of the peer's unfinished message.
    More,
    /// More of the peer's unfinished message may be waiting: offer `recv_into` a place for it. It ends its batch.
    Readable,
    /// The peer is gone, and all that it sent has been delivered. Reported once.
    Closed,
}

/// What one `Am::poll` brought.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Polled {
    /// How many packets it wrote.
    pub count: usize,
    /// Whether polling again at once is worthwhile. After a lone message it is not, since looking for a second
    /// would delay the answer.
    pub has_more: bool,
}

impl Polled {
    /// No packet, and none expected.
    pub const NOTHING: Polled = Polled { count: 0, has_more: false };
}

/// What an endpoint has flushed that its peer does not have yet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Backlog {
    /// Whether flushed bytes are still on this host, since the peer has no room for them.
    pub is_backed_up: bool,
    /// At most how many of the bytes that were sent closing it now could lose.
    pub bytes_at_risk: usize,
}

/// The longest payload of a short message, whose header has one word.
pub const MAX_SHORT: usize = 1024;
