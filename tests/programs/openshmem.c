// OpenSHMEM's puts, gets, atomics and barriers, on the symmetric heap and on static data.
#include "check.h"
#include <shmem.h>

enum { COUNT = 1 << 19, ROUNDS = 200 };
struct symmetric {
    int data[COUNT];
    long counter, owner, flag;
    unsigned bits;
};
static struct symmetric in_static_data;
static int me, size;

static void put_and_get(struct symmetric *shared) {
    int next = (me + 1) % size, previous = (me + size - 1) % size;
    int *out = patterned(me, COUNT + 32), *in = patterned(-1, COUNT);
    for (long count = 2, round = 1; count <= COUNT; count *= 8, round++) {
        // The fence alone must keep the flag behind the data.
        shmem_int_put_nbi(shared->data, out + round, count, next);
        shmem_fence();
        shmem_long_p(&shared->flag, round, next);
        shmem_long_wait_until(&shared->flag, SHMEM_CMP_EQ, round);
        for (int i = 0; i < count; i++) CHECK(shared->data[i] == pattern(previous, i + round));
        shmem_barrier_all();

        shmem_int_get_nbi(in, shared->data, count, next);
        shmem_quiet();
        for (int i = 0; i < count; i++) CHECK(in[i] == out[i + round]);
        CHECK(shmem_int_g(&shared->data[count - 1], next) == out[count - 1 + round]);
        shmem_barrier_all();
    }
    free(out);
    free(in);
}

// Every process, the owner included, works on process 0's words.
static void atomics(struct symmetric *shared) {
    long last = -1;
    for (int i = 0; i < ROUNDS; i++) {
        long seen = shmem_long_atomic_fetch_add(&shared->counter, 1, 0);
        CHECK(seen > last);
        last = seen;
        shmem_long_atomic_add(&shared->counter, 2, 0);
    }
    shmem_uint_atomic_or(&shared->bits, 1u << me, 0);
    long before = shmem_long_atomic_compare_swap(&shared->owner, 0, me + 1, 0);
    shmem_barrier_all();

    long owner = shmem_long_atomic_fetch(&shared->owner, 0);
    CHECK(before == 0 ? owner == me + 1 : before == owner && owner != me + 1);
    CHECK(shmem_long_atomic_fetch(&shared->counter, 0) == 3L * ROUNDS * size);
    CHECK(shmem_uint_atomic_fetch(&shared->bits, 0) == (1u << size) - 1);
    shmem_barrier_all();
    if (me == size - 1) CHECK(shmem_long_atomic_swap(&shared->owner, -7, 0) == owner);
    shmem_barrier_all();
    if (me == 0) CHECK(shared->owner == -7);
}

int main(void) {
    shmem_init();
    me = shmem_my_pe(), size = shmem_n_pes();
    CHECK(size > 1);
    struct symmetric *on_heap = shmem_calloc(1, sizeof *on_heap);
    CHECK(on_heap);
    // Open MPI clears the block after its own barrier, which can wipe out a quicker process's put.
    shmem_barrier_all();
    put_and_get(on_heap);
    atomics(on_heap);
    put_and_get(&in_static_data);
    atomics(&in_static_data);
    shmem_free(on_heap);
    if (me == 0) puts("openshmem: ok"), fflush(stdout);
    shmem_finalize();
}
