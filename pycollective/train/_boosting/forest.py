"""Fitted trees, as one array of nodes."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from pycollective.train._base.arguments import Floats
from pycollective.train._base.estimator import Matrix
from pycollective.train._boosting import _trees
from pycollective.train._boosting.fixed_point import Longs

# As in csrc/train/tree_walk.pxi, and in model files.
NODE = np.dtype([("value", "f8"), ("column", "i4"), ("left", "i4"), ("missing_left", "u1")])
Node = tuple[float, int, int, int]
Tree = list[Node]


class Forest(NamedTuple):
    nodes: NDArray[Any]
    roots: Longs

    @classmethod
    def of(cls, trees: list[Tree]) -> "Forest":
        nodes = np.array([tuple(node) for tree in trees for node in tree], NODE)
        return cls(nodes, np.cumsum([0, *map(len, trees)], dtype=np.int64)[:-1])

    def trees(self) -> list[Tree]:
        return [part.tolist() for part in np.split(self.nodes, self.roots)[1:]]

    def check(self, width: int) -> None:
        """Raises if the nodes are damaged, as a file's may be. The compiled code does not check."""
        nodes, roots = self
        sound = nodes.dtype == NODE and roots.dtype == np.int64 and nodes.ndim == roots.ndim == 1
        if sound:
            sizes = np.diff(roots, append=len(nodes))
            sound = bool((sizes > 0).all() and sizes.sum() == len(nodes))
        if sound:
            place, left = np.arange(len(nodes)) - np.repeat(roots, sizes), nodes["left"]
            fits = (nodes["column"] < width) & (place < left) & (left < np.repeat(sizes - 1, sizes))
            sound = bool((fits | (nodes["column"] < 0)).all())
        if not sound:
            raise ValueError(f"The model's trees are damaged, or are not for {width} columns.")

    def add_to(self, scores: Floats, X: Matrix) -> None:
        """Adds the trees' predictions to `scores`, which has shape (outputs, rows of X)."""
        if scipy.sparse.issparse(X):
            values = np.ascontiguousarray(X.data, np.float64)
            columns, starts = (np.ascontiguousarray(a, np.int64) for a in (X.indices, X.indptr))
            _trees.walk_sparse(*self, values, columns, starts, X.shape[1], scores)
        else:
            _trees.walk_dense(*self, np.ascontiguousarray(X), scores)
