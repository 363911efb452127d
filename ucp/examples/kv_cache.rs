//! Moves one request's part of a paged KV cache from a prefill server to a decode server, with one completion.
//!
//!     cargo run -p rucx-ucp --example kv_cache
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use rucx_ucp::{Access, Address, Blocks, Context, ForeignRegion, RemoteKey, Result, Tag};

const LAYERS: usize = 8;
const PAGES: usize = 64;
const PAGE_WORDS: usize = 4096;
const PAGE: usize = PAGE_WORDS * size_of::<u32>();
const DONE: Tag = Tag(1);

/// Stands for a framework's tensor of one layer's pages. One on a GPU is registered in the same way.
type Tensor = Arc<[AtomicU32]>;

fn new_layer(context: &Context, access: Access) -> Result<(Tensor, Arc<ForeignRegion>)> {
    let tensor: Tensor = (0..PAGES * PAGE_WORDS).map(|_| AtomicU32::new(0)).collect();
    let start = tensor.as_ptr().cast_mut().cast();
    // SAFETY: the clone keeps the memory, and no page is touched while it is being moved.
    let region = unsafe { context.register_foreign(start, PAGES * PAGE, access, tensor.clone()) }?;
    Ok((tensor, Arc::new(region)))
}

fn page(tensor: &Tensor, number: usize) -> &[AtomicU32] {
    &tensor[number * PAGE_WORDS..][..PAGE_WORDS]
}

/// What the model has computed for a request's `nth` page.
fn computed(layer: usize, nth: usize) -> u32 {
    (1000 * layer + nth + 1) as u32
}

fn main() -> Result<()> {
    let context = Context::new()?;
    let worker = context.worker()?;
    let layers = (0..LAYERS).map(|_| new_layer(&context, Access::REMOTE_READ)).collect::<Result<Vec<_>>>()?;

    // Each server has given the request whichever pages it had free.
    let pages = [41, 7, 8, 63, 20];
    for (layer, (tensor, _)) in layers.iter().enumerate() {
        for (nth, number) in pages.into_iter().enumerate() {
            page(tensor, number).iter().for_each(|word| word.store(computed(layer, nth), Relaxed));
        }
    }

    let address = worker.address().to_bytes();
    let keys: Vec<_> = layers.iter().map(|(_, region)| region.packed_key()).collect();
    let decoder = thread::spawn(move || decode(&address, &keys, &pages));
    // This side takes no part in the transfer. It only hears when it may use the pages again.
    worker.recv(DONE, Vec::<u8>::new()).wait()?;
    decoder.join().expect("the decoder panicked")
}

/// Needs only bytes and numbers, so it could as well run in another process or on another host.
fn decode(address: &[u8], keys: &[Vec<u8>], their_pages: &[usize]) -> Result<()> {
    let context = Context::new()?;
    let endpoint = context.worker()?.connect(&Address::from_bytes(address)?)?;
    let layers = (0..LAYERS).map(|_| new_layer(&context, Access::empty())).collect::<Result<Vec<_>>>()?;

    let (our_pages, mut blocks) = ([2, 30, 11, 0, 57], Blocks::new());
    for ((_, region), key) in layers.iter().zip(keys) {
        let key = RemoteKey::unpack(key)?;
        for (ours, theirs) in our_pages.iter().zip(their_pages) {
            blocks.push((region, ours * PAGE), (&key, theirs * PAGE), PAGE);
        }
    }
    let moved = endpoint.get_blocks(blocks).wait();
    endpoint.send(DONE, "").wait()?;

    let mut right = 0;
    for (layer, (tensor, _)) in layers.iter().enumerate() {
        for (nth, number) in our_pages.into_iter().enumerate() {
            right += usize::from(
                page(tensor, number).iter().all(|word| word.load(Relaxed) == computed(layer, nth)),
            );
        }
    }
    println!("{right} of {} pages are in place", moved?.len());
    endpoint.close().wait()
}
