from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float64]
_Ints = NDArray[np.int32]
_Longs = NDArray[np.int64]
_Bins = NDArray[np.uint8 | np.uint16]

HESSIAN_BITS: int
CATEGORICAL: int
UNUSED: int
FEW_CATEGORIES: int
LEAST_CATEGORY_ROWS: int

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
    X: NDArray[Any], rows: _Longs, columns: _Longs, offsets: _Ints, uppers: _Floats, bins: _Bins
) -> None: ...
def bin_entries(values: _Floats, features: _Ints, offsets: _Ints, uppers: _Floats) -> _Ints: ...

class BinnedRows:
    order: _Ints

class DenseRows(BinnedRows):
    def __init__(self, bins: _Bins, offsets: _Ints) -> None: ...

class SparseRows(BinnedRows):
    def __init__(
        self,
        entries: _Ints,
        features: _Ints,
        starts: _Longs,
        zeros: _Ints,
        offsets: _Ints,
        common: NDArray[np.intp],
    ) -> None: ...

class Splitter:
    def __init__(
        self,
        offsets: _Ints,
        kinds: NDArray[np.int8],
        first: int,
        stop: int,
        least_rows: int,
    ) -> None: ...
    def set_units(
        self, least_hessian: float, l2: float, smoothing: float, noise: float
    ) -> None: ...

class Leaf:
    node: int
    start: int
    stop: int
    value: float

class Growth:
    tree: list[Any]  # a leaf is None until `add`
    def __init__(
        self,
        comm: Any,
        starts: _Ints,
        rows: BinnedRows,
        splitter: Splitter,
        columns: _Longs,
        uppers: _Floats,
        most_leaves: float,
        most_depth: float,
    ) -> None: ...
    def grow(
        self,
        gradients: _Floats,
        hessians: _Floats,
        gradient_scale: float,
        hessian_scale: float,
        allowed: Callable[[], NDArray[np.bool_]] | None,
    ) -> list[Leaf]: ...
    def add(self, leaves: list[Leaf], rate: float, scores: _Floats) -> None: ...

def walk_dense(
    nodes: NDArray[Any], roots: _Longs, sets: NDArray[np.uint8], X: NDArray[Any], scores: _Floats
) -> None: ...
def walk_sparse(
    nodes: NDArray[Any],
    roots: _Longs,
    sets: NDArray[np.uint8],
    values: _Floats,
    columns: _Longs,
    starts: _Longs,
    width: int,
    scores: _Floats,
) -> None: ...
