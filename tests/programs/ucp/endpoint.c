// Endpoints: queries, closing, and connecting through a listener.
#include "harness.h"

#include <arpa/inet.h>

static double estimate(size_t size) {
    ucp_ep_evaluate_perf_param_t question = {UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE, size};
    ucp_ep_evaluate_perf_attr_t answer = {.field_mask = UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME};
    OK(ucp_ep_evaluate_perf(a.ep, &question, &answer));
    return answer.estimated_time;
}

CASE(an_endpoint_describes_itself) {
    a.ep_params = (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_USER_DATA, .user_data = &a};
    connect_pair();
    ucp_transport_entry_t lanes[8];
    ucp_ep_attr_t attr = {.field_mask = UCP_EP_ATTR_FIELD_USER_DATA | UCP_EP_ATTR_FIELD_TRANSPORTS,
                          .transports = {lanes, COUNT(lanes), sizeof *lanes}};
    OK(ucp_ep_query(a.ep, &attr));
    CHECK(attr.user_data == &a && attr.transports.num_entries > 0);
    bool over_tcp = strstr(getenv("UCX_TLS"), "tcp") && !strstr(getenv("UCX_TLS"), "sm");
    CHECK((strcmp(lanes[0].transport_name, "tcp") == 0) == over_tcp && lanes[0].device_name[0]);
    CHECK(strstr(PRINTED(ucp_ep_print_info(a.ep, stream)), lanes[0].transport_name));
    CHECK(0 < estimate(8) && estimate(8) < 1e-3 && estimate(LARGE) > 10 * estimate(8));

    DONE(ucp_ep_modify_nb(a.ep, &(ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_USER_DATA, .user_data = &b}));
    OK(ucp_ep_query(a.ep, &attr));
    CHECK(attr.user_data == &b);
    attr.field_mask = UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR;
    EXPECT(ucp_ep_query(a.ep, &attr), UCS_ERR_NOT_CONNECTED);
}

OWN_CASE(an_endpoint_keeps_its_name) {
    a.ep_params =
        (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_NAME, .name = "a name that is longer than the room"};
    connect_pair();
    ucp_ep_attr_t attr = {.field_mask = UCP_EP_ATTR_FIELD_NAME};
    OK(ucp_ep_query(a.ep, &attr));
    CHECK(strlen(attr.name) == UCP_ENTITY_NAME_MAX - 1 && strstr(a.ep_params.name, attr.name));
}

CASE(closing_delivers_what_was_sent) {
    for (int way = 0; way < 3; way++) {
        connect_pair();
        int values[300], value;
        for (int i = 0; i < 300; i++) {
            values[i] = i;
            void *send = ucp_tag_send_nbx(a.ep, &values[i], sizeof value, 0, &plain);
            if (UCS_PTR_IS_PTR(send)) ucp_request_free(send);
        }
        DONE(way == 0   ? ucp_ep_close_nbx(a.ep, &plain)
             : way == 1 ? ucp_ep_close_nb(a.ep, UCP_EP_CLOSE_MODE_FLUSH)
                        : ucp_disconnect_nb(a.ep));
        for (int i = 0; i < 300; i++) {
            DONE(ucp_tag_recv_nbx(b.worker, &value, sizeof value, 0, 0, &plain));
            CHECK(value == i);
        }
        close_peer(&a);
        close_peer(&b);
    }
}

CASE(a_forced_close_cancels_what_is_pending) {
    handle_errors(&a);
    handle_errors(&b);
    connect_pair();
    void *send = ucp_tag_send_nbx(a.ep, zeroed(LARGE), LARGE, 0, &plain);
    ucp_request_param_t force = with_flags(UCP_EP_CLOSE_FLAG_FORCE);
    DONE(ucp_ep_close_nbx(a.ep, &force));
    EXPECT(finish(send), UCS_ERR_CANCELED);
    CHECK(a.failure.calls == 0);
}

static int cancelled_before_close = -1;

static void count_cancelled(void *request, ucs_status_t status, void *seen) {
    CHECK(request && status == UCS_OK);
    cancelled_before_close = ((seen_t *)seen)->calls;
}

OWN_CASE(a_forced_close_calls_back_after_what_it_has_cancelled) {
    connect_pair();
    exchange(&a, &b, 8);
    seen_t sent = {0};
    ucp_request_param_t noting = noting_send(&sent), force = with_flags(UCP_EP_CLOSE_FLAG_FORCE);
    CHECK(UCS_PTR_IS_PTR(ucp_tag_send_sync_nbx(a.ep, "unmatched", 9, 77, &noting)));
    force.op_attr_mask |= UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    force.cb.send = count_cancelled, force.user_data = &sent;
    DONE(ucp_ep_close_nbx(a.ep, &force));
    CHECK(cancelled_before_close == 1 && sent.status == UCS_ERR_CANCELED);
}

static ucp_conn_request_h client;

static void hold_client(ucp_conn_request_h request, void *arg) {
    CHECK(arg == &client);
    client = request;
}

static void accepted(ucp_ep_h ep, void *peer) { ((peer_t *)peer)->ep = ep; }

static ucp_listener_params_t deciding(void) {
    return (ucp_listener_params_t){.field_mask = UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
                                   .conn_handler = {hold_client, &client}};
}

static struct sockaddr_storage server;
static const ucs_sock_addr_t server_address = {(struct sockaddr *)&server, sizeof server};

static in_port_t port_of(const struct sockaddr_storage *address) { return ((struct sockaddr_in *)address)->sin_port; }

// Opens both peers, with `b` listening on a free port of the loopback address.
static ucp_listener_h listen_on(sa_family_t family, ucp_listener_params_t params) {
    open_peer(&a);
    open_peer(&b);
    server = (struct sockaddr_storage){.ss_family = family};
    if (family == AF_INET)
        ((struct sockaddr_in *)&server)->sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    else
        ((struct sockaddr_in6 *)&server)->sin6_addr = in6addr_loopback;
    params.field_mask |= UCP_LISTENER_PARAM_FIELD_SOCK_ADDR;
    params.sockaddr = server_address;
    ucp_listener_h listener;
    OK(ucp_listener_create(b.worker, &params, &listener));
    ucp_listener_attr_t attr = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    OK(ucp_listener_query(listener, &attr));
    server = attr.sockaddr;
    CHECK(server.ss_family == family && port_of(&server) != 0);
    return listener;
}

static void call_server(void) {
    handle_errors(&a);
    a.ep_params.field_mask |= UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS;
    a.ep_params.flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER | UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID;
    a.ep_params.sockaddr = server_address;
    OK(ucp_ep_create(a.worker, &a.ep_params, &a.ep));
}

static void serve_a_client(sa_family_t family) {
    a.worker_params = (ucp_worker_params_t){.field_mask = UCP_WORKER_PARAM_FIELD_CLIENT_ID, .client_id = 0xc11e47};
    ucp_listener_h listener = listen_on(family, deciding());
    call_server();
    void *early = ucp_stream_send_nbx(a.ep, "early", 6, &plain);
    UNTIL(client);
    ucp_conn_request_attr_t who = {.field_mask =
                                       UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR | UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID};
    OK(ucp_conn_request_query(client, &who));
    CHECK(who.client_id == 0xc11e47 && who.client_address.ss_family == family);
    handle_errors(&b);
    b.ep_params.field_mask |= UCP_EP_PARAM_FIELD_CONN_REQUEST;
    b.ep_params.conn_request = client;
    OK(ucp_ep_create(b.worker, &b.ep_params, &b.ep));

    char copy[6];
    size_t length;
    ucp_request_param_t all = with_flags(UCP_STREAM_RECV_FLAG_WAITALL);
    DONE(ucp_stream_recv_nbx(b.ep, copy, sizeof copy, &length, &all));
    DONE(early);
    CHECK(strcmp(copy, "early") == 0);
    ucp_listener_destroy(listener);
    exchange(&b, &a, LARGE);
    ucp_ep_attr_t ends = {.field_mask = UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR | UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR};
    OK(ucp_ep_query(a.ep, &ends));
    CHECK(port_of(&ends.remote_sockaddr) == port_of(&server));
    CHECK(port_of(&ends.local_sockaddr) == port_of(&who.client_address));

    // This is how a server learns that its client has left.
    DONE(ucp_ep_close_nbx(a.ep, &plain));
    UNTIL(b.failure.calls);
    EXPECT(b.failure.status, UCS_ERR_CONNECTION_RESET);
    finish(ucp_ep_close_nb(b.ep, UCP_EP_CLOSE_MODE_FORCE));
}

CASE(a_listener_serves_a_client_over_ipv4) { serve_a_client(AF_INET); }

OWN_CASE(a_listener_serves_a_client_over_ipv6) { serve_a_client(AF_INET6); }

CASE(a_listener_accepts_without_asking) {
    ucp_listener_params_t params = {.field_mask = UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER,
                                    .accept_handler = {accepted, &b}};
    ucp_listener_h listener = listen_on(AF_INET, params);
    call_server();
    UNTIL(b.ep);
    exchange(&b, &a, 100);
    ucp_listener_destroy(listener);
}

CASE(a_rejected_client_is_told) {
    ucp_listener_h listener = listen_on(AF_INET, deciding());
    call_server();
    void *send = ucp_tag_send_sync_nbx(a.ep, "", 1, 0, &plain);
    UNTIL(client);
    OK(ucp_listener_reject(listener, client));
    EXPECT(finish(send), UCS_ERR_REJECTED);
    UNTIL(a.failure.calls);
    EXPECT(a.failure.status, UCS_ERR_REJECTED);
    ucp_listener_destroy(listener);
}

CASE(a_port_has_one_listener_and_a_closed_port_fails_its_client) {
    ucp_listener_h listener = listen_on(AF_INET, deciding()), second;
    ucp_listener_params_t params = deciding();
    params.field_mask |= UCP_LISTENER_PARAM_FIELD_SOCK_ADDR;
    params.sockaddr = server_address;
    EXPECT(ucp_listener_create(a.worker, &params, &second), UCS_ERR_BUSY);
    ucp_listener_destroy(listener);
    call_server();
    UNTIL(a.failure.calls);
    CHECK(UCS_STATUS_IS_ERR(a.failure.status) && !client);
}
