//! What can be done to an operation once it has started.

use rucx_ucs::{Error, Result};
use rucx_uct::MemoryType;

use super::context::kind_of;
use super::entered::{Entered, finish};
use crate::datatype::HeapBuf;
use crate::ops::put_back::{self, Home, Recalled};
use crate::ops::{list, send};
use crate::request::Owner;
use crate::types::*;
use crate::worker::Driver;

impl Entered<'_> {
    /// Ends a receive that is unmatched, or a send that has not begun, and gives its completion. A send whose RTS has
    /// left is withdrawn if it is still unmatched, and its event says which it was.
    pub fn cancel(&self, request: RequestId) -> Option<(UserData, Outcome)> {
        let cancel = |driver: &mut Driver| {
            let cancelled = send::cancel(driver.state.with_open(request), request);
            driver.settle();
            Ok(cancelled.and_then(|()| driver.state.cx.requests.take(request)))
        };
        self.change(cancel).ok()?.map(finish)
    }

    /// Says that nobody will look at how a request ends. A flush that succeeds then leaves its buffer free, and its
    /// failure goes to its endpoint's next flush or close and to the worker's next flush. Its event still comes.
    pub fn disown(&self, request: RequestId) {
        self.give_up(request, Owner::Nobody);
    }

    /// The same, for a request whose buffer lasts until its event is taken even if the process exits. It is then still sent.
    pub fn disown_with_buffer(&self, request: RequestId) {
        self.give_up(request, Owner::Library);
    }

    /// The same, for one that the program is told has completed. Closing its endpoint does not cancel it.
    pub fn disown_as_sent(&self, request: RequestId) {
        self.give_up(request, Owner::Promised);
    }

    fn give_up(&self, request: RequestId, to: Owner) {
        let mut has_to_pack = false;
        self.tell(|driver| {
            let cx = driver.state.with_open(request);
            list::disown(cx, request, to);
            has_to_pack = cx
                .requests
                .get(request)
                .is_some_and(|it| it.op.is_message() && it.buffer.conversion().is_some());
        });
        if has_to_pack {
            self.convert(request);
        }
    }

    /// Hands back the failure of an operation, on `ep` if it had one, that nobody has looked at.
    pub fn report_later(&self, ep: EndpointId, error: Error) {
        self.tell(|driver| driver.state.cx.keep_fault(ep, error));
    }

    /// What kind of memory a pending request's buffer starts in.
    pub fn memory_type_of(&self, request: RequestId) -> MemoryType {
        self.with_state(|driver| driver.state.cx.requests.get(request)?.buffer.start_on_gpu())
            .flatten()
            .map_or(MemoryType::Host, kind_of)
    }

    /// Puts back the message of a receive that has ended, or the error for the next receive to report in its place.
    pub(crate) fn put_back(
        &self,
        home: Home,
        ordinal: Ordinal,
        length: usize,
        data: Result<HeapBuf>,
    ) -> Result<MessageId> {
        self.change(|driver| put_back::put_back(&mut driver.state, home, ordinal, length, Some(data)))
    }

    /// Puts back what a read that has ended took from a stream. An error ends the stream there.
    pub(crate) fn put_back_bytes(
        &self,
        ep: EndpointId,
        ordinal: Ordinal,
        data: Result<HeapBuf>,
    ) -> Result<()> {
        self.change(|Driver { state, .. }| {
            state.streams.put_back(&mut state.cx, ep, ordinal, data);
            Ok(())
        })
    }

    /// Puts back what a receive that is past cancelling has matched or read so far.
    pub(crate) fn recall(&self, request: RequestId, is_aside: bool) -> Result<Recalled> {
        self.change(|driver| put_back::recall(&mut driver.state, request, is_aside))
    }

    /// Gives a message that was [`Recalled::Arriving`] its bytes.
    pub(crate) fn supply(&self, ordinal: Ordinal, data: Result<HeapBuf>) {
        self.tell(|driver| put_back::supply(&mut driver.state, ordinal, data));
    }
}
