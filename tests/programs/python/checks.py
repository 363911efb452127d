"""What the Python test programs share."""

import mmap
import time
from collections.abc import Callable
from pathlib import Path

PATIENCE = 60
"""The seconds after which a wait counts as a hang."""


def wait_until(what: str, condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting until {what}")
        time.sleep(0.001)


def assert_on_rucx() -> None:
    """Asserts that this process has loaded a libucp, and that each one it has loaded is rucx."""
    mappings = [line.split(None, 5) for line in Path("/proc/self/maps").read_text().splitlines()]
    files = {Path(fields[5]) for fields in mappings if len(fields) == 6}
    libraries = [file for file in files if file.name.startswith("libucp")]
    assert libraries, "no libucp is loaded"
    for library in libraries:
        # The file is read, since the loader would answer a request for any libucp with rucx.
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as image:
            assert image.find(b"\0rucx_gmem_") >= 0, f"{library} is loaded, and is not rucx"
