/* In an audited process, glibc fixes the size of each thread's static storage before it loads the program's libraries.
 * Those get only a small reserve, so one that needs more, such as ThreadSanitizer or jemalloc, would stop the program
 * from starting. A larger reserve comes out of every thread's stack, so only a process that needs one is given it: that
 * process starts again with a tunable, before any of its code has run. */
#include "audit.h"
#include <limits.h>

#define TUNABLES "GLIBC_TUNABLES="
/* Put before the name of the user's own setting, to keep that across the restart. */
#define KEPT "RUCX_"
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

static char *append_text(char *to, const char *text) { return append(to, text, length(text)); }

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
    char **variables = allocate((count + 3) * sizeof *variables), **next = variables;
    size_t room = sizeof KEPT TUNABLES ":" RESERVE + length(tunables) + MOST_DIGITS;
    char *kept = allocate(2 * room);
    if (!variables || !kept) return;

    char *raised = kept + room;
    /* After an earlier restart, the user's setting is kept already. */
    if (!variable_entry(KEPT TUNABLES)) append_text(append_text(*next++ = kept, KEPT TUNABLES), tunables);
    char *end = append_text(append_text(*next++ = raised, TUNABLES), tunables);
    append_number(append_text(end, *tunables ? ":" RESERVE : RESERVE), bytes);
    for (char **item = environment; *item; item++)
        if (!after(*item, TUNABLES)) *next++ = *item;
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

void restore_tunables(void)
{
    char **kept = variable_entry(KEPT TUNABLES), **raised = variable_entry(TUNABLES);
    if (!kept || !raised) return;
    *raised = *kept + length(KEPT);
    /* An entry cannot be removed, since programs find the auxiliary vector after the last one. */
    *kept = "RUCX_RESTARTED=y";
}
