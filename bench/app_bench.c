// Two ranks doing what applications do and ping-pong benchmarks do not: the sender writes the data it sends, and the
// receiver reads what it gets. Also one-sided calls on the program's own memory, strided types and large collectives.
// Prints "name size value us" rows, best of three, and the libucp files that were loaded.
// Argument: shm (default) or tcp (fewer rounds). MPI runs with MPI_THREAD_MULTIPLE, as mpi4py and most frameworks ask.
#include <stdlib.h>

#include "app.h"
#include "libraries.h"

enum { MAX = 16 << 20, WINDOW = 16 };
static int me;
static long *out, *in, *exposed;
static MPI_Win win;

static void dialogue(int size, long n) {
    for (long i = 0; i < n; i++) {
        if (me) { MPI_Recv(in, size, MPI_BYTE, 0, 1, W, MPI_STATUS_IGNORE); consume(in, size, i); }
        produce(out, size, i);
        MPI_Send(out, size, MPI_BYTE, !me, 1, W);
        if (!me) { MPI_Recv(in, size, MPI_BYTE, 1, 1, W, MPI_STATUS_IGNORE); consume(in, size, i); }
    }
}

static void swap(int size, long n) {
    for (long i = 0; i < n; i++) {
        produce(out, size, i);
        MPI_Sendrecv(out, size, MPI_BYTE, !me, 2, in, size, MPI_BYTE, !me, 2, W, MPI_STATUS_IGNORE);
        consume(in, size, i);
    }
}

// One way, with a window of messages in flight.
static void feed(int size, long n) {
    MPI_Request requests[WINDOW];
    for (long i = 0; i < n; i += WINDOW) {
        for (int k = 0; k < WINDOW; k++) {
            long *slot = (me ? in : out) + k * (size / 8);
            if (me) MPI_Irecv(slot, size, MPI_BYTE, 0, 3, W, &requests[k]);
            else produce(slot, size, i + k), MPI_Isend(slot, size, MPI_BYTE, 1, 3, W, &requests[k]);
        }
        for (int k = 0; k < WINDOW; k++) {
            MPI_Wait(&requests[k], MPI_STATUS_IGNORE);
            if (me) consume(in + k * (size / 8), size, i + k);
        }
    }
}

// Every other 512 bytes of the buffer, as a face of a grid is.
static void strided(int size, long n) {
    MPI_Datatype face;
    MPI_Type_vector(size / 512, 64, 128, MPI_LONG, &face);
    MPI_Type_commit(&face);
    for (long i = 0; i < n; i++) {
        if (me) MPI_Recv(in, 1, face, 0, 4, W, MPI_STATUS_IGNORE), consume(in, 512, i);
        else produce(out, 512, i), MPI_Send(out, 1, face, 1, 4, W);
    }
    MPI_Type_free(&face);
}

static void put(int size, long n) {
    MPI_Win_lock_all(0, win);
    for (long i = 0; !me && i < n; i++) {
        produce(out, size, i);
        MPI_Put(out, size, MPI_BYTE, 1, 0, size, MPI_BYTE, win);
        MPI_Win_flush(1, win);
    }
    MPI_Win_unlock_all(win);
    MPI_Barrier(W);
    if (me) consume(exposed, size, n - 1);
}

static void get(int size, long n) {
    produce(exposed, size, n);
    MPI_Barrier(W);
    MPI_Win_lock_all(0, win);
    for (long i = 0; !me && i < n; i++) {
        in[0] = -1;
        MPI_Get(in, size, MPI_BYTE, 1, 0, size, MPI_BYTE, win);
        MPI_Win_flush(1, win);
        consume(in, size, n);
    }
    MPI_Win_unlock_all(win);
}

static void allreduce(int size, long n) {
    for (long i = 0; i < n; i++) {
        produce(out, size, i);
        MPI_Allreduce(out, in, size / 8, MPI_LONG, MPI_SUM, W);
        consume(in, size, 2 * i);
    }
}

static void row(const char *name, void (*run)(int, long), int size, long n) {
    double micros = best_of_three(run, size, n);
    if (!me) printf("%-11s %9d %9.3f us\n", name, size, micros);
}

int main(int argc, char **argv) {
    int provided;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
    MPI_Comm_rank(W, &me);
    long scale = argc > 1 && !strcmp(argv[1], "tcp") ? 8 : 1;
    out = calloc(1, 2 * MAX);
    in = calloc(1, 2 * MAX);
    exposed = aligned_alloc(4096, MAX);
    MPI_Win_create(exposed, MAX, 1, MPI_INFO_NULL, W, &win);
    if (!me) print_libraries();
    row("dialogue", dialogue, 8, 32000 / scale);
    row("dialogue", dialogue, 8 << 10, 4000 / scale);
    row("dialogue", dialogue, 64 << 10, 800 / scale);
    row("dialogue", dialogue, 1 << 20, 80);
    row("swap", swap, 8, 32000 / scale);
    row("swap", swap, 16 << 10, 4000 / scale);
    row("swap", swap, 1 << 20, 80);
    row("feed", feed, 64, 256000 / scale);
    row("feed", feed, 4 << 10, 25600 / scale);
    row("feed", feed, 256 << 10, 640);
    row("strided", strided, 64 << 10, 1600 / scale);
    row("strided", strided, MAX, 8);
    row("put", put, 1 << 20, 80);
    row("get", get, 1 << 20, 80);
    row("allreduce", allreduce, 1 << 20, 40);
    fflush(stdout);
    MPI_Win_free(&win);
    MPI_Finalize();
}
