// Two processes use every function of rucx/gmem.h.
#define _GNU_SOURCE
#include <rucx/gmem.h>
#include <semaphore.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../check.h"

#define OK(call)                                                   \
    do {                                                           \
        ucs_status_t status = (call);                              \
        if (status != UCS_OK) fputs(rucx_gmem_last_error(), stderr); \
        CHECK(status == UCS_OK);                                   \
    } while (0)
#define FAILS(call, status, words) CHECK((call) == (status) && strstr(rucx_gmem_last_error(), words))
#define INVALID(call, words) FAILS(call, UCS_ERR_INVALID_PARAM, words)

enum { PATIENCE_MS = 50000, GRANULE = 2 << 20, PIECES = 3, INTS = 50000, EXIT_STATUS = 42 };
static const char SECRET[] = "only these two know";

static rucx_gmem_group *group;
static uint32_t rank, other;
static void *value;
static size_t length;

// Whether the last value taken was `expected`, which it frees.
static int was(const char *expected) {
    int is_equal = expected ? value && length == strlen(expected) && !strcmp(value, expected) : !value;
    free(value);
    return is_equal;
}

static void meet(const char *url) {
    struct {
        rucx_gmem_group_params known;
        uint64_t future;
    } newer = {{.url = url, .size = 2, .rank = rank, .timeout_ms = PATIENCE_MS}, 1};
    rucx_gmem_group_params *params = &newer.known;
    INVALID(rucx_gmem_group_connect(params, &group), "struct_size is 0");
    params->struct_size = sizeof newer;
    INVALID(rucx_gmem_group_connect(params, &group), "a field that this version of rucx lacks");
    newer.future = 0;
    params->flags = 64;
    INVALID(rucx_gmem_group_connect(params, &group), "flags 0x40 are unknown");
    params->flags = RUCX_GMEM_GROUP_RANK_GIVEN | RUCX_GMEM_GROUP_STANDALONE_STORE;
    FAILS(rucx_gmem_group_connect(params, &group), UCS_ERR_REJECTED, "same secret");
    params->secret = SECRET;
    params->secret_length = sizeof SECRET;
    INVALID(rucx_gmem_group_connect(params, NULL), "is NULL");
    OK(rucx_gmem_group_connect(params, &group));
    CHECK(rucx_gmem_group_rank(group) == rank && rucx_gmem_group_size(group) == 2);
}

static void collectives(void) {
    uint32_t all[2], number;
    INVALID(rucx_gmem_barrier(NULL), "the group is NULL");
    INVALID(rucx_gmem_allgather(group, &rank, sizeof rank, all, sizeof rank), "the output has 4 bytes");
    OK(rucx_gmem_subgroup_barrier(group, "backwards", 2, other));
    OK(rucx_gmem_subgroup_allgather(group, "backwards", 2, other, &rank, sizeof rank, all, sizeof all));
    CHECK(all[0] == 1 && all[1] == 0);
    OK(rucx_gmem_number_allocate(group, 2, &number));
    OK(rucx_gmem_allgather(group, &number, sizeof number, all, sizeof all));
    CHECK(all[rank] == number && all[other] == 1 - number);
    OK(rucx_gmem_number_release(group, number));
}

static void store(void) {
    const char *keys[] = {"zero", "one"}, *key = keys[rank];
    rucx_gmem_watch *watch;
    int64_t sum;
    OK(rucx_gmem_store_watch(group, keys[other], &watch));
    OK(rucx_gmem_barrier(group));
    OK(rucx_gmem_store_set(group, key, "1", 1));
    OK(rucx_gmem_store_append(group, key, "0", 1, &length));
    OK(rucx_gmem_store_add(group, key, -3, &sum));
    CHECK(length == 2 && sum == 7);
    OK(rucx_gmem_store_compare_swap(group, key, "7", 1, "", 0, &value, &length));
    CHECK(was("7"));
    OK(rucx_gmem_store_get(group, key, PATIENCE_MS, &value, &length));
    CHECK(was(""));
    OK(rucx_gmem_store_remove(group, key));
    FAILS(rucx_gmem_store_remove(group, key), UCS_ERR_NO_ELEM, "has no value");
    FAILS(rucx_gmem_store_get(group, key, 1, &value, &length), UCS_ERR_TIMED_OUT, "nobody set");
    OK(rucx_gmem_store_peek(group, key, &value, &length));
    CHECK(was(NULL));
    const char *history[] = {"1", "10", "7", "", NULL};
    for (size_t i = 0; i < sizeof history / sizeof *history; i++) {
        OK(rucx_gmem_watch_next_value(watch, PATIENCE_MS, &value, &length));
        CHECK(was(history[i]));
    }
    INVALID(rucx_gmem_watch_next_rank(watch, 1, &other), "is on a key");
    INVALID(rucx_gmem_store_set(group, key, "", SIZE_MAX), "too great");
    rucx_gmem_watch_destroy(watch);
}

// Whether the other rank's part was mapped.
static int segment(void) {
    rucx_gmem_segment *segment;
    uint32_t reach;
    INVALID(rucx_gmem_segment_create(group, 1, 2, 1024, &segment), "no kind of memory");
    OK(rucx_gmem_segment_create(group, 1, RUCX_GMEM_HOST, 1024, &segment));
    size_t stride = rucx_gmem_segment_stride(segment) / sizeof(uint32_t);
    uint32_t *base = rucx_gmem_segment_base(segment), *theirs = base + other * stride, mark = rank + 1;
    OK(rucx_gmem_segment_can_reach(segment, other, &reach));
    int is_mapped = (reach & RUCX_GMEM_REACH_LOAD_STORE) != 0;
    CHECK(rucx_gmem_segment_pointer(segment, other) == (is_mapped ? theirs : NULL));
    if (is_mapped) theirs[0] = mark;
    OK(rucx_gmem_segment_copy(segment, theirs + 1, &mark, sizeof mark, RUCX_GMEM_AUTO));
    OK(rucx_gmem_barrier(group));
    CHECK(base[rank * stride] == (is_mapped ? other + 1 : 0) && base[rank * stride + 1] == other + 1);

    const void *context;
    OK(rucx_gmem_segment_set_extra_context(segment, "extra", 6));
    OK(rucx_gmem_segment_extra_context(segment, &context, &length));
    CHECK(length == 6 && !strcmp(context, "extra"));
    rucx_gmem_segment_destroy(segment);
    return is_mapped;
}

static rucx_gmem_pool *pool(void) {
    rucx_gmem_pool_params params = {.struct_size = sizeof params, .host_share = 1024, .host_stride = 3 * GRANULE};
    rucx_gmem_pool *pool;
    if (rank == 0) {
        params.flags = RUCX_GMEM_POOL_HOST_FD;
        params.host_fd = -1;
        FAILS(rucx_gmem_pool_create(group, 0, &params, &pool), UCS_ERR_IO_ERROR, "host_fd");
        params.host_fd = memfd_create("share", 0);
        CHECK(ftruncate(params.host_fd, GRANULE) == 0);
    }
    OK(rucx_gmem_pool_create(group, 0, &params, &pool));
    CHECK(rank != 0 || close(params.host_fd) == 0);
    OK(rucx_gmem_pool_join(pool));
    OK(rucx_gmem_barrier(group));

    int *theirs = rucx_gmem_pool_ptr(pool, RUCX_GMEM_HOST, other), *out = patterned(rank, PIECES * INTS);
    uint32_t owner, reach;
    CHECK(!rucx_gmem_pool_ptr(pool, RUCX_GMEM_HOST, 2) && !rucx_gmem_pool_ptr(pool, RUCX_GMEM_DEVICE, 0));
    OK(rucx_gmem_pool_owner(pool, (char *)theirs + 2 * GRANULE, &owner));
    OK(rucx_gmem_pool_share(pool, RUCX_GMEM_HOST, other, &length));
    OK(rucx_gmem_pool_can_reach(pool, other, &reach));
    CHECK(owner == other && length == GRANULE && rucx_gmem_pool_stride(pool, RUCX_GMEM_HOST) == 3 * GRANULE);
    CHECK(reach & RUCX_GMEM_REACH_MESSAGES);

    void *to[PIECES], *from[PIECES];
    size_t lengths[PIECES], total = PIECES * INTS * sizeof *out;
    for (int i = 0; i < PIECES; i++) to[i] = theirs + i * INTS, from[i] = out + i * INTS, lengths[i] = total / PIECES;
    OK(rucx_gmem_pool_register(pool, out, total));
    OK(rucx_gmem_pool_copy_batch(pool, to, from, lengths, PIECES, RUCX_GMEM_H2GH, RUCX_GMEM_COPY_ASYNC));
    OK(rucx_gmem_pool_wait(pool));
    OK(rucx_gmem_pool_unregister(pool, out));
    OK(rucx_gmem_pool_copy(pool, theirs + PIECES * INTS, theirs, total, RUCX_GMEM_G2G, 0));
    memset(out, 0, total);
    OK(rucx_gmem_pool_copy(pool, out, theirs + PIECES * INTS, total, RUCX_GMEM_G2H, RUCX_GMEM_COPY_ASYNC));
    OK(rucx_gmem_pool_wait(pool));
    OK(rucx_gmem_barrier(group));
    const int *own = rucx_gmem_pool_local(pool, RUCX_GMEM_HOST);
    for (size_t i = 0; i < PIECES * INTS; i++) CHECK(out[i] == pattern(rank, i) && own[i] == pattern(other, i));

    INVALID(rucx_gmem_pool_copy(pool, theirs, out, 8, 10, 0), "10 is no direction");
    INVALID(rucx_gmem_pool_copy(pool, theirs, out, 8, RUCX_GMEM_H2G, 2), "flags 0x2");
    INVALID(rucx_gmem_pool_copy(pool, theirs, out, 8, RUCX_GMEM_L2G, 0), "is host memory");
    INVALID(rucx_gmem_pool_copy_batch(pool, to, from, lengths, 0, RUCX_GMEM_H2G, 0), "empty");
    INVALID(rucx_gmem_pool_copy_batch(pool, to, NULL, lengths, 1, RUCX_GMEM_H2G, 0), "is NULL");
    if (rank == 1) OK(rucx_gmem_pool_leave(pool));
    OK(rucx_gmem_barrier(group));
    FAILS(rucx_gmem_pool_copy(pool, theirs, out, 8, RUCX_GMEM_H2G, 0), UCS_ERR_NOT_CONNECTED, "pool 0");
    free(out);
    return pool;
}

static void on_exit_called(void *heard, uint32_t caller, int status) {
    CHECK(caller == 0 && status == EXIT_STATUS && sem_post(heard) == 0);
}

int main(void) {
    rucx_gmem_server *server;
    static sem_t heard;
    OK(rucx_gmem_server_start("tcp://127.0.0.1:0", SECRET, sizeof SECRET, &server));
    pid_t child = fork();
    CHECK(child >= 0 && sem_init(&heard, 0, 0) == 0);
    rank = child == 0, other = 1 - rank;
    meet(rucx_gmem_server_url(server));
    collectives();
    store();
    int is_mapped = segment();
    rucx_gmem_pool_destroy(pool());

    OK(rucx_gmem_on_exit(group, on_exit_called, &heard));
    if (rank == 0) OK(rucx_gmem_exit(group, EXIT_STATUS));
    CHECK(sem_wait(&heard) == 0);
    if (rank == 0) {
        rucx_gmem_watch *lost;
        uint32_t gone;
        int status;
        OK(rucx_gmem_store_watch_lost_ranks(group, &lost));
        OK(rucx_gmem_watch_next_rank(lost, PATIENCE_MS, &gone));
        CHECK(gone == 1 && waitpid(child, &status, 0) == child && status == 0);
        rucx_gmem_watch_destroy(lost);
        printf("everything: ok, mapped %d\n", is_mapped);
    }
    rucx_gmem_group_destroy(group);
    rucx_gmem_server_stop(server);
}
