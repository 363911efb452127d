//! Connecting by socket address.

use std::net::{SocketAddr, TcpListener};

use rucx_ucp::{ConnectionRequest, EndpointOptions, Listener, Status, Tag};

use crate::over_each_transport;
use crate::support::{LARGE, Pair, Transport, assert_same, finish_on, pattern, progress_until, status};

over_each_transport! { a_rejected_client_is_told }

over_each_transport! { apart:
    a_client_and_a_server_exchange_data_and_part,
    another_worker_can_accept,
    each_client_has_its_own_stream,
}

fn any_port() -> SocketAddr {
    "127.0.0.1:0".parse().unwrap()
}

fn next_request(pair: &Pair, listener: &Listener) -> ConnectionRequest {
    pair.until(|| listener.next_request().now())
}

fn a_client_and_a_server_exchange_data_and_part(transport: Transport) {
    let pair = Pair::new(transport);
    let listener = pair.b.listen(any_port()).unwrap();
    let options = EndpointOptions { client_id: Some(42), ..EndpointOptions::default() };
    let client = pair.a.dial_with(listener.local_address(), options).unwrap();
    let early = client.send(Tag(1), pattern(1, LARGE));

    let request = next_request(&pair, &listener);
    let client_address = request.client_address();
    assert_eq!(request.client_id(), Some(42));
    let server = pair.b.accept(request).unwrap();
    assert_same(&pair.finish(pair.b.recv(Tag(1), vec![0u8; LARGE])).unwrap().1, &pair.finish(early).unwrap());
    assert_eq!(client.info().unwrap().sockets, Some((client_address, listener.local_address())));
    assert_eq!(server.info().unwrap().sockets, Some((listener.local_address(), client_address)));
    drop(listener);

    pair.finish(server.stream_send("bye")).unwrap();
    pair.finish(server.close()).unwrap();
    assert_eq!(pair.finish(client.stream_recv_exact(vec![0u8; 3])).unwrap().1, b"bye");
    assert_eq!(status(pair.finish(client.stream_recv(vec![0u8; 1]))), Status::NotConnected);
    pair.until(|| client.failure().now());
    pair.finish(client.close()).unwrap();
}

fn a_rejected_client_is_told(transport: Transport) {
    let pair = Pair::new(transport);
    let listener = pair.b.listen(any_port()).unwrap();
    let client = pair.a.dial(listener.local_address()).unwrap();
    let send = client.send(Tag(1), "let me in");
    drop(next_request(&pair, &listener));
    assert_eq!(status(pair.finish(send)), Status::Rejected);
    assert_eq!(pair.until(|| client.failure().now()).status(), Status::Rejected);
    assert_eq!(pair.b.probe(Tag(1)).now(), None);
}

fn another_worker_can_accept(transport: Transport) {
    let pair = Pair::new(transport);
    let (listener, helper) = (pair.b.listen(any_port()).unwrap(), pair.b.context().worker().unwrap());
    let client = pair.a.dial(listener.local_address()).unwrap();
    let _server = helper.accept(next_request(&pair, &listener)).unwrap();
    let (send, workers) = (client.send(Tag(1), "hi"), [&pair.a, &helper]);
    assert_eq!(finish_on(&workers, helper.recv(Tag(1), vec![0u8; 2])).unwrap().1, b"hi");
    finish_on(&workers, send).unwrap();
}

fn each_client_has_its_own_stream(transport: Transport) {
    let pair = Pair::new(transport);
    let listener = pair.b.listen(any_port()).unwrap();
    let dial = |id| {
        let options = EndpointOptions { client_id: Some(id), ..EndpointOptions::default() };
        pair.a.dial_with(listener.local_address(), options).unwrap()
    };
    let clients: Vec<_> = (0..20).map(dial).collect();
    let mut servers = Vec::new();
    for _ in &clients {
        let request = next_request(&pair, &listener);
        let id = request.client_id().unwrap();
        let server = pair.b.accept(request).unwrap();
        servers.push((server.stream_send(vec![id]), server));
    }
    for (id, client) in (0..).zip(&clients) {
        assert_eq!(pair.finish(client.stream_recv_exact(vec![0u64])).unwrap().1, [id]);
    }
}

/// The connection is the two endpoints' own, which `self` cannot provide.
#[test]
fn a_worker_dials_its_own_listener_over_shm_or_tcp() {
    for (transports, works) in [("sm,self", true), ("tcp", true), ("self", false)] {
        let pair = Pair::with(Transport::Local, &[("TLS", transports)]);
        let listener = pair.b.listen(any_port()).unwrap();
        let client = pair.a.dial(listener.local_address()).unwrap();
        let server = pair.b.accept(next_request(&pair, &listener)).unwrap();
        match pair.finish(client.stream_send("hi")) {
            Ok(_) if works => assert_eq!(pair.finish(server.stream_recv(vec![0u8; 2])).unwrap().1, b"hi"),
            Err(failed) if !works => assert!(failed.to_string().contains("UCX_TLS"), "{failed}"),
            sent => panic!("over {transports}: {sent:?}"),
        }
    }
}

#[test]
fn a_taken_port_is_named() {
    let taken = TcpListener::bind(any_port()).unwrap();
    let address = taken.local_addr().unwrap();
    let error = Transport::Tcp.context().worker().unwrap().listen(address).unwrap_err();
    assert_eq!(error.status(), Status::Busy);
    assert!(error.to_string().contains(&address.to_string()), "{error}");
}

#[test]
fn dialling_a_closed_listener_names_it() {
    let worker = Transport::Tcp.context().worker().unwrap();
    let address = worker.listen(any_port()).unwrap().local_address();
    let error = match worker.dial(address) {
        Ok(client) => progress_until(&[&worker], || client.failure().now()),
        Err(error) => error,
    };
    assert!(error.to_string().contains(&address.to_string()), "{error}");
    assert_eq!(error.status(), Status::NotConnected);
}

/// The end that closes first keeps its port for a minute, and here that is the server.
#[test]
fn a_port_that_the_kernel_chose_can_be_listened_on_again() {
    let pair = Pair::new(Transport::Tcp);
    let listener = pair.b.listen(any_port()).unwrap();
    let address = listener.local_address();
    let client = pair.a.dial(address).unwrap();
    let server = pair.b.accept(next_request(&pair, &listener)).unwrap();
    pair.finish(server.stream_send("bye")).unwrap();
    pair.finish(server.close()).unwrap();
    pair.until(|| client.failure().now());
    drop(listener);
    let _again = pair.b.listen(address).unwrap();
    assert_eq!(pair.b.listen(address).unwrap_err().status(), Status::Busy);
}
