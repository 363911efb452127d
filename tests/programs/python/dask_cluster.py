"""dask_cluster.py CASE: a Dask cluster of two workers on the protocol `ucx`. It prints `CASE: ok`."""

import os
import signal
import sys

import dask.array
import numpy
from checks import PATIENCE, assert_on_rucx, wait_until
from distributed import Client, LocalCluster, wait


def workers(client: Client) -> list[str]:
    return list(client.scheduler_info()["workers"])


def compute(client: Client) -> None:
    assert sum(client.gather(client.map(abs, range(-100, 0)))) == 5050

    first, second = workers(client)
    count = 4 << 20
    numbers = client.submit(numpy.arange, count, workers=[first])
    assert client.submit(numpy.sum, numbers, workers=[second]).result() == count * (count - 1) // 2

    side = 1024
    square = dask.array.arange(side**2, chunks=side**2 // 4).reshape(side, side).rechunk(side // 4)
    expected = numpy.arange(side**2).reshape(side, side)
    assert numpy.array_equal((square - 2 * square.T).compute(), expected - 2 * expected.T)


def killed_worker(client: Client) -> None:
    """What the dead worker held is computed again, and its replacement joins."""
    victim, _ = workers(client)
    lost = client.submit(numpy.arange, 1000, workers=[victim], allow_other_workers=True)
    wait(lost)
    assert list(client.who_has(lost)[lost.key]) == [victim]
    os.kill(client.run(os.getpid)[victim], signal.SIGKILL)
    wait_until("the scheduler has noticed the death", lambda: victim not in workers(client))
    assert client.submit(numpy.sum, lost).result(PATIENCE) == 499_500
    client.wait_for_workers(2, PATIENCE)
    compute(client)


if __name__ == "__main__":
    case = sys.argv[1]
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, protocol="ucx", host="127.0.0.1", dashboard_address=None
        ) as cluster,
        Client(cluster) as client,
    ):
        globals()[case](client)
        assert all(address.startswith("ucx://") for address in workers(client))
        assert_on_rucx()
        client.run(assert_on_rucx)
    print(f"{case}: ok")
