//! The layering of rucx's own libraries. `docs/architecture.md` explains it.

use std::path::Path;

use rucx_layering::Rules;

fn assert_layered(source: &str, rules: Rules<'_>) {
    let faults = rules.check(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(source));
    assert!(faults.is_empty(), "in {source}:\n{}", faults.join("\n"));
}

#[test]
fn ucs() {
    let order = &[
        "sys",
        "rare",
        "memcheck",
        "futex",
        "tsan",
        "sync",
        "thread",
        "fork",
        "descriptors",
        "dekker",
        "lock_list",
        "status",
        "cost",
        "crowding",
        "identity",
        "timer",
        "eventfd",
        "config",
        "log",
        "fatal",
        "barrier",
        "lock",
        "turns",
        "service",
        "clock",
        "rcache",
        "tree",
    ];
    let unsafe_files = &[
        "fork.rs",
        "futex.rs",
        "lock.rs",
        "memcheck.rs",
        "rare.rs",
        "rcache/userfault.rs",
        "sync.rs",
        "status.rs",
        "sys.rs",
        "thread.rs",
        "tsan.rs",
    ];
    assert_layered("ucs/src", Rules { order, unsafe_files, ..Rules::default() });
}

#[test]
fn uct() {
    let transports = ["local", "shm", "cma", "tcp", "verbs", "cuda", "sim"];
    let order = &[&["types", "sys", "registration", "api"], &transports[..], &["registry"]].concat();
    let unsafe_files = &[
        "api/iface.rs",
        "cma/vm.rs",
        "cuda/copy.rs",
        "cuda/driver.rs",
        "cuda/lender.rs",
        "cuda/loads.rs",
        "cuda/memory.rs",
        "cuda/queue.rs",
        "cuda/reservation.rs",
        "cuda/staged.rs",
        "shm/cache.rs",
        "shm/layout.rs",
        "sim/iface.rs",
        "sys/mapping.rs",
        "sys/processor.rs",
        "sys/socket.rs",
        "types/span.rs",
        "verbs/abi/mod.rs",
        "verbs/context.rs",
        "verbs/forks.rs",
        "verbs/iface.rs",
        "verbs/gpu_direct.rs",
        "verbs/keys.rs",
        "verbs/library.rs",
        "verbs/manager.rs",
        "verbs/queues.rs",
        "verbs/rehearsal.rs",
        "verbs/send_queue.rs",
    ];
    assert_layered("uct/src", Rules { order, transports: &transports, unsafe_files, ..Rules::default() });
}

#[test]
fn ucp() {
    let rules = Rules {
        order: &[
            "collections",
            "types",
            "tuning",
            "settings",
            "datatype",
            "access",
            "wire",
            "memory",
            "select",
            "request",
            "matching",
            "credit",
            "signals",
            "conn",
            "proto",
            "context",
            "wireup",
            "ops",
            "worker",
            "report",
            "raw",
            "api",
            "fuzz",
        ],
        transports: &[],
        protocols: Some("proto"),
        handles: &["Context", "Worker", "Endpoint", "Request", "Entered"],
        never_wait: Some(("datatype", "ops")),
        unsafe_files: &[
            "access/elements.rs",
            "access/window.rs",
            "api/buffer.rs",
            "api/driver.rs",
            "api/foreign.rs",
            "api/gpu.rs",
            "api/issue.rs",
            "api/memory.rs",
            "api/parcel.rs",
            "api/scope.rs",
            "collections/paged.rs",
            "collections/sparse.rs",
            "datatype/buffer.rs",
            "datatype/heap_buf.rs",
            "datatype/pool.rs",
            "fuzz.rs",
            "memory/device.rs",
            "memory/gpu_region.rs",
            "memory/key.rs",
            "memory/region.rs",
            "memory/relay.rs",
            "memory/table.rs",
            "raw/context.rs",
            "raw/entered.rs",
            "raw/messages.rs",
            "raw/one_sided.rs",
            "raw/worker.rs",
            "wireup/descriptors.rs",
            "worker/arrival.rs",
            "worker/process.rs",
            "worker/shared.rs",
        ],
    };
    assert_layered("ucp/src", rules);
}

#[test]
fn capi() {
    let order = &["abi", "boundary", "handles", "completion", "exports", "support", "uct", "gmem"];
    let unsafe_files = &[
        "abi/operation.rs",
        "boundary/convert.rs",
        "boundary/mpi.rs",
        "boundary/pointers.rs",
        "completion/call.rs",
        "completion/connections.rs",
        "completion/messages.rs",
        "completion/params.rs",
        "completion/progress.rs",
        "completion/requests.rs",
        "exports/am.rs",
        "exports/atomic.rs",
        "exports/config.rs",
        "exports/context.rs",
        "exports/datatype.rs",
        "exports/endpoint.rs",
        "exports/listener.rs",
        "exports/memory.rs",
        "exports/print.rs",
        "exports/progress.rs",
        "exports/request.rs",
        "exports/rma.rs",
        "exports/status_text.rs",
        "exports/stream.rs",
        "exports/tag.rs",
        "exports/worker.rs",
        "gmem/boundary.rs",
        "gmem/group.rs",
        "gmem/pool.rs",
        "gmem/segment.rs",
        "gmem/store.rs",
        "handles/am_data.rs",
        "handles/datatype.rs",
        "handles/endpoint.rs",
        "handles/request.rs",
        "handles/worker.rs",
        "support/hooks.rs",
        "support/load_only.rs",
        "support/system.rs",
        "support/text.rs",
        "support/transport_calls.rs",
        "support/variadic.rs",
        "uct/component.rs",
        "uct/domain.rs",
        "uct/iface.rs",
        "uct/lists.rs",
        "uct/worker.rs",
    ];
    assert_layered("ucp/capi/src", Rules { order, unsafe_files, ..Rules::default() });
}

#[test]
fn gmem() {
    let order = &[
        "limits",
        "ids",
        "address",
        "launcher",
        "store",
        "options",
        "group",
        "mapping",
        "transfer",
        "agreement",
        "space",
        "registered",
        "pool",
        "segment",
    ];
    let unsafe_files = &[
        "mapping.rs",
        "pool.rs",
        "registered.rs",
        "segment.rs",
        "space/job.rs",
        "space/member.rs",
        "space/member_ops.rs",
        "space/mod.rs",
        "space/pool_worker.rs",
        "space/presence.rs",
        "space/share.rs",
        "transfer.rs",
    ];
    assert_layered("ucp/gmem/src", Rules { order, handles: &["Group"], unsafe_files, ..Rules::default() });
}
