//! Making a table's key for a request, and following the table.

use rucx_ucs::Status;
use rucx_uct::registration::Access;

use crate::conn::{Cx, Link, ending};
use crate::datatype::{Buffer, extent};
use crate::memory::{Keeper, Registrations};
use crate::proto::Step;
use crate::select::{GpuNumber, Local, Operation, Plan, Registration, SelectKey};
use crate::types::RequestId;

/// The key for an operation on `buffer`, as far as that decides it.
#[inline(always)]
pub(super) fn key(op: Operation, buffer: &Buffer, link: &Link, registrations: &Registrations) -> SelectKey {
    let usual = SelectKey::of(op);
    match buffer.contiguous() {
        Some(_) if link.registers() => {
            SelectKey { registration: registration(op, buffer, link, registrations), ..usual }
        }
        Some(_) => usual,
        None if buffer.is_on_gpu() => SelectKey { local: Local::Gpu, gpu: gpu(buffer, link), ..usual },
        None => SelectKey { local: Local::Pieces, ..usual },
    }
}

#[inline(never)]
fn gpu(buffer: &Buffer, link: &Link) -> GpuNumber {
    link.model().gpu_at(|| buffer.gpu_address())
}

#[inline(never)]
fn registration(op: Operation, buffer: &Buffer, link: &Link, registrations: &Registrations) -> Registration {
    let iface = link.messages.iface;
    let (registry, memory) = match (registrations.of(iface), buffer.contiguous()) {
        _ if buffer.memh().is_some() => return Registration::Given,
        (Some(registry), Some(memory)) => (registry, memory.span()),
        _ => return Registration::Cached,
    };
    let keeper = |access| registrations.keeper(iface, memory, access);
    // A put and a get share their table.
    let keeper = match op {
        Operation::Fetch => keeper(Access::READ),
        Operation::PutGet => keeper(Access::WRITE).or_else(|| keeper(Access::READ)),
        _ => keeper(Access::REMOTE_READ),
    };
    match keeper {
        Some(Keeper::Region) => Registration::Given,
        Some(Keeper::Cache) => Registration::Held,
        None if registry.is_uncacheable(extent(memory)) => Registration::Uncached,
        None => Registration::of_miss_rate(registry.miss_rate()),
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
