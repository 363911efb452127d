// Ranks that each talk to several others at once. Prints "name ranks value us", and the libucp files that were loaded.
// Arguments: neighbours or fan_in; then shm, or tcp for fewer steps.
#include "app.h"
#include "libraries.h"

enum { NEIGHBOURS = 6, FACE = 4 << 10, SENDERS = 8, WINDOW = 64, STANDING = 16 };
enum { DATA_TAG, GO_TAG, STANDING_TAG };
static int me, ranks;

// A step is an exchange of faces with the ranks 1, 2 and 4 places away on either side: a twisted torus.
static void neighbours(int size, long n) {
    static const int distances[NEIGHBOURS] = {1, -1, 2, -2, 4, -4};
    static long out[NEIGHBOURS][FACE / 8], in[NEIGHBOURS][FACE / 8];
    int peers[NEIGHBOURS];
    MPI_Request requests[2 * NEIGHBOURS];
    for (int k = 0; k < NEIGHBOURS; k++) peers[k] = (me + ranks + distances[k]) % ranks;
    for (long i = 0; i < n; i++) {
        for (int k = 0; k < NEIGHBOURS; k++) MPI_Irecv(in[k], size, MPI_BYTE, peers[k], DATA_TAG, W, &requests[k]);
        for (int k = 0; k < NEIGHBOURS; k++) {
            produce(out[k], size, i * ranks + me);
            MPI_Isend(out[k], size, MPI_BYTE, peers[k], DATA_TAG, W, &requests[NEIGHBOURS + k]);
        }
        MPI_Waitall(2 * NEIGHBOURS, requests, MPI_STATUSES_IGNORE);
        for (int k = 0; k < NEIGHBOURS; k++) consume(in[k], size, i * ranks + peers[k]);
    }
}

// Sends a word at a time to rank 0, and is never more than two windows ahead of it.
static void feed(int size, long count) {
    long word = me;
    for (int k = 0; k < STANDING; k++) MPI_Send(&word, size, MPI_BYTE, 0, STANDING_TAG + k, W);
    for (long i = 0; i < count + 2 * WINDOW; i++) {
        if (i >= 2 * WINDOW && i % WINDOW == 0) MPI_Recv(NULL, 0, MPI_BYTE, 0, GO_TAG, W, MPI_STATUS_IGNORE);
        produce(&word, size, i * ranks + me);
        if (i < count) MPI_Send(&word, size, MPI_BYTE, 0, DATA_TAG, W);
    }
}

// Takes a word from each sender in turn. Their first messages wait, unexpected, until all the others have been taken.
static void drain(int size, long count) {
    long word;
    for (long i = 0; i < count; i++)
        for (int from = 1; from <= SENDERS; from++) {
            MPI_Recv(&word, size, MPI_BYTE, from, DATA_TAG, W, MPI_STATUS_IGNORE);
            consume(&word, size, i * ranks + from);
            if (i % WINDOW == WINDOW - 1) MPI_Send(NULL, 0, MPI_BYTE, from, GO_TAG, W);
        }
    for (int k = 0; k < SENDERS * STANDING; k++) {
        MPI_Recv(&word, size, MPI_BYTE, 1 + k % SENDERS, STANDING_TAG + k / SENDERS, W, MPI_STATUS_IGNORE);
        consume(&word, size, 1 + k % SENDERS);
    }
}

// A step is one message.
static void fan_in(int size, long n) {
    (me ? feed : drain)(size, n / SENDERS);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(W, &me);
    MPI_Comm_size(W, &ranks);
    int is_fan_in = argc == 3 && !strcmp(argv[1], "fan_in");
    if (argc != 3 || (is_fan_in ? ranks != SENDERS + 1 : strcmp(argv[1], "neighbours") || ranks <= 8)) {
        if (!me) fprintf(stderr, "usage: many_ranks neighbours|fan_in shm|tcp, on over 8 ranks or on 9\n");
        MPI_Abort(W, 2);
    }
    long scale = strcmp(argv[2], "tcp") ? 1 : 8;
    double micros = is_fan_in ? best_of_three(fan_in, sizeof(long), 800 / scale * WINDOW * SENDERS)
                              : best_of_three(neighbours, FACE, 1600 / scale);
    if (!me) printf("%s %d %f us\n", argv[1], ranks, micros);
    if (!me) print_libraries();
    fflush(stdout);
    MPI_Finalize();
}
