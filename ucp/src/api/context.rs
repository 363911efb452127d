//! The transports and memory domains that a program has opened.

use std::fmt;
use std::sync::Arc;

use rucx_ucs::Result;
use rucx_ucs::config::Config;

use crate::raw::{self, Resource};
use crate::settings;

/// The opened transports, from which [`Worker`](crate::Worker)s and [`Region`](crate::Region)s are made.
///
/// Clones share one context, on any thread.
///
/// ```
/// let mut config = rucx_ucp::settings::read(None)?;
/// config.set("TLS", "self")?;
/// let context = rucx_ucp::Context::with_config(config)?;
/// assert!(context.resources().iter().all(|resource| resource.transport == "self"));
/// # Ok::<(), rucx_ucp::Error>(())
/// ```
#[derive(Clone)]
pub struct Context {
    pub(super) raw: raw::Context,
}

impl Context {
    /// Opens the transports that the `UCX_*` variables and `ucx.conf` allow: by default, all.
    pub fn new() -> Result<Context> {
        Context::with_config(settings::read(None)?)
    }

    /// Opens the transports that `config` allows.
    pub fn with_config(config: Config) -> Result<Context> {
        Ok(Context { raw: raw::Context::new(config, None)? })
    }

    /// As [`Context::with_config`], under a name that the mounted tree shows.
    pub fn named(name: &str, config: Config) -> Result<Context> {
        Ok(Context { raw: raw::Context::new(config, Some(name))? })
    }

    /// Its name in the mounted tree.
    pub fn name(&self) -> &str {
        self.raw.name()
    }

    /// The settings that it was made with.
    pub fn config(&self) -> &Config {
        self.raw.config()
    }

    /// Each transport and device in use.
    pub fn resources(&self) -> Vec<Resource> {
        self.raw.resources()
    }

    /// The memory domains that [`Resource::domain`] counts in.
    pub fn domains(&self) -> &[Arc<crate::raw::Domain>] {
        self.raw.domains()
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Context").field(&self.name()).finish()
    }
}
