//! Active messages. The older calls and the newer share one table of ids and one order.

use std::cell::{Cell, RefCell};
use std::ffi::{c_uint, c_void};
use std::{mem, ptr};

use rucx_ucp::raw::{ActiveMessage, AmBody, AmDelivery, AmId, AmOptions, Block, SHORT_MESSAGE, ShortMessage};
use rucx_ucs::{Result, Status};

use crate::abi::*;
use crate::boundary::{guard, report, shortcut, status};
use crate::convert::{handle, invalid, non_null, slice};
use crate::datatype::{packed_size, scatter};
use crate::endpoint::{Endpoint, enter_endpoint};
use crate::lent::Item;
use crate::operation::{Call, Operation, Params, done};
use crate::worker::{Entered, enter};

/// Other work gets its turn after so many, however fast they come.
const ARRIVING_AT_ONCE: usize = 256;
/// After a short message, so many progress calls expect another.
const HOPEFUL_CALLS: u8 = 16;

#[derive(Clone, Copy, Default)]
enum Handler {
    #[default]
    None,
    Older(ucp_am_callback_t, *mut c_void),
    Newer(ucp_am_recv_callback_t, *mut c_void),
}

impl Handler {
    #[cold]
    #[inline(never)]
    fn drop_message(self, AmId(id): AmId) -> ucs_status_t {
        if let Handler::Older(Some(_), _) = self {
            return report(Status::Unsupported.because(format!(
                "dropped a rendezvous active message: id {id} needs a handler from ucp_worker_set_am_recv_handler"
            )));
        }
        rucx_ucs::warn!("dropped an active message: id {id} has no handler");
        Status::InvalidParam.into()
    }
}

/// A worker's handlers.
#[derive(Default)]
pub struct Handlers {
    by_id: RefCell<Vec<Handler>>,
    /// Room for the next short message's data.
    spare: Cell<Option<Block>>,
    /// How many more progress calls look for a short message first.
    hope: Cell<u8>,
}

impl Handlers {
    fn set(&self, id: AmId, handler: Handler) {
        let (mut handlers, index) = (self.by_id.borrow_mut(), usize::from(id.0));
        if handlers.len() <= index {
            handlers.resize(index + 1, Handler::None);
        }
        handlers[index] = handler;
    }

    #[inline(always)]
    pub fn are_in_use(&self) -> bool {
        !self.by_id.borrow().is_empty()
    }

    #[inline(always)]
    pub fn expect_short(&self) -> bool {
        self.hope.get() > 0
    }

    #[inline(always)]
    fn get(&self, id: AmId) -> Handler {
        self.by_id.borrow().get(usize::from(id.0)).copied().unwrap_or_default()
    }
}

fn am_id(id: c_uint) -> Result<AmId> {
    id.try_into().map(AmId).map_err(|_| invalid(format!("active message id {id} is above {}", u16::MAX)))
}

impl Entered<'_> {
    #[inline(never)]
    pub unsafe fn deliver(&self, message: ActiveMessage) {
        let ActiveMessage { id, reply_to, header, body } = message;
        let (item, length) = match body {
            AmBody::Arrived(block) => {
                let length = block.len();
                (self.aligned(block), length)
            }
            AmBody::Announced(body) => {
                let length = body.len();
                (Item::Announced(body), length)
            }
        };
        let reply_ep = reply_to.map_or(ptr::null_mut(), |id| self.endpoint(id));
        self.run_handler(id, reply_ep, &header, item, length);
    }

    /// Delivers the short messages that are the next events. True if they were all the events.
    #[inline(never)]
    pub unsafe fn deliver_short(&self) -> bool {
        self.deliver_each(
            usize::MAX,
            #[inline(always)]
            |header, data| self.raw.next_short_message(header, data),
        )
        .1
    }

    /// Delivers short messages straight from the transport. Says how many, and whether that was as good as a
    /// progress call.
    #[inline(never)]
    pub unsafe fn deliver_arriving(&self) -> (usize, bool) {
        self.handlers.hope.set(self.handlers.hope.get().saturating_sub(1));
        self.deliver_each(
            ARRIVING_AT_ONCE,
            #[inline(always)]
            |header, data| self.raw.try_short_message(header, data),
        )
    }

    /// Delivers up to `most` messages, all in one block until a handler keeps that. Says how many, and whether
    /// the last was among them.
    #[inline(always)]
    unsafe fn deliver_each(
        &self,
        most: usize,
        next: impl Fn(&mut [u8; SHORT_MESSAGE], &mut [u8; SHORT_MESSAGE]) -> Option<ShortMessage>,
    ) -> (usize, bool) {
        #[repr(align(16))]
        struct Header([u8; SHORT_MESSAGE]);
        let (mut header, mut count) = (Header([0; SHORT_MESSAGE]), 0);
        while count < most
            && self.am_alignment <= align_of::<Header>()
            && let Some(mut block) = self.handlers.spare.take().or_else(|| Block::new(SHORT_MESSAGE).ok())
        {
            let message = block.first_chunk_mut().and_then(
                #[inline(always)]
                |data| next(&mut header.0, data),
            );
            let Some(ShortMessage { id, header_len, data_len, answer_line, is_last, .. }) = message else {
                self.handlers.spare.set(Some(block));
                break;
            };
            let (header, item) = (&header.0[..header_len], Item::Bytes(block, 0..data_len));
            self.handlers.spare.set(self.run_handler(id, ptr::null_mut(), header, item, data_len));
            answer_line.into_iter().for_each(|line| line.summon());
            self.handlers.hope.set(HOPEFUL_CALLS);
            count += 1;
            if is_last {
                return (count, true);
            }
        }
        (count, false)
    }

    /// Gives back the data's block if the handler has no more use for it.
    #[inline(always)]
    unsafe fn run_handler(
        &self,
        id: AmId,
        reply_ep: ucp_ep_h,
        header: &[u8],
        mut item: Item,
        length: usize,
    ) -> Option<Block> {
        let is_whole = matches!(item, Item::Bytes(..));
        let kind = if is_whole { UCP_AM_RECV_ATTR_FLAG_DATA } else { UCP_AM_RECV_ATTR_FLAG_RNDV };
        let data = self.lent.pointer_to(&mut item);
        self.lent.during(
            data,
            item,
            #[inline(always)]
            || match self.handlers.get(id) {
                Handler::Newer(Some(handler), arg) => {
                    let reply = if reply_ep.is_null() { 0 } else { UCP_AM_RECV_ATTR_FIELD_REPLY_EP as u64 };
                    let param = ucp_am_recv_param_t { recv_attr: kind as u64 | reply, reply_ep };
                    handler(arg, header.as_ptr().cast(), header.len(), data, length, &param)
                }
                Handler::Older(Some(handler), arg) if is_whole => {
                    handler(arg, data, length, reply_ep, UCP_CB_PARAM_FLAG_DATA as c_uint)
                }
                unfit => unfit.drop_message(id),
            },
            #[inline(always)]
            |verdict, unused| match unused {
                Some(Item::Bytes(block, _)) if verdict != ucs_status_t::IN_PROGRESS => Some(mem::take(block)),
                _ => {
                    self.keep_or_decline(data, unused, verdict);
                    None
                }
            },
        )
    }

    #[inline(never)]
    fn keep_or_decline(&self, data: *mut c_void, unused: &mut Option<Item>, verdict: ucs_status_t) {
        match unused.take() {
            Some(item) if verdict == ucs_status_t::IN_PROGRESS => self.lent.keep(data, item),
            Some(Item::Announced(body)) => self.raw.am_decline(body, verdict.failure()),
            _ => {}
        }
    }

    /// Short of memory for an aligned copy, the message is delivered where it lies rather than lost.
    fn aligned(&self, block: Block) -> Item {
        let length = block.len();
        if length != 0 && block.as_ptr().addr() & (self.am_alignment - 1) != 0 {
            match Block::new(length + self.am_alignment) {
                Ok(mut roomy) => {
                    let start = roomy.as_ptr().addr().wrapping_neg() & (self.am_alignment - 1);
                    roomy[start..start + length].copy_from_slice(&block);
                    return Item::Bytes(roomy, start..start + length);
                }
                Err(error) => _ = report(error.context("cannot align an active message")),
            }
        }
        Item::Bytes(block, 0..length)
    }

    /// Takes back data or a descriptor that the program has no more use for.
    pub fn give_back(&self, data: *mut c_void) -> Result<()> {
        match self.lent.take(data)? {
            Item::Bytes(block, _) => self.lent.retire(data, block),
            Item::Announced(body) => self.raw.am_decline(body, None),
        }
        Ok(())
    }
}

/// Sets, replaces or removes the handler of an id.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_set_am_recv_handler(
    worker: ucp_worker_h,
    param: *const ucp_am_handler_param_t,
) -> ucs_status_t {
    status(|| {
        let worker = enter(worker)?;
        non_null(param, "param")?;
        let id = given!(param, UCP_AM_HANDLER_PARAM_FIELD_ID, id);
        let (Some(id), Some(cb)) = (id, given!(param, UCP_AM_HANDLER_PARAM_FIELD_CB, cb)) else {
            return Err(invalid("an active message handler needs an id and a cb"));
        };
        let arg = given!(param, UCP_AM_HANDLER_PARAM_FIELD_ARG, arg).unwrap_or(ptr::null_mut());
        worker.handlers.set(am_id(id)?, Handler::Newer(cb, arg));
        Ok(())
    })
}

/// Sets, replaces or removes the handler for messages of `ucp_am_send_nb`. They always come whole.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_set_am_handler(
    worker: ucp_worker_h,
    id: u16,
    cb: ucp_am_callback_t,
    arg: *mut c_void,
    flags: u32,
) -> ucs_status_t {
    let _ = flags;
    status(|| enter(worker).map(|worker| worker.handlers.set(AmId(id), Handler::Older(cb, arg))))
}

/// Sends an active message. Its data comes with it or by rendezvous, as the cost model or the flags say.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_am_send_nbx(
    ep: ucp_ep_h,
    id: c_uint,
    header: *const c_void,
    header_length: usize,
    buffer: *const c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let sent = shortcut(
        #[inline(always)]
        || {
            let endpoint = ep.as_ref().filter(|_| header_length == 0)?;
            try_send(&(*endpoint.worker).enter_freely()?, endpoint, (id, &[]), (buffer, count), param)
        },
    );
    sent.unwrap_or_else(|| send_less_plain(ep, id, header, header_length, buffer, count, param))
}

/// How the data of a message that wants no reply and no rendezvous is delivered.
#[inline(always)]
unsafe fn plain_delivery(params: Params) -> Option<AmDelivery> {
    let is_plain = !params.has_flag(UCP_AM_SEND_FLAG_REPLY as u32 | UCP_AM_SEND_FLAG_RNDV as u32);
    is_plain.then(|| {
        if params.has_flag(UCP_AM_SEND_FLAG_EAGER as u32) { AmDelivery::Whole } else { AmDelivery::ByCost }
    })
}

#[inline(always)]
unsafe fn try_send(
    worker: &Entered,
    endpoint: &Endpoint,
    (id, header): (c_uint, &[u8]),
    (buffer, count): (*const c_void, usize),
    param: *const ucp_request_param_t,
) -> Option<ucs_status_ptr_t> {
    let (params, data) = Params::plain(param, UCP_OP_ATTR_FLAG_NO_IMM_CMPL as u32, buffer, count)?;
    let is_sent =
        worker.raw.try_am_send(endpoint.id, AmId(id.try_into().ok()?), header, data, plain_delivery(params)?);
    is_sent.then(|| endpoint.call(worker, Operation::AmSend, params).sent())
}

/// The shortcuts for a message that has a header, needs the worker's mutex, or joins a burst.
#[inline(never)]
unsafe fn send_less_plain(
    ep: ucp_ep_h,
    id: c_uint,
    header: *const c_void,
    header_length: usize,
    buffer: *const c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let sent = shortcut(
        #[inline(always)]
        || {
            let (endpoint, header) =
                (ep.as_ref()?, slice(header.cast::<u8>(), header_length, "the header").ok()?);
            let worker = (*endpoint.worker).enter_if_ours()?;
            let is_untried = !header.is_empty() || worker.shared.takes_turns();
            if is_untried
                && let Some(sent) = try_send(&worker, endpoint, (id, header), (buffer, count), param)
            {
                return Some(sent);
            }
            let (params, data) = Params::plain(param, UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL as u32, buffer, count)?;
            let (id, delivery) =
                (AmId(id.try_into().ok()?), plain_delivery(params).filter(|_| header.is_empty())?);
            endpoint.call(&worker, Operation::AmSend, params).try_start(
                #[inline(always)]
                |cookie| worker.raw.try_gather_active(endpoint.id, id, data, delivery, cookie),
            )
        },
    );
    sent.unwrap_or_else(|| send_any(ep, id, header, header_length, buffer, count, param))
}

#[inline(never)]
unsafe fn send_any(
    ep: ucp_ep_h,
    id: c_uint,
    header: *const c_void,
    header_length: usize,
    buffer: *const c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    guard(|| {
        let (endpoint, worker) = enter_endpoint(ep)?;
        let params = Params::new(param)?;
        let (id, header) = (am_id(id)?, slice(header.cast::<u8>(), header_length, "the header")?);
        let eager = params.has_flag(UCP_AM_SEND_FLAG_EAGER as u32);
        let delivery = match (eager, params.has_flag(UCP_AM_SEND_FLAG_RNDV as u32)) {
            (false, false) => AmDelivery::ByCost,
            (true, false) => AmDelivery::Whole,
            (false, true) => AmDelivery::Announced,
            (true, true) => return Err(invalid("an active message cannot be both eager and rendezvous")),
        };
        let options = AmOptions { reply: params.has_flag(UCP_AM_SEND_FLAG_REPLY as u32), delivery };
        endpoint
            .call(&worker, Operation::AmSend, params)
            .send(params.datatype().source(buffer, count)?, |data, cookie| {
                worker.raw.am_send(endpoint.id, id, header, data, options, cookie)
            })
    })
}

/// Sends an active message with no header, which arrives whole whatever its size.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_am_send_nb(
    ep: ucp_ep_h,
    id: u16,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    cb: ucp_send_callback_t,
    flags: c_uint,
) -> ucs_status_ptr_t {
    let flags = flags & UCP_AM_SEND_FLAG_REPLY as u32 | UCP_AM_SEND_FLAG_EAGER as u32;
    let params = ucp_request_param_t::of(datatype, flags).calling_sender(cb);
    ucp_am_send_nbx(ep, id.into(), ptr::null(), 0, buffer, count, &params)
}

/// Receives the data that a handler was given or told of, and uses up `data_desc`. For a rendezvous it never
/// returns NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_am_recv_data_nbx(
    worker: ucp_worker_h,
    data_desc: *mut c_void,
    buffer: *mut c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    guard(|| {
        let worker = enter(worker)?;
        let item = worker.lent.take(data_desc)?;
        let prepared =
            Params::new(param).and_then(|params| Ok((params, params.datatype().sink(buffer, count)?)));
        let call = |params| Call { worker: &worker, endpoint: None, operation: Operation::AmReceive, params };
        match item {
            Item::Announced(body) => {
                let mut body = Some(body);
                let started = prepared.and_then(|(params, into)| {
                    params.refuse_forced()?;
                    // MPICH 5 cannot cope with NULL here.
                    call(params.with(UCP_OP_ATTR_FLAG_NO_IMM_CMPL))
                        .start(|cookie| worker.raw.am_fetch(body.take().ok_or(Status::NoElem)?, into, cookie))
                });
                if let Some(body) = body {
                    worker.raw.am_decline(body, Some(Status::Canceled));
                }
                started
            }
            Item::Bytes(block, part) => {
                let started = prepared.and_then(|(params, mut into)| {
                    call(params).start(|_| {
                        if part.len() > packed_size(&mut into) {
                            return Err(Status::MessageTruncated.into());
                        }
                        scatter(&block[part.clone()], into).map(|()| done(part.len()))
                    })
                });
                worker.lent.retire(data_desc, block);
                started
            }
        }
    })
}

/// Gives back data that a handler kept. For a rendezvous descriptor, the send completes without its data.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_am_data_release(worker: ucp_worker_h, data: *mut c_void) {
    guard(|| handle(worker, "the worker")?.enter_if_ours().map_or(Ok(()), |worker| worker.give_back(data)))
}
