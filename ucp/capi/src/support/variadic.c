/* The formatting half of the printf-like exports; see variadic.rs. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

extern const struct {
    void (*append)(void *buffer, const char *text);
    void (*log)(const char *file, unsigned line, unsigned level, const char *message);
    void (*fatal)(const char *file, unsigned line, const char *message);
} *const rucx_sinks __attribute__((visibility("hidden")));

/* Evaluates `call` with `arguments` standing for those after `format`. */
#define WITH_ARGUMENTS(call)         \
    do {                             \
        va_list arguments;           \
        va_start(arguments, format); \
        call;                        \
        va_end(arguments);           \
    } while (0)

void rucx_snprintf_safe(char *to, size_t room, const char *format, ...)
{
    WITH_ARGUMENTS(vsnprintf(to, room, format, arguments));
}

void rucx_snprintf_zero(char *to, size_t room, const char *format, ...)
{
    memset(to, 0, room);
    WITH_ARGUMENTS(vsnprintf(to, room, format, arguments));
}

void rucx_string_buffer_appendf(void *buffer, const char *format, ...)
{
    char *text;
    int length;
    WITH_ARGUMENTS(length = vasprintf(&text, format, arguments));
    if (length >= 0) {
        rucx_sinks->append(buffer, text);
        free(text);
    }
}

/* A program's own readers of its log lines. One that returns 0 keeps the line from those pushed before it. */
typedef int (*log_handler_t)(const char *file, unsigned line, const char *function, unsigned level, const void *component,
                             const char *format, va_list arguments);

static struct handlers {
    log_handler_t stack[32];
    size_t count;
} handlers;
static pthread_mutex_t handlers_lock = PTHREAD_MUTEX_INITIALIZER;

void rucx_log_push_handler(log_handler_t handler)
{
    pthread_mutex_lock(&handlers_lock);
    if (handler && handlers.count < sizeof handlers.stack / sizeof *handlers.stack) {
        handlers.stack[handlers.count++] = handler;
    }
    pthread_mutex_unlock(&handlers_lock);
}

void rucx_log_pop_handler(void)
{
    pthread_mutex_lock(&handlers_lock);
    handlers.count -= handlers.count > 0;
    pthread_mutex_unlock(&handlers_lock);
}

void rucx_log_dispatch(const char *file, unsigned line, const char *function, unsigned level, void *component,
                       const char *format, ...)
{
    char message[1024];
    pthread_mutex_lock(&handlers_lock);
    struct handlers left = handlers;
    pthread_mutex_unlock(&handlers_lock);
    while (left.count > 0) {
        int goes_on;
        WITH_ARGUMENTS(goes_on = left.stack[--left.count](file, line, function, level, component, format, arguments));
        if (!goes_on) {
            return;
        }
    }
    WITH_ARGUMENTS(vsnprintf(message, sizeof message, format, arguments));
    rucx_sinks->log(file, line, level, message);
}

void rucx_fatal_error_format(const char *file, unsigned line, const char *function, const char *format, ...)
{
    char message[1024];
    (void)function;
    WITH_ARGUMENTS(vsnprintf(message, sizeof message, format, arguments));
    rucx_sinks->fatal(file, line, message);
}
