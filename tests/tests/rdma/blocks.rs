//! Lists of blocks, moved by the device.

use std::sync::Arc;

use rucx_ucp::{Access, Blocks, RemoteKey, Status};

use crate::side::*;

#[test]
#[ignore = "runs in the RDMA guest"]
fn the_device_moves_every_block_of_a_list() {
    for (count, len) in [(3000, 100), (6, 200_000)] {
        let ((initiator, owner, endpoint), original) = (Side::pair(&[]), pattern(count * len, 1));
        let ours = Arc::new(initiator.context.register(original.clone(), Access::empty()).unwrap());
        let theirs = owner.context.register(vec![0; count * len], Access::all()).unwrap();
        let (key, mut blocks) = (RemoteKey::unpack(&theirs.packed_key()).unwrap(), Blocks::new());
        (0..count)
            .for_each(|index| blocks.push((&ours, index * len), (&key, (count - 1 - index) * len), len));

        let blocks = endpoint.put_blocks(blocks).wait().unwrap();
        assert!(theirs.to_vec().unwrap() == original.rchunks(len).collect::<Vec<_>>().concat());
        ours.write(0, &vec![0; count * len]).unwrap();
        let total = |counter| initiator.counters(counter).iter().sum::<usize>();
        // A striped put reads the last byte of each stripe back.
        let read_back = total("read_bytes");
        endpoint.get_blocks(blocks).wait().unwrap();
        assert!(ours.to_vec().unwrap() == original);
        assert_eq!([total("written_bytes"), total("read_bytes") - read_back], [count * len; 2]);
        assert!(read_back <= count * initiator.counters("read_bytes").len());
    }
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn a_block_with_a_stale_key_fails_its_list_and_nothing_else() {
    let (initiator, owner, endpoint) = Side::pair(&[("UCX_ZCOPY_THRESH", "inf")]);
    let ours = Arc::new(initiator.context.register(vec![1; 8], Access::empty()).unwrap());
    let [kept, gone] = [(); 2].map(|()| owner.context.register(vec![0; 8], Access::all()).unwrap());
    let (keys, mut blocks) =
        ([&kept, &gone].map(|it| RemoteKey::unpack(&it.packed_key()).unwrap()), Blocks::new());
    keys.iter().for_each(|key| blocks.push((&ours, 0), (key, 0), 8));
    drop(gone);
    let refused = endpoint.put_blocks(blocks).wait().unwrap_err().error;
    assert!(refused.status() == Status::InvalidAddr && refused.to_string().contains("block 1"), "{refused}");
    endpoint.flush().wait().unwrap();
    assert_eq!(kept.to_vec().unwrap(), [1; 8]);
}
