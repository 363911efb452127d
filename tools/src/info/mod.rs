//! `rucx info`: what this build can do on this machine. It takes the flags of `ucx_info`.

mod domains;
mod endpoint;
mod facts;
mod host;
mod objects;
mod settings;

use std::fmt::Display;
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use rucx_ucp::settings::RNDV_THRESH;
use rucx_ucp::{Context, MemoryType};
use rucx_ucs::config::{Config, Size, Value};
use rucx_ucs::{Error, Result, Status};
use serde::Serialize;

use self::domains::Domains;
use self::endpoint::{Features, Placement, Protocols};
use self::objects::Devices;
use self::settings::{Settings, Style};
use crate::{chart, output};

/// Changes when a field of the JSON goes or changes its meaning.
const JSON_FORMAT: u32 = 2;

/// Show the version, transports, settings and protocol choices
///
/// With no options, shows the version and the transports.
#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Args {
    /// The version
    #[arg(short = 'v')]
    version: bool,

    /// Memory domains and transports, and why any is unavailable
    #[arg(short = 'd')]
    domains: bool,

    /// Only this transport's, by name or alias
    #[arg(short = 't', value_name = "NAME")]
    transport: Option<String>,

    /// The settings in force, and the variables that have no effect
    #[arg(short = 'c')]
    settings: bool,

    /// The protocol of each operation at each size, its cost, and why the others lost
    #[arg(short = 'e')]
    endpoint: bool,

    /// A context's domains and resources
    #[arg(short = 'p')]
    context: bool,

    /// A worker's name and address length
    #[arg(short = 'w')]
    worker: bool,

    /// What allocating so much memory gives: host, cuda or cuda-managed
    #[arg(short = 'm', value_name = "SIZE[,TYPE]", value_parser = memory)]
    memory: Option<(Size, MemoryType)>,

    /// The build's configuration
    #[arg(short = 'b')]
    build: bool,

    /// The sizes of the main types
    #[arg(short = 'y')]
    type_sizes: bool,

    /// The system and its limits
    #[arg(short = 's')]
    system: bool,

    /// NUMA nodes, and the devices on them
    #[arg(short = 'T')]
    topology: bool,

    /// Measure the speed of copying memory
    #[arg(short = 'M')]
    copy_bandwidth: bool,

    /// Print one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    style: Style,

    #[command(flatten)]
    peer: Peer,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Protocol choices")]
struct Peer {
    /// Where the peer is
    #[arg(short = 'P', value_name = "PLACE", default_value = "intra")]
    placement: Placement,

    /// Only these operations: t tagged, m active messages, s streams, r put and get, a atomics
    #[arg(short = 'u', value_name = "LETTERS")]
    features: Option<Features>,

    /// Only these devices
    #[arg(short = 'D', value_name = "KIND", default_value = "all")]
    devices: Devices,

    /// Connect through a listener on this address of this host
    #[arg(short = 'A', value_name = "IP")]
    listener: Option<IpAddr>,

    /// Also draw the cost curves and their crossings
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,

    /// Accepted for ucx_info's sake: -A shows its own family
    #[arg(short = '6')]
    ipv6: bool,

    /// Accepted for ucx_info's sake: the number of endpoints changes no choice
    #[arg(short = 'n', short_alias = 'N', value_name = "COUNT")]
    endpoints: Option<u64>,

    /// Be the peer.
    #[arg(long, hide = true)]
    partner: bool,
}

impl Peer {
    /// A context that treats a peer on this host as one in the place asked for.
    fn context(&self, mut config: Config) -> Result<Context> {
        match (self.placement, self.devices) {
            (Placement::Inter, Devices::All | Devices::Net) => {
                config.set("RNDV_THRESH", &config.get(&RNDV_THRESH).inter.print())?;
                objects::open(config, Devices::Net)
            }
            (Placement::Inter, _) => Err(Status::Unreachable.because("-P inter needs -D all or -D net")),
            (_, devices) => objects::open(config, devices),
        }
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut report = Report { json: args.json.then(serde_json::Map::new), is_empty: true };
    // These work whatever the settings say.
    for (wanted, name, facts) in [
        (args.version, "version", host::version as fn() -> _),
        (args.type_sizes, "type_sizes", host::type_sizes),
        (args.system, "system", host::system),
        (args.topology, "topology", host::topology),
        (args.copy_bandwidth, "copy_bandwidth", host::copy_bandwidth),
    ] {
        if wanted {
            report.add(name, facts())?;
        }
    }
    if args.build {
        report.add_as("build", &host::build(), host::build().defines())?;
    }

    let config = crate::settings::read;
    if args.domains || args.transport.is_some() {
        report.add("domains", Domains::query(&config()?, args.transport.as_deref())?)?;
    }
    if args.settings || args.style.is_given() {
        report.add("settings", Settings::of(&config()?, &args.style))?;
    }
    let context = || objects::open(config()?, args.peer.devices);
    if args.peer.partner {
        return endpoint::be_peer(&context()?).map(|()| ExitCode::SUCCESS);
    }
    if args.context {
        report.add("context", objects::context(&context()?))?;
    }
    if args.worker {
        report.add("worker", objects::worker(&context()?)?)?;
    }
    if let Some((size, kind)) = args.memory {
        report.add("memory", objects::memory(&context()?, size, kind)?)?;
    }
    if args.endpoint || args.peer.svg.is_some() {
        let protocols = Protocols::query(&args.peer.context(config()?)?, &args.peer)?;
        if let Some(path) = &args.peer.svg {
            chart::save(path, &protocols.panels())?;
        }
        report.add("endpoint", protocols)?;
    }

    if report.is_empty {
        report.add("version", host::version())?;
        report.add("domains", Domains::query(&config()?, None)?)?;
    }
    if let Some(mut sections) = report.json {
        sections.insert("format".to_owned(), JSON_FORMAT.into());
        output::json(&sections)?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Prints each section as it comes, or gathers them as JSON.
struct Report {
    json: Option<serde_json::Map<String, serde_json::Value>>,
    is_empty: bool,
}

impl Report {
    fn add(&mut self, name: &str, section: impl Serialize + Display) -> Result<()> {
        self.add_as(name, &section, &section)
    }

    fn add_as(&mut self, name: &str, data: &impl Serialize, text: impl Display) -> Result<()> {
        self.is_empty = false;
        let Some(sections) = &mut self.json else { return output::print(text) };
        let data = serde_json::to_value(data).map_err(|error| Error::os("write JSON", error))?;
        sections.insert(name.to_owned(), data);
        Ok(())
    }
}

fn memory(text: &str) -> Result<(Size, MemoryType)> {
    let (size, kind) = text.split_once(',').unwrap_or((text, "host"));
    let size = Size::parse(size.trim())
        .ok_or_else(|| Status::InvalidParam.because("expected a size such as 512, 8K or 1.5M"))?;
    Ok((size, kind.trim().parse()?))
}
