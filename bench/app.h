// For programs whose ranks write the data that they send, and read what they receive.
#pragma once
#include <mpi.h>
#include <stdio.h>

#define W MPI_COMM_WORLD

static void produce(long *to, int size, long value) {
    for (int i = 0; i < size / 8; i++) to[i] = value;
}

static void consume(const long *from, int size, long value) {
    long wrong = 0;
    for (int i = 0; i < size / 8; i++) wrong |= from[i] ^ value;
    if (!wrong) return;
    fprintf(stderr, "wrong data at size %d\n", size);
    MPI_Abort(W, 1);
}

// The microseconds for each of `n` steps, at best of three timings.
static double best_of_three(void (*run)(int size, long n), int size, long n) {
    double best = 1e9;
    for (int i = 0; i < 3; i++) {
        MPI_Barrier(W);
        double start = MPI_Wtime();
        run(size, n);
        MPI_Barrier(W);
        double taken = (MPI_Wtime() - start) / n;
        if (taken < best) best = taken;
    }
    return best * 1e6;
}
