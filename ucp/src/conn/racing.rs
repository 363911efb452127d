//! Timing the long transfers that a peer's direct copies and its messages could both serve.

use super::cx::Cx;
use crate::request::{Op, Request, Rma};
use crate::select::{Entrant, Remote, SelectKey, Transfer, Way};
use crate::tuning::Scheme;
use crate::types::{ConnId, RequestId};

/// Starts timing a receive, a put or a get that `key` would have copied directly, and gives its way and its key.
pub(crate) fn enter(cx: &mut Cx, id: RequestId, key: SelectKey) -> (Way, SelectKey) {
    let outpaced = SelectKey { remote: Remote::Outpaced, ..key };
    let way = way_of(cx, id, [key, outpaced]).unwrap_or(Way::Direct);
    (way, if way == Way::Messages { outpaced } else { key })
}

fn way_of(cx: &mut Cx, id: RequestId, [direct, outpaced]: [SelectKey; 2]) -> Option<Way> {
    let request = cx.requests.get(id).filter(|_| cx.tuning().scheme == Scheme::Auto)?;
    let link = cx.conns.get_mut(request.conn)?.link.as_mut().filter(|link| link.model().races())?;
    if link.select(direct, request.end)?.protocol == link.select(outpaced, request.end)?.protocol {
        return None;
    }
    let entrant = entrant(id, request)?;
    link.races.enter(entrant, cx.clock.now(), |other| cx.requests.get(other).is_some())
}

fn entrant(id: RequestId, request: &Request) -> Option<Entrant> {
    let transfer = match request.op {
        Op::Rma { kind: Rma::Put, .. } => Transfer::Put,
        Op::Rma { kind: Rma::Get { .. }, .. } => Transfer::Get,
        Op::Rma { .. } => return None,
        _ => Transfer::Receive,
    };
    Some(Entrant { id, transfer, len: request.end })
}

/// Notes that all of a request's data has reached its place.
pub(crate) fn finish(cx: &mut Cx, id: RequestId) -> Option<()> {
    let request = cx.requests.get(id)?;
    cx.conns.get_mut(request.conn)?.link.as_mut()?.races.finish(entrant(id, request)?, || cx.clock.now())
}

/// Notes a reply. A put by messages ends before it has landed, so only a reply after its end shows when it did.
pub(crate) fn note_reply(cx: &mut Cx, conn: ConnId) -> Option<()> {
    let peer = cx.conns.get_mut(conn).filter(|peer| peer.one_sided.are_messages_settled())?;
    let races = &mut peer.link.as_mut()?.races;
    let put = races.landing.take_if(|put| cx.requests.get(put.id).is_none())?;
    races.finish(put, || cx.clock.now())
}
