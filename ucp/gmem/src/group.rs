//! The ranks that met at one store, and what they do together.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use rucx_ucp::{raw, settings};
use rucx_ucs::futex::Mutex;
use rucx_ucs::tree::{self, Dir, Published, Source};
use rucx_ucs::{Error, Result, Status, service};

use crate::ids::SpaceId;
use crate::store::wire::{self, Contribution, Party, Request, Subject};
use crate::store::{Application, Client, Listener, Subscription};
use crate::{Number, Options, Rank, Store, limits};

/// This process as one rank of many. Clones are the same rank, on any thread.
///
/// It disconnects when the last clone, pool, segment and watch is dropped. If it serves the store, that ends too.
#[derive(Clone)]
pub struct Group(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub store: Store,
    pub size: usize,
    pub context: raw::Context,
    /// The pools and segments that exist in this rank.
    pub spaces: Mutex<BTreeSet<SpaceId>>,
    pub published: Published,
    exit_handler: Mutex<Option<Subscription>>,
}

impl Group {
    /// Waits for the store to admit this process, but not for the other ranks.
    pub fn connect(options: Options) -> Result<Group> {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let (rank, size) = options.place()?;
        let Options { url, secret, timeout, may_serve, config, .. } = options;
        limits::check_timeout(timeout)?;
        let secret = secret.or_from_environment();
        let name = format!("gmem_{}", MADE.fetch_add(1, Ordering::Relaxed));
        let context = raw::Context::new(config.map_or_else(|| settings::read(None), Ok)?, Some(&name))?;
        let client =
            Client::connect(&Application { url: &url, secret: &secret, rank, size, may_serve, timeout })?;
        Ok(Group(Arc::new_cyclic(|this| Shared {
            published: tree::publish(&format!("gmem/group/{name}"), this.clone() as _),
            store: Store(client),
            size,
            context,
            spaces: Mutex::default(),
            exit_handler: Mutex::default(),
        })))
    }

    /// This process's rank.
    pub fn rank(&self) -> Rank {
        self.client().rank
    }

    /// The number of ranks, present or not.
    pub fn size(&self) -> usize {
        self.0.size
    }

    /// The keys and values that the ranks share.
    pub fn store(&self) -> &Store {
        &self.0.store
    }

    /// Returns once every rank has called it.
    ///
    /// It fails for all who wait in it, and names the others, when the first one's timeout ends or as soon as a
    /// rank has disconnected. It has then not happened, and can be tried again.
    pub fn barrier(&self) -> Result<()> {
        self.everybody(Party::World).barrier()
    }

    /// Gives every rank's bytes, in the order of the ranks. All must give as many. It fails as a barrier does.
    pub fn allgather(&self, bytes: &[u8]) -> Result<Vec<u8>> {
        self.everybody(Party::World).allgather(bytes)
    }

    /// The `size` ranks that use this name, among which this one is `rank`. It needs no setting up.
    pub fn subgroup(&self, name: &str, size: usize, rank: Rank) -> Subgroup<'_> {
        Subgroup { client: self.client(), party: Party::Subgroup(name.into()), size, rank }
    }

    pub(crate) fn everybody(&self, party: Party) -> Subgroup<'_> {
        Subgroup { client: self.client(), party, size: self.size(), rank: self.rank() }
    }

    /// Takes the lowest number below `limit` that no rank holds, until it is released or this rank disconnects.
    pub fn allocate_number(&self, limit: usize) -> Result<Number> {
        self.client().call(Request::TakeNumber { limit })
    }

    /// Gives back a number that this rank holds.
    pub fn release_number(&self, number: Number) -> Result<()> {
        self.client().call(Request::ReleaseNumber(number))
    }

    /// Passes `status` to the exit handler of every rank, this one included. Only the group's first call counts.
    pub fn exit(&self, status: i32) -> Result<()> {
        self.client().call(Request::Exit(status))
    }

    /// Has `handler` run on a thread of its own once a rank has called [`Group::exit`], with that rank and its
    /// status. It replaces an earlier handler.
    pub fn on_exit(&self, handler: impl FnOnce(Rank, i32) + Send + 'static) -> Result<()> {
        self.client().check_ours()?;
        let mut current = self.0.exit_handler.lock();
        *current = None;
        let listener = Arc::new(ExitHandler(Mutex::new(Some(Box::new(handler)))));
        *current = Some(self.client().watch(Subject::Exit, listener)?);
        Ok(())
    }

    #[inline]
    pub(crate) fn client(&self) -> &Arc<Client> {
        &self.0.store.0
    }

    pub(crate) fn check_rank(&self, Rank(rank): Rank) -> Result<()> {
        limits::check("the rank", rank as usize, 0..=self.size() - 1)
    }
}

/// `gmem/group/<name>/` in the mounted tree.
impl Source for Shared {
    fn describe(&self, dir: &mut Dir) {
        let client = &self.store.0;
        dir.file("rank", client.rank.0);
        dir.file("size", self.size);
        dir.file("store", client.url.escape_debug());
        let state = if client.is_serving() { "serving" } else { "connected" };
        dir.file("store_state", if client.lost().is_some() { "lost" } else { state });
        dir.link("context", format_args!("../../../ucp/context/{}", self.context.name()));
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Group(rank {} of {} at {})", self.rank().0, self.size(), self.store().url())
    }
}

/// Some ranks of a group, with ranks of their own.
pub struct Subgroup<'a> {
    client: &'a Client,
    party: Party,
    size: usize,
    rank: Rank,
}

impl Subgroup<'_> {
    /// As [`Group::barrier`]. A rank that disconnects before it has come is waited for until the timeout.
    pub fn barrier(&self) -> Result<()> {
        self.gather(&[]).map(drop)
    }

    /// As [`Group::allgather`].
    pub fn allgather(&self, bytes: &[u8]) -> Result<Vec<u8>> {
        limits::check("a contribution's length", bytes.len(), 1..=limits::CONTRIBUTION)?;
        self.gather(bytes)
    }

    fn gather(&self, bytes: &[u8]) -> Result<Vec<u8>> {
        let (party, size, patience) = (self.party.clone(), self.size, self.client.timeout);
        let contribution = Contribution { party, size, position: self.rank, bytes: bytes.into(), patience };
        let all: Vec<u8> = self.client.call(Request::Gather(contribution))?;
        if all.len() != size * bytes.len() {
            return Err(Status::Io.because("the store gave a result of the wrong length"));
        }
        Ok(all)
    }
}

impl fmt::Debug for Subgroup<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: rank {} of {}", self.party, self.rank.0, self.size)
    }
}

type Handler = Box<dyn FnOnce(Rank, i32) + Send>;

struct ExitHandler(Mutex<Option<Handler>>);

impl Listener for ExitHandler {
    fn on_notice(&self, notice: &[u8]) -> Result<()> {
        let (rank, status) = wire::decode(notice)?;
        if let Some(handler) = self.0.lock().take()
            && let Err(error) = service::spawn("rucx-gmem-exit", move || handler(rank, status))
        {
            rucx_ucs::error!("{}", Error::os("start the exit handler's thread", error));
        }
        Ok(())
    }
}
