//! `ipc`: a GPU copies a put or a get through a mapping of the peer's device memory. Atomics always go to the owner.

use std::task::Poll;

use rucx_ucs::cost::Cost;
use rucx_ucs::{Result, Status};
use rucx_uct::gpu::{Export, Gpu, Import};

use super::interface::{Proto, Reason, Step};
use super::one_sided;
use crate::conn::{Cx, ending};
use crate::memory::RemoteKey;
use crate::request::{Op, Request, Rma};
use crate::select::{Estimate, Operation, Plan, Query, Registers, Remote, SelectKey};
use crate::types::{ConnId, Protocol, RequestId};

const IPC: Protocol = Protocol::named("ipc");

#[derive(Default)]
pub(crate) struct Ipc {
    /// Whether an operation has waited for its mapping since the last progress call. Only a timer would wake a worker for that.
    is_waiting: bool,
}

/// What maps the peer's region, if anything can.
fn export<'a>(cx: &Cx, conn: ConnId, key: &'a RemoteKey) -> Result<Option<&'a Export>> {
    let lane = cx.link(conn).filter(|link| link.model().ipc().is_ok()).map(|link| link.messages);
    match lane.and_then(|lane| Some((lane.ep, cx.ifaces.get(lane.iface).map()?))) {
        Some((ep, map)) => key.export(&|gate| map.attach(ep, gate)),
        None => Ok(None),
    }
}

/// All of the peer's region mapped for `gpu`, if it can be.
pub(crate) fn import(cx: &Cx, conn: ConnId, key: &RemoteKey, gpu: Option<Gpu>) -> Result<Option<Import>> {
    let Some(gpu) = gpu else { return Ok(None) };
    Ok(export(cx, conn, key)?.and_then(|export| export.import(gpu, cx.memory.remind).ok()))
}

impl Proto for Ipc {
    fn estimate(Query { key, lanes, .. }: Query<'_>) -> Vec<Estimate<'_>> {
        match lanes.ipc() {
            _ if (key.op, key.remote) != (Operation::PutGet, Remote::Gpu) => Vec::new(),
            Ok(lane) => {
                let cost =
                    Cost::fixed(lane.attr.latency) + Cost::new(lane.attr.overhead, lane.attr.bandwidth);
                vec![Estimate::new(IPC, &lane.name, cost, Registers::on(lane))]
            }
            Err(reason) => vec![Estimate::impossible(IPC, reason)],
        }
    }

    fn advance(&mut self, cx: &mut Cx, id: RequestId, selected: SelectKey, _: Plan) -> Step {
        let Some(Request { op: Op::Rma { key, at, .. }, conn, buffer, .. }) = cx.requests.get(id) else {
            return Step::Moved;
        };
        let Some(gpu) = buffer.gpu_to_copy() else { return Step::by_messages(selected) };
        let poll = |export: &Export| export.poll_import(*at, buffer.len(), gpu, cx.memory.remind);
        let import = match export(cx, *conn, key).map(|export| export.map(poll)) {
            Ok(Some(Poll::Ready(Ok(import)))) => import,
            Ok(Some(Poll::Pending)) => {
                self.is_waiting = true;
                return Step::Wait(Reason::Room);
            }
            Ok(_) => return Step::by_messages(selected),
            Err(error) => {
                ending::abort(cx, id, error);
                return Step::Moved;
            }
        };
        one_sided::directly(cx, id, |cx| {
            let Some(Request { op: Op::Rma { key, at, kind }, buffer, endpoint, .. }) = cx.requests.get(id)
            else {
                return Err(Status::NoElem.into());
            };
            let is_get = matches!(kind, Rma::Get { .. });
            key.within_gate(&import, *at, buffer.len(), |there| {
                if is_get { buffer.copy_in(0, there) } else { buffer.copy_out(0, there) }
            })?;
            cx.count_sent(*endpoint, IPC, buffer.len());
            Ok(())
        })
    }

    #[inline(always)]
    fn is_busy(&self) -> bool {
        self.is_waiting
    }

    fn progress(&mut self, _: &mut Cx) -> usize {
        self.is_waiting = false;
        0
    }
}
