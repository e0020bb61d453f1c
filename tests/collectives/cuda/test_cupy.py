"""CuPy arrays: the staging and routing logic on a simulated device, and the same checks on GPUs."""

import numpy as np
import pytest

import pycollective as pc
from pycollective import train
from pycollective._values import devices
from tests import gpus
from tests.collectives.cuda import simulated_nccl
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


def simulated_job(comm, route, folder):
    devices.CHUNK_BYTES = CHUNK
    cupy = gpus.simulate(comm, route, folder)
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
    comm.close()
    assert not simulated_nccl.broken and not simulated_nccl.communicators
    return set(routes)


@pytest.mark.parametrize(
    ("route", "size", "transport"),
    [
        ("shared", 3, "shm"),
        pytest.param("own", 3, "shm", marks=pytest.mark.heavy),
        pytest.param("no nccl", 2, "tcp", marks=pytest.mark.heavy),
    ],
)
def test_on_a_simulated_device(route, size, transport, tmp_path):
    routes = pc.run(
        simulated_job, size, (route, tmp_path), transport=transport, allow_pickle=False, timeout=60
    )
    assert routes == [{(route == "own", route != "own")}] * size


def gpu_job(comm, route):
    cupy = gpus.use(comm, route)
    everything(comm, cupy)
    x = cupy.full(3 * devices.CHUNK_BYTES // 4 + 5, comm.rank + 1, "float32")
    sent = comm.stats().bytes_sent
    assert bool((comm.allreduce(x) == comm.size * (comm.size + 1) // 2).all())
    assert bool((comm.allgather(x)[-1] == comm.size).all())
    return comm.stats().bytes_sent - sent > x.nbytes / 2, gpus.nccl_threads()


@gpus.needed
@pytest.mark.parametrize(("route", "size"), [("shared", 2), ("own", 1), ("own", 2), ("own", 3)])
def test_on_gpus(route, size):
    expected = (True, 0) if route == "shared" else (False, 1)
    assert pc.run(gpu_job, size, (route,), timeout=120) == [expected] * size


def torch_job(comm):
    import torch

    cupy = gpus.use(comm, "own")
    device = torch.device("cuda", cupy.cuda.Device().id)
    x = torch.full((1000,), comm.rank + 1.0, device=device)
    with pytest.raises(TypeError, match=r"cupy\.from_dlpack"):
        comm.allreduce(x)
    view = cupy.from_dlpack(x.detach())
    comm.allreduce(view, out=view)
    assert x.tolist() == [3] * 1000

    for dtype in (torch.float32, torch.bfloat16):
        model = torch.nn.Linear(3, 2, device=device, dtype=dtype)
        averager = train.ParameterAverager(model.parameters(), comm)
        start = model.weight.detach().clone()
        with torch.no_grad():
            model.weight += comm.rank
        averager.step()
        averager.finish()
        torch.testing.assert_close(model.weight.detach(), start + 0.5, atol=0.02, rtol=0)


@gpus.needed
def test_torch_tensors_on_a_gpu():
    gpus.require("import torch; assert torch.cuda.is_available()", "torch with CUDA")
    pc.run(torch_job, 2, timeout=120)


@gpus.needed
def test_the_example_and_the_manual_on_a_gpu(tmp_path):
    assert "agree" in run([*launcher("run", 2), ROOT / "examples" / "on_cupy.py"]).stdout
    (tmp_path / "page.py").write_text("\n".join(blocks(ROOT / "docs" / "systems" / "cupy.md")))
    run([*launcher("run", 2), tmp_path / "page.py"])
