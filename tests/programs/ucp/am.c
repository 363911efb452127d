// Active messages.
#include "harness.h"

// The last message that a handler was given, and the handler's answer to the next.
static struct {
    int calls;
    char *header, *copy;
    size_t header_length, length;
    void *data;
    ucp_am_recv_param_t param;
    ucs_status_t verdict;
} last;

static char *duplicate(const void *bytes, size_t length) {
    return length ? memcpy(zeroed(length), bytes, length) : zeroed(0);
}

static ucs_status_t record(void *arg, const void *header, size_t header_length, void *data, size_t length,
                           const ucp_am_recv_param_t *param) {
    CHECK(arg == &last);
    last.calls++;
    last.header = duplicate(header, last.header_length = header_length);
    last.data = data, last.length = length, last.param = *param;
    if (!(param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV)) last.copy = duplicate(data, length);
    return last.verdict;
}

static void handle(peer_t *peer, unsigned id, ucp_am_recv_callback_t handler) {
    ucp_am_handler_param_t params = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                                                   UCP_AM_HANDLER_PARAM_FIELD_ARG | UCP_AM_HANDLER_PARAM_FIELD_FLAGS,
                                     .id = id,
                                     .flags = UCP_AM_FLAG_WHOLE_MSG | UCP_AM_FLAG_PERSISTENT_DATA,
                                     .cb = handler,
                                     .arg = &last};
    OK(ucp_worker_set_am_recv_handler(peer->worker, &params));
}

// Sends from `a`, and progresses until the handler has run.
static void *deliver(const void *data, size_t size, uint32_t flags) {
    int calls = last.calls;
    ucp_request_param_t params = with_flags(flags);
    void *send = ucp_am_send_nbx(a.ep, 7, "head", 5, data, size, &params);
    UNTIL(last.calls > calls);
    CHECK(last.header_length == 5 && strcmp(last.header, "head") == 0 && last.length == size);
    return send;
}

static void connect_with_handler(void) {
    connect_pair();
    handle(&b, 7, record);
}

CASE(eager_messages_come_whole) {
    connect_with_handler();
    DONE(deliver(NULL, 0, 0));
    EACH_SIZE(size) {
        char *message = filled(1, size);
        DONE(deliver(message, size, UCP_AM_SEND_FLAG_EAGER));
        CHECK(!(last.param.recv_attr & (UCP_AM_RECV_ATTR_FLAG_RNDV | UCP_AM_RECV_ATTR_FIELD_REPLY_EP)));
        CHECK(memcmp(last.copy, message, size) == 0);
    }
}

CASE(kept_data_lasts_until_it_is_released) {
    b.worker_params = (ucp_worker_params_t){.field_mask = UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT, .am_alignment = 256};
    connect_with_handler();
    last.verdict = UCS_INPROGRESS;
    void *kept[COUNT(sizes)];
    EACH_SIZE(size) {
        DONE(deliver(filled(step, size), size, UCP_AM_SEND_FLAG_EAGER));
        CHECK(last.param.recv_attr & UCP_AM_RECV_ATTR_FLAG_DATA && (uintptr_t)last.data % 256 == 0);
        kept[step] = last.data;
    }
    EACH_SIZE(size) {
        char *copy = zeroed(size);
        if (step % 2) {
            DONE(ucp_am_recv_data_nbx(b.worker, kept[step], copy, size, &plain));
        } else {
            memcpy(copy, kept[step], size);
            ucp_am_data_release(b.worker, kept[step]);
        }
        CHECK(memcmp(copy, filled(step, size), size) == 0);
    }
}

CASE(rendezvous_data_is_fetched_later) {
    connect_with_handler();
    last.verdict = UCS_INPROGRESS;
    EACH_SIZE(size) {
        char *message = filled(2, size), *copy = zeroed(size);
        void *send = deliver(message, size, size == LARGE ? 0 : UCP_AM_SEND_FLAG_RNDV);
        CHECK(last.param.recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV);
        EXPECT(ucp_request_check_status(send), UCS_INPROGRESS);
        seen_t seen = {0};
        ucp_request_param_t params = noting_length(&seen);
        params.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
        DONE(ucp_am_recv_data_nbx(b.worker, last.data, copy, size, &params));
        DONE(send);
        CHECK(seen.calls == 1 && seen.info.length == size && memcmp(copy, message, size) == 0);
    }
}

static void *fetch;

static ucs_status_t fetch_at_once(void *arg, const void *header, size_t header_length, void *data, size_t length,
                                  const ucp_am_recv_param_t *param) {
    fetch = ucp_am_recv_data_nbx(b.worker, data, last.copy = zeroed(length), length, &plain);
    return record(arg, header, header_length, data, length, param);
}

OWN_CASE(a_fetch_inside_the_handler_has_a_request) {
    connect_pair();
    handle(&b, 7, fetch_at_once);
    EACH_SIZE(size) {
        char *message = filled(3, size);
        void *send = deliver(message, size, UCP_AM_SEND_FLAG_RNDV);
        CHECK(UCS_PTR_IS_PTR(fetch));
        DONE(fetch);
        DONE(send);
        CHECK(memcmp(last.copy, message, size) == 0);
    }
}

CASE(a_declined_rendezvous_ends_the_send) {
    connect_with_handler();
    char *message = filled(4, LARGE);
    DONE(deliver(message, LARGE, UCP_AM_SEND_FLAG_RNDV));
    last.verdict = UCS_ERR_REJECTED;
    EXPECT(finish(deliver(message, LARGE, UCP_AM_SEND_FLAG_RNDV)), UCS_ERR_REJECTED);
    last.verdict = UCS_INPROGRESS;
    void *send = deliver(message, LARGE, UCP_AM_SEND_FLAG_RNDV);
    ucp_am_data_release(b.worker, last.data);
    DONE(send);
}

static ucs_status_t echo(void *arg, const void *header, size_t header_length, void *data, size_t length,
                         const ucp_am_recv_param_t *param) {
    CHECK(param->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP && (!b.ep || param->reply_ep == b.ep));
    ucp_request_param_t params = with_flags(UCP_AM_SEND_FLAG_COPY_HEADER);
    void *send = ucp_am_send_nbx(param->reply_ep, 7, header, header_length, "echo", 5, &params);
    if (UCS_PTR_IS_PTR(send)) ucp_request_free(send);
    return UCS_OK;
}

static void expect_echo(void) {
    handle(&a, 7, record);
    handle(&b, 7, echo);
    DONE(deliver("ping", 5, UCP_AM_SEND_FLAG_REPLY));
    CHECK(strcmp(last.copy, "echo") == 0);
}

CASE(a_handler_replies_on_the_programs_endpoint) {
    connect_pair();
    expect_echo();
}

static void connect_one_way(void) {
    open_peer(&a);
    open_peer(&b);
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    OK(ucp_worker_query(b.worker, &attr));
    connect_to(&a, attr.address);
}

CASE(a_handler_replies_with_no_endpoint_of_its_own) {
    connect_one_way();
    expect_echo();
}

OWN_CASE(a_late_reply_to_a_client_that_has_left_only_fails) {
    connect_one_way();
    handle(&b, 7, record);
    DONE(deliver("ping", 5, UCP_AM_SEND_FLAG_REPLY));
    void *unanswered = ucp_am_send_nbx(last.param.reply_ep, 7, NULL, 0, zeroed(LARGE), LARGE, &plain);
    close_peer(&a);
    CHECK(UCS_STATUS_IS_ERR(finish(unanswered)));
    settle();
    EXPECT(finish(ucp_am_send_nbx(last.param.reply_ep, 7, NULL, 0, "late", 5, &plain)), UCS_ERR_NOT_CONNECTED);
}

CASE(the_longest_header_arrives) {
    connect_with_handler();
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER};
    OK(ucp_worker_query(a.worker, &attr));
    char *header = filled(5, attr.max_am_header);
    DONE(ucp_am_send_nbx(a.ep, 7, header, attr.max_am_header, "x", 1, &plain));
    UNTIL(last.calls);
    CHECK(last.header_length == attr.max_am_header && memcmp(last.header, header, last.header_length) == 0);
}

static ucs_status_t record_older(void *arg, void *data, size_t length, ucp_ep_h reply_ep, unsigned flags) {
    CHECK(reply_ep == b.ep);
    return record(arg, NULL, 0, data, length, &(ucp_am_recv_param_t){0});
}

CASE(older_and_newer_messages_keep_one_order) {
    connect_with_handler();
    OK(ucp_worker_set_am_handler(b.worker, 0, record_older, &last, UCP_AM_FLAG_WHOLE_MSG));
    EACH_SIZE(size) {
        char *message = filled(6, size);
        last.calls = 0;
        void *first = ucp_am_send_nbx(a.ep, 7, NULL, 0, NULL, 0, &plain);
        DONE(ucp_am_send_nb(a.ep, 0, message, size, BYTES, older_sent, UCP_AM_SEND_REPLY));
        DONE(first);
        UNTIL(last.calls == 2);
        CHECK(last.length == size && memcmp(last.copy, message, size) == 0);
    }
}

// A run's messages have every small size of header and data in turn, and each starts at its own place in `bytes`.
enum { RUN = 20000, STARTS = 251 };
static struct {
    char *bytes;
    int received, kept_number;
    void *kept;
} run;
static size_t header_length_of(int number) { return number % 3 ? 0 : number % 17; }
static size_t length_of(int number) { return number % 53; }
static bool wants_reply(int number) { return number % 101 == 0; }

static ucs_status_t follow_run(void *arg, const void *header, size_t header_length, void *data, size_t length,
                               const ucp_am_recv_param_t *param) {
    int number = run.received++;
    char *start = run.bytes + number % STARTS;
    // The handlers of later messages then run inside this one.
    if (number % 97 == 0) ucp_worker_progress(b.worker);
    CHECK(header_length == header_length_of(number) && memcmp(header, start + 1, header_length) == 0);
    CHECK(length == length_of(number) && memcmp(data, start, length) == 0);
    CHECK(!!(param->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP) == wants_reply(number));
    if (number % 7 || !length) return UCS_OK;
    if (run.kept) {
        CHECK(memcmp(run.kept, run.bytes + run.kept_number % STARTS, length_of(run.kept_number)) == 0);
        ucp_am_data_release(b.worker, run.kept);
    }
    run.kept = data, run.kept_number = number;
    return UCS_INPROGRESS;
}

OWN_CASE(a_long_run_of_short_messages_arrives_in_order) {
    connect_pair();
    handle(&b, 7, follow_run);
    run.bytes = filled(9, 2 * STARTS);
    for (int number = 0; number < RUN; number++) {
        char *start = run.bytes + number % STARTS;
        ucp_request_param_t params = with_flags(wants_reply(number) ? UCP_AM_SEND_FLAG_REPLY : 0);
        DONE(ucp_am_send_nbx(a.ep, 7, start + 1, header_length_of(number), start, length_of(number), &params));
        // Lone messages, and then a burst.
        if (number % 100 < 30) UNTIL(run.received > number);
    }
    UNTIL(run.received == RUN);
    ucp_am_data_release(b.worker, run.kept);
}

OWN_CASE(bad_active_messages_do_no_harm) {
    connect_with_handler();
    char *large = zeroed(LARGE);
    EXPECT(finish(ucp_am_send_nbx(a.ep, 1 << 16, NULL, 0, NULL, 0, &plain)), UCS_ERR_INVALID_PARAM);
    CHECK(UCS_PTR_IS_ERR(ucp_am_send_nbx(a.ep, 7, large, LARGE, NULL, 0, &plain)));
    handle(&b, 8, record);
    handle(&b, 8, NULL);
    EXPECT(finish(ucp_am_send_nbx(a.ep, 8, NULL, 0, large, LARGE, &plain)), UCS_ERR_INVALID_PARAM);
    last.verdict = UCS_INPROGRESS;
    void *send = deliver(large, LARGE, UCP_AM_SEND_FLAG_RNDV);
    EXPECT(finish(ucp_am_recv_data_nbx(b.worker, last.data, zeroed(8), 8, &plain)), UCS_ERR_MESSAGE_TRUNCATED);
    finish(send);
    EXPECT(finish(ucp_am_recv_data_nbx(b.worker, last.data, large, LARGE, &plain)), UCS_ERR_INVALID_PARAM);
    CHECK(last.calls == 1);
}
