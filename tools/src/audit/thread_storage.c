/* In an audited process, glibc fixes the size and alignment of each thread's static storage before it loads the program's
 * libraries. Those get only a small reserve, so one that needs more, such as ThreadSanitizer or jemalloc, would stop the
 * program from starting. A larger reserve comes out of every thread's stack, so only a process that needs one is given
 * it: that process starts again with a tunable or, where no tunable helps, without auditing. */
#include "audit.h"

#define RESERVE "glibc.rtld.optional_static_tls"

/* The tunable's default, and how much of glibc's other reserves the libraries can count on. */
enum { DEFAULT_RESERVE = 512, OTHER_RESERVES = 1024 };
/* That of a thread's control block. The storage has more only if the program's own variables do. */
#if defined(__x86_64__)
enum { LEAST_ALIGNMENT = 64 };
#else
enum { LEAST_ALIGNMENT = 16 };
#endif

/* The loader reports these two before any library. */
static struct object program, loader;

/* The tunable came with glibc 2.32, and some vendors have added it to older ones. */
static bool is_tunable(void) { return has_constant(&loader, RESERVE); }

static size_t reserve(void)
{
    size_t bytes = DEFAULT_RESERVE;
    /* The last setting counts. */
    for (const char *rest = variable(TUNABLES); (rest = find(rest, length(rest), RESERVE "="));)
        for (bytes = 0, rest += length(RESERVE "="); *rest >= '0' && *rest <= '9'; rest++)
            bytes = bytes * 10 + (size_t)(*rest - '0');
    return bytes;
}

static bool has_room_to_align(const Elf64_Phdr *storage)
{
    const Elf64_Phdr *programs = segment(&program, PT_TLS);
    return storage->p_align <= LEAST_ALIGNMENT || (programs && storage->p_align <= programs->p_align);
}

void reserve_thread_storage(const struct object *object)
{
    /* What the libraries may take, and what they are certain to: those that are opened later would miss that. */
    static size_t possible, certain;
    struct link_map *map = object->map;
    if (!*map->l_name) {
        read_object(map, &program);
        return;
    }
    if (map->l_addr == auxiliary(AT_BASE)) read_object(map, &loader);
    const Elf64_Phdr *storage = segment(object, PT_TLS);
    if (!storage) return;
    possible += storage->p_memsz + storage->p_align;
    if (needs_static_storage(object, &program)) {
        certain += storage->p_memsz + storage->p_align;
        if (!has_room_to_align(storage)) restart_unaudited(map->l_name);
    }
    if (certain > DEFAULT_RESERVE && !is_tunable()) restart_unaudited(map->l_name);
    if ((possible > reserve() + OTHER_RESERVES || certain > reserve()) && is_tunable())
        restart_with_tunable(RESERVE "=", possible + DEFAULT_RESERVE);
}
