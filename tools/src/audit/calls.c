/* Before version 2.35, glibc sends every call between the objects of an audited process through a tracing routine, even
 * if no audit library traces calls. This gives each object the binding that it would have had without auditing.
 *
 * It relies on the layout of those loaders' link map, which no longer changes, and checks that layout first. */
#include "audit.h"

/* The start of glibc's link map. The loader reads an object's dynamic entries through `entries`. */
struct private_map {
    struct link_map public;
    void *real;
    long name_space;
    void *names;
    Elf64_Dyn *entries[DT_JMPREL + 1];
};

/* The first words of a global offset table: what a call that is not yet bound passes on, and to which routine. */
struct lazy_binding {
    uintptr_t dynamic, map, resolver;
};

/* A dynamic entry for the loader to read in place of the object's own. It is needed until the object is relocated. */
struct substitute {
    Elf64_Dyn entry;
    struct lazy_binding unused;
};

extern const struct lazy_binding _GLOBAL_OFFSET_TABLE_[] __attribute__((visibility("hidden")));

/* An audit library is itself bound without tracing, so its own table names the plain resolver. It has such a table
 * because of this call, which is never made. */
EXPORTED __attribute__((weak)) void rucx_undefined(void);
EXPORTED void rucx_call_undefined(void) { rucx_undefined(); }

static struct substitute *substitute(const struct object *object, Elf64_Sxword tag)
{
    static struct substitute *next, *end;
    enum { BATCH = 1024 };
    if (next == end) {
        struct substitute *batch = allocate(BATCH * sizeof *batch);
        if (!batch) return NULL;
        next = batch, end = batch + BATCH;
    }
    next->entry = *entry(object, tag);
    ((struct private_map *)object->map)->entries[tag] = &next->entry;
    return next++;
}

static uintptr_t value(const struct object *object, Elf64_Sxword tag)
{
    const Elf64_Dyn *item = entry(object, tag);
    return item ? item->d_un.d_val : 0;
}

/* The loader would ignore the object's wish to be bound at once. So its calls join the relocations that always are. */
static void bind_at_once(const struct object *object)
{
    const char *others = table(object, DT_RELA);
    if (!others || others + value(object, DT_RELASZ) != table(object, DT_JMPREL)) return;
    struct substitute *eager = substitute(object, DT_RELASZ), *lazy = substitute(object, DT_PLTRELSZ);
    if (!eager || !lazy) return;
    eager->entry.d_un.d_val += lazy->entry.d_un.d_val;
    lazy->entry.d_un.d_val = 0;
}

/* The object gets the plain resolver now, and the loader writes the tracing one where nothing reads it. */
static void bind_lazily(const struct object *object, uintptr_t resolver)
{
    struct lazy_binding *binding = table(object, DT_PLTGOT);
    bool is_prelinked = binding->map != 0;
    struct substitute *decoy = is_prelinked ? NULL : substitute(object, DT_PLTGOT);
    if (!decoy) return;
    decoy->entry.d_un.d_ptr = (uintptr_t)&decoy->unused;
    binding->map = (uintptr_t)object->map, binding->resolver = resolver;
}

void keep_calls_direct(const struct object *object)
{
    const Elf64_Dyn *offsets = entry(object, DT_PLTGOT);
    /* There is none under LD_BIND_NOW, which leaves nothing to trace. */
    uintptr_t resolver = _GLOBAL_OFFSET_TABLE_->resolver;
    if (!resolver || !offsets || !entry(object, DT_JMPREL)) return;
    if (((struct private_map *)object->map)->entries[DT_PLTGOT] != offsets) return;
    if (entry(object, DT_BIND_NOW) || value(object, DT_FLAGS) & DF_BIND_NOW || value(object, DT_FLAGS_1) & DF_1_NOW)
        bind_at_once(object);
    else
        bind_lazily(object, resolver);
}
