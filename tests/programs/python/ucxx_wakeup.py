"""Round trips between two idle UCXX processes, in the progress mode that Dask chooses.

That mode arms the worker once, and then progresses it when its descriptor is readable or a timer runs out. The timer
is turned off here, so a lost wake-up is a hang.
"""

import asyncio
import multiprocessing
import select
from multiprocessing.connection import Connection

import ucxx
from checks import PATIENCE, assert_on_rucx
from ucxx._lib_async.continuous_ucx_progress import BlockingMode
from ucxx._lib_async.endpoint import Endpoint

SIZES = [8] * 10 + [100_000, 4 << 20, 8]


def start() -> None:
    assert BlockingMode.__init__.__defaults__ == (1.0,), "UCXX sets its timer in some other way"
    BlockingMode.__init__.__defaults__ = (100.0 * PATIENCE,)
    ucxx.init(progress_mode="blocking")
    assert_on_rucx()


async def fall_asleep() -> None:
    """Returns once the descriptor has stopped asking for progress, and the peer has had time to do the same."""
    descriptor = ucxx.core._get_ctx().worker.epoll_file_descriptor
    await asyncio.sleep(0.02)
    while select.select([descriptor], [], [], 0)[0]:
        await asyncio.sleep(0.02)


async def answer(pipe: Connection) -> None:
    start()
    finished = asyncio.Event()

    async def echo(endpoint: Endpoint) -> None:
        for size in SIZES:
            message = bytearray(size)
            await endpoint.recv(message)
            await fall_asleep()
            await endpoint.send(message)
        await endpoint.recv(bytearray(1))
        finished.set()

    listener = ucxx.create_listener(echo)
    pipe.send(listener.port)
    await finished.wait()


def serve(pipe: Connection) -> None:
    asyncio.run(asyncio.wait_for(answer(pipe), PATIENCE))


async def ask(port: int) -> None:
    start()
    endpoint = await ucxx.create_endpoint("127.0.0.1", port)
    for number, size in enumerate(SIZES, 1):
        message, echo = bytearray([number]) * size, bytearray(size)
        await fall_asleep()
        await endpoint.send(message)
        await endpoint.recv(echo)
        assert echo == message
    await endpoint.send(bytearray(1))


if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    pipe, other_end = context.Pipe()
    server = context.Process(target=serve, args=(other_end,), daemon=True)
    server.start()
    other_end.close()
    asyncio.run(asyncio.wait_for(ask(pipe.recv()), PATIENCE))
    server.join(PATIENCE)
    assert server.exitcode == 0, f"the server ended with {server.exitcode}"
    print("idle_round_trips: ok")
