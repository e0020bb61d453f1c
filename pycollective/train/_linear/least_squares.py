"""Penalised least squares by the normal equations, on columns scaled to one length.

XᵀX has half the digits that X has, so it loses any combination of columns that nearly cancels, such
as an end time less a start time. A second pass forms those combinations row by row, and sums their
equations anew. Hosts may differ in their LAPACK's last bits, so rank 0 solves for all.
"""

from collections.abc import Iterator

import numpy as np
import scipy.linalg
import scipy.sparse

import pycollective as pc
from pycollective.train._base.arguments import Floats
from pycollective.train._base.consistency import all_or_raise
from pycollective.train._base.estimator import Matrix, Rows
from pycollective.train._linear.columns import BLOCK_BYTES, Columns, centred_blocks

# Eigenvalues of the scaled matrix, relative to the greatest.
WEAK = 1e-9  # a lesser one needs the second pass
NULL = 1e-26  # a lesser one is the rounding of X itself


class _Design:
    """This rank's rows of the design matrix, centred and weighted. `y` is centred already."""

    def __init__(self, comm: pc.Communicator, rows: Rows, centred: bool) -> None:
        self._comm, self._rows, self._weighted = comm, rows, bool((rows.weights != 1).any())
        columns = Columns.of(comm, rows.X, rows.weights)
        self.centres, self._filled = columns.means * centred, columns.filled
        self.varies = columns.deviations > 0 if centred else columns.present > 0
        # The centres that `centred_blocks` does not subtract, so that sparse rows stay sparse.
        self._rest = self.centres * ~self._filled * scipy.sparse.issparse(rows.X)

    def _blocks(self) -> Iterator[tuple[Matrix, Floats, Floats]]:
        """Yields rows, targets and ones, each times the square root of the row's weight."""
        X, y, weights = self._rows
        for which, block in centred_blocks(X, self.centres, self._filled):
            roots = np.sqrt(weights[which])[:, None]
            if not self._weighted:
                yield block, y[which], roots
            elif scipy.sparse.issparse(X):
                yield (block * roots).tocsr(), y[which] * roots, roots
            else:
                yield np.multiply(block, roots, out=block), y[which] * roots, roots

    def equations(self) -> tuple[Floats, Floats]:
        """Returns XᵀWX and XᵀWy of all ranks' rows. Collective."""
        rest, width = self._rest, len(self._rest)
        gram, right = np.zeros((width, width)), np.zeros((width, self._rows.y.shape[1]))
        for block, y, roots in self._blocks():
            right += block.T @ y - np.outer(rest, roots.T @ y)
            if scipy.sparse.issparse(block):
                cross = np.outer(roots[:, 0] @ block - (roots**2).sum() * rest / 2, rest)
                gram += (block.T @ block).toarray() - cross - cross.T
            else:
                gram += block.T @ block
        gram, right = self._comm.allreduce((gram, right))
        if not (np.isfinite(gram).all() and np.isfinite(right).all()):
            raise ValueError("X or y holds values whose squares overflow float64. Rescale them.")
        return gram[np.ix_(self.varies, self.varies)], right[self.varies]

    def equations_along(self, directions: Floats) -> tuple[Floats, Floats, Floats]:
        """Returns XᵀWZ, ZᵀWZ and ZᵀWy, where Z = X·directions. Collective."""
        directions, count = self.widened(directions), directions.shape[1]
        cross, gram = np.zeros(directions.shape), np.zeros((count, count))
        right, step = np.zeros((count, self._rows.y.shape[1])), BLOCK_BYTES // (8 * count) + 64
        for block, y, roots in self._blocks():
            for start in range(0, len(y), step):
                part = slice(start, start + step)
                Z = block[part] @ directions - roots[part] * (self._rest @ directions)
                cross += block[part].T @ Z - np.outer(self._rest, roots[part].T @ Z)
                gram += Z.T @ Z
                right += Z.T @ y[part]
        cross, gram, right = self._comm.allreduce((cross, gram, right))
        return cross[self.varies], gram, right

    def widened(self, vectors: Floats) -> Floats:
        """Inserts zeros for the constant columns, which the equations leave out."""
        whole = np.zeros((len(self.varies), vectors.shape[1]))
        whole[self.varies] = vectors
        return whole


class _Solver:
    """Solves the normal equations. `coef` omits the ill-conditioned directions in `weak`."""

    def __init__(self, gram: Floats, right: Floats, alpha: float) -> None:
        gram[np.diag_indices_from(gram)] += alpha
        scales = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))[:, None]
        unit, self._scales, self._alpha = gram / scales / scales.T, scales, alpha
        self.coef, self.weak = right, np.zeros((len(gram), 0))
        if not len(gram):
            return
        factor, failed = scipy.linalg.lapack.dpotrf(unit)
        if not failed and scipy.linalg.lapack.dpocon(factor, np.linalg.norm(unit, 1))[0] > WEAK:
            self.coef = scipy.linalg.cho_solve((factor, False), right / scales) / scales
            return
        values, vectors = np.linalg.eigh(unit)
        self._greatest, weak = values[-1], values <= WEAK * values[-1]
        self._strong = vectors[:, ~weak] / scales / np.sqrt(values[~weak])  # whose Gram matrix is I
        self._strong_right = self._strong.T @ right
        self.coef, self.weak = self._strong @ self._strong_right, vectors[:, weak] / scales

    def refined(self, cross: Floats, gram: Floats, right: Floats) -> Floats:
        """Solves for the weak directions too, by their Schur complement."""
        overlap = self._strong.T @ (cross + self._alpha * self.weak)
        gram = gram + self._alpha * self.weak.T @ self.weak - overlap.T @ overlap
        values, vectors = np.linalg.eigh(gram)
        known = values > max(NULL * self._greatest, 1e-14 * values[-1])
        directions = (self.weak - self._strong @ overlap) @ vectors
        right = vectors.T @ (right - overlap.T @ self._strong_right)
        coef: Floats = self.coef + directions[:, known] @ (right[known] / values[known, None])
        return self._shortest(coef, directions[:, ~known])

    def _shortest(self, coef: Floats, null: Floats) -> Floats:
        """Returns the solution of least norm, which any penalty would choose, however small.

        The `null` directions are inexact, so it makes no move that is long enough to change the
        fit.
        """
        null = np.where(np.abs(null * self._scales) > 1e-13, null, 0)
        move = null @ np.linalg.lstsq(null, coef, rcond=None)[0]
        sizes = [np.linalg.norm(each * self._scales, axis=0) for each in (move, coef)]
        return np.where(sizes[0] <= 1e8 * sizes[1], coef - move, coef)


def least_squares(
    comm: pc.Communicator, rows: Rows, alpha: float, intercept: bool
) -> tuple[Floats, Floats]:
    """Returns the coefficients, (targets, columns), and intercepts. `rows.y` must be centred."""
    design = _Design(comm, rows, intercept)
    gram, right = design.equations()
    solver = all_or_raise(comm, lambda: None if comm.rank else _Solver(gram, right, alpha))
    coef, weak = comm.broadcast((solver.coef, solver.weak) if solver else None)
    if weak.size:
        sums = design.equations_along(weak)
        coef = all_or_raise(comm, lambda: solver.refined(*sums) if solver else coef)
    coef = design.widened(coef).T
    coef, offsets = comm.broadcast((coef, -coef @ design.centres))
    return coef, offsets
