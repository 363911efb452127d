//! What an operation can take its data from, and put it into.
#![allow(unsafe_code)]

use std::mem::{self, ManuallyDrop, MaybeUninit};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::slice;
use std::sync::Arc;

use rucx_ucs::{Result, Status};
use rucx_uct::Bytes;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::loan::Loan;
use super::slots::{Ending, Orphan};
use crate::raw::{self, Data, Entered, HeapBuf, Span};

/// Data to send: a [`Buffer`], [`Pieces`] of them, or a [`Packed`] value.
pub trait Source: Readable {}
impl<S: Readable> Source for S {}

/// Room to receive into: a [`BufferMut`], [`Pieces`] of them, or a [`Packed`] value.
pub trait Sink: Writable {}
impl<S: Writable> Sink for S {}

/// Contiguous bytes that stay in place when their owner moves.
///
/// | Type | Where |
/// |---|---|
/// | `Vec<T>` | `T` is plain data (`zerocopy`'s `IntoBytes`), such as `u8` or `f64` |
/// | `Box<T>`, `Arc<T>`, `&'static T` | `T: AsRef<[u8]>`, such as `[u8]`, an array, `str` or `bytes::Bytes` |
/// | `String`, [`HeapBuf`], [`GpuBuffer`](crate::GpuBuffer) | |
/// | [`Lent`](crate::Lent), [`LentMut`](crate::LentMut) | inside a [`Scope`](crate::Scope) |
///
/// A slice that is merely borrowed is not one, since forgetting the request would end the borrow early:
///
/// ```compile_fail,E0597
/// # let worker = rucx_ucp::Context::new().unwrap().worker().unwrap();
/// # let endpoint = worker.connect(worker.address()).unwrap();
/// let data = vec![0u8; 64];
/// std::mem::forget(endpoint.send(rucx_ucp::Tag(1), &data[..]));
/// ```
pub trait Buffer: Stable {}
impl<B: Stable> Buffer for B {}

/// A [`Buffer`] that can be written: `Vec<T>`, `Box<T>` where `T: AsMut<[u8]>`, [`HeapBuf`],
/// [`GpuBuffer`](crate::GpuBuffer) or [`LentMut`](crate::LentMut). A `Vec` offers its length, not its capacity, and keeps that length.
///
/// ```compile_fail,E0277
/// # let worker = rucx_ucp::Context::new().unwrap().worker().unwrap();
/// let mut room = [0u8; 64];
/// std::mem::forget(worker.recv(rucx_ucp::Tag(1), &mut room[..]));
/// ```
pub trait BufferMut: StableMut {}
impl<B: StableMut> BufferMut for B {}

/// # Safety
/// The span stays readable and unchanged while the value is only moved. If the value is forgotten it stays so
/// for ever, or until the end of the scope that `loan` names.
pub unsafe trait Stable: Send {
    fn span(&self) -> Span;
    fn loan(&self) -> Option<Loan> {
        None
    }
}

/// # Safety
/// As [`Stable`], and the span may be filled with any bytes.
pub unsafe trait StableMut: Send {
    fn span_mut(&mut self) -> Span;
    fn loan(&self) -> Option<Loan> {
        None
    }
}

pub trait Readable: Send {
    /// # Safety
    /// Until the operation that gets the data has ended, `self` may only be moved or forgotten.
    unsafe fn read_with<R>(&mut self, start: impl FnOnce(Data<'_>) -> R) -> R;
    fn loan(&self) -> Option<Loan>;
}

pub trait Writable: Send {
    /// # Safety
    /// As [`Readable::read_with`].
    unsafe fn write_with<R>(&mut self, start: impl FnOnce(Data<'_>) -> R) -> R;
    fn loan(&self) -> Option<Loan>;
    /// The bytes that it was last given, if it keeps them apart since they cannot be read back.
    fn take_copy(&mut self) -> Option<HeapBuf> {
        None
    }
}

/// Holds a value that raw pointers point into. Moving a plain `Box` would assert that there are none.
pub struct InUse<T>(MaybeUninit<T>);

impl<T> InUse<T> {
    #[inline]
    pub fn new(value: T) -> InUse<T> {
        InUse(MaybeUninit::new(value))
    }

    #[inline]
    pub fn get_mut(&mut self) -> &mut T {
        // SAFETY: it is always initialised.
        unsafe { self.0.assume_init_mut() }
    }

    #[inline]
    pub fn into_inner(self) -> T {
        // SAFETY: it is always initialised, and is not dropped a second time.
        unsafe { ManuallyDrop::new(self).0.assume_init_read() }
    }

    /// For the slot of its operation, which gives the value to `on_end`. That must borrow nothing.
    pub fn into_orphan(self, on_end: impl FnOnce(T, &Entered<'_>, Ending) + Send) -> Orphan
    where
        T: Send,
    {
        let orphan = Box::new(move |raw: &Entered<'_>, ending| on_end(self.into_inner(), raw, ending));
        // SAFETY: only the lifetime changes. The only buffers that are not `'static` are loans. Their drop does not
        // touch what they borrow, and their scope lasts until the orphan has been ended.
        unsafe { mem::transmute::<Box<dyn FnOnce(&Entered<'_>, Ending) + Send + '_>, Orphan>(orphan) }
    }
}

impl<T> Drop for InUse<T> {
    fn drop(&mut self) {
        // SAFETY: it is always initialised.
        unsafe { self.0.assume_init_drop() }
    }
}

macro_rules! stable {
    ($trait:ident::$method:ident($this:ident: $receiver:ty) = $span:path; $([$($bounds:tt)*] $type:ty => $bytes:expr;)*) => {$(
        // SAFETY: the bytes are borrowed from what the value points to, not from the value itself, and that
        // borrow can last for as long as the value is left alone.
        unsafe impl<$($bounds)*> $trait for $type {
            #[inline]
            fn $method(self: $receiver) -> Span {
                let $this = self;
                $span($bytes)
            }
        }
    )*};
}

stable! {
    Stable::span(this: &Self) = Span::of;
    [T: IntoBytes + Immutable + Send + 'static] Vec<T> => this.as_slice().as_bytes();
    [T: AsRef<[u8]> + Send + ?Sized + 'static] Box<T> => T::as_ref(this);
    [T: AsRef<[u8]> + Send + Sync + ?Sized + 'static] Arc<T> => T::as_ref(this);
    [T: AsRef<[u8]> + Sync + ?Sized] &'static T => T::as_ref(this);
    [] String => str::as_bytes(this);
    [] HeapBuf => this;
}

stable! {
    StableMut::span_mut(this: &mut Self) = Span::of_mut;
    [T: IntoBytes + FromBytes + Send + 'static] Vec<T> => this.as_mut_slice().as_mut_bytes();
    [T: AsMut<[u8]> + Send + ?Sized + 'static] Box<T> => T::as_mut(this);
    [] HeapBuf => this;
}

impl<B: Stable> Readable for B {
    #[inline]
    unsafe fn read_with<R>(&mut self, start: impl FnOnce(Data<'_>) -> R) -> R {
        start(Data::Bytes(self.span()))
    }

    #[inline]
    fn loan(&self) -> Option<Loan> {
        Stable::loan(self)
    }
}

impl<B: StableMut> Writable for B {
    #[inline]
    unsafe fn write_with<R>(&mut self, start: impl FnOnce(Data<'_>) -> R) -> R {
        start(Data::Bytes(self.span_mut()))
    }

    #[inline]
    fn loan(&self) -> Option<Loan> {
        StableMut::loan(self)
    }
}

/// Several buffers that travel as one message, like an `iovec`. The two sides may cut it differently.
///
/// ```
/// use rucx_ucp::{Context, Pieces, Tag};
///
/// let worker = Context::new()?.worker()?;
/// let endpoint = worker.connect(worker.address())?;
/// let receive = worker.recv(Tag(1), Pieces(vec![vec![0u8; 2], vec![0u8; 6]]));
/// endpoint.send(Tag(1), Pieces(vec!["head", "body"])).wait()?;
/// let (_, Pieces(pieces)) = receive.wait()?;
/// assert_eq!(pieces, [&b"he"[..], b"adbody"]);
/// # Ok::<(), rucx_ucp::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pieces<B>(pub Vec<B>);

fn with_list<R>(spans: impl ExactSizeIterator<Item = Span>, start: impl FnOnce(Data<'_>) -> R) -> R {
    let mut few = [Span::EMPTY; 16];
    let Some(list) = few.get_mut(..spans.len()) else {
        return start(Data::Pieces(&spans.collect::<Vec<_>>()));
    };
    list.iter_mut().zip(spans).for_each(|(entry, span)| *entry = span);
    start(Data::Pieces(list))
}

// A loan's scope is part of its type, so the first piece speaks for all.
impl<B: Buffer> Readable for Pieces<B> {
    unsafe fn read_with<R>(&mut self, start: impl FnOnce(Data<'_>) -> R) -> R {
        with_list(self.0.iter().map(B::span), start)
    }

    fn loan(&self) -> Option<Loan> {
        Stable::loan(self.0.first()?)
    }
}

impl<B: BufferMut> Writable for Pieces<B> {
    unsafe fn write_with<R>(&mut self, start: impl FnOnce(Data<'_>) -> R) -> R {
        with_list(self.0.iter_mut().map(B::span_mut), start)
    }

    fn loan(&self) -> Option<Loan> {
        StableMut::loan(self.0.first()?)
    }
}

/// A value that turns itself into bytes as it is sent. An error or a panic fails the operation.
pub trait Pack: Send + 'static {
    /// How many bytes it packs into.
    fn packed_size(&self) -> usize;

    /// Writes the bytes from `offset` on, and says how many. Offsets come in order.
    ///
    /// It may give zero if its next element does not fit in 16 KiB, and is then offered at least 64 KiB.
    fn pack(&mut self, offset: usize, into: &mut [u8]) -> Result<usize>;
}

/// A value that builds itself from bytes as they arrive. An error or a panic fails the operation.
pub trait Unpack: Send + 'static {
    /// The most bytes that it takes.
    fn capacity(&self) -> usize;

    /// Takes the bytes from `offset` on. Offsets come in order.
    fn unpack(&mut self, offset: usize, from: &[u8]) -> Result<()>;
}

/// Sends a [`Pack`], or receives into an [`Unpack`].
///
/// A short value is packed as its send starts, and unpacked as it arrives. A long one is converted a piece at a time
/// while the other pieces travel, by whichever thread makes the worker's progress.
///
/// ```
/// use rucx_ucp::{Context, Pack, Packed, Result, Tag};
///
/// struct Diagonal([[u8; 3]; 3]);
///
/// impl Pack for Diagonal {
///     fn packed_size(&self) -> usize {
///         3
///     }
///
///     fn pack(&mut self, offset: usize, into: &mut [u8]) -> Result<usize> {
///         Ok(into.iter_mut().zip(offset..3).map(|(byte, i)| *byte = self.0[i][i]).count())
///     }
/// }
///
/// let worker = Context::new()?.worker()?;
/// let endpoint = worker.connect(worker.address())?;
/// let receive = worker.recv(Tag(1), vec![0u8; 3]);
/// endpoint.send(Tag(1), Packed::new(Diagonal([[1, 2, 3], [4, 5, 6], [7, 8, 9]]))).wait()?;
/// assert_eq!(receive.wait()?.1, [1, 5, 9]);
/// # Ok::<(), rucx_ucp::Error>(())
/// ```
#[derive(Debug)]
pub struct Packed<T>(Box<Unpacked<T>>);

#[derive(Debug)]
struct Unpacked<T> {
    value: T,
    /// What the value was made from, for a dropped receive to put back. `None` if that is not kept.
    bytes: Option<Vec<u8>>,
}

impl<T> Packed<T> {
    /// Wraps `value`. A receive into it keeps a copy of the message, which it puts back if it is dropped.
    pub fn new(value: T) -> Packed<T> {
        Packed(Box::new(Unpacked { value, bytes: Some(Vec::new()) }))
    }

    /// The same, but a receive keeps no copy. If it is dropped once it has matched, the next receive of that message
    /// fails.
    pub fn without_copy(value: T) -> Packed<T> {
        Packed(Box::new(Unpacked { value, bytes: None }))
    }

    /// Gives the value back.
    pub fn into_inner(self) -> T {
        self.0.value
    }
}

impl<T: Pack> Readable for Packed<T> {
    unsafe fn read_with<R>(&mut self, start: impl FnOnce(Data<'_>) -> R) -> R {
        let size = self.0.value.packed_size();
        let convert = Convert::Pack(NonNull::from(&mut self.0.value));
        start(Data::Generic(Box::new(Converter { size, convert })))
    }

    fn loan(&self) -> Option<Loan> {
        None
    }
}

impl<T: Unpack> Writable for Packed<T> {
    unsafe fn write_with<R>(&mut self, start: impl FnOnce(Data<'_>) -> R) -> R {
        let Unpacked { value, bytes } = &mut *self.0;
        *bytes = bytes.as_ref().map(|_| Vec::new());
        let size = value.capacity();
        let convert = Convert::Unpack(NonNull::from(value), NonNull::from(bytes));
        start(Data::Generic(Box::new(Converter { size, convert })))
    }

    fn take_copy(&mut self) -> Option<HeapBuf> {
        let bytes = self.0.bytes.as_mut().map(mem::take).unwrap_or_default();
        Some(HeapBuf::copy_of(Bytes::of(&bytes)).unwrap_or_default())
    }

    fn loan(&self) -> Option<Loan> {
        None
    }
}

/// The raw layer's handle on the value in a [`Packed`]. It is dropped before the operation ends.
struct Converter {
    size: usize,
    convert: Convert,
}

enum Convert {
    Pack(NonNull<dyn Pack>),
    Unpack(NonNull<dyn Unpack>, NonNull<Option<Vec<u8>>>),
}

// SAFETY: it stands for a `&mut` to a value that is `Send`.
unsafe impl Send for Converter {}

impl raw::Generic for Converter {
    fn packed_size(&mut self) -> usize {
        self.size
    }

    fn pack(&mut self, offset: usize, into: Span) -> Result<usize> {
        let Convert::Pack(mut value) = self.convert else { return Err(Status::Unsupported.into()) };
        let room = into.len().min(self.size.saturating_sub(offset));
        if room == 0 {
            return Ok(0);
        }
        // SAFETY: the request leaves the value alone, and the raw layer lends `into` for this call. The room
        // may be uninitialised, so it is cleared before safe code sees it.
        let (value, into) = unsafe {
            into.start().write_bytes(0, room);
            (value.as_mut(), slice::from_raw_parts_mut(into.start(), room))
        };
        match contain("pack", || value.pack(offset, into))? {
            written if written <= room => Ok(written),
            written => Err(Status::InvalidParam.because(format!("pack claims {written} of {room} bytes"))),
        }
    }

    fn unpack(&mut self, offset: usize, from: &[u8]) -> Result<()> {
        let Convert::Unpack(mut value, mut bytes) = self.convert else {
            return Err(Status::Unsupported.into());
        };
        // SAFETY: the request leaves both alone.
        let (value, bytes) = unsafe { (value.as_mut(), bytes.as_mut()) };
        // With no memory for the copy, only putting it back fails.
        if let Some(bytes) = bytes
            && bytes.len() == offset
            && bytes.try_reserve(from.len()).is_ok()
        {
            bytes.extend_from_slice(from);
        }
        contain("unpack", || value.unpack(offset, from))
    }
}

/// Keeps a panic from unwinding through a transfer that is half done.
fn contain<T>(name: &str, call: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(call))
        .unwrap_or_else(|_| Err(Status::InvalidParam.because(format!("the datatype's {name} panicked"))))
}

/// Copies as much of `bytes` as fits, and says how much that was.
pub fn scatter(bytes: &[u8], into: &mut impl Sink) -> Result<usize> {
    let fill = |spans: &[Span]| {
        spans.iter().try_fold(0, |done, span| {
            let part = &bytes[done..][..span.len().min(bytes.len() - done)];
            // SAFETY: the span is writable while `into` is borrowed, and `part` is no longer than it.
            unsafe { raw::gpu::copy(*span, Span::of(part)) }.map(|()| done + part.len())
        })
    };
    let copy = |data: Data<'_>| match data {
        Data::Bytes(span) | Data::Registered(span, _) => fill(&[span]),
        Data::Pieces(spans) => fill(spans),
        Data::Generic(mut value) => {
            let part = &bytes[..value.packed_size().min(bytes.len())];
            value.unpack(0, part).map(|()| part.len())
        }
    };
    // SAFETY: the data does not outlive the call.
    unsafe { into.write_with(copy) }
}

/// A copy of the first `length` bytes that an operation which has ended wrote to `from`.
pub fn gather(from: &mut impl Sink, length: usize) -> Result<HeapBuf> {
    if let Some(copy) = from.take_copy() {
        let missing = || Status::NoMemory.because("the bytes that were unpacked have not been kept");
        return Some(copy).filter(|copy| copy.len() == length).ok_or_else(missing);
    }
    let mut block = HeapBuf::new(length)?;
    let room = Span::of_mut(&mut block);
    let read = |spans: &[Span]| {
        spans.iter().try_fold(0, |done, span| {
            // SAFETY: the span is readable while `from` is borrowed, and the room is ours.
            unsafe { raw::gpu::copy(room.skip(done), *span) }.map(|()| length.min(done + span.len()))
        })
    };
    let copy = |data: Data<'_>| match data {
        Data::Bytes(span) | Data::Registered(span, _) => read(&[span]),
        Data::Pieces(spans) => read(spans),
        Data::Generic(_) => Ok(0),
    };
    // SAFETY: the data does not outlive the call.
    match unsafe { from.write_with(copy) }? {
        copied if copied == length => Ok(block),
        _ => Err(Status::InvalidParam.because("its buffer has shrunk")),
    }
}

/// `len` zeros, or an error if a peer asks for more than there is.
pub fn zeroed(len: usize) -> Result<Vec<u8>> {
    zerocopy::FromZeros::new_vec_zeroed(len)
        .map_err(|_| Status::NoMemory.because(format!("cannot allocate {len} bytes for a message")))
}
