//! The calls of UCX's transport layer that move data, which rucx does only through UCP. The queries are in
//! [`crate::uct`].

use std::ffi::c_int;

return_unsupported! {
    uct_ep_connect_to_ep uct_ep_create uct_ep_get_address uct_iface_get_address uct_iface_get_device_address
    uct_iface_mem_alloc uct_iface_set_am_handler uct_md_mem_dereg uct_md_mem_reg uct_md_mkey_pack
    uct_md_mkey_pack_v2 uct_rkey_release uct_rkey_unpack
}

/// No peer can be reached.
#[unsafe(no_mangle)]
pub extern "C" fn uct_iface_is_reachable() -> c_int {
    0
}

// These free what the calls above never make.

#[unsafe(no_mangle)]
pub extern "C" fn uct_ep_destroy() {}

#[unsafe(no_mangle)]
pub extern "C" fn uct_iface_mem_free() {}
