// Mapping memory, keys, put and get.
#include "harness.h"

#include <sys/mman.h>

static void put_and_get(ucp_mem_map_params_t params) {
    window_t window = open_window(params);
    EACH_SIZE(size) {
        char *message = filled(step, size), *copy = zeroed(size);
        size_t offset = LARGE - size;
        DONE(ucp_put_nbx(a.ep, message, size, window.at + offset, window.key, &plain));
        DONE(ucp_ep_flush_nbx(a.ep, &plain));
        CHECK(memcmp(window.bytes + offset, message, size) == 0);
        DONE(ucp_get_nbx(a.ep, copy, size, window.at + offset, window.key, &plain));
        CHECK(memcmp(copy, message, size) == 0);
    }
    close_window(window);
}

CASE(put_and_get_reach_both_kinds_of_memory) {
    connect_pair();
    put_and_get(allocated(LARGE));
    put_and_get(mapped(zeroed(LARGE + 1) + 1, LARGE));
}

CASE(older_put_get_and_flush) {
    connect_pair();
    window_t window = open_window(mapped(zeroed(LARGE), LARGE));
    EACH_SIZE(size) {
        char *message = filled(1, size), *copy = zeroed(size);
        CHECK(ucp_put_nbi(a.ep, message, size, window.at, window.key) >= UCS_OK);
        DONE(ucp_ep_flush_nb(a.ep, 0, older_sent));
        CHECK(ucp_get_nbi(a.ep, copy, size, window.at, window.key) >= UCS_OK);
        DONE(ucp_worker_flush_nb(a.worker, 0, older_sent));
        CHECK(memcmp(copy, message, size) == 0);

        DONE(ucp_put_nb(a.ep, message = filled(2, size), size, window.at, window.key, older_sent));
        DONE(ucp_ep_flush_nb(a.ep, 0, older_sent));
        DONE(ucp_get_nb(a.ep, copy, size, window.at, window.key, older_sent));
        CHECK(memcmp(copy, message, size) == 0);
    }
    close_window(window);
}

OWN_CASE(blocking_calls_need_no_progress_at_the_target) {
    connect_pair();
    window_t window = open_window(mapped(zeroed(LARGE), LARGE));
    char *message = filled(3, LARGE), *copy = zeroed(LARGE);
    OK(ucp_put(a.ep, message, LARGE, window.at, window.key));
    OK(ucp_ep_flush(a.ep));
    CHECK(memcmp(window.bytes, message, LARGE) == 0);
    OK(ucp_put(a.ep, "x", 1, window.at, window.key));
    OK(ucp_worker_flush(a.worker));
    OK(ucp_get(a.ep, copy, LARGE, window.at, window.key));
    CHECK(copy[0] == 'x' && memcmp(copy + 1, message + 1, LARGE - 1) == 0);
    close_window(window);
    ucp_ep_destroy(a.ep);
}

OWN_CASE(a_put_takes_lists) {
    connect_pair();
    window_t small = open_window(allocated(16)), large = open_window(mapped(zeroed(LARGE), LARGE));
    char *message = filled(4, LARGE);
    ucp_dt_local_sgl_t local = {.field_mask = UCP_DT_LOCAL_SGL_FIELD_BUFFERS | UCP_DT_LOCAL_SGL_FIELD_LENGTHS,
                                .buffers = (void *[]){"first", message},
                                .lengths = (size_t[]){6, LARGE}};
    ucp_dt_remote_sgl_t remote = {.field_mask = UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS | UCP_DT_REMOTE_SGL_FIELD_RKEYS |
                                                UCP_DT_REMOTE_SGL_FIELD_LENGTHS,
                                  .remote_addrs = (uint64_t[]){small.at + 3, large.at},
                                  .lengths = local.lengths,
                                  .rkeys = (ucp_rkey_h[]){small.key, large.key}};
    ucp_request_param_t params = with_type(ucp_dt_make_sgl());
    params.op_attr_mask |=
        UCP_OP_ATTR_FIELD_REMOTE | UCP_OP_ATTR_FIELD_REMOTE_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE_COUNT;
    params.remote = &remote, params.remote_datatype = ucp_dt_make_sgl(), params.remote_count = 2;
    EXPECT(finish(ucp_put_nbx(a.ep, &local, 1, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, &params)),
           UCS_ERR_INVALID_PARAM);
    DONE(ucp_put_nbx(a.ep, &local, 2, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, &params));
    DONE(ucp_ep_flush_nbx(a.ep, &plain));
    CHECK(strcmp(small.bytes + 3, "first") == 0 && memcmp(large.bytes, message, LARGE) == 0);
    close_window(small);
    close_window(large);
}

CASE(an_empty_region_has_a_key) {
    connect_pair();
    window_t window = open_window(allocated(0));
    CHECK(window.bytes == NULL);
    DONE(ucp_put_nbx(a.ep, NULL, 0, window.at, window.key, &plain));
    close_window(window);
}

// OpenSHMEM reserves its heap's address, and then allocates over the reservation.
CASE(memory_is_allocated_at_a_fixed_address) {
    connect_pair();
    for (int reserved = 0; reserved < 2; reserved++) {
        ucp_mem_map_params_t params = allocated(LARGE);
        params.flags |= UCP_MEM_MAP_FIXED;
        params.address = mmap(NULL, 4 * LARGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        CHECK(params.address != MAP_FAILED && (reserved || munmap(params.address, 2 * LARGE) == 0));
        window_t window = open_window(params);
        CHECK(window.bytes == params.address);
        DONE(ucp_put_nbx(a.ep, "fixed", 6, window.at, window.key, &plain));
        DONE(ucp_ep_flush_nbx(a.ep, &plain));
        CHECK(strcmp(window.bytes, "fixed") == 0);
        close_window(window);
    }
}

CASE(mapping_and_advice_check_their_arguments) {
    open_peer(&b);
    ucp_mem_h memh;
    ucp_mem_map_params_t params = mapped(NULL, 8);
    EXPECT(ucp_mem_map(b.context, &params, &memh), UCS_ERR_INVALID_PARAM);
    params = mapped(zeroed(100000), 100000);
    params.flags = UCP_MEM_MAP_FIXED;
    EXPECT(ucp_mem_map(b.context, &params, &memh), UCS_ERR_INVALID_PARAM);
    params.flags = UCP_MEM_MAP_NONBLOCK;
    OK(ucp_mem_map(b.context, &params, &memh));
    ucp_mem_advise_params_t advice = {
        UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS | UCP_MEM_ADVISE_PARAM_FIELD_LENGTH | UCP_MEM_ADVISE_PARAM_FIELD_ADVICE,
        (char *)params.address + 5, 99995, UCP_MADV_WILLNEED};
    OK(ucp_mem_advise(b.context, memh, &advice));
    advice.length = 200000;
    EXPECT(ucp_mem_advise(b.context, memh, &advice), UCS_ERR_INVALID_PARAM);
    OK(ucp_mem_unmap(b.context, memh));
}

CASE(a_key_points_into_memory_that_is_shared) {
    connect_pair();
    window_t window = open_window(allocated(4096));
    char *pointer;
    ucs_status_t status = ucp_rkey_ptr(window.key, window.at + 10, (void **)&pointer);
    EXPECT(status, strstr(getenv("UCX_TLS"), "sm") ? UCS_OK : UCS_ERR_UNREACHABLE);
    if (status == UCS_OK) {
        strcpy(pointer, "direct");
        CHECK(strcmp(window.bytes + 10, "direct") == 0);
    }
    close_window(window);
}

static int compare(ucp_rkey_h first, ucp_rkey_h second) {
    int order;
    OK(ucp_rkey_compare(a.worker, first, second, &(ucp_rkey_compare_params_t){0}, &order));
    return order;
}

OWN_CASE(keys_to_one_region_are_equal) {
    connect_pair();
    window_t one = open_window(allocated(8)), other = open_window(allocated(8));
    void *packed;
    size_t size;
    ucp_rkey_h again;
    OK(ucp_memh_pack(one.memh, &(ucp_memh_pack_params_t){0}, &packed, &size));
    OK(ucp_ep_rkey_unpack(a.ep, packed, &again));
    ucp_memh_buffer_release(packed, &(ucp_memh_buffer_release_params_t){0});
    CHECK(compare(one.key, again) == 0 && compare(one.key, other.key) * compare(other.key, one.key) < 0);
    ucp_rkey_destroy(again);
    close_window(one);
    close_window(other);
}

// A put may be complete before its target refuses it. The flush then tells.
static bool put_fails(window_t window, uint64_t at) {
    ucs_status_t put = finish(ucp_put_nbx(a.ep, "12345678", 8, at, window.key, &plain));
    return flush_both() != UCS_OK || put != UCS_OK;
}

static void expect_limits(ucp_mem_map_params_t params) {
    window_t window = open_window(params);
    CHECK(!put_fails(window, window.at) && put_fails(window, window.at + 8192) && put_fails(window, window.at - 64));
    OK(ucp_mem_unmap(b.context, window.memh));
    CHECK(put_fails(window, window.at));
    CHECK(finish(ucp_get_nbx(a.ep, zeroed(8), 8, window.at, window.key, &plain)) != UCS_OK);
    ucp_rkey_destroy(window.key);

    params.field_mask |= UCP_MEM_MAP_PARAM_FIELD_PROT;
    params.prot = UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_LOCAL_WRITE | UCP_MEM_MAP_PROT_REMOTE_READ;
    window = open_window(params);
    strcpy(window.bytes, "safe");
    char copy[5];
    CHECK(put_fails(window, window.at));
    DONE(ucp_get_nbx(a.ep, copy, sizeof copy, window.at, window.key, &plain));
    CHECK(strcmp(copy, "safe") == 0);
    close_window(window);
}

OWN_CASE(a_key_holds_to_its_bounds_its_rights_and_its_life) {
    handle_errors(&a);
    connect_pair();
    expect_limits(allocated(4096));
    expect_limits(mapped(zeroed(3 * 8192) + 8192, 4096));
    exchange(&a, &b, 8);
}
