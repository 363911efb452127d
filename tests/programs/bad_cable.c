// `bad_cable NEAR FAR PERCENT MILLISECONDS` joins two new network devices by a cable that loses so many of its frames,
// at random, and delays the rest. It stands in for netem, which not every kernel has. It prints `ready`, and on SIGTERM
// how many frames it has passed and how many it has lost.
#define _GNU_SOURCE
#include "check.h"
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <poll.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

// With no offloads asked for, the kernel cuts frames to the device's usual size.
enum { FRAME = 1536, IN_FLIGHT = 4096 };

static struct frame {
    int to;
    ssize_t len;
    int64_t due;
    char bytes[FRAME];
} frames[IN_FLIGHT];
static volatile sig_atomic_t is_ending;

static void end(int unused) { is_ending = 1; }

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

static int make_device(const char *name) {
    struct ifreq request = {.ifr_flags = IFF_TAP | IFF_NO_PI};
    snprintf(request.ifr_name, sizeof request.ifr_name, "%s", name);
    int fd = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    CHECK(fd >= 0 && ioctl(fd, TUNSETIFF, &request) == 0);
    return fd;
}

int main(int argc, char **argv) {
    CHECK(argc == 5);
    struct pollfd ends[2] = {{make_device(argv[1]), POLLIN}, {make_device(argv[2]), POLLIN}};
    long percent = atol(argv[3]), delay = atol(argv[4]) * 1000000, taken = 0, passed = 0, lost = 0;
    signal(SIGTERM, end);
    puts("ready"), fflush(stdout);
    while (!is_ending) {
        for (int from = 0; from < 2; from++) {
            for (struct frame *frame; taken - passed < IN_FLIGHT;) {
                frame = &frames[taken % IN_FLIGHT];
                if ((frame->len = read(ends[from].fd, frame->bytes, FRAME)) <= 0) break;
                frame->to = ends[!from].fd, frame->due = nanoseconds() + delay;
                random() % 100 < percent ? lost++ : taken++;
            }
        }
        int64_t wait = 100000000;
        for (; passed < taken; passed++) {
            struct frame *frame = &frames[passed % IN_FLIGHT];
            int64_t left = frame->due - nanoseconds();
            if (left > 0) {
                wait = left < wait ? left : wait;
                break;
            }
            // A device that is still down takes nothing.
            if (write(frame->to, frame->bytes, frame->len) < 0) continue;
        }
        ppoll(ends, taken - passed < IN_FLIGHT ? 2 : 0, &(struct timespec){0, wait}, NULL);
    }
    printf("%ld %ld\n", passed, lost);
}
