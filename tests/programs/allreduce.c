// Sums numbers over all ranks, in messages of 8 bytes to 2 MiB.
#include "check.h"
#include <mpi.h>

int main(void) {
    int me, ranks;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &me);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (size_t count = 2; count <= 1 << 19; count *= 64) {
        int *mine = patterned(me, count), *sums = patterned(-1, count);
        MPI_Allreduce(mine, sums, count, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        for (size_t i = 0; i < count; i++) {
            for (int rank = 0; rank < ranks; rank++) sums[i] -= pattern(rank, i);
            CHECK(sums[i] == 0);
        }
        free(mine), free(sums);
    }
    MPI_Finalize();
    if (me == 0) puts("allreduce: ok");
}
