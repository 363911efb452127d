//! The caller's data, in whatever layout. Making a [`Buffer`] is where its memory is promised; using one is safe.
//!
//! A generic datatype is user code, which never runs under the worker's lock. It is packed before a send starts and
//! unpacked as a receive is handed back, or else a piece at a time by a [`Conversion`]. A GPU's memory is never shown
//! as it is: its windows are staging buffers.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell, RefMut};
use std::marker::PhantomData;
use std::{mem, ptr, slice};

use arrayvec::ArrayVec;
use rucx_ucs::{Error, Result, Status};
use rucx_uct::gpu::{self, Gpu, Staged};
use rucx_uct::{Bytes, BytesMut, Loan, MAX_IOV, PciAddress, Span};

use super::conversion::{Conversion, Direction};
use super::generic::{GRAIN, Generic, pack, pack_evenly};
use super::heap_buf::HeapBuf;
use super::memh::Memh;
use crate::types::Outcome;

/// Where an operation's bytes come from or go.
pub enum Data<'a> {
    /// One buffer.
    Bytes(Span),
    /// One buffer in a mapped region, which spares registering it.
    Registered(Span, &'a Memh),
    /// Several, in order. The list itself is not kept.
    Pieces(&'a [Span]),
    /// Wherever the caller's code says. It is dropped when it is no longer needed.
    Generic(Box<dyn Generic>),
}

impl Data<'_> {
    /// Its memory, if that is one buffer.
    #[inline(always)]
    pub(crate) fn span(&self) -> Option<Span> {
        if let Data::Bytes(span) | Data::Registered(span, _) = *self { Some(span) } else { None }
    }
}

/// As many pieces as a transport takes at once.
pub(crate) type Parts<T> = ArrayVec<T, MAX_IOV>;

/// Memory that may be a GPU's, so that only the driver's copy can reach it.
#[derive(Clone, Copy)]
pub(crate) struct AnyBytes<'a>(Span, PhantomData<&'a ()>);

impl<'a> AnyBytes<'a> {
    /// # Safety
    /// `span` must stay valid for `'a`, and be writable if it is copied to.
    pub unsafe fn new(span: Span) -> AnyBytes<'a> {
        AnyBytes(span, PhantomData)
    }
}

impl<'a> From<Bytes<'a>> for AnyBytes<'a> {
    fn from(bytes: Bytes<'a>) -> AnyBytes<'a> {
        AnyBytes(bytes.span(), PhantomData)
    }
}

impl<'a> From<BytesMut<'a>> for AnyBytes<'a> {
    fn from(room: BytesMut<'a>) -> AnyBytes<'a> {
        AnyBytes(room.span(), PhantomData)
    }
}

/// A buffer that is one piece of the host's memory, with nothing to free or to unpack.
#[derive(Clone, Copy, Default)]
pub(crate) struct Plain(Span);

impl Plain {
    /// # Safety
    /// As for [`Buffer::sink`], for as long as it or a buffer that is made from it is used.
    #[inline(always)]
    pub unsafe fn new(whole: Span) -> Plain {
        Plain(whole)
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.0.len()
    }

    /// At most its first `len` bytes.
    #[inline(always)]
    pub fn take(self, len: usize) -> Plain {
        Plain(self.0.take(len))
    }

    #[inline(always)]
    pub fn room(&self) -> BytesMut<'_> {
        // SAFETY: the promise with which it was made.
        unsafe { BytesMut::new(self.0) }
    }
}

impl From<Plain> for Buffer {
    #[inline(always)]
    fn from(Plain(whole): Plain) -> Buffer {
        Buffer { whole, more: More::Nothing }
    }
}

/// The memory of an operation under way. Only the buffer of an operation that receives is ever written.
#[derive(Default)]
pub(crate) struct Buffer {
    /// Its length, and its place unless it is in pieces.
    whole: Span,
    /// Dropping this may run the caller's code.
    more: More,
}

#[derive(Default)]
enum More {
    #[default]
    Nothing,
    /// Its memory. It needs no box, of which a flood would leave thousands behind in the program's heap.
    Owned(HeapBuf),
    Extra(Box<Extra>),
}

/// What a plain buffer does not need.
#[derive(Default)]
struct Extra {
    pieces: Option<Vec<Span>>,
    /// A piece and the offset at which it starts, so that walking through long lists stays linear.
    cursor: Cell<(usize, usize)>,
    owned: HeapBuf,
    /// Its memory, if that is a transport's.
    _loan: Option<Loan>,
    /// See [`Buffer::is_even`].
    is_even: bool,
    unpacker: Option<Box<dyn Generic>>,
    /// Whether the length that a failure reports is that of bytes which have arrived.
    keeps_partial: bool,
    /// There are then no pieces.
    conversion: Option<Box<Conversion>>,
    /// A GPU's memory. There are then no pieces.
    staged: Option<RefCell<Staged>>,
    memh: Option<Memh>,
}

impl Buffer {
    /// Data to send.
    ///
    /// # Safety
    /// The memory must stay readable for as long as the buffer exists.
    #[inline(always)]
    pub unsafe fn source(data: Data<'_>) -> Result<Buffer> {
        // SAFETY: the caller's promise.
        unsafe { Buffer::new(data, |generic| Buffer::packing(generic, |_| false, |_| None)) }
    }

    /// What a generic datatype packs. That is done now, unless it `is_piecewise` at its size, and in the
    /// memory of a transport that will `lend_room`.
    pub fn packing(
        mut generic: Box<dyn Generic>,
        is_piecewise: impl FnOnce(usize) -> bool,
        lend_room: impl FnOnce(usize) -> Option<Loan>,
    ) -> Result<Buffer> {
        let total = generic.packed_size();
        if is_piecewise(total) {
            let conversion = Some(Box::new(Conversion::new(generic, Direction::Pack { total })));
            return Ok(Buffer::apart(
                total,
                Extra { pieces: Some(Vec::new()), conversion, ..Extra::default() },
            ));
        }
        // Shared memory cuts a shorter payload into parts of less than a grain.
        if total <= 2 * GRAIN {
            let owned = HeapBuf::unfilled(total)?;
            return pack(&mut *generic, 0, owned.span(), total).map(|_| Buffer::owning(owned));
        }
        let loan = generic.packs_shared().then(|| lend_room(total)).flatten();
        let owned = HeapBuf::unfilled(if loan.is_some() { 0 } else { total })?;
        let whole = loan.as_ref().map_or(owned.span(), |loan| loan.bytes().span());
        let (_, is_even) = pack_evenly(&mut *generic, 0, whole, total)?;
        let extra = Extra { owned, _loan: loan, is_even, ..Extra::default() };
        Ok(Buffer { whole, more: More::Extra(Box::new(extra)) })
    }

    /// A place to receive into.
    ///
    /// # Safety
    /// The memory must stay writable for as long as the buffer exists.
    #[inline(always)]
    pub unsafe fn sink(data: Data<'_>) -> Result<Buffer> {
        let unpacked_by = |mut generic: Box<dyn Generic>| {
            Ok(Buffer::apart(generic.packed_size(), Extra { unpacker: Some(generic), ..Extra::default() }))
        };
        // SAFETY: the caller's promise.
        unsafe { Buffer::new(data, unpacked_by) }
    }

    #[inline(always)]
    unsafe fn new(data: Data<'_>, of_generic: fn(Box<dyn Generic>) -> Result<Buffer>) -> Result<Buffer> {
        match data {
            Data::Bytes(whole) if !gpu::may_be_loaded() => Ok(Buffer { whole, more: More::Nothing }),
            // SAFETY: the caller's promise.
            data => unsafe { Buffer::examine(data, of_generic) },
        }
    }

    #[inline(never)]
    unsafe fn examine(data: Data<'_>, of_generic: fn(Box<dyn Generic>) -> Result<Buffer>) -> Result<Buffer> {
        let (pieces, memh) = match data {
            Data::Generic(generic) => return of_generic(generic),
            Data::Bytes(ref whole) => (slice::from_ref(whole), None),
            Data::Registered(ref whole, memh) => {
                (slice::from_ref(whole), memh.covers(*whole).then_some(memh))
            }
            Data::Pieces(pieces) => (pieces, None),
        };
        let mut on_gpu = None;
        for piece in pieces.iter().take_while(|_| gpu::may_be_loaded()) {
            // Each one, since looking also orders the program's own copies to it before ours.
            on_gpu = on_gpu.or(gpu::locate(*piece)?);
        }
        let mut list = Vec::new();
        let staged = match (on_gpu, pieces) {
            // SAFETY: the caller's promise.
            (Some(located), _) => Some(RefCell::new(unsafe { Staged::new(located.gpu, pieces) }?)),
            (None, &[whole]) => {
                let extra = memh.map(|memh| Box::new(Extra { memh: Some(memh.clone()), ..Extra::default() }));
                return Ok(Buffer { whole, more: extra.map_or(More::Nothing, More::Extra) });
            }
            (None, _) => {
                list.try_reserve_exact(pieces.len())?;
                list.extend(pieces.iter().filter(|piece| !piece.is_empty()));
                None
            }
        };
        Ok(Buffer::apart(Span::total(pieces), Extra { pieces: Some(list), staged, ..Extra::default() }))
    }

    fn apart(len: usize, extra: Extra) -> Buffer {
        Buffer { whole: Span::new(ptr::null_mut(), len), more: More::Extra(Box::new(extra)) }
    }

    pub fn owning(owned: HeapBuf) -> Buffer {
        Buffer { whole: owned.span(), more: More::Owned(owned) }
    }

    /// What [`Buffer::owning`] was given.
    pub fn into_owned(self) -> HeapBuf {
        if let More::Owned(owned) = self.more { owned } else { HeapBuf::default() }
    }

    #[inline(always)]
    fn extra(&self) -> Option<&Extra> {
        if let More::Extra(extra) = &self.more { Some(extra) } else { None }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.whole.len()
    }

    /// Whether it is one piece of the caller's own, with nothing to free or to unpack.
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        matches!(self.more, More::Nothing)
    }

    #[inline(always)]
    pub fn plain(&self) -> Option<Plain> {
        self.is_plain().then_some(Plain(self.whole))
    }

    #[inline(always)]
    pub fn is_on_gpu(&self) -> bool {
        self.extra().is_some_and(|extra| extra.staged.is_some())
    }

    /// Whether it is what a generic datatype has packed whole, and a receiver may unpack that [in parts](GRAIN).
    #[inline(always)]
    pub fn is_even(&self) -> bool {
        self.extra().is_some_and(|extra| extra.is_even)
    }

    /// Its generic datatype, if that is converted a piece at a time.
    #[inline(always)]
    pub fn conversion(&self) -> Option<&Conversion> {
        self.extra()?.conversion.as_deref()
    }

    pub fn conversion_mut(&mut self) -> Option<&mut Conversion> {
        if let More::Extra(extra) = &mut self.more { extra.conversion.as_deref_mut() } else { None }
    }

    /// Whether the owner is in the middle of converting a piece.
    pub fn is_converting(&self) -> bool {
        self.conversion().is_some_and(Conversion::is_lent)
    }

    pub fn memh(&self) -> Option<&Memh> {
        self.extra()?.memh.as_ref()
    }

    /// The memory, if it is the host's and all in one place.
    #[inline(always)]
    pub fn contiguous(&self) -> Option<BytesMut<'_>> {
        let is_whole = self.extra().is_none_or(|extra| extra.pieces.is_none());
        // SAFETY: the promise with which it was made.
        is_whole.then(|| unsafe { BytesMut::new(self.whole) })
    }

    /// Its memory, if that is a GPU's.
    #[inline(always)]
    pub fn staged(&self) -> Option<RefMut<'_, Staged>> {
        self.extra()?.staged.as_ref()?.try_borrow_mut().ok()
    }

    /// Where its GPU is on the bus, if it is on one.
    pub fn gpu_address(&self) -> Option<PciAddress> {
        gpu::address_of(self.staged()?.gpu())
    }

    /// Its addresses, if it is one piece of a GPU's memory.
    pub fn on_gpu(&self) -> Option<Span> {
        self.staged()?.whole()
    }

    /// Its addresses, if it is in one piece, for an RDMA device that has registered them.
    pub fn in_one_piece(&self) -> Option<Span> {
        self.contiguous().map(|memory| memory.span()).or_else(|| self.on_gpu())
    }

    /// The address of its first byte, if it is a GPU's.
    pub fn start_on_gpu(&self) -> Option<Span> {
        self.staged()?.parts(0..1).next().map(|(_, first)| first)
    }

    /// The GPU that would copy between this and a peer's device memory.
    pub fn gpu_to_copy(&self) -> Option<Gpu> {
        self.staged().map(|staged| staged.gpu()).or_else(|| Gpu::for_host(self.whole))
    }

    /// Why a window could not be fetched from a GPU.
    #[inline]
    pub fn staging_failure(&self) -> Option<Error> {
        self.staged()?.failure().cloned()
    }

    /// Returns once no GPU is using the memory, and all that was written is there.
    #[inline(always)]
    pub fn settle(&self) -> Result<()> {
        match self.staged() {
            Some(mut staged) => staged.settle(),
            None => Ok(()),
        }
    }

    /// Readies a sink for `len` bytes. It must precede any write.
    #[inline]
    pub fn prepare(&mut self, len: usize) -> Result<()> {
        if let More::Extra(extra) = &mut self.more
            && extra.unpacker.is_some()
        {
            // Until then there is no memory behind the length.
            let wanted = mem::replace(&mut self.whole, Span::EMPTY).len().min(len);
            extra.owned = HeapBuf::new(wanted)?;
            self.whole = extra.owned.span();
        }
        Ok(())
    }

    /// Has a generic sink unpack what it has even if its operation fails, as the read of a stream must.
    pub fn keep_partial(&mut self) {
        if let More::Extra(extra) = &mut self.more {
            extra.keeps_partial = true;
        }
    }

    /// Has a generic sink unpack a piece at a time, and so need no [`Buffer::prepare`].
    pub fn unpack_piecewise(&mut self) {
        if let More::Extra(extra) = &mut self.more
            && let Some(generic) = extra.unpacker.take()
        {
            extra.pieces = Some(Vec::new());
            extra.conversion = Some(Box::new(Conversion::new(generic, Direction::Unpack)));
        }
    }

    /// Shows `each` the host's pieces of the `len` bytes at `offset`, for as long as it says true.
    #[inline(always)]
    fn walk(&self, offset: usize, mut len: usize, mut each: impl FnMut(Span) -> bool) {
        let Some((extra, pieces)) = self.extra().and_then(|e| Some((e, e.pieces.as_ref()?))) else {
            let part = self.whole.skip(offset).take(len);
            _ = !part.is_empty() && each(part);
            return;
        };
        if let Some(conversion) = &extra.conversion {
            return conversion.walk(offset, len, each);
        }
        let (mut index, mut start) = Some(extra.cursor.get()).filter(|at| at.1 <= offset).unwrap_or((0, 0));
        while let Some(piece) = pieces.get(index).filter(|piece| start + piece.len() <= offset) {
            (index, start) = (index + 1, start + piece.len());
        }
        extra.cursor.set((index, start));
        let mut skip = offset - start;
        for piece in &pieces[index..] {
            let part = piece.skip(mem::take(&mut skip)).take(len);
            if len == 0 || !each(part) {
                break;
            }
            len -= part.len();
        }
    }

    /// Appends to `parts` as much as fits of the `len` bytes at `offset`. For a GPU's memory they hold until the next
    /// call, and after a failure there are none.
    #[inline(always)]
    pub fn window<'a>(&'a self, offset: usize, len: usize, parts: &mut Parts<Bytes<'a>>) {
        // SAFETY: the promise with which it was made, or a staging buffer that it owns.
        let mut push = |span| parts.try_push(unsafe { Bytes::new(span) }).is_ok();
        match self.staged() {
            Some(mut staged) => _ = len > 0 && push(staged.read(offset).take(len)),
            None => self.walk(offset, len, push),
        }
    }

    /// Lets `fill` write some of the `len` bytes at `offset` of a sink, and say how many. `None` if there is no room.
    pub fn fill(
        &self,
        offset: usize,
        len: usize,
        fill: impl FnOnce(&[BytesMut<'_>]) -> usize,
    ) -> Option<usize> {
        let (mut room, mut staged) = (Parts::new(), self.staged());
        // SAFETY: as in `window`.
        let mut push = |span: Span| !span.is_empty() && room.try_push(unsafe { BytesMut::new(span) }).is_ok();
        match &mut staged {
            Some(staged) => _ = len > 0 && push(staged.room(offset).take(len)),
            None => self.walk(offset, len, push),
        }
        let filled = (!room.is_empty()).then(|| fill(&room))?;
        if let Some(staged) = &mut staged {
            staged.filled(filled);
        }
        Some(filled)
    }

    /// Writes as much of `bytes` at `offset` of a sink as fits.
    #[inline(always)]
    pub fn write(&self, offset: usize, bytes: Bytes<'_>) {
        match self.contiguous().filter(|_| self.is_plain()) {
            Some(whole) => _ = whole.skip(offset).copy_from(bytes),
            None => self.scatter(offset, bytes),
        }
    }

    #[inline(never)]
    fn scatter(&self, offset: usize, mut bytes: Bytes<'_>) {
        if let Some(mut staged) = self.staged() {
            // SAFETY: `Bytes` are the host's, and readable.
            return unsafe { staged.write(offset, bytes.span()) };
        }
        self.walk(offset, bytes.len(), |part| {
            // SAFETY: a sink is writable.
            bytes = bytes.skip(unsafe { BytesMut::new(part) }.copy_from(bytes));
            true
        });
    }

    /// Stores the value that an atomic has fetched, in the four or eight bytes that the buffer has.
    #[inline(always)]
    pub fn store(&self, value: u64) {
        match self.len() {
            4 => self.write(0, Bytes::of(&(value as u32).to_ne_bytes())),
            _ => self.write(0, Bytes::of(&value.to_ne_bytes())),
        }
    }

    /// Fills `to` with the bytes from `offset` on.
    pub fn copy_out(&self, offset: usize, AnyBytes(to, _): AnyBytes<'_>) -> Result<()> {
        // SAFETY: the promises with which both were made.
        self.for_each_part(offset, to.len(), |at, part| unsafe { gpu::copy(to.skip(at), part) })
    }

    /// Writes `from` at `offset` of a sink.
    pub fn copy_in(&self, offset: usize, AnyBytes(from, _): AnyBytes<'_>) -> Result<()> {
        // SAFETY: the promises with which both were made.
        self.for_each_part(offset, from.len(), |at, part| unsafe { gpu::copy(part, from.skip(at)) })
    }

    /// Calls `each` with the real pieces of the `len` bytes at `offset`, and with each one's offset among those.
    fn for_each_part(
        &self,
        offset: usize,
        len: usize,
        mut each: impl FnMut(usize, Span) -> Result<()>,
    ) -> Result<()> {
        let len = len.min(self.len().saturating_sub(offset));
        if let Some(staged) = self.staged() {
            return staged.parts(offset..offset + len).try_for_each(|(at, part)| each(at, part));
        }
        let (mut done, mut result) = (0, Ok(()));
        self.walk(offset, len, |part| {
            (result, done) = (each(done, part), done + part.len());
            result.is_ok()
        });
        result
    }

    /// A copy of the first `len` bytes.
    pub fn to_heap(&self, len: usize) -> Result<HeapBuf> {
        let mut copy = HeapBuf::new(len)?;
        self.settle()?;
        self.copy_out(0, copy.room().into()).map(|()| copy)
    }

    /// Hands what was received to the GPU or the generic datatype, if there is one. Never call it under the lock.
    #[inline(always)]
    pub fn finish(self, outcome: &mut Outcome) {
        if let More::Extra(extra) = self.more {
            extra.finish(outcome);
        }
    }
}

impl Extra {
    #[inline(never)]
    fn finish(self, outcome: &mut Outcome) {
        let arrived = outcome.error.as_ref().is_none_or(|error| error.status() == Status::MessageTruncated);
        if let Some(Err(error)) = self.staged.filter(|_| arrived).map(|staged| staged.into_inner().settle()) {
            outcome.error = Some(error);
        }
        if let Some(Err(error)) = self.conversion.filter(|_| arrived).map(|conversion| conversion.finish()) {
            outcome.error = Some(error);
        }
        let bytes = &self.owned[..outcome.length.min(self.owned.len())];
        if let Some(mut unpacker) =
            self.unpacker.filter(|_| (arrived || self.keeps_partial) && !bytes.is_empty())
            && let Err(error) = unpacker.unpack(0, bytes)
        {
            outcome.error = Some(error);
        }
    }
}
