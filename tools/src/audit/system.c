/* System calls and strings. A C library of the audit library's own would be a second one in every process. */
#include "audit.h"
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

char **arguments, **environment;

/* The loader runs this before it calls anything else here. */
__attribute__((constructor)) static void remember_start(int count, char **given_arguments, char **given_environment)
{
    (void)count;
    arguments = given_arguments, environment = given_environment;
}

long system_call(long number, long a, long b, long c, long d, long e, long f)
{
#if defined(__x86_64__)
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9) : "rcx", "r11", "memory");
    return number;
#elif defined(__aarch64__)
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b, x2 __asm__("x2") = c;
    register long x3 __asm__("x3") = d, x4 __asm__("x4") = e, x5 __asm__("x5") = f;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5) : "memory");
    return x0;
#else
#error "rucx supports x86-64 and AArch64"
#endif
}

void *allocate(size_t size)
{
    long address = system_call(SYS_mmap, 0, (long)size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return address < 0 ? NULL : (void *)address;
}

uintptr_t auxiliary(uintptr_t type)
{
    char **end = environment;
    while (*end) end++;
    for (const Elf64_auxv_t *item = (const Elf64_auxv_t *)(end + 1); item->a_type != AT_NULL; item++)
        if (item->a_type == type) return item->a_un.a_val;
    return 0;
}

char **variable_entry(const char *name_and_equals)
{
    for (char **item = environment; *item; item++)
        if (after(*item, name_and_equals)) return item;
    return NULL;
}

const char *variable(const char *name_and_equals)
{
    char **item = variable_entry(name_and_equals);
    return item ? *item + length(name_and_equals) : "";
}

size_t length(const char *text)
{
    size_t count = 0;
    while (text[count]) count++;
    return count;
}

const char *after(const char *text, const char *prefix)
{
    while (*prefix)
        if (*text++ != *prefix++) return NULL;
    return text;
}

bool equal(const char *a, const char *b) { return (a = after(a, b)) && !*a; }

const char *find(const char *start, size_t size, const char *word)
{
    for (size_t needed = length(word); size >= needed; start++, size--)
        if (*start == *word && after(start, word)) return start;
    return NULL;
}

const char *file_name(const char *path)
{
    const char *name = path + length(path);
    while (name > path && name[-1] != '/') name--;
    return name;
}

char *append(char *to, const void *from, size_t size)
{
    for (const char *byte = from; size--;) *to++ = *byte++;
    return to;
}

void tell(const char *subject, const char *predicate)
{
    const char *words[] = {"rucx: ", subject, " ", predicate, "\n"};
    struct iovec pieces[COUNT(words)];
    for (size_t i = 0; i < COUNT(words); i++) pieces[i] = (struct iovec){(void *)words[i], length(words[i])};
    system_call(SYS_writev, STDERR_FILENO, (long)pieces, COUNT(pieces), 0, 0, 0);
}
