//! The library's version, and contexts.

use std::ffi::{c_char, c_uint};

use rucx_ucp::raw;
use rucx_ucs::Result;
use rucx_ucs::fork::Epoch;

use crate::abi::*;
use crate::boundary::{guard, made_here, status};
use crate::config::Config;
use crate::convert::{boxed, entity_name, hand_over, handle, non_null, text};
use crate::memory::c_memory_type;
use crate::request::{Request, Shape};

pub struct Context {
    pub raw: raw::Context,
    pub requests: Shape,
    epoch: Epoch,
}

impl Context {
    pub unsafe fn of<'a>(context: ucp_context_h) -> Result<&'a Context> {
        let context = handle(context, "the context")?;
        made_here(context.epoch).map(|()| context)
    }
}

/// The version of UCX whose interface this library has.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_get_version(
    major_version: *mut c_uint,
    minor_version: *mut c_uint,
    release_number: *mut c_uint,
) {
    for (to, value) in [(major_version, UCP_API_MAJOR), (minor_version, UCP_API_MINOR), (release_number, 0)] {
        if !to.is_null() {
            to.write(value);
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
        non_null(attr, "attr")?;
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
        let settings = match config.as_ref() {
            Some(config) => config.settings.clone(),
            None => Config::read(None, None)?.settings,
        };
        non_null(params, "params")?;
        // A newer minor version only adds calls, and fields that a mask announces.
        if api_major_version != UCP_API_MAJOR {
            rucx_ucs::warn!(
                "this program was built for UCP {api_major_version}.{api_minor_version}, \
                 and rucx has the interface of {UCP_API_MAJOR}.{UCP_API_MINOR}"
            );
        }
        let name = given!(params, UCP_PARAM_FIELD_NAME, name).and_then(|name| text(name));
        hand_over(context_p, || {
            let requests = Shape::new(params)?;
            Ok(boxed(Context {
                raw: raw::Context::new(settings, name.as_deref())?,
                requests,
                epoch: Epoch::now(),
            }))
        })
    })
}

/// Frees a context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_cleanup(context: ucp_context_h) {
    guard(|| {
        if handle(context, "the context")?.epoch.is_current() {
            drop(Box::from_raw(context));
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
        let context = Context::of(context)?;
        non_null(attr, "attr")?;
        answer!(attr, UCP_ATTR_FIELD_REQUEST_SIZE, request_size = size_of::<Request>());
        answer!(attr, UCP_ATTR_FIELD_THREAD_MODE, thread_mode = UCS_THREAD_MODE_MULTI);
        let memory_types =
            context.raw.memory_types().iter().map(|kind| 1 << c_memory_type(*kind) as u64).sum();
        answer!(attr, UCP_ATTR_FIELD_MEMORY_TYPES, memory_types = memory_types);
        answer!(attr, UCP_ATTR_FIELD_NAME, name = entity_name(context.raw.name()));
        answer!(attr, UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE, device_counter_size = 0);
        Ok(())
    })
}
