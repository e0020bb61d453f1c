"""CuPy arrays: the staging and routing logic on a simulated device, and the same checks on GPUs."""

import functools
import sys

import numpy as np
import pytest

import pycollective as pc
from pycollective import train
from pycollective._values import devices
from tests.collectives.cuda import simulated_cupy
from tests.collectives.cuda.simulated_cupy import log
from tests.processes import ROOT, launcher, run
from tests.test_examples import blocks
from tests.values import arrays_job

CHUNK = 256


def library(cupy):
    def read(x):
        assert x.device.id == cupy.cuda.Device().id
        return x.get()

    return arrays_job.Library(cupy.ndarray, cupy.asarray, read)


def simulate(comm, route):
    """Each rank works on a device other than 0, so that a slip to the default one shows."""
    devices.CHUNK_BYTES = CHUNK
    cupy = simulated_cupy.install(None if route == "no nccl" else comm.split(0))
    cupy.cuda.Device(1 if route == "shared" else 1 + comm.rank).use()
    return cupy


def training(comm, cupy):
    lib = library(cupy)
    start = [np.full((4, 90), comm.rank + 1.0, np.float32).T, np.ones(3, np.float16)]
    on_device, on_host = [cupy.asarray(start[0].T).T, cupy.asarray(start[1])], start
    for params in (on_device, on_host):
        averager = train.ParameterAverager(params, comm, every=2, outer_momentum=0.5)
        for _ in range(3 + comm.rank):
            for param in params:
                param += comm.rank + 1
            averager.step()
        averager.finish()
    for got, expected in zip(on_device, on_host, strict=True):
        np.testing.assert_allclose(lib.read(got), expected, rtol=1e-6)
    with pytest.raises(ValueError, match="all must be"):
        train.ParameterAverager([on_device[0], on_host[0]], comm)

    def squares(w):
        return ((w - comm.rank - np.arange(5)) ** 2).sum() / 2, w - comm.rank - np.arange(5)

    def squares_on_device(w):
        assert type(w) is cupy.ndarray and w.device.id == cupy.cuda.Device().id
        return tuple(cupy.asarray(np.asarray(part)) for part in squares(lib.read(w)))

    x0, l1 = np.zeros(5), np.full(5, 2.0)
    result = train.minimize(squares_on_device, cupy.asarray(x0), comm, l1=cupy.asarray(l1))
    assert result.success
    lib.same(result.x, train.minimize(squares, x0, comm, l1=l1).x)


def everything(comm, cupy):
    lib = library(cupy)
    with cupy.cuda.Stream(non_blocking=True):
        arrays_job.run_all(comm, lib)
        training(comm, cupy)
    x = cupy.asarray(np.array([np.nan if comm.rank == 0 else 1.0, comm.rank]))
    lib.same(comm.allreduce(x, "max"), np.array([np.nan, comm.size - 1]))


def simulated_job(comm, route):
    cupy = simulate(comm, route)
    everything(comm, cupy)
    assert 0 < log["largest copy"] <= CHUNK

    x, home = cupy.asarray(np.ones((12, 50), np.float32)), cupy.cuda.Device().id
    routes = []
    with cupy.cuda.Device(0):
        for call in (comm.allreduce, comm.reduce, comm.reduce_scatter, comm.broadcast,
                     comm.scatter, comm.allgather, comm.gather):  # fmt: skip
            log.clear()
            result = call(x)
            routes.append((bool(log["nccl"]), bool(log["copies"])))
            for array in result if isinstance(result, list) else [result]:
                assert array is None or array.device.id == home
    return set(routes)


@pytest.mark.parametrize(
    ("route", "size", "transport"),
    [
        ("shared", 3, "shm"),
        pytest.param("own", 3, "shm", marks=pytest.mark.heavy),
        pytest.param("no nccl", 2, "tcp", marks=pytest.mark.heavy),
    ],
)
def test_on_a_simulated_device(route, size, transport):
    routes = pc.run(
        simulated_job, size, (route,), transport=transport, allow_pickle=False, timeout=60
    )
    assert routes == [{(route == "own", route != "own")}] * size


def faults(comm):
    cupy = simulate(comm, "own")
    x = cupy.asarray(np.ones(4))
    for name in ("allreduce", "allgather"):
        with pytest.raises(pc.MismatchError, match="GPU array"):
            getattr(comm.split(0), name)(np.ones(4) if comm.rank else x)
    assert not log["nccl"]

    comm.allreduce(x)
    comm.barrier()
    simulated_cupy.NcclCommunicator.stuck = True
    if comm.rank:
        simulated_cupy.NcclCommunicator.check_async_error = lambda self: 1 / 0
    with pytest.raises((pc.PeerError, ZeroDivisionError)[comm.rank], match="division"):
        comm.allreduce(x)
    return log["aborts"]


def test_a_mismatch_never_reaches_nccl_and_a_fault_aborts_it():
    assert pc.run(faults, 2, timeout=60) == [1, 1]


@functools.cache
def gpu_count():
    code = "import cupy; print(cupy.cuda.runtime.getDeviceCount())"
    return int(run([sys.executable, "-c", code], check=False).stdout or 0)


def need_gpus(count):
    if gpu_count() < count:
        pytest.skip(f"it needs CuPy and {count} GPU{'s' * (count > 1)}")


def gpu_job(comm, own_gpus):
    import cupy

    cupy.cuda.Device(comm.rank * own_gpus).use()
    everything(comm, cupy)
    x = cupy.full(3 * devices.CHUNK_BYTES // 4 + 5, comm.rank + 1, "float32")
    assert bool((comm.allreduce(x) == 3).all()) and bool((comm.allgather(x)[1] == 2).all())
    return bool(comm._group.context.nccl._cliques), cupy.cuda.nccl.available


@pytest.mark.heavy
@pytest.mark.parametrize("gpus", [1, 2])
def test_on_gpus(gpus):
    need_gpus(gpus)
    for used_nccl, has_nccl in pc.run(gpu_job, 2, (gpus == 2,), timeout=120):
        assert used_nccl == (gpus == 2 and has_nccl)


@pytest.mark.heavy
def test_the_example_and_the_manual_on_a_gpu(tmp_path):
    need_gpus(1)
    assert "agree" in run([*launcher("mpirun", 2), ROOT / "examples" / "on_cupy.py"]).stdout
    (tmp_path / "page.py").write_text("\n".join(blocks(ROOT / "docs" / "systems" / "cupy.md")))
    run([*launcher("mpirun", 2), tmp_path / "page.py"])
