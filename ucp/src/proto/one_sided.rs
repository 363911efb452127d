//! What the protocols for puts, gets and atomics share: keeping their order, and giving notice.

use rucx_ucs::Result;

use super::interface::{Reason, Step};
use crate::conn::{Cx, ending, flow, replies, send};
use crate::credit::Verdict;
use crate::request::{Op, Request, Rma};
use crate::select::{Burst, SelectKey};
use crate::types::{Class, RequestId};
use crate::wire::{Message, NoticeForm};

/// What the protocols that count on the target's processor yield to. Behind others, that is needed either way.
pub(super) fn yields_to(key: SelectKey) -> Option<&'static str> {
    (key.burst == Burst::No).then_some("a way that needs nothing of the peer's processor")
}

/// The message of a request that ends with a notice.
pub(super) fn notice(cx: &Cx, request: &Request) -> Option<Message> {
    let Op::Rma { key, at, kind: Rma::Notice(notice) } = &request.op else { return None };
    let (form, from) = (
        NoticeForm { access: notice.access, has_data: notice.data.is_some() },
        replies::origin(cx, request.endpoint),
    );
    Some(Message::Notice {
        region: key.region(),
        at: *at,
        length: notice.length,
        form,
        data: notice.data.unwrap_or_default(),
        from,
    })
}

/// A notice waits for its owner as an active message does, and so needs credit. `None` if it has that, or is no notice.
pub(super) fn await_credit(cx: &mut Cx, id: RequestId) -> Option<Step> {
    let &Request { op: Op::Rma { kind: Rma::Notice(_), .. }, conn, .. } = cx.requests.get(id)? else {
        return None;
    };
    match flow::ask_credit(cx, conn, 0, Class::OneSided) {
        Verdict::Granted => None,
        Verdict::Pending => Some(Step::Wait(Reason::Credit)),
        Verdict::Refused => Some(Step::Wait(Reason::Refused(Class::OneSided))),
    }
}

/// Lets `apply` carry out an operation with no message, once that would overtake none, and ends it.
pub(super) fn directly(cx: &mut Cx, id: RequestId, apply: impl FnOnce(&mut Cx) -> Result<()>) -> Step {
    match cx
        .requests
        .get(id)
        .map(|request| request.conn)
        .is_none_or(|conn| replies::settle_messages(cx, conn))
    {
        true => finish_directly(cx, id, apply),
        false => Step::Wait(Reason::Order),
    }
}

/// The same, whatever messages are on their way. A notice then travels alone.
pub(crate) fn finish_directly(cx: &mut Cx, id: RequestId, apply: impl FnOnce(&mut Cx) -> Result<()>) -> Step {
    if let Some(wait) = await_credit(cx, id) {
        return wait;
    }
    match (apply(cx), cx.requests.get(id).and_then(|request| Some((request.conn, notice(cx, request)?)))) {
        (Ok(()), Some((conn, notice))) => {
            flow::spend(cx, conn, 0);
            send::post(cx, conn, notice);
            send::complete_after_post(cx, conn, id);
        }
        (result, _) => ending::finish(cx, id, result),
    }
    Step::Moved
}
