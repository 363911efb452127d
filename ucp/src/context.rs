//! What a process's workers share: settings, memory and protocol tables.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use rucx_ucs::config::Config;
use rucx_ucs::tree::{self, Dir, Published, Source, escape};
use rucx_ucs::{Result, Status, barrier, log, service};
use rucx_uct::{Domain, Network, Reach, TLS};

use crate::memory::Memory;
use crate::proto::Protocols;
use crate::select::Selector;
use crate::tuning::Tuning;

pub(crate) struct Shared {
    pub name: String,
    pub config: Config,
    pub memory: Arc<Memory>,
    pub selector: Arc<Selector>,
    /// This host's addresses, if any transport can leave it.
    pub network: Option<Network>,
    /// `ucp/context/<name>/`
    pub published: Published,
}

impl Shared {
    /// Opens the transports that `config` allows. `remind` is as in [`Memory`].
    pub fn new(config: Config, name: Option<&str>, remind: fn()) -> Result<Arc<Shared>> {
        static MADE: AtomicU32 = AtomicU32::new(0);
        log::init(&config);
        barrier::prepare();
        service::pin(&config)?;
        let tuning = Tuning::new(&config);
        let memory = Memory::new(rucx_uct::open_domains(&config), tuning.atomics, remind)?;
        check_transports(&config, &memory)?;
        let leaves_host =
            |domain: &Arc<Domain>| matches!(domain.iface_attr().reach, Reach::Network | Reach::Fabric);
        let network = memory.domains().iter().any(leaves_host).then(|| Network::scan(&config)).transpose()?;
        let name = name
            .map_or_else(|| format!("ucp_context_{}", MADE.fetch_add(1, Ordering::Relaxed)), str::to_owned);
        // The first context also makes the process visible. A program runs just as well if that fails.
        if let Err(error) = tree::serve(&config) {
            rucx_ucs::warn!("rucx doctor and rucx vfs will not see this process: {error}");
        }
        Ok(Arc::new_cyclic(|this: &std::sync::Weak<Shared>| Shared {
            published: tree::publish(&format!("ucp/context/{}", escape(&name)), this.clone()),
            selector: Arc::new(Selector::new(&name, tuning, Protocols::estimate)),
            memory: Arc::new(memory),
            name,
            config,
            network,
        }))
    }
}

impl Source for Shared {
    fn describe(&self, dir: &mut Dir) {
        dir.file("memory_address", format_args!("{self:p}"));
        dir.file_with("config", || tree::config_lines(&self.config));
    }
}

/// Refuses settings that leave none of the transports that they name.
fn check_transports(config: &Config, memory: &Memory) -> Result<()> {
    let (components, allowed) = (rucx_uct::components(), config.get(&TLS));
    let is_wanted =
        |domain: &Arc<Domain>| components.iter().any(|c| c.name() == domain.component() && c.is_in(&allowed));
    if memory.domains().iter().any(is_wanted) {
        return Ok(());
    }
    let reasons: Vec<_> =
        memory.missing_transports().map(|u| format!("{}: {}", u.component, u.reason)).collect();
    let names: Vec<_> = components.iter().filter(|c| c.gpu_role().is_none()).map(|c| c.name()).collect();
    Err(Status::NoDevice.because(format!(
        "no transport is available ({}); set UCX_TLS to all, or to some of {}",
        reasons.join("; "),
        names.join(", ")
    )))
}
