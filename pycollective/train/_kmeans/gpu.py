"""k-means on a CuPy array. An iteration copies only its sums from the GPU to the host."""

import contextlib
import sys
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from pycollective.train._base.arguments import Floats, is_cupy, on_host
from pycollective.train._kmeans.points import Centres, Labels, Points

CHUNK_NUMBERS = 1 << 24  # in one temporary array


def device_of(X: Any) -> contextlib.AbstractContextManager[Any]:
    """Makes the array's device current, since CuPy computes on the current device."""
    return X.device if is_cupy(X) else contextlib.nullcontext()


def checked(X: Any, least: int) -> Any:
    """Checks a CuPy array, and returns it as contiguous float32 or float64."""
    if X.ndim != 2 or X.shape[0] < least or not X.shape[1] or X.dtype.kind not in "biuf":
        raise ValueError(
            f"X must be a 2-d array of real numbers with rows and columns, not {X.dtype}{X.shape}."
        )
    cupy = sys.modules["cupy"]
    with X.device:
        X = cupy.ascontiguousarray(X, np.float32 if X.dtype == np.float32 else np.float64)
        if not bool(cupy.isfinite(X).all()):
            raise ValueError("Input X contains NaN or infinity.")
    return X


class GpuPoints(Points):
    """Points on a GPU, which must be the current device."""

    def __init__(self, X: Any, weights: Floats) -> None:
        self._cupy = sys.modules["cupy"]
        self.X, self.weights = self._cupy.asarray(X), weights
        self._gpu_weights = self._cupy.asarray(weights)
        self._labels = self._cupy.full(len(weights), -1, np.int32)

    @property
    def labels(self) -> Labels:
        return np.asarray(on_host(self._labels))

    def relabel(self, labels: Labels) -> None:
        self._labels[:] = self._cupy.asarray(labels)

    def rows(self, which: NDArray[np.int64]) -> Floats:
        return np.asarray(on_host(self.X[self._cupy.asarray(which)]), np.float64)

    def packed(self) -> Any:
        return on_host(self.X)

    def unpacked(self, packed: Any, weights: Floats) -> Points:
        points = super().unpacked(packed, weights)
        return points if scipy.sparse.issparse(points.X) else GpuPoints(points.X, weights)

    def assign(self, centres: Centres, sums: Floats | None = None) -> int:
        cupy, (count, width) = self._cupy, centres.values.shape
        directions, offsets = map(cupy.asarray, centres.terms(self.X.dtype))
        own, changed = cupy.zeros((count, width + 2)), cupy.zeros((), np.int64)
        error_bound = centres.error_bound(self.X.dtype)
        for which in self._chunks(count):
            rows = self.X[which]
            scores = (
                self._squares(rows, centres.values) if error_bound else rows @ directions + offsets
            )
            labels = scores.argmin(axis=1).astype(np.int32)
            changed += (labels != self._labels[which]).sum()
            self._labels[which] = labels
            if sums is not None:  # by a product, since atomic additions differ from run to run
                shares = (cupy.arange(count)[:, None] == labels) * self._gpu_weights[which]
                own[:, :-2] += shares @ rows.astype(np.float64, copy=False)
                own[:, -2] += shares.sum(axis=1)
                own[:, -1] += (shares > 0).sum(axis=1)
        if sums is not None:
            sums += own.get()
        return int(changed)

    def distances(self, centres: Floats) -> Floats:
        there, out = self._cupy.asarray(centres), self._cupy.empty(len(self))
        for which in self._chunks(0):
            gaps = self.X[which] - there[self._labels[which]]
            out[which] = (gaps * gaps).sum(axis=1)
        return np.asarray(out.get())

    def all_distances(self, centres: Floats) -> Any:
        out = self._cupy.empty((len(self), len(centres)), self.X.dtype)
        for which in self._chunks(len(centres)):
            out[which] = self._cupy.sqrt(self._squares(self.X[which], centres))
        return out

    def _squares(self, rows: Any, centres: Floats) -> Any:
        """Returns the squared distance from each row to each centre, summed from differences."""
        there, out = self._cupy.asarray(centres), self._cupy.empty((len(rows), len(centres)))
        for label in range(len(centres)):
            gaps = rows - there[label]
            out[:, label] = (gaps * gaps).sum(axis=1)
        return out

    def _chunks(self, count: int) -> list[slice]:
        step = max(CHUNK_NUMBERS // (self.X.shape[1] + count), 1)
        return [slice(start, start + step) for start in range(0, len(self), step)]
