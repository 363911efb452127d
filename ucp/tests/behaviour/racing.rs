//! Long data on one host is tried both by direct copies and in messages.

use rucx_ucp::{Access, RemoteKey, Tag};

use crate::support::{LARGE, Pair, Transport, assert_same, pattern, traffic};

/// Enough for a trial, whichever way then wins.
const TRANSFERS: u64 = 24;

fn protocols_used(pair: &Pair) -> Vec<String> {
    traffic(&pair.to_b).into_keys().collect()
}

fn send_in_bursts(pair: &Pair, window: u64) {
    for first in (0..TRANSFERS).step_by(window as usize) {
        // No send can end before its receive has been posted, so they are all open together.
        let sends: Vec<_> = (first..first + window)
            .map(|seed| (seed, pair.to_b.send(Tag(1), pattern(seed, LARGE))))
            .collect();
        for (seed, send) in sends {
            let receive = pair.b.recv(Tag(1), vec![0u8; LARGE]);
            assert_same(&pair.finish(receive).unwrap().1, &pattern(seed, LARGE));
            pair.finish(send).unwrap();
        }
    }
}

#[test]
fn long_messages_try_both_ways_unless_they_come_in_bursts_or_a_scheme_is_set() {
    let used = |window, settings| {
        let pair = Pair::with(Transport::Cma, settings);
        send_in_bursts(&pair, window);
        protocols_used(&pair)
    };
    let (lone, pipeline) = (used(1, &[]), "rendezvous-pipeline".to_owned());
    assert!(lone.len() > 1 && lone.contains(&pipeline), "{lone:?}");
    assert!(!used(4, &[]).contains(&pipeline));
    assert_eq!(used(1, &[("RNDV_SCHEME", "both")]), ["rendezvous-both"]);
}

/// Whichever way wins, the other is tried again, and only a trial that ends leads to that.
#[test]
fn long_puts_go_from_direct_copies_to_messages_and_back() {
    let pair = Pair::new(Transport::Cma);
    let region = pair.b.context().register(vec![0u8; LARGE], Access::all()).unwrap();
    let key = RemoteKey::unpack(&region.packed_key()).unwrap();
    let mut data = pattern(1, LARGE);
    for way in ["cma", "copy", "cma"] {
        let count = || traffic(&pair.to_b).get(way).copied();
        let before = count();
        while count() == before {
            data[0] = data[0].wrapping_add(1);
            data = pair.finish(pair.to_b.put(&key, 0, data)).unwrap();
        }
        pair.finish(pair.to_b.flush()).unwrap();
        assert_same(&region.to_vec().unwrap(), &data);
    }
}

#[test]
fn long_gets_try_both_ways_and_each_sees_the_put_before_it() {
    let pair = Pair::new(Transport::Cma);
    let region = pair.b.context().register(vec![0u8; LARGE], Access::all()).unwrap();
    let key = RemoteKey::unpack(&region.packed_key()).unwrap();
    // It shares the connection, and counts the puts apart.
    let putter = pair.a.connect(pair.b.address()).unwrap();
    for seed in 0..TRANSFERS {
        let put = putter.put(&key, 0, pattern(seed, LARGE));
        assert_same(&pair.finish(pair.to_b.get(&key, 0, vec![0u8; LARGE])).unwrap(), &pattern(seed, LARGE));
        pair.finish(put).unwrap();
    }
    let sent = traffic(&pair.to_b);
    assert!(sent["cma"] > 0 && sent["copy"] > 0, "{sent:?}");
}
