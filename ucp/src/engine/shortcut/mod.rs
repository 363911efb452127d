//! The commonest cases, each as a call that does all of its work or none, and answers in registers.
//!
//! The general calls return wide values. Copying one just after it was written makes the processor wait
//! for every earlier store, and the store to a peer's ring takes a trip between cores.
#![allow(unsafe_code)]

mod receive;
mod send;

use std::mem;

use rucx_ucs::clock::Stamp;
use rucx_uct::{RemoteAddress, Span};

pub use self::receive::ShortMessage;
use super::buffer::Buffer;
use super::calls::Entered;
use super::key::RemoteKey;
use super::memory::Atomic;
use super::request::{Job, Owner, Request, Stage};
use super::types::{Cookie, EndpointId};

impl Request {
    /// Fills in a recycled request, which owns nothing.
    #[inline(always)]
    fn renew(&mut self, cookie: Cookie, buffer: Buffer, job: Job, stage: Stage, since: Stamp) {
        (self.cookie, self.since, self.end, self.stage) = (cookie, since, buffer.len(), stage);
        self.owner = Owner::Program;
        mem::forget((mem::replace(&mut self.buffer, buffer), mem::replace(&mut self.job, job)));
    }
}

impl Entered<'_> {
    /// [`Entered::put`], if it is a copy into memory that is mapped here. False if nothing was done.
    ///
    /// # Safety
    /// `data` must be readable.
    #[inline(always)]
    pub unsafe fn try_put(&self, ep: EndpointId, data: Span, to: RemoteAddress, key: &RemoteKey) -> bool {
        let copied = self.try_look(
            #[inline(always)]
            // SAFETY: the caller's promise.
            |core| unsafe { core.put_mapped(ep, data, to, key) },
        );
        copied.is_some()
    }

    /// [`Entered::atomic`], if the memory is mapped here. Gives the old value, or `None` if nothing was done.
    /// `atomic` is called only where no memory can be a GPU's.
    #[inline(always)]
    pub fn try_atomic(
        &self,
        ep: EndpointId,
        atomic: impl FnOnce() -> Option<Atomic>,
        at: RemoteAddress,
        key: &RemoteKey,
    ) -> Option<u64> {
        let atomic = (!rucx_uct::gpu::may_be_loaded()).then(atomic)??;
        self.try_look(
            #[inline(always)]
            |core| core.atomic_mapped(ep, atomic, at, key),
        )
    }
}
