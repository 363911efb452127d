//! Making the socket again that a connection over RDMA has outlived.
//!
//! The side that dialled tries the peer's worker for as long as the connection lasts. It knocks, and once the peer has
//! answered it says `Renew`. Each end then hands the socket to the rail that carries the messages.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rucx_ucs::{Error, Result, Status};
use rucx_uct::{Control, SocketName};
use socket2::SockAddr;

use super::descriptors::count_free;
use super::frame::Frame;
use super::handshakes::{Handshakes, Step};
use super::sockets;
use crate::conn::{Cx, WayBack};
use crate::types::ConnId;

const BETWEEN_LOOKS: Duration = Duration::from_secs(1);
/// How long one try may take to connect. The kernel's own pauses would grow for as long as the outage lasts.
const PATIENCE: Duration = Duration::from_millis(3500);
/// The most tries that one look starts, and the descriptors that it leaves for peers that have no connection at all.
const BATCH: usize = 256;
const HEADROOM: usize = 16;

#[derive(Default)]
pub(super) struct Renewals {
    lost: BTreeMap<ConnId, SocketName>,
    /// The next look begins after this one, so that peers who stay out of reach hold up no others.
    last_tried: Option<ConnId>,
    next_look: Option<Instant>,
}

fn way_back(cx: &Cx, id: ConnId) -> Option<WayBack> {
    cx.link(id)?.rails.as_ref()?.way_back
}

impl Renewals {
    pub fn note_lost(&mut self, cx: &Cx, handshakes: &mut Handshakes, id: ConnId, name: SocketName) {
        if way_back(cx, id).is_some() {
            self.lost.insert(id, name);
            handshakes.schedule(*self.next_look.get_or_insert_with(|| Instant::now() + BETWEEN_LOOKS));
        }
    }

    /// Takes the look that is due, and sets the timer for the next.
    pub fn on_timer(&mut self, cx: &Cx, handshakes: &mut Handshakes, now: Instant) {
        if self.next_look.is_some_and(|at| at <= now) {
            self.lost.retain(|id, _| way_back(cx, *id).is_some());
            self.dial_some(cx, handshakes, now);
            self.next_look = (!self.lost.is_empty()).then(|| now + BETWEEN_LOOKS);
        }
        if let Some(at) = self.next_look {
            handshakes.schedule(at);
        }
    }

    fn dial_some(&mut self, cx: &Cx, handshakes: &mut Handshakes, now: Instant) {
        let mut due: Vec<_> =
            self.lost.keys().copied().filter(|id| handshakes.with(*id).next().is_none()).collect();
        let first = due.partition_point(|id| Some(*id) <= self.last_tried);
        due.rotate_left(first);
        due.truncate(count_free(HEADROOM + due.len().min(BATCH)).saturating_sub(HEADROOM));
        for peer in due {
            self.last_tried = Some(peer);
            let begun = connect(cx, peer).and_then(|control| {
                handshakes.begin(control, Step::Redialling { peer }, Some(now + PATIENCE))
            });
            begun.unwrap_or_else(|error| note_failure(&error));
        }
    }

    /// The peer's worker has answered the knock.
    pub fn on_proceed(&mut self, cx: &mut Cx, peer: ConnId, control: &Arc<Control>) {
        let Some(name) = self.lost.get(&peer) else { return };
        let said = Frame::Renew { name: name.0.clone() }.send(control, &[]);
        match said.and_then(|()| hand_over(cx, name, control)) {
            Ok(()) => _ = self.lost.remove(&peer),
            Err(error) => note_failure(&error),
        }
    }
}

fn connect(cx: &Cx, peer: ConnId) -> Result<Arc<Control>> {
    let to = SockAddr::from(way_back(cx, peer).ok_or(Status::NotConnected)?.at);
    let socket = sockets::socket(to.domain()).map_err(|error| Error::os("open a socket", error))?;
    let control = Control::new(socket);
    sockets::start_connecting(control.socket(), &to).map(|()| Arc::new(control))
}

pub(super) fn knock(cx: &Cx, handshakes: &mut Handshakes, peer: ConnId, control: Arc<Control>) {
    if let Some(WayBack { worker, secret, .. }) = way_back(cx, peer) {
        handshakes.send_and_await(control, &Frame::Knock { to: worker, secret }, Step::Renewing { peer });
    }
}

/// A dialer whose socket is not taken finds it closed, and tries again.
pub(super) fn on_renew(cx: &mut Cx, name: &SocketName, control: &Arc<Control>) {
    if let Err(error) = hand_over(cx, name, control) {
        note_failure(&error);
    }
}

/// It does nothing if the connection has ended meanwhile.
fn hand_over(cx: &mut Cx, name: &SocketName, control: &Arc<Control>) -> Result<()> {
    for iface in cx.memory.ifaces() {
        match cx.ifaces.rma(iface).map(|device| device.renew_socket(name, control)) {
            Some(Ok(())) => return Ok(()),
            Some(Err(error)) if error.status() != Status::NotConnected => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

pub(super) fn note_failure(error: &Error) {
    rucx_ucs::debug!("a peer stays without a socket: {error}");
}
