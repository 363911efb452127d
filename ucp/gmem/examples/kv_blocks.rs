//! A prefill process hands KV blocks to a decode process, which calls nothing while they arrive.
//!
//!     cargo run --release -p rucx-gmem --example kv_blocks

use std::env;
use std::process::Command;
use std::time::{Duration, Instant};

use rucx_gmem::{GlobalAddress, Group, Memory, Options, Pool, PoolId, PoolOptions, Rank, Reach, Transfer};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const PREFILL: Rank = Rank(0);
const DECODE: Rank = Rank(1);
const BLOCKS: usize = 4;
/// Each layer has a long piece and a short one.
const LAYERS: usize = 61;
const PIECES: [usize; 2] = [128 << 10, 16 << 10];
const BLOCK: usize = LAYERS * (PIECES[0] + PIECES[1]);

fn main() -> Result {
    match env::args().nth(1) {
        None => prefill(),
        Some(url) => decode(&url),
    }
}

/// Only the decode process contributes memory.
fn join(group: &Group) -> Result<Pool> {
    let share = if group.rank() == DECODE { BLOCKS * BLOCK } else { 0 };
    let pool = group.pool(
        PoolId(0),
        PoolOptions::new().stride(Memory::Host, BLOCKS * BLOCK).share(Memory::Host, share),
    )?;
    pool.join()?;
    group.barrier()?;
    Ok(pool)
}

/// A block as a server has it: in separate buffers.
fn compute(block: usize) -> Vec<Vec<u8>> {
    (0..2 * LAYERS).map(|piece| vec![(1 + block + piece) as u8; PIECES[piece % 2]]).collect()
}

/// Where the pieces of a block lie in the pool.
fn places(pool: &Pool, block: usize) -> impl Iterator<Item = GlobalAddress> {
    let start = pool.address(Memory::Host, DECODE).expect("the pool has host memory") + block * BLOCK;
    (0..2 * LAYERS).map(move |piece| start + piece / 2 * (BLOCK / LAYERS) + piece % 2 * PIECES[0])
}

fn prefill() -> Result {
    // A launcher would give both processes a URL with a fixed port.
    let store = rucx_gmem::Server::start("tcp://127.0.0.1:0", Default::default())?;
    let mut decoder = Command::new(env::current_exe()?).arg(store.url()).spawn()?;
    let group = Group::connect(Options::new(store.url()).standalone_store().size(2).rank(PREFILL))?;
    let pool = join(&group)?;
    let way = if pool.can_reach(DECODE)?.contains(Reach::LOAD_STORE) { "stores" } else { "the network" };

    let (blocks, start) = (Vec::from_iter((0..BLOCKS).map(compute)), Instant::now());
    for (block, pieces) in blocks.iter().enumerate() {
        let batch = places(&pool, block).zip(pieces).map(|(to, piece)| Transfer::put(to, piece));
        pool.copy_batch(&mut Vec::from_iter(batch))?;
    }
    println!("prefill: sent {BLOCKS} blocks of {} KiB by {way} in {:.1?}", BLOCK >> 10, start.elapsed());
    group.store().set("blocks are ready", &[])?;
    if decoder.wait()?.success() { Ok(()) } else { Err("the decode process failed".into()) }
}

fn decode(url: &str) -> Result {
    let group = Group::connect(Options::new(url).size(2).rank(DECODE))?;
    let pool = join(&group)?;
    group.store().get("blocks are ready", Duration::from_secs(60))?;
    for block in 0..BLOCKS {
        let mut pieces = Vec::from_iter((0..2 * LAYERS).map(|piece| vec![0; PIECES[piece % 2]]));
        let batch =
            pieces.iter_mut().zip(places(&pool, block)).map(|(piece, from)| Transfer::get(piece, from));
        pool.copy_batch(&mut Vec::from_iter(batch))?;
        if pieces != compute(block) {
            return Err(format!("block {block} is damaged").into());
        }
    }
    println!("decode: {BLOCKS} blocks of {} pieces are intact", 2 * LAYERS);
    Ok(())
}
