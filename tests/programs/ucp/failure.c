// Peers in processes of their own, which die or stand still.
#include "process.h"

#include <dlfcn.h>

// Whether the peer also starts a large send, with tag 2.
static bool announces;

// Forks a peer that sends `a` one word and then stops, and connects `a` to it.
static pid_t start_peer(void) {
    pid_t child = fork_peer();
    if (!child) {
        if (announces) CHECK(UCS_PTR_IS_PTR(ucp_tag_send_sync_nbx(a.ep, zeroed(LARGE), LARGE, 2, &plain)));
        DONE(ucp_tag_send_nbx(a.ep, "last", 5, 1, &plain));
        DONE(ucp_ep_flush_nbx(a.ep, &plain));
        raise(SIGSTOP);
        _Exit(1);
    }
    UNTIL(waitpid(child, NULL, WUNTRACED | WNOHANG) == child);
    return child;
}

// Kills the peer while a send to it is pending, and returns how that ended.
static ucs_status_t lose_peer(void) {
    pid_t peer = start_peer();
    void *send = ucp_tag_send_sync_nbx(a.ep, zeroed(LARGE), LARGE, 0, &plain);
    kill_peer(peer);
    return finish(send);
}

OWN_CASE(a_dead_peer_fails_its_requests_and_calls_the_handler_once) {
    handle_errors(&a);
    EXPECT(lose_peer(), UCS_ERR_CONNECTION_RESET);
    UNTIL(a.failure.calls);
    char word[5];
    DONE(ucp_tag_recv_nbx(a.worker, word, sizeof word, 1, EXACT, &plain));
    CHECK(strcmp(word, "last") == 0);
    EXPECT(finish(ucp_tag_send_nbx(a.ep, "", 1, 0, &plain)), UCS_ERR_CONNECTION_RESET);
    DONE(ucp_ep_close_nbx(a.ep, &plain));
    CHECK(a.failure.calls == 1 && a.failure.status == UCS_ERR_CONNECTION_RESET);
}

enum { NUMBERS = 3000 };

static ucs_status_t count_up(void *next, const void *header, size_t header_length, void *data, size_t length,
                             const ucp_am_recv_param_t *param) {
    CHECK(length == sizeof(int) && memcmp(data, next, length) == 0 && !a.failure.calls);
    ++*(int *)next;
    return UCS_OK;
}

OWN_CASE(a_death_is_reported_after_a_run_of_short_active_messages) {
    handle_errors(&a);
    int next = 0;
    pid_t child = fork_peer();
    if (!child) {
        for (int number = 0; number < NUMBERS; number++)
            DONE(ucp_am_send_nbx(a.ep, 7, NULL, 0, &number, sizeof number, &plain));
        DONE(ucp_ep_flush_nbx(a.ep, &plain));
        raise(SIGKILL);
    }
    ucp_am_handler_param_t params = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                                                   UCP_AM_HANDLER_PARAM_FIELD_ARG,
                                     .id = 7,
                                     .cb = count_up,
                                     .arg = &next};
    OK(ucp_worker_set_am_recv_handler(a.worker, &params));
    UNTIL(a.failure.calls);
    CHECK(next == NUMBERS && waitpid(child, NULL, 0) == child);
}

static void close_endpoint(void *seen, ucp_ep_h ep, ucs_status_t status) {
    void *close = ucp_ep_close_nb(ep, UCP_EP_CLOSE_MODE_FORCE);
    if (UCS_PTR_IS_PTR(close)) ucp_request_free(close);
    ((seen_t *)seen)->calls++;
}

static char *transports(void) {
    connect_pair();
    ucp_transport_entry_t lanes[8];
    ucp_ep_attr_t attr = {.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS,
                          .transports = {lanes, COUNT(lanes), sizeof *lanes}};
    OK(ucp_ep_query(a.ep, &attr));
    char *names = zeroed(256);
    for (unsigned i = 0; i < attr.transports.num_entries; i++) strcat(names, lanes[i].transport_name);
    close_peer(&a);
    close_peer(&b);
    return names;
}

OWN_CASE(asking_to_hear_of_errors_keeps_shared_memory) {
    setenv("UCX_TLS", "sm,tcp", 1);
    char *without = transports();
    handle_errors(&a);
    handle_errors(&b);
    CHECK(strstr(without, "shm") && strcmp(transports(), without) == 0);
}

OWN_CASE(an_error_handler_closes_its_endpoint) {
    handle_errors(&a);
    a.ep_params.err_handler.cb = close_endpoint;
    CHECK(UCS_STATUS_IS_ERR(lose_peer()));
    settle();
    CHECK(a.failure.calls == 1);
}

// Loads a library with an MPI's entry point, as Python does: where a global lookup does not find it.
static void load_an_mpi(void) {
    char library[] = "/tmp/rucx-test-XXXXXX", command[128];
    CHECK(mkstemp(library) >= 0);
    sprintf(command, "echo 'void PMPI_Init(void) {}' | ${CC:-cc} -shared -x c - -o %s", library);
    CHECK(system(command) == 0 && dlopen(library, RTLD_NOW | RTLD_LOCAL) && unlink(library) == 0);
}

OWN_CASE(an_unhandled_failure_ends_an_mpi_and_says_why) {
    load_an_mpi();
    int output[2], status;
    CHECK(pipe(output) == 0);
    pid_t child = fork();
    if (!child) {
        dup2(output[1], STDERR_FILENO);
        lose_peer();
        _Exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) == 1);
    char said[4096] = "", peer[256];
    CHECK(gethostname(peer, sizeof peer) == 0);
    CHECK(read(output[0], said, sizeof said - 1) > 0);
    CHECK(strstr(said, "tagged send failed") && strstr(said, peer) && strstr(said, "UCX_UNHANDLED_ERRORS=return"));
}

OWN_CASE(any_other_process_gets_the_status) { EXPECT(lose_peer(), UCS_ERR_CONNECTION_RESET); }

OWN_CASE(an_mpi_outlives_a_client_whose_endpoint_it_has_closed) {
    load_an_mpi();
    handle_errors(&a);
    announces = true;
    kill_peer(start_peer());
    UNTIL(a.failure.calls);
    DONE(ucp_ep_close_nbx(a.ep, &plain));
    EXPECT(finish(ucp_tag_recv_nbx(a.worker, zeroed(LARGE), LARGE, 2, EXACT, &plain)), UCS_ERR_CONNECTION_RESET);
}

OWN_CASE(an_mpi_outlives_a_flush_that_has_lost_nothing) {
    load_an_mpi();
    kill_peer(start_peer());
    UNTIL(finish(ucp_ep_flush_nbx(a.ep, &plain)) == UCS_ERR_CONNECTION_RESET);
}

OWN_CASE(closing_fails_if_a_send_was_lost_unseen) {
    pid_t peer = start_peer();
    ucp_request_free(ucp_tag_send_sync_nbx(a.ep, zeroed(LARGE), LARGE, 0, &plain));
    kill_peer(peer);
    EXPECT(finish(ucp_ep_close_nbx(a.ep, &plain)), UCS_ERR_CONNECTION_RESET);
}

OWN_CASE(an_unhandled_failure_is_returned_on_request) {
    load_an_mpi();
    setenv("UCX_UNHANDLED_ERRORS", "return", 1);
    EXPECT(lose_peer(), UCS_ERR_CONNECTION_RESET);
}

OWN_CASE(closing_towards_a_dead_peer_succeeds) {
    pid_t peer = start_peer();
    kill_peer(peer);
    DONE(ucp_disconnect_nb(a.ep));
}

OWN_CASE(a_forked_child_cannot_harm_its_parents_handles) {
    connect_pair();
    exchange(&a, &b, 8);
    int status;
    pid_t child = fork();
    if (!child) {
        EXPECT(finish(ucp_tag_send_nbx(a.ep, "child", 6, 0xec, &plain)), UCS_ERR_INVALID_PARAM);
        CHECK(ucp_worker_progress(a.worker) == 0);
        DONE(ucp_ep_close_nbx(a.ep, &plain));
        close_peer(&a);
        close_peer(&b);
        connect_pair();
        exchange(&a, &b, LARGE);
        exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    exchange(&a, &b, LARGE);
}

// C programs, unlike Rust's, die of SIGPIPE.
OWN_CASE(sending_to_a_dead_peer_raises_no_signal_and_no_disposition_changes) {
    struct sigaction before[NSIG] = {0}, after[NSIG] = {0};
    sigset_t mask;
    signal(SIGPIPE, SIG_DFL);
    CHECK(sigemptyset(&mask) == 0 && sigprocmask(SIG_SETMASK, &mask, NULL) == 0);
    for (int number = 1; number < NSIG; number++) sigaction(number, NULL, &before[number]);
    handle_errors(&a);
    pid_t peer = start_peer();
    kill_peer(peer);
    // With no progress in between, these reach the closed socket before its end is noticed.
    for (int count = 0; count < 50; count++) {
        void *send = ucp_tag_send_nbx(a.ep, zeroed(1000), 1000, 0, &plain);
        if (UCS_PTR_IS_PTR(send)) ucp_request_free(send);
        usleep(30);
    }
    UNTIL(a.failure.calls);
    for (int number = 1; number < NSIG; number++) {
        sigaction(number, NULL, &after[number]);
        CHECK(after[number].sa_handler == before[number].sa_handler);
    }
    CHECK(sigprocmask(SIG_SETMASK, NULL, &mask) == 0);
    for (int number = 1; number < NSIG; number++) CHECK(sigismember(&mask, number) != 1);
}

// MPICH would take the failure for a success, and compute on the buffer.
OWN_CASE(an_unhandled_receive_of_a_dead_peers_message_ends_an_mpi) {
    load_an_mpi();
    int output[2], status;
    CHECK(pipe(output) == 0);
    pid_t child = fork();
    if (!child) {
        setenv("UCX_RNDV_THRESH", "1M", 1);
        announces = true;
        pid_t peer = start_peer();
        ucp_tag_recv_info_t info;
        UNTIL(ucp_tag_probe_nb(a.worker, 2, EXACT, 0, &info));
        kill_peer(peer);
        dup2(output[1], STDERR_FILENO);
        finish(ucp_tag_recv_nbx(a.worker, zeroed(LARGE), LARGE, 2, EXACT, &plain));
        _Exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) == 1);
    char said[4096] = "";
    CHECK(read(output[0], said, sizeof said - 1) > 0 && strstr(said, "receive failed"));
}

OWN_CASE(a_stopped_peer_is_not_dead) {
    enum { SIZE = 16 << 20 };
    setenv("UCX_TCP_PARTITION_TIMEOUT", "200ms", 1);
    handle_errors(&a);
    pid_t peer = fork_peer();
    exchange_greetings();
    char *message = filled(1, SIZE), *copy = zeroed(SIZE);
    size_t length;
    ucp_request_param_t whole = with_flags(UCP_STREAM_RECV_FLAG_WAITALL);
    if (!peer) {
        // Taking one stream's worth first widens the credit, so that the next one fills the window.
        DONE(ucp_stream_recv_nbx(a.ep, copy, SIZE, &length, &whole));
        void *receive = ucp_stream_recv_nbx(a.ep, memset(copy, 0, SIZE), SIZE, &length, &whole);
        raise(SIGSTOP);
        DONE(receive);
        CHECK(memcmp(copy, message, SIZE) == 0);
        exit(0);
    }
    DONE(ucp_stream_send_nbx(a.ep, message, SIZE, &plain));
    UNTIL(waitpid(peer, NULL, WUNTRACED | WNOHANG) == peer);
    void *send = ucp_stream_send_nbx(a.ep, message, SIZE, &plain);
    for (int round = 0; round < 60; round++) {
        progress();
        usleep(10000);
    }
    CHECK(UCS_PTR_IS_PTR(send) && ucp_request_check_status(send) == UCS_INPROGRESS && !a.failure.calls);
    CHECK(kill(peer, SIGCONT) == 0);
    DONE(send);
    await_peer(peer);
}
