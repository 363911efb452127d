//! Receives into device memory that are dropped lose nothing.

use rucx_ucp::Tag;

use crate::over_each_route;
use crate::route::{Route, device_room, on_device};
use crate::support::{LARGE, Pair, assert_same, pattern};

over_each_route! {
    a_message_comes_back_out_of_device_memory,
    a_streams_bytes_come_back_out_of_device_memory,
}

fn a_message_comes_back_out_of_device_memory(route: Route) {
    let pair = Pair::between(route.worker(), route.worker());
    for size in [9, LARGE] {
        let send = pair.to_b.send(Tag(1), on_device(&pattern(1, size)));
        pair.settle();
        drop(pair.b.recv(Tag(1), device_room(size)));
        let mut ended = pair.b.recv(Tag(1), device_room(size));
        pair.until(|| ended.is_ready().then_some(()));
        drop(ended);
        assert_same(&pair.finish(pair.b.recv(Tag(1), vec![0u8; size])).unwrap().1, &pattern(1, size));
        pair.finish(send).unwrap();
    }
}

fn a_streams_bytes_come_back_out_of_device_memory(route: Route) {
    let pair = Pair::between(route.worker(), route.worker());
    let unfinished = pair.to_a().stream_recv_exact(device_room(100));
    pair.finish(pair.to_b.stream_send("a few")).unwrap();
    pair.settle();
    drop(unfinished);
    assert_eq!(pair.finish(pair.to_a().stream_recv_exact(vec![0u8; 5])).unwrap().1, b"a few");
}
