//! The variables that override what a device says of itself.

use std::time::Duration;

use rucx_ucs::config::{AnySetting, Auto, Config, Setting, Size, Ternary, Value, keywords};
use rucx_ucs::cost::Seconds;

use crate::sys::processor;

/// A whole number, decimal or hexadecimal, that fits the field it is meant for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Within<const LEAST: u32, const MOST: u32>(u32);

fn whole_number(text: &str) -> Option<u64> {
    match text.to_ascii_lowercase().strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        // UCX grows its pools on demand, so there `inf` does not ask for the largest one.
        None => Some(Size::parse(text)?.bytes()).filter(|&number| number != u64::MAX),
    }
}

impl<const LEAST: u32, const MOST: u32> Value for Within<LEAST, MOST> {
    fn parse(text: &str) -> Option<Self> {
        let number = u32::try_from(whole_number(text)?).ok()?;
        (LEAST..=MOST).contains(&number).then_some(Within(number))
    }

    fn print(&self) -> String {
        self.0.to_string()
    }

    fn syntax() -> String {
        format!("a whole number from {LEAST} to {MOST}")
    }
}

/// A size or a count. Scripts for UCX ask for more, or less, than rucx's queues can have, and get the nearest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Clamped<const LEAST: u32, const MOST: u32>(u32);

impl<const LEAST: u32, const MOST: u32> Value for Clamped<LEAST, MOST> {
    fn parse(text: &str) -> Option<Self> {
        Some(Clamped(whole_number(text)?.clamp(LEAST.into(), MOST.into()) as u32))
    }

    fn print(&self) -> String {
        self.0.to_string()
    }

    fn syntax() -> String {
        format!("a whole number, which is brought within {LEAST} to {MOST}")
    }
}

keywords! {
    /// The largest payload of a packet, in the order of `enum ibv_mtu`.
    pub enum Mtu {
        OfPort = "default" | "auto",
        Bytes256 = "256",
        Bytes512 = "512",
        Bytes1024 = "1024",
        Bytes2048 = "2048",
        Bytes4096 = "4096",
    }
}

/// The most credits that fit beside an endpoint's number in a message's immediate data.
pub const MAX_WINDOW: u32 = 0xfff;
pub const MIN_SEGMENT: u32 = 256;
/// The most pieces in one transfer.
pub const MAX_PIECES: usize = 8;

static GID_INDEX: Setting<Auto<Within<0, 255>>> = Setting::new(
    "IB_GID_INDEX",
    "auto",
    "Which of a port's addresses to use. On RoCE, auto prefers version 2 to 1, and IPv4 to IPv6.",
);
static PKEY: Setting<Auto<Within<1, 0xffff>>> = Setting::new(
    "IB_PKEY",
    "auto",
    "The partition to use; auto takes the first of which the port is a full member.",
);
static SERVICE_LEVEL: Setting<Auto<Within<0, 15>>> =
    Setting::new("IB_SL", "auto", "The service level; auto is 0, or what rdma_cm finds.");
static TRAFFIC_CLASS: Setting<Auto<Within<0, 255>>> = Setting::new(
    "IB_TRAFFIC_CLASS",
    "auto",
    "The traffic class, which is the IP type of service on RoCE; auto is what rdma_cm finds, or else on RoCE v2 the \
     port's own or 106, and otherwise 0.",
);
static PATH_MTU: Setting<Mtu> =
    Setting::new("IB_PATH_MTU", "default", "A limit on the packet size, below that of the two ports.");
static SEGMENT: Setting<Clamped<MIN_SEGMENT, { 1 << 20 }>> = Setting::new(
    "IB_SEG_SIZE",
    "8256",
    "The bytes in each of the registered buffers that messages pass through.",
);
static INLINE: Setting<Clamped<0, 4096>> = Setting::new(
    "IB_TX_MIN_INLINE",
    "124",
    "How many bytes to ask the device to take inside a work request. It may grant more or fewer.",
);
/// mlx5 gives each request 192 bytes, and room for the inline bytes or the pieces. With these defaults and
/// [`MAX_PIECES`], that is 320, and a send queue pins 16 KiB.
static SEND_QUEUE: Setting<Clamped<4, 16384>> =
    Setting::new("IB_TX_QUEUE_LEN", "48", "The most work requests under way on one connection.");
static SEND_BUFFERS: Setting<Clamped<4, 65536>> = Setting::new(
    "IB_TX_MAX_BUFS",
    "256",
    "How many send buffers a worker pins for each device that it uses.",
);
static RECEIVE_QUEUE: Setting<Clamped<8, 65536>> = Setting::new(
    "IB_RX_QUEUE_LEN",
    "512",
    "How many receive buffers a worker pins for each device that it uses. All its peers share them.",
);
static COMPLETIONS: Setting<Clamped<4, { 1 << 20 }>> = Setting::new(
    "RC_TX_CQ_LEN",
    "4096",
    "The most work requests under way on all of a worker's connections.",
);
static MODERATION: Setting<Clamped<1, 16384>> =
    Setting::new("RC_TX_CQ_MODERATION", "24", "How many sends share one completion.");
static WINDOW: Setting<Clamped<2, MAX_WINDOW>> =
    Setting::new("RC_FC_WND_SIZE", "64", "How many of the receive buffers one peer may fill.");
static READS: Setting<Auto<Clamped<1, 255>>> =
    Setting::new("RC_MAX_RD_ATOMIC", "auto", "A limit on the reads and atomics under way on one connection.");
/// With the retries, it outlasts a link that is down for 25 s, and gives up after 30.
static TIMEOUT: Setting<Seconds> = Setting::new(
    "RC_TIMEOUT",
    "4s",
    "How long the device waits for an acknowledgement before sending again.",
);
static RETRIES: Setting<Clamped<0, 7>> = Setting::new(
    "RC_RETRY_COUNT",
    "6",
    "How often the device sends again before it gives up a queue pair. Soft-RoCE takes 7 for no limit.",
);
static PROOF_TIMEOUT: Setting<Seconds> = Setting::new(
    "RC_PROOF_TIMEOUT",
    "2s",
    "How long a pair of devices has to carry its first packet before the next pair, or TCP, is tried.",
);
static FAILOVER_TIMEOUT: Setting<Seconds> = Setting::new(
    "RC_FAILOVER_TIMEOUT",
    "2s",
    "How long a rail may stand still, while its peer answers by another way, before its traffic takes that way. With \
     inf, it waits until the device gives up.",
);
static RELAXED_ORDERING: Setting<Ternary> = Setting::new(
    "IB_PCI_RELAXED_ORDERING",
    "auto",
    "Let the bus reorder a device's accesses to the buffers of messages, but not to regions. auto is yes on AMD's \
     processors.",
);
static FORK_INIT: Setting<Ternary> = Setting::new(
    "IB_FORK_INIT",
    "try",
    "Keep registered memory from a forked child, on a kernel that does not copy it. With yes, verbs is not used if \
     that fails.",
);

pub static ALL: [&dyn AnySetting; 20] = [
    &GID_INDEX,
    &PKEY,
    &SERVICE_LEVEL,
    &TRAFFIC_CLASS,
    &PATH_MTU,
    &SEGMENT,
    &INLINE,
    &SEND_QUEUE,
    &SEND_BUFFERS,
    &RECEIVE_QUEUE,
    &COMPLETIONS,
    &MODERATION,
    &WINDOW,
    &READS,
    &TIMEOUT,
    &RETRIES,
    &PROOF_TIMEOUT,
    &FAILOVER_TIMEOUT,
    &RELAXED_ORDERING,
    &FORK_INIT,
];

/// What the settings above ask for. A device lowers the sizes to its own limits.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    pub gid_index: Option<u8>,
    pub pkey: Option<u16>,
    pub service_level: Option<u8>,
    pub traffic_class: Option<u8>,
    pub mtu: Mtu,
    pub segment: usize,
    pub inline: usize,
    pub send_queue: usize,
    pub send_buffers: usize,
    pub receive_queue: usize,
    pub completions: usize,
    pub moderation: usize,
    pub window: u32,
    pub reads: u8,
    pub timeout: Seconds,
    pub retries: u8,
    pub proof_timeout: Seconds,
    pub failover_timeout: Seconds,
    pub relaxes_order: bool,
    pub fork_init: Ternary,
}

impl Tuning {
    pub fn read(config: &Config) -> Tuning {
        Tuning {
            gid_index: config.get(&GID_INDEX).given().map(|index| index.0 as u8),
            pkey: config.get(&PKEY).given().map(|key| key.0 as u16),
            service_level: config.get(&SERVICE_LEVEL).given().map(|level| level.0 as u8),
            traffic_class: config.get(&TRAFFIC_CLASS).given().map(|class| class.0 as u8),
            mtu: config.get(&PATH_MTU),
            segment: config.get(&SEGMENT).0 as usize,
            inline: config.get(&INLINE).0 as usize,
            send_queue: config.get(&SEND_QUEUE).0 as usize,
            send_buffers: config.get(&SEND_BUFFERS).0 as usize,
            receive_queue: config.get(&RECEIVE_QUEUE).0 as usize,
            completions: config.get(&COMPLETIONS).0 as usize,
            moderation: config.get(&MODERATION).0 as usize,
            window: config.get(&WINDOW).0,
            reads: config.get(&READS).given().map_or(u8::MAX, |reads| reads.0 as u8),
            timeout: config.get(&TIMEOUT),
            retries: config.get(&RETRIES).0 as u8,
            proof_timeout: config.get(&PROOF_TIMEOUT),
            failover_timeout: config.get(&FAILOVER_TIMEOUT),
            relaxes_order: match config.get(&RELAXED_ORDERING) {
                Ternary::Try => processor::is_amd(),
                asked => asked == Ternary::Yes,
            },
            fork_init: config.get(&FORK_INIT),
        }
    }

    /// About how long the device keeps trying.
    pub fn retry_time(&self) -> Duration {
        Seconds(self.timeout.0 * f64::from(self.retries + 1)).duration()
    }

    /// The timeout as the device takes it: n stands for 4.096 us times 2^n, and 0 for none.
    pub fn timeout_code(&self) -> u8 {
        if self.timeout.0.is_infinite() {
            0
        } else {
            (self.timeout.0 / 4.096e-6).log2().round().clamp(1.0, 31.0) as u8
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_read_as_ucx_writes_them_and_refused_beyond_their_fields() {
        let mut config = Config::defaults(&ALL);
        assert_eq!(Tuning::read(&config).timeout_code(), 20);
        for (name, value) in
            [("UCX_IB_PKEY", "0x8001"), ("UCX_IB_SEG_SIZE", "16k"), ("UCX_RC_TIMEOUT", "67ms")]
        {
            config.set(name, value).unwrap();
        }
        let tuning = Tuning::read(&config);
        assert_eq!((tuning.pkey, tuning.segment, tuning.timeout_code()), (Some(0x8001), 16384, 14));
        assert!(config.set("UCX_IB_SL", "16").unwrap_err().to_string().contains("from 0 to 15"));
    }

    #[test]
    fn sizes_that_ucx_takes_are_brought_within_range() {
        let mut config = Config::defaults(&ALL);
        let sizes =
            [("RC_FC_WND_SIZE", "10000"), ("IB_RX_QUEUE_LEN", "131072"), ("RC_TX_CQ_MODERATION", "0")];
        for (name, value) in sizes.into_iter().chain([("IB_TX_MAX_BUFS", "-1"), ("IB_GID_INDEX", "-1")]) {
            config.set(name, value).unwrap();
        }
        let tuning = Tuning::read(&config);
        assert_eq!((tuning.window, tuning.receive_queue, tuning.moderation), (MAX_WINDOW, 65536, 1));
        assert_eq!((tuning.send_buffers, tuning.gid_index), (256, None));
    }
}
