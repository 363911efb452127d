// Where allocated memory lies.
#include "harness.h"

#include <sys/mman.h>

// UCX passes only the first half, with the free address.
OWN_CASE(allocating_takes_the_address_as_a_hint) {
    connect_pair();
    // The middle of a gap, where the kernel would not put it unasked.
    char *gap = mmap(NULL, 64 << 20, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), *hint = gap + (16 << 20);
    CHECK(gap != MAP_FAILED && munmap(gap, 64 << 20) == 0);
    ucp_mem_map_params_t params = allocated(1 << 20);
    params.field_mask |= UCP_MEM_MAP_PARAM_FIELD_ADDRESS;
    params.address = hint;
    window_t first = open_window(params);
    CHECK(first.bytes == hint);
    first.bytes[0] = 7;
    window_t second = open_window(params);
    CHECK(second.bytes != hint && first.bytes[0] == 7);
    close_window(first);
    close_window(second);
}
