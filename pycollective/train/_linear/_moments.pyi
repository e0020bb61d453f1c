from typing import Any

import numpy as np
from numpy.typing import NDArray

def add_moments(
    values: NDArray[Any],
    indices: NDArray[np.int32] | None,
    starts: NDArray[np.int64] | None,
    weights: NDArray[np.float64],
    origin: NDArray[np.float64],
    low: NDArray[np.float64],
    high: NDArray[np.float64],
    sums: NDArray[np.float64],
) -> None: ...
