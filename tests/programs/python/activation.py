"""activation.py CASE: what `rucx.activate()` does for a process that was not started by `rucx run`.

It prints `CASE: ok`. The imports are inside the cases because their order is what is tested.
"""

import ctypes
import importlib
import importlib.util
import os
import sys
import warnings
from pathlib import Path

import rucx
from checks import assert_on_rucx


def folder_of(package: str) -> Path:
    found = importlib.util.find_spec(package)
    assert found and found.origin
    return Path(found.origin).parent


def assert_no_other_ucx() -> None:
    """Stricter than `assert_on_rucx`: not even another libucs is loaded."""
    assert_on_rucx()
    others = [line for line in Path("/proc/self/maps").read_text().splitlines() if "/libuc" in line]
    assert not [line for line in others if "/rucx/lib/" not in line and "libucxx" not in line], others


def nixl() -> None:
    # NIXL appears only after the call, as it does when a notebook installs it.
    packages = str(folder_of("nixl").parent)
    sys.path.remove(packages)
    rucx.activate()
    sys.path.append(packages)
    importlib.import_module("nixl_transfers").write_and_read()
    assert_no_other_ucx()


def dask() -> None:
    rucx.activate()
    from distributed import Client, LocalCluster

    cluster = LocalCluster(n_workers=1, threads_per_worker=1, protocol="ucx", host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster) as client:
        assert client.submit(bytes.upper, b"ab" * 500_000).result() == b"AB" * 500_000
        (worker,) = client.run(assert_on_rucx)
        assert worker.startswith("ucx://"), worker
    assert_no_other_ucx()


def mpi() -> None:
    rucx.activate(all_traffic=True)
    world = importlib.import_module("mpi4py.MPI").COMM_WORLD
    assert world.allgather(world.rank) == list(range(world.size))
    assert_on_rucx()


def twice() -> None:
    rucx.activate()
    importlib.import_module("ucxx")
    before = dict(os.environ)
    rucx.activate()
    assert dict(os.environ) == before
    assert_no_other_ucx()


def assert_too_late(cause: str) -> None:
    before = dict(os.environ)
    try:
        rucx.activate()
    except RuntimeError as error:
        assert "too late" in str(error) and cause in str(error), error
    else:
        raise AssertionError("a late call was accepted")
    assert dict(os.environ) == before and "/rucx/lib/" not in Path("/proc/self/maps").read_text()


def after_ucxx() -> None:
    importlib.import_module("ucxx")
    assert_too_late(str(folder_of("libucx")))


def after_mpi() -> None:
    os.environ.update(OMPI_MCA_pml="ob1", OMPI_MCA_osc="^ucx", OMPI_MCA_btl="self,vader")
    importlib.import_module("mpi4py.MPI")
    assert_too_late("MPI has started")


def bypassed() -> None:
    """C code opens another UCX by its full path, which Python does not see."""
    other = folder_of("libucx") / "lib/libucm.so"
    rucx.activate()
    assert ctypes.CDLL(None).dlopen(bytes(other), os.RTLD_LAZY)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ctypes.CDLL("libc.so.6")
    assert [str(other) in str(warning.message) for warning in caught] == [True], caught


if __name__ == "__main__":
    warnings.filterwarnings("error", "another UCX")
    globals()[sys.argv[1]]()
    print(f"{sys.argv[1]}: ok")
