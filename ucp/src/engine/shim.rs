#![allow(unsafe_code, missing_docs, clippy::missing_safety_doc)]
use crate::raw::*;
use rucx_ucs::Result;
pub struct Memh;
pub struct Charge(Option<super::active::Charge>);
impl Charge {
    pub fn is_none(&self) -> bool {
        self.0.is_none()
    }
}
pub struct Success {
    pub user_data: UserData,
    pub tag: Tag,
    pub length: usize,
    pub ordinal: Ordinal,
}
#[derive(Clone, Copy)]
pub struct Progress(usize, bool);
impl Progress {
    pub fn work(self) -> usize {
        self.0
    }
    pub fn is_idle(self) -> bool {
        self.1
    }
}
impl Region {
    pub fn memh(&self) -> Option<&Memh> {
        Some(&Memh)
    }
}
impl Worker {
    pub fn idle(&self) -> usize {
        self.enter().old_progress()
    }
}
pub(crate) fn plain(data: Data<'_>) -> Data<'_> {
    match data {
        Data::Registered(span, _) => Data::Bytes(span),
        data => data,
    }
}
fn done() -> Result<Started> {
    Ok(Started::Done(Outcome::default()))
}
impl Entered<'_> {
    pub fn progress(&self) -> Progress {
        let work = self.old_progress();
        Progress(work, work == 0 && self.look(|core| core.counters.progress_calls % 16 == 0) == Some(true))
    }
    pub fn waiting_events(&self) -> usize {
        self.look(|core| core.waiting_events()).unwrap_or(0)
    }
    pub fn next_success(&self) -> Option<Success> {
        self.next_ordered_success().map(|(user_data, tag, length, ordinal)| Success {
            user_data,
            tag,
            length,
            ordinal,
        })
    }
    pub fn next_event(&self) -> Option<(Event, Charge)> {
        let (mut event, charge, ordinal) = self.next_ordered_event()?;
        if let Event::Completed(_, outcome) = &mut event {
            outcome.ordinal = ordinal;
        }
        Some((event, Charge(charge)))
    }
    pub fn discharge(&self, charge: Charge) {
        if let Some(charge) = charge.0 {
            self.old_discharge(charge)
        }
    }
    #[inline(always)]
    pub unsafe fn tag_send(
        &self,
        ep: EndpointId,
        tag: Tag,
        data: Data<'_>,
        mode: SendMode,
        u: impl FnOnce() -> Result<UserData>,
    ) -> Result<Started> {
        // SAFETY: shim.
        unsafe {
            if let Data::Bytes(span) = data
                && mode != SendMode::Synchronous
                && self.try_tag_send(ep, tag, span)
            {
                return done();
            }
            self.old_tag_send(ep, tag, data, mode, u()?)
        }
    }
    pub unsafe fn labelled_send(
        &self,
        ep: EndpointId,
        label: Label,
        data: Data<'_>,
        u: impl FnOnce() -> Result<UserData>,
    ) -> Result<Started> {
        // SAFETY: shim.
        unsafe {
            if let Data::Bytes(span) = data
                && self.try_labelled_send(ep, label, span)
            {
                return done();
            }
            self.old_labelled_send(ep, label, data, u()?)
        }
    }
    pub unsafe fn eager_send(
        &self,
        ep: EndpointId,
        label: Label,
        data: Data<'_>,
        u: impl FnOnce() -> Result<UserData>,
    ) -> Result<Started> {
        // SAFETY: shim.
        unsafe {
            if let Data::Bytes(span) = data
                && self.try_labelled_send(ep, label, span)
            {
                return done();
            }
            self.old_eager_send(ep, label, data, u()?)
        }
    }
    pub unsafe fn am_send(
        &self,
        ep: EndpointId,
        id: AmId,
        header: &[u8],
        data: Data<'_>,
        options: AmOptions,
        u: impl FnOnce() -> Result<UserData>,
    ) -> Result<Started> {
        // SAFETY: shim.
        unsafe {
            if let Data::Bytes(span) = data
                && !options.reply
                && options.delivery != AmDelivery::Announced
                && self.try_am_send(ep, id, header, span, options.delivery)
            {
                return done();
            }
            self.old_am_send(ep, id, header, data, options, u()?)
        }
    }
    pub unsafe fn stream_send(
        &self,
        ep: EndpointId,
        data: Data<'_>,
        u: impl FnOnce() -> Result<UserData>,
    ) -> Result<Started> {
        // SAFETY: shim.
        unsafe { self.old_stream_send(ep, data, u()?) }
    }
    pub unsafe fn put(
        &self,
        ep: EndpointId,
        data: Data<'_>,
        to: RemoteAddress,
        key: &RemoteKey,
        u: impl FnOnce() -> Result<UserData>,
    ) -> Result<Started> {
        // SAFETY: shim.
        unsafe {
            if let Data::Bytes(span) | Data::Registered(span, _) = data
                && self.try_put(ep, span, to, key)
            {
                return done();
            }
            self.old_put(ep, data, to, key, u()?)
        }
    }
    pub unsafe fn atomic(
        &self,
        ep: EndpointId,
        atomic: Atomic,
        at: RemoteAddress,
        key: &RemoteKey,
        old: Option<*mut u8>,
        u: impl FnOnce() -> Result<UserData>,
    ) -> Result<Started> {
        // SAFETY: shim.
        unsafe { self.old_atomic(ep, atomic, at, key, old, u()?) }
    }
}
