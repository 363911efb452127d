//! Short exchanges between the busy worker and a partner in its process, in either direction.
//!
//! Each makes its own endpoints and closes them all, so the two workers keep losing their last one. One thread
//! plays both ends, and so knows at each moment what the other end must be able to see.

use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, Waker};
use std::time::{Duration, Instant};
use std::{future, thread};

use fastrand::Rng;
use rucx_ucp::op::{Operation, Receive};
use rucx_ucp::{Access, Atomic, Endpoint, Envelope, Region, RemoteKey, Request, Status, Tag, Worker};

use super::{Setup, side};
use crate::support::{LARGE, Transport, assert_same, deadline, pattern};

/// No session has tags from here on.
const FIRST_TAG: u64 = 1 << 60;
/// The milliseconds after their last endpoint in which two workers give up their connection.
const AROUND_DISCONNECTION: Range<u64> = 95..125;

#[derive(Clone)]
pub struct Side {
    pub worker: Worker,
    /// Whether its budget lets it hold all of an errand's messages.
    pub has_room: bool,
}

#[derive(Clone, Copy, Debug)]
enum Kind {
    DroppedSends,
    ForcedClose,
    DroppedReceives,
    DroppedRefusal,
    Unmapping,
}

struct Running {
    what: String,
    deadline: Instant,
    task: Pin<Box<dyn Future<Output = ()>>>,
}

/// Runs one errand at a time, a step at a time.
pub struct Errands<'a> {
    hub: Side,
    partner: Option<(Side, Transport)>,
    setup: Setup<'a>,
    rng: Rng,
    running: Option<Running>,
    pub begun: u64,
}

impl<'a> Errands<'a> {
    pub fn new(hub: Side, setup: Setup<'a>, rng: Rng) -> Errands<'a> {
        Errands { hub, partner: None, setup, rng, running: None, begun: 0 }
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_none()
    }

    pub fn begin(&mut self) {
        use Kind::*;
        self.begun += 1;
        let mut rng = Rng::with_seed(self.rng.u64(..));
        self.partner.take_if(|_| rng.u32(..6) == 0);
        let (partner, transport) = self.partner.get_or_insert_with(|| {
            let transport = *rng.choice(self.setup.transports).unwrap();
            (side(&mut rng, Setup { transports: &[transport], ..self.setup }), transport)
        });
        let kinds: &[Kind] = match transport {
            // A put that is cut short may have written the start of each of its stripes.
            Transport::Verbs => &[DroppedSends, ForcedClose, DroppedReceives, DroppedRefusal],
            _ => &[DroppedSends, ForcedClose, DroppedReceives, DroppedRefusal, Unmapping],
        };
        let (kind, is_from_partner) = (*rng.choice(kinds).unwrap(), rng.bool());
        let (origin, target) = if is_from_partner { (&*partner, &self.hub) } else { (&self.hub, &*partner) };
        let errand = Errand {
            origin: origin.worker.clone(),
            target: target.clone(),
            has_origin_to_itself: is_from_partner,
            tag: Tag(FIRST_TAG + self.begun),
            rng,
        };
        let what = format!(
            "errand {}, {kind:?} over {transport:?}, from the partner: {is_from_partner}",
            self.begun
        );
        self.running = Some(Running { what, deadline: deadline(), task: Box::pin(errand.run(kind)) });
    }

    /// False once there is no errand. The caller progresses the busy worker.
    pub fn step(&mut self) -> bool {
        let Some(Running { what, deadline, task }) = &mut self.running else { return false };
        assert!(Instant::now() < *deadline, "it never ended: {what}");
        self.partner.iter().for_each(|(partner, _)| _ = partner.worker.progress());
        if task.as_mut().poll(&mut task::Context::from_waker(Waker::noop())).is_ready() {
            self.running = None;
        }
        true
    }

    /// Destroys the partner, and says how many errands there were.
    pub fn end(self) -> u64 {
        self.begun
    }
}

struct Errand {
    origin: Worker,
    target: Side,
    /// Whether nothing else flushes the origin's worker, or gives it failures to report.
    has_origin_to_itself: bool,
    tag: Tag,
    rng: Rng,
}

async fn until(mut is_so: impl FnMut() -> bool) {
    future::poll_fn(|_| if is_so() { Poll::Ready(()) } else { Poll::Pending }).await
}

/// Unlike awaiting the request, this leaves it to others to progress its worker.
async fn ended<O: Operation>(mut request: Request<O>) -> O::Output {
    until(|| request.is_ready()).await;
    request.wait()
}

#[track_caller]
fn assert_holds((envelope, room): (Envelope, Vec<u8>), message: &[u8]) {
    assert_same(&room[..envelope.length], message);
}

impl Errand {
    async fn run(mut self, kind: Kind) {
        if self.rng.u32(..4) == 0 {
            let start = Instant::now() + Duration::from_millis(self.rng.u64(AROUND_DISCONNECTION));
            until(|| Instant::now() >= start).await;
        }
        let endpoint = self.connect();
        if self.rng.bool() {
            let greeting = endpoint.send(self.tag, "");
            ended(self.receive(0)).await.unwrap();
            ended(greeting).await.unwrap();
        }
        match kind {
            Kind::DroppedSends => self.dropped_sends(endpoint).await,
            Kind::ForcedClose => self.forced_close(endpoint).await,
            Kind::DroppedReceives => self.dropped_receives(endpoint).await,
            Kind::DroppedRefusal => self.dropped_refusal(endpoint).await,
            Kind::Unmapping => self.unmapping(endpoint).await,
        }
    }

    fn connect(&self) -> Endpoint {
        self.origin.connect(self.target.worker.address()).unwrap()
    }

    fn receive(&self, room: usize) -> Request<Receive<Vec<u8>>> {
        self.target.worker.recv(self.tag, vec![0; room])
    }

    /// Lets the workers run for a few steps, or none.
    async fn dawdle(&mut self) {
        let mut steps = 0..self.rng.u32(..16) >> self.rng.u32(..4);
        until(|| steps.next().is_none()).await
    }

    fn size(&mut self) -> usize {
        let most = self.rng.choice([64, 2000, 70_001, 400_000, LARGE]).unwrap();
        self.rng.usize(8..=most)
    }

    /// They all have one tag and some have one length, so only their order tells them apart.
    fn messages(&mut self) -> (Vec<Arc<[u8]>>, usize) {
        let sizes = [self.size(), self.size(), 8];
        let count = self.rng.usize(1..=6);
        let message = |_| pattern(self.rng.u64(..), self.rng.choice(sizes).unwrap()).into();
        ((0..count).map(message).collect(), sizes[0].max(sizes[1]))
    }

    fn region(&self, bytes: &[u8], is_allocated: bool) -> (Region, RemoteKey) {
        let context = self.target.worker.context();
        let region = match is_allocated {
            true => context.allocate(bytes.len(), Access::all()).unwrap(),
            false => context.register(vec![0; bytes.len()], Access::all()).unwrap(),
        };
        region.write(0, bytes).unwrap();
        let key = RemoteKey::unpack(&region.packed_key()).unwrap();
        (region, key)
    }

    /// For an endpoint that has nothing left to do or to report.
    async fn close(&mut self, endpoint: Endpoint) {
        match self.rng.u32(..3) {
            0 => drop(endpoint),
            1 => ended(endpoint.close()).await.unwrap(),
            _ => ended(endpoint.abort()).await.unwrap(),
        }
    }

    /// After a flush or a close, the messages no longer depend on their buffers or their endpoint.
    async fn dropped_sends(&mut self, endpoint: Endpoint) {
        let (messages, room) = self.messages();
        let early = if self.target.has_room { self.rng.usize(..=messages.len()) } else { messages.len() };
        messages.iter().for_each(|message| drop(endpoint.send(self.tag, message.clone())));
        self.dawdle().await;
        let mut receives: Vec<_> = (0..early).map(|_| self.receive(room)).collect();
        let closes = self.rng.bool();
        if closes {
            ended(endpoint.close()).await.unwrap();
        } else {
            ended(endpoint.flush()).await.unwrap();
            ended(endpoint.abort()).await.unwrap();
        }
        // The buffer of a send that the service thread has ended is freed by the next progress.
        self.origin.progress();
        // The buffers are the library's own, so a flush may leave it one that the target has no room for.
        let are_free = messages.iter().all(|message| Arc::strong_count(message) == 1);
        assert!(are_free || !closes && !self.target.has_room, "a buffer is still in use");
        receives.resize_with(messages.len(), || self.receive(room));
        for (receive, message) in receives.into_iter().zip(messages) {
            assert_holds(ended(receive).await.unwrap(), &message);
        }
    }

    /// A send that succeeded is received, and the receive that was meant for any other gets no later message.
    async fn forced_close(&mut self, endpoint: Endpoint) {
        let (messages, room) = self.messages();
        let sends: Vec<_> = messages.iter().map(|message| endpoint.send(self.tag, message.clone())).collect();
        let mut receives: Vec<_> = (0..self.rng.usize(..=sends.len())).map(|_| self.receive(room)).collect();
        self.dawdle().await;
        ended(endpoint.abort()).await.unwrap();
        let mut were_sent = Vec::new();
        for send in sends {
            let sent = ended(send).await;
            were_sent
                .push(sent.inspect_err(|failed| assert_eq!(failed.error.status(), Status::Canceled)).is_ok());
        }
        self.dawdle().await;
        receives.resize_with(messages.len(), || self.receive(room));
        // The target may never hear of the sends that follow the last to succeed.
        let known = were_sent.iter().rposition(|was_sent| *was_sent).map_or(0, |last| last + 1);
        self.dawdle().await;
        receives[known..].iter_mut().rev().for_each(Request::cancel);
        for ((receive, message), was_sent) in receives.into_iter().zip(messages).zip(were_sent) {
            match ended(receive).await {
                Ok(got) => assert_holds(got, &message),
                Err(failed) => assert!(!was_sent, "a send that had succeeded was lost: {failed}"),
            }
        }
    }

    /// Receives are dropped before they match, in mid-transfer and after they have ended.
    async fn dropped_receives(&mut self, endpoint: Endpoint) {
        let (messages, room) = self.messages();
        let sends: Vec<_> = messages.iter().map(|message| endpoint.send(self.tag, message.clone())).collect();
        for message in messages {
            for _ in 0..self.rng.u32(..3) {
                let mut receive = self.receive(room);
                match self.rng.u32(..4) {
                    0 => until(|| receive.is_ready()).await,
                    _ => self.dawdle().await,
                }
            }
            assert_holds(ended(self.receive(room)).await.unwrap(), &message);
        }
        for send in sends {
            ended(send).await.unwrap();
        }
        self.close(endpoint).await;
    }

    /// The failure of a dropped request shows on its own endpoint and on the worker, and on no other endpoint.
    async fn dropped_refusal(&mut self, endpoint: Endpoint) {
        let (bytes, is_allocated, innocent) = (vec![0u8; self.size()], self.rng.bool(), self.connect());
        let (region, key) = self.region(&bytes, is_allocated);
        if self.rng.bool() {
            ended(innocent.get(&key, 0, vec![0u8; 8])).await.unwrap();
        }
        drop(region);
        if self.has_origin_to_itself {
            let _of_earlier_errands = ended(self.origin.flush()).await;
            ended(self.origin.flush()).await.unwrap();
        }
        match self.rng.u32(..4) {
            0 => drop(endpoint.get(&key, 0, bytes)),
            1 => drop(endpoint.put(&key, 0, bytes)),
            2 => drop(endpoint.fetch_atomic(&key, 0, Atomic::Add(1u64))),
            _ => drop(endpoint.post_atomic(&key, 0, Atomic::Add(1u64))),
        }
        self.dawdle().await;
        ended(innocent.flush()).await.expect("another endpoint's flush failed");
        if self.rng.bool() {
            ended(endpoint.close()).await.expect_err("the close hid a refusal");
        } else {
            ended(endpoint.flush()).await.expect_err("the flush hid a refusal");
            drop(endpoint.abort());
        }
        if self.has_origin_to_itself {
            ended(self.origin.flush()).await.expect_err("the worker's flush hid a refusal");
        }
        self.close(innocent).await;
    }

    /// Another thread unmaps a region while its first half is being read and its second half written.
    async fn unmapping(&mut self, endpoint: Endpoint) {
        let (half, is_allocated) = (self.size(), self.rng.bool());
        let first = pattern(self.rng.u64(..), 2 * half);
        let (region, key) = self.region(&first, is_allocated);
        let (context, delay) = (self.target.worker.context(), Duration::from_micros(self.rng.u64(..4000)));
        let unmapper = thread::spawn(move || {
            thread::sleep(delay);
            // An allocation could only be copied while it is still being written.
            let left = if is_allocated {
                drop(region);
                None
            } else {
                Some(region.into_vec().unwrap())
            };
            (left, context.allocate(2 * half, Access::all()).unwrap())
        });
        let (mut confirmed, mut attempted) = (first[half..].to_vec(), None);
        loop {
            let was_unmapped = unmapper.is_finished();
            let (get, data) = (endpoint.get(&key, 0, vec![0u8; half]), pattern(self.rng.u64(..), half));
            let (put, flush) = (endpoint.put(&key, half, data.clone()), endpoint.flush());
            let got = ended(get).await.inspect(|got| assert_same(got, &first[..half]));
            let has_landed = ended(put).await.is_ok() & ended(flush).await.is_ok();
            assert!(!was_unmapped || got.is_err() && !has_landed, "a stale key was honoured");
            if has_landed {
                assert!(attempted.is_none(), "a put landed after an earlier one was refused");
                confirmed = data;
            } else {
                attempted.get_or_insert(data);
            }
            if was_unmapped {
                break;
            }
            self.dawdle().await;
        }
        let ((left, successor), attempted) = (unmapper.join().unwrap(), attempted.unwrap());
        assert_same(&successor.to_vec().unwrap(), &vec![0; 2 * half]);
        if let Some(left) = left {
            // The first put to fail may have landed in part.
            let cut = left[half..].iter().zip(&attempted).take_while(|(byte, put)| byte == put).count();
            assert_same(&left[half + cut..], &confirmed[cut..]);
        }
        drop(endpoint.abort());
    }
}
