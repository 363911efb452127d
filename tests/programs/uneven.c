// Takes steps until it is released. The variable SLOW says what is slow in each:
//   last   the last rank          turns  each rank in turn          link   whatever carries a large message each way
#include <string.h>

#include "watched.h"

enum { LARGE = 1 << 20, STEPS_IN_A_TURN = 4 };

static void compute(double seconds) {
    for (double start = MPI_Wtime(); MPI_Wtime() - start < seconds;) {}
}

int main(void) {
    static char message[LARGE];
    const char *slow = getenv("SLOW");
    int rank = start(), size;
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    for (int step = 0, done = 0; !done; step++) {
        if (strcmp(slow, "link") == 0) {
            if (rank == step % 2) MPI_Send(message, LARGE, MPI_CHAR, 1 - rank, 0, MPI_COMM_WORLD);
            else MPI_Recv(message, LARGE, MPI_CHAR, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        } else if (rank == (strcmp(slow, "last") == 0 ? size - 1 : step / STEPS_IN_A_TURN % size)) {
            compute(0.1);
        }
        if (rank == 0) done = released();
        MPI_Allreduce(MPI_IN_PLACE, &done, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
    }
    return finish();
}
