//! Symmetric segments.

use std::ffi::c_void;
use std::ptr;

use rucx_gmem::{Rank, Segment, SegmentId, Transfer};
use rucx_ucs::Result;

use super::boundary::*;
use super::group::{group_of, rucx_gmem_group};
use crate::abi::ucs_status_t;
use crate::boundary::{Object, Out};

/// A part for every rank: rank r's starts at base + r * stride, and the base is the same in all.
pub struct rucx_gmem_segment(Segment);

object!(rucx_gmem_segment, Self, "the segment");

unsafe fn segment_of<'a>(segment: *const rucx_gmem_segment) -> Result<&'a Segment> {
    // SAFETY: the handle is null or live.
    Ok(&unsafe { rucx_gmem_segment::of(segment) }?.0)
}

/// Creates zeroed parts of a rucx_gmem_memory. Every rank must call this alike. The id is below 64.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_segment_create(
    group: *const rucx_gmem_group,
    id: u32,
    memory: u32,
    length: usize,
    segment: *mut *mut rucx_gmem_segment,
) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let (group, segment) = unsafe { (group_of(group), output(segment)) };
    answer(segment, || {
        Ok(rucx_gmem_segment(group?.segment(SegmentId(id), memory_of(memory)?, length)?).into_handle())
    })
}

/// It is not collective. The others' loads and stores to this rank's part of a host segment still do not
/// fault, and find zeros. Their kernels must have finished with its part of a device segment.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_segment_destroy(segment: *mut rucx_gmem_segment) {
    // SAFETY: the caller's contract.
    unsafe { destroy::<rucx_gmem_segment>(segment) }
}

/// In a host segment it is a real address, from which the parts of the ranks on this host are mapped.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_segment_base(segment: *const rucx_gmem_segment) -> *mut c_void {
    // SAFETY: the caller's contract.
    let segment = unsafe { segment.as_ref() };
    segment.map_or(ptr::null_mut(), |segment| segment.0.base().as_ptr().cast())
}

/// The length, rounded up to a multiple of 64 KiB.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_segment_stride(segment: *const rucx_gmem_segment) -> usize {
    // SAFETY: the caller's contract.
    let segment = unsafe { segment.as_ref() };
    segment.map_or(0, |segment| segment.0.stride())
}

/// Where loads and stores reach a rank's part, or NULL if they do not.
/// A load or store cannot fail, so it does not tell that the owner has gone: in a host segment it then finds zeros,
/// or the last bytes of an owner that died. Those that come before a successful rucx_gmem_segment_can_reach were good.
/// A device's address may be used only until the part's owner destroys its segment or dies.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_segment_pointer(
    segment: *const rucx_gmem_segment,
    rank: u32,
) -> *mut c_void {
    // SAFETY: the caller's contract.
    let segment = unsafe { segment.as_ref() };
    segment.and_then(|segment| segment.0.pointer(Rank(rank))).unwrap_or(ptr::null_mut()).cast()
}

/// Gives flags of rucx_gmem_reach.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_segment_can_reach(
    segment: *const rucx_gmem_segment,
    rank: u32,
    reach: *mut u32,
) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let (segment, reach) = unsafe { (segment_of(segment), output(reach)) };
    answer(reach, || Ok(segment?.can_reach(Rank(rank))?.bits()))
}

/// Copies in a rucx_gmem_direction, where G is the segment. It reaches the parts on other hosts too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_segment_copy(
    segment: *const rucx_gmem_segment,
    to: *mut c_void,
    from: *const c_void,
    length: usize,
    direction: u32,
) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let segment = unsafe { segment_of(segment) };
    call(|| {
        let (segment, direction) = (segment?, direction_of(direction)?);
        // SAFETY: the buffers last for the call.
        segment.copy(unsafe { Transfer::raw(to.cast(), from.cast(), length, direction) })
    })
}

/// Keeps 1 to 65536 host bytes in the segment's kind of memory, for this rank's kernels.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_segment_set_extra_context(
    segment: *const rucx_gmem_segment,
    context: *const c_void,
    length: usize,
) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let (segment, context) = unsafe { (segment_of(segment), bytes(context, length, "the extra context")) };
    call(|| segment?.set_extra_context(context?))
}

/// Where the extra context is kept, or NULL if there is none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rucx_gmem_segment_extra_context(
    segment: *const rucx_gmem_segment,
    context: *mut *const c_void,
    length: *mut usize,
) -> ucs_status_t {
    // SAFETY: the caller's contract.
    let (segment, context, length) =
        unsafe { (segment_of(segment), output(context), Out::new(length, "the place for the length")) };
    answer(context, || {
        let length = length?;
        let (start, len) = segment?.extra_context().unwrap_or((ptr::null(), 0));
        length.set(len);
        Ok(start.cast())
    })
}
