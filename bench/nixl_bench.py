"""Moves a KV cache between two processes with NIXL, and checks every byte.

usage: nixl_bench.py thread|polls    (NIXL's progress threads, which are its default, or none and a target that polls)

Prints "name size value us" rows, each the median of several transfers, and the libucp files that were loaded.
"""

import mmap
import multiprocessing
import statistics
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from nixl import nixl_agent, nixl_agent_config

SIZES = (4 << 10, 32 << 10, 128 << 10)
OPERATIONS = ("READ", "WRITE")
MOVED, BLOCKS = 2048, 4096
# The first is not counted.
TRANSFERS = 6
# Word i of an agent's pool starts as its seed plus i.
SEEDS = {"initiator": 1 << 40, "target": 2 << 40}
# The blocks that are moved, in no order, so that NIXL can merge next to none.
GENERATOR = np.random.default_rng(1)
SCATTERED = {name: GENERATOR.permutation(BLOCKS)[:MOVED].astype(np.int32) for name in SEEDS}


class Side:
    """An agent, and its registered pool of blocks."""

    def __init__(self, name: str, size: int, has_thread: bool) -> None:
        self.name, self.size = name, size
        self.agent = nixl_agent(name, nixl_agent_config(enable_prog_thread=has_thread))
        self.pool = np.frombuffer(mmap.mmap(-1, BLOCKS * size, mmap.MAP_PRIVATE), np.uint64).reshape(BLOCKS, -1)
        self.ramp = np.arange(self.pool.shape[1], dtype=np.uint64)
        self.reset()
        self.base: int = self.pool.ctypes.data
        self.agent.register_memory([(self.base, BLOCKS * size, 0, "")], "DRAM")

    def first_words(self, name: str) -> Any:
        return np.arange(BLOCKS, dtype=np.uint64) * len(self.ramp) + SEEDS[name]

    def reset(self) -> None:
        np.add(self.first_words(self.name)[:, None], self.ramp, out=self.pool)

    def check(self, source: str) -> None:
        """Its scattered blocks must be those that `source` began with, and the rest untouched."""
        first = self.first_words(self.name)
        first[SCATTERED[self.name]] = self.first_words(source)[SCATTERED[source]]
        if not all(np.array_equal(block, self.ramp + word) for block, word in zip(self.pool, first, strict=True)):
            sys.exit(f"the {self.name} has the wrong bytes, in blocks of {self.size}")

    def describe_blocks(self, owner: str, base: int) -> Any:
        return self.agent.prep_xfer_dlist(owner, [(base + i * self.size, self.size, 0) for i in range(BLOCKS)], "DRAM")


def be_target(pipe: Connection, size: int, has_thread: bool) -> None:
    side = Side("target", size, has_thread)
    pipe.send((side.agent.get_agent_metadata(), side.base))
    for operation in OPERATIONS:
        pipe.send("ready")
        if has_thread:
            pipe.recv()
        notes = 0
        while notes < TRANSFERS:
            notes += sum(map(len, side.agent.get_new_notifs().values()))
        if not has_thread:
            pipe.recv()
        side.check("initiator" if operation == "WRITE" else "target")
    pipe.send("checked")
    pipe.recv()


def transfer(agent: Any, handle: Any) -> float:
    start = time.perf_counter()
    agent.transfer(handle)
    while (state := agent.check_xfer_state(handle)) == "PROC":
        pass
    seconds = time.perf_counter() - start
    if state != "DONE":
        sys.exit(f"a transfer has ended as {state}")
    handle.release()
    return seconds


def be_initiator(size: int, progress: str) -> None:
    spawn = multiprocessing.get_context("spawn")
    pipe, other_end = spawn.Pipe()
    target = spawn.Process(target=be_target, args=(other_end, size, progress == "thread"), daemon=True)
    target.start()
    other_end.close()
    side = Side("initiator", size, progress == "thread")
    metadata, base = pipe.recv()
    local = (side.describe_blocks("NIXL_INIT_AGENT", side.base), SCATTERED["initiator"])
    remote = (side.describe_blocks(side.agent.add_remote_agent(metadata), base), SCATTERED["target"])
    for operation in OPERATIONS:
        side.reset()
        pipe.recv()
        handles = (side.agent.make_prepped_xfer(operation, *local, *remote, b"done") for _ in range(TRANSFERS))
        seconds = [transfer(side.agent, handle) for handle in handles]
        pipe.send("moved")
        side.check("target" if operation == "READ" else "initiator")
        print(f"{operation.lower()}/{progress} {size} {statistics.median(seconds[1:]) * 1e6:.1f} us", flush=True)
    pipe.recv()
    pipe.send("end")
    target.join()
    if target.exitcode:
        sys.exit(f"the target has ended with {target.exitcode}")


def main(progress: str) -> None:
    for size in SIZES:
        be_initiator(size, progress)
    files = {Path(line.split()[-1]) for line in Path("/proc/self/maps").read_text().splitlines()}
    print(*(f"library {file}" for file in files if file.name.startswith("libucp")), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1]) if sys.argv[1:] in (["thread"], ["polls"]) else sys.exit(__doc__)
