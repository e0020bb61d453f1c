"""Registers the backend "pycollective" with torch.distributed, on import.

The backend takes CPU tensors, as Gloo does. It uses shared memory within a host, and TCP between
hosts. Ranks that disagree on a call, or a rank that dies, raise `pycollective.CollectiveError`.

Examples
--------
On rank 0 of 2 ranks, under torchrun:

>>> import torch
>>> import torch.distributed as dist
>>> import pycollective.torch
>>> dist.init_process_group("pycollective")
>>> x = torch.ones(3)
>>> dist.all_reduce(x)
>>> x
tensor([2., 2., 2.])
>>> dist.destroy_process_group()
"""

from pycollective._values.libraries import load as _load

__all__: list[str] = []


def _register() -> None:
    dist = _load("torch", "torch", "pycollective.torch").distributed
    if not dist.is_available():
        raise ImportError("pycollective.torch needs a torch that was built with torch.distributed.")
    from pycollective.torch._process_group import NAME, ProcessGroup

    dist.Backend.register_backend(NAME, ProcessGroup, devices=["cpu"])


_register()
