//! One round of a worker's work: taking what has arrived, and moving what can move. It asks no descriptor.

use rucx_ucs::{Result, Status};
use rucx_uct::{Found, Packet, Polled};

use super::arrival::Arrival;
use super::dispatch;
use crate::conn::{Payload, rdma};
use crate::datatype::HeapBuf;
use crate::ops::State;
use crate::ops::sending::{Whom, progress_sends};
use crate::ops::settle::{end_device_work, settle};
use crate::signals::Urgency;
use crate::types::{ConnId, IfaceId};

/// Enough that the lines of a burst travel together, and few enough to stay in the first cache.
const BATCH: usize = 16;
/// The most packets taken from one interface in one round.
const TURN: usize = 256;
const SCRATCH: usize = 128 << 10;

/// What the transports fill.
#[derive(Default)]
pub(crate) struct Inbound {
    packets: [Packet; BATCH],
    /// Takes the payloads that have no place of their own.
    scratch: HeapBuf,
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
        work += move_data(state, inbound);
    }
    work
}

#[inline(always)]
fn poll(state: &mut State, inbound: &mut Inbound, iface: IfaceId) -> Polled {
    state.cx.ifaces.am(iface).map_or(Polled { count: 0, has_more: false }, |am| am.poll(&mut inbound.packets))
}

/// Acts on a batch, and on those that follow it.
#[inline(never)]
fn receive(state: &mut State, inbound: &mut Inbound, iface: IfaceId, mut polled: Polled) -> usize {
    let mut work = 0;
    for polls in 1.. {
        work += polled.count;
        for packet in &mut inbound.packets[..polled.count.min(BATCH)] {
            if packet.found != Found::Short || dispatch::on_whole(state, Arrival(packet)).is_none() {
                work -= usize::from(!on_other(state, packet, &mut inbound.scratch));
                // A copy takes long, so all that has come is looked at first. The peer can then copy meanwhile.
                polled.has_more |= state.is_copying();
                settle(state);
            }
        }
        if !polled.has_more {
            if work == 1 {
                state.cx.ifaces.lone = Some(iface);
            }
            return work;
        }
        if work.max(polls) >= TURN {
            break;
        }
        polled = poll(state, inbound, iface);
    }
    // The rest may have left its descriptor already, and would wake nobody.
    state.cx.signals.arm_timer(Urgency::Later);
    work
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
                receive(state, inbound, iface, polled);
            }
        }
        end_device_work(state, op, result);
        ended += 1;
    }
    state.cx.lists.is_due = true;
    ended
}
