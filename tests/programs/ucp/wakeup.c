// Sleeping until there is progress to make.
#include "harness.h"

#include <poll.h>
#include <pthread.h>
#include <sys/epoll.h>

static void connect_for_sleep(void) {
    a.context_params.features = b.context_params.features = UCP_FEATURE_WAKEUP;
    connect_pair();
    exchange(&a, &b, 8);
    settle();
}

static void arm(void) {
    ucs_status_t status;
    while ((status = ucp_worker_arm(b.worker)) == UCS_ERR_BUSY) ucp_worker_progress(b.worker);
    OK(status);
}

static bool is_readable(int fd, int milliseconds) {
    return poll(&(struct pollfd){fd, POLLIN, 0}, 1, milliseconds) == 1;
}

CASE(an_armed_descriptor_wakes_for_a_message_or_a_signal) {
    connect_for_sleep();
    int fd;
    OK(ucp_worker_get_efd(b.worker, &fd));
    for (int round = 0; round < 10; round++) {
        // A wake-up may be spurious, but they must come to an end.
        do arm();
        while (is_readable(fd, 1) && (ucp_worker_progress(b.worker), true));
        if (round % 2) {
            OK(ucp_worker_signal(b.worker));
            CHECK(is_readable(fd, -1));
            continue;
        }
        void *send = ucp_tag_send_nbx(a.ep, "x", 1, 0, &plain);
        while (!is_readable(fd, 1)) ucp_worker_progress(a.worker);
        DONE(ucp_tag_recv_nbx(b.worker, zeroed(1), 1, 0, 0, &plain));
        DONE(send);
    }
}

CASE(a_signal_before_arming_is_not_lost) {
    connect_for_sleep();
    OK(ucp_worker_signal(b.worker));
    int fd;
    OK(ucp_worker_get_efd(b.worker, &fd));
    CHECK(ucp_worker_arm(b.worker) == UCS_ERR_BUSY || is_readable(fd, 0));
    OK(ucp_worker_signal(b.worker));
    OK(ucp_worker_wait(b.worker));
}

CASE(a_worker_reports_to_the_programs_epoll_set) {
    int set = epoll_create1(0), fd;
    b.worker_params =
        (ucp_worker_params_t){.field_mask = UCP_WORKER_PARAM_FIELD_EVENT_FD | UCP_WORKER_PARAM_FIELD_USER_DATA,
                              .event_fd = set,
                              .user_data = &b};
    connect_for_sleep();
    EXPECT(ucp_worker_get_efd(b.worker, &fd), UCS_ERR_UNSUPPORTED);
    arm();
    OK(ucp_worker_signal(b.worker));
    struct epoll_event event;
    CHECK(epoll_wait(set, &event, 1, -1) == 1 && event.data.ptr == &b);
}

static void sleep_through(peer_t *peer, void *request) {
    CHECK(!UCS_PTR_IS_ERR(request));
    while (request && ucp_request_check_status(request) == UCS_INPROGRESS)
        if (!ucp_worker_progress(peer->worker)) OK(ucp_worker_wait(peer->worker));
    DONE(request);
}

// Both sides only ever sleep, so one lost wake-up stops the case.
static void *converse(void *side) {
    peer_t *peer = side;
    char *bytes = zeroed(LARGE);
    for (int turn = 0; turn < 200; turn++) {
        size_t size = turn < 10 ? sizes[turn / 2] : 8;
        sleep_through(peer, turn % 2 == (peer == &a)
                                ? ucp_tag_send_nbx(peer->ep, bytes, size, turn, &plain)
                                : ucp_tag_recv_nbx(peer->worker, bytes, size, turn, EXACT, &plain));
    }
    return NULL;
}

static void connect_for_two_threads(void) {
    a.worker_params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
    a.worker_params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
    connect_for_sleep();
}

static void play_both_sides(void *play(void *side)) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, play, &a) == 0);
    play(&b);
    CHECK(pthread_join(thread, NULL) == 0);
}

CASE(two_sleepers_converse) {
    connect_for_two_threads();
    play_both_sides(converse);
}

// An event loop that arms once, as UCXX's does. It progresses a worker only while the descriptor is readable.
static struct pollfd descriptors[2];

static void arm_both_once(void) {
    for (int side = 0; side < 2; side++) {
        ucp_worker_h worker = side ? b.worker : a.worker;
        descriptors[side].events = POLLIN;
        OK(ucp_worker_get_efd(worker, &descriptors[side].fd));
        while (ucp_worker_arm(worker) == UCS_ERR_BUSY) ucp_worker_progress(worker);
    }
}

static bool serve_descriptors(int milliseconds) {
    if (poll(descriptors, 2, milliseconds) < 1) return false;
    if (descriptors[0].revents) ucp_worker_progress(a.worker);
    if (descriptors[1].revents) ucp_worker_progress(b.worker);
    return true;
}

// The case runs out of time unless the descriptors fall silent.
static void serve_until_silent(void) {
    while (serve_descriptors(5)) continue;
}

static void serve_through(void *request) {
    CHECK(!UCS_PTR_IS_ERR(request));
    while (request && ucp_request_check_status(request) == UCS_INPROGRESS) serve_descriptors(-1);
    DONE(request);
}

static void exchange_by_descriptors(peer_t *from, peer_t *to, size_t size) {
    char *sent = filled(size, size), *received = zeroed(size);
    void *receive = ucp_tag_recv_nbx(to->worker, received, size, 0, 0, &plain);
    // Whatever posting has stirred up must not be what announces the message.
    serve_until_silent();
    serve_through(ucp_tag_send_nbx(from->ep, sent, size, 0, &plain));
    serve_through(receive);
    CHECK(memcmp(sent, received, size) == 0);
}

OWN_CASE(one_arming_announces_every_later_message) {
    connect_pair();
    arm_both_once();
    EACH_SIZE(size) {
        exchange_by_descriptors(&a, &b, size);
        exchange_by_descriptors(&b, &a, size);
    }
    // This makes each side poll the other's ring, which must stop again.
    for (int round = 0; round < 100; round++) exchange(&a, &b, 8);
    exchange_by_descriptors(&a, &b, 8);
}

// Each side answers after a pause of its own, so that messages race with the worker's arming itself again.
static void *converse_by_descriptor(void *side) {
    peer_t *peer = side;
    unsigned seed = peer == &a;
    for (int turn = 0, word; turn < 1000; turn++) {
        bool is_ours = turn % 2 == (peer == &a);
        if (is_ours) usleep(rand_r(&seed) % 600);
        void *request = is_ours ? ucp_tag_send_nbx(peer->ep, &turn, sizeof turn, turn, &plain)
                                : ucp_tag_recv_nbx(peer->worker, &word, sizeof word, turn, EXACT, &plain);
        while (UCS_PTR_IS_PTR(request) && ucp_request_check_status(request) == UCS_INPROGRESS)
            if (is_readable(descriptors[peer == &b].fd, -1)) ucp_worker_progress(peer->worker);
        DONE(request);
        CHECK(is_ours || word == turn);
    }
    return NULL;
}

OWN_CASE(two_sleepers_converse_on_one_arming) {
    connect_for_two_threads();
    arm_both_once();
    play_both_sides(converse_by_descriptor);
}

OWN_CASE(one_arming_announces_room_and_a_peers_end) {
    enum { MESSAGES = 4000, SIZE = 1000 };
    static void *sends[MESSAGES];
    handle_errors(&a);
    connect_for_sleep();
    arm_both_once();
    char *bytes = zeroed(SIZE);
    for (int i = 0; i < MESSAGES; i++) sends[i] = ucp_tag_send_nbx(a.ep, bytes, SIZE, 0, &plain);
    for (int i = 0; i < MESSAGES; i++) serve_through(ucp_tag_recv_nbx(b.worker, zeroed(SIZE), SIZE, 0, 0, &plain));
    for (int i = 0; i < MESSAGES; i++) serve_through(sends[i]);
    serve_until_silent();
    descriptors[1].fd = -1;
    ucp_worker_destroy(b.worker);
    b.worker = NULL, b.ep = NULL;
    while (!a.failure.calls) serve_descriptors(-1);
}

OWN_CASE(one_arming_announces_a_callback_that_is_due) {
    connect_for_sleep();
    arm_both_once();
    serve_until_silent();
    seen_t seen = {0};
    ucp_request_param_t param = noting_send(&seen);
    param.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    serve_through(ucp_tag_send_nbx(a.ep, "x", 1, 0, &param));
    CHECK(seen.calls == 1);
}

OWN_CASE(progress_leaves_a_signal_for_the_next_arming) {
    connect_for_sleep();
    arm_both_once();
    OK(ucp_worker_signal(b.worker));
    exchange(&a, &b, 8);
    settle();
    CHECK(is_readable(descriptors[1].fd, 0));
    EXPECT(ucp_worker_arm(b.worker), UCS_ERR_BUSY);
    serve_until_silent();
}

// Were the transports armed after each message, the descriptor would fall silent, and the next would cost a wake-up.
OWN_CASE(a_burst_costs_few_wake_ups) {
    enum { MESSAGES = 1000 };
    connect_for_sleep();
    arm_both_once();
    int silences = 0;
    for (int round = 0; round < MESSAGES; round++) {
        exchange(&a, &b, 8);
        while (ucp_worker_progress(b.worker)) continue;
        silences += !is_readable(descriptors[1].fd, 0);
    }
    CHECK(silences < MESSAGES / 10);
}

CASE(waiting_on_memory_returns_once_it_changes) {
    connect_for_sleep();
    window_t window = open_window(allocated(8));
    volatile char *flag = window.bytes;
    *flag = 0;
    DONE(ucp_put_nbx(a.ep, "x", 1, window.at, window.key, &plain));
    UNTIL((ucp_worker_wait_mem(b.worker, window.bytes), *flag == 'x'));
    close_window(window);
}

OWN_CASE(an_earlier_wait_does_not_keep_the_descriptor_readable) {
    connect_for_sleep();
    OK(ucp_worker_signal(a.worker));
    OK(ucp_worker_wait(a.worker));
    arm_both_once();
    seen_t seen = {0};
    ucp_request_param_t param = noting_send(&seen);
    param.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    serve_through(ucp_tag_send_nbx(a.ep, "x", 1, 1, &param));
    serve_until_silent();
    CHECK(seen.calls == 1);
}
