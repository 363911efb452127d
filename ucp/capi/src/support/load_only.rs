//! Symbols that exist only so that a consumer loads: UCX's calls for GPU code, and the internals that UCC is
//! built on. A caller that reaches one is told so.
#![allow(non_upper_case_globals)]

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

macro_rules! zeroed_data {
    ($($name:ident: $bytes:literal,)*) => {$(
        #[unsafe(no_mangle)]
        pub static mut $name: [u64; $bytes / 8] = [0; $bytes / 8];
    )*};
}

return_unsupported! {
    ucp_device_local_mem_list_create ucp_device_remote_mem_list_create ucs_async_context_create
    ucs_async_context_init ucs_config_clone_allow_list ucs_config_clone_array ucs_config_clone_int
    ucs_config_clone_log_comp ucs_config_clone_string ucs_config_clone_table ucs_config_clone_uint
    ucs_config_clone_ulong ucs_config_parser_fill_opts ucs_config_parser_set_value
    ucs_mpool_hugetlb_malloc ucs_mpool_init ucs_profile_init ucs_sock_ipportstr_to_sockaddr
    ucs_sockaddr_sizeof ucs_str_to_memunits ucs_string_set_add ucs_string_set_print_sorted
}

// These have no status to return.
end_the_process! {
    ucp_device_mem_list_release ucs_async_context_cleanup ucs_async_context_destroy ucs_config_doc_nop
    ucs_config_help_allow_list ucs_config_help_array ucs_config_help_bitmap ucs_config_help_enum
    ucs_config_help_generic ucs_config_help_table ucs_config_parser_print_opts
    ucs_config_parser_release_opts ucs_config_release_allow_list ucs_config_release_array
    ucs_config_release_nop ucs_config_release_string ucs_config_release_table
    ucs_config_sprintf_allow_list ucs_config_sprintf_array ucs_config_sprintf_bitmap
    ucs_config_sprintf_bool ucs_config_sprintf_enum ucs_config_sprintf_memunits ucs_config_sprintf_string
    ucs_config_sprintf_uint ucs_config_sprintf_ulong ucs_config_sprintf_ulunits
    ucs_config_sscanf_allow_list ucs_config_sscanf_array ucs_config_sscanf_bitmap ucs_config_sscanf_bool
    ucs_config_sscanf_enum ucs_config_sscanf_memunits ucs_config_sscanf_string ucs_config_sscanf_table
    ucs_config_sscanf_uint ucs_config_sscanf_ulong ucs_config_sscanf_ulunits ucs_empty_function_do_assert
    ucs_get_system_id ucs_memunits_range_str ucs_memunits_to_str ucs_mpool_cleanup ucs_mpool_get
    ucs_mpool_hugetlb_free ucs_mpool_params_reset ucs_mpool_put ucs_profile_cleanup
    ucs_recursive_spinlock_destroy ucs_spinlock_destroy ucs_string_set_cleanup ucs_string_set_init
}

zeroed_data! {
    ucs_config_array_string: 64,
    ucs_log_level_names: 112,
    ucs_profile_mode_names: 24,
    void_class: 40,
}
