//! A caller's `ucp_request_param_t`.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr;

use rucx_ucp::raw::{Data, Span};
use rucx_ucs::rare::seldom;
use rucx_ucs::{Result, Status};

use crate::abi::*;
use crate::boundary::{Fields, Object, Out, check_memory_type, is_host_accessible};
use crate::handles::datatype::{BYTES, Datatype, Direction};
use crate::handles::memory::Memory;
use crate::handles::request::{Callback, Request};

/// A field, if the mask names it.
macro_rules! field {
    ($params:ident, $bit:expr, |$fields:ident| $read:expr) => {
        if $params.has($bit) {
            let $fields = $params.fields.as_ptr();
            // SAFETY: the mask names the field, so the caller has filled it as UCP says.
            Some(unsafe { $read })
        } else {
            None
        }
    };
}

#[derive(Clone, Copy)]
pub struct Params {
    /// Read once, since a callback may change the caller's struct.
    mask: u32,
    fields: Fields<ucp_request_param_t>,
}

impl Params {
    /// # Safety
    /// The fields that the mask names must be as UCP says, for as long as the result is used.
    #[inline(always)]
    pub unsafe fn new(fields: *const ucp_request_param_t) -> Result<Params> {
        // SAFETY: the same promise, and the mask is always there.
        unsafe {
            let fields = Fields::new(fields, "the request parameters")?;
            Ok(Params { mask: (*fields.as_ptr()).op_attr_mask, fields })
        }
    }

    /// # Safety
    /// As for [`Params::new`].
    #[inline(always)]
    pub unsafe fn optional(fields: *const ucp_request_param_t) -> Option<Params> {
        // SAFETY: the same promise.
        (!fields.is_null()).then(|| unsafe { Params::new(fields) }.ok())?
    }

    #[inline(always)]
    pub fn has(self, bit: ucp_op_attr) -> bool {
        self.has_any(bit as u32)
    }

    #[inline(always)]
    pub fn has_any(self, bits: u32) -> bool {
        self.mask & bits != 0
    }

    #[inline(always)]
    pub fn with_request_always(self) -> Params {
        Params { mask: self.mask | UCP_OP_ATTR_FLAG_NO_IMM_CMPL as u32, ..self }
    }

    /// The data, if it is contiguous and its kind of memory needs no second look. If a bit of `unusual` is set,
    /// `admits` must agree too.
    #[inline(always)]
    pub fn plain(
        self,
        buffer: *const c_void,
        count: usize,
        unusual: u32,
        admits: impl FnOnce(Span) -> bool,
    ) -> Option<Span> {
        if self.memory_type().is_some_and(|kind| kind != UCS_MEMORY_TYPE_HOST as u32) {
            seldom();
            // Read again, so that the first look can be a single comparison.
            std::hint::black_box(self).memory_type().filter(|kind| is_host_accessible(*kind))?;
        }
        if !self.has_any(UCP_OP_ATTR_FIELD_DATATYPE as u32 | unusual) {
            return Some(Span::new(buffer.cast_mut().cast(), count));
        }
        let length = match field!(self, UCP_OP_ATTR_FIELD_DATATYPE, |it| Datatype((*it).datatype)) {
            None | Some(BYTES) => count,
            Some(datatype) => count.checked_mul(datatype.element()?)?,
        };
        let data = Span::new(buffer.cast_mut().cast(), length);
        admits(data).then_some(data)
    }

    #[inline(always)]
    pub fn check(self) -> Result<()> {
        self.memory_type().map_or(Ok(()), check_memory_type)
    }

    #[inline(always)]
    fn memory_type(self) -> Option<u32> {
        field!(self, UCP_OP_ATTR_FIELD_MEMORY_TYPE, |it| (&raw const (*it).memory_type).cast::<u32>().read())
    }

    #[inline(always)]
    pub fn datatype(self) -> Datatype {
        field!(self, UCP_OP_ATTR_FIELD_DATATYPE, |it| (*it).datatype).map_or(BYTES, Datatype)
    }

    #[inline(always)]
    pub fn has_flag(self, flag: u32) -> bool {
        field!(self, UCP_OP_ATTR_FIELD_FLAGS, |it| (*it).flags).is_some_and(|flags| flags & flag != 0)
    }

    /// The caller's own request, if it says that it has one. That may still be null.
    #[inline(always)]
    pub fn request(self) -> Option<Option<Request>> {
        field!(self, UCP_OP_ATTR_FIELD_REQUEST, |it| Request::of_handle((*it).request))
    }

    #[inline(always)]
    pub fn callback(self) -> Option<Callback> {
        let callback = field!(self, UCP_OP_ATTR_FIELD_CALLBACK, |it| (*it).cb)?;
        let user_data = field!(self, UCP_OP_ATTR_FIELD_USER_DATA, |it| (*it).user_data);
        Some(Callback(callback, user_data.unwrap_or(ptr::null_mut())))
    }

    #[inline(always)]
    pub fn reply_buffer(self) -> Option<*mut c_void> {
        field!(self, UCP_OP_ATTR_FIELD_REPLY_BUFFER, |it| (*it).reply_buffer)
    }

    /// Where a tagged receive that ends at once tells what it received.
    #[inline(always)]
    pub fn tag_info(self) -> Option<Out<ucp_tag_recv_info_t>> {
        field!(self, UCP_OP_ATTR_FIELD_RECV_INFO, |it| Out::optional((*it).recv_info.tag_info))?
    }

    /// The same for an active message's data.
    pub fn received_length(self) -> Option<Out<usize>> {
        field!(self, UCP_OP_ATTR_FIELD_RECV_INFO, |it| Out::optional((*it).recv_info.length))?
    }

    /// The description of the peer's side, with its datatype and count.
    pub fn remote(self) -> Option<(*const c_void, Datatype, usize)> {
        Some((
            field!(self, UCP_OP_ATTR_FIELD_REMOTE, |it| (*it).remote)?,
            field!(self, UCP_OP_ATTR_FIELD_REMOTE_DATATYPE, |it| Datatype((*it).remote_datatype))?,
            field!(self, UCP_OP_ATTR_FIELD_REMOTE_COUNT, |it| (*it).remote_count)?,
        ))
    }

    /// # Safety
    /// `buffer` must hold `count` of the datatype.
    #[inline(always)]
    pub unsafe fn source(self, buffer: *const c_void, count: usize) -> Result<Data<'static>> {
        // SAFETY: the same promise.
        Ok(self.with_memh(unsafe { self.datatype().data(buffer, count, Direction::Pack) }?))
    }

    /// # Safety
    /// `buffer` must have room for `count` of the datatype.
    #[inline(always)]
    pub unsafe fn sink(self, buffer: *mut c_void, count: usize) -> Result<Data<'static>> {
        // SAFETY: the same promise.
        Ok(self.with_memh(unsafe { self.datatype().data(buffer, count, Direction::Unpack) }?))
    }

    #[inline(always)]
    fn with_memh(self, data: Data<'static>) -> Data<'static> {
        let Data::Bytes(span) = data else { return data };
        let memory = field!(self, UCP_OP_ATTR_FIELD_MEMH, |it| Memory::optional((*it).memh)).flatten();
        match memory.and_then(|memory| memory.region.memh()) {
            Some(memh) => Data::Registered(span, memh),
            None => Data::Bytes(span),
        }
    }

    #[inline(always)]
    pub fn is_forced(self) -> bool {
        self.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)
    }

    /// For an operation that may have to wait for its peer, and could not be taken back by then.
    #[inline(always)]
    pub fn refuse_forced(self) -> Result<()> {
        self.refuse_forced_unless(|| Ok(false))
    }

    #[inline(always)]
    pub fn refuse_forced_unless(self, ends_at_once: impl FnOnce() -> Result<bool>) -> Result<()> {
        if !self.is_forced() || ends_at_once()? { Ok(()) } else { Err(Status::NoResource.into()) }
    }
}
