"""The suites of `compare`, and their targets."""

import os
import subprocess
from collections.abc import Callable
from pathlib import Path

from hpc import hpc
from measuring import (
    HERE,
    LEVEL,
    ON_UCP,
    OPEN_MPI,
    TESTS_BIN,
    Command,
    Figures,
    Library,
    Row,
    Run,
    Setup,
    Suite,
    open_mpi_on,
    output,
    preload,
    read_rows,
)

K, M = 1 << 10, 1 << 20
MPICH = ["mpiexec.mpich", "-n", "2"]
# (row, bytes): (shm, tcp). They come from the limits that limits.c measures.
MPICH_TARGETS: dict[Row, tuple[float, float]] = {
    ("latency", 8): (1.15, LEVEL),
    ("latency", K): (1.3, LEVEL),
    ("latency", 8 * K): (1.7, 1.1),
    ("latency", 64 * K): (1.6, 1.7),
    ("latency", M): (1.7, 3.0),
    ("rate", 8): (1.5, 10.0),
    ("bandwidth", 4 * K): (1.2, 3.0),
    ("bandwidth", 64 * K): (1.5, 2.5),
    ("bandwidth", M): (1.8, 2.5),
    ("bandwidth", 16 * M): (1.8, 2.0),
    ("deep_match", 8): (10.0, 10.0),
    ("put_flush", 8): (1.3, 1.2),
    ("allreduce", 8): (1.2, LEVEL),
    ("crowded", 8): (100.0, 100.0),
    **dict.fromkeys(
        [("exchange", 8), ("exchange", 64 * K), ("exchange", M), ("halo", 4 * K), ("halo", 64 * K), ("lone_send", 8)],
        (LEVEL, LEVEL),
    ),
}
APP_TARGETS: dict[Row, tuple[float, float]] = {
    ("dialogue", 8): (1.15, LEVEL),
    ("dialogue", 8 * K): (1.5, LEVEL),
    ("dialogue", 64 * K): (1.5, 1.5),
    ("dialogue", M): (1.5, 2.0),
    ("swap", 8): (1.15, LEVEL),
    ("swap", 16 * K): (1.3, 1.2),
    ("swap", M): (1.1, 2.0),
    ("feed", 64): (1.5, 4.0),
    ("feed", 4 * K): (1.3, 2.0),
    ("feed", 256 * K): (1.3, 2.0),
    ("strided", 64 * K): (1.3, 1.5),
    ("strided", 16 * M): (1.3, 1.5),
    ("put", M): (1.5, 2.0),
    ("get", M): (1.5, 2.0),
    ("allreduce", M): (1.1, 1.5),
}
# With NIXL's default progress threads, which spin and so crowd two cores, and with a target that polls instead.
NIXL_TARGETS: Figures = {
    (f"{operation}/{progress}", size): target
    for progress, small, large in (("thread", 9.0, 4.0), ("polls", 6.0, 2.5))
    for operation in ("read", "write")
    for size, target in ((4 * K, small), (32 * K, large), (128 * K, large))
}
# (test, bytes): ((iterations, target) for shm, the same for tcp)
PERFTEST = {
    ("tag_lat", 8): ((300_000, 1.3), (20_000, LEVEL)),
    ("tag_bw", 8): ((3_000_000, 3.0), (100_000, 10.0)),
    ("ucp_am_lat", 8): ((300_000, 1.25), (20_000, LEVEL)),
    ("ucp_am_bw", 8): ((3_000_000, 3.0), (100_000, 10.0)),
    ("tag_bw", 16 * M): ((60, 1.8), (30, 2.0)),
    ("ucp_put_bw", 8): ((5_000_000, 1.2), (100_000, 10.0)),
    ("ucp_fadd", 8): ((2_000_000, 1.2), (20_000, LEVEL)),
}


def mpi_bench(launcher: list[str], bind: str, library: Path | None, program: Path, tls: str) -> Run:
    """`library` is None where MPI uses its own transports."""
    rank: Command = [*(preload(library) if library else []), program]
    text = output([*launcher, bind, "core", *rank, tls])
    text += output([*launcher, bind, "none", "taskset", "-c", "0", *rank, "crowded"])
    return read_rows(text, library)


def oversubscribed(ranks: int, library: Path, command: Command) -> str:
    return output([*open_mpi_on(library, ranks, "--oversubscribe"), *command])


def mpich(setup: Setup) -> Suite:
    """mpi_bench.c under Debian's MPICH, against the same on UCX 1.22"""
    program = setup.compile("mpich", "mpi_bench.c")
    return Suite(
        setup.pick(MPICH_TARGETS),
        lambda library: mpi_bench(MPICH, "-bind-to", setup.or_ucx(library), program, setup.tls),
    )


def openmpi(setup: Setup) -> Suite:
    """mpi_bench.c under Debian's Open MPI, against its own shared-memory and TCP transports"""
    program = setup.compile("openmpi", "mpi_bench.c")
    btl = "self,vader" if setup.tls == "shm" else "self,tcp --mca osc pt2pt"
    native = f"--mca pml ob1 --mca btl_tcp_if_include lo --mca btl {btl}".split()

    def measure(library: Library) -> Run:
        launcher = [*OPEN_MPI, "-n", "2", *(ON_UCP if library else native)]
        return mpi_bench(launcher, "--bind-to", library, program, setup.tls)

    return Suite(dict.fromkeys(MPICH_TARGETS, LEVEL), measure)


def apps(setup: Setup) -> Suite:
    """app_bench.c, whose ranks write and read their data, under Debian's MPICH, against the same on UCX 1.22"""
    # Its loops over the data are to be vectorised, as an application's are.
    program = setup.compile("mpich", "app_bench.c", "-O3")

    def measure(library: Library) -> Run:
        folder = setup.or_ucx(library)
        return read_rows(output([*MPICH, "-bind-to", "core", *preload(folder), program, setup.tls]), folder)

    return Suite(setup.pick(APP_TARGETS), measure)


def nixl(setup: Setup) -> Suite:
    """NIXL's wheel moving a KV cache under `rucx run`, against the UCX 1.23 that the wheel brings"""
    venv = Path(subprocess.check_output([TESTS_BIN / "consumers", "venv"], text=True).strip()) / "venv"
    # The RDMA module of the wheel's UCX loads a libnl that crashes at exit.
    os.environ |= {"UCX_MODULES": "^ib", "NIXL_LOG_LEVEL": "WARN"}
    if setup.tls == "shm":
        # NIXL asks to hear of a peer's errors, for which UCX needs TCP beside CMA.
        os.environ["UCX_TLS"] = "all"

    def measure(library: Library) -> Run:
        launcher: Command = [library.parents[2] / "bin/rucx", "run"] if library else []
        bench: Command = [*launcher, venv / "bin/python", "-B", HERE / "nixl_bench.py"]
        return read_rows("".join(output([*bench, progress]) for progress in ("thread", "polls")), library or venv)

    return Suite(NIXL_TARGETS, measure)


def perftest(setup: Setup) -> Suite:
    """UCX 1.22's ucx_perftest, against the same on UCX 1.22"""
    tests = setup.pick(PERFTEST)
    pair = (
        '"${@:4}" -c 0 >/dev/null & until ss -ltn | grep -q 13337; do sleep .01; done; '
        '"${@:4}" 127.0.0.1 -c 1 -f -v -t $1 -s $2 -n $3 -w $(($3 / 10)); wait $!'
    )

    def measure(library: Library) -> Run:
        program: Command = [*preload(setup.or_ucx(library)), setup.peers / "openmpi/bin/ucx_perftest"]
        times = {}
        for (test, size), (iterations, _) in tests.items():
            text = output(["bash", "-c", pair, "pair", test, str(size), str(iterations), *program])
            times[test, size] = 1e6 / float(text.strip().splitlines()[-1].split(",")[-1])
        return Run(times)

    return Suite({row: target for row, (_, target) in tests.items()}, measure)


def alltoall(setup: Setup) -> Suite:
    """64 ranks of Debian's Open MPI that each send to all, against the same on UCX 1.22"""
    program, ranks = setup.compile("openmpi", "all_to_all.c"), 64

    def measure(library: Library) -> Run:
        folder = setup.or_ucx(library)
        return read_rows(oversubscribed(ranks, folder, [program]), folder)

    return Suite({("first", ranks): 1.0, ("later", ranks): 1.0}, measure)


def ranks(setup: Setup) -> Suite:
    """16 ranks with six neighbours each, and eight senders to one, under Open MPI, against the same on UCX 1.22"""
    program, counts = setup.compile("openmpi", "many_ranks.c", "-O3"), {"neighbours": 16, "fan_in": 9}

    def measure(library: Library) -> Run:
        folder = setup.or_ucx(library)
        texts = [oversubscribed(count, folder, [program, name, setup.tls]) for name, count in counts.items()]
        return read_rows("".join(texts), folder)

    return Suite(dict.fromkeys(counts.items(), 1.0), measure)


SUITES: dict[str, Callable[[Setup], Suite]] = {
    make.__name__: make for make in (apps, nixl, mpich, openmpi, perftest, alltoall, ranks, hpc)
}
