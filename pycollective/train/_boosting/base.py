"""What the classifier and the regressor share: their parameters, and the boosting loop."""

import math
import numbers
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.utils import check_random_state

import pycollective as pc
from pycollective.train._base.arguments import Floats, check_choice, check_integer, check_real
from pycollective.train._base.consistency import all_or_raise
from pycollective.train._base.estimator import Estimator, FitResult, Monitor, Rows
from pycollective.train._base.row_sampler import RowSampler, common_seed
from pycollective.train._boosting import bins
from pycollective.train._boosting.fixed_point import Longs
from pycollective.train._boosting.forest import Forest
from pycollective.train._boosting.grower import TreeGrower, TreeParameters
from pycollective.train._boosting.history import History
from pycollective.train._boosting.objective import Loss, Objective
from pycollective.train._storage.checkpoint import Checkpoint

MOST_ROWS_WITHOUT_EARLY_STOPPING = 10_000
WIDEST_WEIGHT_RATIO = 1e8  # a hessian is rounded to 2**-36 of the largest


def _check_weight_range(comm: pc.Communicator, weights: Floats, count: int) -> None:
    largest = comm.allreduce(float(weights.max(initial=0)), "max")
    light = comm.allreduce(int((weights < largest / WIDEST_WEIGHT_RATIO).sum()))
    if 2 * light > count:
        warnings.warn(
            f"{light:,} of the {count:,} rows weigh less than {1 / WIDEST_WEIGHT_RATIO:g} of the "
            "heaviest, so the trees may lose them to rounding. Narrow the range of sample_weight "
            "and class_weight.",
            stacklevel=7,
        )


class Boosting(Estimator):
    _missing_values = True
    _private_state = ("_baseline", "_nodes", "_roots")

    learning_rate: float
    max_iter: int
    max_leaf_nodes: int | None
    max_depth: int | None
    min_samples_leaf: int
    l2_regularization: float
    max_features: float
    max_bins: int
    warm_start: bool
    early_stopping: bool | str
    scoring: str
    validation_fraction: float | None
    n_iter_no_change: int
    tol: float
    verbose: int
    random_state: Any

    n_iter_: int
    n_trees_per_iteration_: int
    do_early_stopping_: bool
    train_score_: Floats
    validation_score_: Floats

    def _check_parameters(self) -> None:
        check_real("learning_rate", self.learning_rate, positive=True)
        check_real("l2_regularization", self.l2_regularization)
        check_real("max_features", self.max_features, 1, positive=True)
        check_real("tol", self.tol)
        check_integer("max_iter", self.max_iter, 1)
        check_integer(
            "max_leaf_nodes", 2 if self.max_leaf_nodes is None else self.max_leaf_nodes, 2
        )
        check_integer("max_depth", 1 if self.max_depth is None else self.max_depth, 1)
        check_integer("min_samples_leaf", self.min_samples_leaf, 1)
        check_integer("n_iter_no_change", self.n_iter_no_change, 1)
        check_integer("verbose", self.verbose, 0)
        if check_integer("max_bins", self.max_bins, 2) > 255:
            raise ValueError(f"max_bins={self.max_bins} must be from 2 to 255.")
        if isinstance(self.validation_fraction, numbers.Integral):
            check_integer("validation_fraction", self.validation_fraction, 1)
        elif self.validation_fraction is not None:
            check_real("validation_fraction", self.validation_fraction, 1, positive=True)
        check_choice("warm_start", self.warm_start, True, False)
        check_choice("early_stopping", self.early_stopping, "auto", True, False)
        check_choice("scoring", self.scoring, "loss")
        check_random_state(self.random_state)

    def _is_warm(self) -> bool:
        return bool(self.warm_start) and hasattr(self, "_nodes")

    def _settings(self) -> dict[str, Any]:
        settings = super()._settings()
        if self.random_state is None:
            settings["random_state"] = 0
        if self._is_warm():
            settings["earlier trees with checksum"] = zlib.crc32(self._nodes.tobytes())
        return settings

    def _validation_split(
        self, comm: pc.Communicator, sampler: RowSampler, rows: Rows
    ) -> tuple[Longs, Longs]:
        """Returns the training rows and the validation rows. Rows of weight 0 are in neither."""
        live = np.flatnonzero(rows.weights)
        total, share = comm.allreduce(len(live)), self.validation_fraction
        many = total > MOST_ROWS_WITHOUT_EARLY_STOPPING
        stops = many if self.early_stopping == "auto" else self.early_stopping
        self.do_early_stopping_, count = bool(stops), 0
        if stops and share is not None:
            count = int(share) if isinstance(share, numbers.Integral) else math.ceil(share * total)
        if count >= total:
            raise ValueError(
                f"validation_fraction={share} leaves none of {total} rows to train on."
            )
        held_out = sampler.draw(live, count)
        return live[~held_out], live[held_out]

    def _grower(
        self,
        comm: pc.Communicator,
        sampler: RowSampler,
        rows: Rows,
        train_rows: Longs,
        training: Objective,
    ) -> TreeGrower:
        sample = train_rows[sampler.draw(train_rows, bins.SAMPLE_ROWS)]
        # A split leaves all zeros on one side, so the other needs that many nonzero rows.
        least = max(self.min_samples_leaf - max(training.count - bins.SAMPLE_ROWS, 0), 1)
        found = bins.find_bins(comm, rows.X[sample], rows.weights[sample], self.max_bins, least)
        parameters = TreeParameters(
            self.max_leaf_nodes or math.inf,
            self.max_depth or math.inf,
            int(self.min_samples_leaf),
            float(self.l2_regularization),
            float(self.max_features),
            float(self.learning_rate),
        )
        binned = all_or_raise(comm, lambda: bins.bin_rows(found, rows.X, train_rows))
        return TreeGrower(comm, found, binned, training, parameters)

    def _earlier(self) -> History | None:
        """Returns the trees and losses of the last fit, for a warm start."""
        if not self._is_warm():
            return None
        if self.max_iter < self.n_iter_:
            raise ValueError(
                f"With warm_start, max_iter={self.max_iter} must be at least the {self.n_iter_} "
                "iterations that the model has."
            )
        losses = ((-scores).tolist() for scores in (self.train_score_, self.validation_score_))
        return History(self._baseline, Forest(self._nodes, self._roots).trees(), *losses)

    def _boost(self, comm: pc.Communicator, rows: Rows, loss: Loss, monitor: Monitor) -> FitResult:
        if scipy.sparse.issparse(rows.X) and not rows.X.has_canonical_format:
            rows = rows._replace(X=rows.X.copy())
            rows.X.sum_duplicates()
        seed = common_seed(comm, 0 if self.random_state is None else self.random_state)
        sampler = RowSampler(comm, len(rows.y), seed)
        train_rows, held_out = self._validation_split(comm, sampler, rows)
        training, validation = (
            Objective(comm, loss, rows.y[i], rows.weights[i]) for i in (train_rows, held_out)
        )
        _check_weight_range(comm, rows.weights[train_rows], training.count)
        grower, X_validation = (
            self._grower(comm, sampler, rows, train_rows, training),
            rows.X[held_out],
        )

        settings = {**self._settings(), "columns": rows.X.shape[1]}
        file = Checkpoint(monitor.checkpoint, comm, "boosting", settings)
        saved = file.load((loss.outputs,), self.max_iter)
        history = History.of(saved) if saved else self._earlier()
        history = history or History(comm.broadcast(training.best_constant()))
        training.scores[...] = validation.scores[...] = history.baseline[:, None]
        if history.trees:
            forest = Forest.of(history.trees)
            forest.check(rows.X.shape[1])
            forest.add_to(training.scores, rows.X[train_rows])
            forest.add_to(validation.scores, X_validation)
        history.begin(training.evaluate(), [validation.evaluate()] if validation.count else [])
        if saved:
            file.verify(saved, history.training[-1])

        stopping = bool(validation.count), self.n_iter_no_change, self.tol
        while history.iterations < self.max_iter:
            if self.do_early_stopping_ and history.has_stalled(*stopping):
                break
            trees = [grower.grow(k, [seed, history.iterations, k]) for k in range(loss.outputs)]
            history.trees += trees
            history.training.append(training.evaluate())
            if validation.count:
                Forest.of(trees).add_to(validation.scores, X_validation)
                history.validation.append(validation.evaluate())
            file.save(history.state())
            self._report(comm, history, monitor)
        file.save(history.state(), last=True)
        return self._keep(history, bool(validation.count))

    def _report(self, comm: pc.Communicator, history: History, monitor: Monitor) -> None:
        if monitor.progress:
            monitor.progress(history.iterations, history.training[-1])
        if self.verbose and comm.rank == 0:
            held_out = "".join(f", validation loss {loss:.6g}" for loss in history.validation[-1:])
            loss = history.training[-1]
            print(f"iteration {history.iterations}: loss {loss:.6g}{held_out}", flush=True)

    def _keep(self, history: History, validated: bool) -> FitResult:
        """Sets the fitted attributes."""
        self._baseline: Floats = history.baseline
        forest = Forest.of(history.trees)
        self._nodes: Any = forest.nodes
        self._roots: Longs = forest.roots
        self.n_iter_ = history.iterations
        self.n_trees_per_iteration_ = len(history.baseline)
        self.train_score_ = -np.array(history.training if self.do_early_stopping_ else [])
        self.validation_score_ = -np.array(history.validation if validated else [])
        message = f"It has grown {len(history.trees):,} trees."
        if self.n_iter_ < self.max_iter:
            message += f" The {'validation ' * validated}loss no longer falls by tol."
        return FitResult(history.training[-1], self.n_iter_, True, message)

    def _stages(self, X: Any, each: bool) -> Iterator[Floats]:
        """Yields the raw scores, a column for each output: after `each` iteration, or the last."""
        X, forest = self._matrix(X), Forest(self._nodes, self._roots)
        forest.check(X.shape[1])
        X = X if scipy.sparse.issparse(X) else np.ascontiguousarray(X)
        scores = np.tile(self._baseline, (X.shape[0], 1))
        step = len(self._baseline) if each else len(forest.roots)
        for start in range(0, len(forest.roots), step):
            forest._replace(roots=forest.roots[start : start + step]).add_to(scores.T, X)
            yield scores.copy() if each else scores

    def _scores(self, X: Any) -> Floats:
        return next(self._stages(X, each=False))
