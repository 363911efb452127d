//! The contract of `Am`.

use rucx_uct::*;

use crate::pair::{ACCEPTOR, DIALER, End, Pair, copy_of, is_simulated, packets, pairs, pattern};

fn between_workers(attr: &IfaceAttr) -> bool {
    attr.carries_messages() && attr.reach != Reach::Worker
}

fn with_descriptors() -> impl Iterator<Item = Pair> {
    pairs(between_workers).into_iter().filter(|pair| !is_simulated(&pair.domain))
}

#[test]
fn messages_arrive_whole_and_in_order_by_every_method() {
    const SIZES: [usize; 14] = [0, 1, 8, 40, 41, 56, 1023, 1024, 1025, 4097, 16384, 65536, 200_000, 3];
    for mut pair in pairs(IfaceAttr::carries_messages) {
        let mut sent = Vec::new();
        for method in [Method::Inline, Method::Copy, Method::ZeroCopy] {
            for (size, piece) in SIZES.into_iter().flat_map(|size| [(size, usize::MAX), (size, 700)]) {
                let words: Vec<_> = (0..sent.len() as u64 % 8).map(|word| !word).collect();
                let header = Header::from_slice(sent.len() as u8, &words).unwrap();
                let payload = pattern(size, sent.len());
                pair.send(&header, &payload, piece, method);
                sent.push((header, payload));
            }
        }
        pair.run_until(|pair| pair.has_whole(sent.len()));
        assert_eq!(pair.end(ACCEPTOR).inbox.len(), sent.len());
        for ((got, _, bytes), (header, payload)) in pair.end(ACCEPTOR).inbox.iter().zip(&sent) {
            assert_eq!((got.kind(), got.words()), (header.kind(), header.words()));
            assert!(bytes == payload, "message {} differs", header.kind());
        }
    }
}

#[test]
fn a_peer_that_does_not_read_holds_the_sender_back_and_loses_nothing() {
    for mut pair in pairs(IfaceAttr::carries_messages) {
        let payload = pattern(3000, 0);
        let count = pair.end(DIALER).fill(&payload);
        pair.run_until(|pair| pair.has_whole(count));
        for (number, (header, _, bytes)) in pair.end(ACCEPTOR).inbox.iter().take(count).enumerate() {
            assert_eq!((header.words(), bytes), (&[number as u64][..], &payload));
        }
    }
}

#[test]
fn an_armed_interface_is_woken_by_a_message_however_busy_it_was() {
    for mut pair in with_descriptors() {
        let mut count = 0;
        for busy in [0, 1, 100] {
            for _ in 0..busy {
                pair.send(&Header::new(0, []), &[], 1, Method::Inline);
                count += 1;
                pair.run_until(|pair| pair.has_whole(count));
            }
            pair.run_until(|pair| pair.end(ACCEPTOR).am().arm() && !pair.end(ACCEPTOR).is_woken(0));
            pair.send(&Header::new(0, []), &[], 1, Method::Inline);
            count += 1;
            pair.end(DIALER).am().push();
            assert!(pair.end(ACCEPTOR).is_woken(30_000));
            pair.run_until(|pair| pair.has_whole(count));
        }
    }
}

#[test]
fn a_refused_sender_is_woken_by_room() {
    for mut pair in with_descriptors() {
        let mut count = pair.end(DIALER).fill(&[7; 3000]);
        // The first try may find that room has just been made.
        while !pair.end(DIALER).am().arm() {
            pair.end(DIALER).progress();
            count += pair.end(DIALER).fill(&[7; 3000]);
        }
        while !pair.end(DIALER).is_woken(1) {
            pair.end(ACCEPTOR).progress();
        }
        pair.run_until(|pair| pair.has_whole(count));
    }
}

#[test]
fn what_is_flushed_arrives_before_the_senders_death_is_reported_once() {
    for mut pair in pairs(between_workers) {
        let payload = pattern(5000, 1);
        let buffered =
            (0..10).map(|_| pair.send(&Header::new(0, []), &payload, usize::MAX, Method::Copy)).last();
        let (ep, sender) = (pair.end(DIALER).ep, pair.end(DIALER));
        while buffered.flatten().is_some_and(|seq| sender.am().flushed(ep) < seq) {
            sender.progress();
        }
        pair.ends.remove(DIALER);
        pair.run_until(|pair| pair.end(ACCEPTOR).closings > 0);
        assert!(pair.has_whole(10));
        let survivor = pair.end(ACCEPTOR);
        survivor.progress();
        assert_eq!(survivor.closings, 1);
        assert!(survivor.inbox.iter().all(|(_, _, bytes)| *bytes == payload));
    }
}

#[test]
fn what_is_corked_for_a_sender_that_waits_for_each_message_leaves_at_the_next_push() {
    for mut pair in pairs(IfaceAttr::carries_messages) {
        let (ep, may_cork) = (pair.end(DIALER).ep, pair.domain.component() == "tcp");
        let (mut count, mut corked) = (0, None);
        // Only sends that follow closely are corked, so a busy machine takes more of them.
        while corked.is_none() && count < if may_cork { 1_000_000 } else { 10 } {
            let sender = pair.end(DIALER);
            let sent = sender.try_send(&Header::new(1, [count as u64]), &[], Method::Copy).unwrap();
            corked = sent.buffered.filter(|_| sent.is_corked);
            assert!(corked.is_none_or(|seq| sender.am().flushed(ep) < seq));
            if sent.buffered.is_some() {
                sender.am().push();
            }
            count += 1;
            if count % 100 == 0 {
                pair.end(ACCEPTOR).progress();
            }
        }
        assert_eq!(corked.is_some_and(|seq| pair.end(DIALER).am().flushed(ep) >= seq), may_cork);
        pair.run_until(|pair| pair.has_whole(count));
    }
}

#[test]
fn short_messages_keep_their_place_among_others_in_batches_of_any_length() {
    for mut pair in pairs(IfaceAttr::carries_messages) {
        let (mut sent, mut shorts, mut out) = (Vec::new(), 0, packets::<5>());
        pair.end(ACCEPTOR).am().unwatch();
        for number in 0..6000 {
            let size = match number {
                3000.. if number % 500 != 0 => number % 17,
                _ if number % 7 == 0 => number % 5000,
                _ => number % (MAX_SHORT + 1),
            };
            let (header, payload) =
                (Header::new(1 + (number % 11 == 0) as u8, [number as u64]), pattern(size, number));
            let is_short = size <= MAX_SHORT && pair.attr().inline.is_some();
            if is_short && pair.end(DIALER).send_short(header.kind(), number as u64, &payload) {
                shorts += 1;
            } else {
                pair.send(
                    &header,
                    &payload,
                    if number % 2 == 0 { usize::MAX } else { 1 + size / 3 },
                    Method::Inline,
                );
            }
            sent.push((header, size, payload));
            let receiver = pair.end(ACCEPTOR);
            if number % 5 == 0 {
                let count = receiver.poll(&mut out[number % 4..]).count;
                out[number % 4..][..count].iter().for_each(|packet| receiver.take(packet));
            }
            if number % 20 == 19 {
                receiver.progress();
            }
        }
        pair.run_until(|pair| pair.has_whole(sent.len()));
        assert!(pair.end(ACCEPTOR).inbox == sent);
        assert_eq!(shorts > 0, pair.attr().inline.is_some());
    }
}

#[test]
fn a_short_message_that_is_taken_survives_its_sender_and_one_that_is_refused_leaves_no_trace() {
    for mut pair in pairs(|attr| attr.inline.is_some()) {
        pair.send(&Header::new(0, []), &[], 1, Method::Inline);
        pair.run_until(|pair| pair.has_whole(1));
        let taken =
            (0..).take_while(|&number| pair.end(DIALER).send_short(1, number, &[number as u8; 16])).count();
        pair.ends.remove(DIALER);
        pair.run_until(|pair| pair.end(ACCEPTOR).closings > 0);
        let expected = (0..taken).map(|number| (Header::new(1, [number as u64]), 16, vec![number as u8; 16]));
        assert!(taken > 0 && pair.end(ACCEPTOR).inbox[1..].iter().cloned().eq(expected));
    }
}

#[test]
fn a_batch_stays_readable_whatever_else_happens_before_the_next_poll() {
    for (mut pair, size) in [8, 900, 5000]
        .into_iter()
        .flat_map(|size| pairs(IfaceAttr::carries_messages).into_iter().map(move |pair| (pair, size)))
    {
        let (mut other, mut out) = (End::new(&pair.domain), packets::<16>());
        for number in 0..10 {
            pair.send(&Header::new(1, [number]), &pattern(size, number as usize), usize::MAX, Method::Inline);
        }
        let mut batches = 0;
        while batches < 2 {
            pair.end(DIALER).am().push();
            let count = pair.end(ACCEPTOR).poll(&mut out).count;
            let parts = out[..count]
                .iter()
                .filter(|packet| packet.found != Found::Readable)
                .map(|packet| packet.part);
            let before: Vec<_> = parts.map(|part| (part, copy_of(part))).collect();
            batches += usize::from(count > 0);
            if count > 0 && pair.ends.len() == 2 {
                let (ip, ep, receiver) = (pair.ip, pair.end(ACCEPTOR).ep, pair.end(ACCEPTOR));
                other.join(receiver, ip);
                let newer = std::mem::replace(&mut receiver.ep, ep);
                receiver.iface().close(newer);
                receiver.try_send(&Header::new(2, []), &[], Method::Inline);
                receiver.am().push();
            }
            if batches == 1 && count > 0 {
                pair.end(DIALER).fill(&[0xee; 700]);
            }
            pair.end(DIALER).am().push();
            assert!(before.iter().all(|(part, copy)| copy_of(*part) == *copy));
            out[..count].iter().for_each(|packet| pair.end(ACCEPTOR).take(packet));
        }
    }
}

#[test]
fn every_busy_peer_is_heard_in_its_own_order_and_none_starves() {
    const PEERS: usize = 20;
    const EACH: u64 = 600;
    for pair in pairs(between_workers) {
        let (mut hub, mut out) = (End::new(&pair.domain), packets::<16>());
        let mut peers: Vec<_> = (0..PEERS).map(|_| End::new(&pair.domain)).collect();
        for (index, peer) in peers.iter_mut().enumerate() {
            hub.token = PeerToken(index as u64);
            peer.join(&mut hub, pair.ip);
        }
        let (mut sent, mut heard) = ([0; PEERS], [0; PEERS]);
        // No peer ever runs dry, so one that is heard last is heard only by fairness.
        while heard.iter().any(|count| *count < EACH) {
            for ((peer, sent), heard) in peers.iter_mut().zip(&mut sent).zip(heard) {
                while *sent < heard + 40
                    && peer.try_send(&Header::new(3, [*sent]), &[], Method::Inline).is_some()
                {
                    *sent += 1;
                }
                peer.progress();
            }
            let count = hub.poll(&mut out).count;
            for packet in &out[..count] {
                let heard = &mut heard[packet.peer.0 as usize];
                assert!(matches!(packet.found, Found::Message | Found::Short));
                assert_eq!(packet.header, Header::new(3, [*heard]));
                *heard += 1;
            }
            assert!(heard.iter().all(|count| *count < 20 * EACH), "{heard:?}");
        }
    }
}

#[test]
fn after_finishing_a_close_loses_nothing() {
    for mut pair in pairs(between_workers) {
        let (ep, payload) = (pair.end(DIALER).ep, pattern(2000, 4));
        (0..30).for_each(|_| _ = pair.send(&Header::new(0, []), &payload, usize::MAX, Method::Copy));
        pair.run_until(|pair| pair.end(DIALER).am().finish(ep));
        assert!(!pair.end(DIALER).am().backlog(ep).is_backed_up);
        pair.end(DIALER).iface().close(ep);
        pair.end(DIALER).control = None;
        pair.run_until(|pair| pair.end(ACCEPTOR).closings > 0);
        assert!(pair.has_whole(30));
        assert_eq!(pair.end(ACCEPTOR).try_send(&Header::new(0, []), &[], Method::Inline), None);
        assert!(!pair.end(ACCEPTOR).send_short(0, 0, &[0; 8]));
    }
}

#[test]
fn an_interface_with_something_to_give_does_not_arm() {
    for mut pair in pairs(IfaceAttr::carries_messages) {
        (0..3).for_each(|_| _ = pair.send(&Header::new(0, []), &[], 1, Method::Inline));
        pair.end(DIALER).am().push();
        let (receiver, mut out) = (pair.end(ACCEPTOR), packets::<1>());
        while receiver.poll(&mut out).count == 0 {}
        assert!(!receiver.am().arm() || receiver.is_woken(30_000));
        pair.run_until(|pair| pair.has_whole(2));
        pair.run_until(|pair| pair.end(ACCEPTOR).am().arm());
    }
}

#[test]
fn two_threads_that_sleep_whenever_they_can_miss_no_message_and_no_room() {
    const COUNT: usize = 20_000;
    fn rest(end: &mut End) {
        assert!(!end.am().arm() || end.is_woken(30_000));
        end.progress();
    }
    let payload = |number: usize| pattern(if number.is_multiple_of(97) { number % 1000 } else { 8 }, number);
    for mut pair in with_descriptors() {
        let is_inline = pair.attr().inline.is_some_and(|path| path.max >= 1000);
        let [sender, receiver] = &mut pair.ends[..] else { unreachable!() };
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while receiver.inbox.get(COUNT - 1).is_none_or(|(_, total, bytes)| bytes.len() < *total) {
                    rest(receiver);
                }
            });
            for number in 0..COUNT {
                let (header, payload, ep) = (Header::new(1, [number as u64]), payload(number), sender.ep);
                let mut done =
                    (is_inline && sender.send_short(1, number as u64, &payload)).then_some(payload.len());
                while done != Some(payload.len()) {
                    let sent = match done {
                        None => sender.try_send(&header, &payload, Method::Inline),
                        Some(done) => {
                            sender.am().send_more(ep, &[Bytes::of(&payload[done..])], Method::Inline)
                        }
                    };
                    match sent {
                        Some(sent) => done = Some(done.unwrap_or(0) + sent.bytes),
                        None => rest(sender),
                    }
                }
            }
            let ep = sender.ep;
            while !sender.am().finish(ep) {
                sender.progress();
            }
        });
        let expected = (0..COUNT).map(|number| (Header::new(1, [number as u64]), payload(number)));
        assert!(receiver.inbox.iter().map(|(header, _, bytes)| (*header, bytes.clone())).eq(expected));
    }
}
