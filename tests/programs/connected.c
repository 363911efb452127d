// Exchanges a message with every rank, and then sleeps outside the library until it is released.
#include "watched.h"

int main(void) {
    int rank, size;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Request requests[2 * size];
    for (int other = 0; other < size; other++) {
        MPI_Irecv(NULL, 0, MPI_INT, other, 0, MPI_COMM_WORLD, &requests[2 * other]);
        MPI_Isend(NULL, 0, MPI_INT, other, 0, MPI_COMM_WORLD, &requests[2 * other + 1]);
    }
    for (int i = 0; i < 2 * size; i++) MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
    greet();
    while (!released()) sleep(1);
    return finish();
}
