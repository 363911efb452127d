//! Timing the long transfers that a peer's direct copies and its messages could both serve.

use super::cx::Cx;
use crate::request::Op;
use crate::select::{LengthClass, Operation, Race, Remote, SelectKey, Way};
use crate::tuning::Scheme;
use crate::types::RequestId;

/// Starts timing a receive or a get that `key` would have copied directly, and gives the key to use.
pub(crate) fn enter(cx: &mut Cx, id: RequestId, key: SelectKey) -> SelectKey {
    let outpaced = SelectKey { remote: Remote::Outpaced, ..key };
    if way_of(cx, id, [key, outpaced]) == Some(Way::Messages) { outpaced } else { key }
}

fn way_of(cx: &mut Cx, id: RequestId, [direct, outpaced]: [SelectKey; 2]) -> Option<Way> {
    let request = cx.requests.get(id).filter(|_| cx.tuning().scheme == Scheme::Auto)?;
    let link = cx.conns.get_mut(request.conn)?.link.as_mut().filter(|link| link.model().races())?;
    if link.select(direct, request.end)?.protocol == link.select(outpaced, request.end)?.protocol {
        return None;
    }
    let (kind, now) = ((direct.op, LengthClass::of(request.end)), cx.clock.now());
    if !link.races.iter().any(|(of, _)| *of == kind) {
        link.races.try_reserve_exact(1).ok()?;
        link.races.push((kind, Race::new(now)));
    }
    let (_, race) = link.races.iter_mut().find(|(of, _)| *of == kind)?;
    Some(race.enter(id, now, |entrant| cx.requests.get(entrant).is_some()))
}

/// Notes that all of a request's data has come.
pub(crate) fn finish(cx: &mut Cx, id: RequestId) -> Option<()> {
    let request = cx.requests.get(id)?;
    let op = if matches!(request.op, Op::Rma { .. }) { Operation::PutGet } else { Operation::Fetch };
    let races = &mut cx.conns.get_mut(request.conn)?.link.as_mut()?.races;
    let (_, race) = races.iter_mut().find(|(of, _)| *of == (op, LengthClass::of(request.end)))?;
    race.finish(id, request.end, || cx.clock.now());
    Some(())
}

/// The same, if it has.
pub(crate) fn finish_if_whole(cx: &mut Cx, id: RequestId) {
    if cx.requests.get(id).is_some_and(|request| request.done == request.end) {
        finish(cx, id);
    }
}
