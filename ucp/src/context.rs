//! What a process's workers share: settings, memory domains, regions and protocol tables.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use rucx_ucs::config::Config;
use rucx_ucs::fork::Epoch;
use rucx_ucs::sync::Mutex;
use rucx_ucs::{Error, Result, Status, barrier, identity, log};
use rucx_uct::{Domain, Domains, GpuRole, MemoryType, Network, Reach, TLS, Unavailable};
use serde::{Deserialize, Serialize};

use super::region::Regions;
use super::types::Resource;
use crate::report::ContextReport;
use crate::select::{Lanes, Tables};
use crate::tuning::Tuning;

/// A context, among all that have ever run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct ContextId(#[serde(with = "postcard::fixint::le")] pub u64);

/// The transports and memory of one user of rucx. Clones are the same context.
#[derive(Clone)]
pub struct Context(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub id: ContextId,
    pub name: String,
    pub config: Config,
    pub tuning: Tuning,
    pub domains: Domains,
    /// This host's addresses, if any transport can leave it.
    pub network: Option<Network>,
    pub regions: Regions,
    pub report: ContextReport,
    tables: Mutex<Vec<(Lanes, Arc<Tables>)>>,
    epoch: Epoch,
}

impl Context {
    /// Opens the transports that `config` allows.
    pub fn new(config: Config, name: Option<&str>) -> Result<Context> {
        static MADE: AtomicU32 = AtomicU32::new(0);
        Error::prepare();
        log::init(&config);
        barrier::prepare();
        let domains = rucx_uct::open_domains(&config);
        check_transports(&config, &domains)?;
        let leaves_host =
            |domain: &Arc<Domain>| matches!(domain.iface_attr().reach, Reach::Network | Reach::Fabric);
        let network = domains.open.iter().any(leaves_host).then(|| Network::scan(&config)).transpose()?;
        let id = ContextId(identity::random()?);
        let name = name
            .map_or_else(|| format!("ucp_context_{}", MADE.fetch_add(1, Ordering::Relaxed)), str::to_owned);
        Ok(Context(Arc::new_cyclic(|this| Shared {
            report: ContextReport::publish(this, &name, &config),
            id,
            name,
            tuning: Tuning::new(&config),
            config,
            domains,
            network,
            regions: Regions::default(),
            tables: Mutex::default(),
            epoch: Epoch::now(),
        })))
    }

    /// Its name in logs and in the mounted tree.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The settings that it was made with.
    pub fn config(&self) -> &Config {
        &self.0.config
    }

    /// Its memory domains.
    pub fn domains(&self) -> &[Arc<Domain>] {
        &self.0.domains.open
    }

    /// Each of its transports on each of its devices.
    pub fn resources(&self) -> Vec<Resource> {
        let of = |(index, domain): (usize, &Arc<Domain>)| {
            let transport = domain.component();
            let resource = move |device| Resource { transport: transport.to_owned(), device, domain: index };
            domain.devices().into_iter().map(resource)
        };
        self.domains().iter().enumerate().flat_map(of).collect()
    }

    /// The kinds of memory that its operations take.
    pub fn memory_types(&self) -> &'static [MemoryType] {
        if self.gpu_domain(GpuRole::Copying).is_some() { MemoryType::ALL } else { &[MemoryType::Host] }
    }

    pub(crate) fn gpu_domain(&self, role: GpuRole) -> Option<&Arc<Domain>> {
        self.domains().iter().find(|domain| domain.gpu_role() == Some(role))
    }

    pub(crate) fn check_ours(&self) -> Result<()> {
        if self.0.epoch.is_current() { Ok(()) } else { Err(inherited()) }
    }

    /// The tables for a peer with these lanes.
    pub(crate) fn tables(&self, lanes: Lanes) -> Arc<Tables> {
        let mut known = self.0.tables.lock();
        if let Some((_, tables)) = known.iter().find(|(other, _)| *other == lanes) {
            return tables.clone();
        }
        let tables = Arc::new(Tables::new(&lanes, &self.0.tuning));
        known.push((lanes.clone(), tables.clone()));
        drop(known);
        if let Some(wanted) = &self.0.tuning.printed_tables {
            let printed = tables.all().filter(|table| table.operation.to_string().contains(wanted));
            let text: String = printed.map(|table| table.to_string()).collect();
            log::print(format!("rucx protocols of {} over {}\n{text}", self.name(), lanes.messages.name));
        }
        tables
    }
}

#[cold]
pub(crate) fn inherited() -> Error {
    Status::NotConnected.because("this belongs to the parent process; make a new context after a fork")
}

/// The components that did not open, less those that would only have served GPUs.
pub(crate) fn missing_transports(domains: &Domains) -> impl Iterator<Item = &Unavailable> {
    let is_for_gpus =
        |name| rucx_uct::components().iter().any(|c| c.name() == name && c.gpu_role().is_some());
    domains.unavailable.iter().filter(move |missing| !is_for_gpus(missing.component))
}

/// Refuses settings that leave none of the transports that they name.
fn check_transports(config: &Config, domains: &Domains) -> Result<()> {
    let (components, allowed) = (rucx_uct::components(), config.get(&TLS));
    let is_wanted =
        |domain: &Arc<Domain>| components.iter().any(|c| c.name() == domain.component() && c.is_in(&allowed));
    if domains.open.iter().any(is_wanted) {
        return Ok(());
    }
    let reasons: Vec<_> =
        missing_transports(domains).map(|u| format!("{}: {}", u.component, u.reason)).collect();
    let names: Vec<_> = components.iter().filter(|c| c.gpu_role().is_none()).map(|c| c.name()).collect();
    Err(Status::NoDevice.because(format!(
        "no transport is available ({}); set UCX_TLS to all, or to some of {}",
        reasons.join("; "),
        names.join(", ")
    )))
}
