from typing import Any

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float64]
_Ints = NDArray[np.int32]
_Longs = NDArray[np.int64]

HESSIAN_BITS: int
SPLIT_WORDS: int

def differentiate(
    name: str,
    level: float,
    scores: _Floats,
    y: _Floats,
    weights: _Floats,
    losses: _Floats,
    gradients: _Floats,
    hessians: _Floats,
) -> tuple[float, float, float]: ...
def rounded_sum(values: _Floats, scale: float) -> int: ...
def bin_dense(
    X: NDArray[Any], rows: _Longs, columns: _Longs, offsets: _Ints, uppers: _Floats
) -> NDArray[np.uint8]: ...
def bin_entries(values: _Floats, features: _Ints, offsets: _Ints, uppers: _Floats) -> _Ints: ...

class BinnedRows:
    order: _Ints
    def start_tree(
        self, gradients: _Floats, hessians: _Floats, gradient_scale: float, hessian_scale: float
    ) -> tuple[int, int, int]: ...
    def histogram(self, start: int, stop: int) -> _Longs: ...
    def divide(self, start: int, stop: int, feature: int, last: int, missing_left: int) -> int: ...
    def add(self, start: int, stop: int, value: float, scores: _Floats) -> None: ...

class DenseRows(BinnedRows):
    def __init__(self, bins: NDArray[np.uint8], offsets: _Ints) -> None: ...

class SparseRows(BinnedRows):
    def __init__(self, entries: _Ints, starts: _Longs, zeros: _Ints, offsets: _Ints) -> None: ...

class Splitter:
    def __init__(
        self,
        offsets: _Ints,
        first: int,
        stop: int,
        least_rows: int,
        least_hessian: float,
        l2: float,
    ) -> None: ...
    def search(
        self,
        histogram: _Longs,
        sums: tuple[int, int, int],
        allowed: NDArray[np.uint8] | None,
        out: _Longs,
    ) -> None: ...

def walk_dense(nodes: NDArray[Any], roots: _Longs, X: NDArray[Any], scores: _Floats) -> None: ...
def walk_sparse(
    nodes: NDArray[Any],
    roots: _Longs,
    values: _Floats,
    columns: _Longs,
    starts: _Longs,
    width: int,
    scores: _Floats,
) -> None: ...
