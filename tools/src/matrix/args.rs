//! The command line of `rucx matrix`, which includes that of `fi_ubertest`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;
use std::time::Duration;

use rucx_ucp::MemoryType;

/// Run the tests that one of libfabric's ubertest files describes
///
/// With a file, starts both ends on this host. Between hosts, run `rucx matrix` on one and
/// `rucx matrix -u FILE HOST` on the other.
#[derive(clap::Args)]
pub struct Args {
    /// Where the server runs
    #[arg(value_hint = clap::ValueHint::Hostname, requires = "file")]
    pub host: Option<String>,

    /// The test file. Without one, be the server
    #[arg(short = 'u', value_name = "FILE")]
    pub file: Option<PathBuf>,

    /// Print the cases, and run none
    #[arg(long, requires = "file", conflicts_with_all = ["json", "junit"])]
    pub list: bool,

    /// The first case to run
    #[arg(short = 'y', value_name = "NUMBER", requires = "file", value_parser = clap::value_parser!(u64).range(1..))]
    pub first: Option<u64>,

    /// The last case to run
    #[arg(short = 'z', value_name = "NUMBER", requires = "file", value_parser = clap::value_parser!(u64).range(1..))]
    pub last: Option<u64>,

    /// The transports, as in UCX_TLS, whatever prov_name says
    #[arg(long, value_name = "LIST", requires = "file")]
    pub tls: Option<String>,

    /// Run every case as if it had FT_FLAG_QUICKTEST
    #[arg(long, requires = "file")]
    pub quick: bool,

    /// How long a completion may take
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = seconds)]
    pub timeout: Duration,

    /// Write the results as JSON
    #[arg(long, value_name = "FILE", requires = "file")]
    pub json: Option<PathBuf>,

    /// Write the results as JUnit XML
    #[arg(long, value_name = "FILE", requires = "file")]
    pub junit: Option<PathBuf>,

    /// Run each case in new processes
    #[arg(short = 'f')]
    pub forks: bool,

    /// The server exits after one client
    #[arg(short = 'x')]
    pub serves_once: bool,

    /// The server's port
    #[arg(short = 'q', value_name = "PORT", default_value_t = 2710)]
    pub control_port: u16,

    /// The network devices, as in UCX_NET_DEVICES
    #[arg(short = 'd', value_name = "DEVICE")]
    pub devices: Option<String>,

    /// This side's address [default: all]
    #[arg(short = 's', value_name = "ADDRESS")]
    pub source: Option<IpAddr>,

    /// The port at which the server's end takes FI_EP_MSG connections [default: 9228, or any with no host]
    #[arg(short = 'B', value_name = "PORT")]
    pub source_port: Option<u16>,

    /// The port that the client's end calls for them [default: that one]
    #[arg(short = 'P', value_name = "PORT")]
    pub destination_port: Option<u16>,

    /// The address format; only fi_sockaddr_in6, for IPv6, makes a difference
    #[arg(short = 'F', value_name = "FORMAT", ignore_case = true, hide_possible_values = true, value_parser = FORMATS)]
    address_format: Option<String>,

    /// Keep buffers and regions in a GPU's memory: cuda or cuda-managed. With another kind, every case is skipped
    #[arg(short = 'D', value_name = "KIND")]
    pub device_memory: Option<String>,

    #[command(flatten)]
    inert: Inert,

    /// Be one end of the cases that the parent process orders.
    #[arg(long, hide = true)]
    pub end: bool,
}

const FORMATS: [&str; 6] =
    ["fi_sockaddr_in", "fi_sockaddr_in6", "fi_sockaddr", "fi_sockaddr_ib", "fi_addr_str", "fi_addr_efa"];

#[derive(clap::Args)]
#[command(next_help_heading = "Accepted from fi_ubertest, without effect")]
struct Inert {
    /// The index of the memory's device
    #[arg(short = 'i', value_name = "INDEX")]
    device_index: Option<u32>,

    /// Support for device memory
    #[arg(short = 'H')]
    device_support: bool,

    /// Registration by dmabuf
    #[arg(short = 'R')]
    dmabuf: bool,
}

impl Args {
    pub fn is_ipv6(&self) -> bool {
        self.address_format.as_ref().is_some_and(|format| format.eq_ignore_ascii_case("fi_sockaddr_in6"))
    }

    /// What `-D` asks for.
    pub fn memory(&self) -> rucx_ucs::Result<MemoryType> {
        self.device_memory.as_deref().map_or(Ok(MemoryType::Host), str::parse)
    }

    /// `-s`, or else one of these by the address format.
    pub fn source_or(&self, v4: Ipv4Addr, v6: Ipv6Addr) -> IpAddr {
        self.source.unwrap_or(if self.is_ipv6() { v6.into() } else { v4.into() })
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.1..=3600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected from 0.1 to 3600 seconds")
}
