"""The types that the public signatures use. tests/test_types.py shows their effect."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypedDict, TypeVar

import numpy as np
from numpy.typing import NDArray

from pycollective._values.sparse import Sparse

Transport = Literal["auto", "shm", "tcp", "mpi"]
Lossless = Literal["lz4"]
Compression = Literal[Lossless, "float16", "bfloat16"]

Mean = Literal["mean"]
Arithmetic = Literal["sum", "prod"]  # of Python's bools, these give an int
Elementwise = Literal[Arithmetic, "min", "max", "and", "or", "xor"]
# The ops whose result has the type of their input. That is all but the mean, since the mean of
# integers is a float.
Closed = Literal[Elementwise, "concat", "union", "intersection", "first", "last"]
ClosedOp = Closed | Callable[[Any, Any], Any]
Op = ClosedOp | Mean


class Array(Protocol):
    """An array of NumPy or CuPy, or a torch tensor."""

    def __dlpack_device__(self) -> Any: ...


class Tensor(Array, Protocol):
    """A torch tensor, whose type does not name its dtype."""

    def requires_grad_(self) -> Any: ...


Out = Array | tuple[Any, ...] | None
Counts = Sequence[int] | NDArray[np.integer[Any]] | None
Key = str | bytes | float | np.generic | tuple[object, ...]  # of a dict; None is one too

T = TypeVar("T")
K = TypeVar("K")
Shape = TypeVar("Shape", bound=tuple[Any, ...])
ArrayT = TypeVar("ArrayT", bound=Array)
# The values whose share, in scatter and reduce_scatter, has their own type.
SplitT = TypeVar("SplitT", bound=Array | Mapping[Any, Any] | Sparse)
# The values whose mean has their own type.
Floats = NDArray[np.inexact[Any]] | Tensor
FloatT = TypeVar("FloatT", bound=Floats | np.inexact[Any] | Sparse | Mapping[Any, Floats])


# The keywords that do not decide a call's result type, so that an overload need not repeat them.


class ReductionOptions(TypedDict, total=False):
    out: tuple[Any, ...] | None
    compress: Compression | None
    algorithm: str | None


class ReduceOptions(ReductionOptions, total=False):
    root: int


class ScanOptions(ReductionOptions, total=False):
    exclusive: Literal[False]


class ReduceScatterOptions(ReductionOptions, total=False):
    counts: Counts


class MovementOptions(TypedDict, total=False):
    compress: Lossless | None
    algorithm: str | None


class RootedOptions(MovementOptions, total=False):
    root: int


class ScatterOptions(RootedOptions, total=False):
    counts: Counts
