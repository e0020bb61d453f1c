"""Prints a hash of each kernel's results on fixed inputs, to compare between processors.

Long doubles are left out, since each processor has a format of its own.
"""

import hashlib
import itertools

import ml_dtypes
import numpy as np

from pycollective._core import simd_kernels
from tests.core.test_kernels import apply


def operands(rng, name):
    """Returns two arrays of random bits, which start with every pair of special values."""
    dtype = np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
    pair = [np.frombuffer(rng.bytes(100_003 * dtype.itemsize), dtype).copy() for _ in "ab"]
    if "float" in name or "complex" in name:
        part = pair[0].real.dtype
        bits, sign = f"u{part.itemsize}", 1 << 8 * part.itemsize - 1
        one, infinity = np.array([1, np.inf], part).view(bits).tolist()
        special = [0, 1, one, infinity - 1, infinity, infinity + 1, sign - 1]  # ends with two NaNs
        special += [sign | value for value in special]
        width = dtype.itemsize // part.itemsize
        rows = np.array(list(itertools.product(special, repeat=2 * width)), bits)
        for array, columns in zip(pair, np.hsplit(rows, 2), strict=True):
            array.view(bits)[: columns.size] = columns.ravel()
    return pair


def results(kernels):
    rng = np.random.default_rng(0)
    for name, row in kernels.table().items():
        if "longdouble" not in name:
            a, b = operands(rng, name)
            for op, address in row.items():
                other = np.array([3.0]) if op == "mean" else b
                yield f"{name} {op}", apply(address, a, other, np.empty_like(a))
    for name, form in itertools.product(("float32", "float64"), ("float16", "bfloat16", "int8")):
        ordinary = rng.integers(-(2**20), 2**20, 10_000).astype(name) / 1024
        values, total = (np.concatenate([one, ordinary]) for one in operands(rng, name))
        rounded = np.empty(kernels.rounded_length(len(values), form), "u2")
        kernels.round_values(values, rounded, form)
        yield f"{name} round to {form}", rounded
        kernels.restore_values(values, rounded, form, False)
        yield f"{name} restore from {form}", values
        kernels.restore_values(total, rounded, form, True)
        # One rank alone makes such a sum, so it may have any NaN.
        yield f"{name} add from {form}", np.where(np.isnan(total), np.nan, total)
    data = np.frombuffer(rng.bytes(1003), "u1")
    for width in (2, 4, 8, 16):
        kernels.shuffle(data, shuffled := np.empty_like(data), width)
        yield f"shuffle by {width}", shuffled


if __name__ == "__main__":
    for title, result in results(simd_kernels):
        print(hashlib.sha256(result.tobytes()).hexdigest()[:16], title)
