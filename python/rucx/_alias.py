"""Makes the dynamic loader answer a request for one library with another that is loaded already.

Before it looks for a file, the loader compares the requested name, be it a path or not, with the soname of every loaded
library. So it is enough to load an empty library that has the name as its soname and depends on the real one.
"""

import ctypes
import os
import struct
import tempfile
from pathlib import Path

# How the names of the empty libraries start.
ALIAS_PREFIX = "rucx-alias-"

# The parts of 64-bit ELF that the loader needs, by their names in <elf.h>.
HEADER = struct.Struct("=16sHHIQQQIHHHHHH")
SEGMENT = struct.Struct("=IIQQQQQQ")
ENTRY = struct.Struct("=qQ")
SYMBOL_SIZE = 24
PT_LOAD, PT_DYNAMIC, PT_GNU_STACK = 1, 2, 0x6474E551
DT_NULL, DT_NEEDED, DT_HASH, DT_STRTAB, DT_SYMTAB, DT_STRSZ, DT_SYMENT, DT_SONAME = 0, 1, 4, 5, 6, 10, 11, 14
READ_WRITE = 6


def alias(name: str, library: Path) -> None:
    """From now on, a request for `name` gets the symbols of `library`."""
    with tempfile.NamedTemporaryFile(prefix=ALIAS_PREFIX) as file:
        file.write(_empty_library(name, library))
        file.flush()
        ctypes.CDLL(file.name)


def _empty_library(soname: str, needed: Path) -> bytes:
    """A library with no code and no symbols, for the same processor as `needed`."""
    with needed.open("rb") as model:
        identity, kind, machine, version, _, _, _, flags, *_ = HEADER.unpack(model.read(HEADER.size))
    symbols = bytes(SYMBOL_SIZE)
    hashes = struct.pack("=4I", 1, 1, 0, 0)  # one bucket and one chain, both empty
    strings = b"\0" + os.fsencode(needed) + b"\0" + os.fsencode(soname) + b"\0"

    segment_count, entry_count = 3, 8
    entries_at = HEADER.size + segment_count * SEGMENT.size
    symbols_at = entries_at + entry_count * ENTRY.size
    hashes_at = symbols_at + len(symbols)
    strings_at = hashes_at + len(hashes)

    def segment(kind: int, start: int, end: int, alignment: int) -> bytes:
        return SEGMENT.pack(kind, READ_WRITE, start, start, start, end - start, end - start, alignment)

    parts = [
        HEADER.pack(
            identity,
            kind,
            machine,
            version,
            0,
            HEADER.size,
            0,
            flags,
            HEADER.size,
            SEGMENT.size,
            segment_count,
            0,
            0,
            0,
        ),
        segment(PT_LOAD, 0, strings_at + len(strings), os.sysconf("SC_PAGESIZE")),
        segment(PT_DYNAMIC, entries_at, symbols_at, 8),
        # Without it the loader would make every stack executable, or refuse the library.
        segment(PT_GNU_STACK, 0, 0, 16),
        ENTRY.pack(DT_NEEDED, 1),
        ENTRY.pack(DT_SONAME, strings.index(b"\0", 1) + 1),
        ENTRY.pack(DT_SYMTAB, symbols_at),
        ENTRY.pack(DT_SYMENT, SYMBOL_SIZE),
        ENTRY.pack(DT_HASH, hashes_at),
        ENTRY.pack(DT_STRTAB, strings_at),
        ENTRY.pack(DT_STRSZ, len(strings)),
        ENTRY.pack(DT_NULL, 0),
    ]
    return b"".join([*parts, symbols, hashes, strings])
