//! A rank's connection to its store, and the thread that reads it.
//!
//! Notices are handled in order with replies. So when a call returns, this rank knows all that the store
//! knew as it answered.

use std::collections::BTreeMap;
use std::net::{Shutdown, TcpStream};
use std::sync::mpsc::{RecvTimeoutError, SyncSender, sync_channel};
use std::sync::{Arc, Weak};
use std::time::Duration;

use rucx_ucs::fork::Fd;
use rucx_ucs::futex::Mutex;
use rucx_ucs::{Error, Result, Status, service};
use serde::de::DeserializeOwned;

use super::dial::{Admission, Application, StoreAddress, read_frame, write_frame};
use super::server::Server;
use super::socket::KeepaliveReader;
use super::wire::{self, CallId, Request, Subject};
use crate::Rank;

/// How much longer than a wait the store has to say how it ended.
const GRACE: Duration = Duration::from_secs(5);
const REMINDER: Duration = Duration::from_millis(100);
/// The longest pause between two attempts to learn whether a lost store lives.
const INQUIRY: Duration = Duration::from_secs(2);

/// Hears of what it watches, on the connection's thread. It must not call the store.
pub(crate) trait Listener: Send + Sync {
    fn on_notice(&self, notice: &[u8]) -> Result<()>;

    /// Called again and again once the store is lost.
    fn without_store(&self, _why: &Error) {}

    /// Called once the lost store is known to live, and so to have told the others that this rank has left.
    fn on_expulsion(&self) {}
}

#[derive(Default)]
struct Expected {
    last_call: CallId,
    replies: BTreeMap<CallId, SyncSender<Vec<u8>>>,
    listeners: BTreeMap<CallId, Arc<dyn Listener>>,
    lost: Option<Error>,
    is_expelled: bool,
}

impl Expected {
    fn new_call(&mut self) -> Result<CallId> {
        self.last_call.0 += 1;
        self.lost.clone().map_or(Ok(self.last_call), Err)
    }
}

pub(crate) struct Client {
    pub url: String,
    pub rank: Rank,
    pub timeout: Duration,
    stream: Arc<Fd<TcpStream>>,
    writing: Mutex<()>,
    expected: Arc<Mutex<Expected>>,
    server: Option<Server>,
}

/// Keeps a listener informed until it is dropped.
pub(crate) struct Subscription {
    client: Arc<Client>,
    watch: CallId,
}

impl Client {
    pub fn connect(application: &Application<'_>) -> Result<Arc<Client>> {
        let Application { url, timeout, .. } = *application;
        let Admission { stream, rank, server, store } =
            application.submit().map_err(|error| error.context(format_args!("cannot meet at {url}")))?;
        let (url, stream) = (server.as_ref().map_or_else(|| url.to_owned(), Server::url), Arc::new(stream));
        let (writing, expected) = Default::default();
        let client =
            Client { url: url.clone(), rank, timeout, stream: stream.clone(), writing, expected, server };
        let expected = Arc::downgrade(&client.expected);
        service::spawn("rucx-gmem", move || listen(&url, store, &stream, &expected))
            .map_err(|error| Error::os("start a thread", error))?;
        Ok(Arc::new(client))
    }

    pub fn is_serving(&self) -> bool {
        self.server.is_some()
    }

    pub fn lost(&self) -> Option<Error> {
        self.expected.lock().lost.clone()
    }

    pub fn is_expelled(&self) -> bool {
        self.expected.lock().is_expelled
    }

    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.stream.is_inherited()
    }

    pub fn check_ours(&self) -> Result<()> {
        if self.is_inherited() {
            return Err(Status::NotConnected
                .because("this belongs to the parent process; connect again after a fork"));
        }
        Ok(())
    }

    pub fn call<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        let limit = match &request {
            Request::Await(_, patience) => patience.saturating_add(GRACE),
            Request::Gather(contribution) => contribution.patience.saturating_add(GRACE),
            _ => self.timeout.max(GRACE),
        };
        self.check_ours().and(request.check())?;
        let (sender, receiver) = sync_channel(1);
        let call = {
            let mut expected = self.expected.lock();
            expected.new_call().inspect(|&call| _ = expected.replies.insert(call, sender))?
        };
        self.send(call, &request);
        let reply = receiver.recv_timeout(limit);
        self.expected.lock().replies.remove(&call);
        match reply {
            Ok(reply) => wire::decode_reply(&reply),
            Err(RecvTimeoutError::Disconnected) => Err(self.lost().unwrap_or(Status::NotConnected.into())),
            Err(RecvTimeoutError::Timeout) => {
                Err(Status::TimedOut
                    .because(format!("the store at {} has not answered for {limit:?}", self.url)))
            }
        }
    }

    /// A request whose reply nobody waits for.
    pub fn tell(&self, request: &Request) {
        self.send(CallId::default(), request);
    }

    /// Half a frame spoils the connection, so a failure ends it. The reading thread then tells everybody.
    fn send(&self, call: CallId, request: &Request) {
        let _turn = self.writing.lock();
        if write_frame(&self.stream, call, request).is_err() {
            let _ = self.stream.shutdown(Shutdown::Both);
        }
    }

    /// On return `listener` has heard of what is so already.
    pub fn watch(self: &Arc<Client>, subject: Subject, listener: Arc<dyn Listener>) -> Result<Subscription> {
        self.check_ours()?;
        let watch = {
            let mut expected = self.expected.lock();
            expected.new_call().inspect(|&watch| _ = expected.listeners.insert(watch, listener))?
        };
        let subscription = Subscription { client: self.clone(), watch };
        self.call(Request::Watch(watch, subject)).map(|()| subscription)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        if !self.is_inherited() {
            let _ = self.stream.shutdown(Shutdown::Both);
        }
    }
}

impl Subscription {
    pub fn client(&self) -> &Client {
        &self.client
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        if !self.client.is_inherited() {
            let _listener = self.client.expected.lock().listeners.remove(&self.watch);
            self.client.tell(&Request::Unwatch(self.watch));
        }
    }
}

fn listen(url: &str, store: StoreAddress, stream: &TcpStream, expected: &Weak<Mutex<Expected>>) {
    let dispatch = |(call, body): (CallId, Vec<u8>)| {
        let expected = expected.upgrade().ok_or(Status::Canceled)?;
        let mut expected = expected.lock();
        if let Some(listener) = expected.listeners.get(&call).cloned() {
            drop(expected);
            return listener.on_notice(&body);
        }
        let _ = expected.replies.remove(&call).map(|caller| caller.send(body));
        Ok(())
    };
    let cause = loop {
        if let Err(cause) = read_frame(KeepaliveReader(stream), wire::MAX_REPLY).and_then(dispatch) {
            break cause;
        }
    };
    let _ = stream.shutdown(Shutdown::Both);
    let why = Status::NotConnected.because(format!("the store at {url} is lost: {cause}"));
    let remind = |expected: Arc<Mutex<Expected>>| {
        let listeners = {
            let mut expected = expected.lock();
            (expected.lost, expected.replies) = (Some(why.clone()), BTreeMap::new());
            Vec::from_iter(expected.listeners.values().cloned())
        };
        listeners.iter().for_each(|listener| listener.without_store(&why));
    };
    if expected.upgrade().map(remind).is_none() {
        return;
    }
    // On a thread of its own, since a host that is cut off takes seconds to say nothing.
    let inquirer = expected.clone();
    if service::spawn("rucx-gmem", move || inquire(store, &inquirer)).is_err() {
        inquire(store, expected);
    }
    while expected.upgrade().map(remind).is_some() {
        std::thread::sleep(REMINDER);
    }
}

/// Finds out whether the store has gone, or only our connection to it.
fn inquire(store: StoreAddress, expected: &Weak<Mutex<Expected>>) {
    let mut pause = REMINDER;
    while expected.strong_count() > 0 {
        match store.is_alive() {
            Some(true) => break,
            Some(false) => return,
            None => std::thread::sleep(pause),
        }
        pause = INQUIRY.min(2 * pause);
    }
    let Some(expected) = expected.upgrade() else { return };
    let listeners = {
        let mut expected = expected.lock();
        expected.is_expelled = true;
        Vec::from_iter(expected.listeners.values().cloned())
    };
    listeners.iter().for_each(|listener| listener.on_expulsion());
}
