// The program's heap is its own.
#include "harness.h"

#include <sys/mman.h>

// Trimming the heap would give the pages of a free block back to the kernel, at a cost that grows with the heap.
OWN_CASE(the_end_of_a_burst_leaves_the_heap_alone) {
    enum { RECEIVES = 20000, HOLE = 100 << 10, HOLES = 64 };
    static void *receives[RECEIVES];
    static char *blocks[2 * HOLES];
    uintptr_t page = sysconf(_SC_PAGESIZE), middles[HOLES];
    int word = 0, resident = 0;
    connect_pair();
    for (int i = 0; i < RECEIVES; i++) receives[i] = ucp_tag_recv_nbx(b.worker, &word, sizeof word, 1, EXACT, &plain);
    for (int i = 0; i < RECEIVES - 1; i++) DONE(ucp_tag_send_nbx(a.ep, &i, sizeof i, 1, &plain));
    for (int i = 0; i < 2 * HOLES; i++) blocks[i] = filled(i, HOLE);
    for (int i = 0; i < HOLES; i++) {
        middles[i] = ((uintptr_t)blocks[2 * i] + HOLE / 2) / page * page;
        free(blocks[2 * i]);
    }
    DONE(ucp_tag_send_nbx(a.ep, "last", sizeof word, 1, &plain));
    for (int i = 0; i < RECEIVES; i++) DONE(receives[i]);
    // Long enough for the worker to tidy up many times.
    for (int i = 0; i < 20000; i++) {
        if (i % 200 == 0) usleep(2000);
        progress();
    }
    for (int i = 0; i < HOLES; i++) {
        unsigned char state = 0;
        resident += mincore((void *)middles[i], page, &state) == 0 && state & 1;
    }
    CHECK(resident > HOLES / 2);
}
