// Runs of short messages, which take shortcuts that a single one does not.
#include "harness.h"

enum { RUN = 60, ROUNDS = 20 };

static void finish_all(void **sends) {
    for (int i = 0; i < RUN; i++) {
        if (!UCS_PTR_IS_PTR(sends[i])) OK(UCS_PTR_STATUS(sends[i]));
        else while (ucp_request_check_status(sends[i]) == UCS_INPROGRESS) ucp_worker_progress(a.worker);
    }
    for (int i = 0; i < RUN; i++) DONE(sends[i]);
}

OWN_CASE(a_run_is_received_one_at_a_time) {
    connect_pair();
    exchange(&a, &b, 1);
    for (int round = 0; round < ROUNDS; round++) {
        void *sends[RUN];
        for (int i = 0; i < RUN; i++) sends[i] = ucp_tag_send_nbx(a.ep, filled(i, 2 + i), 2 + i, i, &plain);
        // Now and then two are asked for out of turn, and one has too little room.
        for (int turn = 0; turn < RUN; turn++) {
            int i = round % 4 == 3 && turn / 2 == round ? turn ^ 1 : turn;
            bool fits = !(round % 5 == 4 && turn == 2 * round);
            seen_t seen = {0};
            ucp_request_param_t params = noting_tag(&seen);
            params.op_attr_mask |= UCP_OP_ATTR_FIELD_RECV_INFO | (round % 2 ? UCP_OP_ATTR_FLAG_NO_IMM_CMPL : 0);
            params.recv_info.tag_info = &seen.info;
            char *copy = zeroed(2 + RUN);
            void *receive = ucp_tag_recv_nbx(b.worker, copy, fits ? 2 + RUN : 1, i, EXACT, &params);
            CHECK(UCS_PTR_IS_PTR(receive) || round % 2 == 0);
            EXPECT(finish(receive), fits ? UCS_OK : UCS_ERR_MESSAGE_TRUNCATED);
            CHECK(seen.calls == UCS_PTR_IS_PTR(receive));
            CHECK(seen.info.sender_tag == (ucp_tag_t)i && seen.info.length == 2 + (size_t)i);
            CHECK(!fits || memcmp(copy, filled(i, 2 + i), 2 + i) == 0);
        }
        finish_all(sends);
    }
}

static struct {
    int count;
    void *kept[RUN];
} run;

// Keeps every third message, and progresses from within every seventh.
static ucs_status_t keep_some(void *arg, const void *header, size_t header_length, void *data, size_t length,
                              const ucp_am_recv_param_t *param) {
    int i = run.count++;
    CHECK(arg == &run && length == 1 + (size_t)i && header_length == (size_t)i % 2 * 9);
    CHECK(param->recv_attr & UCP_AM_RECV_ATTR_FLAG_DATA && (uintptr_t)data % 16 == 0);
    if (i % 7 == 0) ucp_worker_progress(b.worker);
    CHECK(memcmp(data, filled(i, length), length) == 0 && memcmp(header, filled(i + 1, 9), header_length) == 0);
    run.kept[i] = data;
    return i % 3 ? UCS_OK : UCS_INPROGRESS;
}

OWN_CASE(a_run_of_active_messages_keeps_what_is_kept) {
    connect_pair();
    exchange(&a, &b, 1);
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = 3,
        .cb = keep_some,
        .arg = &run};
    OK(ucp_worker_set_am_recv_handler(b.worker, &handler));
    for (int round = 0; round < ROUNDS; round++) {
        void *sends[RUN];
        run.count = 0;
        for (int i = 0; i < RUN; i++)
            sends[i] = ucp_am_send_nbx(a.ep, 3, filled(i + 1, 9), i % 2 * 9, filled(i, 1 + i), 1 + i, &plain);
        finish_all(sends);
        UNTIL(run.count == RUN);
        for (int i = 0; i < RUN; i += 3) {
            CHECK(memcmp(run.kept[i], filled(i, 1 + i), 1 + i) == 0);
            ucp_am_data_release(b.worker, run.kept[i]);
        }
    }
}
