"""The loss and its derivatives over all ranks' rows, at their current scores."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import pycollective as pc
from pycollective.train._base.arguments import Floats
from pycollective.train._boosting import _trees, fixed_point
from pycollective.train._boosting.fixed_point import Longs, scale_for, term_bits

LEAST_SHARE = 1e-15  # of a class, or of a mean under a logarithm


class Loss(NamedTuple):
    name: str  # of csrc/train/tree_losses.pxi
    outputs: int = 1
    level: float = 0.5

    @property
    def is_quantile(self) -> bool:
        """Whether the loss has no curvature, so that a leaf's value is a quantile of its errors."""
        return self.name in ("absolute_error", "quantile")


class Objective:
    """The labels, scores and derivatives of a set of rows.

    The methods are collective, and give the same bits however the rows are divided.
    """

    def __init__(self, comm: pc.Communicator, loss: Loss, y: Floats, weights: Floats) -> None:
        self._comm, self.loss = comm, loss
        self._y, self._weights = np.ascontiguousarray(y, np.float64), weights
        self.count: int = comm.allreduce(len(y))
        self.weight = fixed_point.exact_sum(comm, weights)
        self._whole = fixed_point.integer_weights(comm, weights)[0] if loss.is_quantile else weights
        self._losses = np.empty(len(y))
        self.scores, self.gradients, self.hessians = np.zeros((3, loss.outputs, len(y)))
        self.gradient_scale = self.hessian_scale = 1.0

    def best_constant(self) -> Floats:
        """Returns the baseline: the constant score of each output that minimises the loss."""
        comm, (name, outputs, _) = self._comm, self.loss
        if self.loss.is_quantile:
            return self._quantiles(self._y, self._whole, np.zeros(len(self._y), np.int64), 1)
        if name in ("binomial", "multinomial"):
            classes = self._y.astype(np.int64)
            totals = fixed_point.group_sums(comm, classes, self._weights, max(outputs, 2))
            logs = np.array([math.log(max(x / self.weight, LEAST_SHARE)) for x in totals])
            return np.diff(logs) if outputs == 1 else logs - math.fsum(logs) / outputs
        mean = fixed_point.exact_sum(comm, self._y * self._weights) / self.weight
        return np.array([mean if name == "squared_error" else math.log(mean or LEAST_SHARE)])

    def evaluate(self) -> float:
        """Returns the mean loss, and updates the derivatives and their fixed-point scales."""
        rows = self.scores, self._y, self._weights, self._losses, self.gradients, self.hessians
        own = _trees.differentiate(self.loss.name, self.loss.level, *rows)
        loss, gradient, hessian = self._comm.allreduce(np.array(own), "max").tolist()
        bits = term_bits(self.count)
        scale = scale_for(loss, bits)
        self.gradient_scale = scale_for(gradient, bits)
        self.hessian_scale = scale_for(hessian, min(bits, _trees.HESSIAN_BITS))
        total: int = self._comm.allreduce(_trees.rounded_sum(self._losses, scale))
        return total / scale / self.weight

    def best_steps(self, rows: NDArray[np.int32], leaves: Longs, count: int) -> Floats:
        """Returns each leaf's value under a quantile loss. `leaves` has the leaf of each row."""
        errors = (self._y - self.scores[0])[rows]
        return self._quantiles(errors, self._whole[rows], leaves, count)

    def _quantiles(self, values: Floats, whole: Floats, groups: Longs, count: int) -> Floats:
        level = self.loss.level
        return fixed_point.group_quantiles(self._comm, values, whole, groups, count, level)
