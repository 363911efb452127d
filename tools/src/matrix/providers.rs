//! The transports that stand in for each of libfabric's providers.

use rucx_ucp::{Config, Context};
use rucx_ucs::Result;
use rucx_ucs::config::{NameList, Value};

use super::verdict::{Step, Verdict};

/// Providers, and their transports as in `UCX_TLS`. `None` leaves the choice to that setting.
const NEAREST: [(&[&str], Option<&str>); 5] = [
    (&["shm", "sm2"], Some("sm")),
    (&["tcp", "sockets", "net", "udp", "usnic"], Some("tcp")),
    (&["verbs", "efa", "psm2", "psm3", "opx", "cxi"], Some("verbs")),
    (&["self"], Some("self")),
    (&["ucx", "lnx", "lpp", "rucx"], None),
];

pub struct Providers {
    /// What `--tls` says.
    forced: Option<String>,
    usual: String,
    uses_gpus: bool,
}

impl Providers {
    /// Transports that were asked for by name must exist here.
    pub fn new(mut config: Config, forced: Option<&str>, devices: Option<&str>) -> Result<Providers> {
        let usual = config.get(&rucx_uct::TLS).print();
        devices
            .map_or(Ok(()), |devices| config.set("NET_DEVICES", devices))
            .map_err(|error| error.context("-d"))?;
        if let Some(list) = forced {
            let opened = config.set("TLS", list).and_then(|()| Context::with_config(config));
            opened.map_err(|error| error.context("--tls"))?;
        }
        Ok(Providers { forced: forced.map(str::to_owned), usual, uses_gpus: false })
    }

    pub fn with_gpus(self, uses_gpus: bool) -> Providers {
        Providers { uses_gpus, ..self }
    }

    pub fn transports(&self, prov_name: Option<&str>) -> Step<&str> {
        let (None, Some(name)) = (&self.forced, prov_name) else {
            return Ok(self.forced.as_ref().unwrap_or(&self.usual));
        };
        // In `verbs;ofi_rxm` the second is a layer over the first, and may stand alone.
        let Some(core) = name.split(';').find(|part| !part.to_ascii_lowercase().starts_with("ofi_")) else {
            return Ok(&self.usual);
        };
        match NEAREST.iter().find(|(names, _)| names.iter().any(|known| known.eq_ignore_ascii_case(core))) {
            Some((_, Some("sm"))) if self.uses_gpus => Ok("sm,cuda"),
            Some((_, transports)) => Ok(transports.unwrap_or(&self.usual)),
            None => Err(Verdict::NoTransport
                .because(format!("no transport stands in for {name}; choose one with --tls"))),
        }
    }
}

/// Whether these transports reach only the worker itself.
pub fn is_only_self(transports: &str) -> bool {
    NameList::parse(transports)
        .is_some_and(|list| !list.allows_others() && list.names().all(|name| name == "self"))
}
