/* A device's number in the machine's topology. rucx numbers none, so each is unknown. */
#ifndef RUCX_UCS_TOPO_H
#define RUCX_UCS_TOPO_H

#include <stdint.h>

typedef uint8_t ucs_sys_device_t;

#define UCS_SYS_DEVICE_ID_UNKNOWN UINT8_MAX

#endif
