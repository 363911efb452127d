//! Puts, gets and atomics, at the side that starts them. One peer's take effect in the order in which they were started.

use rucx_ucs::{Result, Status};
use rucx_uct::gpu::Gpu;
use rucx_uct::{Bytes, BytesMut, MemoryType, RemoteAddress};

use super::choose;
use super::send::{at_once, follow_up};
use super::state::State;
use crate::access::{Access, Array, Atomic, Notice};
use crate::conn::{Cx, replies, send};
use crate::datatype::{Buffer, HeapBuf};
use crate::memory::RemoteKey;
use crate::proto::rma_am::PUT_PIECE;
use crate::proto::{Reason, Step, finish_directly, rma_ipc, rma_mapped};
use crate::request::{Op, Request, Rma, Stage};
use crate::select::{Burst, Operation, Remote, SelectKey};
use crate::types::{ConnId, EndpointId, RequestId, Started, UserData};
use crate::wire::Message;

/// What an operation is aimed at.
pub(crate) type Target<'a> = (RemoteAddress, &'a RemoteKey);

/// How a connection reaches a key's region. The first call maps that, if it can be.
fn reach(cx: &Cx, conn: ConnId, key: &RemoteKey, op: Operation) -> Option<Remote> {
    let conn = cx.conns.get(conn)?;
    let link = conn.link.as_ref()?;
    let (lane, can_map) = (link.messages, link.model().messages.attr.mapped.is_some());
    let attach =
        |part: &[u8]| cx.ifaces.get(lane.iface).map().ok_or(Status::Unsupported)?.attach(lane.ep, part);
    Some(match op {
        _ if conn.profile.as_ref()?.context != key.owner() => Remote::Messages,
        Operation::Atomic if key.atomic_device().is_some() => Remote::DeviceAtomics,
        Operation::PutGet if key.is_on_gpu() => Remote::Gpu,
        _ if can_map && key.map(&cx.memory, cx.memory.domain(lane.iface).component(), &attach) => {
            Remote::Allocated
        }
        _ => Remote::Registered,
    })
}

/// The key of the table for an operation, unless it would overtake a device's work or a copy between the processes.
///
/// On a rail only a read or an atomic can be overtaken, so whatever changes memory waits for those.
fn key_for(
    cx: &Cx,
    conn_id: ConnId,
    (key, kind): (&RemoteKey, &Rma),
    buffer: &Buffer,
    is_part: bool,
) -> Option<SelectKey> {
    let conn = cx.conns.get(conn_id).filter(|conn| !conn.one_sided.underway().is_copying)?;
    let (link, underway) = (conn.link.as_ref()?, conn.one_sided.underway());
    let ahead = match kind {
        Rma::Get { .. } => underway.atomics,
        Rma::Notice(_) => underway.all,
        _ => underway.atomics + underway.reads,
    };
    let ours = match kind {
        Rma::Atomic(_) | Rma::Array(..) => SelectKey::of(Operation::Atomic),
        _ => choose::key(Operation::PutGet, buffer, link, &cx.registrations),
    };
    let remote = reach(cx, conn_id, key, ours.op)?;
    let may_join_others = || {
        let has_others = conn.one_sided.is_in_burst() || conn.queue.operations.has_several();
        is_part || conn.one_sided.is_in_list || cx.tuning().is_order_relaxed && has_others
    };
    let is_behind = ours.op == Operation::PutGet
        && match link.model().rails.is_empty() {
            true => link.copier.is_some() && remote == Remote::Registered && may_join_others(),
            false => !conn.one_sided.are_messages_settled(),
        };
    let burst = if is_behind { Burst::Yes } else { Burst::No };
    (ahead == 0).then_some(SelectKey { remote, burst, ..ours })
}

/// Takes one step with an operation whose turn it is.
pub(super) fn advance(State { cx, protocols, .. }: &mut State, id: RequestId) -> Step {
    let Some(Request { op: Op::Rma { key, kind, .. }, conn, buffer, marks, .. }) = cx.requests.get(id) else {
        return Step::Moved;
    };
    let Some(key) = key_for(cx, *conn, (key, kind), buffer, marks.is_part) else {
        return Step::Wait(Reason::Order);
    };
    let len = match kind {
        Rma::Notice(_) if buffer.len() == 0 => return finish_directly(cx, id, |_| Ok(())),
        Rma::Atomic(atomic) => atomic.width.bytes(),
        Rma::Array(array, _) => array.length,
        _ => buffer.len(),
    };
    choose::follow(cx, id, key, len, |cx, key, plan| protocols.advance(cx, id, key, plan))
}

/// Makes a request. With nothing ahead of it, its turn is now.
fn start(
    state: &mut State,
    ep: EndpointId,
    (at, key): Target<'_>,
    kind: Rma,
    buffer: &mut Buffer,
    user_data: UserData,
) -> Result<Started> {
    let (cx, op) = (&mut state.cx, Op::Rma { key: key.clone(), at, kind });
    let conn = cx.using(ep, |endpoint| endpoint.conn)?;
    let is_first = cx.conns.get(conn).is_some_and(|conn| conn.gate().is_clear);
    let id = send::open(cx, (conn, ep), user_data, op, buffer)?;
    if !is_first
        || advance(state, id) != Step::Moved
        || state.cx.requests.get(id).is_some_and(|request| request.stage == Stage::Queued)
    {
        send::take_turn(&mut state.cx, conn, id);
    }
    Ok(Started::Pending(id))
}

/// A put that needs no request. False if nothing came of it.
#[inline(always)]
pub(crate) fn put_mapped(cx: &mut Cx, ep: EndpointId, (at, key): Target<'_>, data: Bytes<'_>) -> bool {
    !data.is_empty()
        && rma_mapped::at_once(
            cx,
            ep,
            key,
            data.len(),
            #[inline(always)]
            |window| Ok(window.write(at, data.len())?.copy_from(data)),
        )
        .is_some()
}

#[inline(always)]
pub(crate) fn put(
    state: &mut State,
    ep: EndpointId,
    (at, key): Target<'_>,
    buffer: &mut Buffer,
    user_data: UserData,
) -> Result<Started> {
    let cx = &mut state.cx;
    let len = buffer.len();
    if len == 0 || buffer.contiguous().is_some_and(|data| put_mapped(cx, ep, (at, key), data.bytes())) {
        return Ok(Started::done(len));
    }
    key.bounds().admit(at, len, Access::REMOTE_WRITE)?;
    let (conn, from) = cx.using(ep, |endpoint| (endpoint.conn, endpoint.listed_as))?;
    cx.requests.reserve()?;
    let begun = key_for(cx, conn, (key, &Rma::Put), buffer, false).filter(|_| len <= PUT_PIECE).and_then(
        #[inline(always)]
        |chosen| {
            let (region, peer) = (key.region(), cx.conns.get_mut(conn)?);
            peer.link.as_mut()?.select(chosen, len)?.method?;
            let asks = peer.one_sided.foresees_flush();
            let message = if asks {
                Message::PutAndFlush { region, at, from }
            } else {
                Message::Put { region, at, from }
            };
            let begun = at_once(cx, ep, message, Bytes::EMPTY, buffer, |_, _, _| chosen)?;
            replies::note_unconfirmed(cx, conn, ep);
            if asks {
                replies::expect(cx, conn, RequestId::default(), 0);
            }
            cx.await_peer(conn);
            Some(begun)
        },
    );
    follow_up(cx, ep, (begun, len), buffer, user_data, || {
        Ok(Op::Rma { key: key.clone(), at, kind: Rma::Put })
    })
}

/// Puts `buffer`, which is empty or as long as the notice says, and then gives notice.
pub(crate) fn notify(
    state: &mut State,
    ep: EndpointId,
    (at, key): Target<'_>,
    notice: Notice,
    buffer: &mut Buffer,
    user_data: UserData,
) -> Result<Started> {
    key.bounds().admit(at, notice.length, notice.access)?;
    start(state, ep, (at, key), Rma::Notice(notice), buffer, user_data)
}

/// A get that needs no request. False if nothing came of it.
#[inline(always)]
pub(crate) fn get_mapped(cx: &mut Cx, ep: EndpointId, (at, key): Target<'_>, into: BytesMut<'_>) -> bool {
    !into.is_empty()
        && rma_mapped::at_once(
            cx,
            ep,
            key,
            into.len(),
            #[inline(always)]
            |window| Ok(into.copy_from(window.read(at, into.len())?)),
        )
        .is_some()
}

pub(crate) fn get(
    state: &mut State,
    ep: EndpointId,
    (at, key): Target<'_>,
    into: &mut Buffer,
    user_data: UserData,
) -> Result<Started> {
    let cx = &mut state.cx;
    let len = into.len();
    if len == 0 {
        return Ok(Started::done(0));
    }
    key.bounds().admit(at, len, Access::REMOTE_READ)?;
    into.prepare(len)?;
    if into.contiguous().is_some_and(|room| get_mapped(cx, ep, (at, key), room)) {
        return Ok(Started::done(len));
    }
    start(state, ep, (at, key), Rma::Get { asked: 0 }, into, user_data)
}

/// An atomic that needs no request, and its word's old value. `None` if nothing came of it.
#[inline(always)]
pub(crate) fn atomic_mapped(
    cx: &mut Cx,
    ep: EndpointId,
    (at, key): Target<'_>,
    atomic: Atomic,
) -> Option<u64> {
    rma_mapped::at_once(
        cx,
        ep,
        key,
        atomic.width.bytes(),
        #[inline(always)]
        |window| window.atomic(at, atomic),
    )
}

/// `old` is empty unless the word's old value is wanted.
pub(crate) fn atomic(
    state: &mut State,
    ep: EndpointId,
    (at, key): Target<'_>,
    atomic: Atomic,
    old: &mut Buffer,
    user_data: UserData,
) -> Result<Started> {
    let cx = &mut state.cx;
    key.bounds().admit_atomic(at, atomic)?;
    if old.is_plain()
        && let Some(value) = atomic_mapped(cx, ep, (at, key), atomic)
    {
        old.store(value);
        return Ok(Started::done(old.len()));
    }
    start(state, ep, (at, key), Rma::Atomic(atomic), old, user_data)
}

/// The same for an array.
pub(crate) fn array_atomic(
    state: &mut State,
    ep: EndpointId,
    (at, key): Target<'_>,
    (array, inputs): (Array, HeapBuf),
    old: &mut Buffer,
    user_data: UserData,
) -> Result<Started> {
    array.admit(key.bounds(), at)?;
    let (length, wanted) = (array.length, array.inputs_length());
    if inputs.len() != wanted || ![0, length].contains(&old.len()) {
        return Err(Status::InvalidParam.because(format!(
            "{:?} on {length} bytes needs {wanted} of inputs, and room for {length}",
            array.op
        )));
    }
    if key.atomic_device().is_some() {
        return Err(Status::Unsupported.because(
            "the region's atomics are run by a device (UCX_ATOMIC_MODE=device), which has none on arrays",
        ));
    }
    if length == 0 {
        return Ok(Started::done(0));
    }
    old.prepare(length)?;
    start(state, ep, (at, key), Rma::Array(array, inputs), old, user_data)
}

/// Whether an operation through `key` would now be a load or a store.
pub(crate) fn is_mapped(cx: &Cx, ep: EndpointId, key: &RemoteKey) -> Result<bool> {
    let id = cx.endpoint(ep)?.conn;
    let conn = cx.conns.get(id).filter(|conn| conn.error().is_none()).ok_or_else(|| cx.error_of(id))?;
    let is_free = conn.gate().mapped_below > 0
        && conn.one_sided.is_settled()
        && reach(cx, id, key, Operation::PutGet) == Some(Remote::Allocated);
    if is_free { key.window().map(|_| true).ok_or_else(crate::access::stale_key) } else { Ok(false) }
}

/// Where a peer's address lies in this process.
pub(crate) fn pointer(cx: &Cx, ep: EndpointId, (at, key): Target<'_>) -> Result<*mut u8> {
    let id = cx.endpoint(ep)?.conn;
    key.bounds().admit(at, 1, Access::all())?;
    let is_ours = cx
        .conns
        .get(id)
        .and_then(|conn| conn.profile.as_ref())
        .is_some_and(|profile| profile.worker == cx.worker);
    match reach(cx, id, key, Operation::PutGet) {
        _ if is_ours => key.pointer(at, Some(&cx.memory)),
        remote if key.memory_type() == MemoryType::Cuda => {
            let import =
                rma_ipc::import(cx, id, key, Gpu::at_hand().filter(|_| remote == Some(Remote::Gpu)))?;
            let unmapped = || {
                Status::Unreachable
                    .because("a GPU's memory is mapped only on its host, by a process that uses CUDA")
            };
            key.gpu_pointer(import.ok_or_else(unmapped)?, at)
        }
        Some(Remote::Allocated) => key.pointer(at, None),
        _ => Err(Status::Unreachable.because("only memory that rucx allocated on this host can be mapped")),
    }
}
