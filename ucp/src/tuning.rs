//! The settings that steer the protocols.

use std::time::Duration;

use rucx_ucs::config::{AnySetting, Auto, ByLocality, Config, PortRange, Setting, Size, keywords};
use rucx_ucs::cost::Seconds;

keywords! {
    /// Who moves the bytes of a rendezvous.
    pub enum Scheme {
        /// Whatever the cost model finds quickest.
        Auto = "auto",
        /// The receiver.
        Get = "get" | "get_zcopy" | "get_ppln" | "rkey_ptr",
        /// The sender.
        Put = "put" | "put_zcopy" | "put_ppln",
        /// Both at once.
        Both = "both",
        /// Messages carry them.
        Pipeline = "pipeline" | "am",
    }
}

keywords! {
    /// Who runs the atomics on a region.
    pub enum AtomicMode {
        /// A processor: its owner's, or that of a peer which has mapped it.
        Cpu = "cpu" | "guess",
        /// One RDMA device.
        Device = "device",
    }
}

static ATOMIC_MODE: Setting<AtomicMode> = Setting::new(
    "ATOMIC_MODE",
    "cpu",
    "Who runs the atomics on the regions that this process maps: processors, or its first RDMA device if it has one. \
     A region never mixes the two, so its peers need the same value.",
);
static RMA_RELAXED_ORDER: Setting<bool> = Setting::new(
    "RMA_RELAXED_ORDER",
    "n",
    "Let consecutive puts, or consecutive gets, take effect in any order if they do not overlap and no fence is \
     between them. Two processes on one host can then share the copying of many short ones.",
);
static MAX_RNDV_RAILS: Setting<usize> = Setting::new(
    "MAX_RNDV_RAILS",
    "2",
    "The most RDMA devices that share one large message, put or get, from 1 to 4.",
);
/// The size from which a message waits for its receiver.
pub static RNDV_THRESH: Setting<ByLocality<Auto<Size>>> = Setting::new(
    "RNDV_THRESH",
    "auto",
    "The size from which a message waits for its receiver (rendezvous), in place of the cost model's choice.",
);
static RNDV_SEND_NBR_THRESH: Setting<Size> = Setting::new(
    "RNDV_SEND_NBR_THRESH",
    "256K",
    "The size below which a send with UCP_OP_ATTR_FLAG_FAST_CMPL, such as Open MPI's MPI_Send, does not wait for \
     its receiver. It has no effect once UCX_RNDV_THRESH is given a size.",
);
static RNDV_SCHEME: Setting<Scheme> = Setting::new(
    "RNDV_SCHEME",
    "auto",
    "Who copies in a rendezvous: the receiver (get), the sender (put), both, or messages (pipeline). Where the \
     transports cannot do that, it is the pipeline. Over RDMA, the first three all mean a \
     read by the receiver. With auto, long messages, puts and gets on one host are timed both by direct copies and in \
     messages, and take the quicker way.",
);
static BCOPY_THRESH: Setting<Auto<Size>> = Setting::new(
    "BCOPY_THRESH",
    "auto",
    "The size from which data goes through the transport's buffers, and no longer beside its header.",
);
static ZCOPY_THRESH: Setting<Auto<Size>> = Setting::new(
    "ZCOPY_THRESH",
    "auto",
    "The size from which data is sent straight from the caller's buffer, where the transport can.",
);
static UNEXPECTED_BUDGET: Setting<Size> = Setting::new(
    "UNEXPECTED_BUDGET",
    "128M",
    "The memory that a worker spends on messages that arrive before they are received. Past it, senders wait, \
     unless that would be a deadlock. Left unset, it is at most an eighth of the control group's limit.",
);
static TCP_PORT_RANGE: Setting<PortRange> = Setting::new(
    "TCP_PORT_RANGE",
    "0",
    "The ports on which workers accept peers, one for each worker. 0 leaves the choice to the kernel.",
);
static CONNECT_TIMEOUT: Setting<Seconds> =
    Setting::new("CONNECT_TIMEOUT", "30s", "How long to try a peer's addresses before giving up.");
static LINGER: Setting<Seconds> = Setting::new(
    "LINGER",
    "10s",
    "How long destroying a worker, or exiting, waits for peers to take the data that was sent to them, and how \
     long closing an endpoint waits for a peer that has no room for it.",
);
static STALL_WARNING: Setting<Seconds> = Setting::new(
    "STALL_WARNING",
    "10m",
    "How long an MPI's rank waits for another, with nothing moving, before it logs what it is waiting for.",
);
static PROTO_INFO: Setting<String> = Setting::new(
    "PROTO_INFO",
    "n",
    "Print the protocol tables as peers connect: y, n, or part of an operation's name, such as *tag*.",
);

/// The settings above.
pub static SETTINGS: &[&dyn AnySetting] = &[
    &RNDV_THRESH,
    &RNDV_SEND_NBR_THRESH,
    &RNDV_SCHEME,
    &BCOPY_THRESH,
    &ZCOPY_THRESH,
    &MAX_RNDV_RAILS,
    &ATOMIC_MODE,
    &RMA_RELAXED_ORDER,
    &UNEXPECTED_BUDGET,
    &TCP_PORT_RANGE,
    &CONNECT_TIMEOUT,
    &LINGER,
    &STALL_WARNING,
    &PROTO_INFO,
];

/// Their values, read once for a context.
pub(crate) struct Tuning {
    pub rendezvous_from: ByLocality<Auto<Size>>,
    pub buffered_below: usize,
    pub scheme: Scheme,
    pub copy_from: Auto<Size>,
    pub zero_copy_from: Auto<Size>,
    pub max_rails: usize,
    pub atomics: AtomicMode,
    pub is_order_relaxed: bool,
    pub budget: usize,
    pub is_budget_chosen: bool,
    pub ports: PortRange,
    pub connect_timeout: Duration,
    pub linger: Duration,
    pub stall_warning: Duration,
    /// Tables whose title contains this are printed.
    pub printed_tables: Option<String>,
}

impl Tuning {
    pub fn new(config: &Config) -> Tuning {
        use rucx_ucs::config::{Ternary, Value};
        let wanted = config.get(&PROTO_INFO).to_ascii_lowercase();
        Tuning {
            rendezvous_from: config.get(&RNDV_THRESH),
            buffered_below: match config.get(&RNDV_THRESH).print().as_str() {
                "auto" => config.get(&RNDV_SEND_NBR_THRESH).bytes().min(1 << 60) as usize,
                _ => 0,
            },
            scheme: config.get(&RNDV_SCHEME),
            copy_from: config.get(&BCOPY_THRESH),
            zero_copy_from: config.get(&ZCOPY_THRESH),
            max_rails: config.get(&MAX_RNDV_RAILS),
            atomics: config.get(&ATOMIC_MODE),
            is_order_relaxed: config.get(&RMA_RELAXED_ORDER),
            budget: config.get(&UNEXPECTED_BUDGET).bytes().min(1 << 60) as usize,
            is_budget_chosen: config.is_set(&UNEXPECTED_BUDGET),
            ports: config.get(&TCP_PORT_RANGE),
            connect_timeout: config.get(&CONNECT_TIMEOUT).duration(),
            linger: config.get(&LINGER).duration(),
            stall_warning: config.get(&STALL_WARNING).duration(),
            printed_tables: match Ternary::parse(&wanted) {
                Some(Ternary::No | Ternary::Try) => None,
                Some(Ternary::Yes) => Some(String::new()),
                None if wanted == "used" => Some(String::new()),
                None => Some(wanted.trim_matches('*').to_owned()),
            },
        }
    }

    /// Whether a setting says that a message of `len` bytes does not wait for its receiver, at least for some peers.
    pub fn keeps_eager(&self, len: usize, is_buffered: bool) -> bool {
        let ByLocality { intra, inter } = self.rendezvous_from;
        is_buffered && len < self.buffered_below
            || [intra, inter].into_iter().filter_map(Auto::given).any(|size| (len as u64) < size.bytes())
    }
}
