//! The calls of UCX's transport layer that exist only so that a consumer loads.

return_unsupported! {
    uct_component_query uct_ep_connect_to_ep uct_ep_create uct_ep_get_address uct_iface_get_address
    uct_iface_get_device_address uct_iface_mem_alloc uct_iface_open uct_iface_query uct_iface_set_am_handler
    uct_md_config_read uct_md_iface_config_read uct_md_mem_dereg uct_md_mem_reg uct_md_mkey_pack
    uct_md_mkey_pack_v2 uct_md_open uct_md_query uct_md_query_tl_resources uct_rkey_release uct_rkey_unpack
    uct_worker_create
}

// These have no status to return.
end_the_process! {
    uct_config_release uct_ep_destroy uct_iface_close uct_iface_is_reachable uct_iface_mem_free uct_md_close
    uct_release_tl_resource_list uct_worker_destroy
}
