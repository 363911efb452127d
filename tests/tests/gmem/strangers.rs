//! What a store and a rank do about those who do not belong. Every socket here is the test's own.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;

use rucx_gmem::{Group, Secret, Server, Status};

use crate::in_process::*;
use crate::site::PATIENCE;

const WORDS: &[u8] = b"a secret that never travels";

fn secret() -> Secret {
    Secret::new(WORDS).unwrap()
}

fn dial(server: &Server) -> TcpStream {
    let stream = TcpStream::connect(server.url().trim_start_matches("tcp://")).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("tcp://{}", listener.local_addr().unwrap());
    (listener, url)
}

/// All that comes until the other side hangs up, which it must do.
fn drain(mut stream: &TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    let end = stream.read_to_end(&mut bytes);
    assert!(end.is_ok() || end.is_err_and(|error| error.kind() == io::ErrorKind::ConnectionReset));
    bytes
}

/// Runs `part` with a URL that leads to `server`, and gives what the rank and the store said. The relay adds
/// `afterword` to what the rank said.
fn record(server: &Server, afterword: &[u8], part: impl FnOnce(&str)) -> [Vec<u8>; 2] {
    let (listener, url) = listen();
    let forward = |mut from: &TcpStream, mut to: &TcpStream, afterword: &[u8]| {
        let (mut all, mut bytes) = (Vec::new(), [0; 4096]);
        while let Ok(len @ 1..) = from.read(&mut bytes) {
            all.extend(&bytes[..len]);
            let _ = to.write_all(&bytes[..len]);
        }
        // After garbage it is the store that must hang up.
        let _ = if afterword.is_empty() { to.shutdown(Shutdown::Write) } else { to.write_all(afterword) };
        all
    };
    thread::scope(|threads| {
        let relay = threads.spawn(|| {
            let (rank, store) = (listener.accept().unwrap().0, dial(server));
            let ways = [(&rank, &store, afterword), (&store, &rank, &[])];
            together(&ways, |&(from, to, afterword)| forward(from, to, afterword))
        });
        part(&url);
        relay.join().unwrap().try_into().unwrap()
    })
}

#[test]
fn only_the_same_secret_admits_a_rank() {
    let (open, guarded) = (server(), Server::start("tcp://127.0.0.1:0", secret()).unwrap());
    for (server, secret) in
        [(&guarded, Secret::default()), (&guarded, Secret::new("a guess").unwrap()), (&open, secret())]
    {
        assert_fails(
            Group::connect(rank(server, 1, 0).secret(secret)),
            Status::Rejected,
            "not have the same secret",
        );
    }
    Group::connect(rank(&guarded, 1, 0).secret(secret())).unwrap().barrier().unwrap();
    assert_eq!(format!("{:?}", secret()), "Secret(hidden)");
}

#[test]
fn the_secret_is_not_sent_and_a_recording_admits_neither_side() {
    let server = Server::start("tcp://127.0.0.1:0", secret()).unwrap();
    let connect = |url: &str| Group::connect(options(url, 2, "sm").standalone_store().secret(secret()));
    let [said, heard] =
        record(&server, &[], |url| connect(url).unwrap().store().add("visits", 1).map(drop).unwrap());
    let holds = |bytes: &[u8], part: &[u8]| bytes.windows(part.len()).any(|window| window == part);
    assert!(holds(&said, b"visits") && !holds(&said, &WORDS[..8]) && !holds(&heard, &WORDS[..8]));

    let mut replay = dial(&server);
    replay.write_all(&said).unwrap();
    drain(&replay);
    assert_eq!(connect(&server.url()).unwrap().store().add("visits", 0), Ok(1));

    let (listener, url) = listen();
    thread::scope(|threads| {
        threads
            .spawn(|| listener.accept().map(|(mut rank, _)| rank.write_all(&heard).map(|()| drain(&rank))));
        assert_fails(connect(&url), Status::Rejected, "not have the same secret");
    });
}

#[test]
fn strays_are_dropped_and_the_silent_delay_nobody() {
    let (server, [group]) = world();
    let _silent = [(); 20].map(|()| dial(&server));
    let frame = |len: u32, body: &[u8]| [&[0; 8][..], &len.to_le_bytes(), body].concat();
    for bytes in
        [b"GET / HTTP/1.1\r\n\r\n".to_vec(), frame(u32::MAX, &[]), frame(0, &[]), frame(64, &[0xff; 64])]
    {
        let mut stray = dial(&server);
        stray.write_all(&bytes).unwrap();
        drain(&stray);
        group.barrier().unwrap();
    }
}

#[test]
fn a_rank_that_sends_garbage_is_dropped_and_the_others_carry_on() {
    let server = server();
    let witness = Group::connect(rank(&server, 2, 0)).unwrap();
    let lost = witness.store().watch_lost_ranks().unwrap();
    for garbage in [&[0xff; 40][..], &[0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0x7f]] {
        record(&server, garbage, |url| {
            drop(Group::connect(options(url, 2, "sm").standalone_store()).unwrap())
        });
        assert_eq!(lost.next_rank(PATIENCE).unwrap().0, 1);
    }
    assert_eq!(witness.store().add("still here", 1), Ok(1));
}

#[test]
fn a_server_of_something_else_is_named_as_such() {
    let (listener, url) = listen();
    thread::scope(|threads| {
        threads.spawn(|| {
            listener
                .accept()
                .map(|(mut rank, _)| rank.write_all(b"220 mail is ready\r\n").map(|()| drain(&rank)))
        });
        assert_fails(
            Group::connect(options(&url, 2, "sm").standalone_store()),
            Status::Rejected,
            "does not speak",
        );
    });
}

#[test]
#[ignore = "takes ten seconds"]
fn a_silent_connection_is_dropped() {
    let server = server();
    assert!(!drain(&dial(&server)).is_empty());
}
