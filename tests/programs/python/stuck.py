"""stuck.py CASE: a job that says `stuck`, and then is. The tests find a line's number by the comment at its end."""

import importlib
import os
import signal
import sys
import time


def mpi4py() -> None:
    """The last rank receives while the others are in a barrier."""
    world = importlib.import_module("mpi4py.MPI").COMM_WORLD
    world.Barrier()
    print("stuck", flush=True)
    if world.rank == world.size - 1:
        world.Recv(bytearray(4), source=0)  # the receive
    world.Barrier()  # the barrier


def nixl() -> None:
    """The target of a read has been stopped."""
    from nixl_agents import Agent, Child, Options

    options = Options(blocks=8)
    agent, target = Agent("initiator", options), Child("target", options)
    agent.meet(target.begin(Agent.card)())
    agent.move("READ", [0], [0])
    assert target.process.pid
    os.kill(target.process.pid, signal.SIGSTOP)
    os.waitid(os.P_PID, target.process.pid, os.WSTOPPED | os.WNOWAIT)
    transfer = agent.start("READ", [1], [1])
    print("stuck", flush=True)
    while True:
        agent.is_running(transfer)  # the poll


def endless_task() -> None:
    print("stuck", flush=True)
    time.sleep(3600)  # the task


def dask() -> None:
    """A task never ends."""
    from distributed import Client, LocalCluster

    cluster = LocalCluster(n_workers=1, threads_per_worker=1, protocol="ucx", host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster) as client:
        client.submit(endless_task).result()  # the result


if __name__ == "__main__":
    globals()[sys.argv[1]]()
