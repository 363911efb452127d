"""What a suite of `compare` is, and how it runs a program on a library and reads its times."""

import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeAlias, TypeVar

# A name and a size, which is in bytes unless the suite says otherwise.
Row: TypeAlias = tuple[str, int]
# A time in microseconds, or a target, for each row.
Figures: TypeAlias = dict[Row, float]
# The folder of a build of rucx, or None for the peer.
Library: TypeAlias = Path | None
Command: TypeAlias = Sequence[str | Path]
Value = TypeVar("Value")

HERE = Path(__file__).resolve().parent
TESTS_BIN = HERE.parent / "tests/bin"
LEVEL = 0.95  # no slower, within noise

OPEN_MPI = ["mpiexec.openmpi", "--allow-run-as-root"]
ON_UCP = ["--mca", "pml", "ucx", "--mca", "osc", "ucx"]
ON_UCP += ["--mca", "pml_ucx_tls", "any", "--mca", "pml_ucx_devices", "any"]


@dataclass(frozen=True)
class Run:
    times: Figures
    # What the program has computed, which must not depend on the library.
    results: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Suite:
    targets: Figures
    measure: Callable[[Library], Run]


@dataclass(frozen=True)
class Setup:
    tls: Literal["shm", "tcp"]
    peers: Path
    scratch: Path

    def pick(self, table: Mapping[Row, tuple[Value, Value]]) -> dict[Row, Value]:
        """This transport's column of a table that has shared memory's first."""
        return {row: on_shm if self.tls == "shm" else on_tcp for row, (on_shm, on_tcp) in table.items()}

    def or_ucx(self, library: Library) -> Path:
        return library or self.peers / "openmpi/lib"

    def compile(self, mpi: str, source: str, optimisation: str = "-O2") -> Path:
        program = self.scratch / Path(source).stem
        subprocess.run([f"mpicc.{mpi}", optimisation, HERE / source, "-o", program], check=True)
        return program


def preload(folder: Path) -> list[str]:
    return ["env", "LD_PRELOAD=" + ":".join(f"{folder}/libuc{c}.so.0" for c in "pstm")]


def open_mpi_on(folder: Path, ranks: int, *options: str) -> list[str]:
    """The launcher of a program whose ranks use the libucp in `folder`."""
    return [*OPEN_MPI, "-n", str(ranks), *options, *ON_UCP, *preload(folder)]


def output(command: Command, folder: Path | None = None) -> str:
    confined: Command = [TESTS_BIN / "lo", "timeout", "-k", "2", "60", *command]
    done = subprocess.run(confined, stdin=subprocess.DEVNULL, capture_output=True, text=True, cwd=folder)
    # UCX under MPICH sometimes hangs in MPI_Finalize, after every row is out; the rows are checked by name.
    if done.returncode not in (0, 124):
        sys.exit(f"{done.stdout[-2000:]}{done.stderr[-2000:]}\nfailed: {' '.join(map(str, command))}")
    return done.stdout


def micros(size: int, value: float, unit: str) -> float:
    """The time of one operation on `size` bytes."""
    if unit in ("us", "s"):
        return value * (1e6 if unit == "s" else 1)
    return {"GB/s": size / 1e3, "Mmsg/s": 1}[unit] / value


def read_rows(text: str, home: Path | None) -> Run:
    """Reads what one of our programs has printed. The libucp that it has loaded must lie under `home`, if given."""
    lines = [line.split() for line in text.splitlines() if line.strip()]
    loaded = {Path(line[1]) for line in lines if line[0] == "library"}
    if home and not (loaded and all(file.is_relative_to(home.resolve()) for file in loaded)):
        sys.exit(f"expected the libucp in {home}, but the program loaded {loaded}")
    rows = (line for line in lines if line[-1] in ("us", "GB/s", "Mmsg/s"))
    return Run({(name, int(size)): micros(int(size), float(value), unit) for name, size, value, unit in rows})
