"""Rank 0 polls the MPI until the file `go` appears, and then prints its longest pause."""

import importlib
import os
import time

world = importlib.import_module("mpi4py.MPI").COMM_WORLD
world.Barrier()
if world.rank == 0:
    print("polling", flush=True)
    longest, last = 0.0, time.monotonic()
    while not os.path.exists("go"):
        world.Iprobe()
        now = time.monotonic()
        longest, last = max(longest, now - last), now
    print("longest pause", longest)
while not os.path.exists("go"):
    time.sleep(1)
