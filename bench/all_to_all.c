// Every rank sends to every other. Prints the time of the first exchange, which connects them, and of each later one.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "libraries.h"

enum { SHARE = 256, LATER = 10 };

// The ranks share a host, and so this clock.
static double micros(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

int main(int argc, char **argv) {
    int me, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &me);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    int *out = malloc(sizeof(int) * SHARE * ranks), *in = malloc(sizeof(int) * SHARE * ranks);
    double start = micros(), first = 0;
    for (int round = 0; round <= LATER; round++) {
        for (int i = 0; i < SHARE * ranks; i++) out[i] = round + me * ranks * SHARE + i;
        MPI_Alltoall(out, SHARE, MPI_INT, in, SHARE, MPI_INT, MPI_COMM_WORLD);
        for (int i = 0; i < SHARE * ranks; i++)
            if (in[i] != round + (i / SHARE * ranks + me) * SHARE + i % SHARE) MPI_Abort(MPI_COMM_WORLD, 1);
        if (!round) first = micros();
    }
    // From the earliest rank's start to the latest's end: a rank that starts late finds the others' work done.
    double mine[3] = {-start, first, micros()}, all[3];
    MPI_Reduce(mine, all, 3, MPI_DOUBLE, MPI_MAX, 0, MPI_COMM_WORLD);
    if (!me) printf("first %d %f us\nlater %d %f us\n", ranks, all[1] + all[0], ranks, (all[2] - all[1]) / LATER);
    if (!me) print_libraries();
    fflush(stdout);
    MPI_Finalize();
}
