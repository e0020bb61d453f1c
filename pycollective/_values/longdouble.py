"""Keeps longdouble out of a job whose processors store it in different ways.

x86-64 and arm64 both give it 16 bytes and one name, so the bytes of one would pass for a number on
the other. Once this process has joined such a job, it sends no longdouble in any.
"""

from typing import Any

import numpy as np

from pycollective._core import forget_dtype

TYPES = (np.longdouble, np.clongdouble)

_is_refused = False


def refuse() -> None:
    """Takes the types off the compiled path too, so that every value of them meets `check`."""
    global _is_refused
    _is_refused = True
    for one in TYPES:
        forget_dtype(np.dtype(one))


def check(dtype: np.dtype[Any]) -> None:
    if not _is_refused:
        return
    if dtype.base.type in TYPES:
        raise TypeError(
            "longdouble cannot be sent, as this job's ranks run on processors that store it in "
            "different formats. Convert it to float64, or clongdouble to complex128."
        )
    for field, *_ in (dtype.base.fields or {}).values():
        check(field)
