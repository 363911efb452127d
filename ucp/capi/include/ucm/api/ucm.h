/* The calls with which a program offers to report memory that it unmaps. rucx learns of that from the kernel, so
 * they have nothing to do. A program cannot subscribe to these events. */
#ifndef RUCX_UCM_H
#define RUCX_UCM_H

#include <ucp/api/ucp.h>

BEGIN_C_DECLS

typedef enum ucm_event_type {
    UCM_EVENT_NONE = 0,
    UCM_EVENT_VM_UNMAPPED = 1 << 17
} ucm_event_type_t;

void ucm_set_external_event(int events);
void ucm_vm_munmap(void *address, size_t length);

/* Both return UCS_OK. */
ucs_status_t ucm_test_events(int events);
ucs_status_t ucm_test_external_events(int events);

END_C_DECLS

#endif
