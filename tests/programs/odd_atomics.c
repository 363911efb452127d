// Atomics on types that UCP has none for: a double, a short and a char.
#include "check.h"
#include <mpi.h>
#include <stddef.h>

// The arrays leave room for an MPI that reads 8 bytes of any operand.
struct cells {
    double real;
    short small[4];
    signed char flag[8];
};

int main(int argc, char **argv) {
    struct cells shared = {0}, step = {1.5, {1}, {1}}, zero = {0}, old;
    int me, size;
    MPI_Win window;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &me);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    // A message, so that there is a connection to look at whoever serves the window.
    MPI_Barrier(MPI_COMM_WORLD);

    MPI_Win_create(&shared, sizeof shared, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_fence(0, window);
    MPI_Fetch_and_op(&step.real, &old.real, MPI_DOUBLE, 0, offsetof(struct cells, real), MPI_SUM, window);
    MPI_Fetch_and_op(step.small, old.small, MPI_SHORT, 0, offsetof(struct cells, small), MPI_SUM, window);
    MPI_Compare_and_swap(step.flag, zero.flag, old.flag, MPI_SIGNED_CHAR, 0, offsetof(struct cells, flag), window);
    MPI_Win_fence(0, window);
    CHECK(me != 0 || (shared.real == 1.5 * size && shared.small[0] == size && shared.flag[0] == 1));

    MPI_Win_free(&window);
    MPI_Finalize();
    if (me == 0) puts("odd_atomics: ok");
}
