// More messages than there is memory for, and more sockets than there are descriptors.
#include "process.h"

#include <fcntl.h>
#include <sys/resource.h>

enum { FLOOD = 1, LATER, WORDS = 256, MESSAGE = WORDS * sizeof(int), MESSAGES = 20000, MIB = 1 << 20 };

// A line of /proc/self/status, in bytes.
static size_t memory(const char *field) {
    char status[8192] = "";
    int file = open("/proc/self/status", O_RDONLY);
    CHECK(read(file, status, sizeof status - 1) > 0 && close(file) == 0);
    return strtoul(strstr(status, field) + strlen(field), NULL, 10) << 10;
}

static void limit(int resource, size_t most) {
    struct rlimit limits;
    CHECK(getrlimit(resource, &limits) == 0);
    limits.rlim_cur = most;
    CHECK(setrlimit(resource, &limits) == 0);
}

// Forks a peer that, on a nod, starts every send, and says under a later tag how many are still open.
static pid_t start_flooder(void) {
    pid_t peer = fork_peer();
    exchange_greetings();
    if (peer) return peer;
    static void *sends[MESSAGES];
    int *words = patterned(0, MESSAGES + WORDS);
    size_t open = 0;
    AWAIT_NOD();
    for (int i = 0; i < MESSAGES; i++) sends[i] = ucp_tag_send_nbx(a.ep, words + i, MESSAGE, FLOOD, &plain);
    DONE(ucp_tag_send_sync_nbx(a.ep, "", 0, LATER, &plain));
    for (int i = 0; i < MESSAGES; i++)
        open += UCS_PTR_IS_PTR(sends[i]) && ucp_request_check_status(sends[i]) == UCS_INPROGRESS;
    DONE(ucp_tag_send_nbx(a.ep, &open, sizeof open, LATER, &plain));
    for (int i = 0; i < MESSAGES; i++) DONE(sends[i]);
    exit(0);
}

// Lets the flood come in unreceived, and returns how many of its sends were held back.
static size_t await_flood(void) {
    size_t open;
    NOD();
    for (int i = 0; i < 2; i++) DONE(ucp_tag_recv_nbx(a.worker, &open, sizeof open, LATER, EXACT, &plain));
    return open;
}

static void drain(void) {
    // A few at once, since each that was held back takes a round trip.
    enum { AT_ONCE = 200 };
    static int rooms[AT_ONCE][WORDS];
    void *receives[AT_ONCE];
    for (int first = 0; first < MESSAGES; first += AT_ONCE) {
        for (int i = 0; i < AT_ONCE; i++)
            receives[i] = ucp_tag_recv_nbx(a.worker, rooms[i], MESSAGE, FLOOD, EXACT, &plain);
        for (int i = 0; i < AT_ONCE; i++) {
            DONE(receives[i]);
            for (int word = 0; word < WORDS; word++) CHECK(rooms[i][word] == pattern(0, first + i + word));
        }
    }
}

OWN_CASE(a_flood_stays_within_the_budget_and_later_tags_get_through) {
    enum { BUDGET = 10 * MIB, PER_OPEN_SEND = 128, SLACK = 3 * MIB };
    setenv("UCX_UNEXPECTED_BUDGET", "10M", 1);
    pid_t peer = start_flooder();
    size_t before = memory("RssAnon:"), open = await_flood(), grown = memory("RssAnon:") - before;
    CHECK(open >= MESSAGES - BUDGET / MESSAGE - 64 && open < MESSAGES);
    CHECK(grown > BUDGET / 2 && grown <= BUDGET + PER_OPEN_SEND * open + SLACK);
    drain();
    UNTIL(memory("RssAnon:") < before + SLACK / 2);
    await_peer(peer);
}

OWN_CASE(a_flood_under_a_memory_cap_loses_nothing) {
    pid_t peer = start_flooder();
    limit(RLIMIT_DATA, memory("VmData:") + 20 * MIB);
    CHECK(await_flood() > 0);
    drain();
    await_peer(peer);
}

OWN_CASE(running_out_of_memory_fails_the_call_and_no_earlier_one) {
    enum { MOST = 1 << 20 };
    connect_pair();
    exchange(&a, &b, 8);
    void **receives = (void **)zeroed(MOST * sizeof *receives);
    int word = 0, posted = 0;
    limit(RLIMIT_DATA, memory("VmData:") + 4 * MIB);
    for (; posted < MOST; posted++) {
        receives[posted] = ucp_tag_recv_nbx(b.worker, &word, sizeof word, posted, EXACT, &plain);
        if (!UCS_PTR_IS_PTR(receives[posted])) break;
    }
    CHECK(posted > 0 && posted < MOST);
    EXPECT(UCS_PTR_STATUS(receives[posted]), UCS_ERR_NO_MEMORY);
    limit(RLIMIT_DATA, memory("VmData:") + 256 * MIB);
    for (int i = 0; i < posted; i++) {
        void *send = ucp_tag_send_nbx(a.ep, &i, sizeof i, i, &plain);
        DONE(receives[i]);
        DONE(send);
        CHECK(word == i);
    }
}

// Starts `b` from nothing, and sends `number` to the other process.
static ucs_status_t start_and_send(int number) {
    ucp_ep_params_t params = b.ep_params;
    params.field_mask |= UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
    params.address = (ucp_address_t *)their_address;
    ucs_status_t status = ucp_init(&a.context_params, NULL, &b.context);
    if (status == UCS_OK) status = ucp_worker_create(b.context, &b.worker_params, &b.worker);
    if (status == UCS_OK) status = ucp_ep_create(b.worker, &params, &b.ep);
    if (status == UCS_OK) status = finish(ucp_tag_send_nbx(b.ep, &number, sizeof number, FLOOD, &plain));
    close_peer(&b);
    return status;
}

// At each step of start-up and of connecting in turn. Only the send that succeeds arrives.
OWN_CASE(running_out_of_descriptors_is_an_error) {
    pid_t peer = fork_peer();
    exchange_greetings();
    int spare = 0, arrived;
    if (!peer) {
        DONE(ucp_tag_recv_nbx(a.worker, &arrived, sizeof arrived, FLOOD, EXACT, &plain));
        tell(&arrived, sizeof arrived);
        exit(0);
    }
    handle_errors(&b);
    // The hard limit too, since the soft one would be raised.
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){128, 128}) == 0);
    int taken[128], count = 0;
    while ((taken[count] = dup(STDERR_FILENO)) >= 0) count++;
    for (; start_and_send(spare) != UCS_OK; spare++) CHECK(count > 0 && close(taken[--count]) == 0);
    hear(&arrived, sizeof arrived);
    CHECK(spare >= 3 && arrived == spare);
    await_peer(peer);
}
