//! Bringing a peer back to RDMA that got TCP while a port was down.
//!
//! A connection keeps the lanes that it began with. So once the port is active, the connection is given up as an idle one
//! is, and its next use dials anew. Each end watches only its own ports, and either may ask.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::fallback;
use super::handshakes::Handshakes;
use super::routes::Site;
use crate::conn::Cx;
use crate::conn::suspend::{self, Use};
use crate::types::{ConnId, IfaceId};

const BETWEEN_LOOKS: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Comebacks {
    /// The ports that are down, each with the connections that were made meanwhile.
    waiting: Vec<(IfaceId, BTreeSet<ConnId>)>,
    /// Those whose port is back, until they have been given up.
    due: BTreeSet<ConnId>,
    next_look: Option<Instant>,
}

impl Comebacks {
    pub fn note_connected(&mut self, cx: &Cx, site: &Site, handshakes: &mut Handshakes, id: ConnId) {
        let conn = cx.conns.get(id).filter(|conn| fallback::lacks_rdma(conn));
        let Some(peer) = conn.and_then(|conn| conn.profile.as_ref()) else { return };
        let (shared, _) = site.survey(cx, peer);
        for iface in shared.into_iter().filter(|iface| cx.memory.domain(*iface).is_port_down()) {
            match self.waiting.iter_mut().find(|(port, _)| *port == iface) {
                Some((_, conns)) => _ = conns.insert(id),
                None => self.waiting.push((iface, [id].into())),
            }
            handshakes.schedule(*self.next_look.get_or_insert_with(|| Instant::now() + BETWEEN_LOOKS));
        }
    }

    /// Takes the look that is due, and sets the timer for the next.
    pub fn on_timer(&mut self, cx: &mut Cx, handshakes: &mut Handshakes, now: Instant) {
        if self.next_look.is_some_and(|at| at <= now) {
            self.look_at_ports(cx);
            self.due.retain(|id| try_to_give_up(cx, *id));
            self.next_look = (!self.waiting.is_empty() || !self.due.is_empty()).then(|| now + BETWEEN_LOOKS);
        }
        if let Some(at) = self.next_look {
            handshakes.schedule(at);
        }
    }

    fn look_at_ports(&mut self, cx: &Cx) {
        self.waiting.retain_mut(|(iface, conns)| {
            conns.retain(|id| cx.link(*id).is_some());
            let domain = cx.memory.domain(*iface);
            if !conns.is_empty() && !domain.is_port_down() {
                rucx_ucs::info!("{} is active again, for peers that got TCP meanwhile", domain.name());
                self.due.append(conns);
            }
            !conns.is_empty()
        });
    }
}

/// False once the connection has gone, or is known to stay.
fn try_to_give_up(cx: &mut Cx, id: ConnId) -> bool {
    let used = suspend::use_of(cx, id);
    if used == Use::Idle {
        suspend::ask(cx, id);
    }
    used != Use::Needed
}
