"""L-BFGS's memory, sharded by coordinate.

A rank holds its coordinates of the last m steps s and gradient changes y, and of the gradient. The
two-loop recursion then needs only the dot products among these 2m + 1 vectors, which all ranks hold
alike, and gives the direction as a combination of them.

Chen, Wang and Zhou, "Large-scale L-BFGS using MapReduce", 2014.
"""

import numpy as np

from pycollective.train._base.arguments import Floats
from pycollective.train._optimize.products import Product


class History:
    """The last `length` steps and gradient changes, for this rank's coordinates."""

    def __init__(self, length: int, coordinates: int, product: Product) -> None:
        self._length, self._product = length, product
        self._vectors = np.zeros((2 * length + 1, coordinates))  # each s, each y, the gradient
        self._dots = np.zeros((2 * length + 1, 2 * length + 1))
        self._slots: list[int] = []  # oldest first

    def __len__(self) -> int:
        return len(self._slots)

    def forget(self) -> None:
        self._slots.clear()

    def partial_dots(self, new: Floats) -> Floats:
        """Returns this rank's terms of the dot products. `new` has s, y and the gradient."""
        return np.concatenate([self._product(old, new.T) for old in (self._vectors[:-1], new)])

    def advance(self, new: Floats, dots: Floats) -> None:
        """Stores the new gradient, and s and y too if they show positive curvature."""
        among_new = dots[-3:]
        rows, places = [2], [2 * self._length]
        if among_new[0, 1] > 1e-10 * np.sqrt(among_new[0, 0]) * np.sqrt(among_new[1, 1]):
            slot = self._slots.pop(0) if len(self._slots) == self._length else len(self._slots)
            self._slots.append(slot)
            rows, places = [0, 1, 2], [slot, self._length + slot, 2 * self._length]
        self._vectors[places] = new[rows]
        self._dots[:-1, places] = dots[:-3, rows]
        self._dots[places, :-1] = dots[:-3, rows].T
        self._dots[np.ix_(places, places)] = among_new[np.ix_(rows, rows)]

    def direction(self) -> Floats:
        """Returns this rank's coordinates of the quasi-Newton direction."""
        dots, m, product = self._dots, self._length, self._product
        weights = np.zeros(2 * m + 1)
        weights[-1] = -1
        alphas = {}
        for s in reversed(self._slots):
            alphas[s] = product(dots[s], weights) / dots[s, m + s]
            weights[m + s] -= alphas[s]
        if self._slots:
            s = self._slots[-1]
            weights *= dots[s, m + s] / dots[m + s, m + s]
        for s in self._slots:
            weights[s] += alphas[s] - product(dots[m + s], weights) / dots[s, m + s]
        direction: Floats = product(weights, self._vectors)
        return direction
