// Cases for UCP's C interface. Each runs in a process of its own, where workers `a` and `b` talk to each other.
#define _GNU_SOURCE
#include <stdbool.h>
#include <string.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#include "../check.h"

// A CASE holds on UCX too. An OWN_CASE is about what only rucx promises.
#define CASE(name) DEFINE_CASE(name, false)
#define OWN_CASE(name) DEFINE_CASE(name, true)
#define DEFINE_CASE(name, own)                                                                \
    static void name(void);                                                                   \
    __attribute__((constructor)) static void add_##name(void) { add_case(#name, name, own); } \
    static void name(void)
void add_case(const char *name, void (*run)(void), bool own);

#define EXPECT(call, expected) expect((call), (expected), #call, __FILE__, __LINE__)
#define OK(call) EXPECT(call, UCS_OK)
#define DONE(request) OK(finish(request))
#define UNTIL(condition) \
    while (!(condition)) progress()
#define COUNT(array) (sizeof(array) / sizeof *(array))
void expect(ucs_status_t status, ucs_status_t expected, const char *call, const char *file, int line);

#define EXACT (~(ucp_tag_t)0)
#define BYTES ucp_dt_make_contig(1)
// Large enough for rendezvous on every transport, and no multiple of anything.
#define LARGE ((size_t)3 << 20 | 13)
// One size for each kind of protocol.
#define EACH_SIZE(size) for (size_t size = 0, step = 0; step < COUNT(sizes) && (size = sizes[step], true); step++)
static const size_t sizes[] = {1, 200, 9000, 70001, LARGE};
static const ucp_request_param_t plain = {0};

// What a callback has seen. Pass it as the user data.
typedef struct {
    int calls;
    ucs_status_t status;
    ucp_tag_recv_info_t info;
} seen_t;
ucp_request_param_t noting_send(seen_t *seen);
ucp_request_param_t noting_tag(seen_t *seen);
ucp_request_param_t noting_length(seen_t *seen);
ucp_request_param_t with_type(ucp_datatype_t datatype);
ucp_request_param_t with_flags(uint32_t flags);
// The older callbacks have no user data, so they share this.
extern seen_t older;
void older_sent(void *request, ucs_status_t status);
void older_received(void *request, ucs_status_t status, ucp_tag_recv_info_t *info);

// Set the parameters before the peer is opened.
typedef struct {
    ucp_params_t context_params;
    ucp_worker_params_t worker_params;
    ucp_ep_params_t ep_params;
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_ep_h ep;
    seen_t failure;
} peer_t;
extern peer_t a, b;

void open_peer(peer_t *peer);
void close_peer(peer_t *peer);
// Asks for failures of the peer's next endpoint to be noted in `failure`.
void handle_errors(peer_t *peer);
void connect_to(peer_t *peer, const ucp_address_t *address);
// Opens `a` and `b`, each with an endpoint to the other.
void connect_pair(void);
void progress(void);
// Progresses for long enough that whatever can happen would have.
void settle(void);
// Progresses until the operation has ended, and frees its request.
ucs_status_t finish(ucs_status_ptr_t request);
// Flushes the endpoint of `a` and then its worker, which must say the same.
ucs_status_t flush_both(void);
// Sends a message from `from` and receives it at `to`.
void exchange(peer_t *from, peer_t *to, size_t size);

// Bytes that differ with `seed`, and zeroes. Both last as long as the case.
char *filled(int seed, size_t size);
char *zeroed(size_t size);
// The text that `statement` prints on `stream`.
#define PRINTED(statement)                             \
    ({                                                 \
        char *text;                                    \
        size_t length;                                 \
        FILE *stream = open_memstream(&text, &length); \
        statement;                                     \
        CHECK(fclose(stream) == 0);                    \
        text;                                          \
    })

// Memory of `b`, and the key with which `a` reaches it.
typedef struct {
    ucp_mem_h memh;
    char *bytes;
    uint64_t at;
    ucp_rkey_h key;
} window_t;
window_t open_window(ucp_mem_map_params_t params);
void close_window(window_t window);
ucp_mem_map_params_t allocated(size_t size);
ucp_mem_map_params_t mapped(void *bytes, size_t size);
