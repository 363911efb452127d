// Everyday hangs, of which the variable HANG chooses one. The last rank is at fault unless a case says otherwise.
// The tests find a line's number by the comment at its end.
#include <string.h>
#include <sys/epoll.h>

#include "watched.h"

enum { LARGE = 1 << 18, STANDING = 8000 };
static int rank, size, is_last, value, in[LARGE];

static void __attribute__((noinline)) compute(void) {
    while (!released())
        for (volatile int step = 0; step < 1000000; step++) {}
}

static void __attribute__((noinline)) sum(MPI_Comm communicator) {
    CHECK(MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_SUM, communicator) == MPI_SUCCESS); // the sum
}

// The odd ranks, in reverse, or the even ones. Both halves get the same id.
static MPI_Comm half(void) {
    MPI_Comm half;
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, -rank, &half);
    return half;
}

static void hold_lock_into_barrier(void) {
    MPI_Win window;
    MPI_Win_create(in, 64, sizeof *in, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    if (!is_last) MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
    MPI_Get(&value, 1, MPI_INT, 0, 0, 1, MPI_INT, window);
    MPI_Win_flush(0, window);
    if (is_last) MPI_Barrier(MPI_COMM_WORLD);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_unlock(0, window);
}

// Rank 0 waits for the last to end an access that it never starts.
static void wait_at_window(void) {
    MPI_Win window;
    MPI_Group world, last;
    MPI_Win_create(in, 64, sizeof *in, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Comm_group(MPI_COMM_WORLD, &world);
    MPI_Group_incl(world, 1, (int[]){size - 1}, &last);
    if (rank != 0) compute();
    MPI_Win_post(last, 0, window);
    MPI_Win_wait(window);
}

static int is(const char *name) { return strcmp(getenv("HANG"), name) == 0; }

int main(void) {
    rank = start();
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    is_last = rank == size - 1;
    if (is("skip")) {
        if (!is_last) sum(MPI_COMM_WORLD);
    } else if (is("nonblocking")) {
        MPI_Request request = MPI_REQUEST_NULL;
        if (!is_last) MPI_Iallreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE); // the wait
    } else if (is("receive")) {
        if (is_last) MPI_Recv(&value, 1, MPI_INT, 0, 4, MPI_COMM_WORLD, MPI_STATUS_IGNORE); // the receive
        sum(MPI_COMM_WORLD);
    } else if (is("mismatch")) {
        if (is_last) MPI_Barrier(MPI_COMM_WORLD);
        sum(MPI_COMM_WORLD);
    } else if (is("communicator")) {
        MPI_Comm copy;
        MPI_Comm_dup(MPI_COMM_WORLD, &copy);
        sum(is_last ? copy : MPI_COMM_WORLD);
    } else if (is("roots")) {
        MPI_Bcast(in, LARGE, MPI_INT, rank, MPI_COMM_WORLD);
    } else if (is("halves")) {
        // Ranks 1 and 3 receive from each other, while the even ones compute.
        MPI_Comm ours = half();
        if (rank % 2) MPI_Recv(&value, 1, MPI_INT, rank / 2, 5, ours, MPI_STATUS_IGNORE);
        compute();
    } else if (is("probe")) {
        MPI_Probe((rank + 1) % size, 4, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    } else if (is("lock")) {
        hold_lock_into_barrier();
    } else if (is("window")) {
        wait_at_window();
    } else if (is("spin")) {
        if (is_last) compute(); // the loop
        sum(MPI_COMM_WORLD);
    } else if (is("sleep")) {
        // The call returns only if it is interrupted.
        struct epoll_event event;
        if (is_last) CHECK(epoll_wait(epoll_create1(0), &event, 1, -1) > 0); // the sleep
        sum(MPI_COMM_WORLD);
    } else if (is("flood")) {
        // Rank 0 sends more than the last one has room for, until that is released and receives it.
        if (is_last) compute();
        for (int i = 0; i < 4000; i++) {
            if (rank == 0) MPI_Send(in, 256, MPI_INT, size - 1, 6, MPI_COMM_WORLD);
            if (is_last) MPI_Recv(in, 256, MPI_INT, 0, 6, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        }
    } else {
        // Rank 0 is a server, which waits for anyone, and rank 1 waits for the last. Each holds standing receives of the
        // other kind, and so many that its pool of requests is large.
        CHECK(is("server"));
        static MPI_Request standing[STANDING];
        int sources[] = {MPI_ANY_SOURCE, size - 1};
        if (rank < 2) {
            for (int i = 0; i < STANDING; i++)
                MPI_Irecv(in + i, 1, MPI_INT, sources[1 - rank], 8, MPI_COMM_WORLD, standing + i);
            MPI_Recv(&value, 1, MPI_INT, sources[rank], 7, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        }
        compute();
    }
    CHECK(MPI_Finalize() == MPI_SUCCESS); // the end
    return 0;
}
