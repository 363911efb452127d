//! Puts and gets that two processes copy straight between them.

use std::sync::atomic::Ordering::Relaxed;
use std::{fs, thread};

use rucx_ucp::{Access, Blocks, RemoteKey, Status};
use rustix::process::{Pid, Signal, kill_process};

use crate::blocks::{contents, foreign, ours, registered};
use crate::support::child::Child;
use crate::support::{LARGE, Pair, Transport, assert_same, finish, pattern, progress_until, status, traffic};

const BLOCK: usize = 32 << 10;
/// More than one batch takes.
const COUNT: usize = 600;

fn by_cma(pair: &Pair) -> usize {
    traffic(&pair.to_b).get("cma").map_or(0, |count| *count as usize)
}

#[test]
fn a_stopped_target_is_not_needed_and_a_dead_one_fails_the_next_flush() {
    let mut child = Child::spawn(|line| {
        let context = Transport::Cma.context();
        let _endpoint = line.connect(&context.worker().unwrap());
        let region = context.register(pattern(1, LARGE + 1), Access::all()).unwrap();
        line.tell(&region.packed_key());
        line.hear();
    });
    let worker = Transport::Cma.context().worker().unwrap();
    let endpoint = child.line.connect(&worker);
    let key = RemoteKey::unpack(&child.line.hear()).unwrap();
    assert_same(&finish(endpoint.get(&key, 0, vec![0u8; LARGE])).unwrap(), &pattern(1, LARGE));

    kill_process(Pid::from_raw(child.id() as i32).unwrap(), Signal::STOP).unwrap();
    let is_stopped =
        |task: fs::DirEntry| fs::read_to_string(task.path().join("stat")).unwrap().contains(") T ");
    let tasks = || fs::read_dir(format!("/proc/{}/task", child.id())).unwrap().flatten();
    progress_until(&[], || tasks().all(is_stopped).then_some(()));
    finish(endpoint.put(&key, 1, pattern(2, LARGE))).unwrap();
    finish(endpoint.flush()).unwrap();
    assert_same(&finish(endpoint.get(&key, 1, vec![0u8; LARGE])).unwrap(), &pattern(2, LARGE));

    child.kill();
    drop(endpoint.put(&key, 1, pattern(3, LARGE)));
    assert_eq!(status(finish(endpoint.flush())), Status::ConnectionReset);
}

#[test]
fn a_key_is_still_copied_through_once_its_first_connection_has_gone() {
    let (context, owner) = (Transport::Cma.context(), Transport::Cma.context());
    let region = owner.register(vec![0; LARGE], Access::all()).unwrap();
    let key = RemoteKey::unpack(&region.packed_key()).unwrap();
    for seed in 1..=2 {
        let pair = Pair::between(context.worker().unwrap(), owner.worker().unwrap());
        let data = pair.finish(pair.to_b.put(&key, 0, pattern(seed, LARGE))).unwrap();
        assert_same(&region.to_vec().unwrap(), &data);
        assert_eq!(by_cma(&pair), 1);
    }
}

#[test]
fn no_put_lands_once_the_unmapping_has_returned() {
    for _ in 0..10 {
        let pair = Pair::new(Transport::Cma);
        let (tensor, region) = foreign(&pair.b, vec![0; 1 << 20]);
        let key = RemoteKey::unpack(&region.packed_key()).unwrap();
        thread::scope(|threads| {
            threads.spawn(|| {
                progress_until(&[], || (tensor[0].load(Relaxed) != 0).then_some(()));
                drop(region);
                // One byte of each page, so that a copy which is under way is seen.
                tensor.iter().step_by(4096).for_each(|byte| byte.store(0, Relaxed));
            });
            let data = vec![1u8; tensor.len()];
            let put = || pair.to_b.put_blocking(&key, 0, &data).and_then(|()| pair.finish(pair.to_b.flush()));
            assert_eq!(progress_until(&[], || put().err()).status(), Status::InvalidParam);
        });
        assert!(contents(&tensor).iter().step_by(4096).all(|byte| *byte == 0));
    }
}

#[test]
fn the_blocks_of_a_list_are_copied_together_and_those_that_overlap_in_their_order() {
    let pair = Pair::new(Transport::Cma);
    let original = pattern(1, COUNT * BLOCK);
    let (local, (remote, key)) = (ours(&pair, original.clone()), registered(&pair, vec![0; COUNT * BLOCK]));
    let (mut blocks, mut expected) = (Blocks::new(), vec![0; COUNT * BLOCK]);
    for (index, block) in original.chunks(BLOCK).enumerate() {
        // Each hundred lies half a block further on than the last.
        let far = index * 7 % 100 * BLOCK + index / 100 * BLOCK / 2;
        blocks.push((&local, index * BLOCK), (&key, far), BLOCK);
        expected[far..][..BLOCK].copy_from_slice(block);
    }
    pair.finish(pair.to_b.put_blocks(blocks)).unwrap();
    assert_same(&remote.to_vec().unwrap(), &expected);
    assert_eq!(by_cma(&pair), COUNT);
}

#[test]
fn separate_short_puts_are_copied_together_only_if_their_order_is_relaxed() {
    for is_relaxed in [false, true] {
        let pair = Pair::with(Transport::Cma, &[("RMA_RELAXED_ORDER", if is_relaxed { "y" } else { "n" })]);
        let ((remote, key), original) =
            (registered(&pair, vec![0; COUNT * BLOCK]), pattern(1, COUNT * BLOCK));
        for (index, block) in original.chunks(BLOCK).enumerate() {
            drop(pair.to_b.put(&key, index * BLOCK, block.to_vec()));
        }
        pair.finish(pair.to_b.flush()).unwrap();
        assert_same(&remote.to_vec().unwrap(), &original);
        assert_eq!(by_cma(&pair) > 0, is_relaxed);
    }
}
