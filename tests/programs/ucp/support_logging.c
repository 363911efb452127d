// The helpers outside UCP that Mercury calls.
#include "harness.h"

#include <ucs/debug/log_def.h>

static char heard[64];

static ucs_log_func_rc_t stops(const char *file, unsigned line, const char *function, ucs_log_level_t level,
                               const ucs_log_component_config_t *component, const char *format, va_list arguments) {
    vsprintf(heard + strlen(heard), format, arguments);
    return UCS_LOG_FUNC_RC_STOP;
}

static ucs_log_func_rc_t goes_on(const char *file, unsigned line, const char *function, ucs_log_level_t level,
                                 const ucs_log_component_config_t *component, const char *format, va_list arguments) {
    sprintf(heard + strlen(heard), "%s:%u ", file, line);
    return UCS_LOG_FUNC_RC_CONTINUE;
}

OWN_CASE(log_handlers_are_called_newest_first_until_one_stops) {
    ucs_log_push_handler(goes_on), ucs_log_push_handler(stops), ucs_log_push_handler(goes_on);
    ucs_log_dispatch("a.c", 1, "f", 1, NULL, "one %d ", 1);
    ucs_log_pop_handler();
    ucs_log_dispatch("b.c", 2, "f", 1, NULL, "two %s", "words");
    CHECK(strcmp(heard, "a.c:1 one 1 two words") == 0);
}

OWN_CASE(modes_have_names) {
    CHECK(strcmp(ucs_thread_mode_names[UCS_THREAD_MODE_MULTI], "multi") == 0);
    CHECK(strcmp(ucs_async_mode_names[0], "signal") == 0 && !ucs_async_mode_names[4]);
}
