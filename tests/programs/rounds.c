// Rounds of messages and of one-sided operations, with every value checked, until it is released.
#include "watched.h"

enum { LONGEST = 100000, BURST = 6 };

int main(void) {
    static const int counts[BURST] = {1, 20, 700, 5000, LONGEST, 1};
    int rank = start(), size, *window;
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    int next = (rank + 1) % size, previous = (rank + size - 1) % size, one = 1, round = 0;
    int *out = patterned(rank, LONGEST + 64), *in = patterned(-1, BURST * LONGEST);
    MPI_Win win;
    MPI_Win_allocate((LONGEST + 1) * sizeof *window, sizeof *window, MPI_INFO_NULL, MPI_COMM_WORLD, &window, &win);
    window[LONGEST] = 0;

    for (int done = 0; !done; round++) {
        // They share a tag, so only their order tells them apart.
        MPI_Request requests[2 * BURST];
        int shift = round % 50, count = counts[round % BURST];
        for (int i = 0; i < BURST; i++) {
            MPI_Irecv(in + i * LONGEST, counts[i], MPI_INT, previous, 0, MPI_COMM_WORLD, &requests[i]);
            MPI_Isend(out + shift + i, counts[i], MPI_INT, next, 0, MPI_COMM_WORLD, &requests[BURST + i]);
        }
        for (int i = 0; i < 2 * BURST; i++) MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
        for (int i = 0; i < BURST; i++)
            for (int at = 0; at < counts[i]; at++) CHECK(in[i * LONGEST + at] == pattern(previous, at + shift + i));

        MPI_Win_fence(0, win);
        MPI_Put(out + shift, count, MPI_INT, next, 0, count, MPI_INT, win);
        MPI_Accumulate(&one, 1, MPI_INT, next, LONGEST, 1, MPI_INT, MPI_SUM, win);
        MPI_Win_fence(0, win);
        for (int at = 0; at < count; at++) CHECK(window[at] == pattern(previous, at + shift));
        CHECK(window[LONGEST] == round + 1);

        if (rank == 0) done = released(), printf("round %d\n", round), fflush(stdout);
        MPI_Bcast(&done, 1, MPI_INT, 0, MPI_COMM_WORLD);
    }
    MPI_Win_free(&win);
    finish();
    if (rank == 0) puts("rounds: ok");
}
