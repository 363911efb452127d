//! The store's keys, watches, numbers and global exit.
#![allow(unsafe_code)]

use std::sync::mpsc;
use std::time::Duration;
use std::{ptr, slice};

use rucx_gmem::{Group, Number, Rank, Secret, Server, Status, limits};
use rustix::fs::{MemfdFlags, fstat, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap};

use crate::in_process::*;
use crate::site::PATIENCE;

const MOMENT: Duration = Duration::from_millis(20);

#[test]
fn ranks_share_values() {
    let (_server, [one, other]) = world();
    let (ours, theirs) = (one.store(), other.store());
    assert_eq!(theirs.peek("key"), Ok(None));
    assert_fails(theirs.get("key", MOMENT), Status::TimedOut, "nobody set \"key\"");
    let got = together(&[true, false], |&sets| {
        if sets { ours.append("key", b"a").map(|_| vec![]) } else { theirs.get("key", PATIENCE) }
    });
    assert_eq!(got[1].as_deref(), Ok(&b"a"[..]));
    assert_eq!(theirs.append("key", b"bc"), Ok(3));
    assert_eq!(ours.compare_swap("key", None, b"no"), Ok(Some(b"abc".into())));
    assert_eq!(ours.compare_swap("key", Some(b"abc"), b"yes"), Ok(Some(b"abc".into())));
    assert_eq!(ours.compare_swap("new", Some(b""), b"no"), Ok(None));
    assert_eq!(ours.compare_swap("new", None, b"first"), Ok(None));
    assert_eq!(
        [theirs.peek("key"), theirs.peek("new")],
        [Ok(Some(b"yes".into())), Ok(Some(b"first".into()))]
    );
    assert_eq!([theirs.remove("key"), theirs.remove("key")], [Ok(true), Ok(false)]);

    let longest = crate::scenarios::pattern(limits::VALUE, 0);
    ours.set("long", &longest).unwrap();
    assert_fails(theirs.append("long", b"x"), Status::ExceedsLimit, "1048576");
    drop(one);
    assert!(other.store().get("long", PATIENCE).unwrap() == longest);
}

#[test]
fn a_value_that_is_too_long_is_not_even_read() {
    let ((_server, [group]), len) = (world(), limits::VALUE + 1);
    // The file gets pages only as they are read.
    let file = memfd_create("value", MemfdFlags::CLOEXEC).unwrap();
    ftruncate(&file, len as u64).unwrap();
    // SAFETY: it replaces nothing, and is never written or unmapped.
    let long = unsafe {
        let start = mmap(ptr::null_mut(), len, ProtFlags::READ, MapFlags::SHARED, &file, 0).unwrap();
        slice::from_raw_parts(start.cast(), len)
    };
    let store = group.store();
    for result in [
        store.set("key", long),
        store.append("key", long).map(drop),
        store.compare_swap("key", None, long).map(drop),
        store.compare_swap("key", Some(long), b"").map(drop),
    ] {
        assert_fails(result, Status::InvalidParam, "a value's length is 1048577");
    }
    assert_eq!(fstat(&file).unwrap().st_blocks, 0);
}

#[test]
fn every_addition_counts_once() {
    let (_server, groups) = world::<3>();
    let mut sums =
        together(&groups, |group| Vec::from_iter((0..50).map(|_| group.store().add("count", 1).unwrap())))
            .concat();
    sums.sort();
    assert_eq!(sums, Vec::from_iter(1..=150));
    let store = groups[0].store();
    assert_eq!(store.peek("count"), Ok(Some(b"150".into())));
    assert_fails(store.add("count", i64::MAX), Status::OutOfRange, "overflows");
    store.set("count", b"many").unwrap();
    assert_fails(store.add("count", 1), Status::InvalidParam, "holds no number");
}

#[test]
fn a_watch_sees_each_change_and_keeps_the_latest() {
    let (server, [one, other]) = world();
    one.store().set("key", b"0").unwrap();
    let watch = other.store().watch("key").unwrap();
    one.store().set("other key", b"9").and(one.store().add("key", 1)).and(one.store().remove("key")).unwrap();
    for value in [Some(b"0".into()), Some(b"1".into()), None] {
        assert_eq!(watch.next_value(PATIENCE), Ok(value));
    }
    assert_fails(watch.next_value(MOMENT), Status::TimedOut, "nothing");
    (0..1030).for_each(|_| _ = other.store().add("key", 1).unwrap());
    assert_eq!(watch.next_value(PATIENCE), Ok(Some(b"7".into())));

    let lost = other.store().watch_lost_ranks().unwrap();
    drop(one);
    assert_eq!(lost.next_rank(PATIENCE), Ok(Rank(0)));
    assert_eq!(other.store().watch_lost_ranks().unwrap().next_rank(PATIENCE), Ok(Rank(0)));
    drop(server);
    assert_fails(lost.next_rank(PATIENCE), Status::NotConnected, "is lost");
    assert_fails(other.barrier(), Status::NotConnected, "is lost");
}

#[test]
fn a_rank_has_only_so_many_watches() {
    let (_server, [group]) = world();
    let mut watches = Vec::from_iter((0..limits::WAITS).map(|_| group.store().watch("key").unwrap()));
    assert_fails(group.store().watch("key"), Status::ExceedsLimit, "1024");
    watches.pop();
    group.store().watch("key").unwrap();
}

#[test]
fn a_number_has_one_holder() {
    let (_server, [one, other]) = world();
    assert_eq!(
        [one.allocate_number(3), other.allocate_number(3), one.allocate_number(3)],
        [0, 1, 2].map(|n| Ok(Number(n)))
    );
    assert_fails(other.allocate_number(3), Status::NoResource, "below 3");
    assert_fails(other.release_number(Number(2)), Status::NoElem, "does not hold number 2");
    one.release_number(Number(2)).unwrap();
    assert_eq!(other.allocate_number(3), Ok(Number(2)));
    drop(one);
    other.store().watch_lost_ranks().unwrap().next_rank(PATIENCE).unwrap();
    assert_eq!(other.allocate_number(3), Ok(Number(0)));
}

#[test]
fn an_exit_status_reaches_every_handler() {
    let ((_server, groups), (sender, heard)) = (world::<3>(), mpsc::channel());
    let listen = |group: &Group| {
        let (sender, own) = (sender.clone(), group.clone());
        // A handler may use the group.
        group.on_exit(move |rank, status| {
            sender.send((own.store().add("heard", 1).unwrap(), rank, status)).unwrap()
        })
    };
    groups[0].on_exit(|_, _| std::process::abort()).unwrap();
    listen(&groups[0]).and(listen(&groups[1])).unwrap();
    groups[1].exit(-7).and(groups[0].exit(3)).and(listen(&groups[2])).unwrap();
    let mut heard = [(); 3].map(|()| heard.recv_timeout(PATIENCE).unwrap());
    heard.sort();
    assert_eq!(heard, [1, 2, 3].map(|count| (count, Rank(1), -7)));
}

#[test]
fn a_url_may_have_a_name_or_an_ipv6_address() {
    for url in ["tcp://[::1]:0", "tcp://localhost:0"] {
        let server = Server::start(url, Secret::default()).unwrap();
        let port = server.url().rsplit(':').next().unwrap().to_owned();
        let group =
            Group::connect(options(&url.replace(":0", &format!(":{port}")), 1, "sm").standalone_store());
        assert_eq!(group.unwrap().allgather(b"one"), Ok(b"one".into()));
    }
}
