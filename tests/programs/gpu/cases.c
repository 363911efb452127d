// A GPU's memory through the C interface.
#include "../ucp/harness.h"
#include "cuda.h"

static ucp_request_param_t said_to_be(ucs_memory_type_t type) {
    return (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE, .memory_type = type};
}

OWN_CASE(tagged_messages_take_device_buffers_whether_or_not_that_is_said) {
    connect_pair();
    ucp_request_param_t cuda = said_to_be(UCS_MEMORY_TYPE_CUDA);
    EXPECT(UCS_PTR_STATUS(ucp_tag_send_nbx(a.ep, "", 1, 1, &cuda)), UCS_ERR_UNSUPPORTED);
    ucp_context_attr_t context = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    OK(ucp_context_query(a.context, &context));
    CHECK(context.memory_types == 7);
    start_cuda();
    for (int is_said = 0; is_said < 2; is_said++) EACH_SIZE(size) {
        const ucp_request_param_t *params = is_said ? &cuda : &plain;
        char *bytes = filled(size, size), *room = on_device(zeroed(size), size);
        void *receive = ucp_tag_recv_nbx(b.worker, room, size, 1, EXACT, params);
        ucp_request_attr_t request = {.field_mask = UCP_REQUEST_ATTR_FIELD_MEM_TYPE};
        OK(ucp_request_query(receive, &request));
        CHECK(request.mem_type == UCS_MEMORY_TYPE_CUDA);
        DONE(ucp_tag_send_nbx(a.ep, on_device(bytes, size), size, 1, params));
        DONE(receive);
        CHECK(holds(room, bytes, size));
    }
}

OWN_CASE(pieces_may_mix_kinds_and_a_forced_send_copies_the_device_buffer) {
    start_cuda();
    connect_pair();
    char *bytes = filled(1, 300), *room = zeroed(300);
    ucp_dt_iov_t pieces[] = {{bytes, 100}, {on_device(bytes + 100, 200), 200}};
    ucp_request_param_t iov = with_type(ucp_dt_make_iov());
    for (int is_forced = 0; is_forced < 2; is_forced++) {
        iov.op_attr_mask |= is_forced ? UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL : 0;
        DONE(ucp_tag_send_nbx(a.ep, pieces, 2, 1, &iov));
        DONE(ucp_tag_recv_nbx(b.worker, memset(room, 0, 300), 300, 1, EXACT, &plain));
        CHECK(memcmp(room, bytes, 300) == 0);
    }
}

static ucs_status_t keep(void *arg, const void *header, size_t header_length, void *data, size_t length,
                         const ucp_am_recv_param_t *param) {
    *(void **)arg = data;
    return UCS_INPROGRESS;
}

OWN_CASE(an_active_message_is_fetched_into_a_device_buffer) {
    start_cuda();
    connect_pair();
    void *data;
    ucp_am_handler_param_t handler = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                                                    UCP_AM_HANDLER_PARAM_FIELD_ARG | UCP_AM_HANDLER_PARAM_FIELD_FLAGS,
                                      .flags = UCP_AM_FLAG_PERSISTENT_DATA,
                                      .cb = keep,
                                      .arg = &data};
    OK(ucp_worker_set_am_recv_handler(b.worker, &handler));
    EACH_SIZE(size) {
        char *bytes = filled(size, size), *room = on_device(zeroed(size), size);
        data = NULL;
        void *send = ucp_am_send_nbx(a.ep, 0, "head", 4, on_device(bytes, size), size, &plain);
        UNTIL(data);
        DONE(ucp_am_recv_data_nbx(b.worker, data, room, size, &plain));
        DONE(send);
        CHECK(holds(room, bytes, size));
    }
}

static ucs_memory_type_t type_of(window_t window) {
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_MEM_TYPE};
    OK(ucp_mem_query(window.memh, &attr));
    return attr.mem_type;
}

OWN_CASE(regions_of_device_memory_are_allocated_or_mapped_and_take_every_operation) {
    start_cuda();
    connect_pair();
    ucp_mem_map_params_t device = allocated(LARGE), managed = allocated(LARGE);
    device.field_mask = managed.field_mask |= UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
    device.memory_type = UCS_MEMORY_TYPE_CUDA, managed.memory_type = UCS_MEMORY_TYPE_CUDA_MANAGED;
    window_t windows[] = {open_window(device), open_window(mapped(on_device(zeroed(LARGE), LARGE), LARGE)),
                          open_window(managed)};
    for (window_t *window = windows; window < windows + COUNT(windows); window++) {
        CHECK(type_of(*window) == (window < windows + 2 ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_CUDA_MANAGED));
        EACH_SIZE(size) {
            char *bytes = filled(size, size), *room = on_device(zeroed(size), size);
            DONE(ucp_put_nbx(a.ep, on_device(bytes, size), size, window->at, window->key, &plain));
            CHECK(!UCS_STATUS_IS_ERR(ucp_get_nbi(a.ep, room, size, window->at, window->key)));
            DONE(ucp_ep_flush_nbx(a.ep, &plain));
            CHECK(holds(window->bytes, bytes, size) && holds(room, bytes, size));
        }
        uint64_t values[] = {40, 2, 42, 7};
        char *operands = on_device(values, sizeof values);
        ucp_request_param_t word = with_type(ucp_dt_make_contig(8)), swap = word;
        swap.op_attr_mask |= UCP_OP_ATTR_FIELD_REPLY_BUFFER, swap.reply_buffer = operands + 24;
        DONE(ucp_put_nbx(a.ep, values, 8, window->at, window->key, &plain));
        DONE(ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_ADD, operands + 8, 1, window->at, window->key, &word));
        DONE(ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_CSWAP, operands + 16, 1, window->at, window->key, &swap));
        CHECK(holds(operands + 24, &values[2], 8) && holds(window->bytes, &values[3], 8));
        void *pointer;
        EXPECT(ucp_rkey_ptr(window->key, window->at, &pointer), UCS_ERR_UNREACHABLE);
        close_window(*window);
    }
}
