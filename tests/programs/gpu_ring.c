// Starts CUDA only after MPI, and passes device buffers round a ring of ranks.
#include "check.h"
#include <mpi.h>
#include <string.h>

#include "gpu/cuda.h"

int main(int argc, char **argv) {
    int me, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &me);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Barrier(MPI_COMM_WORLD);
    start_cuda();
    int next = (me + 1) % size, previous = (me + size - 1) % size;
    for (int count = 1; count <= 4 << 20; count *= 8) {
        size_t bytes = count * sizeof(int);
        char *out = on_device(patterned(me, count), bytes), *in = on_device(patterned(-1, count), bytes);
        MPI_Sendrecv(out, count, MPI_INT, next, 0, in, count, MPI_INT, previous, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        CHECK(holds(in, patterned(previous, count), bytes));
    }
    MPI_Finalize();
    if (me == 0) puts("gpu_ring: ok");
}
