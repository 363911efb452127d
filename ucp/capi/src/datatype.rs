//! Datatypes: a handle, a buffer and a count become the raw layer's [`Data`].

use std::ffi::c_void;
use std::ptr;

use rucx_ucp::raw::{Block, Data, Generic, Span, gpu};
use rucx_ucs::{Error, Result};

use crate::abi::*;
use crate::boundary::status;
use crate::convert::{boxed, handle, invalid, non_null, slice};

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Datatype(pub ucp_datatype_t);

pub const BYTES: Datatype = Datatype::contiguous(1);

#[derive(Clone, Copy)]
enum Direction {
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

    #[inline(always)]
    pub unsafe fn source<'a>(self, buffer: *const c_void, count: usize) -> Result<Data<'a>> {
        self.data(buffer.cast_mut(), count, Direction::Pack)
    }

    #[inline(always)]
    pub unsafe fn sink<'a>(self, buffer: *mut c_void, count: usize) -> Result<Data<'a>> {
        self.data(buffer, count, Direction::Unpack)
    }

    #[inline(always)]
    unsafe fn data<'a>(self, buffer: *mut c_void, count: usize, direction: Direction) -> Result<Data<'a>> {
        match self.element() {
            Some(element) => match count.checked_mul(element) {
                Some(length) => Ok(Data::Bytes(Span::new(buffer.cast(), length))),
                None => Err(overflow(count, element)),
            },
            None => self.scattered(buffer, count, direction),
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
            return Ok(Data::Pieces(slice(buffer.cast::<Span>(), count, "the list of pieces")?));
        }
        let Some(generic) = self.generic() else {
            return Err(invalid(format!("datatype {:#x} cannot be used in this call", self.0)));
        };
        let &GenericType { ops, context } = handle(generic, "the generic datatype")?;
        let state = match (direction, ops.start_pack, ops.pack, ops.start_unpack, ops.unpack) {
            (Direction::Pack, Some(start), Some(_), ..) => start(context, buffer, count),
            (Direction::Unpack, .., Some(start), Some(_)) => start(context, buffer, count),
            _ => return Err(invalid("the generic datatype lacks the functions for this direction")),
        };
        Ok(Data::Generic(Box::new(Conversion { ops, state })))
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

    fn unpack(&mut self, offset: usize, from: &[u8]) -> Result<()> {
        let unpack = self.ops.unpack.ok_or_else(|| invalid("the generic datatype cannot unpack"))?;
        // SAFETY: as in `packed_size`.
        match unsafe { unpack(self.state, offset, from.as_ptr().cast(), from.len()) }.failure() {
            Some(status) => Err(status.because("a generic datatype failed to unpack")),
            None => Ok(()),
        }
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
        Data::Bytes(span) => span.len(),
        Data::Pieces(pieces) => pieces.iter().fold(0, |sum, piece| sum.saturating_add(piece.len())),
        Data::Generic(generic) => generic.packed_size(),
    }
}

/// A copy of `data`, unless it is longer than `limit`.
pub unsafe fn gather(mut data: Data, limit: usize) -> Result<Option<Block>> {
    let length = packed_size(&mut data);
    if length > limit {
        return Ok(None);
    }
    let mut copy = Block::new(length)?;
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
        gpu::copy(Span::of_mut(&mut copy[offset..]), *piece)?;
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
        gpu::copy(*piece, Span::of(part))?;
        bytes = rest;
    }
    Ok(())
}

fn pieces<'a>(data: &'a Data) -> impl Iterator<Item = &'a Span> {
    let all = match data {
        Data::Bytes(span) => std::slice::from_ref(span),
        Data::Pieces(pieces) => pieces,
        Data::Generic(_) => &[],
    };
    all.iter().filter(|piece| !piece.is_empty())
}

/// Makes a datatype that packs itself. `ops` is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_dt_create_generic(
    ops: *const ucp_generic_dt_ops_t,
    context: *mut c_void,
    datatype_p: *mut ucp_datatype_t,
) -> ucs_status_t {
    status(|| {
        let ops = *handle(ops, "ops")?;
        non_null(datatype_p, "datatype_p")?;
        non_null(ops.packed_size.map_or(ptr::null(), |function| function as *const ()), "ops->packed_size")?;
        let generic = boxed(GenericType { ops, context });
        datatype_p.write(generic.expose_provenance() as u64 | UCP_DATATYPE_GENERIC as u64);
        Ok(())
    })
}

/// Frees a generic datatype; operations that use it go on. Other datatypes need no freeing, and are left alone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_dt_destroy(datatype: ucp_datatype_t) {
    if let Some(generic) = Datatype(datatype).generic().filter(|generic| !generic.is_null()) {
        drop(Box::from_raw(generic));
    }
}

/// The packed size of `count` elements (1 by default) at `buffer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_dt_query(
    datatype: ucp_datatype_t,
    attr: *mut ucp_datatype_attr_t,
) -> ucs_status_t {
    status(|| {
        non_null(attr, "attr")?;
        let buffer = given!(attr, UCP_DATATYPE_ATTR_FIELD_BUFFER, buffer).unwrap_or(ptr::null());
        let count = given!(attr, UCP_DATATYPE_ATTR_FIELD_COUNT, count).unwrap_or(1);
        let measure = || Datatype(datatype).source(buffer, count).map(|mut data| packed_size(&mut data));
        answer!(attr, UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE, packed_size = measure()?);
        Ok(())
    })
}
