//! The library's version, and contexts.

use std::ffi::{c_char, c_uint};

use rucx_ucp::raw;
use rucx_ucs::fork::Epoch;

use crate::abi::*;
use crate::boundary::{Fields, Object, Out, c_memory_type, guard, name_field, status};
use crate::handles::config::Config;
use crate::handles::context::Context;
use crate::handles::request::{Request, Shape};

/// The version of UCX whose interface this library has.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_get_version(
    major_version: *mut c_uint,
    minor_version: *mut c_uint,
    release_number: *mut c_uint,
) {
    for (to, value) in [(major_version, UCP_API_MAJOR), (minor_version, UCP_API_MINOR), (release_number, 0)] {
        // SAFETY: the caller's contract.
        if let Some(to) = unsafe { Out::optional(to) } {
            to.set(value);
        }
    }
}

/// The version of `ucp_get_version`, as "major.minor.release".
#[unsafe(no_mangle)]
pub extern "C" fn ucp_get_version_string() -> *const c_char {
    c"1.22.0".as_ptr()
}

/// What holds for the whole library.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_lib_query(attr: *mut ucp_lib_attr_t) -> ucs_status_t {
    status(|| {
        // SAFETY: the caller's contract.
        let attr = unsafe { Fields::new(attr, "attr") }?;
        answer!(attr, UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL, max_thread_level = UCS_THREAD_MODE_MULTI);
        Ok(())
    })
}

/// What `ucp_init` calls. A NULL `config` reads the settings afresh.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_init_version(
    api_major_version: c_uint,
    api_minor_version: c_uint,
    params: *const ucp_params_t,
    config: *const ucp_config_t,
    context_p: *mut ucp_context_h,
) -> ucs_status_t {
    status(|| {
        // SAFETY: the caller's contract.
        let (config, params, context_p) = unsafe {
            (Config::optional(config), Fields::new(params, "params"), Out::new(context_p, "context_p"))
        };
        // First, since that starts the log.
        let settings = match config {
            Some(config) => config.settings.clone(),
            None => Config::read(None, None)?.settings,
        };
        let (params, context_p) = (params?, context_p?);
        // A newer minor version only adds calls, and fields that a mask announces.
        if api_major_version != UCP_API_MAJOR {
            rucx_ucs::warn!(
                "this program was built for UCP {api_major_version}.{api_minor_version}, \
                 and rucx has the interface of {UCP_API_MAJOR}.{UCP_API_MINOR}"
            );
        }
        let (name, requests) = (given!(params, UCP_PARAM_FIELD_NAME, name as text), Shape::new(params)?);
        let raw = raw::Context::new(settings, name.as_deref())?;
        context_p.set(Context { raw, requests, epoch: Epoch::now() }.into_handle());
        Ok(())
    })
}

/// Frees a context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_cleanup(context: ucp_context_h) {
    guard(|| {
        // SAFETY: the caller's contract.
        unsafe {
            if Context::of(context)?.epoch.is_current() {
                drop(Context::take(context));
            }
        }
        Ok(())
    })
}

/// A context's attributes. Any thread may use a context at any time.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_context_query(
    context: ucp_context_h,
    attr: *mut ucp_context_attr_t,
) -> ucs_status_t {
    status(|| {
        // SAFETY: the caller's contract.
        let (context, attr) = unsafe { (Context::of(context)?.ours()?, Fields::new(attr, "attr")?) };
        answer!(attr, UCP_ATTR_FIELD_REQUEST_SIZE, request_size = Request::SIZE);
        answer!(attr, UCP_ATTR_FIELD_THREAD_MODE, thread_mode = UCS_THREAD_MODE_MULTI);
        let memory_types =
            context.raw.memory_types().iter().map(|kind| 1 << c_memory_type(*kind) as u64).sum();
        answer!(attr, UCP_ATTR_FIELD_MEMORY_TYPES, memory_types = memory_types);
        answer!(attr, UCP_ATTR_FIELD_NAME, name = name_field(context.raw.name()));
        answer!(attr, UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE, device_counter_size = 0);
        Ok(())
    })
}
