//! Making a table's key for a request, and following the table.

use rucx_ucs::Status;

use crate::conn::{Cx, Link, ending};
use crate::datatype::{Buffer, extent};
use crate::memory::Registrations;
use crate::proto::Step;
use crate::select::{Local, Operation, Plan, Registration, SelectKey};
use crate::types::RequestId;

/// The key for an operation on `buffer`, as far as that decides it.
#[inline(always)]
pub(super) fn key(op: Operation, buffer: &Buffer, link: &Link, registrations: &Registrations) -> SelectKey {
    let usual = SelectKey::of(op);
    match buffer.contiguous() {
        Some(_) if link.registers() => {
            SelectKey { registration: registration(buffer, link, registrations), ..usual }
        }
        Some(_) => usual,
        None => SelectKey { local: if buffer.is_on_gpu() { Local::Gpu } else { Local::Pieces }, ..usual },
    }
}

#[inline(never)]
fn registration(buffer: &Buffer, link: &Link, registrations: &Registrations) -> Registration {
    match (registrations.of(link.messages.iface), buffer.contiguous()) {
        _ if buffer.memh().is_some() => Registration::Given,
        (Some(registry), Some(memory)) if registry.is_uncacheable(extent(memory.span())) => {
            Registration::Uncached
        }
        (Some(registry), _) => Registration::of_miss_rate(registry.miss_rate()),
        (None, _) => Registration::Cached,
    }
}

/// Gives `step` the plan for `len` bytes of a request, and another each time that it asks for one.
pub(super) fn follow(
    cx: &mut Cx,
    id: RequestId,
    mut key: SelectKey,
    len: usize,
    mut step: impl FnMut(&mut Cx, SelectKey, Plan) -> Step,
) -> Step {
    while let Some((conn, taken)) = cx.requests.get(id).map(|request| (request.conn, request.plan)) {
        let plan = taken.or_else(|| cx.link_mut(conn)?.select(key, len));
        match plan.map_or(Step::Reselect(key), |plan| step(cx, key, plan)) {
            Step::Reselect(next) if next != key => key = next,
            Step::Reselect(_) => {
                ending::abort(cx, id, Status::Unsupported.because(format!("no protocol takes this: {key}")))
            }
            step => return step,
        }
    }
    Step::Moved
}
