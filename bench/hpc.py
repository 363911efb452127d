"""LAMMPS and the HPC Challenge: their results, and the times that they report for communication."""

import re
import subprocess
import sys
from pathlib import Path

from measuring import HERE, LEVEL, TESTS_BIN, Command, Library, Row, Run, Setup, Suite, micros, open_mpi_on, output

# A row's size is its atoms, four to a cell. (cells along an edge, steps)
LAMMPS: dict[Row, tuple[int, int]] = {
    ("lammps", 4 * cells**3): (cells, steps) for cells, steps in ((6, 2000), (16, 100))
}
# The order of the matrix in hpccinf.txt, from which hpcc works out the other sizes. It is the size of those rows.
ORDER = 600
# (the name in hpcc's summary, its unit)
HPCC: dict[Row, tuple[str, str]] = {
    ("pingpong", 8): ("AvgPingPongLatency_usec", "us"),
    ("pingpong", 2_000_000): ("AvgPingPongBandwidth_GBytes", "GB/s"),
    ("ring", 8): ("NaturallyOrderedRingLatency_usec", "us"),
    ("ring", 2_000_000): ("NaturallyOrderedRingBandwidth_GBytes", "GB/s"),
    ("ptrans", ORDER): ("PTRANS_time", "s"),
    ("random_access", ORDER): ("MPIRandomAccess_time", "s"),
}
HPCC_RESULTS = ["Success", "HPL_N", "HPL_RnormI", "HPL_Xnorm1", "HPL_XnormI", "PTRANS_residual", "MPIFFT_maxErr"]
HPCC_RESULTS += ["MPIRandomAccess_Errors", "MPIRandomAccess_LCG_Errors"]


def lammps(launcher: Command, row: Row) -> Run:
    cells, steps = LAMMPS[row]
    variables = ["-var", "cells", str(cells), "-var", "steps", str(steps)]
    text = output([*launcher, "lmp", "-log", "none", "-in", HERE / "liquid.lammps", *variables])
    # The columns are the least, mean and greatest of the ranks' seconds.
    seconds = re.search(r"^Comm +\| +\S+ +\| +(\S+)", text, re.MULTILINE)
    states = re.findall(r"^state +(\d+) +(.*)$", text, re.MULTILINE)
    if not (seconds and states):
        sys.exit(f"{text[-2000:]}\nLAMMPS has not printed its times and states")
    return Run({row: float(seconds[1]) * 1e6}, {f"{row[1]} atoms at step {step}": state for step, state in states})


def hpcc(launcher: Command, folder: Path) -> Run:
    # It appends to this.
    report = folder / "hpccoutf.txt"
    report.write_text("")
    output([*launcher, "hpcc"], folder)
    summary = dict(re.findall(r"^(\w+)=(\S+)$", report.read_text(), re.MULTILINE))
    if (summary.get("Success"), summary.get("HPL_N")) != ("1", str(ORDER)):
        sys.exit(f"{report.read_text()[-2000:]}\nhpcc has failed its own checks, or has not read its input")
    times = {row: micros(row[1], float(summary[name]), unit) for row, (name, unit) in HPCC.items()}
    return Run(times, {name: summary[name] for name in HPCC_RESULTS})


def hpc(setup: Setup) -> Suite:
    """Debian's LAMMPS and hpcc on two ranks of Open MPI, against the same on UCX 1.22"""
    subprocess.run([TESTS_BIN / "peers", "--also", "lammps", "hpcc"], check=True, stdout=subprocess.DEVNULL)
    (setup.scratch / "hpccinf.txt").symlink_to(HERE / "hpccinf.txt")

    def measure(library: Library) -> Run:
        launcher = open_mpi_on(setup.or_ucx(library), 2, "--bind-to", "core", "-x", "OMP_NUM_THREADS=1")
        runs = [*(lammps(launcher, row) for row in LAMMPS), hpcc(launcher, setup.scratch)]
        return Run(
            {row: time for run in runs for row, time in run.times.items()},
            {name: result for run in runs for name, result in run.results.items()},
        )

    return Suite(dict.fromkeys([*LAMMPS, *HPCC], LEVEL), measure)
