"""Matrix products for L-BFGS."""

from collections.abc import Callable
from typing import Any

from pycollective.train._base.arguments import Floats

Product = Callable[[Floats, Floats], Any]


def reproducible_matmul(a: Floats, b: Floats) -> Any:
    """`a @ b` with the same bits on every host. BLAS adds in an order that depends on the CPU."""
    if b.ndim == 1:
        return (a * b).sum(axis=-1)
    return (a[..., None, :] * b.T).sum(axis=-1)
