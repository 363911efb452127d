#include "process.h"

#include <sys/prctl.h>

char their_address[4096];
static int line;

pid_t fork_peer(void) {
    int ends[2];
    CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0);
    pid_t child = fork();
    CHECK(child >= 0);
    line = ends[!child];
    close(ends[!!child]);
    // A case that fails must not leave a stopped or spinning process.
    if (!child) CHECK(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0);
    if (!child || !a.worker) open_peer(&a);
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    OK(ucp_worker_query(a.worker, &attr));
    tell(attr.address, attr.address_length);
    ucp_worker_release_address(a.worker, attr.address);
    CHECK(read(line, their_address, sizeof their_address) > 0);
    connect_to(&a, (ucp_address_t *)their_address);
    return child;
}

void exchange_greetings(void) {
    const ucp_tag_t GREETING = 0x4e110;
    DONE(ucp_tag_send_nbx(a.ep, "", 0, GREETING, &plain));
    DONE(ucp_tag_recv_nbx(a.worker, NULL, 0, GREETING, EXACT, &plain));
}

void tell(const void *note, size_t size) { CHECK(write(line, note, size) == (ssize_t)size); }

void hear(void *note, size_t room) {
    ssize_t size;
    UNTIL((size = recv(line, note, room, MSG_DONTWAIT)) >= 0);
    CHECK(size > 0);
}

void kill_peer(pid_t peer) { CHECK(kill(peer, SIGKILL) == 0 && waitpid(peer, NULL, 0) == peer); }

void await_peer(pid_t peer) {
    int status;
    UNTIL(waitpid(peer, &status, WNOHANG) == peer);
    CHECK(status == 0);
}
