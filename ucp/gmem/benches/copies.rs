//! Pool copies to and from another process on this host, beside `memcpy`. It fails if a target is missed.

use std::hint::black_box;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};
use std::{env, iter};

use rucx_gmem::{Group, Memory, Options, Pool, PoolId, PoolOptions, Rank, Reach, Result, Server, Transfer};

const SHARE: usize = 256 << 20;
const PAGE: usize = 4096;
const OWNER: Rank = Rank(1);
/// The copy and its yardstick take turns, so that both see the same machine. The medians count.
const ROUNDS: usize = 61;
/// Short, so that most rounds are not interrupted.
const BYTES_PER_ROUND: usize = 8 << 20;
const WORDS_PER_ROUND: usize = 20_000;
const LEAST_RATIO: f64 = 0.9;
const LONGEST_WORD_COPY: Duration = Duration::from_nanos(50);

fn main() -> Result<ExitCode> {
    if let Some(url) = env::args().find(|argument| argument.starts_with("tcp://")) {
        let (group, _pool) = meet(&url, OWNER)?;
        return group
            .store()
            .watch_lost_ranks()?
            .next_rank(Duration::from_secs(600))
            .map(|_| ExitCode::SUCCESS);
    }
    let store = Server::start("tcp://127.0.0.1:0", Default::default())?;
    let owner = env::current_exe().and_then(|program| Command::new(program).arg(store.url()).spawn());
    let mut owner = owner.expect("cannot start the other rank");
    let is_met = meet(&store.url(), Rank(0)).and_then(|(_, pool)| measure(&pool));
    owner.wait().expect("cannot wait for the other rank");
    Ok(if is_met? { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn meet(url: &str, rank: Rank) -> Result<(Group, Pool)> {
    let group = Group::connect(Options::new(url).standalone_store().size(2).rank(rank))?;
    let pool = group.pool(PoolId(0), PoolOptions::new().share(Memory::Host, SHARE))?;
    pool.join().and(group.barrier()).map(|()| (group, pool))
}

/// Aligned as a share is, since that alone changes the speed of `memcpy`.
fn buffer() -> &'static mut [u8] {
    let bytes = vec![1; SHARE + PAGE].leak();
    let skip = bytes.as_ptr().align_offset(PAGE);
    &mut bytes[skip..][..SHARE]
}

fn seconds_each(repeats: usize, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    work()?;
    let start = Instant::now();
    (0..repeats).try_for_each(|_| work())?;
    Ok(start.elapsed().as_secs_f64() / repeats as f64)
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The offset of each piece, and its part of `bytes`.
fn cut<'a>(mut bytes: &'a mut [u8], lens: &[usize]) -> impl Iterator<Item = (usize, &'a mut [u8])> {
    lens.iter().scan(0, move |end, &len| {
        *end += len;
        Some((*end - len, bytes.split_off_mut(..len)?))
    })
}

fn measure(pool: &Pool) -> Result<bool> {
    assert!(pool.can_reach(OWNER)?.contains(Reach::LOAD_STORE), "UCX_TLS must allow shared memory");
    let theirs = pool.address(Memory::Host, OWNER).expect("the pool has host memory");
    let (private, yardstick, mut are_met) = (buffer(), buffer(), true);
    let mut verdict = |is_met: bool| {
        are_met &= is_met;
        if is_met { "met" } else { "MISSED" }
    };
    let block = Vec::from_iter(iter::repeat_n([128 << 10, 16 << 10], 61).flatten());
    let shapes =
        [("1 MiB", &[1 << 20][..]), ("16 MiB", &[16 << 20]), ("256 MiB", &[SHARE]), ("KV block", &block)];

    println!("{:<13} {:>10} {:>12} {:>6}  target {LEAST_RATIO}", "copy", "pool GB/s", "memcpy GB/s", "ratio");
    for ((name, lens), way) in shapes.into_iter().flat_map(|shape| [(shape, "put"), (shape, "get")]) {
        let (total, mut rounds): (usize, _) = (lens.iter().sum(), Vec::new());
        let repeats = BYTES_PER_ROUND.div_ceil(total);
        for _ in 0..ROUNDS {
            let ours = seconds_each(repeats, || {
                pool.copy_batch(&mut Vec::from_iter(cut(private, lens).map(|(offset, piece)| match way {
                    "put" => Transfer::put(theirs + offset, piece),
                    _ => Transfer::get(piece, theirs + offset),
                })))
            })?;
            let plain = seconds_each(repeats, || {
                for ((_, piece), (_, other)) in cut(private, lens).zip(cut(black_box(yardstick), lens)) {
                    if way == "put" { other.copy_from_slice(piece) } else { piece.copy_from_slice(other) }
                }
                Ok(())
            })?;
            rounds.push([ours, plain]);
        }
        let [ours, plain] =
            [0, 1].map(|which| total as f64 / median(rounds.iter().map(|round| round[which])) / 1e9);
        let ratio = median(rounds.iter().map(|[ours, plain]| plain / ours));
        println!(
            "{name:<9} {way} {ours:>10.2} {plain:>12.2} {ratio:>6.2}  {}",
            verdict(ratio >= LEAST_RATIO)
        );
    }

    println!("\n{:<13} {:>10} {:>12} {:>6}  target {LONGEST_WORD_COPY:?}", "copy", "ns", "", "ratio");
    for way in ["put", "get"] {
        let mut word = [0; 8];
        let mut copy = || match way {
            "put" => pool.put(black_box(theirs), black_box(&word[..])),
            _ => pool.get(black_box(&mut word[..]), black_box(theirs)),
        };
        let rounds: Result<Vec<_>> = (0..ROUNDS).map(|_| seconds_each(WORDS_PER_ROUND, &mut copy)).collect();
        let time = median(rounds?.into_iter());
        let ratio = time / LONGEST_WORD_COPY.as_secs_f64();
        println!("{:<9} {way} {:>10.1} {:>12} {ratio:>6.2}  {}", "8 B", time * 1e9, "", verdict(ratio < 1.0));
    }
    Ok(are_met)
}
