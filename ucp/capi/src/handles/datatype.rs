//! Datatypes: a handle, a buffer and a count become the raw layer's [`Data`].
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr;

use rucx_ucp::raw::{Bytes, BytesMut, Data, Generic, HeapBuf, Span, gpu};
use rucx_ucs::{Error, Result, Status};

use crate::abi::*;
use crate::boundary::{invalid, slice, value};

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Datatype(pub ucp_datatype_t);

pub const BYTES: Datatype = Datatype::contiguous(1);

#[derive(Clone, Copy)]
pub enum Direction {
    Pack,
    Unpack,
}

const _: () = assert!(size_of::<Span>() == size_of::<ucp_dt_iov_t>());

impl Datatype {
    pub const fn contiguous(element: usize) -> Datatype {
        Datatype((element as u64) << UCP_DATATYPE_SHIFT)
    }

    #[inline(always)]
    pub fn is(self, class: ucp_dt_type) -> bool {
        self.0 & UCP_DATATYPE_CLASS_MASK == class as u64
    }

    /// The size of an element, if the type is contiguous.
    #[inline(always)]
    pub fn element(self) -> Option<usize> {
        self.is(UCP_DATATYPE_CONTIG).then_some((self.0 >> UCP_DATATYPE_SHIFT) as usize)
    }

    /// A new generic type, for [`Datatype::destroy`] to free.
    pub fn new_generic(ops: ucp_generic_dt_ops_t, context: *mut c_void) -> Datatype {
        let generic = Box::into_raw(Box::new(GenericType { ops, context }));
        Datatype(generic.expose_provenance() as u64 | UCP_DATATYPE_GENERIC as u64)
    }

    /// # Safety
    /// A generic type must be live, and must not be used again.
    pub unsafe fn destroy(self) {
        if let Some(generic) = self.generic().filter(|generic| !generic.is_null()) {
            // SAFETY: `new_generic` made it.
            drop(unsafe { Box::from_raw(generic) });
        }
    }

    /// # Safety
    /// The type must be live, and `buffer` must hold `count` of it.
    #[inline(always)]
    pub unsafe fn data<'a>(
        self,
        buffer: *const c_void,
        count: usize,
        direction: Direction,
    ) -> Result<Data<'a>> {
        match self.element() {
            Some(element) => match count.checked_mul(element) {
                Some(length) => Ok(Data::Bytes(Span::new(buffer.cast_mut().cast(), length))),
                None => Err(overflow(count, element)),
            },
            // SAFETY: the same promise.
            None => unsafe { self.scattered(buffer.cast_mut(), count, direction) },
        }
    }

    #[inline(never)]
    unsafe fn scattered<'a>(
        self,
        buffer: *mut c_void,
        count: usize,
        direction: Direction,
    ) -> Result<Data<'a>> {
        if self.is(UCP_DATATYPE_IOV) {
            // SAFETY: the buffer is a list of `ucp_dt_iov_t`, which has the layout of a span.
            return unsafe { slice(buffer.cast::<Span>(), count, "the list of pieces") }.map(Data::Pieces);
        }
        let Some(generic) = self.generic() else {
            return Err(invalid(format!("datatype {:#x} cannot be used in this call", self.0)));
        };
        // SAFETY: the type is live, and its functions take this buffer.
        unsafe {
            let &GenericType { ops, context } = value(generic, "the generic datatype")?;
            let state = match (direction, ops.start_pack, ops.pack, ops.start_unpack, ops.unpack) {
                (Direction::Pack, Some(start), Some(_), ..) => start(context, buffer, count),
                (Direction::Unpack, .., Some(start), Some(_)) => start(context, buffer, count),
                _ => return Err(invalid("the generic datatype lacks the functions for this direction")),
            };
            Ok(Data::Generic(Box::new(Conversion { ops, state, refused: None })))
        }
    }

    fn generic(self) -> Option<*mut GenericType> {
        let address = (self.0 & !UCP_DATATYPE_CLASS_MASK) as usize;
        self.is(UCP_DATATYPE_GENERIC).then(|| ptr::with_exposed_provenance_mut(address))
    }
}

#[cold]
#[inline(never)]
fn overflow(count: usize, element: usize) -> Error {
    invalid(format!("{count} elements of {element} bytes are more than memory can hold"))
}

/// Aligned so that its address leaves the class bits free.
#[repr(align(8))]
struct GenericType {
    ops: ucp_generic_dt_ops_t,
    context: *mut c_void,
}

/// One use of a generic type. It has its own copy of the functions, since `finish` may destroy the type.
struct Conversion {
    ops: ucp_generic_dt_ops_t,
    state: *mut c_void,
    /// The offset of a piece that `unpack` has refused, and all the bytes from there on.
    refused: Option<(usize, Vec<u8>)>,
}

impl Conversion {
    fn call_unpack(&self, offset: usize, from: Bytes<'_>) -> Result<()> {
        let unpack = self.ops.unpack.ok_or_else(|| invalid("the generic datatype cannot unpack"))?;
        // SAFETY: `state` came from this type's start function, and is not finished yet.
        match unsafe { unpack(self.state, offset, from.span().start().cast(), from.len()) }.failure() {
            Some(status) => Err(status.because("a generic datatype failed to unpack")),
            None => Ok(()),
        }
    }
}

fn append(bytes: &mut Vec<u8>, more: Bytes<'_>) -> Result<()> {
    let start = bytes.len();
    bytes.try_reserve(more.len())?;
    bytes.resize(start + more.len(), 0);
    BytesMut::of(&mut bytes[start..]).copy_from(more);
    Ok(())
}

// SAFETY: UCP may run a datatype's functions on whichever thread is calling the worker.
unsafe impl Send for Conversion {}

impl Generic for Conversion {
    fn packed_size(&mut self) -> usize {
        // SAFETY: `state` came from this type's start function, and is not finished yet.
        self.ops.packed_size.map_or(0, |packed_size| unsafe { packed_size(self.state) })
    }

    fn pack(&mut self, offset: usize, into: Span) -> Result<usize> {
        let pack = self.ops.pack.ok_or_else(|| invalid("the generic datatype cannot pack"))?;
        // SAFETY: as in `packed_size`; the raw layer lends `into` for writing.
        match unsafe { pack(self.state, offset, into.start().cast(), into.len()) } {
            packed if packed <= into.len() => Ok(packed),
            packed => Err(invalid(format!("a generic datatype packed {packed} bytes into {}", into.len()))),
        }
    }

    fn packs_shared(&self) -> bool {
        true
    }

    fn unpack(&mut self, offset: usize, from: &[u8]) -> Result<()> {
        self.unpack_shared(offset, Bytes::of(from), true)
    }

    fn unpack_piece(&mut self, offset: usize, from: &[u8]) -> Result<()> {
        self.unpack_shared(offset, Bytes::of(from), false)
    }

    /// MPICH takes only whole elements, and calls a piece that ends within one truncated. Only a sender with no
    /// datatype cuts its data there. The rest of the message is then collected, and unpacked at once.
    fn unpack_shared(&mut self, offset: usize, from: Bytes<'_>, is_last: bool) -> Result<()> {
        if self.refused.is_none() {
            match self.call_unpack(offset, from) {
                Err(error) if error.status() == Status::MessageTruncated && !is_last => {}
                result => return result,
            }
        }
        append(&mut self.refused.get_or_insert((offset, Vec::new())).1, from)?;
        let collected = self.refused.take_if(|_| is_last);
        collected.map_or(Ok(()), |(start, rest)| self.call_unpack(start, Bytes::of(&rest)))
    }
}

impl Drop for Conversion {
    fn drop(&mut self) {
        if let Some(finish) = self.ops.finish {
            // SAFETY: this is the last use of `state`.
            unsafe { finish(self.state) }
        }
    }
}

/// The bytes that `data` holds, or has room for.
pub fn packed_size(data: &mut Data) -> usize {
    match data {
        Data::Generic(generic) => generic.packed_size(),
        data => pieces(data).fold(0, |sum, piece| sum.saturating_add(piece.len())),
    }
}

/// A copy of `data`, unless it is longer than `limit`.
pub unsafe fn gather(mut data: Data, limit: usize) -> Result<Option<HeapBuf>> {
    let length = packed_size(&mut data);
    if length > limit {
        return Ok(None);
    }
    let mut copy = HeapBuf::new(length)?;
    let mut offset = 0;
    if let Data::Generic(generic) = &mut data {
        while offset < length {
            match generic.pack(offset, Span::of_mut(&mut copy[offset..]))? {
                0 => return Err(invalid("a generic datatype packed less than its packed size")),
                packed => offset += packed,
            }
        }
    }
    for piece in pieces(&data) {
        // SAFETY: the caller's data is readable, and the copy has room for all of it.
        unsafe { gpu::copy(Span::of_mut(&mut copy[offset..]), *piece) }?;
        offset += piece.len();
    }
    Ok(Some(copy))
}

/// Copies `bytes`, which must fit, into `data`.
pub unsafe fn scatter(mut bytes: &[u8], mut data: Data) -> Result<()> {
    if let Data::Generic(generic) = &mut data {
        return generic.unpack(0, bytes);
    }
    for piece in pieces(&data) {
        let (part, rest) = bytes.split_at(piece.len().min(bytes.len()));
        // SAFETY: the caller's data is writable, and the part is no longer than the piece.
        unsafe { gpu::copy(*piece, Span::of(part)) }?;
        bytes = rest;
    }
    Ok(())
}

fn pieces<'a>(data: &'a Data) -> impl Iterator<Item = &'a Span> {
    let all = match data {
        Data::Bytes(span) | Data::Registered(span, _) => std::slice::from_ref(span),
        Data::Pieces(pieces) => pieces,
        Data::Generic(_) => &[],
    };
    all.iter().filter(|piece| !piece.is_empty())
}
