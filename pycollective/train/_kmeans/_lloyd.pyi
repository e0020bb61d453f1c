from typing import Any

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float64]
_Ints = NDArray[np.int32]

CAN_MULTIPLY: bool

def multiply(X: NDArray[Any], directions: NDArray[Any]) -> NDArray[Any]: ...
def choose(products: NDArray[Any], offsets: _Floats, labels: _Ints) -> int: ...
def add_dense(X: NDArray[Any], weights: _Floats, labels: _Ints, sums: _Floats) -> None: ...
def add_sparse(
    values: NDArray[Any],
    columns: _Ints,
    starts: NDArray[np.int64],
    weights: _Floats,
    labels: _Ints,
    sums: _Floats,
) -> None: ...
def measure_dense(X: NDArray[Any], centres: _Floats, labels: _Ints, out: _Floats) -> None: ...
def measure_sparse(
    values: NDArray[Any],
    columns: _Ints,
    starts: NDArray[np.int64],
    centres: _Floats,
    labels: _Ints,
    out: _Floats,
) -> None: ...
def expand_sparse(
    values: NDArray[Any],
    columns: _Ints,
    starts: NDArray[np.int64],
    mean: _Floats,
    directions: _Floats,
    norms: _Floats,
    products: _Floats,
) -> None: ...
def add_terms(products: _Floats, offsets: _Floats, norms: _Floats) -> None: ...
