//! The tcp interface: which connection to read next, and which still hold output.

use std::collections::VecDeque;
use std::net::Shutdown;
use std::sync::Arc;
use std::time::Duration;

use rucx_ucs::timer::Timer;
use rucx_ucs::{Error, Result, Status};
use rustix::io::Errno;

use super::input::{Input, Stream, Yield};
use super::output::{Output, Round, Spares};
use super::routes::Routes;
use crate::api::{Am, Cma, Iface, Map, Rma};
use crate::sys::socket::{keep_alive, unacknowledged, unsent};
use crate::sys::{Control, Interest, Ready, Registrar, Token};
use crate::types::endpoints::Endpoints;
use crate::types::{
    Backlog, Bytes, BytesMut, Endpoint, Found, Header, IfaceAttr, Link, Method, Offer, Packet, PeerToken,
    Polled, Role, Sent, Seq,
};

/// Up to this many connections, reading each is quicker than asking the poller first.
const MAX_READ_BLINDLY: usize = 2;
/// The most reads of one connection before the others get a turn.
const TURN: u32 = 8;
const PARTITION_CHECK: Duration = Duration::from_millis(500);
const TIMER: Token = Token(1 << 32);

struct Connection {
    socket: Arc<Control>,
    peer: PeerToken,
    stream: Stream,
    output: Output,
    /// Whether it is in the interface's lists of these names.
    readable: bool,
    buffering: bool,
    awaits_room: bool,
    /// Whether a partition can come between the two ends.
    distant: bool,
    /// Why reading has ended; and whether that was reported.
    ending: Option<Error>,
    closed: bool,
}

#[expect(
    clippy::large_enum_variant,
    reason = "nearly all are connected, and a box would cost each message a load"
)]
enum Slot {
    Offered(PeerToken),
    Connected(Connection),
}

#[derive(Default)]
struct Connections(Endpoints<Slot>);

impl Connections {
    #[inline]
    fn connection(&mut self, ep: Endpoint) -> Option<&mut Connection> {
        match self.0.get_mut(ep)? {
            Slot::Connected(connection) => Some(connection),
            Slot::Offered(_) => None,
        }
    }
}

pub(super) struct TcpIface {
    endpoints: Connections,
    connected: Vec<Endpoint>,
    /// The connections to read in this round. The input buffer belongs to the first.
    readable: VecDeque<Endpoint>,
    /// How many more reads the first may have.
    reads_left: u32,
    in_round: bool,
    /// The connections that the poller has been told to forget.
    unwatched: Vec<Endpoint>,
    round: Round,
    input: Input,
    buffering: Vec<Endpoint>,
    spares: Spares,
    /// Runs while a distant peer owes acknowledgements.
    timer: Option<Timer>,
    timer_running: bool,
    attr: IfaceAttr,
    routes: Arc<Routes>,
    events: Registrar,
}

impl TcpIface {
    pub fn new(routes: Arc<Routes>, events: Registrar) -> TcpIface {
        TcpIface {
            endpoints: Connections::default(),
            connected: Vec::new(),
            readable: VecDeque::new(),
            reads_left: TURN,
            in_round: false,
            unwatched: Vec::new(),
            round: Round::default(),
            input: Input::default(),
            buffering: Vec::new(),
            spares: Spares::default(),
            timer: None,
            timer_running: false,
            attr: Routes::typical_attr(),
            routes,
            events,
        }
    }

    fn partition_timeout(&self) -> Duration {
        self.routes.partition_timeout.duration()
    }

    #[inline(never)]
    fn write(
        &mut self,
        ep: Endpoint,
        start: Option<(&Header, usize)>,
        parts: &[Bytes<'_>],
        method: Method,
    ) -> Option<Sent> {
        let connection = self.endpoints.connection(ep).filter(|connection| connection.ending.is_none())?;
        let output = &mut connection.output;
        let sent = output.send(&connection.socket, start, parts, method, self.round, &mut self.spares);
        if (output.is_buffering() || output.full) && !std::mem::replace(&mut connection.buffering, true) {
            self.buffering.push(ep);
        }
        if connection.distant && !std::mem::replace(&mut self.timer_running, true) {
            self.timer.iter().for_each(|timer| timer.start(PARTITION_CHECK));
        }
        sent
    }

    /// Undoes `unwatch`.
    fn watch(&mut self) -> Result<()> {
        while let Some(&ep) = self.unwatched.last() {
            if let Some(connection) = self.endpoints.connection(ep).filter(|connection| !connection.closed) {
                self.events.add(&*connection.socket, Token(ep.0.into()), Interest::Read)?;
                connection.awaits_room = false;
            }
            self.unwatched.pop();
        }
        Ok(())
    }

    fn mark_readable(&mut self, ep: Endpoint) {
        if let Some(connection) = self.endpoints.connection(ep).filter(|c| !c.readable && !c.closed) {
            connection.readable = true;
            self.readable.push_back(ep);
        }
    }

    fn end_turn(&mut self) {
        if let Some(connection) = self.readable.pop_front().and_then(|ep| self.endpoints.connection(ep)) {
            connection.readable = false;
        }
        self.reads_left = TURN;
    }

    fn note_read(&mut self, result: Result<Yield>) {
        match result {
            Ok(Yield::Plenty) => self.reads_left -= 1,
            Ok(Yield::All | Yield::Nothing) => self.reads_left = 0,
            Err(error) => {
                self.input.clear();
                if let Some(connection) = self.readable.front().and_then(|ep| self.endpoints.connection(*ep))
                {
                    // A write may have collected the socket's error, leaving the read only an end of file.
                    let unanswered =
                        connection.output.broken.filter(|e| !matches!(*e, Errno::PIPE | Errno::CONNRESET));
                    connection.ending = Some(unanswered.map_or(error, |e| Error::os("reach the peer", e)));
                }
            }
        }
    }

    /// Delivers from one read at most, since the next would overwrite the parts.
    #[inline(never)]
    fn receive(&mut self, out: &mut [Packet]) -> Polled {
        const ONE: Polled = Polled { count: 1, has_more: true };
        let is_new_round = !std::mem::replace(&mut self.in_round, true);
        if is_new_round {
            self.begin_round();
        }
        while let Some(connection) = self.readable.front().and_then(|ep| self.endpoints.connection(*ep)) {
            if !self.input.is_empty() {
                connection.output.note_input();
                match self.input.take(&mut connection.stream, connection.peer, out) {
                    Ok(0) => {}
                    Ok(1) if is_new_round && self.is_round_spent() => {
                        self.end_turn();
                        self.in_round = false;
                        return Polled { count: 1, has_more: false };
                    }
                    Ok(count) => return Polled { count, has_more: true },
                    Err(error) => self.note_read(Err(error)),
                }
            } else if connection.ending.is_some() {
                connection.closed = true;
                out[0].set_closed(connection.peer, connection.ending.clone());
                self.events.remove(&*connection.socket);
                self.end_turn();
                return ONE;
            } else if self.reads_left == 0 {
                self.end_turn();
            } else if connection.stream.wants_destination() {
                (out[0].found, out[0].peer) = (Found::Readable, connection.peer);
                return ONE;
            } else {
                let result = self.input.fill(&connection.socket, &mut connection.stream);
                self.note_read(result);
            }
        }
        // Replies to what this round brought.
        self.push();
        self.in_round = false;
        Polled::NOTHING
    }

    #[inline(never)]
    fn begin_round(&mut self) {
        self.push();
        self.round.0 += 1;
        if !self.needs_events() {
            (0..self.connected.len()).for_each(|index| self.mark_readable(self.connected[index]));
        }
    }

    fn is_round_spent(&self) -> bool {
        self.input.is_empty() && self.reads_left == 0 && self.readable.len() == 1
    }

    fn check_for_partitions(&mut self) {
        let (timeout, mut lost, mut owed) = (self.partition_timeout(), Vec::new(), false);
        for &ep in &self.connected {
            let Some(connection) = self.endpoints.connection(ep).filter(|c| c.distant) else { continue };
            if connection.output.is_buffering() || unacknowledged(&connection.socket) > 0 {
                owed = true;
                if connection.socket.is_cut_off(timeout) {
                    // What has arrived is still read; then the end of file reports this cause.
                    connection.output.broken = Some(Errno::TIMEDOUT);
                    let _ = connection.socket.socket().shutdown(Shutdown::Read);
                    lost.push(ep);
                }
            }
        }
        lost.into_iter().for_each(|ep| self.mark_readable(ep));
        self.timer_running = owed;
        self.timer.iter().for_each(|timer| if owed { timer.start(PARTITION_CHECK) } else { timer.stop() });
    }
}

impl Iface for TcpIface {
    fn attr(&self) -> &IfaceAttr {
        &self.attr
    }

    fn bytes_held(&self) -> usize {
        let batches = self.endpoints.0.values().map(|slot| match slot {
            Slot::Connected(connection) => connection.output.bytes_held(),
            Slot::Offered(_) => 0,
        });
        self.input.bytes_held() + self.spares.bytes_held() + batches.sum::<usize>()
    }

    fn offer(&mut self, _: Role, peer: PeerToken, _: Option<&Control>) -> Result<(Endpoint, Offer)> {
        self.input.allocate()?;
        Ok((self.endpoints.0.insert(Slot::Offered(peer)), Offer::default()))
    }

    fn connect(&mut self, ep: Endpoint, _: Offer, control: Option<&Arc<Control>>) -> Result<Link> {
        let (Some(&Slot::Offered(peer)), Some(socket)) = (self.endpoints.0.get(ep), control) else {
            return Err(Status::InvalidParam.into());
        };
        let (local, remote) = socket.addresses().ok_or_else(crate::sys::control::peer_gone)?;
        socket.socket().set_tcp_nodelay(true).map_err(|error| Error::os("set TCP_NODELAY", error))?;
        let distant = !remote.ip().is_loopback();
        if distant {
            keep_alive(socket, self.partition_timeout());
            if self.timer.is_none() {
                let timer = Timer::new()?;
                self.events.add(&timer, TIMER, Interest::Read)?;
                self.timer = Some(timer);
            }
        } else {
            // Loopback has no congestion to model, and pacing it only slows it. Reno is always allowed.
            let _ = socket.socket().set_tcp_congestion(b"reno");
        }
        self.watch()?;
        self.events.add(&**socket, Token(ep.0.into()), Interest::Read)?;
        if let Some(slot) = self.endpoints.0.get_mut(ep) {
            *slot = Slot::Connected(Connection {
                socket: socket.clone(),
                peer,
                stream: Stream::default(),
                output: Output::default(),
                readable: false,
                buffering: false,
                awaits_room: false,
                distant,
                ending: None,
                closed: false,
            });
        }
        self.connected.push(ep);
        Ok(self.routes.link(local.ip()))
    }

    fn close(&mut self, ep: Endpoint) {
        if self.readable.front() == Some(&ep) {
            self.input.clear();
            self.end_turn();
        }
        let Some(Slot::Connected(connection)) = self.endpoints.0.remove(ep) else { return };
        self.events.remove(&*connection.socket);
        self.connected.retain(|other| *other != ep);
        self.readable.retain(|other| *other != ep);
        self.buffering.retain(|other| *other != ep);
        self.unwatched.retain(|other| *other != ep);
    }

    fn is_alive(&self, ep: Endpoint) -> bool {
        // A socket that the peer has shut may still hold its messages, so only reading it to its end tells.
        matches!(self.endpoints.0.get(ep), Some(Slot::Connected(connection)) if connection.ending.is_none())
    }

    fn rma(&mut self) -> Option<&mut dyn Rma> {
        None
    }

    fn map(&self) -> Option<&dyn Map> {
        None
    }

    fn cma(&mut self) -> Option<&mut dyn Cma> {
        None
    }
}

impl Am for TcpIface {
    fn send_short(&mut self, _: Bytes<'_>, _: u64, _: Endpoint, _: u8) -> bool {
        false
    }

    fn send(
        &mut self,
        ep: Endpoint,
        header: &Header,
        parts: &[Bytes<'_>],
        total: usize,
        method: Method,
    ) -> Option<Sent> {
        if let (&[word], &[data]) = (header.words(), parts)
            && data.len() == total
            && method != Method::ZeroCopy
            && let Some(connection @ Connection { ending: None, .. }) = self.endpoints.connection(ep)
            && let Some(seq) = connection.output.join_batch(header.kind(), word, data)
        {
            return Some(Sent { bytes: total, buffered: Some(seq), is_corked: false });
        }
        self.write(ep, Some((header, total)), parts, method)
    }

    fn send_more(&mut self, ep: Endpoint, parts: &[Bytes<'_>], method: Method) -> Option<Sent> {
        self.write(ep, None, parts, method)
    }

    fn expect_reply(&mut self) {}

    #[inline]
    fn push(&mut self) {
        if self.buffering.is_empty() {
            return;
        }
        self.buffering.retain(|&ep| {
            let Some(connection) = self.endpoints.connection(ep) else { return false };
            connection.output.push(&connection.socket, self.round, &mut self.spares);
            connection.buffering = connection.output.is_buffering() || connection.output.full;
            connection.buffering
        });
    }

    fn flushed(&self, ep: Endpoint) -> Seq {
        match self.endpoints.0.get(ep) {
            Some(Slot::Connected(connection)) => connection.output.flushed(),
            _ => Seq::default(),
        }
    }

    fn finish(&mut self, ep: Endpoint) -> bool {
        let Some(connection) = self.endpoints.connection(ep) else { return true };
        connection.output.push(&connection.socket, self.round, &mut self.spares);
        if connection.output.is_buffering() {
            return false;
        }
        // The end of file also makes the peer acknowledge at once.
        let _ = connection.socket.socket().shutdown(Shutdown::Write);
        connection.output.broken.is_some() || unacknowledged(&connection.socket) == 0
    }

    fn backlog(&mut self, ep: Endpoint) -> Backlog {
        let Some(Connection { socket, output, .. }) = self.endpoints.connection(ep) else {
            return Backlog::default();
        };
        Backlog {
            is_backed_up: unsent(socket) > 0,
            bytes_at_risk: output.unwritten() + unacknowledged(socket),
        }
    }

    fn poll(&mut self, out: &mut [Packet]) -> Polled {
        if self.connected.is_empty() || out.is_empty() { Polled::NOTHING } else { self.receive(out) }
    }

    fn can_leave_rest(&self) -> bool {
        false
    }

    fn recv_into(&mut self, ep: Endpoint, parts: &[BytesMut<'_>]) -> usize {
        let due = self.readable.front() == Some(&ep) && self.input.is_empty() && self.reads_left > 0;
        let Some(connection) = self.endpoints.connection(ep).filter(|_| due) else { return 0 };
        let result = self.input.fill_direct(&connection.socket, &mut connection.stream, parts);
        let landed = result.as_ref().map_or(0, |(landed, _)| *landed);
        self.note_read(result.map(|(_, yielded)| yielded));
        landed
    }

    fn on_ready(&mut self, ready: Ready) {
        if ready.token == TIMER {
            return self.check_for_partitions();
        }
        let ep = Endpoint(ready.token.0 as u32);
        if let Some(connection) = self.endpoints.connection(ep).filter(|_| ready.writable) {
            (connection.awaits_room, connection.output.full) = (false, false);
            self.events.change(&*connection.socket, ready.token, Interest::Read);
        }
        self.mark_readable(ep);
    }

    fn needs_events(&self) -> bool {
        self.connected.len() > MAX_READ_BLINDLY
    }

    fn unwatch(&mut self) -> bool {
        if self.unwatched.is_empty() && !self.needs_events() {
            self.unwatched.clone_from(&self.connected);
            for &ep in &self.connected {
                self.endpoints
                    .connection(ep)
                    .into_iter()
                    .for_each(|connection| self.events.remove(&*connection.socket));
            }
        }
        !self.unwatched.is_empty()
    }

    fn arm(&mut self) -> bool {
        if self.watch().is_err() {
            return false;
        }
        self.push();
        for &ep in &self.buffering {
            let Some(connection) = self.endpoints.connection(ep) else { continue };
            if !std::mem::replace(&mut connection.awaits_room, true) {
                self.events.change(&*connection.socket, Token(ep.0.into()), Interest::ReadWrite);
            }
        }
        self.readable.is_empty()
    }

    /// The kernel wakes the peer.
    fn wake_peer(&mut self, _: Endpoint) -> bool {
        false
    }
}
