"""nixl_transfers.py [CASE]: NIXL's transfers between two processes, each of which checks that it runs on rucx.

It prints `CASE: ok`. The case is `write_and_read` unless another is named.
"""

import os
import random
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

from nixl import nixlInvalidParamError, nixlNotFoundError, nixlRemoteDisconnectError
from nixl_agents import Agent, Child, Operation, Options

USUAL = Options()


def scattered(options: Options) -> tuple[list[int], list[int]]:
    """Half of each side's blocks, in no order, so that NIXL can merge few of them."""
    sample = random.Random(1).sample
    return sample(range(options.blocks), options.blocks // 2), sample(range(options.blocks), options.blocks // 2)


HERE, THERE = scattered(USUAL)


def connect(options: Options = USUAL) -> tuple[Agent, Child]:
    target = Child("target", options)
    initiator = Agent("initiator", options)
    initiator.meet(target.begin(Agent.card)())
    return initiator, target


def assert_reads(initiator: Agent, note: bytes = b"") -> None:
    here, there = scattered(initiator.cache.options)
    initiator.cache.reset()
    initiator.move("READ", here, there, note)
    initiator.cache.assert_copied(here, "target", there)


def assert_raises(kind: type[Exception], action: Callable[[], None]) -> None:
    with suppress(kind):
        action()
        raise AssertionError(f"there was no {kind.__name__}")


def assert_written_once_notified(target: Agent) -> None:
    assert target.take_notes(1) == [b"written"]
    here, there = scattered(target.cache.options)
    target.cache.assert_copied(there, "initiator", here)
    target.cache.reset()


def write_and_read(options: Options = USUAL) -> None:
    initiator, target = connect(options)
    checked = target.begin(assert_written_once_notified)
    initiator.move("WRITE", *scattered(options), b"written")
    checked()
    notes = target.begin(Agent.take_notes, 1)
    assert_reads(initiator, b"read")
    assert notes() == [b"read"]
    target.stop()


def no_progress_thread() -> None:
    write_and_read(Options(progress_thread=False))


def scatter_gather() -> None:
    os.environ["NIXL_UCX_SGL_ENABLE"] = "y"
    write_and_read()


def thread_pool() -> None:
    # NIXL shares only long lists among its threads.
    write_and_read(Options(blocks=8192, block_size=1024, pool_threads=2))


def sleeping_target() -> None:
    initiator, target = connect(Options(progress_thread=False))
    assert_reads(initiator)
    target.stop()


def own_memory() -> None:
    agent = Agent("alone", USUAL)
    agent.move("WRITE", [0, 2], [5, 3])
    agent.cache.assert_copied([5, 3], "alone", [0, 2])


def notifications() -> None:
    initiator, target = connect()
    sent = [b"%d" % number for number in range(20_000)] + [b"x" * (4 << 20), b"last"]
    received = target.begin(Agent.take_notes, len(sent))
    for note in sent:
        initiator.nixl.send_notif(initiator.peer, note)
    assert received() == sent
    target.stop()


def kill(target: Child) -> None:
    target.process.kill()
    target.process.join()


def assert_replaceable(initiator: Agent) -> None:
    """Recovers as vLLM does, with a new agent of the dead one's name."""
    with suppress(nixlNotFoundError):  # NIXL may have forgotten the agent already.
        initiator.nixl.remove_remote_agent(initiator.peer)
    target = Child("target", USUAL)
    initiator.meet(target.begin(Agent.card)())
    assert_reads(initiator)
    target.stop()


def death_during(operation: Operation) -> None:
    initiator, target = connect()
    initiator.move(operation, HERE, THERE)
    assert target.process.pid is not None
    os.kill(target.process.pid, signal.SIGSTOP)
    os.waitpid(target.process.pid, os.WUNTRACED)
    transfer = initiator.start(operation, HERE, THERE, b"note")
    # A direct copy needs nothing of the target, and may be over. The next transfer must then fail.
    was_running = initiator.is_running(transfer)
    kill(target)
    assert_raises(
        nixlRemoteDisconnectError,
        lambda: initiator.finish(transfer if was_running else initiator.start(operation, HERE, THERE, b"note")),
    )
    assert_replaceable(initiator)


def death_during_read() -> None:
    death_during("READ")


def death_during_write() -> None:
    death_during("WRITE")


def death_while_idle() -> None:
    initiator, target = connect()
    assert_reads(initiator)
    kill(target)
    assert_raises(nixlRemoteDisconnectError, lambda: initiator.move("READ", HERE, THERE, b"note"))
    assert_replaceable(initiator)


def orderly_exit() -> None:
    initiator, target = connect()
    assert_reads(initiator)
    target.stop()
    assert_raises(nixlRemoteDisconnectError, lambda: initiator.move("READ", HERE, THERE, b"note"))


def deregistered() -> None:
    initiator, target = connect()
    assert_reads(initiator)
    for region in (0, 1):
        target.begin(Agent.deregister, region)()
    assert_raises(nixlInvalidParamError, lambda: initiator.move("READ", HERE, THERE))
    target.stop()


def partly_deregistered() -> None:
    """NIXL watches only a transfer's last get and the flush, and here both would succeed by themselves."""
    initiator, target = connect()
    target.begin(Agent.deregister, 0)()
    one_of_each_region = [0, USUAL.blocks - 1]
    assert_raises(nixlInvalidParamError, lambda: initiator.move("READ", one_of_each_region, one_of_each_region))
    target.stop()


def reset_cache(agent: Agent) -> None:
    agent.cache.reset()


def abandoned() -> None:
    """Transfers that are released while they run, as those of an aborted request are, leave the agents usable."""
    initiator, target = connect()
    for _ in range(10):
        initiator.start("READ", HERE, THERE).release()
        initiator.start("WRITE", HERE, THERE).release()
    initiator.move("READ", HERE[:1], THERE[:1])
    target.begin(reset_cache)()
    assert_reads(initiator)
    target.stop()


if __name__ == "__main__":
    case = sys.argv[1] if len(sys.argv) > 1 else "write_and_read"
    globals()[case]()
    print(f"{case}: ok")
