/* UCX's cache of which addresses are a GPU's. rucx has no use for one, so it is always empty. */
#ifndef RUCX_UCS_MEMTYPE_CACHE_H
#define RUCX_UCS_MEMTYPE_CACHE_H

#include <ucp/api/ucp.h>
#include <ucs/sys/topo/base/topo.h>

BEGIN_C_DECLS

typedef struct ucs_memory_info {
    ucs_memory_type_t type;
    ucs_sys_device_t sys_dev;
    void *base_address;
    size_t alloc_length;
    uint8_t mem_flags;
} ucs_memory_info_t;

/* Returns UCS_ERR_NO_ELEM. */
ucs_status_t ucs_memtype_cache_lookup(const void *address, size_t size, ucs_memory_info_t *info);

/* Does nothing. UCX 1.22 has a fifth argument, which libfabric does not pass, so both forms are accepted. */
void ucs_memtype_cache_update(const void *address, size_t size, ucs_memory_type_t type, ucs_sys_device_t device, ...);

END_C_DECLS

#endif
