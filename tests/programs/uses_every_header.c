// Includes and calls what Open MPI, MPICH, libfabric, UCXX and Mercury do outside UCP, and prints the path of the library
// that it runs on. It is C and C++.
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <dlfcn.h>
#include <ucm/api/ucm.h>
#include <ucp/api/ucp_version.h>
#include <ucs/debug/log_def.h>
#include <ucs/memory/memtype_cache.h>
#include <uct/api/uct.h>

int main(void) {
    ucs_log_component_config_t component = {UCS_LOG_LEVEL_WARN, "mine", NULL};
    ucs_log_dispatch(__FILE__, __LINE__, __func__, UCS_LOG_LEVEL_DEBUG, &component, "%s", ucs_thread_mode_names[0]);
    UCS_STATIC_ASSERT(sizeof(ucs_status_t) == 1);
    ucm_set_external_event(UCM_EVENT_VM_UNMAPPED);
    ucs_memtype_cache_update(&component, sizeof component, UCS_MEMORY_TYPE_UNKNOWN, UCS_SYS_DEVICE_ID_UNKNOWN);
    uct_release_component_list(NULL);
    Dl_info library;
    return !dladdr(ucp_get_version_string(), &library) || puts(library.dli_fname) < 0;
}
