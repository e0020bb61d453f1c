from typing import Any

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float64]

class Loss:
    @property
    def outputs(self) -> int: ...
    def __init__(self, targets: _Floats, weights: _Floats, outputs: int) -> None: ...
    def of_scores(self, scores: _Floats, first: int, factors: _Floats | None) -> float: ...

class Logistic(Loss): ...
class Softmax(Loss): ...
class Squares(Loss): ...

def add_gradient(
    loss: Loss,
    values: NDArray[Any],
    indices: NDArray[np.int32] | None,
    starts: NDArray[np.int64] | None,
    factors: _Floats | None,
    table: _Floats,
) -> float: ...
