"""What is built on torch.distributed, run on our backend and compared with one process."""

import copy
import runpy
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, parallel
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import pycollective.torch  # noqa: F401

STEPS = 4
torch.manual_seed(0)
X = torch.randn(24, 6)
Y = X[:, :2] * X[:, 2:4]
MODEL = nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 2))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def fit(model, rows=slice(None), optimizer=None):
    optimizer = optimizer or sgd(model)
    for _ in range(STEPS):
        optimizer.zero_grad()
        mse_loss(model(X[rows]), Y[rows]).backward()
        optimizer.step()
    return model


SERIAL = fit(copy.deepcopy(MODEL))


def check(model, expected=SERIAL):
    weights = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    torch.testing.assert_close(weights, list(expected.parameters()), rtol=0, atol=1e-6)


def own_rows():
    return slice(dist.get_rank(), None, dist.get_world_size())


def compiled():
    """DDP rebuilds its buckets in the second step, and so calls the group from compiled code."""
    ddp = DistributedDataParallel(copy.deepcopy(MODEL))
    check(fit(torch.compile(ddp, backend="aot_eager"), own_rows()))

    @torch.compile(backend="eager")
    def total(x):
        dist.all_reduce(x := x + 1)
        dist.all_reduce(x, async_op=True).wait()
        dist.barrier()
        return x * 2

    assert total(torch.ones(1)).item() == 4 * dist.get_world_size() ** 2


def profiled():
    ddp = DistributedDataParallel(copy.deepcopy(MODEL))
    with torch.profiler.profile() as profile:
        fit(ddp, own_rows())
    counts = {row.key: row.count for row in profile.key_averages()}
    assert counts["c10d::allreduce_"] == counts["pycollective:all_reduce"] == STEPS
    check(ddp)


def fsdp(mesh):
    model = copy.deepcopy(MODEL)
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    check(fit(model, own_rows()))
    with CommDebugMode() as watch:
        model(X).sum().backward()
    assert watch.get_comm_counts()[torch.ops.c10d._reduce_scatter_base_] == 2


def dtensor(mesh):
    rows = distribute_tensor(X, mesh, [Shard(0)])
    with CommDebugMode() as watch:
        torch.testing.assert_close((rows.T @ rows).full_tensor(), X.T @ X)
    assert watch.get_total_counts() == 1
    assert rows.redistribute(placements=[Shard(1)]).full_tensor().equal(X)
    pending = rows.redistribute(placements=[Replicate()], async_op=True).to_local()
    dist.all_reduce(pending, dist.ReduceOp.MAX)  # a subclass, which waits for its own call
    assert pending.equal(X)
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    check(fit(parallel.parallelize_module(copy.deepcopy(MODEL), mesh, plan)))


def zero():
    ddp = DistributedDataParallel(copy.deepcopy(MODEL))
    optimizer = ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
    check(fit(ddp, own_rows(), optimizer))
    optimizer.consolidate_state_dict(to=0)
    assert dist.get_rank() or len(optimizer.state_dict()["state"]) == 4


def pipeline(kind):
    rank = dist.get_rank()
    layers = [slice(2), slice(2, 3)][rank]
    part = copy.deepcopy(MODEL[layers])
    schedule = kind(PipelineStage(part, rank, 2, torch.device("cpu")), 4, loss_fn=mse_loss)
    optimizer = sgd(part)
    for _ in range(STEPS):
        optimizer.zero_grad()
        schedule.step(target=Y) if rank else schedule.step(X)
        optimizer.step()
    check(part, SERIAL[layers])


def lightning():
    import lightning as L

    class Module(L.LightningModule):
        def training_step(self, batch):
            return mse_loss(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return sgd(self)

    module = Module()
    module.model = copy.deepcopy(MODEL)
    trainer = L.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=L.pytorch.strategies.DDPStrategy(process_group_backend="pycollective"),
        max_epochs=STEPS,
        barebones=True,
    )
    trainer.fit(module, DataLoader(TensorDataset(X, Y), batch_size=len(X)))
    assert dist.get_backend() == "pycollective"
    check(module)


def accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), copy.deepcopy(MODEL)
    loader = DataLoader(TensorDataset(X, Y), batch_size=len(X) // 2)
    model, optimizer, loader = accelerator.prepare(model, sgd(model), loader)
    for _ in range(STEPS):
        for x, y in loader:
            optimizer.zero_grad()
            accelerator.backward(mse_loss(model(x), y))
            optimizer.step()
    assert accelerator.gather(x).equal(X) and dist.get_backend() == "pycollective"
    check(model)


def main():
    """Each init_process_group after the first finds the keys of the others in the store."""
    lightning()
    dist.destroy_process_group()
    dist.init_process_group("pycollective", timeout=timedelta(seconds=90))
    mesh = init_device_mesh("cpu", (2,))
    compiled()
    profiled()
    fsdp(mesh)
    dtensor(mesh)
    zero()
    pipeline(ScheduleGPipe)
    pipeline(Schedule1F1B)
    accelerate()
    dist.destroy_process_group()
    print("frameworks agree")
    for path in sys.argv[1:]:  # more programs, which spare themselves the import of torch
        runpy.run_path(path, run_name="__main__")


if __name__ == "__main__":
    main()
