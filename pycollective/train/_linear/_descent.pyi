from typing import Any

import numpy as np
from numpy.typing import NDArray

def descend(
    values: NDArray[Any],
    indices: NDArray[np.int32] | None,
    starts: NDArray[np.int64] | None,
    rows: NDArray[np.int64],
    rates: NDArray[np.float64],
    classes: NDArray[np.int64],
    weights: NDArray[np.float64],
    positive: int,
    coef: NDArray[np.float64],
    paid: NDArray[np.float64],
    units: NDArray[np.float64] | None,
    *,
    hinge: bool,
    l1: float,
    l2: float,
    intercept_rate: float,
) -> None: ...
