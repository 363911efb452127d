//! The `verbs` component: reliable connections over InfiniBand and RoCE, with a domain for each device.

#[cfg_attr(not(feature = "verbs"), allow(dead_code))]
mod settings;

#[cfg(feature = "verbs")]
mod address;
#[cfg(feature = "verbs")]
mod connection;
#[cfg(feature = "verbs")]
mod device;
#[cfg(feature = "verbs")]
mod domain;
#[cfg(feature = "verbs")]
mod events;
#[cfg(feature = "verbs")]
mod iface;
#[cfg(feature = "verbs")]
mod inbox;
#[cfg(feature = "verbs")]
mod library;
#[cfg(feature = "verbs")]
mod manager;
#[cfg(feature = "verbs")]
mod outbox;
#[cfg(feature = "verbs")]
mod port;
#[cfg(feature = "verbs")]
mod queues;
#[cfg(feature = "verbs")]
mod refusal;
#[cfg(feature = "verbs")]
mod tally;

use std::sync::Arc;

use rucx_ucs::Result;
use rucx_ucs::config::{AnySetting, Config};

use crate::{Component, MemoryDomain};

pub(crate) struct Verbs;

impl Component for Verbs {
    fn name(&self) -> &'static str {
        "verbs"
    }

    fn aliases(&self) -> &'static [&'static str] {
        &["rc", "rc_v", "rc_verbs", "rc_x", "rc_mlx5", "ib"]
    }

    fn variants(&self) -> &'static [&'static [&'static str]] {
        &[&["rc_v", "rc_verbs"], &["rc_x", "rc_mlx5"]]
    }

    fn settings(&self) -> &'static [&'static dyn AnySetting] {
        &settings::ALL
    }

    #[cfg(feature = "verbs")]
    fn open(&self, config: &Config) -> Result<Vec<Arc<dyn MemoryDomain>>> {
        domain::open_all(config)
    }

    #[cfg(not(feature = "verbs"))]
    fn open(&self, _: &Config) -> Result<Vec<Arc<dyn MemoryDomain>>> {
        Err(rucx_ucs::Status::Unsupported.because(
            "not in this build; install the headers of libibverbs and librdmacm, and run make again",
        ))
    }
}
