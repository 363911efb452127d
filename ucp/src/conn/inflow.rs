//! A peer's message whose payload is still arriving.

use rucx_uct::{Bytes, RemoteAddress};

use crate::datatype::HeapBuf;
use crate::types::{EndpointId, MessageId, RegionId, RequestId};
use crate::wire::Message;

/// What came with a header.
#[derive(Clone, Copy)]
pub(crate) struct Payload<'a> {
    pub first: Bytes<'a>,
    pub total: usize,
}

impl<'a> Payload<'a> {
    #[inline(always)]
    pub fn whole(self) -> Option<Bytes<'a>> {
        (self.first.len() == self.total).then_some(self.first)
    }
}

/// Where a payload goes.
#[derive(Default)]
pub(crate) enum Sink {
    #[default]
    Nowhere,
    /// A request's buffer, after what that has already.
    Request(RequestId),
    Unexpected(MessageId),
    /// These two, one after the other.
    Heap(HeapBuf, HeapBuf),
    Region(RegionId, RemoteAddress),
    /// A region that has refused a part of it.
    Refused(rucx_ucs::Error),
    Stream(EndpointId),
}

pub(crate) struct Inflow {
    /// Its header, if anybody acts on it once it has landed.
    pub message: Option<Message>,
    pub sink: Sink,
    pub landed: usize,
    pub left: usize,
}
