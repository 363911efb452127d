/* The types of UCS's settings that programs use. Those that UCP uses too are in <ucp/api/ucp.h>. */
#ifndef RUCX_UCS_CONFIG_TYPES_H
#define RUCX_UCS_CONFIG_TYPES_H

#include <ucp/api/ucp.h>

typedef enum {
    UCS_LOG_LEVEL_FATAL,
    UCS_LOG_LEVEL_ERROR,
    UCS_LOG_LEVEL_WARN,
    UCS_LOG_LEVEL_DIAG,
    UCS_LOG_LEVEL_INFO,
    UCS_LOG_LEVEL_DEBUG,
    UCS_LOG_LEVEL_TRACE,
    UCS_LOG_LEVEL_TRACE_REQ,
    UCS_LOG_LEVEL_TRACE_DATA,
    UCS_LOG_LEVEL_TRACE_ASYNC,
    UCS_LOG_LEVEL_TRACE_FUNC,
    UCS_LOG_LEVEL_TRACE_POLL,
    UCS_LOG_LEVEL_LAST,
    UCS_LOG_LEVEL_PRINT
} ucs_log_level_t;

/* The part of a program that a log line comes from. */
typedef struct ucs_log_component_config {
    ucs_log_level_t log_level;
    char name[16];
    const char *file_filter;
} ucs_log_component_config_t;

typedef enum {
    UCS_ASYNC_MODE_SIGNAL,
    UCS_ASYNC_MODE_THREAD_SPINLOCK,
    UCS_ASYNC_MODE_THREAD_MUTEX,
    UCS_ASYNC_MODE_POLL,
    UCS_ASYNC_MODE_LAST,
    UCS_ASYNC_MODE_THREAD = UCS_ASYNC_MODE_THREAD_SPINLOCK
} ucs_async_mode_t;

/* By ucs_async_mode_t. */
extern const char *ucs_async_mode_names[];

#endif
