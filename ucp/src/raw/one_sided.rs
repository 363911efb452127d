//! Puts, gets and atomics, and what orders them.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;

use rucx_ucs::Result;
use rucx_uct::gpu::{self, Pinnable};
use rucx_uct::{GpuRole, RemoteAddress, Span, registration};

use super::entered::Entered;
use crate::access::{Access, Array, Atomic, Bounds, Notice};
use crate::conn::send as conn_send;
use crate::datatype::{Buffer, Data, HeapBuf, Plain};
use crate::memory::RemoteKey;
use crate::ops::blocks::{self, BlockTransfer, Direction};
use crate::ops::{flush, list, rma};
use crate::types::*;

/// Keeps a buffer registered, so that no transfer has to register it or stage it. Drop it before the buffer.
pub struct Pinned {
    _for_gpus: Option<Pinnable>,
    _for_devices: Vec<registration::Region>,
}

#[inline(always)]
fn place_of(atomic: Atomic, old: Option<*mut u8>) -> Span {
    old.map_or(Span::EMPTY, |old| Span::new(old, atomic.width.bytes()))
}

#[expect(clippy::missing_safety_doc, reason = "it is the same for all, and stands on the type")]
impl Entered<'_> {
    /// Writes to a region that is mapped here.
    #[inline(always)]
    pub unsafe fn try_put(&self, ep: EndpointId, data: Span, to: RemoteAddress, key: &RemoteKey) -> bool {
        // SAFETY: the caller's promise.
        unsafe {
            self.first_step(
                data,
                #[inline(always)]
                |driver, data| {
                    rma::put_mapped(&mut driver.state.cx, ep, (to, key), data.bytes()).then_some(())
                },
            )
        }
        .is_some()
    }

    /// Reads from one.
    #[inline(always)]
    pub unsafe fn try_get(&self, ep: EndpointId, into: Span, from: RemoteAddress, key: &RemoteKey) -> bool {
        // SAFETY: the caller's promise.
        unsafe {
            self.first_step(
                into,
                #[inline(always)]
                |driver, room| rma::get_mapped(&mut driver.state.cx, ep, (from, key), room).then_some(()),
            )
        }
        .is_some()
    }

    /// Updates a word of one.
    #[inline(always)]
    pub unsafe fn try_atomic(
        &self,
        ep: EndpointId,
        atomic: Atomic,
        at: RemoteAddress,
        key: &RemoteKey,
        old: Option<*mut u8>,
    ) -> bool {
        let old = place_of(atomic, old);
        // SAFETY: the caller's promise.
        unsafe {
            let value = self.first_step(
                old,
                #[inline(always)]
                |driver, _| rma::atomic_mapped(&mut driver.state.cx, ep, (at, key), atomic),
            );
            value
                .map(
                    #[inline(always)]
                    |value| ManuallyDrop::new(Buffer::from(Plain::new(old))).store(value),
                )
                .is_some()
        }
    }

    /// Writes to a peer's region. It ends when `data` is free; a flush says that it has arrived.
    #[inline(always)]
    pub unsafe fn put(
        &self,
        ep: EndpointId,
        data: Data<'_>,
        to: RemoteAddress,
        key: &RemoteKey,
        user_data: impl FnOnce() -> Result<UserData>,
    ) -> Result<Started> {
        // SAFETY: the caller's promise.
        unsafe {
            match data.span() {
                Some(span) if self.try_put(ep, span, to, key) => Ok(Started::done(span.len())),
                _ => self.send(
                    data,
                    user_data,
                    #[inline(always)]
                    move |state, buffer, user_data| rma::put(state, ep, (to, key), buffer, user_data),
                ),
            }
        }
    }

    /// [`Entered::put`], of which the peer learns by an [`Event::Accessed`] that has `remote`.
    pub unsafe fn put_with_data(
        &self,
        ep: EndpointId,
        data: Data<'_>,
        to: RemoteAddress,
        key: &RemoteKey,
        remote: RemoteData,
        user_data: UserData,
    ) -> Result<Started> {
        // SAFETY: the caller's promise.
        let buffer = unsafe { Buffer::source(data) }?;
        let notice = Notice { length: buffer.len(), access: Access::REMOTE_WRITE, data: Some(remote) };
        self.start(buffer, |state, buffer| rma::notify(state, ep, (to, key), notice, buffer, user_data))
    }

    /// Gives the peer an [`Event::Accessed`] once the one-sided operations started so far have taken effect.
    pub fn give_notice(
        &self,
        ep: EndpointId,
        at: RemoteAddress,
        key: &RemoteKey,
        length: usize,
        access: Access,
        user_data: UserData,
    ) -> Result<Started> {
        let notice = Notice { length, access, data: None };
        self.start(Buffer::default(), |state, buffer| {
            rma::notify(state, ep, (at, key), notice, buffer, user_data)
        })
    }

    /// Reads from a peer's region.
    #[inline(always)]
    pub unsafe fn get(
        &self,
        ep: EndpointId,
        into: Data<'_>,
        from: RemoteAddress,
        key: &RemoteKey,
        user_data: UserData,
    ) -> Result<Started> {
        // SAFETY: the caller's promise.
        unsafe {
            match into.span() {
                Some(span) if self.try_get(ep, span, from, key) => Ok(Started::done(span.len())),
                _ => self
                    .receive(into, move |state, buffer| rma::get(state, ep, (from, key), buffer, user_data)),
            }
        }
    }

    /// Updates a word of a peer's region, and stores its old value at `old`.
    #[inline(always)]
    pub unsafe fn atomic(
        &self,
        ep: EndpointId,
        atomic: Atomic,
        at: RemoteAddress,
        key: &RemoteKey,
        old: Option<*mut u8>,
        user_data: impl FnOnce() -> Result<UserData>,
    ) -> Result<Started> {
        // SAFETY: the caller's promise.
        unsafe {
            let span = place_of(atomic, old);
            if self.try_atomic(ep, atomic, at, key, old) {
                return Ok(Started::done(span.len()));
            }
            let user_data = user_data()?;
            self.receive(Data::Bytes(span), move |state, old| {
                rma::atomic(state, ep, (at, key), atomic, old, user_data)
            })
        }
    }

    /// Updates each element of an array in a peer's region, and stores the old values unless `old` is empty. `inputs`
    /// has the operands and then the compare values, as far as the operation takes them.
    pub unsafe fn array_atomic(
        &self,
        ep: EndpointId,
        (array, inputs): (Array, HeapBuf),
        at: RemoteAddress,
        key: &RemoteKey,
        old: Data<'_>,
        user_data: UserData,
    ) -> Result<Started> {
        // SAFETY: the caller's promise.
        unsafe {
            self.receive(old, |state, old| {
                rma::array_atomic(state, ep, (at, key), (array, inputs), old, user_data)
            })
        }
    }

    /// Puts or gets each of `blocks`, and ends once all have landed. If one lies outside its region or lacks the right,
    /// none starts. An error names the block that failed, counting from 0.
    pub unsafe fn transfer_blocks<'b>(
        &self,
        ep: EndpointId,
        direction: Direction,
        blocks: impl ExactSizeIterator<Item = BlockTransfer<'b>>,
        user_data: UserData,
    ) -> Result<Started> {
        let mut checked = Vec::new();
        checked.try_reserve_exact(blocks.len())?;
        for (index, BlockTransfer { local, remote, key }) in blocks.enumerate() {
            let place = Bounds { start: remote, len: Span::total(local), access: direction.needs() };
            // As for a single operation, an empty block may lie anywhere.
            let admitted =
                if place.len > 0 { key.bounds().admit(remote, place.len, place.access) } else { Ok(0) };
            // SAFETY: the caller's promise. A buffer in pieces is made alike for both directions.
            let buffer = admitted.and_then(|_| unsafe { Buffer::sink(Data::Pieces(local)) });
            checked.push((buffer.map_err(|error| list::in_block(index, &error))?, place, key));
        }
        self.start(Buffer::default(), |state, _| blocks::start(state, ep, direction, &mut checked, user_data))
    }

    /// Whether an operation through `key` would end within its call. The endpoint starts to connect if it has not.
    pub fn is_mapped(&self, ep: EndpointId, key: &RemoteKey) -> Result<bool> {
        self.dial(ep, |_, _| true)?;
        self.change(|driver| rma::is_mapped(&driver.state.cx, ep, key))
    }

    /// Has each endpoint's earlier operations take effect, and its gets and atomics end, before its later ones start.
    #[inline]
    pub fn fence(&self) {
        // For the loads and stores to mapped memory.
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        self.with_state(|driver| {
            conn_send::fence(&mut driver.state.cx);
            driver.settle();
        });
    }

    /// Ends when the operations started so far on an endpoint, or on all, have taken effect. It passes a send that only
    /// the peer's program can move on; of one that has been [disowned](Entered::disown) it keeps a copy.
    pub fn flush(&self, ep: Option<EndpointId>, user_data: UserData) -> Result<Started> {
        self.start(Buffer::default(), |state, _| match ep {
            Some(ep) => flush::endpoint(state, ep, user_data),
            None => flush::worker(state, user_data),
        })
    }

    /// Registers the host's `memory` with this worker's RDMA devices, and with the GPUs once the program uses one.
    /// Whichever refuses will copy instead. A GPU's own memory needs nothing.
    ///
    /// CUDA pins whole pages, and refuses a copy of the program's own that runs from pinned pages into others.
    ///
    /// # Safety
    /// `memory` must stay mapped and writable until the result is dropped.
    pub unsafe fn pin(&self, memory: Span) -> Result<Pinned> {
        if memory.is_empty() || gpu::locate(memory)?.is_some() {
            return Ok(Pinned { _for_gpus: None, _for_devices: Vec::new() });
        }
        let _for_devices = self.change(|driver| Ok(driver.state.cx.registrations.pin_everywhere(memory)))?;
        let _for_gpus = self
            .worker
            .context
            .memory
            .gpu_domain(GpuRole::Copying)
            .map(|domain| Pinnable::eager(domain, memory));
        Ok(Pinned { _for_gpus, _for_devices })
    }
}
