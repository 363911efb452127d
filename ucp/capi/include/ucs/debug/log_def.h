/* A program's own lines in rucx's log. */
#ifndef RUCX_UCS_LOG_DEF_H
#define RUCX_UCS_LOG_DEF_H

#include <stdarg.h>
#include <ucs/config/types.h>

BEGIN_C_DECLS

/* Whether a line goes on to the handlers that were pushed earlier, and at last to the log. */
typedef enum { UCS_LOG_FUNC_RC_STOP, UCS_LOG_FUNC_RC_CONTINUE } ucs_log_func_rc_t;

typedef ucs_log_func_rc_t (*ucs_log_func_t)(const char *file, unsigned line, const char *function,
                                            ucs_log_level_t level, const ucs_log_component_config_t *component,
                                            const char *format, va_list arguments);

/* Logs a line. */
void ucs_log_dispatch(const char *file, unsigned line, const char *function, ucs_log_level_t level,
                      ucs_log_component_config_t *component, const char *format, ...)
    __attribute__((format(printf, 6, 7)));

/* A handler sees the lines of ucs_log_dispatch, and not those of rucx itself. */
void ucs_log_push_handler(ucs_log_func_t handler);
void ucs_log_pop_handler(void);

END_C_DECLS

#endif
