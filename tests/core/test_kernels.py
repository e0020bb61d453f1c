"""The kernels of every instruction set that this processor has, on random bit patterns."""

import ctypes
import hashlib
import hmac
import importlib

import ml_dtypes
import numpy as np
import pytest

from pycollective import _core
from tests.serial import UFUNCS

KERNEL = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, ctypes.c_size_t)


@pytest.fixture(params=_core.SIMD_LEVELS)
def kernels(request):
    return importlib.import_module(f"pycollective._core.kernels.{request.param}")


def operand(rng, name):
    dtype = np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
    if dtype.itemsize == 2:
        return rng.permutation(1 << 16).astype("u2").view(dtype)  # every value there is
    if dtype.kind in "iu" or name in ("float32", "float64"):
        return np.frombuffer(rng.bytes(5003 * dtype.itemsize), dtype).copy()
    parts = rng.choice([0, 1, -2, 0.5, 3, np.nan], (2, 5003))
    return (parts[0] + 1j * parts[1] if dtype.kind == "c" else parts[0]).astype(dtype)


def apply(address, a, b, out):
    KERNEL(address)(out.ctypes.data, a.ctypes.data, b.ctypes.data, a.size)
    return out


def test_against_numpy(kernels):
    rng = np.random.default_rng(0)
    baseline = importlib.import_module("pycollective._core.kernels.baseline").table()
    for name, row in kernels.table().items():
        a, b = operand(rng, name), operand(rng, name)
        for op in row.keys() - {"mean"}:
            result = apply(row[op], a, b, np.empty_like(a))
            with np.errstate(all="ignore"):
                expected = UFUNCS[op](a, b)
                assert np.all((result == expected) | (result != result) & (expected != expected)), (
                    name,
                    op,
                )
            left, right = a.copy(), b.copy()
            for other in (apply(row[op], left, b, left), apply(row[op], a, right, right)):
                assert other.tobytes() == result.tobytes(), (name, op)
            assert apply(baseline[name][op], a, b, np.empty_like(a)).tobytes() == result.tobytes()


def test_shuffle(kernels):
    data = np.frombuffer(np.random.default_rng(0).bytes(1003), "u1")
    for width in (2, 4, 8, 16):
        shuffled, restored, whole = np.empty_like(data), np.empty_like(data), 1003 // width * width
        kernels.shuffle(data, shuffled, width)
        kernels.shuffle(shuffled, restored, width, True)
        assert shuffled[:whole].tobytes() == data[:whole].reshape(-1, width).T.tobytes()
        assert restored.tobytes() == data.tobytes()


def round_trip(kernels, values, form):
    rounded = np.empty(kernels.rounded_length(len(values), form), "u2")
    kernels.round_values(values, rounded, form)
    kernels.restore_values(restored := np.empty_like(values), rounded, form, False)
    return restored


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_rounding_is_the_formats_own(kernels, half):
    values = np.random.default_rng(0).uniform(0.01, 100, 1000).astype("f4")
    restored = round_trip(kernels, values, np.dtype(half).name)
    assert np.array_equal(restored, values.astype(half).astype("f4"))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_int8_is_within_half_a_step_of_each_group(kernels, dtype):
    limits, rng = np.finfo(dtype), np.random.default_rng(0)
    scales = [limits.max, limits.max / 3, 1e10, 1, 1e-10, limits.tiny, 0]
    groups = np.array([rng.uniform(-1, 1, 256) * scale for scale in scales], dtype)
    groups[0, 0] = limits.max
    restored = round_trip(kernels, groups.ravel(), "int8").reshape(groups.shape)
    assert (abs(groups).max(axis=1) / 251 >= abs(restored - groups).T).all()
    odd = np.array([np.inf, -np.inf, np.nan, 0, -2], dtype)
    np.testing.assert_allclose(round_trip(kernels, odd, "int8"), odd, rtol=1e-6)


def test_hmac_against_hashlib():
    rng = np.random.default_rng(0)
    for size in range(200):
        key, data = rng.bytes(32), rng.bytes(size)
        assert _core.hmac(key, data) == hmac.digest(key, data, hashlib.sha256)
