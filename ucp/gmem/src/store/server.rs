//! The thread that serves a store.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, mem};

use rucx_ucs::fork::Fd;
use rucx_ucs::{Error, Result, identity, service};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::io::Errno;

use super::connection::Connection;
use super::secret::{Nonce, Prover, Secret};
use super::socket::{INSPECTION, resolve};
use super::state::State;
use super::wire::{self, CallId, Caller, Challenge, Hello, StoreId, Welcome};
use crate::{Rank, limits};

/// How long a newcomer has to prove itself.
const GREETING: Duration = Duration::from_secs(10);
/// How long a closing store tries to deliver its last replies.
const LINGER: Duration = Duration::from_secs(5);
/// How long no connection is accepted after that has failed.
const PAUSE: Duration = Duration::from_millis(100);

/// A store that belongs to no rank, and so outlives any of them. It serves until it is dropped.
///
/// Its ranks connect with [`Options::standalone_store`](crate::Options::standalone_store).
pub struct Server {
    address: SocketAddr,
    stop: Arc<Fd>,
    thread: Option<service::Thread>,
}

impl Server {
    /// Listens at `tcp://host:port`. With port 0 the kernel chooses, and [`Server::url`] tells.
    ///
    /// With no [`Secret`], the host must be a loopback address.
    pub fn start(url: &str, secret: Secret) -> Result<Server> {
        let (addresses, secret) = (resolve(url)?, secret.or_from_environment());
        secret.confine(addresses).and_then(|at| Server::bind(&at, secret)).map_err(|error| error.context(url))
    }

    pub(crate) fn bind(addresses: &[SocketAddr], secret: Secret) -> Result<Server> {
        let id = StoreId(identity::random()?);
        let started = listen(addresses).map(Fd::new).and_then(|listener| {
            listener.set_nonblocking(true)?;
            rustix::net::listen(&listener, limits::RANKS as i32)?;
            let (address, stop) =
                (listener.local_addr()?, Arc::new(Fd::new(eventfd(0, EventfdFlags::CLOEXEC)?)));
            let (serving, stopped) = (Serving { id, secret, ..Serving::default() }, stop.clone());
            let thread = service::spawn("rucx-store", move || serving.run(listener, &stopped))?;
            Ok(Server { address, stop, thread: Some(thread) })
        });
        started.map_err(|error| Error::os("serve the store", error))
    }

    /// Where ranks find it.
    pub fn url(&self) -> String {
        format!("tcp://{}", self.address)
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.stop.is_inherited() {
            // A forked child has no such thread.
            mem::forget(thread);
        } else if let (Ok(_), Some(thread)) = (rustix::io::write(&*self.stop, &1_u64.to_ne_bytes()), thread) {
            thread.join();
        }
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Server").field(&self.url()).finish()
    }
}

/// Takes the one address that every process on this host would, so that no two of them serve.
fn listen(addresses: &[SocketAddr]) -> io::Result<TcpListener> {
    // A resolver may give each process another order.
    let mut addresses = addresses.to_vec();
    addresses.sort_by_key(|address| (address.ip().is_loopback(), *address));
    let is_elsewhere = |error: &io::Error| {
        matches!(Errno::from_io_error(error), Some(Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT))
    };
    let mut attempts = addresses.into_iter().map(TcpListener::bind);
    attempts.find(|bound| !bound.as_ref().is_err_and(is_elsewhere)).unwrap_or(Err(Errno::ADDRNOTAVAIL.into()))
}

/// A connection that has not yet proved itself.
struct Unidentified {
    connection: Connection,
    from: SocketAddr,
    nonce: Nonce,
    deadline: Instant,
}

#[derive(Default)]
struct Serving {
    id: StoreId,
    secret: Secret,
    state: State,
    /// Oldest first.
    unidentified: VecDeque<Unidentified>,
    ranks: BTreeMap<Rank, Connection>,
    host: Option<Rank>,
    paused_until: Option<Instant>,
}

impl Serving {
    fn run(mut self, listener: Fd<TcpListener>, stop: &Fd) {
        let mut inspection = Instant::now() + INSPECTION;
        loop {
            self.paused_until.take_if(|until| *until <= Instant::now());
            let accepts = if self.paused_until.is_some() { PollFlags::empty() } else { PollFlags::IN };
            let unidentified = self.unidentified.iter().map(|unidentified| &unidentified.connection);
            let connections = self.ranks.values().chain(unidentified).map(Connection::interest);
            let doors = [PollFd::new(stop, PollFlags::IN), PollFd::new(&listener, accepts)];
            let greeting = self.unidentified.front().map(|unidentified| unidentified.deadline);
            let deadline = [self.state.next_deadline(), greeting, self.paused_until, Some(inspection)]
                .into_iter()
                .flatten()
                .min();
            let mut ready = sleep(doors.into_iter().chain(connections).collect(), deadline).into_iter();
            if ready.next() == Some(true) {
                break;
            }
            let is_called = ready.next() == Some(true);
            // Ranks come first, so that one which has gone makes room for its successor.
            for (rank, is_ready) in Vec::from_iter(self.ranks.keys().copied()).into_iter().zip(&mut ready) {
                if is_ready && let Err(error) = self.hear(rank) {
                    self.dismiss(rank, &error);
                }
            }
            for (unidentified, is_ready) in mem::take(&mut self.unidentified).into_iter().zip(ready) {
                let from = unidentified.from;
                if (is_ready || unidentified.deadline > Instant::now())
                    && let Err(error) = self.greet(unidentified, is_ready)
                {
                    rucx_ucs::info!("the store turned away {from}: {error}");
                }
            }
            if is_called {
                self.accept(&listener);
            }
            if inspection <= Instant::now() {
                self.dismiss_cut_off();
                inspection = Instant::now() + INSPECTION;
            }
            self.state.end_failed_waits();
            self.deliver();
        }
        drop(listener);
        let (mut open, deadline) = (Vec::from_iter(self.ranks.into_values()), Instant::now() + LINGER);
        while {
            open.retain_mut(Connection::wind_down);
            !open.is_empty() && Instant::now() < deadline
        } {
            sleep(open.iter().map(Connection::interest).collect(), Some(deadline));
        }
    }

    fn accept(&mut self, listener: &TcpListener) {
        let store = self.id;
        let challenge = |(stream, from)| {
            let (mut connection, nonce) = (Connection::new(stream)?, Nonce::fresh()?);
            connection.queue(
                CallId::default(),
                wire::encode(&Challenge { magic: wire::MAGIC, nonce, store }).into(),
            )?;
            connection.write()?;
            Ok::<_, Error>(Unidentified { connection, from, nonce, deadline: Instant::now() + GREETING })
        };
        for _ in 0..limits::RANKS {
            match listener.accept() {
                Ok(accepted) => self.unidentified.extend(challenge(accepted)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => {
                    if self.unidentified.pop_front().is_none() {
                        rucx_ucs::warn!("{}", Error::os("accept a rank at the store", error));
                    }
                    self.paused_until = Some(Instant::now() + PAUSE);
                    break;
                }
            }
            if self.unidentified.len() > limits::RANKS {
                self.unidentified.pop_front();
            }
        }
    }

    fn greet(&mut self, mut unidentified: Unidentified, is_ready: bool) -> Result<()> {
        if is_ready {
            unidentified.connection.read()?;
        }
        let Some((call, body)) = unidentified.connection.next_frame(wire::MAX_GREETING)? else {
            self.unidentified
                .extend(Some(unidentified).filter(|unidentified| unidentified.deadline > Instant::now()));
            return Ok(());
        };
        let (hello, mut connection) = (wire::decode::<Hello>(&body)?, unidentified.connection);
        let nonces = [unidentified.nonce, hello.nonce];
        let welcome = self.secret.verify(Prover::Client, nonces, &hello.proof).and_then(|()| {
            let proof = self.secret.prove(Prover::Store, nonces)?;
            Ok(Welcome { proof, rank: self.state.admit(hello.rank, hello.size)? })
        });
        connection.queue(call, wire::encode_reply(welcome.as_ref().map_err(Error::clone)).into())?;
        let rank = welcome.inspect_err(|_| _ = connection.write())?.rank;
        self.host = self.host.or(hello.is_host.then_some(rank));
        self.ranks.insert(rank, connection);
        Ok(())
    }

    fn hear(&mut self, rank: Rank) -> Result<()> {
        self.ranks.get_mut(&rank).map_or(Ok(()), Connection::read)?;
        while let Some(connection) = self.ranks.get_mut(&rank)
            && let Some((call, body)) = connection.next_frame(wire::MAX_REQUEST)?
        {
            self.state.handle(Caller { rank, call }, wire::decode(&body)?);
            self.sort_outbox();
        }
        Ok(())
    }

    fn dismiss(&mut self, rank: Rank, why: &Error) {
        if self.ranks.remove(&rank).is_some() {
            rucx_ucs::debug!("rank {} has left the store: {why}", rank.0);
            self.state.dismiss(rank);
            // At once, or its successor would get what was meant for it.
            self.sort_outbox();
        }
    }

    fn dismiss_cut_off(&mut self) {
        for rank in Vec::from_iter(self.ranks.keys().copied()) {
            if let Some(Err(error)) = self.ranks.get(&rank).map(Connection::check_host) {
                self.dismiss(rank, &error);
            }
        }
    }

    fn sort_outbox(&mut self) {
        let mut failed = BTreeMap::new();
        for (Caller { rank, call }, body) in self.state.outbox.drain(..) {
            if let Some(Err(error)) = self.ranks.get_mut(&rank).map(|connection| connection.queue(call, body))
            {
                failed.insert(rank, error);
            }
        }
        failed.into_iter().for_each(|(rank, error)| self.dismiss(rank, &error));
    }

    /// The store's own process hears last, since it may exit as soon as it does.
    fn deliver(&mut self) {
        self.sort_outbox();
        let guests = self.ranks.keys().copied().filter(|&rank| Some(rank) != self.host);
        for rank in Vec::from_iter(guests.chain(self.host)) {
            if let Some(Err(error)) = self.ranks.get_mut(&rank).map(Connection::write) {
                self.dismiss(rank, &error);
            }
        }
    }
}

/// Says which of `watched` have something to do.
fn sleep(mut watched: Vec<PollFd<'_>>, deadline: Option<Instant>) -> Vec<bool> {
    let limit =
        deadline.and_then(|deadline| deadline.saturating_duration_since(Instant::now()).try_into().ok());
    if poll(&mut watched, limit.as_ref()).is_err() {
        std::thread::sleep(PAUSE);
    }
    watched.iter().map(|fd| !fd.revents().is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use rucx_ucs::Status;

    use super::*;

    #[test]
    fn a_name_with_several_addresses_gets_one_store() {
        let first = Server::start("tcp://127.0.0.1:0", Secret::default()).unwrap();
        let other = SocketAddr::from(([127, 0, 0, 2], first.address().port()));
        for addresses in [[first.address(), other], [other, first.address()]] {
            assert_eq!(Server::bind(&addresses, Secret::default()).unwrap_err().status(), Status::Busy);
        }
    }
}
