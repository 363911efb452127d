//! A store's end of one connection. It never blocks, and holds a bounded number of bytes.

use std::collections::VecDeque;
use std::io::{ErrorKind, IoSlice, Read};
use std::net::{Shutdown, TcpStream};

use rucx_ucs::fork::Fd;
use rucx_ucs::{Error, Result, Status};
use rustix::event::{PollFd, PollFlags};
use rustix::net::SendFlags;
use socket2::SockRef;

use super::state::Body;
use super::wire::{CallId, Header, MAX_REPLY};

/// A client that leaves more than this unread is dropped.
const MAX_UNSENT: usize = 2 * MAX_REPLY;
/// What a queued frame takes beside its body.
const FRAME_COST: usize = 128;
const LONGEST_READ: usize = 64 << 10;

pub(super) struct Connection {
    stream: Fd<TcpStream>,
    input: Vec<u8>,
    output: VecDeque<(CallId, Body)>,
    /// How much of the first frame has left.
    sent: usize,
    unsent: usize,
}

impl Connection {
    pub fn new(stream: TcpStream) -> Result<Connection> {
        super::socket::tune(&stream);
        stream.set_nonblocking(true).map_err(|error| Error::os("set up a connection", error))?;
        Ok(Connection {
            stream: Fd::new(stream),
            input: Vec::new(),
            output: VecDeque::new(),
            sent: 0,
            unsent: 0,
        })
    }

    pub fn interest(&self) -> PollFd<'_> {
        PollFd::new(
            &self.stream,
            if self.output.is_empty() { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT },
        )
    }

    pub fn check_host(&self) -> Result<()> {
        super::socket::check_host(&self.stream).map_err(|error| Error::os("reach its host", error))
    }

    /// Takes in what has come. An error once nothing more will.
    pub fn read(&mut self) -> Result<()> {
        let mut bytes = [0; LONGEST_READ];
        match (&*self.stream).read(&mut bytes) {
            Ok(0) => Err(Status::ConnectionReset.because("it closed the connection")),
            Ok(len) => {
                self.input.try_reserve(len)?;
                self.input.extend_from_slice(&bytes[..len]);
                Ok(())
            }
            Err(error) if is_passing(&error) => Ok(()),
            Err(error) => Err(Error::os("read", error)),
        }
    }

    pub fn next_frame(&mut self, longest: usize) -> Result<Option<(CallId, Vec<u8>)>> {
        let Some((header, rest)) = self.input.split_first_chunk() else { return Ok(None) };
        let Header { call, len } = Header::parse(*header, longest)?;
        let Some(body) = rest.get(..len).map(<[u8]>::to_vec) else { return Ok(None) };
        self.input.drain(..Header::LEN + len);
        Ok(Some((call, body)))
    }

    pub fn queue(&mut self, call: CallId, body: Body) -> Result<()> {
        self.unsent += body.len() + FRAME_COST;
        self.output.push_back((call, body));
        if self.unsent > MAX_UNSENT {
            return Err(Status::ExceedsLimit.because("it does not read what the store sends"));
        }
        Ok(())
    }

    /// Sends as much as the kernel takes.
    pub fn write(&mut self) -> Result<()> {
        while let Some((call, body)) = self.output.front() {
            let header = Header { call: *call, len: body.len() }.to_bytes();
            let mut parts = &mut [IoSlice::new(&header), IoSlice::new(body)][..];
            IoSlice::advance_slices(&mut parts, self.sent);
            match SockRef::from(&*self.stream)
                .send_vectored_with_flags(parts, SendFlags::NOSIGNAL.bits() as _)
            {
                Ok(len) => self.sent += len,
                Err(error) if is_passing(&error) => break,
                Err(error) => return Err(Error::os("write", error)),
            }
            if self.sent == Header::LEN + body.len() {
                (self.sent, self.unsent) = (0, self.unsent - body.len() - FRAME_COST);
                self.output.pop_front();
            }
        }
        Ok(())
    }

    /// One step of closing, which must leave no input unread: that would lose the output. True if there are more.
    pub fn wind_down(&mut self) -> bool {
        let is_open = self.write().and_then(|()| self.read()).is_ok();
        self.input.clear();
        if self.output.is_empty() {
            let _ = self.stream.shutdown(Shutdown::Write);
        }
        is_open
    }
}

fn is_passing(error: &std::io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}
