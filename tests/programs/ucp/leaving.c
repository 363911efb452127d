// A sender that leaves with its output still queued, while its receiver is slow and keeps sending.
#include "process.h"

enum { FORTH = 1, BACK, LONGEST = 12000, CHATTER = 3000, WARM_UP = 1 << 20 };

static size_t length(int number) { return (size_t[]){8, 900, LONGEST}[number % 3]; }

// Stops the receiver, and sends until a send stays open. The receiver goes on only once `leave` is under way.
static void fill_and_leave(void (*leave)(void)) {
    AWAIT_NOD();
    // This earns the credit to send more than the receiver's socket holds.
    DONE(ucp_tag_send_sync_nbx(a.ep, zeroed(WARM_UP), WARM_UP, FORTH, &plain));
    pid_t receiver = getppid();
    CHECK(kill(receiver, SIGSTOP) == 0);
    int completed = 0;
    for (;; completed++) {
        void *send = ucp_tag_send_nbx(a.ep, filled(completed, LONGEST), length(completed), FORTH, &plain);
        if (UCS_PTR_IS_PTR(send)) {
            for (int round = 0; round < 20; round++) ucp_worker_progress(a.worker);
            if (ucp_request_check_status(send) == UCS_INPROGRESS) break;
        }
        DONE(send);
    }
    tell(&completed, sizeof completed);
    if (!fork()) {
        usleep(50000);
        _Exit(kill(receiver, SIGCONT));
    }
    leave();
}

// Receives, whole and in order, until the error handler is called. Returns how many completed sends did not come.
static int losses(void (*leave)(void)) {
    setenv("UCX_RNDV_THRESH", "inf", 1);
    handle_errors(&a);
    pid_t sender = fork_peer();
    exchange_greetings();
    if (!sender) fill_and_leave(leave);
    // The kernel would let a socket's buffer grow until it held all that is sent.
    for (int file = 0; file < 64; file++) setsockopt(file, SOL_SOCKET, SO_RCVBUF, &(int){64 << 10}, sizeof(int));
    NOD();
    char *room = zeroed(WARM_UP), *chatter = zeroed(CHATTER);
    DONE(ucp_tag_recv_nbx(a.worker, room, WARM_UP, FORTH, EXACT, &plain));
    while (!a.failure.calls) {
        usleep(1000);
        void *send = ucp_tag_send_nbx(a.ep, chatter, CHATTER, BACK, &plain);
        if (UCS_PTR_IS_PTR(send)) ucp_request_free(send);
        progress();
    }
    int completed, number = 0;
    hear(&completed, sizeof completed);
    for (ucp_tag_recv_info_t info; ucp_tag_probe_nb(a.worker, FORTH, EXACT, 0, &info); number++) {
        if (finish(ucp_tag_recv_nbx(a.worker, room, LONGEST, FORTH, EXACT, &plain)) != UCS_OK) break;
        CHECK(info.length == length(number) && memcmp(room, filled(number, LONGEST), info.length) == 0);
    }
    CHECK(number > 0 && a.failure.calls == 1 && a.failure.status == UCS_ERR_CONNECTION_RESET);
    return number < completed ? completed - number : 0;
}

static void die(void) { raise(SIGKILL); }

static void exit_at_once(void) { exit(0); }

static void destroy_the_worker(void) {
    ucp_worker_destroy(a.worker);
    die();
}

static void close_by_force(void) {
    ucp_request_param_t force = with_flags(UCP_EP_CLOSE_FLAG_FORCE);
    DONE(ucp_ep_close_nbx(a.ep, &force));
    destroy_the_worker();
}

static void close_and_die(void) {
    DONE(ucp_ep_close_nbx(a.ep, &plain));
    die();
}

OWN_CASE(completed_sends_survive_a_death_after_a_flushing_close) { CHECK(losses(close_and_die) == 0); }

OWN_CASE(completed_sends_survive_close) { CHECK(losses(close_by_force) == 0); }

OWN_CASE(completed_sends_survive_destroying_the_worker) { CHECK(losses(destroy_the_worker) == 0); }

OWN_CASE(completed_sends_survive_exit) { CHECK(losses(exit_at_once) == 0); }

OWN_CASE(a_killed_sender_leaves_a_prefix_and_then_an_error) {
    CHECK(losses(die) == 0 || strstr(getenv("UCX_TLS"), "tcp"));
}
