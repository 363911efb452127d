//! Finding a store, or starting it, and being admitted.

use std::io::{self, Read};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use rucx_ucs::fork::Fd;
use rucx_ucs::{Error, Result, Status};
use rustix::io::Errno;
use rustix::net::{SendFlags, send};
use serde::Serialize;
use socket2::SockRef;

use super::secret::{Nonce, Prover, Secret};
use super::server::Server;
use super::socket::{INSPECTION, resolve, tune};
use super::wire::{self, CallId, Challenge, Header, Hello, StoreId, Welcome};
use crate::Rank;

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// So that an address which swallows packets leaves time for the others.
const LONGEST_CONNECT: Duration = Duration::from_secs(3);

/// What a rank asks of the store.
pub(crate) struct Application<'a> {
    pub url: &'a str,
    pub secret: &'a Secret,
    pub rank: Option<Rank>,
    pub size: usize,
    pub may_serve: bool,
    pub timeout: Duration,
}

pub(super) struct Admission {
    pub stream: Fd<TcpStream>,
    pub rank: Rank,
    pub server: Option<Server>,
    pub store: StoreAddress,
}

/// Which store has admitted a rank, and where.
#[derive(Clone, Copy)]
pub(super) struct StoreAddress {
    address: SocketAddr,
    id: StoreId,
}

impl StoreAddress {
    /// Whether that very store still serves. `None` if there is no telling just now.
    pub fn is_alive(self) -> Option<bool> {
        match call(self.address, LONGEST_CONNECT) {
            Ok(stream) => {
                stream.set_read_timeout(Some(LONGEST_CONNECT)).ok()?;
                match hear_challenge(&stream) {
                    Err(error) if is_passing(error.status()) => None,
                    heard => Some(heard.is_ok_and(|challenge| challenge.store == self.id)),
                }
            }
            Err(error) => (error.kind() == io::ErrorKind::ConnectionRefused).then_some(false),
        }
    }
}

impl Application<'_> {
    /// Keeps trying while nothing listens, since ranks start in any order.
    pub(super) fn submit(&self) -> Result<Admission> {
        let (mut addresses, deadline) =
            (self.secret.confine(resolve(self.url)?)?, Instant::now() + self.timeout);
        if self.size > 1 && addresses[0].port() == 0 {
            return Err(Status::InvalidParam.because("with port 0 the other ranks cannot find the store"));
        }
        let (mut server, mut pause, mut cause) = (None, FIRST_PAUSE, None);
        while cause.is_none() || Instant::now() < deadline {
            if server.is_none() {
                server = self.serve(&addresses)?.inspect(|server| addresses = vec![server.address()]);
            }
            for &address in &addresses {
                match self.greet(address, deadline, server.is_some()) {
                    Ok(admission) => return Ok(Admission { server, ..admission }),
                    Err(error) if is_passing(error.status()) => cause = Some(error),
                    Err(refusal) => return Err(refusal),
                }
            }
            std::thread::sleep(pause.min(deadline.saturating_duration_since(Instant::now())));
            pause = LONGEST_PAUSE.min(2 * pause);
        }
        let cause = cause.map(|cause| format!(": {cause}")).unwrap_or_default();
        Err(Status::TimedOut.because(format!("no store answered within {:?}{cause}", self.timeout)))
    }

    fn serve(&self, addresses: &[SocketAddr]) -> Result<Option<Server>> {
        let bind = || Server::bind(addresses, self.secret.clone());
        match self.rank {
            Some(Rank(0)) if self.may_serve => bind().map(Some),
            // Whoever is first on the store's host serves.
            None if self.may_serve => Ok(bind().ok()),
            _ => Ok(None),
        }
    }

    fn greet(&self, address: SocketAddr, deadline: Instant, is_host: bool) -> Result<Admission> {
        let left = deadline.saturating_duration_since(Instant::now()).max(FIRST_PAUSE);
        let failed = |error| Error::os(format_args!("connect to {address}"), error);
        let stream = call(address, left.min(LONGEST_CONNECT)).map_err(failed)?;
        tune(&stream);
        stream
            .set_read_timeout(Some(left.max(LONGEST_CONNECT)))
            .and(stream.set_write_timeout(Some(self.timeout)))
            .map_err(failed)?;
        let challenge = hear_challenge(&stream)?;
        let nonces = [challenge.nonce, Nonce::fresh()?];
        let proof = self.secret.prove(Prover::Client, nonces)?;
        let hello = Hello { nonce: nonces[1], proof, size: self.size, rank: self.rank, is_host };
        write_frame(&stream, CallId::default(), &hello)?;
        let Welcome { proof, rank } = wire::decode_reply(&read_frame(&*stream, wire::MAX_GREETING)?.1)?;
        self.secret.verify(Prover::Store, nonces, &proof)?;
        if rank.0 as usize >= self.size || self.rank.is_some_and(|wanted| wanted != rank) {
            return Err(wire::foreign());
        }
        stream.set_read_timeout(Some(INSPECTION)).map_err(failed)?;
        Ok(Admission { stream, rank, server: None, store: StoreAddress { address, id: challenge.store } })
    }
}

fn call(address: SocketAddr, patience: Duration) -> io::Result<Fd<TcpStream>> {
    let stream = Fd::new(TcpStream::connect_timeout(&address, patience)?);
    // Where nothing listens, the kernel may pick that very port for our end. It must be free again at once.
    if stream.local_addr().ok() == Some(address) {
        let _ = SockRef::from(&*stream).set_linger(Some(Duration::ZERO));
        return Err(Errno::CONNREFUSED.into());
    }
    Ok(stream)
}

fn hear_challenge(stream: &TcpStream) -> Result<Challenge> {
    let challenge: Challenge = wire::decode(&read_frame(stream, wire::MAX_GREETING)?.1)?;
    if challenge.magic == wire::MAGIC { Ok(challenge) } else { Err(wire::foreign()) }
}

fn is_passing(status: Status) -> bool {
    matches!(status, Status::Unreachable | Status::ConnectionReset | Status::EndpointTimeout | Status::Io)
}

pub(super) fn read_frame(mut stream: impl Read, longest: usize) -> Result<(CallId, Vec<u8>)> {
    let failed = |error: io::Error| match error.kind() {
        io::ErrorKind::UnexpectedEof => Status::ConnectionReset.because("it closed the connection"),
        io::ErrorKind::WouldBlock => {
            Status::EndpointTimeout.because("something listens there, and is silent")
        }
        _ => Error::os("read from the store", error),
    };
    let (mut header, mut body) = ([0; Header::LEN], Vec::new());
    stream.read_exact(&mut header).map_err(failed)?;
    let Header { call, len } = Header::parse(header, longest)?;
    body.try_reserve_exact(len)?;
    body.resize(len, 0);
    stream.read_exact(&mut body).map_err(failed)?;
    Ok((call, body))
}

pub(super) fn write_frame(stream: &TcpStream, call: CallId, body: &impl Serialize) -> Result<()> {
    let body = wire::encode(body);
    let frame = [&Header { call, len: body.len() }.to_bytes()[..], &body].concat();
    let mut sent = 0;
    while sent < frame.len() {
        sent += rustix::io::retry_on_intr(|| send(stream, &frame[sent..], SendFlags::NOSIGNAL))
            .map_err(|error| Error::os("write to the store", error))?;
    }
    Ok(())
}
