"""Sends this process's requests for UCX to rucx.

`rucx run` has the loader report each request, which cannot be turned on in a running process. Here each name has to be
claimed before it is asked for, so the names are gathered whenever Python is about to load a library.
"""

import atexit
import contextlib
import ctypes
import functools
import glob
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Any

from ._alias import ALIAS_PREFIX, alias

USUAL_NAMES = [f"libuc{part}.so{version}" for part in ("p", "s", "t", "m", "s_signal") for version in ("", ".0")]
# A wheel's copy has a hash in its name, as in libucp-b39b3ed9.so.0.0.0.
UCX_NAME = re.compile(r"libuc[pstm](_signal)?(-[0-9a-f]+)*\.so(\..*)?")
# Where auditwheel puts such copies, below a folder of sys.path.
BUNDLED = "*.libs/libuc*"


def mapped_libraries() -> list[Path]:
    """The libraries in this process whose names start as UCX's or rucx's do."""
    paths = re.findall(rb" (/.*/libr?uc[^/\n]*?)(?: \(deleted\))?\n", Path("/proc/self/maps").read_bytes())
    return [Path(os.fsdecode(path)) for path in dict.fromkeys(paths)]


def mapped_ucx() -> list[Path]:
    """The libraries of any UCX in this process, rucx's included."""
    return [file for file in mapped_libraries() if UCX_NAME.fullmatch(file.name)]


def redirect(library: Path) -> None:
    """Loads `library`, and makes it stand for every one of UCX's libraries from now on."""
    ctypes.CDLL(str(library))
    # UCC, which an MPI may link to, needs the private parts of a real libucs. They are bound to each other now, while
    # neither can meet rucx's symbols of the same names.
    with contextlib.suppress(OSError):
        ctypes.CDLL("libucc.so.1")
    known = set(mapped_ucx())
    # Being global, it also gets the calls of a program whose own UCX was loaded by a name that nobody claimed.
    ctypes.CDLL(str(library), os.RTLD_GLOBAL)

    @functools.cache
    def claim(name: str) -> None:
        if UCX_NAME.fullmatch(os.path.basename(name)):
            alias(name, library)

    def claim_bundled() -> None:
        # Programs put other things than strings there, and imports work all the same.
        for folder in map(str, sys.path):
            for path in glob.glob(os.path.join(glob.escape(folder), BUNDLED)):
                claim(os.path.basename(path))

    def report_others() -> None:
        others = [file for file in mapped_ucx() if file.parent != library.parent and file not in known]
        known.update(others)
        if others:
            warnings.warn(
                f"another UCX ({others[0]}) was loaded in a way that rucx.activate() cannot redirect, so messages may "
                "not go through rucx. Start Python with `rucx run` instead.",
                RuntimeWarning,
                stacklevel=1,
            )

    def before_event(event: str, arguments: tuple[Any, ...]) -> None:
        # Of the imports, only that of an extension module names a file.
        path = arguments[0] if event == "ctypes.dlopen" else arguments[1] if event == "import" else None
        if path and ALIAS_PREFIX not in os.fsdecode(path):
            claim(os.fsdecode(path))
            claim_bundled()
            report_others()

    for name in USUAL_NAMES:
        claim(name)
    claim_bundled()
    sys.addaudithook(before_event)
    atexit.register(report_others)
