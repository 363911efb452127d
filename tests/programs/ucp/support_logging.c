// The helpers outside UCP that Mercury calls.
#include "harness.h"

#include <stdarg.h>

typedef int handler_t(const char *, unsigned, const char *, unsigned, const void *, const char *, va_list);
void ucs_log_push_handler(handler_t *), ucs_log_pop_handler(void);
void ucs_log_dispatch(const char *, unsigned, const char *, unsigned, void *, const char *, ...);
extern const char *ucs_thread_mode_names[], *ucs_async_mode_names[];

static char heard[64];

static int stops(const char *file, unsigned line, const char *function, unsigned level, const void *component,
                 const char *format, va_list arguments) {
    vsprintf(heard + strlen(heard), format, arguments);
    return 0;
}

static int goes_on(const char *file, unsigned line, const char *function, unsigned level, const void *component,
                   const char *format, va_list arguments) {
    sprintf(heard + strlen(heard), "%s:%u ", file, line);
    return 1;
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
