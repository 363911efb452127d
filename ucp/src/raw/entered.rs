//! The right to use a worker, and the steps that its operations share. This is where a caller's pointers become
//! buffers; all below it is safe.
//!
//! Each operation takes the lock for itself, and runs the caller's code only outside it.
#![allow(unsafe_code)]

use rucx_ucs::Result;
use rucx_ucs::turns::Turn;
use rucx_uct::gpu::{self};
use rucx_uct::{BytesMut, Span};

use crate::conn::SHORT_MESSAGE;
use crate::datatype::{Buffer, Data, Plain, WHOLE};
use crate::memory::inherited;
use crate::ops::am::{self, ShortMessage};
use crate::ops::{State, convert};
use crate::tuning::Tuning;
use crate::types::*;
use crate::worker::{self, Charge, Driver, Event, Progress, Queued, Shared};

/// The right to use a worker.
///
/// The memory given to an operation must stay valid, and otherwise unused, until the operation has ended: until its
/// call returns anything but [`Started::Pending`], or its completion is taken. That is the safety condition of each
/// unsafe method here.
///
/// Most sends need no request, so they ask for their `user_data` only once they may.
///
/// The methods whose names begin with `try_` are the first steps of those without, for a caller that counts its
/// instructions. For most operations that step is the only one. If it gives `false` or `None`, nothing has happened.
pub struct Entered<'a> {
    pub(super) worker: &'a Shared,
    _turn: Option<Turn<'a>>,
}

/// A thread that the worker counts as asleep.
#[must_use]
pub struct Sleeper(());

/// How starting an operation went, in two registers. To move a result in memory that has just been written, the
/// processor first waits for all earlier stores, and those to shared memory take a trip between the cores.
#[derive(Clone, Copy)]
enum Brief {
    Pending(RequestId),
    /// It has ended, with nothing to tell but this length.
    Done(usize),
    /// The result has been stored. In a forked child there is none.
    Wide,
}

impl Brief {
    #[inline(always)]
    fn store(wide: &mut Option<Result<Started>>, started: Result<Started>) -> Brief {
        *wide = Some(started);
        Brief::Wide
    }

    #[inline(always)]
    fn widen(self, wide: Option<Result<Started>>) -> Result<Started> {
        match self {
            Brief::Pending(id) => Ok(Started::Pending(id)),
            Brief::Done(length) => Ok(Started::done(length)),
            Brief::Wide => wide.unwrap_or_else(|| Err(inherited())),
        }
    }
}

/// Keeps `call` out of its caller, whose first step then needs none of its registers.
#[inline(never)]
fn apart<A, T>(argument: A, call: impl FnOnce(A) -> T) -> T {
    call(argument)
}

/// Whether the program has been given all that has come. Its reply is then prepared for.
#[inline(always)]
fn is_drained(state: &mut State) -> bool {
    let is_drained = state.waiting_events() == 0;
    if is_drained {
        state.cx.ifaces.expect_reply();
    }
    is_drained
}

pub(super) fn finish((user_data, mut outcome, buffer): (UserData, Outcome, Buffer)) -> (UserData, Outcome) {
    buffer.finish(&mut outcome);
    (user_data, outcome)
}

impl<'a> Entered<'a> {
    /// # Safety
    /// No other thread may have one until this is dropped.
    #[inline(always)]
    pub(super) unsafe fn new(worker: &'a Shared, turn: Option<Turn<'a>>) -> Entered<'a> {
        Entered { worker, _turn: turn }
    }

    /// For a call that asks nothing of the higher layers. `None` in a forked child.
    #[inline(always)]
    pub(crate) fn with_state<T>(&self, call: impl FnOnce(&mut Driver) -> T) -> Option<T> {
        // SAFETY: threads take turns; and `call` runs none of the caller's code, so it cannot come back here.
        unsafe { self.worker.with_state(call) }
    }

    /// For any other, which may also leave work for a thread that is asleep.
    #[inline(always)]
    pub(crate) fn change<T>(&self, call: impl FnOnce(&mut Driver) -> Result<T>) -> Result<T> {
        let result = self.with_state(
            #[inline(always)]
            |driver| {
                let result = call(driver);
                driver.settle();
                driver.wakeup.wake_if_armed();
                result
            },
        );
        result.unwrap_or_else(|| Err(inherited()))
    }

    /// The same for a call that cannot fail, and that need not disturb a sleeper unless it has given that something.
    pub(super) fn tell(&self, call: impl FnOnce(&mut Driver)) {
        self.with_state(|driver| {
            let waiting = driver.state.waiting_events();
            call(driver);
            driver.settle();
            if driver.state.waiting_events() > waiting {
                driver.wakeup.wake_if_armed();
            }
        });
    }

    /// Starts an operation. One whose request has ended by the time that the state has settled has no event.
    #[inline(always)]
    pub(super) fn start(
        &self,
        buffer: Buffer,
        call: impl FnOnce(&mut State, &mut Buffer) -> Result<Started>,
    ) -> Result<Started> {
        let (mut buffer, mut wide) = (buffer, None);
        self.start_briefly(&mut buffer, &mut wide, call).widen(wide)
    }

    #[inline(always)]
    fn start_briefly(
        &self,
        buffer: &mut Buffer,
        wide: &mut Option<Result<Started>>,
        call: impl FnOnce(&mut State, &mut Buffer) -> Result<Started>,
    ) -> Brief {
        let brief = self.with_state(
            #[inline(always)]
            |driver| {
                let mut brief = match call(&mut driver.state, buffer) {
                    Ok(Started::Pending(id)) => Brief::Pending(id),
                    Ok(Started::Done(ref outcome)) if outcome.is_only_length() && buffer.is_plain() => {
                        Brief::Done(outcome.length)
                    }
                    started => Brief::store(wide, started),
                };
                driver.settle();
                if driver.state.cx.requests.completed() > 0
                    && let Brief::Pending(id) = brief
                    && let Some((_, outcome, used)) = driver.state.cx.requests.take(id)
                {
                    (brief, *buffer) = (Brief::store(wide, Ok(Started::Done(outcome))), used);
                }
                driver.wakeup.wake_if_armed();
                brief
            },
        );
        if let Some(Ok(Started::Done(outcome))) = wide {
            std::mem::take(buffer).finish(outcome);
        }
        brief.unwrap_or(Brief::Wide)
    }

    /// Takes an operation's first step, unless its memory may be a GPU's.
    #[inline(always)]
    pub(super) unsafe fn first_step<T>(
        &self,
        memory: Span,
        step: impl FnOnce(&mut Driver, BytesMut<'_>) -> Option<T>,
    ) -> Option<T> {
        if gpu::may_be_loaded() {
            return None;
        }
        // SAFETY: as in `with_state`, and the caller's promise. Only an operation that receives writes to it.
        unsafe {
            self.worker.try_with_state(
                #[inline(always)]
                |driver| step(driver, BytesMut::new(memory)),
            )
        }
    }

    /// Starts an operation whose first step was not all. `examine` makes the buffer of any but plain data.
    #[inline(always)]
    unsafe fn start_on(
        &self,
        data: Data<'_>,
        examine: impl FnOnce(Data<'_>) -> Result<Buffer>,
        call: impl FnOnce(&mut State, &mut Buffer) -> Result<Started>,
    ) -> Result<Started> {
        let mut stored = None;
        let wide = &mut stored;
        // The same steps are compiled twice, so that a plain buffer pays for no other kind.
        let brief = match data {
            Data::Bytes(span) if !gpu::may_be_loaded() => apart(
                span,
                #[inline(always)]
                // SAFETY: the caller's promise.
                move |span| self.start_briefly(&mut unsafe { Plain::new(span) }.into(), wide, call),
            ),
            data => apart(
                data,
                #[inline(always)]
                move |data| match examine(data) {
                    Ok(mut buffer) => self.start_briefly(&mut buffer, wide, call),
                    Err(error) => Brief::store(wide, Err(error)),
                },
            ),
        };
        brief.widen(stored)
    }

    /// That, for a send.
    #[inline(always)]
    pub(super) unsafe fn send(
        &self,
        data: Data<'_>,
        user_data: impl FnOnce() -> Result<UserData>,
        call: impl FnOnce(&mut State, &mut Buffer, UserData) -> Result<Started>,
    ) -> Result<Started> {
        // SAFETY: the caller's promise.
        unsafe { self.send_examined(data, |data| Buffer::source(data), user_data()?, call) }
    }

    #[inline(always)]
    unsafe fn send_examined(
        &self,
        data: Data<'_>,
        examine: impl FnOnce(Data<'_>) -> Result<Buffer>,
        user_data: UserData,
        call: impl FnOnce(&mut State, &mut Buffer, UserData) -> Result<Started>,
    ) -> Result<Started> {
        // SAFETY: the caller's promise.
        unsafe {
            self.start_on(
                data,
                examine,
                #[inline(always)]
                move |state, buffer| call(state, buffer, user_data),
            )
        }
    }

    /// The same for a message. A generic datatype is packed a piece at a time, unless it is short, or the size is one
    /// that `is_eager` says must not wait for its receiver.
    #[inline(always)]
    pub(super) unsafe fn send_piecewise(
        &self,
        ep: EndpointId,
        data: Data<'_>,
        is_eager: impl FnOnce(&Tuning, usize) -> bool,
        user_data: impl FnOnce() -> Result<UserData>,
        call: impl FnOnce(&mut State, &mut Buffer, UserData) -> Result<Started>,
    ) -> Result<Started> {
        let is_piecewise = move |len| {
            len > WHOLE && self.with_state(|driver| is_eager(driver.state.cx.tuning(), len)) == Some(false)
        };
        let lend_room =
            move |len| self.with_state(|driver| convert::borrow_room(&mut driver.state, ep, len))?;
        let examine = move |data: Data<'_>| match data {
            Data::Generic(generic) => Buffer::packing(generic, is_piecewise, lend_room),
            // SAFETY: the caller's promise.
            data => unsafe { Buffer::source(data) },
        };
        // SAFETY: as above.
        unsafe { self.send_examined(data, examine, user_data()?, call) }
    }

    /// The same for an operation that receives.
    #[inline(always)]
    pub(super) unsafe fn receive(
        &self,
        into: Data<'_>,
        call: impl FnOnce(&mut State, &mut Buffer) -> Result<Started>,
    ) -> Result<Started> {
        // SAFETY: the caller's promise.
        unsafe { self.start_on(into, |into| Buffer::sink(into), call) }
    }

    /// Moves what data it can.
    #[inline(always)]
    pub fn progress(&self) -> Progress {
        self.with_state(
            #[inline(always)]
            |driver| driver.progress(),
        )
        .unwrap_or_default()
    }

    /// How many events [`Entered::next_event`] may have to give.
    #[inline(always)]
    pub fn waiting_events(&self) -> usize {
        self.with_state(|driver| driver.state.waiting_events()).unwrap_or(0)
    }

    /// The next thing to act on. Completions come first. A message counts against the worker's budget until its charge
    /// is [given back](Entered::discharge).
    #[inline(never)]
    pub fn next_event(&self) -> Option<(Event, Charge)> {
        loop {
            match self.with_state(worker::next_queued)?? {
                Queued::Completed(completed) => {
                    let (user_data, outcome) = finish(completed);
                    return Some((Event::Completed(user_data, outcome), Charge::default()));
                }
                Queued::Event(event, charge) => return Some((event, charge)),
                Queued::Convert(request) => self.convert(request),
                Queued::IdleMappings => gpu::close_idle_mappings(),
                Queued::Retired(relays) => drop(relays),
            }
        }
    }

    /// Packs or unpacks all that a request has ready.
    #[inline(never)]
    pub(super) fn convert(&self, request: RequestId) {
        let mut next = self.with_state(|driver| convert::lend(&mut driver.state, request)).flatten();
        while let Some(mut job) = next {
            job.run();
            next =
                self.change(|driver| Ok(convert::take_back(&mut driver.state, request, job))).ok().flatten();
        }
    }

    /// Takes the successes that come next and have nothing to unpack, until `absorb` says false of one.
    ///
    /// # Safety
    /// `absorb` runs under the lock. It must not wait, call the worker, or run the program's code.
    #[inline(always)]
    pub unsafe fn next_success(&self, mut absorb: impl FnMut(&Success) -> bool) -> Next {
        let next = self.with_state(
            #[inline(always)]
            |Driver { state, .. }| {
                while let Some(success) = state.take_success() {
                    if !absorb(&success) {
                        return if is_drained(state) { Next::Last(success) } else { Next::Success(success) };
                    }
                }
                if is_drained(state) { Next::Nothing } else { Next::Other }
            },
        );
        next.unwrap_or(Next::Nothing)
    }

    /// The next event, if that is an active message of at most [`SHORT_MESSAGE`] bytes that wants no reply. Its header
    /// and data are copied out, and it has no charge.
    #[inline(always)]
    pub fn next_short_message(
        &self,
        header: &mut [u8; SHORT_MESSAGE],
        data: &mut [u8; SHORT_MESSAGE],
    ) -> Option<ShortMessage> {
        self.with_state(
            #[inline(always)]
            |driver| {
                let message = am::take_short(&mut driver.state, header, data);
                if driver.state.cx.lists.is_due {
                    // That may bring more events.
                    driver.settle();
                    return message.map(|message| ShortMessage { is_last: false, ..message });
                }
                message
            },
        )?
    }

    /// Gives a message's room back to its sender.
    #[inline]
    pub fn discharge(&self, charge: Charge) {
        if !charge.is_none() {
            self.tell(|driver| charge.discharge(driver));
        }
    }

    /// Prepares to sleep on the worker's descriptor.
    pub fn arm(&self) -> Result<Armed> {
        self.with_state(Driver::arm).ok_or_else(inherited)
    }

    /// Arms the worker for this thread, which must then call `Worker::sleep`. `None` if there is work.
    pub fn arm_to_sleep(&self) -> Result<Option<Sleeper>> {
        let arm = |driver: &mut Driver| (driver.arm() == Armed::Yes).then(|| driver.wakeup.note_sleeping());
        Ok(self.with_state(arm).ok_or_else(inherited)?.map(Sleeper))
    }

    /// Tells whoever sleeps, on the descriptor or in a wait, of work that the caller holds.
    pub fn announce_work(&self) {
        self.with_state(|driver| driver.wakeup.wake_any());
    }

    /// Gives queued data a bounded time to leave, then cancels every operation and closes every connection.
    pub fn shut_down(&self) {
        worker::shut_down(&self.worker.poller, |step| {
            while let Some(request) = self.with_state(|driver| convert::take_announced(&mut driver.state))? {
                self.convert(request);
            }
            self.with_state(step)
        });
    }
}
