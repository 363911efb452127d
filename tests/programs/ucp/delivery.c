// What a success stands for, and who hears of a failure that has no request.
#include "process.h"

#include <dirent.h>
#include <pthread.h>
#include <sys/mman.h>

static const ucp_request_param_t forced = {.op_attr_mask = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL};

static void let_go(ucs_status_ptr_t request) {
    CHECK(!UCS_PTR_IS_ERR(request));
    if (request) ucp_request_free(request);
}

static const ucp_address_t *address_of(peer_t *peer) {
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    OK(ucp_worker_query(peer->worker, &attr));
    return attr.address;
}

static void expect_message(peer_t *peer, ucp_tag_t tag, const char *message, size_t size) {
    char *copy = zeroed(size);
    DONE(ucp_tag_recv_nbx(peer->worker, copy, size, tag, EXACT, &plain));
    CHECK(memcmp(copy, message, size) == 0);
}

OWN_CASE(a_flushing_close_is_done_with_the_buffers) {
    setenv("UCX_LINGER", "0s", 1);
    connect_pair();
    char *message = filled(1, LARGE);
    let_go(ucp_tag_send_nbx(a.ep, message, LARGE, 1, &plain));
    DONE(ucp_ep_close_nbx(a.ep, &plain));
    memset(message, 0, LARGE);
    close_peer(&a);
    expect_message(&b, 1, filled(1, LARGE), LARGE);
}

static ucs_status_t keep(void *kept, const void *header, size_t header_length, void *data, size_t length,
                         const ucp_am_recv_param_t *param) {
    *(void **)kept = data;
    return UCS_INPROGRESS;
}

OWN_CASE(a_flush_frees_the_buffers_of_sends_that_the_peer_has_no_room_for) {
    setenv("UCX_UNEXPECTED_BUDGET", "100K", 1);
    connect_pair();
    void *kept = NULL;
    uint64_t fields = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG;
    OK(ucp_worker_set_am_recv_handler(b.worker, &(ucp_am_handler_param_t){fields, .id = 1, .cb = keep, .arg = &kept}));
    char *message = filled(1, LARGE), *original = filled(1, LARGE), *copy = zeroed(LARGE);
    ucp_request_param_t announced = with_flags(UCP_AM_SEND_FLAG_RNDV), whole = with_flags(UCP_STREAM_RECV_FLAG_WAITALL);
    EACH_SIZE(size) let_go(ucp_tag_send_nbx(a.ep, message, size, 1, &plain));
    let_go(ucp_am_send_nbx(a.ep, 1, NULL, 0, message, LARGE, &announced));
    let_go(ucp_stream_send_nbx(a.ep, message, LARGE, &plain));
    DONE(ucp_worker_flush_nbx(a.worker, &plain));
    memset(message, 0, LARGE);

    EACH_SIZE(size) expect_message(&b, 1, original, size);
    size_t length;
    DONE(ucp_stream_recv_nbx(b.ep, copy, LARGE, &length, &whole));
    CHECK(memcmp(copy, original, LARGE) == 0);
    UNTIL(kept);
    DONE(ucp_am_recv_data_nbx(b.worker, kept, memset(copy, 0, LARGE), LARGE, &plain));
    CHECK(memcmp(copy, original, LARGE) == 0);
}

OWN_CASE(a_worker_that_drops_sends_says_how_much_and_to_whom) {
    char log[] = "/tmp/rucx-test-XXXXXX", said[4096] = "", expected[300];
    int file = mkstemp(log);
    setenv("UCX_LOG_FILE", log, 1);
    setenv("UCX_LINGER", "20ms", 1);
    connect_pair();
    CHECK(unlink(log) == 0);
    exchange(&a, &b, 8);
    let_go(ucp_tag_send_sync_nbx(a.ep, zeroed(LARGE), LARGE, 1, &plain));
    close_peer(&a);
    sprintf(expected, ":%d will never get %zu bytes", getpid(), LARGE);
    CHECK(read(file, said, sizeof said - 1) > 0 && strstr(said, expected));
    EXPECT(finish(ucp_tag_recv_nbx(b.worker, zeroed(LARGE), LARGE, 1, EXACT, &plain)), UCS_ERR_CONNECTION_RESET);
}

static void force_and_exit(bool closes) {
    enum { SENDS = 100, SIZE = 4000 };
    pid_t peer = fork_peer();
    if (!peer) {
        for (int number = 0; number < SENDS; number++)
            CHECK(ucp_tag_send_nbx(a.ep, filled(number, SIZE), SIZE, 1, &forced) == NULL);
        if (closes) let_go(ucp_ep_close_nbx(a.ep, &plain));
        exit(0);
    }
    await_peer(peer);
    for (int number = 0; number < SENDS; number++) expect_message(&a, 1, filled(number, SIZE), SIZE);
}

OWN_CASE(sends_that_were_forced_to_complete_survive_exit) { force_and_exit(false); }

OWN_CASE(those_of_an_endpoint_that_is_still_closing_do_too) { force_and_exit(true); }

OWN_CASE(a_write_that_the_kernel_refuses_fails_its_send) {
    setenv("UCX_TLS", "tcp", 1);
    connect_pair();
    char *unreadable = mmap(NULL, LARGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ucp_request_free(ucp_tag_recv_nbx(b.worker, zeroed(LARGE), LARGE, 1, EXACT, &plain));
    CHECK(UCS_STATUS_IS_ERR(finish(ucp_tag_send_nbx(a.ep, unreadable, LARGE, 1, &plain))));
}

OWN_CASE(a_failure_with_no_request_reaches_its_own_endpoint_and_the_worker) {
    connect_pair();
    ucp_ep_h own = a.ep;
    window_t window = open_window(mapped(zeroed(8), 8));
    connect_to(&a, address_of(&b));
    OK(ucp_mem_unmap(b.context, window.memh));
    const ucp_request_param_t never_at_once = {.op_attr_mask = UCP_OP_ATTR_FLAG_NO_IMM_CMPL};
    char room[8];
    for (int way = 0; way < 5; way++) {
        if (way == 0) CHECK(ucp_get_nbi(own, room, 8, window.at, window.key) == UCS_INPROGRESS);
        if (way == 1) CHECK(ucp_put_nbi(own, room, 8, window.at, window.key) >= UCS_OK);
        if (way >= 2) {
            void *get = ucp_get_nbx(own, room, 8, window.at, window.key, &never_at_once);
            // Time for the service thread to end it, with no progress to say so.
            if (way == 3) usleep(50000);
            if (way == 4) UNTIL(ucp_request_is_completed(get));
            ucp_request_free(get);
        }
        settle();
        DONE(ucp_ep_flush_nbx(a.ep, &plain));
        EXPECT(finish(ucp_ep_flush_nbx(own, &plain)), UCS_ERR_INVALID_PARAM);
        EXPECT(finish(ucp_worker_flush_nbx(a.worker, &plain)), UCS_ERR_INVALID_PARAM);
        DONE(ucp_ep_flush_nbx(own, &plain));
        DONE(ucp_worker_flush_nbx(a.worker, &plain));
    }
}

OWN_CASE(a_send_after_a_fence_carries_what_a_get_has_fetched) {
    connect_pair();
    exchange(&a, &b, 8);
    EACH_SIZE(size) {
        window_t window = open_window(mapped(filled(1, size), size));
        char *buffer = zeroed(size);
        CHECK(ucp_get_nbi(a.ep, buffer, size, window.at, window.key) >= UCS_OK);
        OK(ucp_worker_fence(a.worker));
        let_go(ucp_tag_send_nbx(a.ep, buffer, size, 1, &plain));
        expect_message(&b, 1, window.bytes, size);
        close_window(window);
    }
}

CASE(a_send_that_asks_for_fast_completion_ends_unmatched) {
    enum { SIZE = 200000 };
    const ucp_request_param_t fast = {.op_attr_mask = UCP_OP_ATTR_FLAG_FAST_CMPL};
    connect_pair();
    for (peer_t *to = &b;; to = &a) {
        connect_to(&a, address_of(to));
        DONE(ucp_tag_send_nbx(a.ep, filled(1, SIZE), SIZE, 1, &fast));
        expect_message(to, 1, filled(1, SIZE), SIZE);
        if (to == &a) break;
    }
}

CASE(a_rendezvous_to_an_id_with_no_handler_fails) {
    connect_pair();
    ucp_am_handler_param_t other = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB, .id = 20};
    OK(ucp_worker_set_am_recv_handler(b.worker, &other));
    ucp_request_param_t params = with_flags(UCP_AM_SEND_FLAG_RNDV);
    EXPECT(finish(ucp_am_send_nbx(a.ep, 9, NULL, 0, zeroed(LARGE), LARGE, &params)), UCS_ERR_INVALID_PARAM);
}

OWN_CASE(one_end_of_a_pair_reads_what_the_other_wrote_before_the_pair_was_whole_and_it_closed) {
    a.ep_params = (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_FLAGS, .flags = UCP_EP_PARAMS_FLAGS_NO_LOOPBACK};
    open_peer(&a);
    connect_to(&a, address_of(&a));
    ucp_ep_h writer = a.ep;
    DONE(ucp_stream_send_nbx(writer, "one ", 4, &plain));
    settle();
    connect_to(&a, address_of(&a));
    DONE(ucp_stream_send_nbx(writer, "two", 4, &plain));
    DONE(ucp_ep_close_nbx(writer, &plain));
    settle();
    char read[8];
    size_t length;
    ucp_request_param_t whole = with_flags(UCP_STREAM_RECV_FLAG_WAITALL);
    DONE(ucp_stream_recv_nbx(a.ep, read, 8, &length, &whole));
    CHECK(strcmp(read, "one two") == 0);
    EXPECT(finish(ucp_stream_recv_nbx(a.ep, read, 1, &length, &whole)), UCS_ERR_NOT_CONNECTED);
}

static int descriptors(void) {
    int count = 0;
    DIR *folder = opendir("/proc/self/fd");
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

OWN_CASE(neither_making_an_endpoint_nor_asking_about_it_connects) {
    open_peer(&a);
    open_peer(&b);
    int before = descriptors();
    connect_to(&a, address_of(&b));
    ucp_transport_entry_t lanes[8];
    ucp_ep_attr_t attr = {.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS, .transports = {lanes, COUNT(lanes), sizeof *lanes}};
    OK(ucp_ep_query(a.ep, &attr));
    CHECK(attr.transports.num_entries > 0 && strstr(PRINTED(ucp_ep_print_info(a.ep, stream)), lanes[0].transport_name));
    DONE(ucp_ep_flush_nbx(a.ep, &plain));
    settle();
    CHECK(descriptors() == before);
    exchange(&a, &b, 8);
    CHECK(descriptors() > before);
}

OWN_CASE(a_fetch_from_mapped_memory_can_be_forced_to_complete) {
    setenv("UCX_TLS", "sm", 1);
    connect_pair();
    window_t window = open_window(allocated(8));
    uint64_t operand = 5, old = 1;
    ucp_request_param_t params = with_type(ucp_dt_make_contig(8));
    params.op_attr_mask |= UCP_OP_ATTR_FIELD_REPLY_BUFFER | UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;
    params.reply_buffer = &old;
    UNTIL(ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_ADD, &operand, 1, window.at, window.key, &params) == NULL);
    CHECK(old == 0 && ucp_get_nbx(a.ep, &old, 8, window.at, window.key, &forced) == NULL && old == 5);
}

static _Atomic int woken;

static void ignore(int number) {}

static void *sleep_once(void *unused) {
    OK(ucp_worker_wait(a.worker));
    woken++;
    return NULL;
}

OWN_CASE(sleepers_outlast_a_signal_handler_and_are_all_woken_on_request) {
    a.worker_params = (ucp_worker_params_t){UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = UCS_THREAD_MODE_MULTI};
    open_peer(&a);
    CHECK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore}, NULL) == 0);
    pthread_t threads[3];
    for (size_t i = 0; i < COUNT(threads); i++) CHECK(pthread_create(&threads[i], NULL, sleep_once, NULL) == 0);
    // Until each is asleep in the kernel, which its processor time shows.
    for (size_t i = 0; i < COUNT(threads); i++) {
        clockid_t clock;
        struct timespec before, after;
        CHECK(pthread_getcpuclockid(threads[i], &clock) == 0);
        do {
            clock_gettime(clock, &before), usleep(100000), clock_gettime(clock, &after);
        } while (after.tv_nsec == 0 || after.tv_nsec != before.tv_nsec);
        CHECK(pthread_kill(threads[i], SIGUSR1) == 0);
    }
    usleep(50000);
    CHECK(woken == 0);
    OK(ucp_worker_signal(a.worker));
    for (size_t i = 0; i < COUNT(threads); i++) CHECK(pthread_join(threads[i], NULL) == 0);
}
