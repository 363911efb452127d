//! A message that came before its receive.

use rucx_ucs::clock::Stamp;
use rucx_ucs::{Result, Status};

use crate::datatype::{HeapBuf, InlineBytes};
use crate::types::{ConnId, RequestId};
use crate::wire::Rts;

/// The most bytes of a message that wait in its entry. With their length, they take no more room than an RTS.
pub(crate) const INLINE: usize = 46;

pub(crate) struct Arrived {
    /// The default, for one that was put back.
    pub conn: ConnId,
    pub since: Stamp,
    /// Whether it has remote data, which is kept apart since it would make every entry of a flood longer.
    pub has_data: bool,
    pub body: Body,
}

pub(crate) enum Body {
    Inline(InlineBytes<INLINE>),
    /// The data is here, or on its way. `synchronous` is the send that waits to hear of its receive.
    Eager {
        data: HeapBuf,
        synchronous: Option<RequestId>,
    },
    Rts(Rts),
    /// The data could not be kept, or never finished coming. The receive that matches it fails.
    Lost {
        length: usize,
        cause: Status,
        synchronous: Option<RequestId>,
    },
    /// Put back by a receive that was dropped. It has no `data` while that receive is being filled.
    Returned {
        length: usize,
        data: Option<Result<HeapBuf>>,
    },
}

impl Body {
    #[inline]
    pub fn length(&self) -> usize {
        match self {
            Body::Inline(data) => data.bytes().len(),
            Body::Eager { data, .. } => data.bytes().len(),
            Body::Rts(Rts { length, .. }) | Body::Lost { length, .. } | Body::Returned { length, .. } => {
                *length
            }
        }
    }

    /// The bytes of data that it holds here.
    #[inline]
    pub fn buffered(&self) -> usize {
        if matches!(self, Body::Eager { .. } | Body::Inline(_)) { self.length() } else { 0 }
    }

    /// The sender's request, if that is still open.
    #[inline]
    pub fn send(&self) -> Option<RequestId> {
        match self {
            Body::Eager { synchronous, .. } | Body::Lost { synchronous, .. } => *synchronous,
            Body::Rts(rts) => Some(rts.send),
            Body::Inline(_) | Body::Returned { .. } => None,
        }
    }
}
