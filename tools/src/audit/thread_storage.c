/* In an audited process, glibc fixes the size of each thread's static storage before it loads the program's libraries.
 * Those get only a small reserve, so one that needs more, such as ThreadSanitizer or jemalloc, would stop the program
 * from starting. A larger reserve comes out of every thread's stack, so only a process that needs one is given it: that
 * process starts again with a tunable, before any of its code has run. */
#include "audit.h"
#include <limits.h>

#define TUNABLES "GLIBC_TUNABLES="
#define RESERVE "glibc.rtld.optional_static_tls="

/* The tunable's default, and how much of glibc's other reserves the libraries can count on. */
enum { DEFAULT_RESERVE = 512, OTHER_RESERVES = 1024, MOST_DIGITS = 20 };

static size_t reserve(void)
{
    size_t bytes = DEFAULT_RESERVE;
    /* The last setting counts. */
    for (const char *rest = variable(TUNABLES); (rest = find(rest, length(rest), RESERVE));)
        for (bytes = 0, rest += length(RESERVE); *rest >= '0' && *rest <= '9'; rest++) bytes = bytes * 10 + (size_t)(*rest - '0');
    return bytes;
}

static char *append_number(char *to, size_t number)
{
    if (number >= 10) to = append_number(to, number / 10);
    *to = (char)('0' + number % 10);
    return to + 1;
}

/* Returns only if it cannot. */
static void restart(size_t bytes)
{
    static char program[PATH_MAX];
    const char *tunables = variable(TUNABLES);
    size_t count = 0;
    while (environment[count]) count++;
    char **variables = allocate((count + 2) * sizeof *variables);
    char *setting = allocate(sizeof TUNABLES + length(tunables) + sizeof RESERVE + MOST_DIGITS);
    if (!variables || !setting) return;

    char *end = append(append(setting, TUNABLES, length(TUNABLES)), tunables, length(tunables));
    append_number(append(append(end, ":", *tunables != 0), RESERVE, length(RESERVE)), bytes);
    char **next = variables;
    for (char **item = environment; *item; item++)
        if (!after(*item, TUNABLES)) *next++ = *item;
    *next = setting;
    if (system_call(SYS_readlinkat, 0, (long)"/proc/self/exe", (long)program, sizeof program - 1, 0, 0) > 0)
        system_call(SYS_execve, (long)program, (long)arguments, (long)variables, 0, 0, 0);
}

/* Starting again would escape from Valgrind, and lose the options of a loader that was run as the command. */
static bool can_restart(void)
{
    const char *preloads = variable("LD_PRELOAD=");
    return auxiliary(AT_BASE) && !find(preloads, length(preloads), "/vgpreload_");
}

void reserve_thread_storage(const struct object *object)
{
    static size_t needed;
    const Elf64_Phdr *storage = segment(object, PT_TLS);
    bool is_the_program = !*object->map->l_name;
    if (!storage || is_the_program) return;
    needed += storage->p_memsz + storage->p_align;
    if (needed > reserve() + OTHER_RESERVES && can_restart()) restart(needed + DEFAULT_RESERVE);
}
