// Cases for ThreadSanitizer. Their own flags are relaxed atomics, which order nothing for it: only rucx does.
#include "../ucp/harness.h"

#include <pthread.h>
#include <sched.h>

enum { THREADS = 3, ROUNDS = 4 };

#define PEEK(flag) __atomic_load_n(&(flag), __ATOMIC_RELAXED)
#define RAISE(flag) __atomic_fetch_add(&(flag), 1, __ATOMIC_RELAXED)

static void in_threads(void *(*body)(void *), size_t count) {
    pthread_t threads[count];
    for (size_t i = 0; i < count; i++) CHECK(pthread_create(&threads[i], NULL, body, (void *)i) == 0);
    for (size_t i = 0; i < count; i++) CHECK(pthread_join(threads[i], NULL) == 0);
}

static void set_thread_mode(peer_t *peer, ucs_thread_mode_t mode) {
    peer->worker_params = (ucp_worker_params_t){.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = mode};
}

// Progresses only `a`, so that the service thread does the work of `b`.
#define WITH_B_AWAY(statement)        \
    do {                              \
        ucp_worker_h away = b.worker; \
        b.worker = NULL;              \
        statement;                    \
        b.worker = away;              \
    } while (0)

CASE(the_service_thread_connects_and_receives) {
    open_peer(&a);
    open_peer(&b);
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    OK(ucp_worker_query(b.worker, &attr));
    connect_to(&a, attr.address);
    EACH_SIZE(size) {
        char *message = filled(1, size), *room = zeroed(size);
        void *receive = ucp_tag_recv_nbx(b.worker, room, size, 1, EXACT, &plain);
        WITH_B_AWAY(DONE(ucp_tag_send_sync_nbx(a.ep, message, size, 1, &plain)));
        DONE(receive);
        CHECK(memcmp(room, message, size) == 0);
        free(message), free(room);
    }
}

// The region's owner has only the word of the flush that the bytes are there.
CASE(a_region_is_used_between_the_operations_on_it) {
    connect_pair();
    EACH_SIZE(size) {
        window_t window = open_window(mapped(zeroed(size), size));
        char *message = filled(2, size), *room = zeroed(size);
        WITH_B_AWAY(DONE(ucp_put_nbx(a.ep, message, size, window.at, window.key, &plain)));
        WITH_B_AWAY(DONE(ucp_ep_flush_nbx(a.ep, &plain)));
        CHECK(memcmp(window.bytes, message, size) == 0);
        memset(window.bytes, 9, size);
        WITH_B_AWAY(DONE(ucp_get_nbx(a.ep, room, size, window.at, window.key, &plain)));
        CHECK(memcmp(window.bytes, room, size) == 0);
        close_window(window);
    }
}

static int senders_done;
static size_t sends_ended;

// Callbacks take turns, so the count needs no lock of its own.
static void free_message(void *request, ucs_status_t status, void *message) {
    OK(status);
    sends_ended++;
    free(message);
    ucp_request_free(request);
}

static void *share_two_workers(void *number) {
    if (!number) {
        UNTIL(PEEK(senders_done) == THREADS);
        return NULL;
    }
    for (int round = 0; round < ROUNDS; round++) EACH_SIZE(size) {
        char *expected = filled(round, size), *room = zeroed(size);
        ucp_request_param_t params = {
            .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
            .cb.send = free_message,
            .user_data = filled(round, size)};
        void *receive = ucp_tag_recv_nbx(b.worker, room, size, (uintptr_t)number, EXACT, &plain);
        CHECK(UCS_PTR_IS_PTR(receive));
        CHECK(UCS_PTR_IS_PTR(ucp_tag_send_nbx(a.ep, params.user_data, size, (uintptr_t)number, &params)));
        // Every other round, the status is all that this thread gets from the one that progresses.
        while (ucp_request_check_status(receive) == UCS_INPROGRESS) round % 2 ? progress() : (void)sched_yield();
        CHECK(memcmp(room, expected, size) == 0);
        free(room), free(expected);
        DONE(receive);
    }
    RAISE(senders_done);
    return NULL;
}

CASE(buffers_and_callbacks_pass_between_the_threads_of_a_worker) {
    set_thread_mode(&a, UCS_THREAD_MODE_MULTI);
    set_thread_mode(&b, UCS_THREAD_MODE_MULTI);
    connect_pair();
    in_threads(share_two_workers, THREADS + 1);
    UNTIL(sends_ended == THREADS * ROUNDS * COUNT(sizes));
}

static void finish_on(ucp_worker_h workers[2], void *request) {
    while (UCS_PTR_IS_PTR(request) && ucp_request_check_status(request) == UCS_INPROGRESS) {
        if (!(ucp_worker_progress(workers[0]) + ucp_worker_progress(workers[1]))) sched_yield();
    }
    DONE(request);
}

// On the context of `a` if that has one, and otherwise on contexts of its own.
static void *use_own_workers(void *number) {
    for (int round = 0; round < ROUNDS; round++) {
        peer_t peer = {.context = a.context};
        ucp_worker_h workers[2];
        ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG | UCP_FEATURE_RMA};
        if (!a.context) OK(ucp_init(&params, NULL, &peer.context));
        for (int i = 0; i < 2; i++) OK(ucp_worker_create(peer.context, &peer.worker_params, &workers[i]));
        ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
        OK(ucp_worker_query(workers[1], &attr));
        peer.worker = workers[0];
        connect_to(&peer, attr.address);
        ucp_worker_release_address(workers[1], attr.address);
        EACH_SIZE(size) {
            char *message = filled(round, size), *room = zeroed(size);
            ucp_mem_map_params_t region = round % 2 ? allocated(size) : mapped(room, size);
            ucp_mem_h memh;
            OK(ucp_mem_map(peer.context, &region, &memh));
            void *send = ucp_tag_send_nbx(peer.ep, message, size, 1, &plain);
            finish_on(workers, ucp_tag_recv_nbx(workers[1], room, size, 1, EXACT, &plain));
            finish_on(workers, send);
            CHECK(memcmp(room, message, size) == 0);
            OK(ucp_mem_unmap(peer.context, memh));
            free(message), free(room);
        }
        for (int i = 0; i < 2; i++) ucp_worker_destroy(workers[i]);
        if (!a.context) ucp_cleanup(peer.context);
    }
    return NULL;
}

CASE(threads_have_workers_of_one_context) {
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
                           .features = UCP_FEATURE_TAG | UCP_FEATURE_RMA,
                           .mt_workers_shared = 1};
    OK(ucp_init(&params, NULL, &a.context));
    in_threads(use_own_workers, THREADS);
}

CASE(threads_have_contexts_of_their_own) { in_threads(use_own_workers, THREADS); }

// ThreadSanitizer must report the two below.

static int turn;
size_t unguarded;

static void *count_between_calls(void *number) {
    while (PEEK(turn) != (intptr_t)number) usleep(200);
    ucp_worker_progress(a.worker);
    unguarded++;
    ucp_worker_progress(a.worker);
    RAISE(turn);
    return NULL;
}

CASE(the_program_passes_a_worker_on_with_no_lock) {
    set_thread_mode(&a, UCS_THREAD_MODE_SERIALIZED);
    open_peer(&a);
    in_threads(count_between_calls, 2);
}

CASE(the_program_reads_a_buffer_that_is_being_received_into) {
    connect_pair();
    char *room = zeroed(200);
    void *receive = ucp_tag_recv_nbx(b.worker, room, 200, 1, EXACT, &plain);
    void *send = ucp_tag_send_nbx(a.ep, memset(zeroed(200), 1, 200), 200, 1, &plain);
    while (!*(volatile char *)room) usleep(200);
    DONE(send);
    DONE(receive);
}
