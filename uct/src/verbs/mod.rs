//! The `verbs` component: reliable connections over InfiniBand and RoCE, with a domain for each device.

mod abi;
mod adapter;
mod address;
mod bypass;
mod connection;
mod connector;
mod context;
mod counters;
mod detour;
mod device;
mod domain;
mod draining;
mod events;
mod fate;
mod forks;
mod gpu_direct;
mod iface;
mod keys;
mod library;
mod liveness;
mod locality;
mod manager;
mod packets;
mod pairs;
mod port;
mod probe;
mod queues;
mod receive_queue;
mod record;
mod recovery;
mod rehearsal;
mod replay;
mod request;
mod send_queue;
mod settings;
mod shortage;
mod stall;
mod stream;
mod topology;
mod traffic;
mod usage;
mod wireup;

use std::sync::{Arc, LazyLock};

use rucx_ucs::Result;
use rucx_ucs::config::{AnySetting, Config};

pub(crate) use self::keys::Copier;
use crate::api::{Component, MemoryDomain};

pub(crate) struct Verbs(pub Copier);

impl Component for Verbs {
    fn name(&self) -> &'static str {
        "verbs"
    }

    fn aliases(&self) -> &'static [&'static str] {
        &["ib", "rc", "rc_v", "rc_verbs", "rc_x", "rc_mlx5"]
    }

    fn substitutes(&self) -> &'static [&'static str] {
        &["dc", "dc_x", "dc_mlx5", "ud", "ud_v", "ud_verbs", "ud_x", "ud_mlx5"]
    }

    fn variants(&self) -> &'static [&'static [&'static str]] {
        &[&["rc_v", "rc_verbs"], &["rc_x", "rc_mlx5"]]
    }

    fn settings(&self) -> &'static [&'static dyn AnySetting] {
        static ALL: LazyLock<Vec<&dyn AnySetting>> =
            LazyLock::new(|| [&settings::ALL[..], &[&gpu_direct::ENABLE]].concat());
        &ALL
    }

    fn open(&self, config: &Config) -> Result<Vec<Arc<dyn MemoryDomain>>> {
        domain::open_all(config, self.0)
    }
}
