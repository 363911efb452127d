// What programs that move many blocks at once rely on.
#include "harness.h"

enum { BLOCKS = 512, BLOCK = 256 };

static size_t key_length(ucp_mem_map_params_t params) {
    ucp_mem_h memh;
    void *key;
    size_t length;
    OK(ucp_mem_map(b.context, &params, &memh));
    OK(ucp_rkey_pack(b.context, memh, &key, &length));
    ucp_rkey_buffer_release(key);
    OK(ucp_mem_unmap(b.context, memh));
    return length;
}

CASE(keys_of_like_regions_have_one_length) {
    static char low[8];
    size_t of_mapped = 0, of_allocated = 0;
    for (int round = 0; round < 16; round++) {
        open_peer(&b);
        if (!round) of_mapped = key_length(mapped(low, sizeof low)), of_allocated = key_length(allocated(8));
        EACH_SIZE(size) {
            char *bytes = malloc(size);
            CHECK(key_length(mapped(bytes, size)) == of_mapped && key_length(allocated(size)) == of_allocated);
            free(bytes);
        }
        close_peer(&b);
    }
}

// As NIXL does, it frees each request but the last, and flushes.
static void transfer_is_refused(window_t window, bool reads) {
    char *bytes = zeroed(BLOCKS * BLOCK);
    void *last = NULL;
    for (int at = 0; at < BLOCKS * BLOCK; at += BLOCK) {
        if (UCS_PTR_IS_PTR(last)) ucp_request_free(last);
        last = reads ? ucp_get_nbx(a.ep, bytes + at, BLOCK, window.at + at, window.key, &plain)
                     : ucp_put_nbx(a.ep, bytes + at, BLOCK, window.at + at, window.key, &plain);
    }
    ucs_status_t ending = finish(last);
    CHECK(finish(ucp_ep_flush_nbx(a.ep, &plain)) != UCS_OK || ending != UCS_OK);
}

static void refusal_logs_one_line(ucp_mem_map_params_t params, bool reads) {
    char log[] = "/tmp/rucx-test-XXXXXX", said[4096] = "";
    int file = mkstemp(log);
    setenv("UCX_LOG_FILE", log, 1);
    handle_errors(&a);
    connect_pair();
    CHECK(unlink(log) == 0);
    window_t window = open_window(params);
    DONE(ucp_get_nbx(a.ep, zeroed(8), 8, window.at, window.key, &plain));
    OK(ucp_mem_unmap(b.context, window.memh));
    transfer_is_refused(window, reads);
    CHECK(read(file, said, sizeof said - 1) > 0 && strstr(said, "is stale") && !strchr(said, '\n')[1]);
}

OWN_CASE(a_refused_read_of_many_blocks_logs_one_line) {
    refusal_logs_one_line(mapped(zeroed(BLOCKS * BLOCK), BLOCKS * BLOCK), true);
}

OWN_CASE(a_refused_write_of_many_blocks_logs_one_line) {
    refusal_logs_one_line(mapped(zeroed(BLOCKS * BLOCK), BLOCKS * BLOCK), false);
}

OWN_CASE(a_refused_read_of_many_allocated_blocks_logs_one_line) {
    refusal_logs_one_line(allocated(BLOCKS * BLOCK), true);
}

OWN_CASE(the_device_feature_and_a_newer_minor_version_are_taken_in_silence) {
    char log[] = "/tmp/rucx-test-XXXXXX", said[1];
    int file = mkstemp(log);
    setenv("UCX_LOG_FILE", log, 1);
    // Older headers have no name for UCP_FEATURE_DEVICE.
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_RMA | 1 << 8};
    ucp_context_h context;
    OK(ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR + 1, &params, NULL, &context));
    ucp_cleanup(context);
    CHECK(unlink(log) == 0 && read(file, said, 1) == 0);
}
