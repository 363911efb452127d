/* Reading, and adjusting, an ELF object that the loader has mapped. */
#include "audit.h"
#include <fcntl.h>

/* The relocation for a variable's offset in the static thread-local storage. Old headers lack AArch64's name for it. */
#if defined(__x86_64__)
enum { STATIC_OFFSET = R_X86_64_TPOFF64 };
#else
enum { STATIC_OFFSET = 1030 };
#endif

static bool read_at(long file, void *buffer, size_t size, size_t offset)
{
    return system_call(SYS_pread64, file, (long)buffer, (long)size, (long)offset, 0, 0) == (long)size;
}

/* A library's program headers come from its file, since the link map does not say where, or whether, they are mapped. */
static size_t read_segments(const char *path, Elf64_Phdr *segments, size_t room)
{
    Elf64_Ehdr header;
    long file = system_call(SYS_openat, AT_FDCWD, (long)path, O_RDONLY | O_CLOEXEC, 0, 0, 0);
    if (file < 0) return 0;
    bool is_read = read_at(file, &header, sizeof header, 0) && header.e_phnum <= room &&
                   read_at(file, segments, header.e_phnum * sizeof *segments, header.e_phoff);
    system_call(SYS_close, file, 0, 0, 0, 0, 0);
    return is_read ? header.e_phnum : 0;
}

bool read_object(struct link_map *map, struct object *object)
{
    object->map = map, object->segment_count = 0;
    if (*map->l_name)
        object->segment_count = read_segments(map->l_name, object->segments, COUNT(object->segments));
    else if (auxiliary(AT_PHNUM) <= COUNT(object->segments)) {
        object->segment_count = auxiliary(AT_PHNUM);
        append((char *)object->segments, (const void *)auxiliary(AT_PHDR), object->segment_count * sizeof(Elf64_Phdr));
    }
    /* The file may have been replaced since it was mapped. */
    const Elf64_Phdr *dynamic = segment(object, PT_DYNAMIC);
    return dynamic && map->l_addr + dynamic->p_vaddr == (uintptr_t)map->l_ld;
}

const Elf64_Phdr *segment(const struct object *object, Elf64_Word type)
{
    for (size_t i = 0; i < object->segment_count; i++)
        if (object->segments[i].p_type == type) return &object->segments[i];
    return NULL;
}

Elf64_Dyn *entry(const struct object *object, Elf64_Sxword tag)
{
    for (Elf64_Dyn *item = object->map->l_ld; item->d_tag != DT_NULL; item++)
        if (item->d_tag == tag) return item;
    return NULL;
}

void *table(const struct object *object, Elf64_Sxword tag)
{
    const Elf64_Dyn *item = entry(object, tag);
    if (!item) return NULL;
    /* The loader has already added the object's address wherever it could write. */
    bool is_absolute = segment(object, PT_DYNAMIC)->p_flags & PF_W;
    return (void *)(item->d_un.d_ptr + (is_absolute ? 0 : object->map->l_addr));
}

struct gnu_hash {
    uint32_t bucket_count, first_hashed, filter_size, filter_shift;
    uint64_t filter[];
};

static size_t symbol_count(const struct object *object)
{
    const struct gnu_hash *hash = table(object, DT_GNU_HASH);
    if (!hash) {
        const uint32_t *old_hash = table(object, DT_HASH);
        return old_hash ? old_hash[1] : 0;
    }
    const uint32_t *buckets = (const uint32_t *)(hash->filter + hash->filter_size), *chains = buckets + hash->bucket_count;
    size_t last = 0;
    for (size_t i = 0; i < hash->bucket_count; i++)
        if (buckets[i] > last) last = buckets[i];
    if (last < hash->first_hashed) return hash->first_hashed;
    while (!(chains[last - hash->first_hashed] & 1)) last++;
    return last + 1;
}

bool imports(const struct object *object, const char *symbol)
{
    const Elf64_Sym *symbols = table(object, DT_SYMTAB);
    const char *names = table(object, DT_STRTAB);
    /* Imports are not hashed, so they come first. */
    const struct gnu_hash *hash = table(object, DT_GNU_HASH);
    for (size_t i = 1, count = hash ? hash->first_hashed : symbol_count(object); i < count; i++)
        if (symbols[i].st_shndx == SHN_UNDEF && equal(names + symbols[i].st_name, symbol)) return true;
    return false;
}

bool has_constant(const struct object *object, const char *text)
{
    for (const Elf64_Phdr *part = object->segments; part < object->segments + object->segment_count; part++)
        if (part->p_type == PT_LOAD && part->p_flags & PF_R &&
            find((const char *)(object->map->l_addr + part->p_vaddr), part->p_filesz, text))
            return true;
    return false;
}

/* Not every linker sets DF_STATIC_TLS, so the relocations are read. */
bool needs_static_storage(const struct object *object, const struct object *program)
{
    const Elf64_Sym *symbols = table(object, DT_SYMTAB);
    const Elf64_Rela *relocations = table(object, DT_RELA);
    const Elf64_Dyn *size = entry(object, DT_RELASZ), *relative = entry(object, DT_RELACOUNT);
    for (size_t i = relative ? relative->d_un.d_val : 0; size && i < size->d_un.d_val / sizeof *relocations; i++) {
        size_t type = ELF64_R_TYPE(relocations[i].r_info), symbol = ELF64_R_SYM(relocations[i].r_info);
        if (type == STATIC_OFFSET && (!symbol || symbols[symbol].st_shndx != SHN_UNDEF)) return true;
    }
    const char *names = table(object, DT_STRTAB);
    for (size_t i = 1, count = program->map ? symbol_count(object) : 0; i < count; i++)
        if (ELF64_ST_TYPE(symbols[i].st_info) == STT_TLS && symbols[i].st_shndx != SHN_UNDEF &&
            imports(program, names + symbols[i].st_name))
            return true;
    return false;
}

void bind_to_itself(const struct object *object, const char *prefix)
{
    /* The symbol table is read-only, so the loader is given a copy. */
    size_t count = symbol_count(object);
    Elf64_Sym *symbols = allocate(count * sizeof *symbols);
    const char *names = table(object, DT_STRTAB);
    if (!symbols) return;
    append((char *)symbols, table(object, DT_SYMTAB), count * sizeof *symbols);
    for (Elf64_Sym *symbol = symbols; symbol < symbols + count; symbol++)
        if (symbol->st_shndx != SHN_UNDEF && ELF64_ST_VISIBILITY(symbol->st_other) == STV_DEFAULT &&
            after(names + symbol->st_name, prefix))
            symbol->st_other |= STV_PROTECTED;
    entry(object, DT_SYMTAB)->d_un.d_ptr = (uintptr_t)symbols;
}
