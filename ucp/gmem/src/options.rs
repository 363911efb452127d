//! How a process joins a group.

use std::fmt;
use std::time::Duration;

use crate::{Config, Rank, Result, Secret, Status, launcher, limits};

/// Where the ranks meet, and who this one is. [`Group::connect`](crate::Group::connect) takes it.
#[derive(Clone)]
#[must_use]
pub struct Options {
    pub(crate) url: String,
    pub(crate) secret: Secret,
    pub(crate) timeout: Duration,
    pub(crate) may_serve: bool,
    pub(crate) config: Option<Config>,
    size: Option<usize>,
    rank: Option<Rank>,
    ignores_launcher: bool,
}

impl Options {
    /// The timeout unless another is given.
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);

    /// Meets at `tcp://host:port` or `tcp://[ipv6]:port`.
    ///
    /// The rank is the launcher's, or with no launcher the lowest that is free. Rank 0 serves the store; where
    /// the store gives the ranks, the first process on the URL's host does.
    pub fn new(url: impl Into<String>) -> Options {
        Options {
            url: url.into(),
            secret: Secret::default(),
            timeout: Options::DEFAULT_TIMEOUT,
            may_serve: true,
            config: None,
            size: None,
            rank: None,
            ignores_launcher: false,
        }
    }

    /// The number of ranks, if not the launcher's. Not all of them need ever come.
    pub fn size(self, size: usize) -> Options {
        Options { size: Some(size), ..self }
    }

    /// This process's rank. It wins over the launcher's and the store's.
    pub fn rank(self, rank: Rank) -> Options {
        Options { rank: Some(rank), ..self }
    }

    /// Takes the lowest free rank from the store, even under a launcher.
    pub fn rank_from_store(self) -> Options {
        Options { ignores_launcher: true, ..self }
    }

    /// Admits only those who have the same secret. A store beyond loopback needs one, here or in `RUCX_GMEM_SECRET`.
    pub fn secret(self, secret: Secret) -> Options {
        Options { secret, ..self }
    }

    /// How long to wait for the store, for the others in a collective, and for a copy that has stopped moving.
    pub fn timeout(self, timeout: Duration) -> Options {
        Options { timeout, ..self }
    }

    /// Leaves the store to a [`Server`](crate::Server).
    pub fn standalone_store(self) -> Options {
        Options { may_serve: false, ..self }
    }

    /// The settings of the transports, in place of the `UCX_*` variables.
    pub fn config(self, config: Config) -> Options {
        Options { config: Some(config), ..self }
    }

    /// The rank, unless the store is to choose it, and the size.
    pub(crate) fn place(&self) -> Result<(Option<Rank>, usize)> {
        let is_settled = self.size.is_some() && (self.rank.is_some() || self.ignores_launcher);
        let (rank, size) = if is_settled { None } else { launcher::place()? }.unzip();
        let unknown =
            || Status::InvalidParam.because("neither the caller nor a launcher gave the number of ranks");
        let size = self.size.or(size.flatten()).ok_or_else(unknown)?;
        let rank = self.rank.or(rank.filter(|_| !self.ignores_launcher));
        limits::check_place(rank, size).map(|()| (rank, size))
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Options { url, rank, size, .. } = self;
        f.debug_struct("Options")
            .field("url", url)
            .field("rank", rank)
            .field("size", size)
            .finish_non_exhaustive()
    }
}
