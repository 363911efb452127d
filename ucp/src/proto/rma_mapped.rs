//! `mapped`: puts, gets and atomics by loads and stores, on memory that a peer on this host had rucx allocate.

use rucx_ucs::{Result, Status};
use rucx_uct::RemoteAddress;

use super::interface::{Proto, Step};
use super::one_sided;
use crate::access::{Array, Window, stale_key};
use crate::conn::Cx;
use crate::datatype::{Buffer, HeapBuf};
use crate::memory::RemoteKey;
use crate::request::{Op, Request, Rma};
use crate::select::{Estimate, MAPPED, Operation, Plan, Query, Registers, Remote, SelectKey};
use crate::types::{EndpointId, RequestId};

#[derive(Default)]
pub(crate) struct Mapped;

impl Proto for Mapped {
    fn estimate(Query { key, lanes, .. }: Query<'_>) -> Vec<Estimate<'_>> {
        let lane = &lanes.messages;
        match lane.attr.mapped {
            _ if !matches!(key.op, Operation::PutGet | Operation::Atomic)
                || key.remote != Remote::Allocated =>
            {
                Vec::new()
            }
            Some(path) => vec![Estimate::new(MAPPED, &lane.name, path.cost, Registers::Nothing)],
            None => vec![Estimate::impossible(MAPPED, format!("{} cannot map a peer's memory", lane.name))],
        }
    }

    fn advance(&mut self, cx: &mut Cx, id: RequestId, _: SelectKey, _: Plan) -> Step {
        one_sided::directly(cx, id, |cx| {
            let Some(&Request { op: Op::Rma { ref key, at, ref kind }, ref buffer, endpoint, .. }) =
                cx.requests.get(id)
            else {
                return Err(Status::NoElem.into());
            };
            let (window, len) = (key.window().ok_or_else(stale_key)?, buffer.len());
            let len = match kind {
                Rma::Put | Rma::Notice(_) => buffer.copy_out(0, window.write(at, len)?.into()).map(|()| len),
                Rma::Get { .. } => buffer.copy_in(0, window.read(at, len)?.into()).map(|()| len),
                Rma::Atomic(atomic) => {
                    window.atomic(at, *atomic).map(|old| buffer.store(old)).map(|()| atomic.width.bytes())
                }
                Rma::Array(array, inputs) => {
                    run_array(window, at, *array, inputs, buffer).map(|()| array.length)
                }
            }?;
            let is_mapped = key.is_still_mapped();
            cx.count_sent(endpoint, MAPPED, len);
            if is_mapped { Ok(()) } else { Err(stale_key()) }
        })
    }
}

fn run_array(
    window: Window<'_>,
    at: RemoteAddress,
    array: Array,
    inputs: &HeapBuf,
    old: &Buffer,
) -> Result<()> {
    if let Some(old) = old.contiguous() {
        return window.array(at, array, inputs.bytes(), old);
    }
    let mut copy = HeapBuf::new(old.len())?;
    window.array(at, array, inputs.bytes(), copy.room()).map(|()| old.write(0, copy.bytes()))
}

/// The same within the call that starts it, with no request. `None` if the table says otherwise, it must wait, or it
/// fails; a request then finds out why.
#[inline(always)]
pub(crate) fn at_once<T>(
    cx: &mut Cx,
    ep: EndpointId,
    key: &RemoteKey,
    len: usize,
    apply: impl FnOnce(Window<'_>) -> Result<T>,
) -> Option<T> {
    let window = key.window()?;
    let endpoint = cx.endpoints.get_mut(ep).filter(|endpoint| endpoint.closing.is_none())?;
    let conn = cx.conns.known_mut(endpoint.conn)?;
    let is_free =
        len < conn.gate().mapped_below && conn.gate().context == key.owner() && conn.one_sided.is_settled();
    let value = apply(is_free.then_some(window)?).ok()?;
    if !key.is_still_mapped() {
        return None;
    }
    endpoint.sent.mapped.add(len);
    Some(value)
}
