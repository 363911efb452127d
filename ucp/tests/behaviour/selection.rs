//! Messages take the protocols that the tables print, and costs and settings move both.

mod witness;

use rucx_ucp::select::{Operation, Remote, SelectKey, Table};
use rucx_ucp::{Access, Context, RemoteKey, Tag};

use crate::over_each_transport;
use crate::support::{LARGE, Pair, Transport, assert_same, pattern, thresholds};

over_each_transport! {
    each_size_takes_the_protocol_in_its_table,
    a_threshold_that_is_set_replaces_the_models,
    puts_take_the_protocols_in_their_tables,
}

const TAGGED: SelectKey = SelectKey::of(Operation::Tag);

fn table(pair: &Pair, key: SelectKey) -> Table {
    pair.settle();
    pair.to_b.protocols().unwrap().into_iter().find(|table| table.key == key).unwrap()
}

/// The one protocol by which `action` has sent anything.
fn protocol_of(pair: &Pair, action: impl FnOnce()) -> &'static str {
    let before = pair.to_b.info().unwrap().traffic;
    action();
    let mut after = pair.to_b.info().unwrap().traffic;
    after.retain(|traffic| !before.contains(traffic));
    assert_eq!(after.len(), 1, "{after:?}");
    after[0].protocol.name()
}

fn protocol_taken(pair: &Pair, size: u64) -> &'static str {
    protocol_of(pair, || {
        let receive = pair.b.recv(Tag(1), vec![0u8; size as usize]);
        let sent = pair.finish(pair.to_b.send(Tag(1), pattern(size, size as usize))).unwrap();
        assert_same(&pair.finish(receive).unwrap().1, &sent);
    })
}

/// The first size that goes by CMA, as the table prints it.
fn printed_threshold(pair: &Pair) -> Option<u64> {
    let text = table(pair, TAGGED).to_string();
    let line = text.lines().find(|line| line.contains("cma/") && !line.contains("not used"))?;
    Some(line.trim().split_once("..").unwrap().0.parse().unwrap())
}

fn is_by_cma(protocol: &str) -> bool {
    matches!(protocol, "rendezvous-get" | "rendezvous-put" | "rendezvous-both")
}

fn is_rendezvous(protocol: &str) -> bool {
    is_by_cma(protocol) || protocol == "rendezvous-pipeline"
}

fn each_size_takes_the_protocol_in_its_table(transport: Transport) {
    let pair = Pair::new(transport);
    let table = table(&pair, TAGGED);
    for size in pair.sizes().into_iter().map(|size| size as u64) {
        let chosen = table.choice(size).unwrap().protocol.name();
        assert_eq!(protocol_taken(&pair, size), chosen, "{size} bytes\n{table}");
        let eager = Some(chosen).filter(|chosen| !is_rendezvous(chosen));
        assert_eq!(witness::of_message(transport, size as usize), eager, "{size} bytes\n{table}");
    }
}

#[test]
fn a_dearer_registration_moves_cmas_threshold_and_the_messages_with_it() {
    let usual = Pair::new(Transport::Cma);
    let dear = Pair::with(Transport::Cma, &[("CMA_REG_OVERHEAD", "30us")]);
    let (low, high) = (printed_threshold(&usual).unwrap(), printed_threshold(&dear).unwrap());
    assert!(2 * low < high, "{low} has only become {high}");
    for size in [low - 1, low, low.midpoint(high), high - 1, high] {
        assert_eq!(is_by_cma(protocol_taken(&usual, size)), size >= low, "{size} bytes");
        assert_eq!(is_by_cma(protocol_taken(&dear, size)), size >= high, "{size} bytes");
    }
}

#[test]
fn a_slower_start_keeps_longer_messages_in_shared_memory() {
    let threshold = |start| printed_threshold(&Pair::with(Transport::Cma, &[("CMA_START", start)])).unwrap();
    let [quick, measured, slow] = ["0.5us", "auto", "6us"].map(threshold);
    assert!(quick < measured && measured < slow && 4 * quick < slow, "{quick}, {measured} and {slow}");
}

#[test]
fn ends_that_measure_different_starts_work_together() {
    let worker = |start| Context::with_config(Transport::Cma.config(&[("CMA_START", start)]))?.worker();
    for (sender, receiver) in [("0.7us", "5.6us"), ("5.6us", "0.7us")] {
        let pair = Pair::between(worker(sender).unwrap(), worker(receiver).unwrap());
        let taken =
            [64 << 10, 110 << 10, 400 << 10, 1 << 20].map(|size| is_by_cma(protocol_taken(&pair, size)));
        assert_eq!(taken, [false, false, false, true], "from {sender} to {receiver}");
    }
}

#[test]
fn a_registration_that_grows_faster_than_a_copy_rules_cma_out() {
    let pair = Pair::with(Transport::Cma, &[("CMA_REG_GROWTH", "2ns")]);
    assert_eq!(printed_threshold(&pair), None);
    assert!(!is_by_cma(protocol_taken(&pair, LARGE as u64)));
    assert!(table(&pair, TAGGED).to_string().contains("at no size quicker than"));
}

#[test]
fn each_rendezvous_scheme_can_be_asked_for() {
    let schemes = [
        ("get", "rendezvous-get"),
        ("put", "rendezvous-put"),
        ("both", "rendezvous-both"),
        ("am", "rendezvous-pipeline"),
    ];
    for (scheme, protocol) in schemes {
        for (transport, expected) in [(Transport::Cma, protocol), (Transport::Tcp, "rendezvous-pipeline")] {
            let pair = Pair::with(transport, &[("RNDV_SCHEME", scheme), ("RNDV_THRESH", "1")]);
            for size in [1, 4097, LARGE as u64] {
                assert_eq!(protocol_taken(&pair, size), expected, "{size} bytes over {transport:?}");
            }
        }
    }
}

fn a_threshold_that_is_set_replaces_the_models(transport: Transport) {
    for (setting, threshold) in [("100", 100), ("2M", 2 << 20)] {
        let pair = Pair::with(transport, &[("RNDV_THRESH", setting)]);
        assert!(!is_rendezvous(protocol_taken(&pair, threshold - 1)));
        assert!(is_rendezvous(protocol_taken(&pair, threshold)));
    }
}

fn puts_take_the_protocols_in_their_tables(transport: Transport) {
    let pair = Pair::new(transport);
    for remote in [Remote::Allocated, Remote::Registered] {
        let table = table(&pair, SelectKey { remote, ..SelectKey::of(Operation::PutGet) });
        let edges = thresholds(&table).into_iter().filter(|size| *size > 1).flat_map(|size| [size - 1, size]);
        for size in edges.chain([8, 5000]) {
            let region = |context: &Context| match remote {
                Remote::Allocated => context.allocate(size, Access::all()).unwrap(),
                _ => context.register(vec![0; size], Access::all()).unwrap(),
            };
            let chosen = table.choice(size as u64).unwrap().protocol.name();
            assert_eq!(witness::of_put(transport, region), chosen, "{size} bytes\n{table}");

            let region = region(&pair.b.context());
            let key = RemoteKey::unpack(&region.packed_key()).unwrap();
            let counted =
                protocol_of(&pair, || _ = pair.finish(pair.to_b.put(&key, 0, pattern(1, size))).unwrap());
            pair.finish(pair.to_b.flush()).unwrap();
            assert_eq!(counted, chosen, "{size} bytes\n{table}");
        }
    }
}
