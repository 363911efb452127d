// Usage: PROGRAM CASE. With no argument it lists the cases, marking those that only rucx passes with " own".
#include "harness.h"

#include <sched.h>

peer_t a, b;
seen_t older;

static struct {
    const char *name;
    void (*run)(void);
    bool own;
} cases[256];
static size_t case_count;

void add_case(const char *name, void (*run)(void), bool own) {
    CHECK(case_count < COUNT(cases));
    cases[case_count++] = (__typeof__(*cases)){name, run, own};
}

void expect(ucs_status_t status, ucs_status_t expected, const char *call, const char *file, int line) {
    if (status == expected) return;
    fprintf(stderr, "%s:%d: %s: \"%s\" instead of \"%s\"\n", file, line, call, ucs_status_string(status),
            ucs_status_string(expected));
    _Exit(1);
}

static void note(seen_t *seen, ucs_status_t status, ucp_tag_recv_info_t info) {
    *seen = (seen_t){seen->calls + 1, status, info};
}

static void sent(void *request, ucs_status_t status, void *seen) { note(seen, status, (ucp_tag_recv_info_t){0}); }

static void tag_received(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *seen) {
    note(seen, status, *info);
}

static void length_received(void *request, ucs_status_t status, size_t length, void *seen) {
    note(seen, status, (ucp_tag_recv_info_t){.length = length});
}

static void failed(void *seen, ucp_ep_h ep, ucs_status_t status) { sent(ep, status, seen); }

void older_sent(void *request, ucs_status_t status) { sent(request, status, &older); }

void older_received(void *request, ucs_status_t status, ucp_tag_recv_info_t *info) { note(&older, status, *info); }

#define NOTING (UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA)

ucp_request_param_t noting_send(seen_t *seen) {
    return (ucp_request_param_t){.op_attr_mask = NOTING, .cb.send = sent, .user_data = seen};
}

ucp_request_param_t noting_tag(seen_t *seen) {
    return (ucp_request_param_t){.op_attr_mask = NOTING, .cb.recv = tag_received, .user_data = seen};
}

ucp_request_param_t noting_length(seen_t *seen) {
    return (ucp_request_param_t){.op_attr_mask = NOTING, .cb.recv_stream = length_received, .user_data = seen};
}

ucp_request_param_t with_type(ucp_datatype_t datatype) {
    return (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = datatype};
}

ucp_request_param_t with_flags(uint32_t flags) {
    return (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = flags};
}

void open_peer(peer_t *peer) {
    peer->context_params.field_mask |= UCP_PARAM_FIELD_FEATURES;
    peer->context_params.features |=
        UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64 | UCP_FEATURE_STREAM | UCP_FEATURE_AM;
    OK(ucp_init(&peer->context_params, NULL, &peer->context));
    OK(ucp_worker_create(peer->context, &peer->worker_params, &peer->worker));
}

void close_peer(peer_t *peer) {
    if (peer->worker) ucp_worker_destroy(peer->worker);
    if (peer->context) ucp_cleanup(peer->context);
    peer->ep = NULL, peer->worker = NULL, peer->context = NULL;
}

void handle_errors(peer_t *peer) {
    peer->ep_params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    peer->ep_params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    peer->ep_params.err_handler = (ucp_err_handler_t){failed, &peer->failure};
}

void connect_to(peer_t *peer, const ucp_address_t *address) {
    ucp_ep_params_t params = peer->ep_params;
    params.field_mask |= UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
    params.address = address;
    OK(ucp_ep_create(peer->worker, &params, &peer->ep));
}

static void connect_peers(peer_t *from, peer_t *to) {
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    OK(ucp_worker_query(to->worker, &attr));
    connect_to(from, attr.address);
    ucp_worker_release_address(to->worker, attr.address);
}

void connect_pair(void) {
    open_peer(&a);
    open_peer(&b);
    connect_peers(&a, &b);
    connect_peers(&b, &a);
    DONE(ucp_ep_flush_nbx(a.ep, &plain));
    DONE(ucp_ep_flush_nbx(b.ep, &plain));
}

void progress(void) {
    unsigned events = (a.worker ? ucp_worker_progress(a.worker) : 0) + (b.worker ? ucp_worker_progress(b.worker) : 0);
    if (!events) sched_yield();
}

void settle(void) {
    for (int round = 0; round < 100; round++) {
        progress();
        usleep(100);
    }
}

ucs_status_t finish(ucs_status_ptr_t request) {
    if (!UCS_PTR_IS_PTR(request)) return UCS_PTR_STATUS(request);
    UNTIL(ucp_request_check_status(request) != UCS_INPROGRESS);
    ucs_status_t status = ucp_request_check_status(request);
    ucp_request_free(request);
    return status;
}

ucs_status_t flush_both(void) {
    ucs_status_t status = finish(ucp_ep_flush_nbx(a.ep, &plain));
    EXPECT(finish(ucp_worker_flush_nbx(a.worker, &plain)), status);
    return status;
}

void exchange(peer_t *from, peer_t *to, size_t size) {
    char *message = filled((int)size, size), *copy = zeroed(size);
    void *send = ucp_tag_send_nbx(from->ep, message, size, 0xec, &plain);
    DONE(ucp_tag_recv_nbx(to->worker, copy, size, 0xec, EXACT, &plain));
    DONE(send);
    CHECK(memcmp(message, copy, size) == 0);
}

char *filled(int seed, size_t size) { return (char *)patterned(seed + 1, size / sizeof(int) + 1); }

char *zeroed(size_t size) {
    char *bytes = calloc(size + 1, 1);
    CHECK(bytes);
    return bytes;
}

ucp_mem_map_params_t mapped(void *bytes, size_t size) {
    uint64_t fields = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS;
    return (ucp_mem_map_params_t){.field_mask = fields, .address = bytes, .length = size};
}

ucp_mem_map_params_t allocated(size_t size) {
    ucp_mem_map_params_t params = mapped(NULL, size);
    params.flags = UCP_MEM_MAP_ALLOCATE;
    return params;
}

window_t open_window(ucp_mem_map_params_t params) {
    window_t window;
    OK(ucp_mem_map(b.context, &params, &window.memh));
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_LENGTH};
    OK(ucp_mem_query(window.memh, &attr));
    CHECK(attr.length >= params.length);
    window.bytes = attr.address;
    window.at = (uintptr_t)attr.address;

    void *packed;
    size_t size;
    OK(ucp_rkey_pack(b.context, window.memh, &packed, &size));
    CHECK(size <= 1024);
    // A key is unpacked from any alignment, and its bytes need not last.
    char *moved = memcpy(zeroed(size + 1) + 1, packed, size);
    ucp_rkey_buffer_release(packed);
    OK(ucp_ep_rkey_unpack(a.ep, moved, &window.key));
    memset(moved, 0, size);
    return window;
}

void close_window(window_t window) {
    DONE(ucp_worker_flush_nbx(a.worker, &plain));
    ucp_rkey_destroy(window.key);
    OK(ucp_mem_unmap(b.context, window.memh));
}

int main(int argc, char **argv) {
    for (size_t i = 0; i < case_count; i++) {
        if (argc == 1) {
            printf("%s%s\n", cases[i].name, cases[i].own ? " own" : "");
        } else if (strcmp(argv[1], cases[i].name) == 0) {
            cases[i].run();
            close_peer(&a);
            close_peer(&b);
            return 0;
        }
    }
    return argc == 1 ? 0 : 2;
}
