"""Sets up the compiled growth of trees (csrc/train/tree_growth.pxi), and gives leaves values."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import pycollective as pc
from pycollective.train._base.arguments import Floats
from pycollective.train._boosting import _trees
from pycollective.train._boosting.bins import Bins
from pycollective.train._boosting.constraints import make_monotonic
from pycollective.train._boosting.fixed_point import exact_sum
from pycollective.train._boosting.forest import Tree
from pycollective.train._boosting.objective import Objective

LEAST_HESSIAN = 1e-3  # of a leaf, as in scikit-learn and LightGBM
SMOOTHING = 10  # rows' weight, added to a category's hessian when categories are sorted


class TreeParameters(NamedTuple):
    leaves: float
    depth: float
    rows: int  # the fewest in a leaf
    l2: float
    features: float  # the share that a split may choose from
    rate: float
    kinds: NDArray[np.int8]  # of each column: its monotonic constraint, or CATEGORICAL


class TreeGrower:
    """Grows trees on this rank's binned rows. Its methods are collective."""

    def __init__(
        self,
        comm: pc.Communicator,
        bins: Bins,
        rows: _trees.BinnedRows,
        objective: Objective,
        parameters: TreeParameters,
    ) -> None:
        self._comm, self._rows, self._features = comm, rows, len(bins.columns)
        self._objective, self._parameters = objective, parameters
        cuts = np.searchsorted(bins.offsets, np.linspace(0, bins.offsets[-1], comm.size + 1))
        kinds = parameters.kinds[bins.columns]
        self._constrained, self._wide = bool((abs(kinds) == 1).any()), bins.is_wide
        self._splitter = _trees.Splitter(
            bins.offsets,
            kinds,
            int(cuts[comm.rank]),
            int(cuts[comm.rank + 1]),
            min(parameters.rows, objective.count),
        )
        self._growth = _trees.Growth(
            comm,
            bins.offsets[cuts],
            rows,
            self._splitter,
            bins.columns,
            bins.uppers,
            parameters.leaves,
            parameters.depth,
        )

    def grow(self, output: int, seed: list[int]) -> Tree:
        """Fits a tree to the objective's derivatives, and adds it to its scores."""
        objective, parameters = self._objective, self._parameters
        gradients, hessians = objective.gradients[output], objective.hessians[output]
        scale, weight = objective.hessian_scale, objective.weight / objective.count
        self._splitter.set_units(
            LEAST_HESSIAN * min(weight, 1) * scale,
            parameters.l2 * scale,
            SMOOTHING * weight * scale,
            self._noise(gradients, hessians) if self._wide else 0,
        )
        allowed: Callable[[], NDArray[np.bool_]] | None = None
        if parameters.features < 1:
            allowed = partial(self._allowed, np.random.default_rng(seed))
        leaves = self._growth.grow(gradients, hessians, objective.gradient_scale, scale, allowed)
        if objective.loss.is_quantile:
            self._set_quantiles(leaves)
        self._growth.add(leaves, parameters.rate, objective.scores[output])
        return self._growth.tree

    def _noise(self, gradients: Floats, hessians: Floats) -> float:
        """Returns what each category adds to the gain of a split by chance alone.

        Setting a random group of rows apart gains Σg²/Σh on average. Parting many such groups by
        the sign of their gradient keeps 2/π of that.
        """
        objective = self._objective
        squares = exact_sum(self._comm, np.square(gradients * objective.gradient_scale))
        return (
            2
            / math.pi
            * squares
            / max(exact_sum(self._comm, hessians * objective.hessian_scale), 1)
        )

    def _allowed(self, random: np.random.Generator) -> NDArray[np.bool_]:
        """Samples the features that a split may use."""
        count = self._features
        return random.permutation(count) < math.ceil(self._parameters.features * count)

    def _set_quantiles(self, leaves: list[_trees.Leaf]) -> None:
        """Gives each leaf the quantile of its rows' errors, in place of its Newton step."""
        rows = np.concatenate([self._rows.order[leaf.start : leaf.stop] for leaf in leaves])
        groups = np.repeat(np.arange(len(leaves)), [leaf.stop - leaf.start for leaf in leaves])
        values, nodes = np.zeros(len(self._growth.tree)), [leaf.node for leaf in leaves]
        values[nodes] = self._objective.best_steps(rows, groups, len(leaves))
        if self._constrained:
            make_monotonic(self._growth.tree, values, self._parameters.kinds)
        for leaf in leaves:
            leaf.value = values[leaf.node]
