//! The way to a peer that outlives any one queue pair: a stream of records that all of the peer's rails share.
//!
//! It travels on the first rail that works, or else on the socket. Whatever is urgent or overdue goes on every path.
//! The rails belong to different interfaces of one worker, so each is told of its work through its mailbox.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rucx_ucs::sync::Mutex;
use rucx_ucs::{Error, Result, Status};
use rustix::io::Errno;
use rustix::net::SendFlags;
use zerocopy::IntoBytes;

use super::events::Mailbox;
use super::record::{CHUNK, Record};
use super::stream::{Path, Stream};
use crate::sys::socket::unacknowledged;
use crate::sys::{Control, Interest, Registrar, Token};
use crate::types::{Bond, Endpoint, RailIndex};

/// The longest frame on the socket, and the most that one read takes.
const SOCKET_FRAME: usize = 64 << 10;
/// How long the chosen path may bring no acknowledgement before the others are given the same bytes.
const OVERDUE: Duration = Duration::from_millis(90);

/// Room in the stream for headers, and for the records that have no data.
const SLACK: usize = 1 << 20;

struct Rail {
    mailbox: Arc<Mailbox>,
    ep: Endpoint,
    inbox: VecDeque<Record>,
    /// Only while its queue pair carries requests.
    path: Option<Path>,
    /// Whether the peer has been asked to give that up, and has yet to answer.
    may_go: bool,
}

impl Rail {
    fn call(&self) {
        self.mailbox.call(self.ep);
    }
}

/// The first rail's interface reads it, under that rail's endpoint.
struct Socket {
    control: Arc<Control>,
    events: Registrar,
    token: Token,
    path: Path,
    input: Vec<u8>,
    output: Vec<u8>,
    waits_for_room: bool,
    /// Whether frames may be waiting for the peer's kernel, which suspends the socket's keep-alive.
    is_unsettled: bool,
}

impl Socket {
    fn new(control: &Arc<Control>, (events, token): (Registrar, Token), path: Path) -> Socket {
        Socket {
            control: control.clone(),
            events,
            token,
            path,
            input: Vec::new(),
            output: Vec::new(),
            waits_for_room: false,
            is_unsettled: false,
        }
    }

    fn flush(&mut self, stream: &Stream, until: u64) -> Result<()> {
        while !self.output.is_empty() || stream.has_frame(&self.path, until) {
            if self.output.is_empty() {
                stream.frame(&mut self.path, until, SOCKET_FRAME, &mut self.output)?;
            }
            if !std::mem::replace(&mut self.is_unsettled, true) {
                let _ = self.control.socket().set_tcp_nodelay(true);
            }
            match rustix::net::send(&*self.control, &self.output, SendFlags::NOSIGNAL | SendFlags::DONTWAIT) {
                Ok(len) => _ = self.output.drain(..len),
                Err(Errno::INTR) => {}
                // A socket that has ended is readable, and its reader judges what that means.
                Err(_) => break,
            }
        }
        let is_full = !self.output.is_empty();
        if std::mem::replace(&mut self.waits_for_room, is_full) != is_full {
            let interest = if is_full { Interest::ReadWrite } else { Interest::Read };
            self.events.change(&*self.control, self.token, interest);
        }
        Ok(())
    }
}

#[derive(Default)]
struct Shared {
    stream: Stream,
    rails: Vec<Option<Rail>>,
    socket: Option<Socket>,
    /// The most data that the rails can have unacknowledged, if the peer keeps to the protocol.
    allowance: usize,
    /// The bytes before this go on every path.
    urgent_until: u64,
    /// How much had been acknowledged when a tick first found more waiting, and when that was.
    waiting: Option<(u64, Instant)>,
    /// It ends every rail.
    error: Option<Error>,
}

impl Shared {
    fn rail(&mut self, index: RailIndex) -> Option<&mut Rail> {
        self.rails.get_mut(usize::from(index.0))?.as_mut()
    }

    fn chosen(&self) -> Option<usize> {
        self.rails.iter().position(|rail| rail.as_ref().is_some_and(|rail| rail.path.is_some()))
    }

    /// How far a rail, or with `None` the socket, is to carry the stream.
    fn until(&self, rail: Option<usize>) -> u64 {
        if rail == self.chosen() { self.stream.end() } else { self.urgent_until }
    }

    fn write(&mut self, rail: RailIndex, record: &Record) -> Result<()> {
        let (header, payload) = record.encode(rail);
        let backlog = (self.stream.end() - self.stream.acknowledged()) as usize;
        if backlog + payload.len() > self.allowance + SLACK {
            self.rails.iter_mut().flatten().for_each(|rail| rail.inbox.clear());
            return Err(Status::Io.because("the peer goes on asking, and acknowledges no answer"));
        }
        self.stream.write([header.as_bytes(), payload])?;
        if record.is_urgent() {
            self.urgent_until = self.stream.end();
        }
        Ok(())
    }

    /// Hands out the records that are whole.
    fn deliver(&mut self) -> Result<()> {
        let mut arrived = std::mem::take(&mut self.stream.arrived);
        let mut bytes = &arrived[..];
        while let Some((index, record)) = Record::decode(&mut bytes)? {
            match self.rail(index) {
                Some(rail) => {
                    rail.inbox.try_reserve(1)?;
                    rail.inbox.push_back(record);
                    rail.call();
                }
                None if record == Record::Ended => {}
                None => self.write(index, &Record::Ended)?,
            }
        }
        let taken = arrived.len() - bytes.len();
        arrived.drain(..taken);
        self.stream.arrived = arrived;
        Ok(())
    }

    fn take_from_rail(&mut self, index: RailIndex, mut frame: &[u8]) -> Result<()> {
        if self.stream.take(&mut frame)? {
            match self.rail(index).and_then(|rail| rail.path.as_mut()) {
                Some(path) => path.owes_acknowledgement = true,
                None => {
                    let rails = self.rails.iter_mut().flatten().filter_map(|rail| rail.path.as_mut());
                    let paths = rails.chain(self.socket.as_mut().map(|socket| &mut socket.path));
                    paths.for_each(|path| path.owes_acknowledgement = true);
                }
            }
        }
        self.deliver()
    }

    fn take_from_socket(&mut self) -> Result<()> {
        let Some(socket) = &mut self.socket else { return Ok(()) };
        let mut bytes = &socket.input[..];
        socket.path.owes_acknowledgement |= self.stream.take(&mut bytes)?;
        let taken = socket.input.len() - bytes.len();
        socket.input.drain(..taken);
        self.deliver()
    }

    /// Follows every change: writes to the socket, and calls the rails that have something to carry.
    fn settle(&mut self, outcome: Result<()>) {
        let (until, was_settled) = (self.until(None), self.is_settled());
        let flushed = self.socket.as_mut().map_or(Ok(()), |socket| socket.flush(&self.stream, until));
        self.error = self.error.take().or(outcome.and(flushed).err());
        for (index, rail) in self.rails.iter().enumerate() {
            let Some(rail) = rail else { continue };
            let until = self.until(Some(index));
            let has_frame = rail.path.as_ref().is_some_and(|path| self.stream.has_frame(path, until));
            // The first rail's ticks watch the socket.
            if has_frame || self.error.is_some() || index == 0 && was_settled && !self.is_settled() {
                rail.call();
            }
        }
    }

    fn is_settled(&self) -> bool {
        self.socket.as_ref().is_none_or(|socket| !socket.is_unsettled)
    }
}

/// One rail's place in it. Once that is dropped, the peer is told so whenever it speaks of the rail.
pub struct Bypass {
    shared: Arc<Mutex<Shared>>,
    rail: RailIndex,
}

impl Bypass {
    /// The first rail's. `control` is registered as `watch` says. A full send queue `holds` so many bytes.
    pub fn new(
        control: &Arc<Control>,
        watch: (Registrar, Token),
        mailbox: &Arc<Mailbox>,
        ep: Endpoint,
        holds: usize,
    ) -> Bypass {
        let socket = Socket::new(control, watch, Path::default());
        let shared = Shared { socket: Some(socket), allowance: holds, ..Shared::default() };
        let shared = Arc::new(Mutex::new(shared));
        Bypass::enter(shared, RailIndex(0), mailbox, ep)
    }

    pub fn bond(&self) -> Bond {
        Bond(self.shared.clone())
    }

    /// A further rail's.
    pub fn join(bond: &Bond, rail: RailIndex, mailbox: &Arc<Mailbox>, ep: Endpoint) -> Result<Bypass> {
        let shared = bond.0.clone().downcast().map_err(|_| Status::InvalidParam)?;
        Ok(Bypass::enter(shared, rail, mailbox, ep))
    }

    fn enter(shared: Arc<Mutex<Shared>>, rail: RailIndex, mailbox: &Arc<Mailbox>, ep: Endpoint) -> Bypass {
        let (mut locked, index) = (shared.lock(), usize::from(rail.0));
        // A chunk of the rail's own transfer, and one of the peer's.
        locked.allowance += 2 * CHUNK;
        let count = locked.rails.len().max(index + 1);
        locked.rails.resize_with(count, || None);
        locked.rails[index] = Some(Rail {
            mailbox: mailbox.clone(),
            ep,
            inbox: VecDeque::new(),
            path: Some(Path::default()),
            may_go: false,
        });
        drop(locked);
        Bypass { shared, rail }
    }

    fn change(&self, change: impl FnOnce(&mut Shared) -> Result<()>) {
        let mut shared = self.shared.lock();
        let outcome = change(&mut shared);
        shared.settle(outcome);
    }

    pub fn send(&self, record: &Record) {
        self.change(|shared| shared.write(self.rail, record));
    }

    /// The peer's next record for this rail. An error ends the rail.
    pub fn receive(&self) -> Result<Option<Record>> {
        let mut shared = self.shared.lock();
        match shared.rail(self.rail).and_then(|rail| rail.inbox.pop_front()) {
            None => shared.error.clone().map_or(Ok(None), Err),
            record => Ok(record),
        }
    }

    /// Says whether this rail's queue pair can carry frames. Those that an earlier one was given may be lost.
    pub fn set_carrying(&self, is_carrying: bool) {
        self.change(|shared| {
            shared.rail(self.rail).ok_or(Status::NotConnected)?.path = is_carrying.then(Path::default);
            Ok(())
        });
    }

    /// It grows whenever the peer is heard from.
    pub fn heard(&self) -> u64 {
        self.shared.lock().stream.heard()
    }

    pub fn has_socket(&self) -> bool {
        self.shared.lock().socket.is_some()
    }

    pub fn set_may_go(&self, may_go: bool) {
        if let Some(rail) = self.shared.lock().rail(self.rail) {
            rail.may_go = may_go;
        }
    }

    /// Whether another of the peer's rails has a queue pair at work, and means to keep it.
    pub fn has_other_rail(&self) -> bool {
        let (shared, ours) = (self.shared.lock(), usize::from(self.rail.0));
        let carries =
            |rail: &Option<Rail>| rail.as_ref().is_some_and(|rail| rail.path.is_some() && !rail.may_go);
        shared.rails.iter().enumerate().any(|(index, rail)| index != ours && carries(rail))
    }

    pub fn is_socket_unsettled(&self) -> bool {
        !self.shared.lock().is_settled()
    }

    /// Whether it has a path, or may get one. The first rail waits for a new socket for as long as the peer may be silent.
    pub fn may_have_path(&self) -> bool {
        let mut shared = self.shared.lock();
        shared.rail(RailIndex(0)).is_some() || shared.chosen().is_some()
    }

    /// Whether this rail has a frame to carry.
    pub fn has_frame(&self) -> bool {
        let (shared, index) = (self.shared.lock(), usize::from(self.rail.0));
        let path = shared.rails[index].as_ref().and_then(|rail| rail.path.as_ref());
        path.is_some_and(|path| shared.stream.has_frame(path, shared.until(Some(index))))
    }

    /// That frame, which is at most `room` long.
    pub fn next_frame(&self, room: usize) -> Result<Vec<u8>> {
        let (mut shared, index, mut frame) = (self.shared.lock(), usize::from(self.rail.0), Vec::new());
        let (until, Shared { stream, rails, .. }) = (shared.until(Some(index)), &mut *shared);
        let path = rails[index].as_mut().and_then(|rail| rail.path.as_mut()).ok_or(Status::NotConnected)?;
        stream.frame(path, until, room, &mut frame).map(|()| frame)
    }

    /// Takes a frame that has come on this rail.
    pub fn take_frame(&self, frame: &[u8]) {
        self.change(|shared| shared.take_from_rail(self.rail, frame));
    }

    /// Reads the socket, and writes what waited for room. True if anything has come. An error is the socket's end.
    pub fn serve_socket(&self) -> Result<bool> {
        let mut shared = self.shared.lock();
        let Some(socket) = &mut shared.socket else { return Ok(false) };
        // Most reads find only wake-ups, and those must not cost a peer a buffer.
        let mut first = [0; 256];
        let len = socket.control.read(&mut first)?;
        let mut outcome = Ok(());
        if !socket.input.is_empty() || first[..len].iter().any(|byte| *byte != 0) {
            outcome = socket.input.try_reserve(len + SOCKET_FRAME).map_err(Error::from);
            if outcome.is_ok() {
                socket.input.extend_from_slice(&first[..len]);
            }
            if outcome.is_ok() && len == first.len() {
                let start = socket.input.len();
                socket.input.resize(start + SOCKET_FRAME, 0);
                // The socket stays readable if it has ended, so the next call finds that.
                let more = socket.control.read(&mut socket.input[start..]).unwrap_or(0);
                socket.input.truncate(start + more);
            }
            outcome = outcome.and_then(|()| shared.take_from_socket());
        }
        shared.settle(outcome);
        Ok(len > 0)
    }

    /// Makes the peer's end of the socket readable, unless it is in the middle of a frame.
    pub fn wake_peer(&self) {
        if let Some(socket) = self.shared.lock().socket.as_ref().filter(|socket| socket.output.is_empty()) {
            socket.control.wake();
        }
    }

    /// Goes on with the rails alone.
    pub fn lose_socket(&self) {
        self.shared.lock().socket = None;
    }

    /// Goes on from the oldest byte that is unacknowledged. A frame leaves at once, to show that we have the socket.
    pub fn renew_socket(&self, control: &Arc<Control>, watch: (Registrar, Token)) {
        let mut path = Path::default();
        path.owes_acknowledgement = true;
        self.change(|shared| {
            shared.socket = Some(Socket::new(control, watch, path));
            Ok(())
        });
    }

    /// Sends what is overdue on every path. False once nothing is on its way, so that it needs no more ticks.
    pub fn tick(&self, now: Instant) -> bool {
        let mut shared = self.shared.lock();
        let (acknowledged, end) = (shared.stream.acknowledged(), shared.stream.end());
        let waiting = shared.waiting.filter(|(then, _)| *then == acknowledged).unwrap_or((acknowledged, now));
        shared.waiting = (acknowledged < end).then_some(waiting);
        if acknowledged == end {
            shared.stream.trim();
        } else if now - waiting.1 >= OVERDUE {
            shared.urgent_until = end;
            shared.settle(Ok(()));
        }
        if let Some(socket) = shared.socket.as_mut().filter(|socket| socket.is_unsettled) {
            socket.is_unsettled = !socket.output.is_empty() || unacknowledged(&*socket.control) > 0;
            socket.input.shrink_to_fit();
            socket.output.shrink_to_fit();
        }
        acknowledged < end || !shared.is_settled()
    }

    /// Tells the peer that this rail has ended, since it may be waiting for our word.
    pub fn end(self) {
        self.send(&Record::Ended);
    }
}

impl Drop for Bypass {
    fn drop(&mut self) {
        let mut shared = self.shared.lock();
        let has_unanswered =
            shared.rails[usize::from(self.rail.0)].take().is_some_and(|rail| !rail.inbox.is_empty());
        if self.rail == RailIndex(0) {
            shared.socket = None;
        }
        let outcome = if has_unanswered { shared.write(self.rail, &Record::Ended) } else { Ok(()) };
        shared.settle(outcome);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn answers_that_the_peer_never_acknowledges_do_not_pile_up() {
        for (answer, honest) in [(Record::Done(vec![0; CHUNK]), 2), (Record::Answer, 1000)] {
            let mut shared = Shared { allowance: 2 * CHUNK, ..Shared::default() };
            let (header, payload) = answer.encode(RailIndex(0));
            let too_many = 2 * SLACK / (size_of_val(&header) + payload.len());
            let written = (0..too_many).take_while(|_| shared.write(RailIndex(0), &answer).is_ok()).count();
            assert!((honest..too_many).contains(&written), "{written}");
        }
    }
}
