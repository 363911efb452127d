//! What no MPI test can see: names, listeners, sleeping in a wait, and what must stay out of the tree.

use std::path::Path;
use std::time::{Duration, Instant};

use rucx_ucs::config::Config;
use rucx_ucs::tree::snapshot::Snapshot;
use rucx_ucs::tree::{self, Dir, Node, SNAPSHOT_FILE};

use crate::{Access, AmId, Context, Multi, RemoteKey, Tag, settings};

fn context(name: &str, transports: &str) -> Context {
    let mut config = Config::defaults(&settings::schema());
    config.set("TLS", transports).unwrap();
    config.set("NET_DEVICES", "lo").unwrap();
    config.set("LINGER", "0").unwrap();
    Context::named(name, config).unwrap()
}

fn text(path: &str) -> String {
    tree::read(path).text(path).unwrap_or_else(|| panic!("there is no {path}")).into()
}

fn only_entry(path: &str) -> String {
    let tree: Dir = tree::list(path);
    let Some(Node::Dir(dir)) = tree.get(path) else { panic!("there is no {path}") };
    let [(name, _)] = dir.entries().collect::<Vec<_>>()[..] else { panic!("{path} holds {dir:?}") };
    Path::new(path).join(name).display().to_string()
}

fn wait_until(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !condition() {
        assert!(Instant::now() < deadline);
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[test]
fn a_sleeping_worker_is_read_under_any_name_and_leaves_when_dropped() {
    const PATH: &str = "ucp/context/..%2Fa%0A/worker/%2E%2E";
    let worker = context("../a\n", "sm,self").worker_with(Multi, "..").unwrap();
    let ep = worker.connect(worker.address()).unwrap();
    std::thread::scope(|threads| {
        threads.spawn(|| worker.recv_blocking(Tag(7), &mut [0; 12]).unwrap());
        wait_until(|| {
            let snapshot: Snapshot = serde_json::from_str(&text(SNAPSHOT_FILE)).unwrap();
            snapshot
                .workers
                .iter()
                .any(|worker| worker.path == PATH && worker.asleep && worker.posted.count == 1)
        });
        let posted = text(&format!("{PATH}/posted"));
        ep.send_blocking(Tag(7), b"wake").unwrap();
        assert!(
            posted.starts_with("receive tag=0x0000000000000007 mask=0xffffffffffffffff size=12 "),
            "{posted}"
        );
    });
    assert_eq!(text(&format!("{PATH}/posted")), "");
    assert_eq!(text(&format!("{PATH}/thread_mode")), "multi\n");
    drop((ep, worker));
    assert_eq!(tree::list(PATH).get(PATH), None);
}

#[test]
fn a_listeners_endpoints_show_their_sockets_and_how_they_ended() {
    const SERVER: &str = "ucp/context/sockets/worker/server";
    let context = context("sockets", "sm,self");
    let [server, client] = ["server", "client"].map(|name| context.worker_with(Multi, name).unwrap());
    let listener = server.listen(([127, 0, 0, 1], 0).into()).unwrap();
    let (shown, port) =
        (only_entry(&format!("{SERVER}/listener")), format!("{}\n", listener.local_address().port()));
    assert_eq!([text(&format!("{shown}/ip")), text(&format!("{shown}/port"))], ["127.0.0.1\n", &port]);

    let dialled = client.dial(listener.local_address()).unwrap();
    let _accepted = server.accept(listener.next_request().wait()).unwrap();
    let ep = only_entry(&format!("{SERVER}/ep"));
    let file = |name: &str| text(&format!("{ep}/{name}"));
    wait_until(|| file("state") == "connected\n");
    assert_eq!([file("local_address/port"), file("remote_address/IPv4")], [&port, "127.0.0.1\n"]);

    drop((dialled, client));
    wait_until(|| file("state") != "connected\n");
    assert_eq!(file("state"), "closed\n");
    assert!(file("error").contains("has closed its connection"));
}

/// The ways in which a careless format would print eight bytes.
fn spellings(word: u64) -> impl Iterator<Item = String> {
    [word, word.swap_bytes()].into_iter().flat_map(|word| {
        let bytes = word.to_be_bytes();
        let listed = bytes.map(|byte| byte.to_string());
        let text = String::from_utf8_lossy(&bytes).into();
        [
            word.to_string(),
            format!("{word:x}"),
            format!("{word:X}"),
            listed.join(","),
            listed.join(", "),
            text,
        ]
    })
}

#[test]
fn no_payload_key_or_secret_is_anywhere_in_the_tree() {
    const PAYLOAD: [u8; 8] = *b"Zq7#kV2w";
    let payload = |words| PAYLOAD.repeat(words);
    for transport in ["shm", "tcp"] {
        let workers = ["a", "b"].map(|name| context(name, transport).worker_with(Multi, name).unwrap());
        let [a, b] = &workers;
        let ep = a.connect(b.address()).unwrap();
        let regions = [
            b.context().allocate(64, Access::all()).unwrap(),
            b.context().register(payload(8), Access::all()).unwrap(),
        ];
        let keys = regions.each_ref().map(|region| RemoteKey::unpack(&region.packed_key()).unwrap());
        let mut hidden = vec![u64::from_be_bytes(PAYLOAD)];
        hidden.extend(workers.iter().map(|worker| worker.address().contents().secret.0));
        hidden.extend(regions.iter().map(|region| region.id().0));

        keys.iter().for_each(|key| drop(ep.put(key, 0, payload(8)).wait().unwrap()));
        ep.send_am_blocking(AmId(1), &PAYLOAD, &PAYLOAD).unwrap();
        ep.stream_send(payload(1)).wait().unwrap();
        ep.flush().wait().unwrap();
        drop(regions);
        // Errors are shown too.
        assert!(keys.iter().all(|key| ep.get(key, 0, payload(1)).wait().is_err()));
        let _sends = [1, 1 << 18].map(|words| ep.send_sync(Tag(1), payload(words)));
        let _receive = b.recv(Tag(2), payload(1));
        wait_until(|| {
            workers.iter().for_each(|worker| _ = worker.progress());
            text("ucp/context/b/worker/b/unexpected").matches("tag=0x0000000000000001").count() == 2
        });

        let everything = format!("{:?}", tree::read(""));
        assert!(everything.contains(SNAPSHOT_FILE) && everything.contains("size=2097152"));
        for spelling in hidden.into_iter().flat_map(spellings) {
            assert!(!everything.contains(&spelling), "{spelling} is shown over {transport}");
        }
    }
}
