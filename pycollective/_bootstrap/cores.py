"""How many cores this process may use."""

import math
import os
from pathlib import Path

# A user who sets any of these has chosen the number of BLAS threads.
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


def affinity() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def quota() -> float:
    """Returns the number of cores that control groups allow; infinite without a limit."""
    root = Path("/sys/fs/cgroup")
    own = next((line[4:] for line in _read(Path("/proc/self/cgroup")) if line[:4] == "0::/"), "")
    limits = [_read(root / group / "cpu.max") for group in (Path(own), *Path(own).parents)]
    limits.append(_read(root / "cpu/cpu.cfs_quota_us") + _read(root / "cpu/cpu.cfs_period_us"))
    found = [int(one[0]) / int(one[1]) for one in limits if len(one) == 2 and one[0].isdigit()]
    return min(found, default=math.inf)


def usable() -> int:
    return max(int(min(len(affinity()), quota())), 1)


def _read(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
