// Rank 0 polls the MPI beside other threads, and at the end prints its longest pause. The variable SLEEPERS is the number of
// threads that sleep, and LOOPS that of event loops, which fail if a wait is interrupted.
#include <pthread.h>
#include <sys/epoll.h>
#include <time.h>

#include "watched.h"

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static void *sleeper(void *unused) {
    for (;;) sleep(60);
    return unused;
}

static void *event_loop(void *unused) {
    struct epoll_event event;
    for (int events = epoll_create1(0);;) {
        for (double start = now(); now() - start < 200e-6;) {}
        CHECK(epoll_wait(events, &event, 1, 1) == 0);
    }
    return unused;
}

static void spawn(const char *variable, void *(*work)(void *)) {
    pthread_t thread;
    for (int left = getenv(variable) ? atoi(getenv(variable)) : 0; left > 0; left--)
        CHECK(pthread_create(&thread, NULL, work, NULL) == 0);
}

int main(void) {
    if (start() != 0) {
        while (!released()) sleep(1);
        return finish();
    }
    spawn("SLEEPERS", sleeper);
    spawn("LOOPS", event_loop);
    double longest = 0;
    for (double last = now(); !released();) {
        int found;
        MPI_Iprobe(MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
        double time = now();
        if (time - last > longest) longest = time - last;
        last = time;
    }
    printf("longest pause %f\n", longest);
    return finish();
}
