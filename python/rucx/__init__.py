"""Runs this Python process on rucx, where it cannot be started with `rucx run`, as in a notebook.

Call `rucx.activate()` before `import nixl`, `import ucxx` or `from mpi4py import MPI`.
"""

import ctypes
import importlib.metadata
import os
import subprocess
import sys
import warnings
from pathlib import Path

from . import _loader

__all__ = ["activate"]

_is_active = False


def activate(*, all_traffic: bool = False) -> None:
    """Puts rucx in the place of UCX in this process, and in the processes that it starts from now on.

    `all_traffic` is `rucx run --all-traffic`. A second call, or one under `rucx run`, does nothing.

    Raises RuntimeError, and changes nothing, if the process has loaded another UCX or started MPI without rucx.
    """
    global _is_active
    if _is_active or any(file.name == "librucx-audit.so" for file in _loader.mapped_libraries()):
        return
    libraries = Path(_rucx("prefix").removesuffix("\n"), "lib")
    _refuse_if_late(libraries)
    listing = _rucx("run", *["--all-traffic"] * all_traffic, "/usr/bin/env", "-0")

    _loader.redirect(libraries / "libucp.so.0")
    ctypes.CDLL(str(libraries / "librucx-spawn.so"), os.RTLD_GLOBAL)
    for entry in listing.split("\0")[:-1]:
        name, _, value = entry.partition("=")
        os.environ[name] = value
    _is_active = True


def _refuse_if_late(libraries: Path) -> None:
    loaded = _loader.mapped_ucx()
    mpi = sys.modules.get("mpi4py.MPI")
    if others := [file for file in loaded if file.parent != libraries]:
        cause = f"another UCX is loaded already ({others[0]})"
    elif not loaded and mpi and mpi.Is_initialized():
        cause = "MPI has started already, without rucx"
    else:
        return
    raise RuntimeError(
        f"rucx.activate() came too late: {cause}. Restart Python, or the notebook's kernel, and call it before you "
        "import nixl, ucxx or mpi4py. You can also start Python with `rucx run`."
    )


def _rucx(*arguments: str) -> str:
    """The output of the command that was installed with this package, which need not be on PATH."""
    files = importlib.metadata.files("rucx") or []
    command = next((str(file.locate()) for file in files if file.match("bin/rucx")), None)
    if command is None or not os.path.exists(command):
        raise RuntimeError("the rucx command is not beside this package: install it with pip, and without --target")
    finished = subprocess.run([command, *arguments], env=os.environ, capture_output=True, check=False)
    notes = os.fsdecode(finished.stderr).strip()
    if finished.returncode != 0:
        raise RuntimeError(notes or f"{command} ended with status {finished.returncode}")
    if notes:
        warnings.warn(notes, RuntimeWarning, stacklevel=3)
    return os.fsdecode(finished.stdout)
