//! Operations on borrowed memory, which must end before the borrow does.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::{fmt, mem, process};

use rucx_ucs::Result;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::buffer::{Stable, StableMut};
use super::driver::{Driver, Inside};
use super::issue::{self, Filling, Incoming, Outgoing};
use super::loan::Loan;
use super::mode::Mode;
use super::slots::ScopeId;
use super::wakers::Topic;
use super::worker::Worker;
use crate::raw::{EndpointId, Span};

type Invariant<'a> = PhantomData<&'a mut &'a ()>;

/// Lends borrowed slices to operations. See [`Worker::scope`].
#[derive(Debug)]
pub struct Scope<'scope, 'env: 'scope> {
    loan: Loan,
    _lifetimes: (Invariant<'scope>, Invariant<'env>),
}

impl<'scope> Scope<'scope, '_> {
    /// Makes `slice` a buffer that this scope's worker can send from.
    pub fn lend<T>(&'scope self, slice: &'scope [T]) -> Lent<'scope, T> {
        Lent { slice, loan: self.loan, _scope: PhantomData }
    }

    /// Makes `slice` a buffer that this scope's worker can receive into, or send from.
    pub fn lend_mut<T>(&'scope self, slice: &'scope mut [T]) -> LentMut<'scope, T> {
        LentMut { slice: slice.into(), loan: self.loan, _borrow: PhantomData, _scope: PhantomData }
    }
}

impl<M: Mode> Worker<M> {
    /// Runs `body`, in which operations may use borrowed slices, and returns once none of them does.
    ///
    /// When `body` returns, receives that are still unmatched are cancelled and all else is waited for, whether
    /// its request was dropped or forgotten. If `body` panics, unmatched sends are cancelled too. A receive that
    /// was dropped puts its message back, as every [`Request`](crate::Request) does.
    ///
    /// ```
    /// use rucx_ucp::{Context, Error, Tag};
    ///
    /// let worker = Context::new()?.worker()?;
    /// let endpoint = worker.connect(worker.address())?;
    /// let (edge, mut halo) = ([1.5f64; 16], [0f64; 16]);
    /// worker.scope(|scope| {
    ///     let receive = worker.recv(Tag(1), scope.lend_mut(&mut halo));
    ///     endpoint.send(Tag(1), scope.lend(&edge)).wait()?;
    ///     receive.wait()?;
    ///     Ok::<(), Error>(())
    /// })?;
    /// assert_eq!(halo, edge);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// What is lent must outlive the scope:
    ///
    /// ```compile_fail,E0597
    /// # let worker = rucx_ucp::Context::new().unwrap().worker().unwrap();
    /// worker.scope(|scope| {
    ///     let mut room = [0u8; 8];
    ///     std::mem::forget(worker.recv(rucx_ucp::Tag(1), scope.lend_mut(&mut room)));
    /// });
    /// ```
    ///
    /// Forgetting a request does not end the borrow:
    ///
    /// ```compile_fail,E0506
    /// # let worker = rucx_ucp::Context::new().unwrap().worker().unwrap();
    /// let mut room = [0u8; 8];
    /// worker.scope(|scope| {
    ///     std::mem::forget(worker.recv(rucx_ucp::Tag(1), scope.lend_mut(&mut room)));
    ///     room[0] = 1;
    /// });
    /// ```
    ///
    /// Neither a loan nor its request can leave the scope:
    ///
    /// ```compile_fail,E0521
    /// # let worker = rucx_ucp::Context::new().unwrap().worker().unwrap();
    /// let (mut room, mut escaped) = ([0u8; 8], None);
    /// worker.scope(|scope| escaped = Some(worker.recv(rucx_ucp::Tag(1), scope.lend_mut(&mut room))));
    /// ```
    pub fn scope<'env, T>(&self, body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> T) -> T {
        let driver: &Driver = &self.driver;
        let id = driver.enter().slots().open_scope();
        let loan = Loan::new(driver, id);
        let scope = Scope { loan, _lifetimes: (PhantomData, PhantomData) };
        let mut end = EndOfScope { driver, id, returned: false };
        let value = body(&scope);
        end.returned = true;
        value
    }
}

struct EndOfScope<'a> {
    driver: &'a Driver,
    id: ScopeId,
    returned: bool,
}

impl Drop for EndOfScope<'_> {
    fn drop(&mut self) {
        let closed = |inside: &Inside<'_>| inside.slots().close_scope(self.id).then_some(());
        without_unwinding(|| {
            let inside = self.driver.enter();
            if closed(&inside).is_some() {
                return;
            }
            let borrowers = inside.slots().borrowers(self.id);
            for (user_data, is_receive) in borrowers {
                if is_receive || !self.returned {
                    inside.cancel(user_data);
                }
            }
            drop(inside);
            self.driver.block(Topic::Anything, None, closed);
        });
    }
}

/// Unwinding would end a borrow that a peer may still write through. Only a waker, or the `Drop` of an
/// abandoned buffer, can panic here.
#[inline(always)]
fn without_unwinding<T>(wait: impl FnOnce() -> T) -> T {
    struct Abort;
    impl Drop for Abort {
        fn drop(&mut self) {
            process::abort();
        }
    }
    let guard = Abort;
    let value = wait();
    mem::forget(guard);
    value
}

/// A slice lent by [`Scope::lend`].
#[derive(Debug)]
pub struct Lent<'scope, T> {
    slice: &'scope [T],
    loan: Loan,
    _scope: Invariant<'scope>,
}

/// A slice lent by [`Scope::lend_mut`]. It can be read and lent again when its request gives it back.
pub struct LentMut<'scope, T> {
    slice: NonNull<[T]>,
    loan: Loan,
    _borrow: PhantomData<&'scope mut [T]>,
    _scope: Invariant<'scope>,
}

// SAFETY: it stands for a `&mut [T]`.
unsafe impl<T: Send> Send for LentMut<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for LentMut<'_, T> {}

impl<T> Clone for Lent<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Lent<'_, T> {}

impl<T> Deref for Lent<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.slice
    }
}

impl<T> Deref for LentMut<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: it stands for a `&mut [T]`, and no operation uses the slice while the caller holds it.
        unsafe { self.slice.as_ref() }
    }
}

impl<T> DerefMut for LentMut<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`.
        unsafe { self.slice.as_mut() }
    }
}

impl<T: fmt::Debug> fmt::Debug for LentMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.deref().fmt(f)
    }
}

// SAFETY: the slice is borrowed until the end of the scope that the loan names.
unsafe impl<T: IntoBytes + Immutable + Sync> Stable for Lent<'_, T> {
    fn span(&self) -> Span {
        Span::of(self.slice.as_bytes())
    }

    fn loan(&self) -> Option<Loan> {
        Some(self.loan)
    }
}

// SAFETY: as for `Lent`.
unsafe impl<T: IntoBytes + Immutable + Send> Stable for LentMut<'_, T> {
    fn span(&self) -> Span {
        Span::of(self.deref().as_bytes())
    }

    fn loan(&self) -> Option<Loan> {
        Some(self.loan)
    }
}

// SAFETY: as for `Lent`, and any bytes make a `T`.
unsafe impl<T: IntoBytes + FromBytes + Send> StableMut for LentMut<'_, T> {
    fn span_mut(&mut self) -> Span {
        Span::of_mut(self.deref_mut().as_mut_bytes())
    }

    fn loan(&self) -> Option<Loan> {
        Some(self.loan)
    }
}

/// The slice of a blocking call. Only the two functions below make one.
pub struct Waited(Span);

// SAFETY: those functions wait for the operation before they give up their borrow.
unsafe impl Stable for Waited {
    #[inline]
    fn span(&self) -> Span {
        self.0
    }
}

// SAFETY: as above, and only `receive_blocking`, which has a `&mut [u8]`, writes.
unsafe impl StableMut for Waited {
    #[inline]
    fn span_mut(&mut self) -> Span {
        self.0
    }
}

#[inline(always)]
pub fn send_blocking<M: Mode>(
    driver: &M::Handle,
    to: EndpointId,
    call: Outgoing<'_>,
    data: &[u8],
) -> Result<()> {
    issue::send_without_request(driver, to, call, data)
        .unwrap_or_else(|| send_and_wait::<M>(driver, to, call, data))
}

#[inline(never)]
fn send_and_wait<M: Mode>(driver: &M::Handle, to: EndpointId, call: Outgoing<'_>, data: &[u8]) -> Result<()> {
    without_unwinding(|| issue::send::<_, M>(driver, to, call, Waited(Span::of(data))).wait())?;
    Ok(())
}

#[inline(always)]
pub fn receive_blocking<O: Filling<Waited>, M: Mode>(
    driver: &M::Handle,
    call: Incoming<'_>,
    into: &mut [u8],
) -> O::Output {
    // SAFETY: it does not unwind.
    without_unwinding(
        #[inline(always)]
        || unsafe { issue::receive_and_wait::<_, O>(driver, call, Waited(Span::of_mut(into))) },
    )
}
