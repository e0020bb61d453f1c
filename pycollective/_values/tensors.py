"""PyTorch's CPU tensors, which share their memory with NumPy arrays both ways."""

import functools
import sys
from typing import Any

import numpy as np

from pycollective._values import libraries
from pycollective._values.libraries import Array, ArrayLayout

# NumPy lacks these, and ml_dtypes has them under torch's names.
_BORROWED = ("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
_SHARED = (
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "float32", "float64", "complex64", "complex128",
)  # fmt: skip


@functools.cache
def _numpy_dtype(dtype: Any) -> np.dtype[Any] | None:
    name = str(dtype).removeprefix("torch.")
    if name in _BORROWED:
        libraries.load("ml_dtypes", "ml_dtypes", f"A {name} tensor")  # it teaches NumPy the name
    return np.dtype(name) if name in _SHARED + _BORROWED else None


class _Memory:
    """Keeps a tensor alive under a NumPy array. Tensor.numpy() would do that too, but it forbids
    resizing the tensor ever after."""

    __slots__ = ("__array_interface__", "tensor")

    def __init__(self, x: Any, dtype: np.dtype[Any]) -> None:
        self.tensor = x
        self.__array_interface__ = {
            "version": 3,
            "data": (x.data_ptr(), False),
            "shape": tuple(x.shape),
            "strides": None if x.is_contiguous() else tuple(n * dtype.itemsize for n in x.stride()),
            "typestr": f"u{dtype.itemsize}" if dtype.isbuiltin == 2 else dtype.str,
        }


def _oddity(x: Any) -> str:
    torch = sys.modules["torch"]
    if not x.is_cpu:
        raise TypeError(
            f"This tensor is on the device {x.device}, and only CPU tensors can be sent. Pass "
            f"x.cpu(){', or cupy.from_dlpack(x.detach()) to stay on the GPU' * x.is_cuda}."
        )
    if x.layout is not torch.strided or x.is_nested:
        return "a nested tensor" if x.is_nested else f"a tensor with the layout {x.layout}"
    if type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"a {type(x).__name__}"
    return f"a tensor of {x.dtype}" if _numpy_dtype(x.dtype) is None else ""


class Tensors(libraries.Library):
    code = 1

    def claims(self, cls: type) -> bool:
        return issubclass(cls, getattr(sys.modules.get("torch"), "Tensor", ()))

    def is_plain(self, x: Any) -> bool:
        torch = sys.modules["torch"]
        return not _oddity(x) and type(x) in (torch.Tensor, torch.nn.Parameter)

    def _dtype(self, x: Any) -> np.dtype[Any]:
        if (oddity := _oddity(x)) or (dtype := _numpy_dtype(x.dtype)) is None:
            raise TypeError(f"This call needs a dense tensor of ordinary numbers, not {oddity}.")
        return dtype

    def layout(self, x: Any) -> ArrayLayout:
        return ArrayLayout(self._dtype(x), tuple(x.shape))

    def to_host(self, x: Any) -> Array:
        dtype = self._dtype(x)
        if x.is_conj() or x.is_neg():
            x = x.detach().resolve_conj().resolve_neg()
        if not x.numel():
            return np.empty(tuple(x.shape), dtype)
        if not x.untyped_storage().data_ptr():
            raise ValueError("This tensor's storage has been freed.")
        array = np.asarray(_Memory(x, dtype))
        return array.view(dtype) if dtype.isbuiltin == 2 else array

    def from_host(self, array: Array, like: Any = None) -> Any:
        torch = sys.modules.get("torch") or libraries.load("torch", "torch", "Receiving a tensor")
        if array.dtype.isbuiltin != 2:
            return torch.from_numpy(array)
        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
        return bits.view(getattr(torch, array.dtype.name))

    def compact(self, view: Any) -> Any:
        return view.detach().clone()

    def check_out(self, out: Any) -> None:
        self._dtype(out)
        self.check_writable(out)

    def check_writable(self, out: Any) -> None:
        """Raises unless each element of a dense tensor lies, as it is, in memory of its own."""
        if out.is_conj() or out.is_neg():
            raise ValueError("out is a lazy conjugate or negation. Pass an ordinary tensor.")
        if not out.is_contiguous() and any(
            length > 1 and not step for length, step in zip(out.shape, out.stride(), strict=True)
        ):
            raise ValueError("out is expanded, so its elements share memory. Pass out.clone().")

    def assign(self, out: Any, array: Array) -> None:
        self.to_host(out)[...] = array


TENSORS = Tensors()
libraries.register(TENSORS)
