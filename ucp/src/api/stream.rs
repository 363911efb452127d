//! An endpoint's ordered stream of bytes.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::task::{self, Poll, ready};
use std::{fmt, mem};

use rucx_ucs::{Error, Result, Status};

use super::buffer::{Sink, Source};
use super::endpoint::Endpoint;
use super::failed::Failed;
use super::issue::{self, Fill, Incoming, Outgoing};
use super::mode::{Mode, Single};
use super::op::{Plain, Read, Transfer};
use super::request::Request;
use super::scope;
use super::worker::Worker;
use crate::raw::{CloseMode, EndpointId, HeapBuf};

/// The most that an asynchronous read or write holds in a buffer of its own.
const CHUNK: usize = 256 << 10;

/// Streams. An endpoint exchanges bytes with its counterpart at the peer: the one that accepted or dialled it,
/// or else the one that the peer made for this worker in the same turn (first with first, and so on).
impl<M: Mode> Endpoint<M> {
    /// Appends `data` to the stream.
    #[inline]
    pub fn stream_send<B: Source>(&self, data: B) -> Request<Transfer<B>, M> {
        issue::send(&self.worker.driver, self.id, Outgoing::Stream, data)
    }

    /// Reads at least one byte. After the last byte from a peer that has closed its end, it fails with
    /// [`Status::NotConnected`].
    #[inline]
    pub fn stream_recv<B: Sink>(&self, into: B) -> Request<Read<B>, M> {
        issue::receive(&self.worker.driver, Incoming::Stream(self.id, Fill::Some), into)
    }

    /// Reads until `into` is full.
    #[inline]
    pub fn stream_recv_exact<B: Sink>(&self, into: B) -> Request<Read<B>, M> {
        issue::receive(&self.worker.driver, Incoming::Stream(self.id, Fill::All), into)
    }

    /// Takes the next bytes that have already arrived, without copying them.
    pub fn stream_take(&self) -> Result<Option<HeapBuf>> {
        let taken = self.worker.driver.enter().raw.stream_take(self.id);
        self.worker.driver.note_use();
        taken
    }

    /// Makes it a reader and writer in the manner of a socket.
    pub fn into_stream(self) -> Stream<M> {
        let (reader, writer) =
            (Reader { chunk: Vec::new(), unread: 0..0, request: None }, Writer::Idle(Vec::new()));
        Stream { reader, writer, endpoint: self }
    }
}

/// Streams.
impl<M: Mode> Worker<M> {
    /// An endpoint at which unread bytes have arrived since it was last named here.
    pub fn stream_ready(&self) -> Option<EndpointId> {
        self.driver.enter().raw.stream_ready()
    }
}

/// An endpoint's stream as [`io::Read`] and [`io::Write`], as `futures-io`'s `AsyncRead` and `AsyncWrite` and,
/// with the `tokio` feature, as Tokio's.
///
/// Reading gives the end of the file once the peer has closed its end, and an error if the peer was lost. There
/// is no half-close: shutting it down ends both directions.
///
/// ```
/// use std::io::{Read, Write};
///
/// let context = rucx_ucp::Context::new()?;
/// let (here, there) = (context.worker()?, context.worker()?);
/// let mut writer = here.connect(there.address())?.into_stream();
/// let mut reader = there.connect(here.address())?.into_stream();
///
/// write!(writer, "{} and {}", 1, 2)?;
/// let mut text = [0; 7];
/// reader.read_exact(&mut text)?;
/// assert_eq!(&text, b"1 and 2");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Stream<M: Mode = Single> {
    reader: Reader<M>,
    writer: Writer<M>,
    endpoint: Endpoint<M>,
}

/// A poll's slice is gone when the poll returns, so asynchronous reads go through `chunk`.
struct Reader<M: Mode> {
    chunk: Vec<u8>,
    unread: std::ops::Range<usize>,
    request: Option<Request<Read<Vec<u8>>, M>>,
}

enum Writer<M: Mode> {
    Idle(Vec<u8>),
    Sending(Request<Transfer<Vec<u8>>, M>),
    Closing(Request<Plain, M>),
    Closed,
}

impl<M: Mode> Reader<M> {
    fn refill(&mut self, read: Result<(usize, Vec<u8>), Failed<Vec<u8>>>) -> io::Result<()> {
        self.request = None;
        let (length, chunk) = match read {
            Ok(read) => read,
            Err(failed) => (end_of_file(failed.error)?, failed.buffer),
        };
        (self.chunk, self.unread) = (chunk, 0..length);
        Ok(())
    }

    fn consume(&mut self, most: usize) -> &[u8] {
        let start = self.unread.start;
        self.unread.start += most.min(self.unread.len());
        &self.chunk[start..self.unread.start]
    }
}

impl<M: Mode> Stream<M> {
    /// The endpoint, for its other operations.
    pub fn endpoint(&self) -> &Endpoint<M> {
        &self.endpoint
    }

    fn poll_bytes(&mut self, context: &mut task::Context<'_>, most: usize) -> Poll<io::Result<&[u8]>> {
        let Stream { reader, endpoint, .. } = self;
        if reader.unread.is_empty() && most > 0 {
            let request = reader.request.get_or_insert_with(|| {
                let mut chunk = mem::take(&mut reader.chunk);
                reader.unread = 0..0;
                chunk.resize(most.clamp(4096, CHUNK).max(chunk.len()), 0);
                endpoint.stream_recv(chunk)
            });
            let read = ready!(Pin::new(request).poll(context));
            reader.refill(read)?;
        }
        Poll::Ready(Ok(reader.consume(most)))
    }

    fn poll_send(&mut self, context: &mut task::Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        ready!(self.poll_sent(context))?;
        let Writer::Idle(chunk) = &mut self.writer else {
            return Poll::Ready(Err(ErrorKind::BrokenPipe.into()));
        };
        let (mut chunk, taken) = (mem::take(chunk), bytes.len().min(CHUNK));
        chunk.clear();
        chunk.extend_from_slice(&bytes[..taken]);
        let mut request = self.endpoint.stream_send(chunk);
        self.writer = match request.is_ready() {
            true => Writer::Idle(request.wait().map_err(to_io)?),
            false => Writer::Sending(request),
        };
        Poll::Ready(Ok(taken))
    }

    fn poll_sent(&mut self, context: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        if let Writer::Sending(request) = &mut self.writer {
            let sent = ready!(Pin::new(request).poll(context));
            self.writer = Writer::Idle(Vec::new());
            self.writer = Writer::Idle(sent.map_err(to_io)?);
        }
        Poll::Ready(Ok(()))
    }

    fn poll_closed(&mut self, context: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_sent(context))?;
        if let Writer::Idle(_) = self.writer {
            self.writer = Writer::Closing(self.endpoint.close_as(CloseMode::Flush));
        }
        if let Writer::Closing(request) = &mut self.writer {
            let closed = ready!(Pin::new(request).poll(context));
            self.writer = Writer::Closed;
            closed.map_err(to_io)?;
        }
        Poll::Ready(Ok(()))
    }
}

impl<M: Mode> io::Read for Stream<M> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if let Some(request) = self.reader.request.take() {
            self.reader.refill(request.wait())?;
        }
        if !self.reader.unread.is_empty() || into.is_empty() {
            return self.reader.consume(into.len()).read(into);
        }
        let call = Incoming::Stream(self.endpoint.id, Fill::Some);
        match scope::receive_blocking::<Read<_>, M>(&self.endpoint.worker.driver, call, into) {
            Ok((length, _)) => Ok(length),
            Err(failed) => end_of_file(failed.error),
        }
    }
}

impl<M: Mode> io::Write for Stream<M> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Endpoint { worker, id, .. } = &self.endpoint;
        scope::send_blocking::<M>(&worker.driver, *id, Outgoing::Stream, bytes).map_err(to_io)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        match mem::replace(&mut self.writer, Writer::Idle(Vec::new())) {
            Writer::Sending(request) => drop(request.wait().map_err(to_io)?),
            writer => self.writer = writer,
        }
        Ok(())
    }
}

impl<M: Mode> futures_io::AsyncRead for Stream<M> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut task::Context<'_>,
        into: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let mut bytes = ready!(self.get_mut().poll_bytes(context, into.len()))?;
        Poll::Ready(io::Read::read(&mut bytes, into))
    }
}

impl<M: Mode> futures_io::AsyncWrite for Stream<M> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut task::Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.get_mut().poll_send(context, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().poll_sent(context)
    }

    fn poll_close(self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().poll_closed(context)
    }
}

#[cfg(feature = "tokio")]
impl<M: Mode> tokio::io::AsyncRead for Stream<M> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut task::Context<'_>,
        into: &mut tokio::io::ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.get_mut().poll_bytes(context, into.remaining()).map_ok(|bytes| into.put_slice(bytes))
    }
}

#[cfg(feature = "tokio")]
impl<M: Mode> tokio::io::AsyncWrite for Stream<M> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut task::Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.get_mut().poll_send(context, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().poll_sent(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().poll_closed(context)
    }
}

impl<M: Mode> Unpin for Stream<M> {}

impl<M: Mode> fmt::Debug for Stream<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&self.endpoint).finish()
    }
}

fn end_of_file(error: Error) -> io::Result<usize> {
    if error.status() == Status::NotConnected { Ok(0) } else { Err(to_io(error)) }
}

fn to_io(error: impl Into<Error>) -> io::Error {
    let error = error.into();
    let kind = match error.status() {
        Status::ConnectionReset => ErrorKind::ConnectionReset,
        Status::NotConnected => ErrorKind::BrokenPipe,
        Status::Rejected => ErrorKind::ConnectionRefused,
        Status::Unreachable => ErrorKind::HostUnreachable,
        Status::EndpointTimeout | Status::TimedOut => ErrorKind::TimedOut,
        Status::NoMemory => ErrorKind::OutOfMemory,
        _ => ErrorKind::Other,
    };
    io::Error::new(kind, error)
}
