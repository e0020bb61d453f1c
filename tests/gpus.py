"""GPUs for the tests: real ones, which `make test-gpu` insists on, and simulated ones."""

import functools
import os
import sys
import threading

import pytest

from pycollective._transports import nccl
from tests.collectives.cuda import simulated_cupy, simulated_nccl
from tests.processes import run

MARKS = [pytest.mark.gpu, pytest.mark.heavy]


@functools.cache
def failure(code):
    """Runs it in another process, so that this one makes no CUDA context. Returns its error."""
    result = run([sys.executable, "-c", code], check=False)
    return result.returncode and (result.stderr.splitlines() or ["it crashed"])[-1]


def require(code, what):
    if reason := failure(code):
        give_up = pytest.fail if os.environ.get("REQUIRE_GPU") else pytest.skip
        give_up(f"it needs {what}: {reason}")


def require_one():
    require("import cupy; assert cupy.cuda.runtime.getDeviceCount()", "CuPy and a GPU")
    require("from cupy.cuda import nccl; assert nccl.available", "NCCL")


def needed(test):
    """Marks a test that runs on real CuPy."""

    @functools.wraps(test)
    def checked(*args, **keywords):
        require_one()
        test(*args, **keywords)

    return functools.reduce(lambda marked, mark: mark(marked), MARKS, checked)


def use(comm, route):
    """Gives this rank a real GPU, "shared" with the others or its "own", and returns CuPy.

    Where the GPUs are too few, each rank poses as a host of its own, to us and to NCCL. They then
    share a GPU by time slices, and NCCL carries their data over loopback.
    """
    os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_DEBUG": "WARN"}
    import cupy

    count = cupy.cuda.runtime.getDeviceCount()
    if route == "own" and count < comm.size:
        os.environ["NCCL_HOSTID"] = name = f"host-{comm.rank}"
        nccl._machine = lambda: name
    cupy.cuda.Device(comm.rank % count if route == "own" else 0).use()
    return cupy


def simulate(comm, route, folder):
    """As `use`, with "no nccl" too. No rank works on device 0, so that a slip to it shows."""
    simulated_nccl.install(comm.split(0), folder)
    cupy = simulated_cupy.install(has_nccl=route != "no nccl")
    cupy.cuda.Device(1 if route == "shared" else 1 + comm.rank).use()
    return cupy


def nccl_threads():
    """Counts the NCCL communicators that this process has open."""
    return sum(thread.name == "pycollective-nccl" for thread in threading.enumerate())
