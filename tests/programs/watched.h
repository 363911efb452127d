// What the programs share that tools look at while they run.
#include <mpi.h>
#include <unistd.h>

#include "check.h"

// Returns the rank. Each rank says "rank R is pid P" once all have got here.
static inline int greet(void) {
    int rank;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Barrier(MPI_COMM_WORLD);
    printf("rank %d is pid %d\n", rank, (int)getpid());
    fflush(stdout);
    return rank;
}

// Starts MPI, and greets.
static inline int start(void) {
    MPI_Init(NULL, NULL);
    return greet();
}

// The test makes this file, in the working directory, when it has seen enough.
static inline int released(void) { return access("go", F_OK) == 0; }

static inline int finish(void) {
    MPI_Barrier(MPI_COMM_WORLD);
    return MPI_Finalize();
}
