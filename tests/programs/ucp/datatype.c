// Scattered and self-packing buffers.
#include "harness.h"
#include <sys/resource.h>

CASE(pieces_need_not_line_up) {
    connect_pair();
    ucp_request_param_t pieces = with_type(ucp_dt_make_iov());
    EACH_SIZE(size) {
        char *message = filled(1, size), *copy = zeroed(size);
        size_t third = size / 3, half = size / 2;
        ucp_dt_iov_t from[] = {{message, third}, {NULL, 0}, {message + third, size - third}};
        ucp_dt_iov_t into[] = {{copy + size - half, half}, {copy, size - half}};
        void *send = ucp_tag_send_nbx(a.ep, from, COUNT(from), 0, &pieces);
        DONE(ucp_tag_recv_nbx(b.worker, into, COUNT(into), 0, 0, &pieces));
        DONE(send);
        CHECK(memcmp(copy + size - half, message, half) == 0 && memcmp(copy, message + half, size - half) == 0);
    }
}

// Every second byte of a buffer, packed in odd amounts.
typedef struct {
    char *bytes;
    size_t count;
} alternate_t;

static int started, finished;
static ucs_status_t unpack_status;

static void *start_unpack(void *context, void *buffer, size_t count) {
    CHECK(context == &started);
    started++;
    return memcpy(malloc(sizeof(alternate_t)), &(alternate_t){buffer, count}, sizeof(alternate_t));
}

static void *start_pack(void *context, const void *buffer, size_t count) {
    return start_unpack(context, (void *)buffer, count);
}

static size_t packed_size(void *state) { return ((alternate_t *)state)->count; }

static size_t pack(void *state, size_t offset, void *into, size_t room) {
    alternate_t *from = state;
    size_t length = from->count - offset <= room ? from->count - offset : room - room % 7;
    for (size_t i = 0; i < length; i++) ((char *)into)[i] = from->bytes[2 * (offset + i)];
    return length;
}

static ucs_status_t unpack(void *state, size_t offset, const void *from, size_t length) {
    alternate_t *into = state;
    CHECK(offset + length <= into->count);
    for (size_t i = 0; i < length; i++) into->bytes[2 * (offset + i)] = ((const char *)from)[i];
    return unpack_status;
}

static void finish_conversion(void *state) {
    finished++;
    free(state);
}

static ucp_request_param_t alternate(void) {
    ucp_generic_dt_ops_t ops = {start_pack, start_unpack, packed_size, pack, unpack, finish_conversion};
    ucp_datatype_t datatype;
    OK(ucp_dt_create_generic(&ops, &started, &datatype));
    CHECK((datatype & UCP_DATATYPE_CLASS_MASK) == UCP_DATATYPE_GENERIC);
    memset(&ops, 0, sizeof ops);
    return with_type(datatype);
}

CASE(a_generic_type_packs_and_unpacks) {
    connect_pair();
    ucp_request_param_t generic = alternate();
    EACH_SIZE(size) {
        char *message = filled(2, 2 * size), *dense = zeroed(size), *copy = zeroed(2 * size);
        void *send = ucp_tag_send_nbx(a.ep, message, size, 0, &generic);
        DONE(ucp_tag_recv_nbx(b.worker, dense, size, 0, 0, &plain));
        DONE(send);
        send = ucp_tag_send_nbx(b.ep, dense, size, 0, &plain);
        DONE(ucp_tag_recv_nbx(a.worker, copy, size, 0, 0, &generic));
        DONE(send);
        for (size_t i = 0; i < size; i++)
            CHECK(dense[i] == message[2 * i] && copy[2 * i] == dense[i] && !copy[2 * i + 1]);
    }
    CHECK(started == 2 * COUNT(sizes) && finished == started);
    ucp_dt_destroy(generic.datatype);
}

OWN_CASE(every_conversion_is_finished_once) {
    connect_pair();
    ucp_request_param_t generic = alternate();
    void *receive = ucp_tag_recv_nbx(b.worker, NULL, 0, 0, 0, &generic);
    DONE(ucp_tag_send_nbx(a.ep, NULL, 0, 0, &generic));
    DONE(receive);
    receive = ucp_tag_recv_nbx(b.worker, zeroed(8), 4, 0, 0, &generic);
    ucp_request_cancel(b.worker, receive);
    EXPECT(finish(receive), UCS_ERR_CANCELED);
    CHECK(started == 3 && finished == 3);

    unpack_status = UCS_ERR_OUT_OF_RANGE;
    EACH_SIZE(size) {
        receive = ucp_tag_recv_nbx(b.worker, zeroed(2 * size), size, 0, 0, &generic);
        finish(ucp_tag_send_nbx(a.ep, zeroed(size), size, 0, &plain));
        EXPECT(finish(receive), UCS_ERR_OUT_OF_RANGE);
    }
    CHECK(finished == started);
    ucp_dt_destroy(generic.datatype);
    exchange(&a, &b, LARGE);
}

// Records of RECORD bytes that are made up as they are packed, and checked as they are unpacked. They take no memory.
// Like MPICH's types, they are converted only whole.
enum { RECORD = 12 };
#define LONG ((size_t)RECORD << 20)
static size_t packed, unpacked, refusals;
static void (*while_packing)(void);

static char byte_at(size_t offset) { return offset / RECORD % 251; }

static size_t pack_records(void *state, size_t offset, void *into, size_t room) {
    size_t left = packed_size(state) - offset, length = left <= room ? left : room - room % RECORD;
    for (size_t i = 0; i < length; i += RECORD) memset((char *)into + i, byte_at(offset + i), RECORD);
    packed += length;
    if (while_packing) while_packing();
    return length;
}

static ucs_status_t unpack_records(void *state, size_t offset, const void *from, size_t length) {
    if (length % RECORD) return refusals++, UCS_ERR_MESSAGE_TRUNCATED;
    CHECK(offset % RECORD == 0 && offset + length <= packed_size(state));
    for (size_t i = 0; i < length; i += RECORD) CHECK(((const char *)from)[i] == byte_at(offset + i));
    unpacked += length;
    return UCS_OK;
}

static ucp_request_param_t records(void) {
    ucp_generic_dt_ops_t ops = {start_pack, start_unpack, packed_size, pack_records, unpack_records, finish_conversion};
    ucp_datatype_t datatype;
    OK(ucp_dt_create_generic(&ops, &started, &datatype));
    return with_type(datatype);
}

static long peak_kib(void) {
    struct rusage usage;
    CHECK(getrusage(RUSAGE_SELF, &usage) == 0);
    return usage.ru_maxrss;
}

OWN_CASE(long_conversions_take_little_memory) {
    enum { OPEN = 4, ALLOWED_KIB = 4 << 10 };
    connect_pair();
    exchange(&a, &b, 1);
    ucp_request_param_t generic = records();
    void *sends[OPEN], *receives[OPEN];
    long before = peak_kib();
    for (int i = 0; i < OPEN; i++) sends[i] = ucp_tag_send_nbx(a.ep, NULL, 2 * LONG, i, &generic);
    for (int i = 0; i < OPEN; i++) receives[i] = ucp_tag_recv_nbx(b.worker, NULL, 2 * LONG, i, EXACT, &generic);
    for (int i = 0; i < OPEN; i++) DONE(sends[i]), DONE(receives[i]);
    CHECK(unpacked == OPEN * 2 * LONG && started == 2 * OPEN && finished == started);
    CHECK(peak_kib() - before <= OPEN * ALLOWED_KIB);
    ucp_dt_destroy(generic.datatype);
}

OWN_CASE(a_type_that_refuses_half_an_element_still_receives_plain_bytes) {
    connect_pair();
    ucp_request_param_t generic = records();
    char *message = zeroed(LONG);
    for (size_t i = 0; i < LONG; i += RECORD) message[i] = byte_at(i);
    void *send = ucp_tag_send_nbx(a.ep, message, LONG, 0, &plain);
    DONE(ucp_tag_recv_nbx(b.worker, NULL, LONG, 0, 0, &generic));
    DONE(send);
    CHECK(unpacked == LONG);
    ucp_dt_destroy(generic.datatype);
}

OWN_CASE(data_is_cut_only_where_it_was_packed) {
    connect_pair();
    ucp_request_param_t generic = records();
    for (size_t length = RECORD << 10; length <= LONG; length *= 2) {
        void *receive = ucp_tag_recv_nbx(b.worker, NULL, length, 0, 0, &generic);
        DONE(ucp_tag_send_nbx(a.ep, NULL, length, 0, &generic));
        DONE(receive);
    }
    CHECK(unpacked == packed && refusals == 0);
    ucp_dt_destroy(generic.datatype);
}

// Bytes that may be cut anywhere, so that shared memory has them unpacked where they arrive.
static void (*while_unpacking)(void);

static size_t pack_bytes(void *state, size_t offset, void *into, size_t room) {
    memcpy(into, ((alternate_t *)state)->bytes + offset, room);
    return room;
}

static ucs_status_t unpack_bytes(void *state, size_t offset, const void *from, size_t length) {
    void (*once)(void) = while_unpacking;
    while_unpacking = NULL;
    if (once) once();
    memcpy(((alternate_t *)state)->bytes + offset, from, length);
    unpacked += length;
    return UCS_OK;
}

enum { SOME = 100000 };

static void send_more(void) {
    for (int i = 0; i < 20; i++) {
        void *send = ucp_tag_send_nbx(a.ep, filled(2, 9000), 9000, 1, &plain);
        if (UCS_PTR_IS_PTR(send)) ucp_request_free(send);
        settle();
    }
}

static void lose_sender(void) {
    ucp_request_param_t forced = with_flags(UCP_EP_CLOSE_FLAG_FORCE);
    void *close = ucp_ep_close_nbx(a.ep, &forced);
    if (UCS_PTR_IS_PTR(close)) ucp_request_free(close);
    a.ep = NULL;
    settle();
}

static ucp_datatype_t any_bytes(void) {
    ucp_generic_dt_ops_t ops = {start_pack, start_unpack, packed_size, pack_bytes, unpack_bytes, finish_conversion};
    ucp_datatype_t datatype;
    OK(ucp_dt_create_generic(&ops, &started, &datatype));
    return datatype;
}

static void finish_on_a(void *request) {
    CHECK(!UCS_PTR_IS_ERR(request));
    if (!request) return;
    while (ucp_request_check_status(request) == UCS_INPROGRESS) ucp_worker_progress(a.worker);
    OK(ucp_request_check_status(request));
    ucp_request_free(request);
}

static void await_flood(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *calls) {
    for (int i = 0; i < 200; i++) finish_on_a(ucp_tag_send_nbx(a.ep, filled(2, 9000), 9000, 2, &plain));
    finish_on_a(ucp_ep_flush_nbx(a.ep, &plain));
    ++*(int *)calls;
}

OWN_CASE(a_callback_that_comes_before_unpacking_holds_no_sender_up) {
    connect_pair();
    int calls = 0;
    ucp_request_param_t generic = with_type(any_bytes());
    ucp_request_param_t waiting = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
                                   .cb.recv = await_flood,
                                   .user_data = &calls};
    // The service thread may take a round's messages first, and it borrows nothing.
    for (int round = 1; round <= 10; round++) {
        char *message = filled(round, SOME), *copy = zeroed(SOME);
        exchange(&a, &b, 8);
        void *requests[] = {ucp_tag_recv_nbx(b.worker, zeroed(1), 1, 1, EXACT, &waiting),
                            ucp_tag_recv_nbx(b.worker, copy, SOME, 3, EXACT, &generic),
                            ucp_tag_send_nbx(a.ep, "", 1, 1, &plain),
                            ucp_tag_send_nbx(a.ep, message, SOME, 3, &generic)};
        for (size_t i = 0; i < COUNT(requests); i++) DONE(requests[i]);
        CHECK(calls == round && memcmp(copy, message, SOME) == 0);
    }
    ucp_dt_destroy(generic.datatype);
}

OWN_CASE(bytes_stay_put_whatever_happens_while_they_are_unpacked) {
    handle_errors(&b);
    connect_pair();
    ucp_datatype_t datatype = any_bytes();
    ucp_request_param_t generic = with_type(datatype);
    void (*const events[])(void) = {NULL, send_more, lose_sender};
    for (size_t i = 0; i < COUNT(events); i++) {
        char *message = filled(10 + i, SOME), *copy = zeroed(SOME);
        unpacked = 0, while_unpacking = events[i];
        void *receive = ucp_tag_recv_nbx(b.worker, copy, SOME, 0, EXACT, &generic);
        void *send = ucp_tag_send_nbx(a.ep, message, SOME, 0, &generic);
        ucs_status_t status = finish(receive);
        finish(send);
        CHECK(status == UCS_OK ? unpacked == SOME : events[i] == lose_sender);
        CHECK(unpacked > 0 && memcmp(copy, message, unpacked) == 0 && finished == started);
    }
    ucp_dt_destroy(datatype);
}

OWN_CASE(a_truncated_conversion_is_finished_once) {
    connect_pair();
    ucp_request_param_t generic = records();
    void *send = ucp_tag_send_nbx(a.ep, NULL, LONG, 0, &generic);
    EXPECT(finish(ucp_tag_recv_nbx(b.worker, NULL, LONG / 4, 0, 0, &generic)), UCS_ERR_MESSAGE_TRUNCATED);
    DONE(send);
    CHECK(unpacked == LONG / 4 && packed < LONG && started == 2 && finished == 2);
    ucp_dt_destroy(generic.datatype);
}

OWN_CASE(a_worker_that_is_destroyed_packs_its_open_sends) {
    connect_pair();
    ucp_request_param_t generic = records();
    void *receive = ucp_tag_recv_nbx(b.worker, NULL, LONG, 0, 0, &generic);
    CHECK(UCS_PTR_IS_PTR(ucp_tag_send_nbx(a.ep, NULL, LONG, 0, &generic)));
    a.ep = NULL;
    close_peer(&a);
    CHECK(packed == LONG && finished == 1);
    DONE(receive);
    CHECK(unpacked == LONG && finished == 2);
    ucp_dt_destroy(generic.datatype);
}

OWN_CASE(conversions_are_finished_once_when_their_receiver_goes) {
    handle_errors(&a);
    connect_pair();
    ucp_request_param_t generic = records();
    CHECK(UCS_PTR_IS_PTR(ucp_tag_recv_nbx(b.worker, NULL, 100 * LONG, 0, 0, &generic)));
    void *send = ucp_tag_send_nbx(a.ep, NULL, 100 * LONG, 0, &generic);
    UNTIL(unpacked > 0);
    b.ep = NULL;
    close_peer(&b);
    CHECK(finished == 1 && finish(send) != UCS_OK && finished == 2);
    ucp_dt_destroy(generic.datatype);
}

static void *open_send, *closing;

static void close_and_progress(void) {
    if (packed < LONG / 2) return;
    while_packing = NULL;
    ucp_request_param_t forced = with_flags(UCP_EP_CLOSE_FLAG_FORCE);
    closing = ucp_ep_close_nbx(a.ep, &forced);
    a.ep = NULL;
    for (int i = 0; i < 100; i++) ucp_worker_progress(a.worker);
    CHECK(ucp_request_check_status(open_send) == UCS_INPROGRESS && finished == 0);
}

OWN_CASE(a_send_does_not_end_while_it_is_packing) {
    connect_pair();
    ucp_request_param_t generic = records();
    void *receive = ucp_tag_recv_nbx(b.worker, NULL, LONG, 0, 0, &generic);
    open_send = ucp_tag_send_nbx(a.ep, NULL, LONG, 0, &generic);
    while_packing = close_and_progress;
    EXPECT(finish(open_send), UCS_ERR_CANCELED);
    DONE(closing);
    EXPECT(finish(receive), UCS_ERR_CONNECTION_RESET);
    CHECK(started == 2 && finished == 2);
    ucp_dt_destroy(generic.datatype);
}

static void leave(void) { exit(EXIT_SUCCESS); }

OWN_CASE(a_process_can_exit_while_it_is_packing) {
    connect_pair();
    ucp_request_param_t generic = records();
    void *receive = ucp_tag_recv_nbx(b.worker, NULL, LONG, 0, 0, &generic);
    while_packing = leave;
    finish(ucp_tag_send_nbx(a.ep, NULL, LONG, 0, &generic));
    CHECK(!receive);
}

static size_t size_of(ucp_datatype_t datatype, const void *buffer, size_t count) {
    ucp_datatype_attr_t attr = {.field_mask = UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE | UCP_DATATYPE_ATTR_FIELD_BUFFER |
                                              UCP_DATATYPE_ATTR_FIELD_COUNT,
                                .buffer = buffer,
                                .count = count};
    OK(ucp_dt_query(datatype, &attr));
    ucp_dt_destroy(datatype);
    return attr.packed_size;
}

CASE(datatypes_tell_their_packed_size) {
    ucp_dt_iov_t pieces[] = {{"abc", 3}, {"de", 2}};
    CHECK(size_of(ucp_dt_make_contig(12), "", 5) == 60 && size_of(ucp_dt_make_contig(0), "", 5) == 0);
    CHECK(size_of(ucp_dt_make_iov(), pieces, COUNT(pieces)) == 5);
    CHECK(size_of(alternate().datatype, "", 77) == 77 && started == 1 && finished == 1);
}
