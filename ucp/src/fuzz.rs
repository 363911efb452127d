//! What the fuzz targets call: each feeds any bytes to one parser, and to the code that trusts its result.
//!
//! A checksum would stop nearly every input, so values are tried in a correct container too.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::sync::LazyLock;

use rucx_ucs::config::Config;
use rucx_uct::{Bytes, Header, MAX_IOV, Method};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::raw::*;
use crate::request::Stage;
use crate::settings;
use crate::wire::{ADDRESS, KEY, PackedKey};
use crate::wireup::fuzz::greet_all;

/// A fuzz target.
pub type Target = fn(&[u8]);

/// Each target, by its name in `fuzz/`.
pub const TARGETS: [(&str, Target); 6] = [
    ("addresses", addresses),
    ("frames", frames),
    ("handshakes", handshakes),
    ("keys", keys),
    ("questions", questions),
    ("settings", settings),
];

const ROOM: usize = 4096;
const GUARD: u8 = 0x5a;

fn context(transport: &str) -> Context {
    let mut config = Config::defaults(&settings::schema());
    for (name, value) in [("TLS", transport), ("NET_DEVICES", "lo"), ("LINGER", "0"), ("RNDV_THRESH", "1K")] {
        config.set(name, value).unwrap();
    }
    Context::new(config, None).unwrap()
}

static SHM: LazyLock<Context> = LazyLock::new(|| context("posix"));
static TCP: LazyLock<Context> = LazyLock::new(|| context("tcp"));

fn worker(context: &Context) -> Worker {
    // SAFETY: in this mode any thread may use it.
    unsafe { Worker::new(context, ThreadMode::Multi, Some("fuzzed")) }.unwrap()
}

/// Two connected workers, and memory for their operations, which it outlives.
struct Pair {
    workers: [Worker; 2],
    endpoints: [EndpointId; 2],
    /// A region of the second worker's, between two guards.
    region: Region,
    memory: Vec<u8>,
    buffers: Vec<u8>,
}

impl Pair {
    fn new(context: &Context) -> Pair {
        let workers = [worker(context), worker(context)];
        let connect =
            |from: &Worker, to: &Worker| from.enter().connect(to.address(), Default::default()).unwrap();
        let endpoints = [connect(&workers[0], &workers[1]), connect(&workers[1], &workers[0])];
        while !workers[0].enter().dial(endpoints[0], |_, _| true).unwrap() {
            workers.iter().for_each(|worker| _ = worker.enter().progress());
        }
        let mut memory = vec![GUARD; 3 * ROOM];
        // SAFETY: the pair drops the region before the memory.
        let region =
            unsafe { context.map(Span::of_mut(&mut memory[ROOM..][..ROOM]), Access::all()) }.unwrap();
        Pair { workers, endpoints, region, memory, buffers: vec![0; ROOM] }
    }

    fn buffer(&mut self) -> Data<'static> {
        Data::Bytes(Span::new(self.buffers.as_mut_ptr(), ROOM))
    }

    /// Lets `workers` work until they are idle, and fetches the data that waits for them.
    fn settle(&mut self, workers: std::ops::Range<usize>) {
        let into = Span::new(self.buffers.as_mut_ptr(), ROOM);
        while self.workers[workers.clone()]
            .iter()
            .map(|worker| worker.enter().progress().work())
            .sum::<usize>()
            > 0
        {
            for worker in self.workers.iter().map(Worker::enter) {
                while let Some((event, charge)) = worker.next_event() {
                    worker.discharge(charge);
                    if let Event::Message(ActiveMessage { body: AmBody::Announced(body), .. }) = event {
                        // SAFETY: the buffer outlives the workers.
                        let _ = unsafe { worker.am_fetch(body, Data::Bytes(into), UserData(0)) };
                    }
                }
            }
        }
        let guards = [&self.memory[..ROOM], &self.memory[2 * ROOM..]];
        assert!(guards.iter().all(|guard| *guard == [GUARD; ROOM]), "a peer wrote outside the region");
    }

    /// Starts an operation of each kind at one worker, and gives the ids of those that wait.
    fn start_everything(&mut self, at: usize, key: &RemoteKey, offset: usize) -> Vec<u64> {
        let [a, b, c, d, e, f, g] = [(); 7].map(|()| self.buffer());
        let (worker, ep, user_data) = (self.workers[at].enter(), self.endpoints[at], UserData(0));
        let (there, old) = (key.address().offset(offset), Some(self.buffers.as_mut_ptr()));
        let add = Atomic { op: AtomicOp::Add, width: AtomicWidth::Bits64, operand: 1 };
        // SAFETY: the buffer outlives the workers, and nothing depends on its contents.
        let started = unsafe {
            [
                worker.tag_recv(Tag(1), TagMask::ALL, a, user_data),
                worker.tag_recv(Tag(2), TagMask(3), b, user_data),
                worker.tag_send(ep, Tag(7), c, SendMode::Standard, || Ok(user_data)),
                worker
                    .tag_send(ep, Tag(7), Data::Bytes(Span::EMPTY), SendMode::Synchronous, || Ok(user_data)),
                worker.am_send(ep, AmId(1), b"header", d, AmOptions::default(), || Ok(user_data)),
                worker.stream_recv(ep, e, 8, user_data),
                worker.get(ep, f, there, key, user_data),
                worker.atomic(ep, add, there, key, old, || Ok(user_data)),
                worker.put(ep, g, there, key, || Ok(user_data)),
                worker.flush(None, user_data),
            ]
        };
        let id = |started| if let Ok(Started::Pending(RequestId(id))) = started { Some(id) } else { None };
        started.into_iter().filter_map(id).collect()
    }
}

/// An address that is accepted must survive being passed on.
pub fn addresses(bytes: &[u8]) {
    let wrapped = ADDRESS.wrap(bytes).unwrap_or_default();
    for address in [bytes, &wrapped].into_iter().flat_map(Address::from_bytes) {
        assert_eq!(Address::from_bytes(&address.to_bytes()).unwrap(), address);
        assert!(!format!("{address:?}").contains(['\n', '\x1b']), "a host's name is shown unescaped");
    }
}

/// A forged key, even one that names a real region, must reach nothing outside it.
pub fn keys(bytes: &[u8]) {
    thread_local!(static PAIR: RefCell<Pair> = RefCell::new(Pair::new(&SHM)));
    let _ = RemoteKey::unpack(bytes);
    let Ok(mut forged) = postcard::from_bytes::<PackedKey>(bytes) else { return };
    let allocated = SHM.allocate(ROOM, None, Access::all()).unwrap();
    PAIR.with_borrow_mut(|pair| {
        let (region, offset) =
            (if forged.region.0 & 1 == 0 { &pair.region } else { &allocated }, forged.context.0);
        let real: PackedKey = KEY.open(&region.packed_key()).unwrap();
        (forged.context, forged.region) = (real.context, real.region);
        forged.start = forged.start.wrapping_add(real.start).wrapping_sub(ROOM as u64);
        // The transport's part is the real one, with the input's bits flipped.
        for ((name, part), (real_name, real_part)) in forged.transports.iter_mut().zip(real.transports) {
            part.resize(part.len().max(real_part.len()), 0);
            part.iter_mut().zip(real_part).for_each(|(byte, real)| *byte ^= real);
            *name = real_name;
        }
        let Ok(key) = KEY.close(&forged).and_then(|wrapped| RemoteKey::unpack(&wrapped)) else { return };
        let started = pair.start_everything(0, &key, offset as usize);
        pair.settle(0..2);
        started.into_iter().for_each(|id| drop(pair.workers[0].enter().cancel(RequestId(id))));
        // SAFETY: there is no buffer.
        let discard = |worker: &Entered<'_>| unsafe {
            worker.tag_recv(Tag(7), TagMask::ALL, Data::Bytes(Span::EMPTY), UserData(0))
        };
        let target = pair.workers[1].enter();
        while target.tag_probe(Tag(7), TagMask::ALL, false).is_some() && discard(&target).is_ok() {}
    });
}

/// A connection's first bytes must neither admit its caller nor leave anything behind.
pub fn handshakes(bytes: &[u8]) {
    static LISTENER: LazyLock<(Worker, ListenerId)> = LazyLock::new(|| {
        let worker = worker(&context("sm,tcp"));
        let (listener, _) = worker.enter().listen(([127, 0, 0, 1], 0).into()).unwrap();
        (worker, listener)
    });
    let worker = LISTENER.0.enter();
    let _ = worker.change(|driver| greet_all(&mut driver.wireup, &mut driver.state.cx, LISTENER.1, bytes));
    assert_eq!(
        worker.with_state(|driver| driver.state.cx.conns.len()),
        Some(0),
        "a caller with no lanes to offer became a peer"
    );
    while worker.next_event().is_some() {}
}

/// Whatever a connected peer sends to a worker that is busy with it, each operation must end once it has gone.
///
/// The first byte picks between raw bytes over TCP, and messages over TCP or shared memory. A message is a
/// byte for each of its kind, its count of words, each word and its length.
pub fn frames(bytes: &[u8]) {
    let Some((mode, mut bytes)) = bytes.split_first() else { return };
    let mut pair = Pair::new(if mode % 3 == 2 { &SHM } else { &TCP });
    let key = RemoteKey::unpack(&pair.region.packed_key()).unwrap();
    let mut words = pair.start_everything(1, &key, 0);
    let (start, room) = (key.address().0, ROOM as u64);
    words.extend([key.region().0, start, start - 1, start + room - 8, start + room - 1, start + room]);
    words.extend([
        room - 1,
        room,
        room + 1,
        1 << 16,
        1 << 17,
        1 << 20,
        1 << 31,
        1 << 32,
        1 << 47,
        (1 << 60) - 1,
    ]);
    words.extend([u64::MAX, 1 << 32 | 1, 8 << 16, 1 << 31 | 8192 << 16, 0xf0, 0xfc]);
    let word = |byte: &u8| words.get(usize::from(!*byte)).copied().unwrap_or((*byte).into());
    let payload = [Bytes::of(&[0xa5; ROOM]); MAX_IOV];
    while !bytes.is_empty() {
        let (header, total) = match bytes {
            [kind, count, rest @ ..] if mode % 3 != 0 && rest.len() > usize::from(count & 7) => {
                let (header, rest) = rest.split_at((count & 7).into());
                bytes = &rest[1..];
                (
                    Header::from_slice(*kind, &header.iter().map(word).collect::<Vec<_>>()),
                    word(&rest[0]) as usize,
                )
            }
            _ if mode % 3 == 0 => (None, 0),
            _ => break,
        };
        pair.workers[0].enter().with_state(|driver| {
            let cx = &mut driver.state.cx;
            let lane = cx.link(cx.endpoints.get(pair.endpoints[0])?.conn)?.messages;
            let parts: Vec<_> = payload
                .iter()
                .enumerate()
                .map(|(index, part)| part.take(total.saturating_sub(index * ROOM)))
                .collect();
            let am = cx.ifaces.am(lane.iface)?;
            let sent = match header {
                Some(header) => am.send(lane.ep, &header, &parts, total, Method::Copy),
                None => am.send_more(lane.ep, &[Bytes::of(bytes)], Method::Copy),
            };
            am.push();
            sent
        });
        bytes = if header.is_none() { &[] } else { bytes };
        pair.settle(1..2);
    }
    pair.workers[0].enter().shut_down();
    while pair.workers[1].enter().endpoint_info(pair.endpoints[1]).unwrap().error.is_none() {
        pair.settle(1..2);
    }
    let (into, worker) = (pair.buffers.as_mut_ptr(), pair.workers[1].enter());
    while worker.tag_probe(Tag(0), TagMask::NONE, false).is_some() {
        // SAFETY: the buffer outlives the workers.
        unsafe { worker.tag_recv(Tag(0), TagMask::NONE, Data::Bytes(Span::new(into, ROOM)), UserData(0)) }
            .unwrap();
    }
    while worker.next_event().is_some() {}
    worker.close(pair.endpoints[1], CloseMode::Force, UserData(0)).unwrap();
    let are_posted = worker.with_state(|driver| {
        driver.state.cx.requests.iter().all(|(_, request)| request.stage == Stage::Posted)
    });
    assert_eq!(are_posted, Some(true), "an operation outlived its peer");
}

/// A settings file is refused, or gives values that read back as themselves.
pub fn settings(bytes: &[u8]) {
    let mut file = std::fs::File::from(memfd_create("ucx.conf", MemfdFlags::CLOEXEC).unwrap());
    let schema = settings::schema();
    // The first byte can stand for a setting's name, since a fuzzer is slow to spell one.
    let defaults = Config::defaults(&schema).entries();
    match bytes.split_first().and_then(|(first, rest)| Some((defaults.get(usize::from(!*first))?, rest))) {
        Some((entry, rest)) => file.write_all(&[entry.name.as_bytes(), b"=", rest].concat()),
        None => file.write_all(bytes),
    }
    .unwrap();
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    let Ok(mut config) = Config::read_with(&schema, Some("MPI"), Some(path.as_ref())) else { return };
    let _ = (config.unused(), crate::tuning::Tuning::new(&config));
    for entry in config.entries().into_iter().filter(|entry| !entry.is_family && entry.value != entry.default)
    {
        config.set(&entry.name, &entry.value).unwrap();
    }
}

/// Any question from a tool gets an answer that can be sent, or a refusal.
pub fn questions(bytes: &[u8]) {
    static SHOWN: LazyLock<Pair> = LazyLock::new(|| Pair::new(&SHM));
    LazyLock::force(&SHOWN);
    let as_path =
        serde_json::json!({ "version": 1, "path": String::from_utf8_lossy(bytes), "action": "read" });
    for tree in [bytes, as_path.to_string().as_bytes()].into_iter().flat_map(rucx_ucs::tree::fuzz_question) {
        serde_json::to_vec(&tree).unwrap();
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// `fuzz/inputs` has a start for each target, and every input that has ever made one fail.
    #[test]
    fn the_kept_inputs_pass() {
        for (name, target) in TARGETS {
            let folder = format!("{}/../fuzz/inputs/{name}", env!("CARGO_MANIFEST_DIR"));
            fs::read_dir(folder).unwrap().for_each(|file| target(&fs::read(file.unwrap().path()).unwrap()));
        }
    }

    /// Kinds of message, with their counts of words.
    const FORMS: [(u8, u8); 20] = [
        (2, 4),
        (3, 7),
        (10, 6),
        (19, 2),
        (26, 6),
        (27, 5),
        (30, 2),
        (32, 2),
        (34, 1),
        (35, 1),
        (36, 1),
        (37, 1),
        (40, 2),
        (41, 1),
        (42, 3),
        (44, 1),
        (50, 1),
        (51, 3),
        (52, 3),
        (53, 0),
    ];

    /// They have the right number of words, each of them small or one that `frames` knows to be an edge.
    #[test]
    fn random_messages_of_the_rarer_kinds_do_no_harm() {
        let (mut random, forms) = (fastrand::Rng::with_seed(1), FORMS);
        for _ in 0..400 {
            let mut input = vec![random.u8(1..3)];
            for (kind, count) in [(); 4].map(|()| forms[random.usize(..forms.len())]) {
                input.extend([kind, count]);
                input.extend(
                    (0..=count).map(|_| if random.u8(..3) == 0 { !random.u8(..32) } else { random.u8(..4) }),
                );
            }
            frames(&input);
        }
    }
}
