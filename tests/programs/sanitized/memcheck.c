// Cases for Memcheck. Every buffer starts uninitialised, so comparing it is an error unless what arrived counts as defined.
#include "../ucp/process.h"

static char *uninitialised(size_t size) {
    char *bytes = malloc(size);
    CHECK(bytes);
    return bytes;
}

CASE(received_bytes_are_defined) {
    pid_t peer = fork_peer();
    exchange_greetings();
    EACH_SIZE(size) {
        char *message = filled(1, size), *room = uninitialised(size);
        if (peer) {
            DONE(ucp_tag_recv_nbx(a.worker, room, size, 1, EXACT, &plain));
            CHECK(memcmp(room, message, size) == 0);
        } else {
            DONE(ucp_tag_send_nbx(a.ep, message, size, 1, &plain));
        }
    }
    if (peer) await_peer(peer);
}

CASE(bytes_that_are_put_or_got_are_defined) {
    connect_pair();
    EACH_SIZE(size) {
        for (int is_allocated = 0; is_allocated < 2; is_allocated++) {
            window_t window = open_window(is_allocated ? allocated(size) : mapped(uninitialised(size), size));
            char *message = filled(2, size), *room = uninitialised(size);
            DONE(ucp_put_nbx(a.ep, message, size, window.at, window.key, &plain));
            DONE(ucp_get_nbx(a.ep, room, size, window.at, window.key, &plain));
            CHECK(memcmp(window.bytes, message, size) == 0 && memcmp(room, message, size) == 0);
            close_window(window);
        }
    }
}

// Memcheck must report this one.
CASE(the_program_uses_a_byte_past_its_message) {
    connect_pair();
    char *message = filled(3, LARGE), *room = uninitialised(LARGE + 1);
    void *send = ucp_tag_send_nbx(a.ep, message, LARGE, 1, &plain);
    DONE(ucp_tag_recv_nbx(b.worker, room, LARGE + 1, 1, EXACT, &plain));
    DONE(send);
    if (room[LARGE] == 7) puts("seven");
}
