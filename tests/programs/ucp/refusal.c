// Keys and addresses that must be refused, and accesses that must touch nothing.
#include "process.h"

enum { SIZE = 4096, GUARD = 8192, WAYS = 4 };

// A put or a posted atomic may be complete before its target refuses it. The flush then tells.
static bool fails(void *request) {
    ucs_status_t status = finish(request);
    return flush_both() != UCS_OK || status != UCS_OK;
}

// How many of a put, a get and both kinds of atomic fail, each on the 8 bytes at `at`.
static int refusals(ucp_rkey_h key, uint64_t at) {
    uint64_t one = 1, got = 7, old = 7;
    ucp_request_param_t posted = with_type(ucp_dt_make_contig(8)), fetching = posted;
    fetching.op_attr_mask |= UCP_OP_ATTR_FIELD_REPLY_BUFFER;
    fetching.reply_buffer = &old;
    bool get = fails(ucp_get_nbx(a.ep, &got, 8, at, key, &plain));
    bool swap = fails(ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_SWAP, &one, 1, at, key, &fetching));
    CHECK((!get || got == 7) && (!swap || old == 7));
    bool put = fails(ucp_put_nbx(a.ep, &one, 8, at, key, &plain));
    return get + swap + put + fails(ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_ADD, &one, 1, at, key, &posted));
}

// What is refused leaves the region as it was, and the memory around one that is the program's.
static void check_untouched(ucp_mem_map_params_t params, const char *around) {
    char *content = filled(1, SIZE);
    window_t window = open_window(params);
    CHECK(refusals(window.key, window.at + SIZE - 8) == 0);
    memcpy(window.bytes, content, SIZE);
    for (int64_t *offset = (int64_t[]){-8, SIZE - 7, SIZE, SIZE + 4096, 1LL << 40, 0}; *offset; offset++)
        CHECK(refusals(window.key, window.at + *offset) == WAYS);
    CHECK(memcmp(window.bytes, content, SIZE) == 0);

    // The successor is likely to lie where the first region did.
    OK(ucp_mem_unmap(b.context, window.memh));
    params.field_mask |= UCP_MEM_MAP_PARAM_FIELD_PROT;
    params.prot = UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_LOCAL_WRITE | UCP_MEM_MAP_PROT_REMOTE_READ;
    window_t readable = open_window(params);
    memcpy(readable.bytes, content, SIZE);
    CHECK(refusals(window.key, window.at) == WAYS && refusals(readable.key, readable.at) == WAYS - 1);
    CHECK(memcmp(readable.bytes, content, SIZE) == 0);
    close_window(readable);

    params.prot &= ~UCP_MEM_MAP_PROT_REMOTE_READ;
    window_t private = open_window(params);
    CHECK(refusals(private.key, private.at) == WAYS);
    close_window(private);
    for (int i = 0; around && i < GUARD; i++) CHECK(!around[i] && !around[GUARD + SIZE + i]);
}

OWN_CASE(refused_puts_gets_and_atomics_touch_nothing) {
    handle_errors(&a);
    connect_pair();
    char *around = zeroed(2 * GUARD + SIZE);
    check_untouched(allocated(SIZE), NULL);
    check_untouched(mapped(around + GUARD, SIZE), around);
    exchange(&a, &b, 8);
}

static ucs_status_t use_address(const void *address) {
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    return ucp_ep_create(a.worker, &params, &(ucp_ep_h){0});
}

static ucs_status_t use_key(const void *key) { return ucp_ep_rkey_unpack(a.ep, key, &(ucp_rkey_h){0}); }

static void flip_each_bit(void *sound, size_t size, ucs_status_t (*use)(const void *)) {
    for (size_t bit = 0; bit < 8 * size; bit++) {
        ((char *)sound)[bit / 8] ^= 1 << bit % 8;
        EXPECT(use(sound), UCS_ERR_INVALID_PARAM);
        ((char *)sound)[bit / 8] ^= 1 << bit % 8;
    }
    OK(use(sound));
}

OWN_CASE(an_address_or_a_key_with_any_bit_flipped_is_refused) {
    // Each refusal is logged.
    setenv("UCX_LOG_LEVEL", "fatal", 1);
    connect_pair();
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    OK(ucp_worker_query(b.worker, &attr));
    flip_each_bit(attr.address, attr.address_length, use_address);
    void *packed;
    size_t size;
    OK(ucp_rkey_pack(b.context, open_window(allocated(8)).memh, &packed, &size));
    flip_each_bit(packed, size, use_key);
}

typedef struct {
    uint64_t at;
    char key[1024];
} offer_t;

// Forks a peer that offers a region of zeroes, and on a nod checks that only its second word was written.
static pid_t start_owner(offer_t *offer) {
    // Each owner has it at the same address.
    static uint64_t words[SIZE / 8];
    pid_t peer = fork_peer();
    exchange_greetings();
    if (peer) return hear(offer, sizeof *offer), peer;
    ucp_mem_map_params_t params = mapped(words, SIZE);
    ucp_mem_h memh;
    void *packed;
    size_t size;
    OK(ucp_mem_map(a.context, &params, &memh));
    OK(ucp_rkey_pack(a.context, memh, &packed, &size));
    offer->at = (uintptr_t)words;
    memcpy(offer->key, packed, size);
    tell(offer, sizeof *offer);
    AWAIT_NOD();
    CHECK(words[0] == 0 && words[1] == 2);
    exit(0);
}

OWN_CASE(a_restarted_peer_connects_and_its_old_address_and_key_are_refused) {
    handle_errors(&a);
    offer_t old, new;
    ucp_rkey_h old_key, new_key;
    pid_t first = start_owner(&old);
    char *old_address = memcpy(zeroed(sizeof their_address), their_address, sizeof their_address);
    OK(ucp_ep_rkey_unpack(a.ep, old.key, &old_key));
    CHECK(refusals(old_key, old.at) == 0);
    kill_peer(first);
    UNTIL(a.failure.calls);
    CHECK(refusals(old_key, old.at) == WAYS);
    DONE(ucp_ep_close_nbx(a.ep, &plain));

    pid_t second = start_owner(&new);
    OK(ucp_ep_rkey_unpack(a.ep, old.key, &old_key));
    OK(ucp_ep_rkey_unpack(a.ep, new.key, &new_key));
    CHECK(refusals(old_key, old.at) == WAYS && refusals(new_key, new.at + 8) == 0);
    connect_to(&a, (ucp_address_t *)old_address);
    EXPECT(finish(ucp_tag_send_nbx(a.ep, "", 1, 0, &plain)), UCS_ERR_UNREACHABLE);
    NOD();
    await_peer(second);
}
