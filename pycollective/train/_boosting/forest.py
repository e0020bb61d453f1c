"""Fitted trees, as one array of nodes and one of their sets of categories."""

import copy
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from pycollective.train._base.arguments import Floats
from pycollective.train._base.estimator import Matrix
from pycollective.train._boosting import _trees
from pycollective.train._boosting.fixed_point import Longs

# As in csrc/train/tree_walk.pxi, and in model files. Files of version 1 have the first four.
FIELDS = [
    ("value", "f8"),
    ("column", "i4"),
    ("left", "i4"),
    ("missing_left", "u1"),
    ("gain", "f8"),
    ("rows", "i8"),
    ("set_bytes", "u2"),
]
NODE, NODE_VERSION_1 = np.dtype(FIELDS), np.dtype(FIELDS[:4])
# While trees grow, and in checkpoints, a node ends with its set in hexadecimal, or with "".
Node = tuple[float, int, int, int, float, int, str]
Tree = list[Node]


def for_walking(X: Matrix) -> Matrix:
    """Puts X in the form that `Forest.add_to` takes."""
    if not scipy.sparse.issparse(X):
        return np.ascontiguousarray(X)
    X = copy.copy(X)
    X.data = np.ascontiguousarray(X.data, np.float64)
    X.indices, X.indptr = (np.ascontiguousarray(a, np.int64) for a in (X.indices, X.indptr))
    return X


class Forest(NamedTuple):
    nodes: NDArray[Any]
    roots: Longs
    sets: NDArray[np.uint8]  # a bit for each category, which is 1 if it goes left

    @classmethod
    def of(cls, trees: list[Tree]) -> "Forest":
        *fields, texts = zip(*chain.from_iterable(trees), strict=True)
        nodes = np.zeros(len(texts), NODE)
        for (name, _), values in zip(FIELDS, fields, strict=False):
            nodes[name] = values
        sets = np.frombuffer(bytes.fromhex("".join(texts)), np.uint8)
        if len(sets):
            nodes["set_bytes"] = sizes = np.fromiter(map(len, texts), np.int64) // 2
            np.copyto(nodes["value"], sizes.cumsum() - sizes, where=sizes > 0)
        return cls(nodes, np.cumsum([0, *map(len, trees)], dtype=np.int64)[:-1], sets)

    @classmethod
    def stored(cls, nodes: NDArray[Any], roots: Longs, sets: NDArray[Any], width: int) -> "Forest":
        """Returns the trees of a model, whose arrays may have come from a file of any version."""
        if nodes.dtype == NODE_VERSION_1:
            short, nodes = nodes, np.zeros(nodes.shape, NODE)
            nodes[[name for name, _ in FIELDS[:4]]] = short
        forest = cls(nodes, roots, sets)
        forest.check(width)
        return forest

    def trees(self) -> list[Tree]:
        def listed(value: float, *rest: Any) -> Any:
            if not rest[-1]:
                return value, *rest[:-1], ""
            return 0.0, *rest[:-1], self.sets[int(value) :][: rest[-1]].tobytes().hex()

        parts = np.split(self.nodes, self.roots)[1:]
        return [[listed(*node) for node in part.tolist()] for part in parts]

    def check(self, width: int) -> None:
        """Raises if the nodes are damaged, as a file's may be. The compiled code does not check."""
        nodes, roots, sets = self
        kinds = [(part.dtype, part.ndim) for part in self]
        sound = kinds == [(NODE, 1), (np.int64, 1), (np.uint8, 1)]
        if sound:
            sizes = np.diff(roots, append=len(nodes))
            sound = bool((sizes > 0).all() and sizes.sum() == len(nodes))
        if sound:
            place, left = np.arange(len(nodes)) - np.repeat(roots, sizes), nodes["left"]
            fits = (nodes["column"] < width) & (place < left) & (left < np.repeat(sizes - 1, sizes))
            start, size = nodes["value"], nodes["set_bytes"]
            inside = (size == 0) | ((start >= 0) & (start + size <= len(sets)))
            sound = bool(((fits | (nodes["column"] < 0)) & inside).all())
        if not sound:
            raise ValueError(f"The model's trees are damaged, or are not for {width} columns.")

    def importances(self, width: int, added: list[int]) -> Floats:
        """Returns each column's share of the gain. Those past `width` count for columns `added`."""
        splits = self.nodes[self.nodes["column"] >= 0]
        gains = np.zeros(width + len(added))
        np.add.at(gains, splits["column"], splits["gain"])
        np.add.at(gains, added, gains[width:].copy())
        return np.asarray(gains[:width] / (gains[:width].sum() or 1))

    def add_to(self, scores: Floats, X: Matrix) -> None:
        """Adds the trees' predictions to `scores`, which has shape (outputs, rows of X)."""
        if scipy.sparse.issparse(X):
            _trees.walk_sparse(*self, X.data, X.indices, X.indptr, X.shape[1], scores)
        else:
            _trees.walk_dense(*self, X, scores)
