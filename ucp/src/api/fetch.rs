//! The fetch of an active message's body, which can be undone.

use rucx_ucs::futex::Mutex;

use super::arrivals::{Body, Head, Unfetched};
use super::driver::Inside;
use crate::raw::MessageId;

/// What a message shares with the request that fetches its body. Whichever is dropped last puts the message back.
#[derive(Default)]
pub struct Fetch(Mutex<Shared>);

#[derive(Default)]
struct Shared {
    /// One that came with the message, or that is back.
    body: Option<Body>,
    is_undone: bool,
    is_rejected: bool,
    /// Once the message has been dropped.
    head: Option<Head>,
}

impl Fetch {
    pub fn has_body(&self) -> bool {
        self.0.lock().body.is_some()
    }

    pub fn is_undone(&self) -> bool {
        self.0.lock().is_undone
    }

    pub fn is_rejected(&self) -> bool {
        self.0.lock().is_rejected
    }

    /// Keeps a body that came with the message, in case the request is dropped.
    pub fn keep_body(&self, body: Body) {
        self.0.lock().body = Some(body);
    }

    pub fn reject(&self) {
        self.0.lock().is_rejected = true;
    }

    /// Notes that the message has been dropped.
    pub fn keep_head(&self, inside: &Inside<'_>, head: Head) {
        self.update(inside, |shared| shared.head = Some(head));
    }

    /// Notes that the request has been dropped, and where the body is `kept` unless it is here.
    pub fn undo(&self, inside: &Inside<'_>, kept: Option<MessageId>) {
        self.update(inside, |shared| {
            (shared.is_undone, shared.body) = (true, kept.map(Body::Kept).or(shared.body.take()));
        });
    }

    fn update(&self, inside: &Inside<'_>, change: impl FnOnce(&mut Shared)) {
        let mut shared = self.0.lock();
        change(&mut shared);
        if shared.is_undone
            && let Some(head) = shared.head.take()
            && let Some(body) = shared.body.take()
        {
            drop(shared);
            let id = head.id.0;
            inside.arrivals().unfetched.insert((id, head.number), Unfetched(head, body));
            inside.wake_for_message(id);
        }
    }

    /// The body, if the request has given it back.
    pub fn reclaim(&self) -> Option<Body> {
        let mut shared = self.0.lock();
        if shared.is_undone { shared.body.take() } else { None }
    }
}
