//! Lists of blocks between device memory that the program has registered in place.
#![allow(unsafe_code)]

use std::sync::Arc;

use rucx_ucp::{Access, Blocks, Context, ForeignRegion, GpuBuffer, MemoryType, RemoteKey};

use crate::over_each_route;
use crate::route::{Route, on_device, succeed};
use crate::support::child::Child;
use crate::support::{assert_same, pattern};

over_each_route! { blocks_move_between_tensors_on_devices }

const COUNT: usize = 40;
const LEN: usize = 70_001;

fn tensor(context: &Context, contents: &[u8]) -> (Arc<GpuBuffer>, Arc<ForeignRegion>) {
    let tensor = Arc::new(on_device(contents));
    // SAFETY: the clone keeps the memory, to which there are no references.
    let region =
        unsafe { context.register_foreign(tensor.as_ptr(), tensor.len(), Access::all(), tensor.clone()) };
    (tensor, Arc::new(region.unwrap()))
}

fn reversed(bytes: &[u8]) -> Vec<u8> {
    bytes.rchunks(LEN).collect::<Vec<_>>().concat()
}

fn blocks_move_between_tensors_on_devices(route: Route) {
    let (theirs, ours) = (pattern(1, COUNT * LEN), pattern(2, COUNT * LEN));
    let child = Child::spawn(|line| {
        let context = route.context();
        let (tensor, region) = tensor(&context, &theirs);
        let _endpoint = line.connect(&context.worker().unwrap());
        line.tell(&region.packed_key());
        line.hear();
        assert_same(&tensor.to_vec().unwrap(), &reversed(&ours));
    });
    let worker = route.worker();
    let (endpoint, key) = (child.line.connect(&worker), RemoteKey::unpack(&child.line.hear()).unwrap());
    let [(filled, into), (_, from)] =
        [&vec![0; COUNT * LEN], &ours].map(|bytes| tensor(&worker.context(), bytes));
    assert_eq!((into.memory_type(), key.memory_type()), (MemoryType::Cuda, MemoryType::Cuda));
    let [gets, puts] = [into, from].map(|region| {
        let mut blocks = Blocks::new();
        (0..COUNT)
            .for_each(|index| blocks.push((&region, index * LEN), (&key, (COUNT - 1 - index) * LEN), LEN));
        blocks
    });
    succeed(endpoint.get_blocks(gets));
    assert_same(&filled.to_vec().unwrap(), &reversed(&theirs));
    succeed(endpoint.put_blocks(puts));
    child.line.tell(b"");
    child.succeeds();
}
