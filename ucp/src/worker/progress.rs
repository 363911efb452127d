//! One round of a worker's work: taking what has arrived, and moving what can move. It asks no descriptor.

use rucx_ucs::rare::seldom;
use rucx_ucs::{Result, Status};
use rucx_uct::{Found, Packet, Polled};

use super::arrival::Arrival;
use super::dispatch;
use crate::conn::{Payload, rdma};
use crate::datatype::HeapBuf;
use crate::matching::INLINE;
use crate::ops::sending::{Whom, progress_sends};
use crate::ops::settle::{end_device_work, settle};
use crate::ops::{Borrowing, State};
use crate::signals::Urgency;
use crate::types::{ConnId, IfaceId};

/// Enough that the lines of a burst travel together, and few enough to stay in the first cache.
const BATCH: usize = 16;
/// The most packets taken from one interface in one round.
const TURN: usize = 256;
/// One read of a socket takes this much, so that its system call is a small part of the cost.
const SCRATCH: usize = 128 << 10;

/// What the transports fill.
#[derive(Default)]
pub(crate) struct Inbound {
    packets: [Packet; BATCH],
    /// Takes the payloads that have no place of their own.
    scratch: HeapBuf,
    /// Whether the last batch began with a message that would have been costly to keep. A poll then takes no more than there are receives for.
    is_sparing: bool,
}

/// Non-zero if anything happened.
#[inline(always)]
pub(crate) fn advance(state: &mut State, inbound: &mut Inbound) -> usize {
    let (mut work, mut index) = (0, 0);
    while let Some(iface) = state.cx.ifaces.polled(index) {
        let polled = poll(state, inbound, iface);
        if polled.count > 0 || polled.has_more {
            work += receive(state, inbound, iface, polled);
        }
        index += 1;
    }
    if state.is_copying() | !state.cx.lists.sending.is_empty() {
        seldom();
        work += move_data(state, inbound);
    }
    work
}

#[inline(always)]
fn poll(state: &mut State, inbound: &mut Inbound, iface: IfaceId) -> Polled {
    let mut room = &mut inbound.packets[..];
    if inbound.is_sparing {
        seldom();
        if let queued @ 1..BATCH = state.matching.posted(true).queued() {
            room = &mut room[..queued];
        }
    }
    state.cx.ifaces.am(iface).map_or(Polled::NOTHING, |am| am.poll(room))
}

/// Acts on a batch, and on those that follow it.
#[inline(always)]
fn receive(state: &mut State, inbound: &mut Inbound, iface: IfaceId, polled: Polled) -> usize {
    let (work, has_more) = dispatch_all(state, inbound, polled);
    if has_more {
        return receive_more(state, inbound, iface, work);
    }
    state.cx.ifaces.lone = (work == 1).then_some(iface);
    work
}

#[inline(never)]
fn receive_more(state: &mut State, inbound: &mut Inbound, iface: IfaceId, mut work: usize) -> usize {
    for polls in 1.. {
        if is_owner_due(state, iface) {
            return work;
        }
        if work.max(polls) >= TURN {
            break;
        }
        let polled = poll(state, inbound, iface);
        let (done, has_more) = dispatch_all(state, inbound, polled);
        work += done;
        if !has_more {
            return work;
        }
    }
    // The rest may have left its descriptor already, and would wake nobody.
    state.cx.signals.arm_timer(Urgency::Later);
    work
}

/// Whether the program should first hear of what has ended. It is likely to post the next receives then, and a message
/// that was taken before them would have to be kept and copied twice. A receiver that did so would never catch up.
///
/// It should also first unpack what has been borrowed, so that the sender can go on meanwhile.
#[inline(always)]
fn is_owner_due(state: &mut State, iface: IfaceId) -> bool {
    let has_borrowed = state.borrowing == Borrowing::Begun;
    if has_borrowed {
        seldom();
        state.borrowing = Borrowing::Allowed;
    }
    (has_borrowed
        || state.completed() > 0 && state.matching.posted(true).queued() == 0 && !state.is_copying())
        && state.cx.ifaces.am(iface).is_some_and(|am| am.can_leave_rest())
}

/// Says how many of the packets came to something, and whether to poll again.
#[inline(always)]
fn dispatch_all(state: &mut State, inbound: &mut Inbound, mut polled: Polled) -> (usize, bool) {
    let mut work = polled.count;
    inbound.is_sparing = inbound.packets[0].total > INLINE;
    for packet in &mut inbound.packets[..polled.count.min(BATCH)] {
        if packet.found != Found::Short || dispatch::on_whole(state, Arrival(packet)).is_none() {
            work -= usize::from(!on_other(state, packet, &mut inbound.scratch));
            // A copy takes long, so all that has come is looked at first. The peer can then copy meanwhile.
            polled.has_more |= state.is_copying();
            settle(state);
        }
    }
    (work, polled.has_more)
}

/// False if nothing came of it.
#[inline(never)]
fn on_other(state: &mut State, packet: &mut Packet, scratch: &mut HeapBuf) -> bool {
    let (conn, first) = (Arrival(packet).conn(), Arrival(packet).part());
    if (packet.found, packet.header.words().len(), packet.total) == (Found::Message, 1, first.len())
        && dispatch::on_whole(state, Arrival(packet)).is_some()
    {
        return true;
    }
    let has_moved = match packet.found {
        Found::Message | Found::Short => {
            dispatch::on_message(state, conn, &packet.header, Payload { first, total: packet.total })
                .map(|()| true)
        }
        Found::More => dispatch::on_more(state, conn, first).map(|()| true),
        Found::Readable => on_readable(state, conn, scratch),
        Found::Closed => Err(packet.error.take().unwrap_or(Status::ConnectionReset.into())),
    };
    has_moved.map_err(|error| state.cx.fail(conn, error)).unwrap_or(true)
}

fn on_readable(state: &mut State, conn: ConnId, scratch: &mut HeapBuf) -> Result<bool> {
    if scratch.is_empty() {
        *scratch = HeapBuf::new(SCRATCH)?;
    }
    dispatch::on_readable(state, conn, scratch)
}

#[inline(never)]
fn move_data(state: &mut State, inbound: &mut Inbound) -> usize {
    let mut work = 0;
    if !state.cx.rdma.is_idle() {
        work += drive_devices(state, inbound);
    }
    if !state.cx.lists.sending.is_empty() {
        work += progress_sends(state, Whom::Lively);
    }
    settle(state);
    if state.protocols.is_busy() {
        work += state.protocols.progress(&mut state.cx);
    }
    if state.cx.requests.has_in_use() {
        state.cx.requests.retry_in_use();
        state.cx.lists.is_due = true;
    }
    settle(state);
    work
}

/// Ends the work that the devices have finished. What there is then room for is posted as the state settles.
fn drive_devices(state: &mut State, inbound: &mut Inbound) -> usize {
    let mut ended = 0;
    while let Some((op, result)) = rdma::next_ended(&mut state.cx) {
        // A rendezvous's read counts only if no revocation came before it ended, and that comes by another queue.
        if let Some(iface) =
            state.cx.link(op.conn).filter(|_| op.endpoint.is_none()).map(|link| link.messages.iface)
        {
            if let Some(device) = state.cx.ifaces.rma(iface) {
                device.catch_up();
            }
            while let polled @ Polled { count: 1.., .. } = poll(state, inbound, iface) {
                dispatch_all(state, inbound, polled);
            }
        }
        end_device_work(state, op, result);
        ended += 1;
    }
    state.cx.lists.is_due = true;
    ended
}
