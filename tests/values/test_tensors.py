"""torch tensors through the communicator and ParameterAverager."""

import importlib.util
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import pycollective as pc
from pycollective import train
from tests.values import arrays_job

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="it needs torch"),
]


def library(torch):
    def make(x):
        if x.dtype == ml_dtypes.bfloat16:
            return torch.tensor(x.astype(np.float32)).bfloat16()
        return torch.tensor(x)

    def read(x):
        if x.dtype == torch.bfloat16:
            return x.float().numpy().astype(ml_dtypes.bfloat16)
        return x.numpy()

    lib = arrays_job.Library(torch.Tensor, make, read)
    return lib._replace(dtypes=(*lib.dtypes, "int64", ml_dtypes.bfloat16))


def oddities(comm, torch, lib):
    weight = torch.nn.Parameter(torch.ones(3, 2))
    ones = np.ones((3, 2), np.float32)
    for x in (weight, weight * 1):
        lib.same(comm.allreduce(x), ones * comm.size)
        lib.same(comm.allreduce(x, torch.maximum), ones)
        lib.same(comm.broadcast(x), ones)
        lib.same(comm.broadcast([x])[0], ones)
    assert comm.allreduce(weight, out=weight) is weight and weight.requires_grad
    assert weight.untyped_storage().resizable()

    lazy = torch.tensor([1 + 2j]).conj()
    lib.same(comm.allreduce(lazy), np.array([1 - 2j], np.complex64) * comm.size)
    lib.same(comm.allreduce(torch.ones(1).expand(3, 2)), ones * comm.size)
    eighth = torch.tensor([0.5, -2]).to(torch.float8_e4m3fn)
    assert comm.broadcast(eighth).dtype == eighth.dtype
    assert comm.broadcast(eighth).float().tolist() == [0.5, -2]
    deep = torch.ones((1,) * 13 + (2,))
    lib.same(comm.broadcast(deep), deep.numpy())
    mixed = comm.allreduce(ones if comm.rank else torch.ones(3, 2))
    assert type(mixed) is (np.ndarray if comm.rank else torch.Tensor) and mixed[0, 0] == comm.size

    elsewhere, freed = torch.ones(3, device="meta"), torch.ones(3)
    freed.untyped_storage().resize_(0)
    for error, text, call in [
        (TypeError, "device meta", lambda: comm.allreduce(elsewhere)),
        (TypeError, "device meta", lambda: comm.allreduce({"w": elsewhere})),
        (TypeError, "device meta", lambda: comm.allgather([elsewhere])),
        (TypeError, "device meta", lambda: comm.broadcast(elsewhere)),
        (TypeError, "device meta", lambda: comm.broadcast(ones[0], out=elsewhere)),
        (TypeError, "device meta", lambda: comm.send(elsewhere, 0)),
        (TypeError, "sparse_coo", lambda: comm.allreduce(torch.eye(2).to_sparse())),
        (TypeError, "pickle", lambda: comm.allgather(torch.eye(2).to_sparse())),
        (ValueError, "freed", lambda: comm.allreduce(freed)),
        (ValueError, "expanded", lambda: comm.allreduce(ones, out=torch.ones(1).expand(3, 2))),
        (ValueError, "conjugate", lambda: comm.allreduce(lazy, out=lazy)),
    ]:
        with pytest.raises(error, match=text):
            call()
    assert comm.allreduce(1) == comm.size


def state_dicts(comm, torch):
    """BatchNorm reads its version from _metadata as it loads."""
    state = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)).state_dict()
    for result in (
        comm.broadcast(state),
        comm.allgather({"model": state})[-1]["model"],
        comm.scatter(state),
        comm.allreduce(state, "mean"),
        comm.allreduce((state, 1))[0],
        comm.allreduce({"model": state})["model"],
        comm.scan(state, "first"),
        comm.reduce_scatter(state),
    ):
        assert result._metadata == state._metadata and result._metadata["1"] == {"version": 2}


def copies(comm, torch):
    """NumPy reports its allocations to tracemalloc, and every copy would be one."""
    for dtype in (torch.float32, torch.bfloat16):
        x = torch.ones(comm.size, 1 << 20, dtype=dtype)
        own = x[comm.rank : comm.rank + 1]
        comm.allreduce(own)  # the first call imports modules
        tracemalloc.start()
        comm.allreduce(x, out=x)
        comm.allreduce((x, 1.0), out=(x, None))
        comm.reduce(x, out=x)
        comm.broadcast(x, out=x)
        comm.reduce_scatter(x, out=own)
        comm.scatter(x, out=own)
        comm.allgather(own, out=x)
        comm.gather(own, out=x)
        if comm.rank == 0:
            comm.send(own, 1)
        elif comm.rank == 1:
            comm.recv(0, out=own)
        assert tracemalloc.get_traced_memory()[1] < own.nbytes / 4
        comm.allreduce(x)
        comm.broadcast(x)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes + own.nbytes / 4
        tracemalloc.stop()


def averaging(comm, torch):
    for dtype, bound in ((torch.float32, 1e-6), (torch.bfloat16, 0.02)):
        torch.manual_seed(comm.rank)
        model = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2), torch.nn.Linear(2, 1)).to(dtype)
        model.to(memory_format=torch.channels_last)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        averager = train.ParameterAverager(model.parameters(), comm)

        def weights(model=model):
            return torch.cat([p.detach().flatten() for p in model.parameters()]).double()

        assert all(other.equal(weights()) for other in comm.allgather(weights()))
        model(torch.randn(4, 2, 3, 3).to(dtype)).square().mean().backward()
        optimizer.step()
        expected = torch.stack(comm.allgather(weights())).mean(0)
        averager.step()
        averager.finish()
        assert (weights() - expected).abs().max() < bound
        assert all(other.equal(weights()) for other in comm.allgather(weights()))
    with pytest.raises(TypeError, match=r"pass its parameters\(\)"):
        train.ParameterAverager(model, comm)


def job(comm):
    tensor = comm.broadcast(None if comm.rank else __import__("torch").arange(3))
    import torch

    assert tensor.equal(torch.arange(3))
    averaging(comm, torch)
    copies(comm, torch)
    state_dicts(comm, torch)
    oddities(comm, torch, library(torch))
    arrays_job.run_all(comm, library(torch))


@pytest.mark.parametrize(("size", "transport"), [(2, "shm"), (3, "tcp")])
def test_tensors(size, transport):
    pc.run(job, size, transport=transport, allow_pickle=False, timeout=120)


def with_pickle(comm):
    import torch

    class Scaled(torch.Tensor):
        pass

    x, plain = torch.ones(4).as_subclass(Scaled), torch.ones(4)
    assert comm.allreduce(x).tolist() == [comm.size] * 4
    x.scale = 0.5
    for call in (
        lambda: comm.allreduce(x),
        lambda: comm.allreduce((x, 1.0)),
        lambda: comm.scan({"w": x}),
        lambda: comm.reduce_scatter(x),
        lambda: comm.allreduce(plain, out=x),
        lambda: comm.broadcast(x, out=plain),
        lambda: pc.Sparse(range(4), x),
    ):
        with pytest.raises(TypeError, match="Scaled"):
            call()
    assert comm.broadcast(x).scale == comm.scatter(x).scale == 0.5

    model, other = torch.nn.Linear(2, 2), torch.nn.Parameter(plain)
    model, weight, other, again = comm.broadcast([model, model.weight, other, other])
    assert weight is model.weight and type(weight) is torch.nn.Parameter
    assert other is again and other.equal(plain) and not other.requires_grad
    tied = comm.allreduce({"a": plain, "b": plain, "n": 1})
    assert tied["a"].tolist() == tied["b"].tolist() == [comm.size] * 4


def test_subclasses_and_models():
    pc.run(with_pickle, 2, timeout=120)
