//! Starting a list of puts or of gets that ends as one operation.

use std::sync::atomic::{Ordering, fence};

use rucx_ucs::{Result, Status};
use rucx_uct::{RemoteAddress, Span};

use super::settle::settle;
use super::state::State;
use super::{list, rma};
use crate::access::{Access, Bounds, Notice};
use crate::conn::{Cx, ending, send};
use crate::datatype::Buffer;
use crate::memory::RemoteKey;
use crate::request::{BlockList, Op, Owner};
use crate::types::{ConnId, EndpointId, RequestId, Started, UserData};

/// One block of a list: memory of ours, and as many bytes of a peer's region.
pub struct BlockTransfer<'a> {
    /// Our side. It may be in pieces.
    pub local: &'a [Span],
    /// Where the peer's side starts.
    pub remote: RemoteAddress,
    /// The region that it lies in.
    pub key: &'a RemoteKey,
}

/// Which way the blocks of a list go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// Into the peer's regions.
    Put,
    /// Out of them.
    Get,
}

impl Direction {
    pub(crate) fn needs(self) -> Access {
        if self == Direction::Put { Access::REMOTE_WRITE } else { Access::REMOTE_READ }
    }
}

/// A block that has been checked: our side, the peer's, and its key.
pub(crate) type Checked<'a> = (Buffer, Bounds, &'a RemoteKey);

pub(crate) fn start(
    state: &mut State,
    ep: EndpointId,
    direction: Direction,
    blocks: &mut [Checked<'_>],
    user_data: UserData,
) -> Result<Started> {
    let (cx, mut parts) = (&mut state.cx, Box::<BlockList>::default());
    let conn = cx.using(ep, |endpoint| endpoint.conn)?;
    parts.places.try_reserve_exact(blocks.len())?;
    parts.places.extend(blocks.iter().map(|(_, place, key)| (key.region(), *place)));
    let (whole, _) = cx.requests.add(user_data, Op::ListEnd(parts), &mut Buffer::default(), (conn, ep))?;
    if direction == Direction::Put {
        match send::enqueue(cx, ep, UserData::default(), Op::ListStart(whole), &mut Buffer::default()) {
            Ok(start) => cx.requests.any_mut(start).ok_or(Status::NoElem)?.marks.owner = Owner::Worker,
            Err(error) => ending::abort(cx, whole, error),
        }
    }
    note_in_list(cx, conn, true);
    for (index, block) in blocks.iter_mut().enumerate() {
        // A block that finds the queue empty may need no request.
        settle(state);
        if list::get(&mut state.cx, whole).is_none_or(|parts| parts.error.is_some()) {
            break;
        }
        if let (Err(error), Some(parts)) =
            (start_block(state, ep, (whole, index), block), list::get(&mut state.cx, whole))
        {
            list::fail(parts, |_| Some(index), error);
        }
    }
    note_in_list(&mut state.cx, conn, false);
    // For the stores to mapped memory.
    fence(Ordering::SeqCst);
    if state.cx.requests.get(whole).is_some() {
        send::queue_up(&mut state.cx, conn, whole);
    }
    Ok(Started::Pending(whole))
}

fn note_in_list(cx: &mut Cx, conn: ConnId, is_in_list: bool) {
    if let Some(conn) = cx.conns.get_mut(conn) {
        conn.one_sided.is_in_list = is_in_list;
    }
}

fn start_block(
    state: &mut State,
    ep: EndpointId,
    (whole, index): (RequestId, usize),
    (buffer, place, key): &mut Checked<'_>,
) -> Result<()> {
    let (target, user_data) = ((place.start, *key), UserData(whole.0 as usize));
    // A request that has started must be adopted.
    list::get(&mut state.cx, whole).ok_or(Status::NoElem)?.parts.try_reserve(2)?;
    let adopt = |cx: &mut Cx, started| -> Result<()> {
        if let Started::Pending(id) = started {
            cx.requests.any_mut(id).ok_or(Status::NoElem)?.marks.is_part = true;
            list::get(cx, whole).ok_or(Status::NoElem)?.parts.push((id, index));
        }
        Ok(())
    };
    let start = if place.access == Access::REMOTE_WRITE { rma::put } else { rma::get };
    let started = start(state, ep, target, buffer, user_data)?;
    let has_failed = matches!(started, Started::Pending(id) if state.cx.requests.any_mut(id).is_some_and(|part| part.error.is_some()));
    adopt(&mut state.cx, started)?;
    if key.is_counted() && place.len > 0 && !has_failed {
        let notice = Notice { length: place.len, access: place.access, data: None };
        rma::notify(state, ep, target, notice, &mut Buffer::default(), user_data)
            .and_then(|started| adopt(&mut state.cx, started))?;
    }
    Ok(())
}
