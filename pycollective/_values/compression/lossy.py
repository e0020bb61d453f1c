"""compress="float16" and "bfloat16".

Each block goes straight to its owner, who adds in float32 or wider and rounds the sum once, so a
value is rounded at most twice whatever the number of ranks. Every 256 values share a power of two
as their scale, so that neither large nor small ones leave the format's range.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pycollective import _core
from pycollective._schedules import executor

Floats = NDArray[Any]  # contiguous and 1-d, of float32 or float64
Rounded = NDArray[np.uint16]

PASS_VALUES = 1 << 20  # of all blocks together
SLICE_VALUES = 1 << 17


def _round(values: Floats, brain: bool) -> Rounded:
    rounded = np.empty(_core.simd_kernels.rounded_length(values.size), np.uint16)
    _core.simd_kernels.round_values(values, rounded, brain)
    return rounded


def reduce(
    engine: _core.Engine,
    collective: str,
    *,
    mean: bool,
    brain: bool,
    root: int,
    exclusive: bool,
    values: Floats,
    starts: list[int],
    out: Floats | None,
) -> None:
    """Sums with rounding. Rank i owns values[starts[i]:starts[i + 1]]. `out` may be `values`."""
    rank, size, restore = engine.rank, engine.size, _core.simd_kernels.restore_values
    group = _core.simd_kernels.SCALE_GROUP
    step = max(min(SLICE_VALUES, PASS_VALUES // size) // group, 1) * group
    for at in range(0, max(np.diff(starts).max(), 1), step):
        slices = [
            slice(min(starts[i] + at, starts[i + 1]), min(starts[i] + at + step, starts[i + 1]))
            for i in range(size)
        ]
        own = values[slices[rank]]
        shares = [None if i == rank else _round(values[slices[i]], brain) for i in range(size)]
        total, prefixes = np.zeros_like(own), []
        with np.errstate(all="ignore"):
            for count, rounded in enumerate(executor.alltoall(engine, shares), 1):
                if rounded is None:
                    total += own
                else:
                    restore(total, rounded, brain, True)
                if collective == "scan":
                    prefixes.append(_round(total / count if mean else total, brain))
            if mean:
                total /= size

        if collective == "reduce_scatter":
            assert out is not None
            out[at : at + total.size] = total
            continue
        if collective == "scan":
            results = executor.alltoall(engine, [None, *prefixes[:-1]] if exclusive else prefixes)
        elif collective == "reduce":
            results = executor.gather(engine, _round(total, brain), root)
        else:
            results = executor.alltoall(engine, [_round(total, brain)] * size)
        if out is not None:
            for place, rounded in zip(slices, results, strict=True):
                restore(out[place], rounded, brain, False)
