"""DistributedDataParallel on the "pycollective" backend, checked against one process.

pycollective run -n 2 examples/on_torch.py
torchrun --nproc-per-node 2 examples/on_torch.py
"""

import copy

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import pycollective.torch  # noqa: F401  (it registers the backend)


def fit(model, X, y):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(100):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(X), y)
        loss.backward()
        optimizer.step()
    return loss.item()


dist.init_process_group("pycollective")
rank, size = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
X = torch.randn(64 * size, 8)
y = X[:, :1] * X[:, 1:2]
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
serial = copy.deepcopy(model)

fit(DistributedDataParallel(model), X[rank::size], y[rank::size])
loss = fit(serial, X, y)
torch.testing.assert_close(model.state_dict(), serial.state_dict(), rtol=0, atol=1e-5)
if rank == 0:
    print(f"{size} ranks and one process agree, at a loss of {loss:.4f}")
dist.destroy_process_group()
