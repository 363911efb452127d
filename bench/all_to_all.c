// Every rank sends to every other. Prints the seconds of the first exchange, which connects them, and of ten more.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { SHARE = 256, LATER = 10 };

int main(int argc, char **argv) {
    int me, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &me);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    int *out = malloc(sizeof(int) * SHARE * ranks), *in = malloc(sizeof(int) * SHARE * ranks);
    double start = MPI_Wtime(), first = 0;
    for (int round = 0; round <= LATER; round++) {
        for (int i = 0; i < SHARE * ranks; i++) out[i] = round + me * ranks * SHARE + i;
        MPI_Alltoall(out, SHARE, MPI_INT, in, SHARE, MPI_INT, MPI_COMM_WORLD);
        for (int i = 0; i < SHARE * ranks; i++)
            if (in[i] != round + (i / SHARE * ranks + me) * SHARE + i % SHARE) MPI_Abort(MPI_COMM_WORLD, 1);
        if (!round) first = MPI_Wtime() - start;
    }
    MPI_Barrier(MPI_COMM_WORLD);
    if (!me) printf("first %d %f us\nlater %d %f us\n", ranks, first * 1e6, ranks, (MPI_Wtime() - start - first) / LATER * 1e6);
    fflush(stdout);
    MPI_Finalize();
}
