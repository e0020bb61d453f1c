"""compress="float16", "bfloat16" and "int8".

Each block goes straight to its owner, who adds in float32 or wider and rounds the sum once, so a
value is rounded at most twice whatever the number of ranks. A host's ranks first add theirs
exactly, so only what crosses between hosts is rounded. Every 256 values share a scale, so that
neither large nor small ones leave the format's range.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycollective import _core
from pycollective._schedules import executor
from pycollective._schedules.algorithms.two_level import Teams
from pycollective._schedules.owners import gather_from_owners, send_to_owners

Floats = NDArray[Any]  # contiguous and 1-d, of float32 or float64
Rounded = NDArray[np.uint16]

PASS_VALUES = 1 << 20  # of all blocks together
SLICE_VALUES = 1 << 17


class Reduction(NamedTuple):
    """A sum or mean with rounding."""

    engine: _core.Engine
    teams: Teams
    window: int  # the least bytes of each block in one pass
    collective: str
    form: str
    mean: bool
    root: int
    exclusive: bool
    errors: Floats | None  # if given, what this rank's roundings leave out is added to it

    def run(self, values: Floats, starts: list[int], out: Floats | None) -> None:
        """Rank i owns values[starts[i]:starts[i + 1]]. `out` may be `values`."""
        engine, group = self.engine, _core.simd_kernels.SCALE_GROUP
        step = max(min(SLICE_VALUES, PASS_VALUES // engine.size), self.window // values.itemsize)
        step = max(step // group, 1) * group
        for at in range(0, max(np.diff(starts).max(), 1), step):
            slices = [
                slice(min(start + at, end), min(start + at + step, end))
                for start, end in itertools.pairwise(starts)
            ]
            own = slices[engine.rank]
            with np.errstate(all="ignore"):
                total, prefixes = self._sum(self._collect(values, slices), values[own], own)
            if self.collective == "reduce_scatter":
                assert out is not None
                out[at : at + total.size] = total
                continue
            if self.collective == "scan":
                results = executor.alltoall(
                    engine, [None, *prefixes[:-1]] if self.exclusive else prefixes
                )
            elif self.collective == "reduce":
                results = executor.gather(engine, self._round(total, own), self.root)
            else:
                results = gather_from_owners(engine, self.teams, self._round(total, own))
            if out is not None:
                for place, rounded in zip(slices, results, strict=True):
                    _core.simd_kernels.restore_values(out[place], rounded, self.form, False)

    def _round(self, values: Floats, place: slice) -> Rounded:
        kernels = _core.simd_kernels
        rounded = np.empty(kernels.rounded_length(values.size, self.form), np.uint16)
        kernels.round_values(values, rounded, self.form)
        if self.errors is not None:
            kernels.restore_values(restored := np.empty_like(values), rounded, self.form, False)
            self.errors[place] += values - restored
        return rounded

    def _collect(self, values: Floats, slices: list[slice]) -> list[Floats | Rounded]:
        """Returns the parts of this rank's slice. Those from its own rank or host are exact."""

        def merge(owner: int, parts: list[Floats]) -> Floats | Rounded:
            total = sum(parts[1:], parts[0])
            return total if owner == self.engine.rank else self._round(total, slices[owner])

        shares = [values[place] for place in slices]
        if not self.teams:
            shares = [merge(owner, [share]) for owner, share in enumerate(shares)]
        return send_to_owners(self.engine, self.teams, shares, merge)

    def _sum(self, parts: list[Any], like: Floats, place: slice) -> tuple[Floats, list[Rounded]]:
        """Returns the result, and for a scan each rank's."""
        total, prefixes = np.zeros_like(like), []
        for count, part in enumerate(parts, 1):
            if part.dtype == total.dtype:
                total += part
            else:
                _core.simd_kernels.restore_values(total, part, self.form, True)
            if self.collective == "scan":
                prefixes.append(self._round(total / count if self.mean else total, place))
        if self.mean:
            total /= self.engine.size
        return total, prefixes
