"""Hosts with different processors must get the same bits."""

import importlib

import pytest

from pycollective import _core
from pycollective._core.kernels import baseline
from tests.builds.kernel_bits import results


@pytest.mark.parametrize("level", _core.SIMD_LEVELS)
def test_every_instruction_set_gives_the_same_bits(level):
    kernels = importlib.import_module(f"pycollective._core.kernels.{level}")
    for (title, ours), (_, plain) in zip(results(kernels), results(baseline), strict=True):
        assert ours.tobytes() == plain.tobytes(), title
