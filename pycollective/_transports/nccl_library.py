"""Calls the NCCL library that CuPy has loaded, through ctypes.

CuPy's own bindings will not do: version 13 can make only blocking communicators, which must not be
aborted, and it treats `ncclInProgress` as an error.
"""

import ctypes
import functools
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

SUCCESS, IN_PROGRESS = 0, 7

# In the order of ncclDataType_t and ncclRedOp_t.
TYPES = ("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64")
OPS = ("sum", "prod", "max", "min")


class NcclError(RuntimeError):
    """NCCL has reported an error."""


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


class Config(ctypes.Structure):
    """ncclConfig_t as of 2.14. Later versions read `version`, and default the fields they added."""

    _fields_ = (("size", c_size_t), ("magic", c_uint), ("version", c_uint), ("blocking", c_int))

    @classmethod
    def non_blocking(cls) -> "Config":
        return cls(ctypes.sizeof(cls), 0xCAFEBEEF, 21400, 0)


_DATA = c_void_p, c_size_t, c_int  # an address, a count and a type
_WHERE = c_void_p, c_void_p  # the communicator and the stream
_ARGUMENTS: dict[str, tuple[Any, ...]] = {
    "GetUniqueId": (POINTER(UniqueId),),
    "CommInitRankConfig": (POINTER(c_void_p), c_int, UniqueId, c_int, POINTER(Config)),
    "CommGetAsyncError": (c_void_p, POINTER(c_int)),
    "CommAbort": (c_void_p,),
    "GroupStart": (),
    "GroupEnd": (),
    "AllReduce": (c_void_p, *_DATA, c_int, *_WHERE),
    "Reduce": (c_void_p, *_DATA, c_int, c_int, *_WHERE),
    "ReduceScatter": (c_void_p, *_DATA, c_int, *_WHERE),
    "Broadcast": (c_void_p, *_DATA, c_int, *_WHERE),
    "Send": (*_DATA, c_int, *_WHERE),
    "Recv": (*_DATA, c_int, *_WHERE),
    "GetErrorString": (c_int,),
    "GetLastError": (c_void_p,),
}


@functools.cache
def is_installed() -> bool:
    """Has CuPy found NCCL? Asking makes it load the library."""
    try:
        from cupy.cuda import nccl
    except ImportError:
        return False
    return bool(nccl.available)


@functools.cache
def _function(name: str) -> Any:
    function = getattr(ctypes.CDLL("libnccl.so.2"), f"nccl{name}")
    function.argtypes = _ARGUMENTS[name]
    function.restype = c_char_p if name in ("GetErrorString", "GetLastError") else c_int
    return function


def call(name: str, *arguments: Any) -> None:
    """Calls nccl<name>. Its work may still be in progress afterwards."""
    check(_function(name)(*arguments), f"nccl{name}")


def check(status: int, what: str) -> None:
    if status not in (SUCCESS, IN_PROGRESS):
        texts = _function("GetErrorString")(status), _function("GetLastError")(None)
        reason = ": ".join(text.decode(errors="replace").strip() for text in texts if text)
        raise NcclError(f"{what} failed: {reason}")
