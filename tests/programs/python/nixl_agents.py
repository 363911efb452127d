"""NIXL agents that each own a cache of blocks in host memory, in this process or in a child."""

import ctypes
import mmap
import multiprocessing
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Concatenate, Literal, ParamSpec, TypeAlias, TypeVar, cast

from checks import PATIENCE, assert_on_rucx, wait_until
from nixl import nixl_agent, nixl_agent_config

Operation: TypeAlias = Literal["READ", "WRITE"]
Transfer: TypeAlias = Any
Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Options:
    blocks: int = 512
    block_size: int = 16 << 10
    progress_thread: bool = True
    pool_threads: int = 0


class Cache:
    """Blocks of memory, whose first contents follow from a name."""

    def __init__(self, name: str, options: Options) -> None:
        self.name = name
        self.options = options
        self.memory = mmap.mmap(-1, options.blocks * options.block_size, mmap.MAP_PRIVATE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self.reset()

    def first_contents(self, name: str, block: int) -> bytes:
        return random.Random(f"{name} {block}").randbytes(self.options.block_size)

    def reset(self) -> None:
        self.memory[:] = b"".join(self.first_contents(self.name, block) for block in range(self.options.blocks))

    def assert_copied(self, blocks: Sequence[int], source: str, source_blocks: Sequence[int]) -> None:
        """Asserts that `blocks` hold what the cache `source` had in `source_blocks`, and that no other has changed."""
        origins = dict(zip(blocks, source_blocks, strict=True))
        size = self.options.block_size
        for block in range(self.options.blocks):
            origin = (source, origins[block]) if block in origins else (self.name, block)
            is_right = self.memory[block * size : (block + 1) * size] == self.first_contents(*origin)
            assert is_right, f"block {block} of {self.name} is not {origin}"


@dataclass(frozen=True)
class Card:
    """What a peer needs to reach an agent."""

    metadata: bytes
    address: int


class Agent:
    """An agent whose cache is registered as two regions, as two layers of a model would be."""

    def __init__(self, name: str, options: Options) -> None:
        config = nixl_agent_config(
            enable_prog_thread=options.progress_thread, num_threads=options.pool_threads, backends=["UCX"]
        )
        self.nixl = nixl_agent(name, config)
        assert_on_rucx()
        self.cache = Cache(name, options)
        half = len(self.cache.memory) // 2
        self.regions = [self.nixl.register_memory([(self.cache.address + at, half, 0, "")], "DRAM") for at in (0, half)]
        self.peer = name
        self.peer_address = self.cache.address

    def card(self) -> Card:
        return Card(self.nixl.get_agent_metadata(), self.cache.address)

    def meet(self, card: Card) -> None:
        self.peer = self.nixl.add_remote_agent(card.metadata)
        self.peer_address = card.address

    def start(self, operation: Operation, here: Sequence[int], there: Sequence[int], note: bytes = b"") -> Transfer:
        size = self.cache.options.block_size
        local, remote = (
            self.nixl.get_xfer_descs([(address + block * size, size, 0) for block in blocks], "DRAM")
            for address, blocks in ((self.cache.address, here), (self.peer_address, there))
        )
        transfer = self.nixl.initialize_xfer(operation, local, remote, self.peer, note)
        self.nixl.transfer(transfer)
        return transfer

    def is_running(self, transfer: Transfer) -> bool:
        return bool(self.nixl.check_xfer_state(transfer) == "PROC")

    def finish(self, transfer: Transfer) -> None:
        """Waits for a transfer. NIXL raises if it fails."""
        wait_until("the transfer has ended", lambda: not self.is_running(transfer))
        assert self.nixl.check_xfer_state(transfer) == "DONE"
        transfer.release()

    def move(self, operation: Operation, here: Sequence[int], there: Sequence[int], note: bytes = b"") -> None:
        self.finish(self.start(operation, here, there, note))

    def take_notes(self, count: int) -> list[bytes]:
        notes: list[bytes] = []

        def have_arrived() -> bool:
            notes.extend(note for batch in self.nixl.get_new_notifs().values() for note in batch)
            return len(notes) >= count

        wait_until(f"{count} notifications have arrived", have_arrived)
        return notes

    def deregister(self, region: int) -> None:
        self.nixl.deregister_memory(self.regions[region])


def serve(pipe: Connection, name: str, options: Options) -> None:
    agent = Agent(name, options)
    while call := pipe.recv():
        function, arguments, keywords = call
        pipe.send(function(agent, *arguments, **keywords))


class Child:
    """An agent in a child process, which makes no call to NIXL but those that it is asked to."""

    def __init__(self, name: str, options: Options) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, other_end = context.Pipe()
        self.process = context.Process(target=serve, args=(other_end, name, options), daemon=True)
        self.process.start()
        other_end.close()

    def begin(
        self,
        function: Callable[Concatenate[Agent, Arguments], Answer],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Callable[[], Answer]:
        """Starts `function` on the child's agent. Calling what is returned waits for the answer."""

        def answer() -> Answer:
            assert self.pipe.poll(PATIENCE), "the child does not answer"
            return cast(Answer, self.pipe.recv())

        self.pipe.send((function, arguments, keywords))
        return answer

    def stop(self) -> None:
        self.pipe.send(None)
        self.process.join(PATIENCE)
        assert self.process.exitcode == 0, f"the child ended with {self.process.exitcode}"
