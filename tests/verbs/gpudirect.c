/* The stand-in for libibverbs, with GPUDirect on the stand-in for CUDA. A device has these further words:
 *
 *   dmabuf     It takes dma-bufs. Without this word it answers as a kernel older than 5.12 does.
 *   peermem    The peer-memory module is loaded. Without it, device memory cannot be registered by its address.
 *   bar=N      The GPU lets N MiB be pinned at a time.
 *   full=N     The errno for more than that. The peer-memory module may give EIO or EFAULT, and not ENOMEM.
 *
 * While FAKE_VERBS_FULL is set, no more memory can be registered by its address.
 * A region keeps the memory that was at its addresses when it was made, whatever is there later.
 */
#define _GNU_SOURCE
#pragma redefine_extname ibv_get_device_list plain_get_device_list
#pragma redefine_extname ibv_reg_mr plain_reg_mr
#pragma redefine_extname ibv_dereg_mr plain_dereg_mr
#include <dlfcn.h>
#include <sys/uio.h>

static ssize_t read_and_tell(pid_t, const struct iovec *, unsigned long, const struct iovec *, unsigned long, unsigned long);
#define process_vm_readv read_and_tell
#include "libibverbs.c"
#undef process_vm_readv

enum { VIEWS = 1024, POINTER_MEMORY_TYPE = 2, DEVICE_MEMORY = 2 };

/* This process's regions of device memory. The fabric's lock guards them. */
static struct ibv_mr *views[VIEWS];
static size_t on_bus;

static void *cuda(const char *name) {
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    return driver ? dlsym(driver, name) : NULL;
}

static ssize_t read_and_tell(pid_t pid, const struct iovec *local, unsigned long count, const struct iovec *remote,
                             unsigned long remote_count, unsigned long flags) {
    for (int index = 0; on_bus && index < VIEWS; index++)
        if (views[index] && (size_t)(local->iov_base - views[index]->addr) < views[index]->length)
            ((void (*)(void))cuda("stand_in_written"))();
    return process_vm_readv(pid, local, count, remote, remote_count, flags);
}

static bool is_on_gpu(void *address) {
    int (*ask)(unsigned, const int *, void **, void *) = cuda("cuPointerGetAttributes");
    unsigned kind = 0;
    return ask && !ask(1, &(int){POINTER_MEMORY_TYPE}, &(void *){&kind}, address) && kind == DEVICE_MEMORY;
}

static struct ibv_mr *pin(struct ibv_pd *pd, const char *way, uint64_t start, size_t len, uint64_t iova, int access) {
    if (access & IBV_ACCESS_RELAXED_ORDERING) die("a GPU's memory was registered with relaxed ordering");
    if (on_bus + len > (size_t)number(of(pd->context), "bar", 1 << 20) << 20) return errno = number(of(pd->context), "full", ENOMEM), NULL;
    char *view = ((char *(*)(uint64_t, size_t))cuda("stand_in_pin"))(start, len);
    if (!view) return errno = EFAULT, NULL;
    struct ibv_mr *mr = ibv_reg_mr_iova2(pd, view, len, (uintptr_t)view, access);
    if (!mr) return munmap(view, len), NULL;
    lock();
    struct region *region = &fabric->mr[mr->lkey % REGIONS];
    region->start = iova, region->shift = (uintptr_t)view - iova, on_bus += len;
    int index = 0;
    while (views[index])
        if (++index == VIEWS) die("too many regions of device memory");
    views[index] = mr;
    unlock();
    return note(pd->context, way, len), mr;
}

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t len, uint64_t iova, int fd, int access) {
    size_t pages[2];
    if (!word(of(pd->context), "dmabuf")) return errno = EPROTONOSUPPORT, NULL;
    if ((offset ^ iova) % getpagesize()) return errno = EINVAL, NULL;
    if (pread(fd, pages, sizeof pages, 0) != sizeof pages) return errno = EBADF, NULL;
    if (!len || offset > pages[1] || len > pages[1] - offset) return errno = EINVAL, NULL;
    return pin(pd, "dma-buf", pages[0] + offset, len, iova, access);
}

struct ibv_mr *reg_mr(struct ibv_pd *pd, void *start, size_t len, int access) __asm__("ibv_reg_mr");
struct ibv_mr *reg_mr(struct ibv_pd *pd, void *start, size_t len, int access) {
    if (getenv("FAKE_VERBS_FULL")) return errno = ENOMEM, NULL;
    if (!is_on_gpu(start)) return ibv_reg_mr(pd, start, len, access);
    if (!word(of(pd->context), "peermem")) die("a GPU's memory was registered with no module for that");
    return pin(pd, "peer-memory", (uintptr_t)start, len, (uintptr_t)start, access);
}

int dereg_mr(struct ibv_mr *mr) __asm__("ibv_dereg_mr");
int dereg_mr(struct ibv_mr *mr) {
    struct ibv_mr was = *mr;
    bool is_view = false;
    lock();
    for (int index = 0; index < VIEWS; index++)
        if (views[index] == mr) views[index] = NULL, on_bus -= mr->length, is_view = true;
    unlock();
    int result = ibv_dereg_mr(mr);
    if (is_view) munmap(was.addr, was.length), note(was.context, "unpin", was.length);
    return result;
}

struct ibv_device **get_device_list(int *count) __asm__("ibv_get_device_list");
struct ibv_device **get_device_list(int *count) {
    struct ibv_device **list = ibv_get_device_list(count);
    if (word(&devices[0], "peermem")) close(open_under(O_WRONLY, "sys.%d/module/nvidia_peermem/version", host));
    return list;
}
