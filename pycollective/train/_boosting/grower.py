"""Grows one tree leaf-wise, with data-parallel histograms as in LightGBM and ytk-learn.

For each split, every rank makes a histogram of its rows in the smaller child. `reduce_scatter`
gives each rank the sums for its share of the features, and those of the other child are the
parent's minus these. Each rank finds its best split of both, and one allgather selects the best of
all.
"""

import heapq
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import pycollective as pc
from pycollective.train._boosting import _trees
from pycollective.train._boosting.bins import Bins
from pycollective.train._boosting.fixed_point import Longs
from pycollective.train._boosting.forest import Tree
from pycollective.train._boosting.objective import Objective

LEAST_HESSIAN = 1e-3  # of a leaf, as in scikit-learn and LightGBM
LEAF = (0.0, -1, 0, 0)


class TreeParameters(NamedTuple):
    leaves: float
    depth: float
    rows: int  # the fewest in a leaf
    l2: float
    features: float  # the share that a split may choose from
    rate: float


@dataclass(slots=True)
class _Leaf:
    node: int
    depth: int
    start: int  # of this rank's rows, in their order
    stop: int
    sums: tuple[int, int, int]  # the gradient, hessian and number of all ranks' rows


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
        self._comm, self._bins, self._rows = comm, bins, rows
        self._objective, self._parameters = objective, parameters
        cuts = np.searchsorted(bins.offsets, np.linspace(0, bins.offsets[-1], comm.size + 1))
        self._share = int(cuts[comm.rank]), int(cuts[comm.rank + 1])
        self._counts = np.diff(bins.offsets[cuts]).tolist()
        self._least_hessian = LEAST_HESSIAN * min(objective.weight / objective.count, 1)
        self._own = np.zeros((1, 2, _trees.SPLIT_WORDS), np.int64)
        self._all = np.zeros((comm.size, 2, _trees.SPLIT_WORDS), np.int64)
        # The leaves that can be split, each with its best split and its histogram's share.
        self._queue: list[tuple[int, int, list[int], _Leaf, Longs]] = []

    def grow(self, output: int, seed: list[int]) -> Tree:
        """Fits a tree to the objective's derivatives, and adds it to its scores."""
        objective, parameters, scale = (
            self._objective,
            self._parameters,
            self._objective.hessian_scale,
        )
        derivatives = objective.gradients[output], objective.hessians[output]
        own = self._rows.start_tree(*derivatives, objective.gradient_scale, scale)
        least_rows = min(parameters.rows, objective.count)
        self._splitter = _trees.Splitter(
            self._bins.offsets,
            *self._share,
            least_rows,
            self._least_hessian * scale,
            parameters.l2 * scale,
        )
        self._random = np.random.default_rng(seed) if parameters.features < 1 else None
        root = _Leaf(0, 0, 0, own[2], self._comm.allreduce(own))
        tree, leaves = [LEAF], {0: root}
        if self._may_split(root) and len(self._bins.columns):
            self._find_splits((root, self._histogram(root)))
        while self._queue:
            _, node, split, parent, histogram = heapq.heappop(self._queue)
            children = self._split_leaf(tree, parent, split)
            del leaves[node]
            leaves.update({child.node: child for child in children})
            if len(leaves) >= parameters.leaves:
                self._queue.clear()
            elif any(map(self._may_split, children)):
                small, large = sorted(children, key=lambda child: child.sums[2])
                smaller = self._histogram(small)
                histogram -= smaller
                self._find_splits((small, smaller), (large, histogram))
        for leaf, step in zip(leaves.values(), self._steps([*leaves.values()]), strict=True):
            tree[leaf.node] = (parameters.rate * step, *LEAF[1:])
            self._rows.add(leaf.start, leaf.stop, parameters.rate * step, objective.scores[output])
        return tree

    def _may_split(self, leaf: _Leaf) -> bool:
        return leaf.depth < self._parameters.depth and leaf.sums[2] >= 2 * self._parameters.rows

    def _histogram(self, leaf: _Leaf) -> Longs:
        own = self._rows.histogram(leaf.start, leaf.stop)
        share: Longs = self._comm.reduce_scatter(own, counts=self._counts)
        return share

    def _allowed(self) -> NDArray[np.uint8] | None:
        """Samples the features that a split may use. None allows all."""
        if self._random is None:
            return None
        count = len(self._bins.columns)
        chosen = self._random.permutation(count) < math.ceil(self._parameters.features * count)
        return chosen.view(np.uint8)

    def _find_splits(self, *leaves: tuple[_Leaf, Longs]) -> None:
        """Queues each leaf that can be split, with its best split. Ties go to the first feature."""
        self._own[...] = 0
        for i, (leaf, histogram) in enumerate(leaves):
            if self._may_split(leaf):
                self._splitter.search(histogram, leaf.sums, self._allowed(), self._own[0, i])
        self._comm.allgather(self._own, out=self._all)
        best_ranks = self._all[:, :, 0].argmax(axis=0)
        for i, (leaf, histogram) in enumerate(leaves):
            gain, *split = self._all[best_ranks[i], i].tolist()
            if gain:
                heapq.heappush(self._queue, (-gain, leaf.node, split, leaf, histogram))

    def _split_leaf(self, tree: Tree, leaf: _Leaf, split: list[int]) -> tuple[_Leaf, _Leaf]:
        feature, last, missing_left, gradient, hessian, count = split
        bins, left, depth = self._bins, len(tree), leaf.depth + 1
        threshold = float(bins.uppers[bins.offsets[feature] + last])
        tree[leaf.node] = threshold, int(bins.columns[feature]), left, missing_left
        tree += [LEAF, LEAF]
        middle = self._rows.divide(leaf.start, leaf.stop, feature, last, missing_left)
        rest = leaf.sums[0] - gradient, leaf.sums[1] - hessian, leaf.sums[2] - count
        return (
            _Leaf(left, depth, leaf.start, middle, (gradient, hessian, count)),
            _Leaf(left + 1, depth, middle, leaf.stop, rest),
        )

    def _steps(self, leaves: list[_Leaf]) -> list[float]:
        """Returns each leaf's value, before the learning rate is applied."""
        objective, steps = self._objective, []
        if objective.loss.is_quantile:
            rows = np.concatenate([self._rows.order[leaf.start : leaf.stop] for leaf in leaves])
            groups = np.repeat(np.arange(len(leaves)), [leaf.stop - leaf.start for leaf in leaves])
            return [*map(float, objective.best_steps(rows, groups, len(leaves)))]
        for leaf in leaves:
            gradient = leaf.sums[0] / objective.gradient_scale
            hessian = leaf.sums[1] / objective.hessian_scale
            steps.append(-gradient / (max(hessian, self._least_hessian) + self._parameters.l2))
        return steps
