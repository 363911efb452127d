/* What the files of librucx-audit.so share. audit.c says what the library is for. */
#pragma once
#define _GNU_SOURCE
#include <link.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/syscall.h>

#define EXPORTED __attribute__((visibility("default")))
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define OWN_NAME "librucx-audit.so"
#define SPAWN_NAME "librucx-spawn.so"
#define LIBRARY "libucp.so.0"

/* The path of rucx's library, which lies beside this one and has all of UCX's interface. */
extern char library[];

/* system.c: the little that is needed of a C library. */

extern char **arguments, **environment;

long system_call(long number, long a, long b, long c, long d, long e, long f);
/* Zeroed memory that is never freed, or NULL. */
void *allocate(size_t size);
/* These three are for use before the program runs, and return 0, NULL or "" for what is not there. */
uintptr_t auxiliary(uintptr_t type);
char **variable_entry(const char *name_and_equals);
const char *variable(const char *name_and_equals);
size_t length(const char *text);
/* What follows `prefix` in `text`, or NULL if `text` does not start with it. */
const char *after(const char *text, const char *prefix);
bool equal(const char *a, const char *b);
/* The first `word` in the `size` bytes at `start`, or NULL. */
const char *find(const char *start, size_t size, const char *word);
const char *file_name(const char *path);
/* Copies `size` bytes, and returns the end of the copy. */
char *append(char *to, const void *from, size_t size);
/* Prints "rucx: <subject> <predicate>" on standard error. */
void tell(const char *subject, const char *predicate);

/* object.c: a program or library that the loader has mapped, and has yet to relocate. */

struct object {
    struct link_map *map;
    Elf64_Phdr segments[64];
    size_t segment_count;
};

/* False if it has no file, as the vDSO. */
bool read_object(struct link_map *map, struct object *object);
const Elf64_Phdr *segment(const struct object *object, Elf64_Word type);
Elf64_Dyn *entry(const struct object *object, Elf64_Sxword tag);
/* What the dynamic entry points to, or NULL. */
void *table(const struct object *object, Elf64_Sxword tag);
bool imports(const struct object *object, const char *symbol);
bool has_constant(const struct object *object, const char *text);
/* Whether the object's own code, or the program's, expects its thread-local variables in the static storage. */
bool needs_static_storage(const struct object *object, const struct object *program);
/* Makes the object use its own definitions of the symbols that start with `prefix`, whoever else defines them. */
void bind_to_itself(const struct object *object, const char *prefix);

/* calls.c and thread_storage.c: each undoes a side effect that auditing has in glibc. */

void keep_calls_direct(const struct object *object);
void reserve_thread_storage(const struct object *object);

/* restart.c: starts the process again, before any of its code has run. The first two return only if they cannot. */

#define TUNABLES "GLIBC_TUNABLES="
void restart_with_tunable(const char *name_and_equals, size_t value);
/* Preloads rucx in the place of this library, and tells the user that `cause` is why. */
void restart_unaudited(const char *cause);
/* Gives the process its name back, and keeps the tunable from its children. */
void finish_restart(void);
