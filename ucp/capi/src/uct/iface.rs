//! Interfaces, which answer what their transport can do and carry no data.

use std::ffi::{c_char, c_uint};
use std::sync::Arc;
use std::{array, mem};

use rucx_ucs::Status;
use rucx_ucs::fork::Epoch;
use rucx_uct::{IfaceAttr, IfaceReport};

use super::abi::*;
use super::domain::Domain;
use super::lists::named;
use crate::abi::ucs_status_t;
use crate::boundary::{Fields, Object, Out, guard, invalid, non_null, report, status};
use crate::exports::config::ucp_config_read;

/// cbindgen:ignore
#[repr(C)]
pub struct Iface {
    /// The table through which UCX's inline functions call, from inside programs.
    operations: [extern "C" fn() -> isize; 50],
    attr: IfaceAttr,
    /// Keeps the interface, and the domain that it links to, in the mounted tree.
    _shown: (Arc<IfaceReport>, Arc<rucx_uct::Domain>),
    epoch: Epoch,
}

object!(Iface, uct_iface, "the interface");

/// The entry at `index` of UCX's `uct_iface_ops_t`. It ignores its arguments, and its result fits any integer type.
fn operation(index: usize) -> extern "C" fn() -> isize {
    extern "C" fn nothing_to_do() -> isize {
        0
    }
    extern "C" fn unsupported() -> isize {
        report(Status::Unsupported.because("rucx moves no data through UCT; use UCP")).0.into()
    }
    // Flush, fence, and the three calls of progress.
    if (38..=42).contains(&index) { nothing_to_do } else { unsupported }
}

/// Reads the settings as `ucp_config_read` does. An interface takes its own from its memory domain.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_md_iface_config_read(
    _md: uct_md_h,
    _tl_name: *const c_char,
    env_prefix: *const c_char,
    filename: *const c_char,
    config_p: *mut *mut uct_iface_config_t,
) -> ucs_status_t {
    // SAFETY: both calls have the same contract.
    unsafe { ucp_config_read(env_prefix, filename, config_p) }
}

/// Opens an interface on one of the domain's transport resources, and shows it in the mounted tree.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_iface_open(
    md: uct_md_h,
    worker: uct_worker_h,
    params: *const uct_iface_params_t,
    _config: *const uct_iface_config_t,
    iface_p: *mut uct_iface_h,
) -> ucs_status_t {
    status(|| {
        // SAFETY: the caller's contract.
        let (domain, params, iface_p) = unsafe {
            (Domain::of(md)?.ours()?, Fields::new(params, "params")?, Out::new(iface_p, "iface_p")?)
        };
        non_null(worker, "the worker")?;
        let mode = given!(params, UCT_IFACE_PARAM_FIELD_OPEN_MODE, open_mode);
        if mode != Some(UCT_IFACE_OPEN_MODE_DEVICE as u64) || !has!(params, UCT_IFACE_PARAM_FIELD_DEVICE) {
            return Err(invalid("an interface needs UCT_IFACE_OPEN_MODE_DEVICE, and its device in params"));
        }
        // SAFETY: the mask and the mode say that the caller has named a device.
        unsafe {
            let uct_iface_device { tl_name, dev_name } = (*params.as_ptr()).mode.device;
            named::<_, UCT_TL_NAME_MAX>("transport", tl_name, vec![domain.component()], |name| name)?;
            named::<_, UCT_DEVICE_NAME_MAX>("device", dev_name, domain.devices(), |name| name)?;
        }
        let iface = Iface {
            operations: array::from_fn(operation),
            attr: domain.iface_attr(),
            _shown: (IfaceReport::publish(&format!("{worker:p}"), domain), domain.clone()),
            epoch: Epoch::now(),
        };
        iface_p.set(iface.into_handle());
        Ok(())
    })
}

/// Frees an interface.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_iface_close(iface: uct_iface_h) {
    guard(|| {
        // SAFETY: the caller's contract.
        unsafe {
            if Iface::of(iface)?.epoch.is_current() {
                drop(Iface::take(iface));
            }
        }
        Ok(())
    })
}

/// What the transport can do, and what that costs. The operations are there for UCP: UCT's own data calls fail.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_iface_query(iface: uct_iface_h, attr: *mut uct_iface_attr_t) -> ucs_status_t {
    status(|| {
        // SAFETY: the caller's contract.
        let (ours, attr) = unsafe { (&Iface::of(iface)?.attr, Out::new(attr, "attr")?) };
        let can = ours.capabilities();
        // SAFETY: all zeroes is a valid value of this struct of numbers, and says "absent".
        let mut answer: uct_iface_attr = unsafe { mem::zeroed() };
        let cap = &mut answer.cap;
        macro_rules! limits {
            ($($operation:ident)*) => {$(
                let (to, from) = (&mut cap.$operation, can.$operation);
                [to.max_short, to.max_bcopy, to.max_zcopy, to.max_iov] =
                    [from.short, from.bcopy, from.zcopy, from.iov].map(|max| max.unwrap_or(0));
                (to.opt_zcopy_align, to.align_mtu) = (1, 1);
            )*};
        }
        limits!(am put get);
        cap.flags = can.flags.bits();
        if ours.mapped.is_some() {
            let posted = (1 << UCT_ATOMIC_OP_SWAP as c_uint) - 1;
            let fetching = (1 << UCT_ATOMIC_OP_LAST as c_uint) - 1;
            for width in [&mut cap.atomic32, &mut cap.atomic64] {
                *width = uct_atomic_cap { op_flags: posted, fop_flags: fetching };
            }
        } else if ours.transfers.is_some_and(|transfers| transfers.atomics.is_some()) {
            cap.atomic64.op_flags = 1 << UCT_ATOMIC_OP_ADD as c_uint;
            cap.atomic64.fop_flags = cap.atomic64.op_flags | 1 << UCT_ATOMIC_OP_CSWAP as c_uint;
        }
        answer.overhead = ours.overhead.0;
        answer.bandwidth.dedicated = ours.bandwidth.0;
        answer.latency.c = ours.latency.0;
        (answer.max_num_eps, answer.dev_num_paths) = (usize::MAX, 1);
        answer.ctl_device = UCS_SYS_DEVICE_ID_UNKNOWN;
        attr.set(answer);
        Ok(())
    })
}
