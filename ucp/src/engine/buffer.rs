//! The caller's data, in whatever layout, as spans that the engine can move.
//!
//! A generic datatype is user code, which never runs under the worker's lock. It is packed whole
//! before a send starts, and unpacked whole as a receive is handed back. A GPU's memory is never shown as it
//! is: its spans are those of staging buffers.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell, RefMut};
use std::marker::PhantomData;
use std::ops::Deref;
use std::{mem, ptr, slice};

use rucx_ucs::{Result, Status};
use rucx_uct::gpu::{self, Gpu, Staged};
use rucx_uct::{MAX_IOV, Span};

use super::block::Block;
use super::types::Outcome;

/// Where an operation's bytes come from or go.
pub enum Data<'a> {
    /// One buffer.
    Bytes(Span),
    /// Shim.
    Registered(Span, &'a super::shim::Memh),
    /// Several, in order. The list itself is not kept.
    Pieces(&'a [Span]),
    /// Wherever the caller's code says. It is dropped when it is no longer needed.
    Generic(Box<dyn Generic>),
}

/// A datatype that the caller converts to and from bytes.
pub trait Generic: Send {
    /// How many bytes it packs to, or has room for.
    fn packed_size(&mut self) -> usize;
    /// Writes some of the bytes from `offset` on, and says how many.
    fn pack(&mut self, offset: usize, into: Span) -> Result<usize>;
    /// Takes the bytes at `offset`.
    fn unpack(&mut self, offset: usize, from: &[u8]) -> Result<()>;
}

fn copy_list(pieces: &[Span]) -> Result<Vec<Span>> {
    let mut list = Vec::new();
    list.try_reserve_exact(pieces.len())?;
    list.extend(pieces.iter().filter(|piece| !piece.is_empty()));
    Ok(list)
}

/// The memory of an operation under way.
pub(crate) struct Buffer {
    /// Its length, and its place unless it is in pieces.
    pub(super) whole: Span,
    /// Dropping this may run the caller's code.
    pub extra: Option<Box<Extra>>,
}

/// What a plain buffer does not need.
#[derive(Default)]
pub(crate) struct Extra {
    pieces: Option<Vec<Span>>,
    /// A piece and the offset at which it starts, so that walking through long lists stays linear.
    cursor: Cell<(usize, usize)>,
    block: Block,
    unpacker: Option<Box<dyn Generic>>,
    /// A GPU's memory, and whether it is a sink. There are then no pieces.
    staged: Option<(RefCell<Staged>, bool)>,
}

impl Default for Buffer {
    #[inline(always)]
    fn default() -> Buffer {
        Buffer::of(Span::EMPTY)
    }
}

impl Buffer {
    #[inline(always)]
    pub(super) fn of(whole: Span) -> Buffer {
        Buffer { whole, extra: None }
    }

    /// A send's data, with its own list of `pieces` and the `block` that it was packed into.
    pub(super) fn owning(whole: Span, pieces: Option<&[Span]>, block: Block) -> Result<Buffer> {
        let extra = Extra { pieces: pieces.map(copy_list).transpose()?, block, ..Extra::default() };
        Ok(Buffer { whole, extra: Some(Box::new(extra)) })
    }

    /// [`Buffer::sink`] for memory that is known to be the host's.
    ///
    /// # Safety
    /// As for that.
    #[inline(always)]
    pub unsafe fn host_sink(whole: Span) -> Buffer {
        Buffer::of(whole)
    }

    /// `data`, if any of it is a GPU's.
    ///
    /// # Safety
    /// It must stay readable, or writable for a sink, for as long as the buffer exists.
    #[inline(never)]
    pub(super) unsafe fn on_gpu(data: &Data<'_>, is_sink: bool) -> Result<Option<Buffer>> {
        let pieces = match data {
            Data::Bytes(whole) | Data::Registered(whole, _) => slice::from_ref(whole),
            Data::Pieces(pieces) => pieces,
            Data::Generic(_) => return Ok(None),
        };
        let mut first = None;
        for piece in pieces {
            // Each one, since looking also orders the program's own copies to it before ours.
            first = first.or(gpu::locate(*piece)?);
        }
        let Some(located) = first else { return Ok(None) };
        // SAFETY: the caller's promise.
        let staged = Some((RefCell::new(unsafe { Staged::new(located.gpu, pieces) }?), is_sink));
        let extra = Extra { pieces: Some(Vec::new()), staged, ..Extra::default() };
        Ok(Some(Buffer {
            whole: Span::new(ptr::null_mut(), Span::total(pieces)),
            extra: Some(Box::new(extra)),
        }))
    }

    /// Set if it is a GPU's.
    #[inline(always)]
    pub fn staged(&self) -> Option<RefMut<'_, Staged>> {
        self.extra.as_ref()?.staged.as_ref()?.0.try_borrow_mut().ok()
    }

    /// The GPU that would copy between this and a peer's device memory.
    pub fn gpu_to_copy(&self) -> Option<Gpu> {
        self.staged().map(|staged| staged.gpu()).or_else(|| Gpu::for_host(self.whole))
    }

    /// Returns once no GPU is using the memory, and all that was written is there.
    #[inline(always)]
    pub fn settle(&self) -> Result<()> {
        self.staged().map_or(Ok(()), |mut staged| staged.settle())
    }

    /// A place to receive into.
    ///
    /// # Safety
    /// The memory must stay writable for as long as the buffer exists.
    #[inline(always)]
    pub unsafe fn sink(data: Data<'_>) -> Result<Buffer> {
        if gpu::may_be_loaded()
            // SAFETY: the caller's promise.
            && let Some(buffer) = unsafe { Buffer::on_gpu(&data, true) }?
        {
            return Ok(buffer);
        }
        match data {
            Data::Bytes(whole) | Data::Registered(whole, _) | Data::Pieces(&[whole]) => Ok(Buffer::of(whole)),
            Data::Pieces(pieces) => Buffer::scattered(pieces),
            Data::Generic(generic) => Ok(Buffer::unpacked_by(generic)),
        }
    }

    #[inline(never)]
    fn scattered(pieces: &[Span]) -> Result<Buffer> {
        let extra = Extra { pieces: Some(copy_list(pieces)?), ..Extra::default() };
        Ok(Buffer { whole: Span::new(ptr::null_mut(), Span::total(pieces)), extra: Some(Box::new(extra)) })
    }

    #[inline(never)]
    fn unpacked_by(mut generic: Box<dyn Generic>) -> Buffer {
        let whole = Span::new(ptr::null_mut(), generic.packed_size());
        Buffer { whole, extra: Some(Box::new(Extra { unpacker: Some(generic), ..Extra::default() })) }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.whole.len()
    }

    /// The memory, if it is all in one place and the caller's own.
    #[inline(always)]
    pub fn plain(&self) -> Option<Span> {
        self.extra.is_none().then_some(self.whole)
    }

    /// The memory, if it is all in one place.
    #[inline(always)]
    pub fn contiguous(&self) -> Option<Span> {
        self.extra.as_ref().is_none_or(|extra| extra.pieces.is_none()).then_some(self.whole)
    }

    /// Readies a sink for `len` bytes. It must precede any write.
    #[inline]
    pub fn prepare(&mut self, len: usize) -> Result<()> {
        if let Some(extra) = self.extra.as_mut().filter(|extra| extra.unpacker.is_some()) {
            // Until then there is no memory behind the length.
            let wanted = mem::replace(&mut self.whole, Span::EMPTY).len().min(len);
            extra.block = Block::new(wanted)?;
            self.whole = extra.block.span();
        }
        Ok(())
    }

    /// Appends to `parts` as much as fits of the `len` bytes at `offset`. For a GPU's memory they hold until the
    /// next call, a sink must be told how many were written, and after a failure there are none.
    #[inline]
    pub fn window(&self, offset: usize, mut len: usize, parts: &mut Parts) {
        let Some((extra, pieces)) = self.extra.as_ref().and_then(|e| Some((e, e.pieces.as_ref()?))) else {
            parts.push(self.whole.skip(offset).take(len));
            return;
        };
        if let (Some(mut staged), Some((_, is_sink))) = (self.staged().filter(|_| len > 0), &extra.staged) {
            parts.push(if *is_sink { staged.room(offset) } else { staged.read(offset) }.take(len));
            return;
        }
        let (mut index, mut start) = Some(extra.cursor.get()).filter(|at| at.1 <= offset).unwrap_or((0, 0));
        while let Some(piece) = pieces.get(index).filter(|piece| start + piece.len() <= offset) {
            (index, start) = (index + 1, start + piece.len());
        }
        extra.cursor.set((index, start));
        let mut skip = offset - start;
        for piece in &pieces[index..] {
            let part = piece.skip(mem::take(&mut skip)).take(len);
            if len == 0 || !parts.push(part) {
                break;
            }
            len -= part.len();
        }
    }

    /// Calls `each` with the parts of the `len` bytes at `offset`, and with each one's offset among those.
    #[inline]
    fn for_each_part(&self, offset: usize, len: usize, mut each: impl FnMut(usize, Span)) {
        let (len, mut done) = (len.min(self.len().saturating_sub(offset)), 0);
        if let Some(staged) = self.staged() {
            return staged.parts(offset..offset + len).for_each(|(at, part)| each(at, part));
        }
        while done < len {
            let mut parts = Parts::default();
            self.window(offset + done, len - done, &mut parts);
            for part in parts.iter() {
                each(done, *part);
                done += part.len();
            }
        }
    }

    /// Fills `to`, of any kind of memory, with the bytes from `offset` on.
    ///
    /// # Safety
    /// `to` must be writable.
    pub unsafe fn copy_out(&self, offset: usize, to: Span) -> Result<()> {
        let mut copied = Ok(());
        self.for_each_part(offset, to.len(), |at, part| {
            // SAFETY: the caller's promise, and a source is readable.
            copied = copied.clone().and_then(|()| unsafe { gpu::copy(to.skip(at), part) })
        });
        copied
    }

    /// Writes `from`, of any kind of memory, at `offset` of a sink.
    ///
    /// # Safety
    /// `from` must be readable.
    pub unsafe fn copy_in(&self, offset: usize, from: Span) -> Result<()> {
        let mut copied = Ok(());
        self.for_each_part(offset, from.len(), |at, part| {
            // SAFETY: the caller's promise, and a sink is writable.
            copied = copied.clone().and_then(|()| unsafe { gpu::copy(part, from.skip(at)) })
        });
        copied
    }

    /// Writes as much of `bytes` at `offset` of a sink as fits.
    #[inline(always)]
    pub fn write(&self, offset: usize, Bytes(bytes, _): Bytes<'_>) {
        // SAFETY: a sink is writable, and `Bytes` readable.
        unsafe {
            match self.plain() {
                Some(whole) => _ = whole.skip(offset).copy_from(bytes),
                None => self.scatter(offset, bytes),
            }
        }
    }

    /// # Safety
    /// `bytes` must be the host's, and readable.
    #[inline(never)]
    unsafe fn scatter(&self, offset: usize, bytes: Span) {
        // SAFETY: the caller's promise, and a sink is writable.
        unsafe {
            if let Some(mut staged) = self.staged() {
                return staged.write(offset, bytes);
            }
            self.for_each_part(offset, bytes.len(), |at, part| _ = part.copy_from(bytes.skip(at)))
        }
    }
}

/// Readable memory that need not hold still, as a slice's must: a peer may be writing it.
#[derive(Clone, Copy)]
pub(crate) struct Bytes<'a>(Span, PhantomData<&'a [u8]>);

impl<'a> Bytes<'a> {
    /// # Safety
    /// `span` must stay readable for `'a`.
    #[inline(always)]
    pub unsafe fn new(span: Span) -> Bytes<'a> {
        Bytes(span, PhantomData)
    }

    #[inline(always)]
    pub fn of(bytes: &'a [u8]) -> Bytes<'a> {
        Bytes(Span::of(bytes), PhantomData)
    }

    #[inline(always)]
    pub fn span(self) -> Span {
        self.0
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.0.len()
    }

    #[inline(always)]
    pub fn take(self, len: usize) -> Bytes<'a> {
        Bytes(self.0.take(len), PhantomData)
    }

    #[inline(always)]
    pub fn skip(self, len: usize) -> Bytes<'a> {
        Bytes(self.0.skip(len), PhantomData)
    }

    #[inline]
    pub fn to_block(self) -> Result<Block> {
        // SAFETY: they are readable.
        unsafe { Block::copy_of(&[self.0], 0) }
    }
}

impl Extra {
    /// Hands what was received to the GPU or the generic datatype, if there is one. Never call it under the lock.
    #[inline(never)]
    pub fn finish(self, outcome: &mut Outcome) {
        let arrived = outcome.error.as_ref().is_none_or(|error| error.status() == Status::MessageTruncated);
        if let Some(Err(error)) =
            self.staged.filter(|_| arrived).map(|(staged, _)| staged.into_inner().settle())
        {
            outcome.error = Some(error);
        }
        let bytes = &self.block[..outcome.length.min(self.block.len())];
        if let Some(mut unpacker) = self.unpacker.filter(|_| arrived && !bytes.is_empty())
            && let Err(error) = unpacker.unpack(0, bytes)
        {
            outcome.error = Some(error);
        }
    }
}

/// As many spans as a transport takes at once.
pub(crate) struct Parts {
    spans: [mem::MaybeUninit<Span>; MAX_IOV],
    count: usize,
}

impl Default for Parts {
    #[inline(always)]
    fn default() -> Parts {
        Parts { spans: [const { mem::MaybeUninit::uninit() }; MAX_IOV], count: 0 }
    }
}

impl Parts {
    /// Leaves out an empty span. False if there is no room.
    #[inline(always)]
    pub fn push(&mut self, span: Span) -> bool {
        let Some(place) = self.spans.get_mut(self.count) else { return span.is_empty() };
        place.write(span);
        self.count += usize::from(!span.is_empty());
        true
    }
}

impl Deref for Parts {
    type Target = [Span];

    #[inline(always)]
    fn deref(&self) -> &[Span] {
        // SAFETY: `push` has written the first `count`.
        unsafe { slice::from_raw_parts(self.spans.as_ptr().cast(), self.count) }
    }
}
