//! Symbols that exist only so that a consumer loads: UCX's calls for GPU code, and the parts of UCS that programs
//! use with UCT. A caller that reaches one is told so.

use rucx_ucs::Status;

use crate::abi::ucs_status_t;
use crate::boundary::report;

pub fn absent(name: &str) -> String {
    format!("{name} is a part of UCX that rucx does not have")
}

pub fn unsupported(name: &str) -> ucs_status_t {
    rucx_ucs::log::init(&rucx_ucs::config::Config::defaults(&[]));
    report(Status::Unsupported.because(absent(name)))
}

macro_rules! return_unsupported {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name() -> $crate::abi::ucs_status_t {
            $crate::support::load_only::unsupported(stringify!($name))
        }
    )*};
}

macro_rules! end_the_process {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name() -> ! {
            $crate::boundary::end_process($crate::support::load_only::absent(stringify!($name)))
        }
    )*};
}

return_unsupported! {
    ucp_device_local_mem_list_create ucp_device_remote_mem_list_create ucs_async_context_init
    ucs_sock_ipportstr_to_sockaddr ucs_sockaddr_sizeof ucs_string_set_add ucs_string_set_print_sorted
}

// These have no status to return.
end_the_process! {
    ucs_async_context_cleanup ucs_empty_function_do_assert ucs_string_set_cleanup ucs_string_set_init
}

/// No list can have been created, so there is none to release.
#[unsafe(no_mangle)]
pub extern "C" fn ucp_device_mem_list_release() {}
