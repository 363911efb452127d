//! The command line of `rucx perf`, which includes that of `ucx_perftest`.

use std::net::IpAddr;
use std::path::PathBuf;

use rucx_ucp::MemoryType;
use rucx_ucs::config::{Size, Value};

use super::plan::{Layout, MOST_PIECES, Method, Plan, Test};

/// Measure latency, message rate and bandwidth
///
/// With no arguments, starts a second process and measures tagged messages of every size between the two.
/// Between hosts, run `rucx perf --server` on one and `rucx perf HOST` on the other. With -t, runs one of
/// ucx_perftest's UCP tests.
#[derive(Clone, clap::Args)]
#[command(args_override_self = true)]
pub struct Args {
    /// Where `rucx perf --server` runs
    #[arg(value_hint = clap::ValueHint::Hostname, conflicts_with_all = ["server", "loopback"])]
    pub host: Option<String>,

    /// Wait for one client, which chooses the tests
    #[arg(long, conflicts_with = "loopback")]
    pub server: bool,

    /// The address that the server listens on [default: all]
    #[arg(long, value_name = "ADDRESS")]
    pub bind: Option<IpAddr>,

    /// The server's port
    #[arg(short, long, default_value_t = 13337)]
    pub port: u16,

    /// Reach the server over IPv6
    #[arg(short = '6')]
    pub ipv6: bool,

    /// Send to the same worker, with no second process
    #[arg(short = 'l')]
    pub loopback: bool,

    /// Run one test, in place of the table of sizes
    #[arg(short, long, ignore_case = true)]
    pub test: Option<Test>,

    /// Sizes for the table; with -t, the pieces of one message, SIZE:COUNT for several alike
    /// [default: 8 with -t, else 8 to 16M]
    #[arg(short = 's', value_name = "SIZE,...", value_parser = sizes)]
    pub sizes: Option<Sizes>,

    /// Iterations [default: 1000000 with -t, else about 0.1 s of them]
    #[arg(short = 'n', value_name = "COUNT", value_parser = clap::value_parser!(u64).range(1..1 << 60))]
    pub iterations: Option<u64>,

    /// Warm-up iterations, cut short after 0.1 s
    #[arg(short = 'w', value_name = "COUNT", default_value_t = 10_000)]
    pub warm_up: u64,

    /// Unfinished operations to allow [default: 32 for most bandwidth tests, else 1]
    #[arg(short = 'O', value_name = "COUNT")]
    window: Option<usize>,

    /// Data layout, contig or iov: SEND[,RECEIVE] [default: contig]
    #[arg(short = 'D', value_name = "LAYOUT", value_parser = layouts)]
    layouts: Option<(Layout, Layout)>,

    /// Memory type, host, cuda or cuda-managed: SEND[,RECEIVE] [default: host]
    #[arg(short = 'm', value_name = "TYPE", value_parser = memory_types)]
    memory: Option<(MemoryType, MemoryType)>,

    /// CPUs for the threads, in order. A second process that this one starts takes those that follow
    #[arg(short = 'c', value_name = "CPU,...", value_delimiter = ',', action = clap::ArgAction::Set)]
    pub cpus: Vec<usize>,

    /// Run each line of FILE: a name, then options. Several files multiply
    #[arg(short = 'b', value_name = "FILE")]
    pub batches: Vec<PathBuf>,

    #[command(flatten)]
    pub method: Method,

    #[command(flatten)]
    pub format: Format,

    #[command(flatten)]
    inert: Inert,

    /// Be the second process.
    #[arg(long, hide = true)]
    pub partner: bool,

    /// With no host and no -l, be the server.
    #[arg(long, hide = true)]
    pub as_ucx_perftest: bool,
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Output")]
pub struct Format {
    /// The percentile of the times to show
    #[arg(short = 'R', value_name = "RANK", default_value = "50", value_parser = percentile)]
    pub percentile: f64,

    /// Print only the final figures of a test
    #[arg(short = 'f')]
    pub final_only: bool,

    /// Print CSV
    #[arg(short = 'v', long, conflicts_with = "json")]
    pub csv: bool,

    /// Print JSON
    #[arg(long)]
    pub json: bool,

    /// Also draw the table of sizes
    #[arg(long, value_name = "FILE", conflicts_with_all = ["test", "batches", "server"])]
    pub svg: Option<PathBuf>,

    /// Group digits in thousands
    #[arg(short = 'N')]
    pub grouped: bool,

    /// Also show the protocol and transports that a test used
    #[arg(short = 'X')]
    pub extra: bool,

    /// Fail without a message
    #[arg(short = 'q')]
    pub quiet: bool,
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Accepted from ucx_perftest, without effect")]
struct Inert {
    /// Distance between pieces: each is a separate allocation
    #[arg(short = 'i', value_name = "BYTES")]
    stride: Option<usize>,

    /// Error handling: always on
    #[arg(short = 'e')]
    error_handling: bool,

    /// Wake-up: always available
    #[arg(short = 'I')]
    wake_up: bool,

    /// Non-blocking registration: left to the library
    #[arg(short = 'B')]
    non_blocking: bool,

    /// Registration beforehand: left to the library
    #[arg(short = 'z')]
    registered: bool,
}

#[derive(Clone)]
pub struct Sizes(pub Vec<usize>);

impl Args {
    pub fn plan(&self, test: Test, pieces: &[usize]) -> Plan {
        let (send_layout, receive_layout) = self.layouts.unwrap_or((Layout::Contig, Layout::Contig));
        let (send_memory, receive_memory) = self.memory.unwrap_or_default();
        Plan {
            test,
            pieces: pieces.to_vec(),
            window: self.window.filter(|&window| window > 0).unwrap_or(test.usual_window()),
            send_layout,
            receive_layout,
            send_memory,
            receive_memory,
            method: self.method.clone(),
        }
    }
}

fn sizes(list: &str) -> Result<Sizes, String> {
    let mut sizes = Vec::new();
    for item in list.split(',') {
        let (size, count) = item.split_once(':').unwrap_or((item, "1"));
        let size = Size::parse(size.trim()).ok_or("expected sizes such as 512, 8K or 1.5M")?;
        let room = MOST_PIECES - sizes.len();
        let count = count.trim().parse().ok().filter(|count| (1..=room).contains(count));
        let count = count.ok_or(format!("expected from 1 to {MOST_PIECES} sizes in all"))?;
        sizes.extend(std::iter::repeat_n(size.bytes() as usize, count));
    }
    Ok(Sizes(sizes))
}

fn layouts(text: &str) -> Result<(Layout, Layout), String> {
    let layout =
        |name: &str| clap::ValueEnum::from_str(name.trim(), true).map_err(|_| "expected contig or iov");
    let (send, receive) = text.split_once(',').unwrap_or((text, "contig"));
    Ok((layout(send)?, layout(receive)?))
}

fn memory_types(text: &str) -> rucx_ucs::Result<(MemoryType, MemoryType)> {
    let (send, receive) = text.split_once(',').unwrap_or((text, text));
    Ok((send.trim().parse()?, receive.trim().parse()?))
}

fn percentile(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|rank| (0.0..=100.0).contains(rank)).ok_or("expected a number from 0 to 100")
}
