// Two processes copy between their device shares. Each one's own share doubles as its private device memory.
#define _GNU_SOURCE
#include <rucx/gmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define OK(call)                                                        \
    do {                                                                \
        if ((call) != UCS_OK) {                                         \
            fprintf(stderr, "%s: %s\n", #call, rucx_gmem_last_error()); \
            exit(1);                                                    \
        }                                                               \
    } while (0)

enum { LEN = 70001 };
static char out[LEN], in[LEN];

int main(void) {
    pid_t child = fork();
    uint32_t rank = child == 0, reach;
    rucx_gmem_group_params meeting = {.struct_size = sizeof meeting, .url = "tcp://127.0.0.1:7700", .size = 2,
                                      .rank = rank, .flags = RUCX_GMEM_GROUP_RANK_GIVEN, .timeout_ms = 50000};
    rucx_gmem_pool_params shape = {.struct_size = sizeof shape, .device_share = 4 * LEN};
    rucx_gmem_group *group;
    rucx_gmem_pool *pool;
    OK(rucx_gmem_group_connect(&meeting, &group));
    OK(rucx_gmem_pool_create(group, 0, &shape, &pool));
    OK(rucx_gmem_pool_join(pool));
    OK(rucx_gmem_barrier(group));

    char *ours = rucx_gmem_pool_ptr(pool, RUCX_GMEM_DEVICE, rank), *local = rucx_gmem_pool_local(pool, RUCX_GMEM_DEVICE);
    char *theirs = rucx_gmem_pool_ptr(pool, RUCX_GMEM_DEVICE, 1 - rank);
    for (int i = 0; i < LEN; i++) out[i] = (char)(i % 101 + rank);
    OK(rucx_gmem_pool_copy(pool, ours, out, LEN, RUCX_GMEM_H2G, 0));
    OK(rucx_gmem_pool_copy(pool, theirs + LEN, local, LEN, RUCX_GMEM_L2G, 0));
    OK(rucx_gmem_pool_copy(pool, local + 2 * LEN, theirs + LEN, LEN, RUCX_GMEM_G2L, RUCX_GMEM_COPY_ASYNC));
    OK(rucx_gmem_pool_wait(pool));
    OK(rucx_gmem_pool_copy(pool, theirs + 3 * LEN, ours + 2 * LEN, LEN, RUCX_GMEM_G2G, 0));
    OK(rucx_gmem_pool_copy(pool, in, theirs + 3 * LEN, LEN, RUCX_GMEM_G2H, 0));
    OK(rucx_gmem_pool_can_reach(pool, 1 - rank, &reach));
    OK(rucx_gmem_barrier(group));
    rucx_gmem_pool_destroy(pool);

    int status = 0;
    if (memcmp(in, out, LEN) || (child && (waitpid(child, &status, 0) != child || status))) return 1;
    if (child) printf("device: ok, mapped %d\n", !!(reach & RUCX_GMEM_REACH_LOAD_STORE));
    return 0;
}
