//! Getting the data of an RTS, for a receive or for the worker itself.

use rucx_ucs::{Error, Result};

use super::choose;
use super::intake::Sender;
use super::state::State;
use crate::conn::{Cx, ending, ledger, racing, send};
use crate::datatype::{Buffer, WHOLE};
use crate::matching::Body;
use crate::proto::{Protocols, rts};
use crate::request::{Op, Owner, Place, Stage};
use crate::select::{Burst, Local, Operation, Remote, SelectKey};
use crate::types::{ConnId, RequestId, UserData};
use crate::wire::{GpuUse, Message, Offer, Rts, violation};

/// Tagged messages wait on the heap until so much is buffered.
pub(super) const ON_HEAP: usize = 256 << 10;

/// Ties a receive to a message of `length`, and to its `send` if that is open. False if that has ended it.
pub(super) fn tie(
    state: &mut State,
    id: RequestId,
    conn: ConnId,
    length: usize,
    send: Option<RequestId>,
) -> bool {
    let Some(receive) = state.cx.requests.get_mut(id) else { return false };
    if receive.ordinal == Default::default() {
        receive.ordinal = state.matching.next_ordinal();
    }
    (receive.conn, receive.length, receive.end, receive.stage) =
        (conn, length, length, Stage::Arriving { synchronous: send });
    receive.buffer.prepare(length).map_err(|error| refuse(state, id, conn, send, error)).is_ok()
}

/// Fails a receive that cannot take its message, and the `send` if that is open.
#[cold]
pub(super) fn refuse(state: &mut State, id: RequestId, conn: ConnId, send: Option<RequestId>, error: Error) {
    if let Some(send) = send {
        state.intakes.decline(&mut state.cx, (conn, send), Some(error.status()));
    }
    ending::abort(&mut state.cx, id, error);
}

/// Ties a receive to an RTS, and gives it the data.
pub(super) fn receive(state: &mut State, id: RequestId, conn: ConnId, rts: Rts) {
    let is_taken_in = state.intakes.has((conn, rts.send));
    if let Some(receive) = state.cx.requests.get_mut(id)
        && rts.length.min(receive.buffer.len()) > WHOLE
        && !is_taken_in
    {
        receive.buffer.unpack_piecewise();
    }
    if !tie(state, id, conn, rts.length, Some(rts.send)) {
        return;
    }
    match is_taken_in {
        true => state.intakes.claim(&mut state.cx, (conn, rts.send), Some(id)),
        false => _ = fetch(&mut state.cx, &mut state.protocols, id, rts),
    }
}

/// Starts moving it from its sender, by the protocol that our table picks.
pub(super) fn fetch(cx: &mut Cx, protocols: &mut Protocols, id: RequestId, rts: Rts) -> Option<()> {
    ledger::move_to(cx, id, Place::Connection);
    let receive = cx.requests.get_mut(id)?;
    receive.end = rts.length.min(receive.buffer.len());
    let (conn, length) = (receive.conn, receive.end);
    let Some(link) =
        cx.conns.get(conn).filter(|conn| conn.is_open() && length > 0).and_then(|conn| conn.link.as_ref())
    else {
        if length == 0 {
            rts::complete_if_whole(cx, id)
        } else {
            ending::abort(cx, id, cx.error_of(conn))
        }
        return None;
    };
    let key = choose::key(Operation::Fetch, &receive.buffer, link, &cx.registrations);
    let remote = match (rts.offer, key.local) {
        _ if receive.buffer.conversion().is_some() => Remote::Messages,
        (Some(Offer::Claim(claim)), _) if claim.gpu == GpuUse::Read => Remote::Gpu,
        (Some(Offer::Claim(claim)), Local::Gpu) if claim.gpu == GpuUse::Write => Remote::Pinned,
        (Some(Offer::Claim(claim)), _) if !claim.helps => Remote::Unaided,
        (Some(_), _) => Remote::Registered,
        (None, _) => Remote::Messages,
    };
    let burst = match rts.claim() {
        Some(claim) if claim.in_burst && link.has_open_offers() => Burst::Exchange,
        Some(claim) if claim.in_burst => Burst::Yes,
        _ => Burst::No,
    };
    let mut key = SelectKey { remote, burst, ..key };
    // A burst keeps both processors busy either way, so one copy beats two.
    if burst == Burst::No && matches!(remote, Remote::Registered | Remote::Unaided) {
        (_, key) = racing::enter(cx, id, key);
    }
    choose::follow(cx, id, key, length, |cx, key, plan| protocols.fetch(cx, id, rts, key, plan));
    Some(())
}

/// The RTS of a send that no receive has matched, and whose data has not been taken in.
fn waiting(state: &mut State, sender @ (conn, send): Sender) -> Option<&mut Rts> {
    if state.intakes.has(sender) {
        return None;
    }
    state.intakes.undecided(sender).or_else(|| {
        let message = state.matching.find_by_send(conn, send)?;
        if let Body::Rts(rts) = &mut state.matching.message_mut(message)?.body { Some(rts) } else { None }
    })
}

/// Has a waiting RTS's data come in messages, if ever. False if it is too late for that.
pub(crate) fn drop_offer(state: &mut State, sender: Sender) -> bool {
    state.cx.has_served = true;
    waiting(state, sender).map(|rts| rts.offer = None).is_some()
}

/// Fetches a send's data as any receive would, and keeps it.
pub(crate) fn take_in(state: &mut State, sender @ (conn, send): Sender, length: usize) -> Result<()> {
    state.cx.has_served = true;
    // With none, a receive has matched it meanwhile.
    let Some(&mut rts) = waiting(state, sender) else { return Ok(()) };
    if rts.length != length {
        return Err(violation("it paid for another length than its RTS had"));
    }
    let State { cx, intakes, .. } = state;
    let room = cx.waiting_room(length, ON_HEAP);
    cx.requests.reserve()?;
    intakes.begin(cx, sender, if room.is_ok() { length } else { 0 })?;
    match room {
        Ok(room) => {
            let (id, request) = cx.requests.add(
                UserData::default(),
                Op::TakeIn { send },
                &mut Buffer::owning(room),
                Default::default(),
            )?;
            request.marks.owner = Owner::Worker;
            if tie(state, id, conn, length, Some(send)) {
                fetch(&mut state.cx, &mut state.protocols, id, rts);
            }
        }
        Err(error) => {
            send::post(cx, conn, Message::Ack { send, failure: Some(error.status()) });
            intakes.end(cx, sender, Err(error));
        }
    }
    Ok(())
}
