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
        let start = |seed| {
            (seed, pair.b.recv(Tag(1), vec![0u8; LARGE]), pair.to_b.send(Tag(1), pattern(seed, LARGE)))
        };
        for (seed, receive, send) in (first..first + window).map(start).collect::<Vec<_>>() {
            assert_same(&pair.finish(receive).unwrap().1, &pattern(seed, LARGE));
            pair.finish(send).unwrap();
        }
    }
}

#[test]
fn long_messages_try_both_ways_unless_a_scheme_is_set() {
    for window in [1, 4] {
        let pair = Pair::new(Transport::Cma);
        send_in_bursts(&pair, window);
        let used = protocols_used(&pair);
        assert!(used.len() > 1 && used.contains(&"rendezvous-pipeline".into()), "{used:?}");

        let pair = Pair::with(Transport::Cma, &[("RNDV_SCHEME", "both")]);
        send_in_bursts(&pair, window);
        assert_eq!(protocols_used(&pair), ["rendezvous-both"]);
    }
}

#[test]
fn long_gets_try_both_ways_and_each_sees_the_put_before_it() {
    let pair = Pair::new(Transport::Cma);
    let region = pair.b.context().register(vec![0u8; LARGE], Access::all()).unwrap();
    let key = RemoteKey::unpack(&region.packed_key()).unwrap();
    for seed in 0..TRANSFERS {
        let put = pair.to_b.put(&key, 0, pattern(seed, LARGE));
        assert_same(&pair.finish(pair.to_b.get(&key, 0, vec![0u8; LARGE])).unwrap(), &pattern(seed, LARGE));
        pair.finish(put).unwrap();
    }
    let sent = traffic(&pair.to_b);
    assert!(sent["cma"] > TRANSFERS && sent["copy"] > 0, "{sent:?}");
}
