/* Starting the process again with other settings for the loader, and hiding from the program that this happened. */
#include "audit.h"
#include <limits.h>
#include <sys/prctl.h>

#define PROGRAM "/proc/self/exe"
#define AUDIT "LD_AUDIT="
#define PRELOAD "LD_PRELOAD="
/* Holds the user's whole entry for the tunables across the restart. */
#define KEPT_TUNABLES "RUCX_KEPT_TUNABLES="
/* spawn.c reads this too, in a process that is no longer audited. */
#define KEPT_NAME "RUCX_PROCESS_NAME="

enum { MOST_DIGITS = 20, NAME_SIZE = 16 };

static char *append_text(char *to, const char *text) { return append(to, text, length(text)); }

static char *append_number(char *to, size_t number)
{
    if (number >= 10) to = append_number(to, number / 10);
    *to = (char)('0' + number % 10);
    return to + 1;
}

static bool preloads(const char *text) { return find(variable(PRELOAD), length(variable(PRELOAD)), text); }

/* Starting again would escape from Valgrind, and lose the options of a loader that was run as the command. */
static bool can_restart(void) { return auxiliary(AT_BASE) && !preloads("/vgpreload_"); }

/* Each change is "NAME=value", or "NAME=" to remove the variable. */
static void restart(char *const *changes, size_t change_count)
{
    static char program[PATH_MAX], name[sizeof KEPT_NAME + NAME_SIZE] = KEPT_NAME;
    size_t count = 0;
    while (environment[count]) count++;
    char **variables = allocate((count + change_count + 2) * sizeof *variables), **next = variables;
    if (!variables) return;
    for (char **item = environment; *item; item++) *next++ = *item;
    for (char *const *change = changes; change < changes + change_count; change++) {
        const char *value = find(*change, length(*change), "=") + 1;
        char **end = next;
        next = variables;
        for (char **item = variables; item < end; item++) {
            const char *ours = *change, *theirs = *item;
            while (ours < value && *ours == *theirs) ours++, theirs++;
            if (ours < value) *next++ = *item;
        }
        if (*value) *next++ = *change;
    }
    /* After an earlier restart, the name is kept already. */
    if (!variable_entry(KEPT_NAME)) system_call(SYS_prctl, PR_GET_NAME, (long)((*next++ = name) + length(KEPT_NAME)), 0, 0, 0, 0);
    *next = NULL;
    if (system_call(SYS_readlinkat, 0, (long)PROGRAM, (long)program, sizeof program - 1, 0, 0) > 0)
        system_call(SYS_execve, (long)program, (long)arguments, (long)variables, 0, 0, 0);
    /* The file may have no path: it is deleted, or in memory. */
    system_call(SYS_execve, (long)PROGRAM, (long)arguments, (long)variables, 0, 0, 0);
}

/* The user's own entry for the tunables, which an earlier restart has replaced. */
static char *given_tunables(void)
{
    char **given = variable_entry(TUNABLES);
    return variable_entry(KEPT_TUNABLES) ? (char *)variable(KEPT_TUNABLES) : given ? *given : TUNABLES;
}

void restart_with_tunable(const char *name_and_equals, size_t value)
{
    const char *given = given_tunables();
    size_t room = sizeof KEPT_TUNABLES ":" + length(given) + length(name_and_equals) + MOST_DIGITS;
    char *kept = can_restart() ? allocate(2 * room) : NULL;
    if (!kept) return;
    char *raised = kept + room;
    append_text(append_text(kept, KEPT_TUNABLES), given);
    char *end = append_text(append_text(raised, given), equal(given, TUNABLES) ? "" : ":");
    append_number(append_text(end, name_and_equals), value);
    restart((char *[]){kept, raised}, 2);
}

/* Adds an item to the list of paths that ends at `end`, and returns the new end. */
static char *append_item(char *end, const char *item, size_t size)
{
    return append(append_text(end, end[-1] == '=' ? "" : ":"), item, size);
}

void restart_unaudited(const char *cause)
{
    static const char *const libraries[] = {SPAWN_NAME, LIBRARY, "libucs.so.0", "libuct.so.0", "libucm.so.0"};
    size_t audit_room = sizeof AUDIT + length(variable(AUDIT)), folder = (size_t)(file_name(library) - library);
    size_t preload_room = sizeof PRELOAD + length(variable(PRELOAD)) + COUNT(libraries) * (folder + sizeof SPAWN_NAME);
    char *audit = can_restart() ? allocate(audit_room + preload_room) : NULL;
    if (!audit) return;

    char *preload = audit + audit_room, *end = append_text(audit, AUDIT);
    for (const char *item = variable(AUDIT); *item;) {
        size_t size = 0;
        while (item[size] && item[size] != ':') size++;
        if (!find(item, size, OWN_NAME)) end = append_item(end, item, size);
        item += size + (item[size] == ':');
    }
    end = append_text(append_text(preload, PRELOAD), variable(PRELOAD));
    for (size_t i = preloads(SPAWN_NAME) ? 1 : 0; i < COUNT(libraries); i++)
        end = append_text(append_item(end, library, folder), libraries[i]);
    tell(cause, "needs thread-local storage that glibc cannot give an audited process, so rucx is preloaded instead, "
                "and replaces UCX only under its usual names");
    restart((char *[]){audit, preload, given_tunables(), KEPT_TUNABLES}, 4);
}

void finish_restart(void)
{
    char **kept = variable_entry(KEPT_TUNABLES), **raised = variable_entry(TUNABLES), **name = variable_entry(KEPT_NAME);
    if (!kept || !raised || !name) return;
    system_call(SYS_prctl, PR_SET_NAME, (long)(*name + length(KEPT_NAME)), 0, 0, 0, 0);
    *raised = *kept + length(KEPT_TUNABLES);
    /* An entry cannot be removed, since programs find the auxiliary vector after the last one. */
    *kept = *name = "RUCX_RESTARTED=y";
}
