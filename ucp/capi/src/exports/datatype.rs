//! Generic datatypes.

use std::ffi::c_void;
use std::ptr;

use crate::abi::*;
use crate::boundary::{Fields, Out, null, status, value};
use crate::handles::datatype::{Datatype, Direction, packed_size};

/// Makes a datatype that packs itself. `ops` is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_dt_create_generic(
    ops: *const ucp_generic_dt_ops_t,
    context: *mut c_void,
    datatype_p: *mut ucp_datatype_t,
) -> ucs_status_t {
    status(|| {
        // SAFETY: the caller's contract.
        let (ops, datatype_p) = unsafe { (*value(ops, "ops")?, Out::new(datatype_p, "datatype_p")?) };
        ops.packed_size.ok_or_else(|| null("ops->packed_size"))?;
        datatype_p.set(Datatype::new_generic(ops, context).0);
        Ok(())
    })
}

/// Frees a generic datatype; operations that use it go on. Other datatypes need no freeing, and are left alone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_dt_destroy(datatype: ucp_datatype_t) {
    // SAFETY: the caller's contract.
    unsafe { Datatype(datatype).destroy() }
}

/// The packed size of `count` elements (1 by default) at `buffer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_dt_query(
    datatype: ucp_datatype_t,
    attr: *mut ucp_datatype_attr_t,
) -> ucs_status_t {
    status(|| {
        // SAFETY: the caller's contract.
        let attr = unsafe { Fields::new(attr, "attr") }?;
        let buffer = given!(attr, UCP_DATATYPE_ATTR_FIELD_BUFFER, buffer).unwrap_or(ptr::null());
        let count = given!(attr, UCP_DATATYPE_ATTR_FIELD_COUNT, count).unwrap_or(1);
        // SAFETY: the buffer holds `count` of the datatype.
        let data = || unsafe { Datatype(datatype).data(buffer, count, Direction::Pack) };
        answer!(attr, UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE, packed_size = packed_size(&mut data()?));
        Ok(())
    })
}
