//! Every kind of operation at once, in both directions, in a seeded order and under odd settings.
//!
//! `RUCX_SEEDS` sets how many orders are tried.

use std::cell::RefCell;
use std::env;

use fastrand::Rng;
use futures_lite::future::{block_on, yield_now, zip};
use rucx_ucp::{Access, AmDelivery, AmId, AmOptions, Atomic, Endpoint, Pieces, RemoteKey, Status, Tag};

use crate::over_each_transport;
use crate::support::{Pair, Transport, assert_same, pattern};

over_each_transport! { apart: nothing_is_lost_damaged_or_stuck }

const TURNS: u64 = 24;
const LONGEST: usize = 1 << 20;

/// One direction of the pair.
struct Flow<'a> {
    from: &'a Endpoint,
    to: &'a Endpoint,
    random: RefCell<Rng>,
}

impl Flow<'_> {
    /// As many short ones as long ones.
    fn messages(&self) -> Vec<Vec<u8>> {
        let mut random = self.random.borrow_mut();
        let message = |_| {
            let most = LONGEST >> random.u32(..18);
            pattern(random.u64(..), random.usize(..=most))
        };
        (0..TURNS).map(message).collect()
    }

    fn pick(&self, choices: usize) -> usize {
        self.random.borrow_mut().usize(..choices)
    }

    /// Lets the other tasks get ahead.
    async fn dawdle(&self) {
        for _ in 0..[0, 0, 1, 8][self.pick(4)] {
            yield_now().await;
        }
    }

    fn cut(&self, bytes: &[u8]) -> Pieces<Vec<u8>> {
        let size = bytes.len().div_ceil([1, 1, 2, 40][self.pick(4)]);
        Pieces(bytes.chunks(size.max(1)).map(<[u8]>::to_vec).collect())
    }

    async fn tagged(&self) {
        let messages = self.messages();
        let sending = async {
            let mut sends = Vec::new();
            for message in &messages {
                self.dawdle().await;
                let send = [Endpoint::send, Endpoint::send_sync][self.pick(2)];
                sends.push(send(self.from, Tag(1), self.cut(message)));
            }
            for send in sends {
                send.await.unwrap();
            }
        };
        let receiving = async {
            for batch in messages.chunks(3) {
                self.dawdle().await;
                let post =
                    |message: &Vec<u8>| self.to.worker().recv(Tag(1), self.cut(&vec![0; message.len()]));
                for (receive, message) in batch.iter().map(post).collect::<Vec<_>>().into_iter().zip(batch) {
                    assert_same(&receive.await.unwrap().1.0.concat(), message);
                }
            }
        };
        zip(sending, receiving).await;
    }

    async fn withdrawn(&self) {
        for message in self.messages() {
            let mut send = self.from.send_sync(Tag(2), message);
            self.dawdle().await;
            send.cancel();
            assert_eq!(send.await.unwrap_err().error.status(), Status::Canceled);
        }
    }

    async fn active(&self) {
        let messages = self.messages();
        let send = |message: &Vec<u8>| {
            let delivery = [AmDelivery::ByCost, AmDelivery::Whole, AmDelivery::Announced][self.pick(3)];
            let header = &message[..message.len().min(100)];
            self.from.send_am_with(AmId(1), header, self.cut(message), AmOptions { delivery, reply: true })
        };
        let sends: Vec<_> = messages.iter().map(send).collect();
        for (message, send) in messages.iter().zip(sends) {
            self.dawdle().await;
            let mut arrived = self.to.worker().next_am(AmId(1)).await;
            assert_same(arrived.header(), &message[..message.len().min(100)]);
            let (fetched, sent) = zip(arrived.fetch_to_vec(), send).await;
            assert_same(&fetched.unwrap().1, &sent.unwrap().0.concat());
        }
    }

    async fn stream(&self) {
        let messages = self.messages();
        let writing = async {
            for message in &messages {
                self.from.stream_send(self.cut(message)).await.unwrap();
            }
        };
        let reading = async {
            for expected in messages.concat().chunks(70_001) {
                self.dawdle().await;
                assert_same(&self.to.stream_recv_exact(vec![0u8; expected.len()]).await.unwrap().1, expected);
            }
        };
        zip(writing, reading).await;
    }

    async fn one_sided(&self) {
        let context = self.to.worker().context();
        let regions = [
            context.allocate(8 + LONGEST, Access::all()).unwrap(),
            context.register(vec![0; 8 + LONGEST], Access::all()).unwrap(),
        ];
        let keys = regions.each_ref().map(|region| RemoteKey::unpack(&region.packed_key()).unwrap());
        for (turn, message) in (0..).zip(self.messages()) {
            let key = &keys[self.pick(2)];
            let put = self.from.put(key, 8, self.cut(&message));
            self.from.worker().fence();
            let mut get = self.from.get(key, 8, self.cut(&vec![0; message.len()]));
            self.from.worker().fence();
            self.from.post_atomic(&keys[1], 0, Atomic::Add(1u64)).await.unwrap();
            self.from.worker().progress();
            assert!(get.is_ready(), "an atomic has passed a fence");
            assert_eq!(self.from.fetch_atomic(&keys[1], 0, Atomic::Add(1u64)).await.unwrap(), 2 * turn + 1);
            put.await.unwrap();
            assert_same(&get.await.unwrap().0.concat(), &message);
        }
        self.from.flush().await.unwrap();
    }

    async fn everything(self) {
        let messages = zip(zip(self.tagged(), self.withdrawn()), self.active());
        zip(messages, zip(self.stream(), self.one_sided())).await;
    }
}

fn nothing_is_lost_damaged_or_stuck(transport: Transport) {
    for seed in 0..env::var("RUCX_SEEDS").map_or(4, |count| count.parse().unwrap()) {
        let mut random = Rng::with_seed(seed);
        let settings = [
            ("UNEXPECTED_BUDGET", random.choice(["0", "300K", "128M"]).unwrap()),
            ("RNDV_THRESH", random.choice(["auto", "auto", "0", "inf"]).unwrap()),
            ("RNDV_SCHEME", random.choice(["auto", "get", "put", "both", "pipeline"]).unwrap()),
        ];
        println!("seed {seed}: {settings:?}");
        let pair = Pair::with(transport, &settings);
        let mut flow = |from, to| Flow { from, to, random: RefCell::new(random.fork()) }.everything();
        block_on(zip(flow(&pair.to_b, pair.to_a()), flow(pair.to_a(), &pair.to_b)));
    }
}
