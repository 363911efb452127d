// Rank 1 vanishes without its launcher noticing, and rank 0 then sends to it.
#include "check.h"
#include <mpi.h>
#include <unistd.h>

int main(void) {
    int rank;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 1) CHECK(execlp("sleep", "sleep", "60", NULL) == 0);
    MPI_Ssend(&rank, 1, MPI_INT, 1, 0, MPI_COMM_WORLD);
    CHECK(!"the send has ended the process");
}
