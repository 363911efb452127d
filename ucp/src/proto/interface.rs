//! What a protocol is.

use rucx_ucs::Result;

use crate::conn::{Cx, Payload, RdmaOp, Sink};
use crate::request::Request;
use crate::select::{Estimate, Plan, Query, Remote, SelectKey};
use crate::types::{Class, ConnId, ProtoId, RequestId};
use crate::wire::{Message, Rts};

/// What came of a step.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Step {
    /// It has got further, or has ended. It is given another step for as long as its stage is `Queued`.
    Moved,
    Wait(Reason),
    /// This protocol cannot do it after all. The table for this key is to choose again.
    Reselect(SelectKey),
}

impl Step {
    pub fn moved_if(has_room: bool) -> Step {
        if has_room { Step::Moved } else { Step::Wait(Reason::Room) }
    }

    /// Chooses again, among the protocols that need only messages.
    pub fn by_messages(key: SelectKey) -> Step {
        Step::Reselect(SelectKey { remote: Remote::Messages, ..key })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reason {
    Room,
    Credit,
    /// The owner, to pack the next piece.
    Pack,
    /// The peer has no credit for this class, so the others may pass it.
    Refused(Class),
    /// Earlier one-sided operations, which it would overtake.
    Order,
}

/// What became of a message that was shown to a protocol.
pub(crate) enum Taken {
    /// It is another's.
    No,
    Yes,
    /// Its payload is to go there, and `on_landed` is to be told.
    Into(Sink),
}

/// Whether an aborted request's buffer can go back to its owner.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Release {
    Free,
    InUse,
}

/// A value of the type is the protocol's state in flight, for one worker.
///
/// It runs under the worker's lock, so it never waits. It ends a request through `conn::ending`. A protocol that
/// only starts operations needs just the first two methods.
#[expect(unused_variables, reason = "the names document the arguments")]
pub(crate) trait Proto: Default {
    /// Its state as a worker starts. Work that it gives a device under `id` comes back to it.
    fn new(id: ProtoId) -> Self {
        Self::default()
    }

    /// Its rows in the table for a query: none, if that is no business of its.
    fn estimate(query: Query<'_>) -> Vec<Estimate<'_>>;

    /// Takes one step with the first operation of a send queue, for which the table of `key` has given `plan`. If it
    /// stores that in the request, later steps get it too.
    fn advance(&mut self, cx: &mut Cx, id: RequestId, key: SelectKey, plan: Plan) -> Step;

    /// The same for a receive that has matched an RTS. It cannot wait.
    fn fetch(&mut self, cx: &mut Cx, id: RequestId, rts: Rts, key: SelectKey, plan: Plan) -> Step {
        Step::by_messages(key)
    }

    /// The next step of a send that it has queued as granted. `None` if that is another's.
    fn resume(&mut self, cx: &mut Cx, id: RequestId) -> Option<Step> {
        None
    }

    /// The protocols are shown each message that is not an operation's own, until one takes it. An error ends the connection.
    fn on_message(
        &mut self,
        cx: &mut Cx,
        conn: ConnId,
        message: Message,
        payload: Payload<'_>,
    ) -> Result<Taken> {
        Ok(Taken::No)
    }

    fn on_landed(&mut self, cx: &mut Cx, conn: ConnId, message: Message, sink: &Sink) -> Result<()> {
        Ok(())
    }

    /// Work that it gave a device has ended.
    fn on_completion(&mut self, cx: &mut Cx, op: RdmaOp, result: Result<u64>) {}

    /// Whether it has work of its own for `progress`.
    fn is_busy(&self) -> bool {
        false
    }

    /// Does a little of that. Non-zero if it did any.
    fn progress(&mut self, cx: &mut Cx) -> usize {
        0
    }

    /// Lets go of a request that has been aborted, if that is its own. It is asked again for as long as it says `InUse`.
    fn abort(&mut self, cx: &mut Cx, id: RequestId, request: &mut Request) -> Release {
        Release::Free
    }

    /// What the tree calls the stage of a `Running` request, if that is its own.
    fn stage(&self, id: RequestId) -> Option<&'static str> {
        None
    }

    /// Drops what it has kept for a connection that has ended.
    fn forget(&mut self, conn: ConnId) {}
}
