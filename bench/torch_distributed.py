"""Times torch.distributed.all_reduce on the "pycollective" backend against Gloo in the same run.

python bench/torch_distributed.py

It starts 2 ranks on this host. The exit status is 1 if a target is missed.
"""

import os
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist

import pycollective as pc

SIZES = [1 << power for power in (10, 13, 15, 17, 20, 22, 24)]
ROUNDS, ROUND_SECONDS, TARGET = 5, 0.15, 3


def timed(comm, group, x, calls):
    """Returns the slowest rank's seconds a call. The tensor is rewritten, untimed, before each."""
    seconds = 0.0
    for _ in range(calls):
        x.fill_(comm.rank + 1)
        comm.barrier()
        start = time.perf_counter()
        dist.all_reduce(x, group=group)
        seconds += time.perf_counter() - start
    assert (x == comm.size * (comm.size + 1) / 2).all()
    return comm.allreduce(seconds / calls, "max")


def measure(comm, store):
    import pycollective.torch  # noqa: F401

    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    dist.init_process_group("pycollective", f"file://{store}", rank=comm.rank, world_size=comm.size)
    groups, rows = (dist.new_group(backend="gloo"), dist.group.WORLD), []
    for size in SIZES:
        x = torch.empty(size // 8, dtype=torch.float64)
        warm = [timed(comm, group, x, 5) for group in groups]
        calls = [min(max(int(ROUND_SECONDS / seconds), 5), 2000) for seconds in warm]
        pairs = list(zip(groups, calls, strict=True))
        rounds = [[timed(comm, group, x, count) for group, count in pairs] for _ in range(ROUNDS)]
        rows.append([statistics.median(column) for column in zip(*rounds, strict=True)])
    dist.destroy_process_group()
    return rows


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        rows = pc.run(measure, 2, (f"{folder}/store",))[0]
    for size, (gloo, ours) in zip(SIZES, rows, strict=True):
        print(
            f"{'met   ' if gloo / ours >= TARGET else 'MISSED'} {size >> 10:>5} KiB: Gloo "
            f"{gloo * 1e6:8.1f} µs, ours {ours * 1e6:7.1f} µs, {gloo / ours:.1f}× ({TARGET})"
        )
    sys.exit(any(gloo / ours < TARGET for gloo, ours in rows))
