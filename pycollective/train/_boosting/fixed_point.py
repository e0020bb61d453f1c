"""Fixed-point sums, which do not depend on how the rows are divided among the ranks.

Floats give different sums in different orders, and integers do not. So each term is rounded to a
multiple of one power of two, the least with which no sum can overflow.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

import pycollective as pc
from pycollective.train._base.arguments import Floats
from pycollective.train._boosting._trees import rounded_sum

Longs = NDArray[np.int64]
DOUBLE_BITS = 52  # up to which np.bincount's sums of whole numbers are exact


def term_bits(count: int, total_bits: int = 62) -> int:
    """Returns the bits that each of `count` terms may have without overflowing their sum."""
    return total_bits - count.bit_length()


def scale_for(largest: float, bits: int) -> float:
    """Returns the power of two that brings `largest` just below 2**bits."""
    if not math.isfinite(largest):
        raise ValueError(
            "The loss overflowed. Rescale y or sample_weight, or lower the learning rate."
        )
    return math.ldexp(1.0, min(bits - math.frexp(largest)[1], 900))


def common_scale(comm: pc.Communicator, values: Floats, total_bits: int = 62) -> float:
    largest = comm.allreduce(float(np.abs(values).max(initial=0)), "max")
    return scale_for(largest, term_bits(comm.allreduce(len(values)), total_bits))


def exact_sum(comm: pc.Communicator, values: Floats) -> float:
    scale = common_scale(comm, values)
    return float(comm.allreduce(rounded_sum(values, scale)) / scale)


def integer_weights(comm: pc.Communicator, weights: Floats) -> tuple[Floats, float]:
    """Scales weights to integers whose sums a double holds exactly. Only 0 becomes 0.

    Returns them and the scale.
    """
    scale = common_scale(comm, weights, DOUBLE_BITS)
    return np.ceil(weights * scale), scale


def group_sums(comm: pc.Communicator, groups: NDArray[Any], weights: Floats, count: int) -> Floats:
    whole, scale = integer_weights(comm, weights)
    sums: Floats = comm.allreduce(np.bincount(groups, whole, count).astype(np.float64)) / scale
    return sums


def group_quantiles(
    comm: pc.Communicator, values: Floats, whole: Floats, groups: Longs, count: int, level: float
) -> Floats:
    """Returns each group's weighted quantile at `level`, by radix selection. Collective.

    A round settles one byte of each answer, and drops the values that begin otherwise.
    """
    sign, every = np.uint64(1 << 63), np.arange(count)
    bits = values.view(np.uint64)
    keys = np.where(bits & sign, ~bits, bits | sign)  # in the order of the floats
    found, wanted = np.zeros(count, np.uint64), None
    for shift in map(np.uint64, range(56, -1, -8)):
        digits = (keys >> shift).astype(np.uint8)
        own = np.bincount(256 * groups + digits, whole, 256 * count).astype(np.float64)
        weights = comm.allreduce(own).reshape(count, 256)
        through = weights.cumsum(axis=1)
        if wanted is None:
            wanted = np.maximum(np.ceil(level * through[:, -1]), 1)
        chosen = (through < wanted[:, None]).sum(axis=1)
        wanted = wanted - (through - weights)[every, chosen]
        found |= chosen.astype(np.uint64) << shift
        alive = np.flatnonzero(digits == chosen[groups])
        keys, whole, groups = keys[alive], whole[alive], groups[alive]
    return np.where(found & sign, found ^ sign, ~found).view(np.float64)
