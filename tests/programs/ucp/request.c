// The life of a request, and callbacks that use the library.
#include "harness.h"

#include <pthread.h>

CASE(free_silences_a_callback_and_release_keeps_it) {
    connect_pair();
    seen_t freed = {0}, released = {0};
    ucp_request_param_t first = noting_tag(&freed), second = noting_tag(&released);
    char one = 0, two = 0;
    ucp_request_free(ucp_tag_recv_nbx(b.worker, &one, 1, 0, 0, &first));
    ucp_request_release(ucp_tag_recv_nbx(b.worker, &two, 1, 0, 0, &second));
    DONE(ucp_tag_send_nbx(a.ep, "1", 1, 0, &plain));
    DONE(ucp_tag_send_nbx(a.ep, "2", 1, 0, &plain));
    UNTIL(released.calls);
    CHECK(freed.calls == 0 && one == '1' && two == '2');
    CHECK(ucp_request_alloc(a.worker) == NULL);
}

CASE(cancel_ends_a_receive_inside_the_call_and_leaves_a_send) {
    connect_pair();
    seen_t seen = {0};
    ucp_request_param_t params = noting_tag(&seen);
    char *message = filled(1, LARGE), *copy = zeroed(LARGE);
    void *receive = ucp_tag_recv_nbx(b.worker, copy, LARGE, 0, 0, &params);
    ucp_request_cancel(b.worker, receive);
    CHECK(seen.calls == 1 && seen.status == UCS_ERR_CANCELED);
    ucp_request_cancel(b.worker, receive);
    EXPECT(finish(receive), UCS_ERR_CANCELED);

    void *send = ucp_tag_send_nbx(a.ep, message, LARGE, 0, &plain);
    ucp_request_cancel(a.worker, send);
    DONE(ucp_tag_recv_nbx(b.worker, copy, LARGE, 0, 0, &plain));
    DONE(send);
    CHECK(seen.calls == 1 && memcmp(message, copy, LARGE) == 0);
}

static int inits, cleanups;

static void init(void *request) {
    inits++;
    memset(request, 0x5a, 200);
}

static void cleanup(void *request) { cleanups++; }

CASE(the_programs_bytes_are_made_once_and_survive_reuse) {
    a.context_params = (ucp_params_t){
        .field_mask = UCP_PARAM_FIELD_REQUEST_SIZE | UCP_PARAM_FIELD_REQUEST_INIT | UCP_PARAM_FIELD_REQUEST_CLEANUP,
        .request_size = 200,
        .request_init = init,
        .request_cleanup = cleanup};
    open_peer(&a);
    bool reused = false;
    for (int use = 0; use < 1000; use++) {
        char *request = ucp_tag_recv_nbx(a.worker, NULL, 0, 0, 0, &plain);
        CHECK((uintptr_t)request % 8 == 0 && request[0] == 0x5a);
        reused |= request[199] == 1;
        request[199] = 1;
        ucp_request_cancel(a.worker, request);
        ucp_request_free(request);
    }
    CHECK(reused && inits < 1000 && cleanups == 0);
    close_peer(&a);
    CHECK(cleanups == inits);
}

OWN_CASE(a_sends_callback_never_runs_inside_its_call) {
    connect_pair();
    seen_t seen = {0};
    ucp_request_param_t params = noting_send(&seen);
    void *send = ucp_tag_send_nbx(a.ep, "x", 1, 0, &params);
    CHECK(seen.calls == 0);
    int expected = send != NULL;
    DONE(send);
    params.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    send = ucp_tag_send_nbx(a.ep, "x", 1, 0, &params);
    CHECK(UCS_PTR_IS_PTR(send) && seen.calls == expected);
    DONE(send);
    CHECK(seen.calls == expected + 1);
}

OWN_CASE(forced_completion_succeeds_at_once_or_does_nothing) {
    connect_pair();
    ucp_request_param_t forced = {.op_attr_mask = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL};
    int value;
    EXPECT(UCS_PTR_STATUS(ucp_tag_recv_nbx(b.worker, &value, sizeof value, 0, 0, &forced)), UCS_ERR_NO_RESOURCE);
    EXPECT(UCS_PTR_STATUS(ucp_tag_send_nbx(a.ep, zeroed(LARGE), LARGE, 0, &forced)), UCS_ERR_NO_RESOURCE);
    ucp_request_param_t own = {.op_attr_mask = forced.op_attr_mask | UCP_OP_ATTR_FIELD_REQUEST,
                               .request = (char *)zeroed(2048) + 1024};
    EXPECT(UCS_PTR_STATUS(ucp_tag_send_nbx(a.ep, zeroed(LARGE), LARGE, 0, &own)), UCS_ERR_NO_RESOURCE);
    EXPECT(ucp_request_check_status(own.request), UCS_ERR_NO_RESOURCE);
    int sent = 0;
    for (void *send; sent < 5000 && (value = sent, send = ucp_tag_send_nbx(a.ep, &value, 4, 0, &forced), true);
         sent++) {
        if (!send) continue;
        EXPECT(UCS_PTR_STATUS(send), UCS_ERR_NO_RESOURCE);
        break;
    }
    CHECK(sent > 0);
    for (int i = 0; i < sent; i++) {
        DONE(ucp_tag_recv_nbx(b.worker, &value, sizeof value, 0, 0, &plain));
        CHECK(value == i);
    }
    settle();
    CHECK(!ucp_tag_probe_nb(b.worker, 0, 0, 0, &(ucp_tag_recv_info_t){0}));
}

CASE(a_request_describes_itself) {
    connect_pair();
    char text[64] = "";
    void *send = ucp_tag_send_nbx(a.ep, zeroed(LARGE), LARGE, 0, &plain);
    ucp_request_attr_t attr = {.field_mask = UCP_REQUEST_ATTR_FIELD_STATUS | UCP_REQUEST_ATTR_FIELD_MEM_TYPE |
                                             UCP_REQUEST_ATTR_FIELD_INFO_STRING |
                                             UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE,
                               .debug_string = text,
                               .debug_string_size = 12};
    OK(ucp_request_query(send, &attr));
    CHECK(attr.status == UCS_INPROGRESS && attr.mem_type == UCS_MEMORY_TYPE_HOST && text[0] && strlen(text) < 12);
    DONE(ucp_tag_recv_nbx(b.worker, zeroed(LARGE), LARGE, 0, 0, &plain));
    DONE(send);
}

enum { ROUNDS = 500, THREADS = 4 };
static int ball, bounces;

static void await_ball(peer_t *peer);

static void bounce(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *peer) {
    OK(status);
    ucp_request_free(request);
    if (++bounces < ROUNDS - 1) await_ball(peer);
    if (bounces == ROUNDS) return;
    void *send = ucp_tag_send_nbx(((peer_t *)peer)->ep, "", 1, 0, &plain);
    if (UCS_PTR_IS_PTR(send)) ucp_request_free(send);
}

static void await_ball(peer_t *peer) {
    ucp_request_param_t params = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA, .cb.recv = bounce, .user_data = peer};
    CHECK(UCS_PTR_IS_PTR(ucp_tag_recv_nbx(peer->worker, &ball, 1, 0, 0, &params)));
}

static void connect_for_threads(void) {
    a.worker_params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
    a.worker_params.thread_mode = UCS_THREAD_MODE_MULTI;
    b = a;
    connect_pair();
}

CASE(callbacks_free_receive_and_send_under_the_workers_lock) {
    connect_for_threads();
    await_ball(&a);
    await_ball(&b);
    DONE(ucp_tag_send_nbx(a.ep, "", 1, 0, &plain));
    UNTIL(bounces == ROUNDS);
}

static void *talk(void *thread) {
    ucp_tag_t tag = (uintptr_t)thread;
    for (int round = 0; round < ROUNDS; round++) {
        size_t size = round % 50 ? 64 : 100000;
        char *message = filled(round + tag, size), *copy = zeroed(size);
        void *send = ucp_tag_send_nbx(a.ep, message, size, tag, &plain);
        DONE(ucp_tag_recv_nbx(b.worker, copy, size, tag, EXACT, &plain));
        DONE(send);
        CHECK(memcmp(message, copy, size) == 0);
    }
    return NULL;
}

CASE(threads_share_a_worker) {
    connect_for_threads();
    pthread_t threads[THREADS];
    for (uintptr_t i = 0; i < THREADS; i++) CHECK(pthread_create(&threads[i], NULL, talk, (void *)i) == 0);
    for (int i = 0; i < THREADS; i++) CHECK(pthread_join(threads[i], NULL) == 0);
}
