//! What a worker hands to its owner.

use rucx_ucs::Error;

use super::driver::Driver;
use crate::access::RemoteAccess;
use crate::conn::{QueuedEvent, flow};
use crate::datatype::Buffer;
use crate::memory::Relay;
use crate::ops::am::{self, ActiveMessage};
use crate::types::{Class, ConnId, EndpointId, ListenerId, Outcome, RequestId, UserData};
use crate::wireup::ConnectionRequest;

/// Something that the worker's owner must act on.
pub enum Event {
    /// An operation has ended, and its buffer is free.
    Completed(UserData, Outcome),
    /// An active message has come.
    Message(ActiveMessage),
    /// A peer has given notice of a one-sided operation.
    Accessed(RemoteAccess),
    /// An endpoint's peer is gone. Reported once; the endpoint must still be closed.
    EndpointFailed(EndpointId, Error),
    /// A client is waiting at a listener.
    ConnectionRequest(ListenerId, ConnectionRequest),
}

/// What a message that has been handed over still takes of the worker's budget.
#[must_use]
#[derive(Default)]
pub struct Charge(Option<(ConnId, usize, Class)>);

impl Charge {
    /// Whether there is nothing to give back.
    #[inline(always)]
    pub fn is_none(&self) -> bool {
        self.0.is_none()
    }

    pub(crate) fn discharge(self, driver: &mut Driver) {
        if let Some((conn, buffered, class)) = self.0 {
            flow::release(&mut driver.state.cx, conn, buffered, class);
        }
    }
}

pub(crate) enum Queued {
    /// Its buffer is to be finished once the lock is released.
    Completed((UserData, Outcome, Buffer)),
    Event(Event, Charge),
    /// This thread is to pack or unpack for a request, once the lock is released.
    Convert(RequestId),
    /// This thread is to close its idle mappings of GPU memory, once the lock is released.
    IdleMappings,
    /// This thread is to drop these, once the lock is released.
    Retired(Vec<Relay>),
}

/// The next event. Completions come first.
pub(crate) fn next_queued(Driver { state, wireup, .. }: &mut Driver) -> Option<Queued> {
    if let Some(completed) = state.take_completed() {
        return Some(Queued::Completed(completed));
    }
    let cx = &mut state.cx;
    loop {
        let (event, charge) = match cx.events.pop()? {
            QueuedEvent::Short(short) => {
                let Ok(message) = am::from_short(short) else {
                    // It waits until there is memory.
                    cx.events.put_back(short);
                    return None;
                };
                (
                    Event::Message(message),
                    short.creditor().map(|conn| (conn, short.bytes().len(), Class::Active)),
                )
            }
            QueuedEvent::Active { conn, label, header, data, waiting } => {
                let charge = (conn, header.len() + data.len(), Class::Active);
                (Event::Message(am::hand_over(cx, conn, label, header, data, waiting)), Some(charge))
            }
            QueuedEvent::Notice(conn, access) => (Event::Accessed(access), Some((conn, 0, Class::OneSided))),
            QueuedEvent::EndpointFailed(ep, error) if cx.endpoint(ep).is_ok() => {
                (Event::EndpointFailed(ep, error), None)
            }
            QueuedEvent::Client => match wireup.next_client() {
                Some((listener, request)) => (Event::ConnectionRequest(listener, request), None),
                None => continue,
            },
            QueuedEvent::Convert(id) => return Some(Queued::Convert(id)),
            QueuedEvent::IdleMappings => return Some(Queued::IdleMappings),
            QueuedEvent::Retired(relays) => return Some(Queued::Retired(relays)),
            QueuedEvent::EndpointFailed(..) => continue,
        };
        return Some(Queued::Event(event, Charge(charge)));
    }
}
