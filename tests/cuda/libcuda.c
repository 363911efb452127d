// A stand-in for NVIDIA's driver, for tests on machines with no GPU. It is never installed.
//
// It is as unforgiving as the driver's documentation allows. Device addresses fault when the processor touches
// them, a copy happens only once somebody waits for it, and a freed address comes back at once.
//
// STAND_IN_GPU lists what its GPU has for RDMA devices, among `dma-buf`, `peer-memory`, `ordering` and `flush`.
// STAND_IN_GPUS says how many it has, up to 8. Number N is on the PCI bus 0xN4.
// A GPU copies a chunk only if it has been given access to it, except with cuMemcpyPeerAsync.
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { OK, INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, DEINITIALIZED, NO_DEVICE = 100, INVALID_DEVICE, INVALID_CONTEXT = 201 };
enum { MAP_FAILED_ = 205, INVALID_HANDLE = 400, ILLEGAL_ADDRESS = 700, DESTROYED = 709, REGISTERED = 712, UNREGISTERED };
enum { NOT_READY = 600, NOT_SUPPORTED = 801, SYNC_MEMOPS = 0x80, GRANULE = 2 << 20 };
enum { DESCRIPTOR = 1, FABRIC = 8 };
enum { ON_DEVICE = 1, ON_HOST_NODE = 3 };
enum { PAGE = 4096, RELAXED = 2, POISON = 0xdb };
static const size_t DEVICE_SIZE = (size_t)16 << 30;

typedef struct {
    uint64_t id;  // 0 once destroyed
    unsigned flags;
    int gpu;
} context_t;

// What cuMemCreate makes. Each mapping of it holds a reference.
typedef struct {
    int fd, references, gpu;
    size_t len;
    uint64_t id, handle_types;
    bool is_imported, is_for_rdma, is_on_host;
} block_t;

typedef enum { DEVICE, POOLED, RESERVED, MAPPED, IMPORTED, MANAGED, PINNED, REGISTERED_HOST } kind_t;
typedef struct range {
    struct range *next;
    kind_t kind;
    char *start, *bytes;  // its address, and where the processor finds its contents
    size_t len;
    context_t *context;
    uint64_t id;
    int fd, opens;
    ino_t file;
    bool is_synchronous;
    unsigned access;  // a bit for each GPU that may reach a mapped range
    block_t *block;  // a mapped range lies over its reservation, and comes before it in the list
} range_t;

typedef struct work {
    struct work *next;
    char *to, *from, *snapshot;  // a fill has no source
    size_t len;
    int writer, reader;  // the GPU that reaches each
} work_t;

typedef struct {
    context_t *context;
    work_t *first;
} stream_t;

typedef struct {
    int pid, fd;
    ino_t file;
    size_t len;
    ino_t pid_namespace;
    char unused[32];
} handle_t;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pid_t started_in;
static bool is_shut_down;
static char *device;
static range_t *ranges;
static context_t primaries[8];
static stream_t default_stream;
static uint64_t last_id;
static long copies_left = -1, waiting, blocks, queries, waits;
static bool has_unflushed_writes;
static __thread context_t *contexts[16];
static __thread int depth, capture_mode;

static void unlock(int *unused) { (void)unused, pthread_mutex_unlock(&lock); }
#define LOCKED __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&lock)
#define STARTED                             \
    LOCKED;                                 \
    if (is_shut_down) return DEINITIALIZED; \
    if (started_in != getpid()) return NOT_INITIALIZED
#define IN_CONTEXT                       \
    STARTED;                             \
    if (!depth) return INVALID_CONTEXT;  \
    context_t *context = contexts[depth - 1]; \
    if (!context->id) return DESTROYED

static range_t *range_at(const char *address) {
    range_t *range = ranges;
    while (range && (size_t)(address - range->start) >= range->len) range = range->next;
    return range;
}

static range_t *overlapping(const char *start, size_t len) {
    range_t *range = ranges;
    while (range && (range->start >= start + len || start >= range->start + range->len)) range = range->next;
    return range;
}

static range_t *add(kind_t kind, char *start, char *bytes, size_t len, context_t *context) {
    range_t *range = malloc(sizeof *range);
    *range = (range_t){ranges, kind, start, bytes, len, context, ++last_id, .fd = -1};
    return ranges = range;
}

static bool has(const char *feature) {
    const char *features = getenv("STAND_IN_GPU");
    return strstr(features ? features : "dma-buf peer-memory ordering flush", feature);
}

static bool is_gpu(int number) { return number >= 0 && number < atoi(getenv("STAND_IN_GPUS") ?: "1"); }

static ino_t pid_namespace(void) {
    struct stat file;
    return stat("/proc/self/ns/pid", &file) ? 0 : file.st_ino;
}

static void let_go(block_t *block) {
    if (!--block->references) close(block->fd), free(block), blocks--;
}

static void discard(range_t *range) {
    range_t **link = &ranges;
    while (*link != range) link = &(*link)->next;
    *link = range->next;
    if (range->block) mmap(range->bytes, range->len, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0), let_go(range->block);
    else if (range->kind != REGISTERED_HOST) munmap(range->bytes, range->len);
    if (range->fd >= 0) close(range->fd);
    free(range);
}

static char *lowest_free(size_t len, size_t alignment) {
    char *start = device;
    for (range_t *taken;; start = taken->start + taken->len) {
        start += -(uintptr_t)start % alignment;
        if (!(taken = overlapping(start, len))) return len <= DEVICE_SIZE && start + len <= device + DEVICE_SIZE ? start : NULL;
    }
}

// Maps a file, and gives it the lowest device address that is free.
static range_t *map_device(kind_t kind, int fd, size_t len, context_t *context) {
    char *start = lowest_free(len, PAGE);
    if (!start) return NULL;
    struct stat file;
    char *bytes = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (bytes == MAP_FAILED || fstat(fd, &file)) return NULL;
    range_t *range = add(kind, start, bytes, len, context);
    range->fd = fd, range->file = file.st_ino;
    return range;
}

// The next of the mappings, side by side in one reservation, that hold the bytes before `end`.
static range_t *following(range_t *range, char *end) {
    range_t *next = range->start + range->len < end ? range_at(range->start + range->len) : NULL;
    return next && range->block && next->block && next->id == range->id ? next : NULL;
}

// Null if the bytes are a device's that it does not have, if `gpu` has no access to them, or if they are only partly pinned.
static char *contents(char *address, size_t len, int gpu) {
    range_t *range = range_at(address);
    if (!range) return (size_t)(address - device) < DEVICE_SIZE ? NULL : address;
    for (range_t *last = range; last && last->kind != RESERVED && (!last->block || last->access >> gpu & 1); last = following(last, address + len))
        if (address + len <= last->start + last->len) return range->bytes + (address - range->start);
    return NULL;
}

static int finish(stream_t *stream) {
    int result = OK;
    for (work_t *work; (work = stream->first); free(work->snapshot), free(work), waiting--) {
        stream->first = work->next;
        char *to = contents(work->to, work->len, work->writer);
        char *from = work->snapshot ? work->snapshot : work->from ? contents(work->from, work->len, work->reader) : NULL;
        if (!to || (work->from && !from) || copies_left == 0) result = ILLEGAL_ADDRESS;
        else if (from && has_unflushed_writes && (size_t)(work->from - device) < DEVICE_SIZE) memset(to, POISON, work->len);
        else if (from) memcpy(to, from, work->len);
        else memset(to, 0, work->len);
        copies_left -= copies_left > 0;
    }
    return result;
}

static int enqueue(stream_t *stream, char *to, int writer, char *from, int reader, size_t len) {
    if (!len) return OK;
    if (!contents(to, len, writer) || (from && !contents(from, len, reader))) return INVALID_VALUE;
    work_t **last = &stream->first, *work = malloc(sizeof *work);
    *work = (work_t){.to = to, .from = from, .len = len, .writer = writer, .reader = reader};
    while (*last) last = &(*last)->next;
    *last = work, waiting++;
    range_t *target = range_at(to);
    if (!target) return finish(stream);
    // The driver stages pageable memory before it returns. It may write pinned memory at any time from now on.
    if (from && !range_at(from)) work->snapshot = memcpy(malloc(len), from, len);
    if (target->kind >= PINNED && stream->first == work) memset(to, POISON, len);
    return OK;
}

int cuInit(unsigned flags) {
    LOCKED;
    if (flags) return INVALID_VALUE;
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (visible && !*visible) return NO_DEVICE;
    if (started_in) return started_in == getpid() ? OK : NOT_INITIALIZED;
    device = mmap(NULL, DEVICE_SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (device == MAP_FAILED) return OUT_OF_MEMORY;
    started_in = getpid();
    return OK;
}

int cuGetErrorString(int code, const char **text) {
    *text = code == OUT_OF_MEMORY ? "out of memory" : code == NO_DEVICE ? "no device" : "the stand-in refuses";
    return OK;
}

int cuDeviceGet(int *found, int ordinal) {
    STARTED;
    *found = ordinal;
    return is_gpu(ordinal) ? OK : INVALID_DEVICE;
}

int cuDevicePrimaryCtxRetain(context_t **context, int of) {
    STARTED;
    if (!is_gpu(of)) return INVALID_DEVICE;
    if (!primaries[of].id) primaries[of] = (context_t){++last_id, primaries[of].flags, of};
    return *context = &primaries[of], OK;
}

int cuDevicePrimaryCtxRelease_v2(int of) {
    STARTED;
    return !is_gpu(of) ? INVALID_DEVICE : primaries[of].id ? OK : INVALID_CONTEXT;
}

int cuDevicePrimaryCtxGetState(int of, unsigned *flags, int *is_active) {
    STARTED;
    if (!is_gpu(of)) return INVALID_DEVICE;
    return *flags = 0, *is_active = primaries[of].id != 0, OK;
}

int cuCtxPushCurrent_v2(context_t *context) {
    STARTED;
    if (!context) return INVALID_CONTEXT;
    if (!context->id) abort();
    contexts[depth++] = context;
    return OK;
}

int cuCtxPopCurrent_v2(context_t **context) {
    STARTED;
    if (!depth) return INVALID_CONTEXT;
    *context = contexts[--depth];
    return OK;
}

int cuCtxCreate_v2(context_t **context, unsigned flags, int on) {
    STARTED;
    if (flags || !is_gpu(on)) return INVALID_VALUE;
    contexts[depth++] = *context = malloc(sizeof **context);
    **context = (context_t){++last_id, 0, on};
    return OK;
}

int cuCtxDestroy_v2(context_t *context) {
    STARTED;
    for (range_t *range = ranges, *next; range; range = next) {
        next = range->next;
        if (range->context == context) discard(range);
    }
    depth -= depth && contexts[depth - 1] == context;
    context->id = 0;
    return OK;
}

int cuCtxGetCurrent(context_t **context) {
    STARTED;
    *context = depth ? contexts[depth - 1] : NULL;
    return OK;
}

int cuCtxGetId(context_t *context, uint64_t *id) {
    STARTED;
    // A destroyed context's handle points to freed memory.
    if (!context->id) abort();
    *id = context->id;
    return OK;
}

int cuCtxGetDevice(int *found) {
    IN_CONTEXT;
    return *found = context->gpu, OK;
}

int cuCtxGetFlags(unsigned *flags) {
    IN_CONTEXT;
    return *flags = context->flags, OK;
}

// It does nothing for a copy that has begun.
int cuCtxSetFlags(unsigned flags) {
    IN_CONTEXT;
    if (getenv("STAND_IN_REFUSES_FLAGS")) return NOT_SUPPORTED;
    return context->flags = flags, OK;
}

int cuThreadExchangeStreamCaptureMode(int *mode) {
    int old = capture_mode;
    capture_mode = *mode, *mode = old;
    return OK;
}

static int describe(unsigned count, const int *attributes, void **answers, char *address) {
    range_t *found = range_at(address), range = found ? *found : (range_t){0};
    // For memory that is mapped by hand, the range and the id are the reservation's. A peer's is on the peer's device.
    range_t *whole = range.block ? found->next : &range;
    while (whole->id != range.id || whole->block) whole = whole->next;
    block_t block = range.block ? *range.block : (block_t){.id = range.id};
    if (range.kind == RESERVED) found = NULL, range = (range_t){0};
    for (unsigned i = 0; i < count; i++) {
        switch (attributes[i]) {
            case 1: *(context_t **)answers[i] = range.context; break;
            case 2: *(unsigned *)answers[i] = !found ? 0 : range.kind >= PINNED || block.is_on_host ? 1 : 2; break;
            case 6: *(unsigned *)answers[i] = range.is_synchronous; break;
            case 7: *(uint64_t *)answers[i] = range.id; break;
            case 8: *(unsigned *)answers[i] = found && range.kind == MANAGED; break;
            case 9: *(int *)answers[i] = !found ? -2 : range.context ? range.context->gpu : block.is_on_host ? -1 : block.gpu; break;
            case 11: *(char **)answers[i] = whole->start; break;
            case 12: *(size_t *)answers[i] = whole->len; break;
            case 14: *(uint64_t *)answers[i] = block.handle_types; break;
            case 18: *(size_t *)answers[i] = range.len; break;
            case 19: *(char **)answers[i] = range.start; break;
            case 20: *(uint64_t *)answers[i] = block.id; break;
            default: return INVALID_VALUE;
        }
    }
    return OK;
}

// The attributes of a mapping are not among those documented for this call.
int cuPointerGetAttributes(unsigned count, const int *attributes, void **answers, char *address) {
    STARTED;
    for (unsigned i = 0; i < count; i++)
        if (attributes[i] >= 18) return INVALID_VALUE;
    return describe(count, attributes, answers, address);
}

// Unlike that call, it fails for an address that has no memory.
int cuPointerGetAttribute(void *answer, int attribute, char *address) {
    STARTED;
    range_t *range = range_at(address);
    return range && range->kind != RESERVED ? describe(1, &attribute, &answer, address) : INVALID_VALUE;
}

int cuPointerSetAttribute(const unsigned *value, int attribute, char *address) {
    STARTED;
    range_t *range = range_at(address);
    if (!range || attribute != 6) return INVALID_VALUE;
    if (range->kind == MAPPED) return NOT_SUPPORTED;
    range->is_synchronous = *value;
    return finish(&default_stream);
}

static int allocate(kind_t kind, char **start, size_t len, context_t *context) {
    if (!len) return INVALID_VALUE;
    if (len > DEVICE_SIZE) return OUT_OF_MEMORY;
    range_t *range = NULL;
    if (kind <= POOLED) {
        int fd = memfd_create("stand-in", MFD_CLOEXEC);
        if (fd < 0 || ftruncate(fd, len) || !(range = map_device(kind, fd, len, context))) return close(fd), OUT_OF_MEMORY;
    } else {
        char *bytes = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (bytes == MAP_FAILED) return OUT_OF_MEMORY;
        range = add(kind, bytes, bytes, len, context);
    }
    memset(range->bytes, POISON, len < PAGE ? len : PAGE);
    *start = range->start;
    return OK;
}

static int release(char *start, kind_t first, kind_t last) {
    range_t *range = range_at(start);
    if (!range || range->start != start || range->kind < first || range->kind > last) return INVALID_VALUE;
    if (--range->opens <= 0) discard(range);
    return OK;
}

int cuMemAlloc_v2(char **start, size_t len) {
    IN_CONTEXT;
    return allocate(DEVICE, start, len, context);
}

// Such memory belongs to no context, and has no handle.
int cuMemAllocAsync(char **start, size_t len, stream_t *stream) {
    IN_CONTEXT;
    return stream ? INVALID_VALUE : allocate(POOLED, start, len, NULL);
}

// Memory that is mapped by hand belongs to no context either.
int cuMemAddressReserve(char **start, size_t len, size_t alignment, char *wanted, uint64_t flags) {
    STARTED;
    if (!len || len % GRANULE || alignment || wanted || flags) return INVALID_VALUE;
    if (!(*start = lowest_free(len, GRANULE))) return OUT_OF_MEMORY;
    return add(RESERVED, *start, mmap(NULL, len, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0), len, NULL), OK;
}

int cuMemAddressFree(char *start, size_t len) {
    STARTED;
    range_t *range = overlapping(start, len);
    return range && range->kind == RESERVED && range->len == len ? release(start, RESERVED, RESERVED) : INVALID_VALUE;
}

static int make_block(block_t **block, int fd, block_t shape) {
    struct stat file;
    if (fd < 0 || fstat(fd, &file)) return INVALID_VALUE;
    shape.fd = fd, shape.len = file.st_size, shape.references = 1, shape.id = ++last_id, blocks++;
    return *(*block = malloc(sizeof shape)) = shape, OK;
}

int cuMemCreate(block_t **block, size_t len, const unsigned *properties, uint64_t flags) {
    STARTED;
    if (!len || len % GRANULE || properties[0] != 1 || (properties[2] != ON_DEVICE && properties[2] != ON_HOST_NODE) || flags) return INVALID_VALUE;
    if (properties[2] == ON_DEVICE && !is_gpu(properties[3])) return INVALID_DEVICE;
    int fd = memfd_create("stand-in", MFD_CLOEXEC);
    if (fd < 0 || ftruncate(fd, len)) return OUT_OF_MEMORY;
    block_t shape = {.gpu = properties[3], .handle_types = properties[1], .is_for_rdma = properties[6] >> 8 & 1};
    return shape.is_on_host = properties[2] == ON_HOST_NODE, make_block(block, fd, shape);
}

int cuMemRelease(block_t *block) {
    STARTED;
    return let_go(block), OK;
}

int cuMemRetainAllocationHandle(block_t **block, char *address) {
    STARTED;
    range_t *range = range_at(address);
    if (!range || !range->block) return INVALID_VALUE;
    return (*block = range->block)->references++, OK;
}

int cuMemMap(char *start, size_t len, size_t offset, block_t *block, uint64_t flags) {
    STARTED;
    range_t *range = overlapping(start, len);
    if (!range || range->kind != RESERVED || start < range->start || start + len > range->start + range->len) return INVALID_VALUE;
    if ((uintptr_t)start % GRANULE || len != block->len || offset || flags) return INVALID_VALUE;
    char *bytes = mmap(range->bytes + (start - range->start), len, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, block->fd, 0);
    if (bytes == MAP_FAILED) return OUT_OF_MEMORY;
    range_t *mapped = add(MAPPED, start, bytes, len, NULL);
    return mapped->id = range->id, mapped->block = block, block->references++, OK;
}

int cuMemUnmap(char *start, size_t len) {
    STARTED;
    range_t *range = range_at(start);
    return range && range->len == len ? release(start, MAPPED, MAPPED) : INVALID_VALUE;
}

int cuMemSetAccess(char *start, size_t len, const int *access, size_t count) {
    STARTED;
    range_t *range = range_at(start);
    if (!range || !range->block || range->start != start || range->len != len) return INVALID_VALUE;
    if (count != 1 || access[0] != 1 || !is_gpu(access[1]) || access[2] != 3) return INVALID_VALUE;
    if (range->block->is_imported && getenv("STAND_IN_REFUSES_IPC")) return INVALID_DEVICE;
    return range->access |= 1u << access[1], OK;
}

// A descriptor means nothing in another process unless it is passed there.
int cuMemExportToShareableHandle(void *shareable, block_t *block, int type, uint64_t flags) {
    STARTED;
    if (flags || (type != DESCRIPTOR && type != FABRIC) || !(block->handle_types & type)) return INVALID_VALUE;
    if (type == FABRIC) return *(handle_t *)shareable = (handle_t){.pid = getpid(), .fd = block->fd}, OK;
    return (*(int *)shareable = fcntl(block->fd, F_DUPFD_CLOEXEC, 0)) < 0 ? OUT_OF_MEMORY : OK;
}

int cuMemImportFromShareableHandle(block_t **block, handle_t *shareable, int type) {
    STARTED;
    char path[64];
    if (type == DESCRIPTOR) snprintf(path, sizeof path, "/proc/self/fd/%d", (int)(uintptr_t)shareable);
    else if (type == FABRIC) snprintf(path, sizeof path, "/proc/%d/fd/%d", shareable->pid, shareable->fd);
    else return INVALID_VALUE;
    return make_block(block, open(path, O_RDWR | O_CLOEXEC), (block_t){.is_imported = true, .gpu = 1});
}

int cuMemAllocManaged(char **start, size_t len, unsigned flags) {
    IN_CONTEXT;
    return flags == 1 ? allocate(MANAGED, start, len, context) : INVALID_VALUE;
}

int cuMemFree_v2(char *start) {
    IN_CONTEXT;
    finish(&default_stream);
    return release(start, DEVICE, POOLED) ? release(start, MANAGED, MANAGED) : OK;
}

int cuMemHostAlloc(char **start, size_t len, unsigned flags) {
    IN_CONTEXT;
    return flags > 1 ? INVALID_VALUE : allocate(PINNED, start, len, context);
}

int cuMemFreeHost(char *start) {
    IN_CONTEXT;
    return release(start, PINNED, PINNED);
}

int cuMemHostRegister_v2(char *start, size_t len, unsigned flags) {
    IN_CONTEXT;
    if (overlapping(start, len)) return REGISTERED;
    if (flags > 1 || !len || msync(start - (uintptr_t)start % PAGE, len, MS_ASYNC)) return INVALID_VALUE;
    return add(REGISTERED_HOST, start, start, len, context), OK;
}

int cuMemHostUnregister(char *start) {
    IN_CONTEXT;
    // By now the driver would have been copying to pages that are no longer the program's.
    if (msync(start - (uintptr_t)start % PAGE, 1, MS_ASYNC)) abort();
    return release(start, REGISTERED_HOST, REGISTERED_HOST) ? UNREGISTERED : OK;
}

// A stream that blocks would wait for the application's kernels.
int cuStreamCreate(stream_t **stream, unsigned flags) {
    IN_CONTEXT;
    if (flags != 1) return INVALID_VALUE;
    *(*stream = malloc(sizeof **stream)) = (stream_t){context, NULL};
    return OK;
}

#define ON_OWN_STREAM \
    IN_CONTEXT;       \
    if (!stream || stream->context != context) return INVALID_HANDLE

int cuStreamDestroy_v2(stream_t *stream) {
    ON_OWN_STREAM;
    finish(stream), free(stream);
    return OK;
}

int cuStreamIsCapturing(stream_t *stream, int *status) {
    IN_CONTEXT;
    return *status = 0, stream ? OK : INVALID_HANDLE;
}

static int query_default_stream(void) {
    IN_CONTEXT;
    return default_stream.first ? NOT_READY : OK;
}

// A stream's copies end only once it has been asked about them a few times, and not always as many.
int cuStreamQuery(stream_t *stream) {
    if (stream == (stream_t *)1) return query_default_stream();
    ON_OWN_STREAM;
    return stream->first && ++queries % 5 ? NOT_READY : finish(stream);
}

static int finish_default_stream(void) {
    IN_CONTEXT;
    return finish(&default_stream);
}

int cuStreamSynchronize(stream_t *stream) {
    if (stream == (stream_t *)1) return finish_default_stream();
    ON_OWN_STREAM;
    waits += stream->first != NULL;
    // Another thread might be capturing a graph.
    return capture_mode == RELAXED ? finish(stream) : INVALID_VALUE;
}

int cuCtxSynchronize(void) { return finish_default_stream(); }

int cuMemcpyAsync(char *to, char *from, size_t len, stream_t *stream) {
    ON_OWN_STREAM;
    return enqueue(stream, to, context->gpu, from, context->gpu, len);
}

static bool is_device_memory_of(char *address, context_t *context) {
    range_t *range = range_at(address);
    if (context && !context->id) abort();
    return context && range && range->kind <= IMPORTED && (!range->context || range->context == context);
}

int cuMemcpyPeerAsync(char *to, context_t *target, char *from, context_t *source, size_t len, stream_t *stream) {
    ON_OWN_STREAM;
    if (!is_device_memory_of(to, target) || !is_device_memory_of(from, source)) return INVALID_VALUE;
    return enqueue(stream, to, target->gpu, from, source->gpu, len);
}

int cuMemsetD8Async(char *start, unsigned char value, size_t len, stream_t *stream) {
    ON_OWN_STREAM;
    return value ? INVALID_VALUE : enqueue(stream, start, context->gpu, NULL, 0, len);
}

// A copy to a device has only begun when it returns, unless its target or its context has been made synchronous.
int cuMemcpy(char *to, char *from, size_t len) {
    IN_CONTEXT;
    int result = enqueue(&default_stream, to, context->gpu, from, context->gpu, len);
    range_t *target = range_at(to);
    bool is_waited_for = !target || target->kind > IMPORTED || target->is_synchronous || context->flags & SYNC_MEMOPS;
    return result || !is_waited_for ? result : finish(&default_stream);
}

int cuIpcGetMemHandle(handle_t *handle, char *start) {
    IN_CONTEXT;
    range_t *range = range_at(start);
    if (!range || range->kind != DEVICE || range->start != start) return INVALID_VALUE;
    *handle = (handle_t){getpid(), range->fd, range->file, range->len, pid_namespace(), {0}};
    return range->context == context ? OK : INVALID_CONTEXT;
}

int cuIpcOpenMemHandle_v2(char **start, handle_t handle, unsigned flags) {
    IN_CONTEXT;
    if (flags != 1) return INVALID_VALUE;
    // The pid may be anyone's in another namespace.
    if (handle.pid_namespace != pid_namespace()) abort();
    if (handle.pid == getpid()) return INVALID_CONTEXT;
    if (getenv("STAND_IN_REFUSES_IPC")) return MAP_FAILED_;
    range_t *range = ranges;
    while (range && !(range->kind == IMPORTED && range->file == handle.file)) range = range->next;
    if (range && range->context != context) return MAP_FAILED_;
    if (!range) {
        char path[64];
        struct stat file;
        snprintf(path, sizeof path, "/proc/%d/fd/%d", handle.pid, handle.fd);
        int fd = open(path, O_RDWR | O_CLOEXEC);
        bool is_it = fd >= 0 && !fstat(fd, &file) && file.st_ino == handle.file;
        if (!is_it || !(range = map_device(IMPORTED, fd, handle.len, context))) return close(fd), INVALID_HANDLE;
    }
    range->opens++, *start = range->start;
    return OK;
}

int cuIpcCloseMemHandle(char *start) {
    IN_CONTEXT;
    return release(start, IMPORTED, IMPORTED);
}

int cuDeviceGetAttribute(int *value, int attribute, int of) {
    STARTED;
    switch (attribute) {
        case 33: *value = 16 * of + 4; break;
        case 34: case 50: *value = 0; break;
        case 116: *value = has("peer-memory"); break;
        case 117: *value = has("flush"); break;
        case 118: *value = has("ordering") ? 100 : 0; break;
        case 124: *value = has("dma-buf"); break;
        default: return INVALID_VALUE;
    }
    return is_gpu(of) ? OK : INVALID_DEVICE;
}

// The pages of an allocation, or chunks that were made for RDMA devices. Nothing else may be pinned.
static bool is_pinnable(char *start, size_t len) {
    range_t *range = range_at(start);
    if (!range || !len || (uintptr_t)start % PAGE || len % PAGE) return false;
    if (range->kind == DEVICE) return start + len < range->start + range->len + PAGE;
    for (; range && range->block && range->block->is_for_rdma; range = following(range, start + len))
        if (start + len <= range->start + range->len) return true;
    return false;
}

// The file says which pages it stands for.
int cuMemGetHandleForAddressRange(int *fd, char *start, size_t len, int type, uint64_t flags) {
    IN_CONTEXT;
    if (!has("dma-buf")) return NOT_SUPPORTED;
    if (type != 1 || flags || !is_pinnable(start, len)) return INVALID_VALUE;
    if ((*fd = memfd_create("dma-buf", MFD_CLOEXEC)) < 0) return OUT_OF_MEMORY;
    return write(*fd, (size_t[]){(size_t)start, len}, 2 * sizeof len) > 0 ? OK : OUT_OF_MEMORY;
}

int cuFlushGPUDirectRDMAWrites(int target, int scope) {
    IN_CONTEXT;
    if (!has("flush")) return NOT_SUPPORTED;
    if (target || (scope != 100 && scope != 200)) return INVALID_VALUE;
    return has_unflushed_writes = false, OK;
}

// What only the stand-in has.

// For the stand-in for libibverbs: a mapping of the memory that is at these addresses now, which outlives a free.
char *stand_in_pin(char *start, size_t len) {
    LOCKED;
    if (!is_pinnable(start, len)) return NULL;
    char *view = mmap(NULL, len, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), *end = start + len;
    for (range_t *range = range_at(start); range; range = following(range, end)) {
        char *from = range->start > start ? range->start : start, *to = following(range, end) ? range->start + range->len : end;
        int fd = range->block ? range->block->fd : range->fd;
        if (mmap(view + (from - start), to - from, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, from - range->start) == MAP_FAILED) abort();
    }
    return view;
}

// An RDMA device has written. Unless the GPU orders such writes, its memory reads wrongly until they are flushed.
void stand_in_written(void) {
    LOCKED;
    has_unflushed_writes = !has("ordering");
}

// How often a thread has waited for a copy on a stream other than the default one.
long stand_in_waits(void) {
    LOCKED;
    return waits;
}

// The handles of chunks that this process holds, itself or by a mapping.
long stand_in_blocks(void) {
    LOCKED;
    return blocks;
}

// Every copy after the next `count` fails, as after a kernel's fault. With -1, none does.
void stand_in_fail_after(long count) {
    LOCKED;
    copies_left = count;
}

// The copies that have been started, and that nobody has waited for.
long stand_in_waiting(void) {
    LOCKED;
    return waiting;
}

// Every call fails from now on, as while the process exits.
void stand_in_shut_down(void) {
    LOCKED;
    is_shut_down = true;
}
