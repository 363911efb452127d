/* librucx-audit.so, which `rucx run` names in LD_AUDIT: gives a process rucx wherever it asks for UCX.
 *
 * The loader shows an audit library each name that it is about to look for, and each object that it has mapped; see
 * rtld-audit(7). It holds its lock meanwhile, so nothing here needs one. A process that never asks for UCX loads no more. */
#include "audit.h"
#include <fcntl.h>
#include <limits.h>

/* The version of the audit interface from which glibc leaves calls alone. */
enum { DIRECT_CALLS = 2 };
/* What the loader keeps for us about each object. */
enum cookie { ORDINARY, BUILT_ON_UCS };

char library[PATH_MAX];
static bool traces_calls, has_started;

/* For "ucp.so.0", "ucs_signal.so" or a wheel's "uct-1141f529.so.0.0.0", the letter of that part of UCX. Otherwise 0. */
static char part_named(const char *stem)
{
    const char *rest = after(stem, "uc");
    char part = rest ? *rest++ : 0;
    if (part != 'p' && part != 's' && part != 't' && part != 'm') return 0;
    if (after(rest, "_signal")) rest += length("_signal");
    /* A wheel that is repaired twice has two hashes. */
    while (*rest == '-')
        do rest++;
        while ((*rest >= '0' && *rest <= '9') || (*rest >= 'a' && *rest <= 'f'));
    return (rest = after(rest, ".so")) && (!*rest || *rest == '.') ? part : 0;
}

static char part_at(const char *path)
{
    const char *stem = after(file_name(path), "lib");
    return stem ? part_named(stem) : 0;
}

/* UCC, and UCX's own libraries, use private parts of UCS and UCM, which rucx does not have. */
static bool is_built_on_ucs(const struct object *object)
{
    return imports(object, "ucs_config_parser_fill_opts") || imports(object, "ucs_config_sscanf_table") ||
           imports(object, "ucm_set_event_handler");
}

/* Lets the object have the real UCS and UCM. UCT carries messages, so only a copy of UCP keeps the real one. The loader
 * does not ask about a name that it knows, and may know these as rucx's. So they lose their "lib" here, and get it back
 * in la_objsearch. */
static void keep_real_parts(const struct object *object, bool is_ucp)
{
    const char *names = table(object, DT_STRTAB);
    if (!(segment(object, PT_DYNAMIC)->p_flags & PF_W)) return;
    for (Elf64_Dyn *item = object->map->l_ld; item->d_tag != DT_NULL; item++) {
        const char *stem = item->d_tag == DT_NEEDED ? after(names + item->d_un.d_val, "lib") : NULL;
        char part = stem ? part_named(stem) : 0;
        if (part == 's' || part == 'm' || (part == 't' && is_ucp)) item->d_un.d_val += length("lib");
    }
    /* rucx has some of the same names, and a real libucs must not work on rucx's data. */
    bind_to_itself(object, "uc");
}

/* UCX names its source files in its log calls, so even a stripped copy has this text. Searching is slow, and is kept
 * for objects that use UCS, or that make the calls which a UCS inside them would make. */
static bool contains_ucp(const struct object *object, enum cookie kind)
{
    bool may = kind == BUILT_ON_UCS || (imports(object, "shmat") && imports(object, "pthread_spin_init"));
    return may && has_constant(object, "core/ucp_worker.c");
}

/* AddressSanitizer refuses to start behind another library, lest that one replace malloc. Our preloaded one does not,
 * and the sanitizer passes over an object that has no name. */
static void let_sanitizer_be_first(struct link_map *map)
{
    const char *name = file_name(map->l_name);
    if ((after(name, "libasan.so") || after(name, "libclang_rt.asan")) && map->l_prev &&
        equal(file_name(map->l_prev->l_name), SPAWN_NAME))
        map->l_prev->l_name = "";
}

/* Whether the file lies in an installation of rucx, however the path to that is spelt. */
static bool is_part_of_rucx(const char *path)
{
    static char neighbour[PATH_MAX];
    size_t folder = (size_t)(file_name(path) - path);
    if (folder + sizeof OWN_NAME > sizeof neighbour) return false;
    append(append(neighbour, path, folder), OWN_NAME, sizeof OWN_NAME);
    return system_call(SYS_faccessat, AT_FDCWD, (long)neighbour, F_OK, 0, 0, 0) == 0;
}

EXPORTED unsigned la_version(unsigned version)
{
    const char *list = variable("LD_AUDIT="), *name = find(list, length(list), OWN_NAME), *folder = name;
    while (folder && folder > list && folder[-1] != ':') folder--;
    if (!name || (size_t)(name - folder) + sizeof LIBRARY > sizeof library) {
        tell(OWN_NAME, "must be named in LD_AUDIT, as `rucx run` does. This process will not use rucx");
        return 0;
    }
    append(append(library, folder, (size_t)(name - folder)), LIBRARY, sizeof LIBRARY);
    traces_calls = version < DIRECT_CALLS;
    /* The calls below are the same in every version. */
    return version;
}

EXPORTED char *la_objsearch(const char *name, uintptr_t *requester, unsigned stage)
{
    static char restored[NAME_MAX + 1] = "lib";
    if (stage == LA_SER_ORIG && part_at(name)) return library;
    if (*requester != BUILT_ON_UCS) return (char *)name;
    if (stage == LA_SER_ORIG && part_named(name) && length("lib") + length(name) < sizeof restored) {
        append(restored + length("lib"), name, length(name) + 1);
        return restored;
    }
    /* The search for a real part goes on past a folder of rucx's. */
    return part_at(name) && is_part_of_rucx(name) ? "" : (char *)name;
}

EXPORTED unsigned la_objopen(struct link_map *map, Lmid_t name_space, uintptr_t *cookie)
{
    struct object object;
    (void)name_space;
    *cookie = ORDINARY;
    if (!read_object(map, &object)) return 0;
    if (!has_started) {
        reserve_thread_storage(&object);
        let_sanitizer_be_first(map);
    }
    if (is_built_on_ucs(&object)) *cookie = BUILT_ON_UCS;
    bool is_ucp = contains_ucp(&object, *cookie);
    if (*cookie == BUILT_ON_UCS) keep_real_parts(&object, is_ucp);
    if (is_ucp)
        tell(*map->l_name ? map->l_name : arguments[0] ? arguments[0] : "the program",
             "contains a copy of UCX that rucx cannot replace, so its messages will not go through rucx");
    if (traces_calls) keep_calls_direct(&object);
    /* No binding is to be reported. */
    return 0;
}

EXPORTED void la_activity(uintptr_t *cookie, unsigned activity)
{
    (void)cookie;
    if (has_started || activity != LA_ACT_CONSISTENT) return;
    has_started = true;
    finish_restart();
}
