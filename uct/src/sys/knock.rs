//! Asking a silent peer's kernel directly whether it is there.
//!
//! Before Linux 6.15 the pauses between retransmissions double without a useful limit. A link may then be back for
//! many seconds, and its socket time out with no packet tried. So late in a silence, a new socket *knocks* at the
//! peer's address. An acceptance or a refusal shows that the link is back, and the old socket gets time for its next try.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use rucx_ucs::fork::{Fd, PerProcess};
use rucx_ucs::sync::Mutex;
use socket2::{Domain, Socket, Type};

/// How long a knock has for its answer, before the next takes its place.
const PATIENCE: Duration = Duration::from_millis(400);
/// The kernel holds back the last packet of a knock's handshake for 200 ms. If the knock is reset before that, the
/// peer's program never sees it. So a thread looks this often, whatever the workers do.
const LOOK: Duration = Duration::from_millis(20);

/// When the answer came.
type Answer = Arc<OnceLock<Instant>>;

/// The knocks on behalf of one socket.
#[derive(Debug, Default)]
pub struct Knocker {
    /// When the last one began.
    last: Option<(Instant, Answer)>,
}

impl Knocker {
    /// Whether a peer that has left the socket unanswered for `silence` is lost. `ends` are ours and the peer's.
    pub fn is_lost(
        &mut self,
        silence: Duration,
        timeout: Duration,
        ends: impl FnOnce() -> Option<(SocketAddr, SocketAddr)>,
    ) -> bool {
        let answer = self.last.as_ref().and_then(|(_, answer)| answer.get());
        if let Some(age) = answer.map(Instant::elapsed).filter(|age| *age <= silence) {
            // After two tries, the next pause is at most 4/3 of the silence so far.
            return age >= timeout.saturating_add(timeout / 2);
        }
        let is_late = (timeout - timeout / 3..timeout).contains(&silence);
        if is_late && self.last.as_ref().is_none_or(|(began, _)| began.elapsed() >= PATIENCE) {
            let (began, answer) = self.last.insert((Instant::now(), Answer::default()));
            // With no descriptor, route or thread, it simply goes unanswered.
            if let Some(Ok(socket)) = ends().map(dial) {
                watch(Knock { socket, began: *began, answer: answer.clone() });
            }
        }
        silence >= timeout
    }
}

fn dial((mut ours, theirs): (SocketAddr, SocketAddr)) -> io::Result<Fd<Socket>> {
    let socket = Fd::new(Socket::new(Domain::for_address(theirs), Type::STREAM.nonblocking(), None)?);
    socket.set_tcp_quickack(false)?;
    socket.set_linger(Some(Duration::ZERO))?;
    // The route may depend on our address.
    ours.set_port(0);
    socket.bind(&ours.into())?;
    match socket.connect(&theirs.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

struct Knock {
    socket: Fd<Socket>,
    began: Instant,
    answer: Answer,
}

impl Knock {
    /// False once it is over.
    fn look(&self) -> bool {
        let is_refusal = |error: io::Error| error.kind() == ErrorKind::ConnectionRefused;
        let is_refused = self.socket.take_error().ok().flatten().is_some_and(is_refusal);
        if is_refused || self.socket.peer_addr().is_ok() {
            self.answer.get_or_init(Instant::now);
            return false;
        }
        self.began.elapsed() < PATIENCE
    }
}

/// One thread runs for as long as this is not empty.
static UNDER_WAY: PerProcess<Mutex<Vec<Knock>>> = PerProcess::new(Mutex::default);

fn watch(knock: Knock) {
    let mut knocks = UNDER_WAY.get().lock();
    if knocks.try_reserve(1).is_ok()
        && (!knocks.is_empty() || rucx_ucs::service::spawn("rucx-knock", look_until_none_is_left).is_ok())
    {
        knocks.push(knock);
    }
}

fn look_until_none_is_left() {
    loop {
        std::thread::sleep(LOOK);
        let mut knocks = UNDER_WAY.get().lock();
        knocks.retain(Knock::look);
        if knocks.is_empty() {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(30);

    fn seconds(count: u64) -> Duration {
        Duration::from_secs(count)
    }

    #[test]
    fn an_acceptance_and_a_refusal_both_keep_the_peer() {
        for listens in [true, false] {
            let peer = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
            peer.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
            if listens {
                peer.listen(8).unwrap();
            }
            let (at, mut knocker) = (peer.local_addr().unwrap().as_socket().unwrap(), Knocker::default());
            assert!(!knocker.is_lost(seconds(25), TIMEOUT, || Some((at, at))));
            knocker.last.as_ref().unwrap().1.wait();
            assert!(!knocker.is_lost(seconds(31), TIMEOUT, || None));
        }
    }

    #[test]
    fn with_no_answer_the_peer_is_lost_at_the_timeout() {
        let mut knocker = Knocker::default();
        assert!(!knocker.is_lost(seconds(19), TIMEOUT, || unreachable!("it is too early to knock")));
        assert_eq!(
            [29, 30].map(|silence| knocker.is_lost(seconds(silence), TIMEOUT, || None)),
            [false, true]
        );
    }

    /// The first is a path that passes only handshakes. The second answer belongs to an earlier silence.
    #[test]
    fn an_answer_does_not_count_for_ever() {
        let (timeout, age) = (Duration::from_millis(2), Duration::from_millis(3));
        let mut knocker = Knocker { last: Some((Instant::now(), Arc::new(Instant::now().into()))) };
        std::thread::sleep(age);
        assert!(knocker.is_lost(Duration::MAX, timeout, || None));
        assert!(knocker.is_lost(timeout, timeout, || None));
    }
}
