//! What becomes of a list of puts or of gets that ends as one operation.
//!
//! Each block is an ordinary request, so it takes whichever way a single one would. The list's own request is behind
//! them in the send queue, and ends once they have all taken effect. A put has no reply, and its target reports only
//! the first refusal after each reply. So a list of puts also has a request before it, and whatever is refused between
//! the two is the list's.

use rucx_ucs::{Error, Status};
use rucx_uct::RemoteAddress;

use crate::conn::{Cx, RdmaOp, ending, ledger};
use crate::proto::rma_am;
use crate::request::{BlockList, Op, Owner, Place, Request, Stage};
use crate::types::{Channel, ConnId, RegionId, RequestId};

/// The failure of a list, given that of its block number `index`.
#[cold]
pub(crate) fn in_block(index: usize, error: &Error) -> Error {
    error.context(format_args!("block {index}"))
}

pub(super) fn get(cx: &mut Cx, whole: RequestId) -> Option<&mut BlockList> {
    if let Op::ListEnd(list) = &mut cx.requests.any_mut(whole)?.op { Some(list) } else { None }
}

pub(super) fn fail(list: &mut BlockList, block: impl FnOnce(&BlockList) -> Option<usize>, error: Error) {
    if list.error.is_none() {
        list.error = Some(block(list).map_or(error.clone(), |block| in_block(block, &error)));
    }
}

/// Tells a list that one of its parts has failed.
#[cold]
pub(super) fn fail_part(cx: &mut Cx, id: RequestId, part: &Request, error: Error) {
    if let Some(list) = get(cx, RequestId(part.user_data.0 as u64)) {
        fail(list, |list| list.parts.iter().find(|part| part.0 == id).map(|part| part.1), error);
    }
}

/// A peer has refused an operation that has no reply: one of the list that it is applying, or else of an endpoint.
pub(crate) fn on_fault(
    cx: &mut Cx,
    id: ConnId,
    status: Status,
    (region, at, of): (RegionId, RemoteAddress, Channel),
) {
    let Some((whole, ep)) = cx.conns.get(id).map(|conn| (conn.applying, conn.endpoint_facing(of))) else {
        return;
    };
    let error = rma_am::refusal(cx, id, status);
    match get(cx, whole) {
        Some(list) => fail(
            list,
            |list| list.places.iter().position(|(id, place)| *id == region && place.holds(at)),
            error,
        ),
        None => cx.keep_fault(ep.unwrap_or_default(), error),
    }
}

/// A device has refused a put that was copied, and so has no request: a block of the list that is being applied, or
/// else an endpoint's.
pub(super) fn on_refused_write(cx: &mut Cx, op: RdmaOp, error: Error) {
    let Some(whole) = cx.conns.get(op.conn).map(|conn| conn.applying) else { return };
    let error = error.context(format_args!("accessing {}", cx.name_of(op.conn)));
    let block = |list: &BlockList| list.places.iter().position(|(_, place)| place.holds(op.at.address));
    let is_open = cx.requests.get(whole).is_some();
    match get(cx, whole).filter(|list| is_open && block(list).is_some()) {
        Some(list) => fail(list, block, error),
        None => cx.keep_fault(op.endpoint.unwrap_or_default(), error),
    }
}

/// Ends the parts that are still open as their list ends, perhaps by an abort. False if there are none.
pub(super) fn end_parts(cx: &mut Cx, list: &BlockList, error: Option<&Error>) -> bool {
    let mut has_any = false;
    for &(part, _) in &list.parts {
        let Some(stage) = cx.requests.get(part).map(|part| part.stage) else { continue };
        has_any = true;
        match error {
            None if stage == Stage::Buffered => ending::complete(cx, part),
            _ => ending::abort(cx, part, error.cloned().unwrap_or_else(|| Status::Canceled.into())),
        }
    }
    has_any
}

/// The failure of a list whose parts have all ended.
pub(super) fn failure(cx: &Cx, request: &Request, list: &BlockList, error: Option<Error>) -> Option<Error> {
    // A peer that says goodbye has not replied, but has told how much it applied.
    let has_lost = cx.endpoints.get(request.endpoint).is_none_or(|endpoint| endpoint.has_lost);
    let departed = cx.conns.get(request.conn).filter(|conn| conn.error().is_some());
    list.error.clone().or(error.and_then(|error| departed.map_or(Some(error), |conn| conn.loss(has_lost))))
}

/// Notes that nobody will look at the outcome of a request, or of its parts. It may have ended already.
pub(crate) fn disown(cx: &mut Cx, id: RequestId, owner: Owner) {
    let Some(request) = cx.requests.any_mut(id) else { return };
    if !matches!(request.marks.owner, Owner::Worker | Owner::Promised) {
        request.marks.owner = owner;
    }
    let (ep, is_stalled) =
        (request.endpoint, (request.marks.place, request.marks.owner) == (Place::Stalled, owner));
    if let Some(error) = request.error.clone().filter(|_| std::mem::take(&mut request.marks.is_fault)) {
        cx.keep_fault(ep, error);
    }
    if is_stalled {
        ledger::move_to(cx, id, Place::Open);
    }
    let mut next = 0;
    while let Some(&(part, _)) = get(cx, id).and_then(|list| list.parts.get(next)) {
        if let Some(part) = cx.requests.get_mut(part) {
            part.marks.owner = owner;
        }
        next += 1;
    }
}
