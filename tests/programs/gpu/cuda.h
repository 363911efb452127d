// As much of CUDA as the tests' programs need. The driver is loaded at its first use, as CUDA's runtime does it.
#include <dlfcn.h>

#define CUDA(name, ...) CHECK(((int (*)())dlsym(dlopen("libcuda.so.1", RTLD_LAZY), #name))(__VA_ARGS__) == 0)

static inline void start_cuda(void) {
    void *context;
    CUDA(cuInit, 0);
    CUDA(cuDevicePrimaryCtxRetain, &context, 0);
    CUDA(cuCtxPushCurrent_v2, context);
}

static inline char *on_device(const void *bytes, size_t size) {
    char *memory;
    CUDA(cuMemAlloc_v2, &memory, size);
    CUDA(cuMemcpy, memory, bytes, size);
    return memory;
}

static inline int holds(const char *memory, const void *bytes, size_t size) {
    char *copy = malloc(size);
    CUDA(cuMemcpy, copy, memory, size);
    int is_same = memcmp(copy, bytes, size) == 0;
    free(copy);
    return is_same;
}
