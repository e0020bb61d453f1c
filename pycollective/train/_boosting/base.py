"""What the classifier and the regressor share: their parameters, and the boosting loop."""

import math
import numbers
import warnings
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

import pycollective as pc
from pycollective.train._base.arguments import (
    Floats,
    check_choice,
    check_integer,
    check_real,
)
from pycollective.train._base.consistency import all_or_raise, require_same
from pycollective.train._base.estimator import FitResult, MatrixLike, Monitor, Rows
from pycollective.train._base.row_sampler import RowSampler, common_seed
from pycollective.train._boosting import bins, lightgbm_text
from pycollective.train._boosting.constraints import column_kinds
from pycollective.train._boosting.features import checksum
from pycollective.train._boosting.fixed_point import Longs
from pycollective.train._boosting.forest import Forest, for_walking
from pycollective.train._boosting.grower import TreeGrower, TreeParameters
from pycollective.train._boosting.history import History
from pycollective.train._boosting.inputs import TreeInputs
from pycollective.train._boosting.objective import Loss, Objective
from pycollective.train._storage.checkpoint import Checkpoint, PathLike

B = TypeVar("B", bound="Boosting")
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
            stacklevel=8,
        )


class Boosting(TreeInputs):
    _private_state = ("_baseline", "_nodes", "_roots", "_sets", "_features")
    _sets: NDArray[np.uint8] = np.empty(0, np.uint8)  # a model file of version 1 has none

    learning_rate: float
    max_iter: int
    max_leaf_nodes: int | None
    max_depth: int | None
    l2_regularization: float
    max_features: float
    max_bins: int
    monotonic_cst: Any
    warm_start: bool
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
    is_categorical_: NDArray[np.bool_]
    feature_importances_: Floats

    def fit(
        self: B,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        X_val: MatrixLike | None = None,
        y_val: ArrayLike | None = None,
        sample_weight_val: ArrayLike | None = None,
        checkpoint: PathLike | None = None,
    ) -> B:
        """Fit trees to the rows of all ranks.

        Collective. An error is raised on every rank, and leaves the estimator as it was.

        Parameters
        ----------
        X : array-like, DataFrame or sparse matrix of shape (n_samples, n_features)
            This rank's rows. There may be none. A DataFrame may hold text, categories, booleans
            and dates.
        y : array-like of shape (n_samples,)
            Their labels or targets.
        sample_weight : array-like of shape (n_samples,), optional
            A weight of 0 or more for each of this rank's rows. The default is 1.
        X_val : array-like, DataFrame or sparse matrix of shape (n_val, n_features), optional
            This rank's share of the rows that early stopping measures, which may be empty. No
            rows of `X` are then held out, and early_stopping="auto" is on.
        y_val : array-like of shape (n_val,), optional
            Their labels or targets.
        sample_weight_val : array-like of shape (n_val,), optional
            Their weights. The default is 1.
        checkpoint : str or path, optional
            A file on rank 0 to which progress is saved. If it exists, the fit resumes from it, at
            any rank count.

        Returns
        -------
        self
            The fitted estimator, which is the same on every rank.

        Raises
        ------
        ValueError
            If a parameter or any rank's data is invalid, no rank has a row of positive weight, or
            the checkpoint is of other data or parameters.
        MismatchError
            If the ranks differ in their parameters, their columns, or the fitted steps of a
            pipeline before this estimator, or only some give `X_val`.

        Examples
        --------
        >>> import pandas as pd
        >>> from pycollective import train
        >>> X = pd.DataFrame({"town": ["Oslo", "Rome", "Bern", "Rome"]})
        >>> model = train.HistGradientBoostingRegressor(min_samples_leaf=1)
        >>> model.fit(X, [0, 8, 0, 8], X_val=X[:2], y_val=[2, 6]).n_iter_
        17
        """
        given = X_val, y_val, sample_weight_val
        validation = given if any(part is not None for part in given) else None
        self._fit(X, y, sample_weight, Monitor(checkpoint=checkpoint, validation=validation))
        return self

    def to_lightgbm(self) -> str:
        """Return the text of a LightGBM model that makes the same predictions.

        Load it with ``lightgbm.Booster(model_str=text)``, or from a file. It predicts a
        classifier's probabilities, in the order of `classes_`, or for two classes that of the
        second. LightGBM takes a DataFrame's text as columns of dtype "category". This method does
        not communicate, and does not need LightGBM.

        Returns
        -------
        str
            The model.

        Raises
        ------
        NotFittedError
            If the model has not been fitted.
        ValueError
            If a column has categories that LightGBM cannot read, such as fractions in an array.

        Examples
        --------
        >>> from pycollective import train
        >>> X, y = [[0], [1], [4], [5]], [0, 1, 4, 5]
        >>> model = train.HistGradientBoostingRegressor(min_samples_leaf=1).fit(X, y)
        >>> "objective=regression" in model.to_lightgbm().splitlines()
        True
        """
        check_is_fitted(self)
        features, width = self._known_features(), self.n_features_in_
        names = getattr(self, "feature_names_in_", [f"Column_{j}" for j in range(width)])
        forest = self._forest(width + len(features.added))
        return lightgbm_text.model_text(forest, self._baseline, self._loss(), features, names)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Gives the parameters that a pickle lacks their defaults."""
        super().__setstate__({"categorical_features": "from_dtype", "monotonic_cst": None, **state})

    def _loss(self) -> Loss:
        raise NotImplementedError

    def _forest(self, width: int) -> Forest:
        return Forest.stored(self._nodes, self._roots, self._sets, width)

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
        super()._check_parameters()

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
        self, comm: pc.Communicator, sampler: RowSampler, rows: Rows, own: Rows | None
    ) -> tuple[Longs, Rows]:
        """Returns the training rows and the validation rows. Rows of weight 0 are in neither."""
        live = np.flatnonzero(rows.weights)
        total, share = comm.allreduce(len(live)), self.validation_fraction
        many = total > MOST_ROWS_WITHOUT_EARLY_STOPPING
        stops = many or own is not None if self.early_stopping == "auto" else self.early_stopping
        self.do_early_stopping_, count = bool(stops), 0
        if stops and share is not None and own is None:
            count = int(share) if isinstance(share, numbers.Integral) else math.ceil(share * total)
        if count >= total:
            raise ValueError(
                f"validation_fraction={share} leaves none of {total} rows to train on."
            )
        held_out = sampler.draw(live, count)
        source, chosen = (own, np.flatnonzero(own.weights)) if own else (rows, live[held_out])
        if own and not comm.allreduce(len(chosen)):
            raise ValueError("X_val has no rows on any rank, or every weight of them is zero.")
        return live[~held_out], Rows(*(part[chosen] for part in source))

    def _grower(
        self,
        comm: pc.Communicator,
        sampler: RowSampler,
        rows: Rows,
        train_rows: Longs,
        training: Objective,
        kinds: NDArray[np.int8],
    ) -> TreeGrower:
        sample = train_rows[sampler.draw(train_rows, bins.SAMPLE_ROWS)]
        # A split leaves all zeros on one side, so the other needs that many nonzero rows.
        least = max(self.min_samples_leaf - max(training.count - bins.SAMPLE_ROWS, 0), 1)
        categories = self._known_features().categories
        found = bins.find_bins(
            comm, rows.X[sample], rows.weights[sample], self.max_bins, least, categories
        )
        parameters = TreeParameters(
            self.max_leaf_nodes or math.inf,
            self.max_depth or math.inf,
            int(self.min_samples_leaf),
            float(self.l2_regularization),
            float(self.max_features),
            float(self.learning_rate),
            kinds,
        )
        binned = all_or_raise(comm, lambda: bins.bin_rows(found, rows.X, train_rows))
        return TreeGrower(comm, found, binned, training, parameters)

    def _earlier(self, width: int) -> History | None:
        """Returns the trees and losses of the last fit, for a warm start."""
        if not self._is_warm():
            return None
        if self.max_iter < self.n_iter_:
            raise ValueError(
                f"With warm_start, max_iter={self.max_iter} must be at least the {self.n_iter_} "
                "iterations that the model has."
            )
        losses = ((-scores).tolist() for scores in (self.train_score_, self.validation_score_))
        return History(self._baseline, self._forest(width).trees(), *losses)

    def _column_kinds(self, comm: pc.Communicator, loss: Loss) -> NDArray[np.int8]:
        def find() -> NDArray[np.int8]:
            names = getattr(self, "feature_names_in_", None)
            features = self._known_features()
            return column_kinds(self.monotonic_cst, features, self.n_features_in_, names)

        kinds = all_or_raise(comm, find)
        caller = f"{type(self).__name__}.fit"
        require_same(comm, caller, {"monotonic_cst with checksum": zlib.crc32(kinds.tobytes())})
        if loss.outputs > 1 and (abs(kinds) == 1).any():
            raise ValueError(f"monotonic_cst is for two classes, but there are {loss.outputs}.")
        return kinds

    def _problem(self, kinds: NDArray[np.int8], own: Rows | None) -> dict[str, Any]:
        """Returns what a checkpoint must share with this fit, as values of JSON.

        A feature that is not in use is None, which is how a checkpoint of version 1 reads.
        """
        settings, constrained = self._settings(), np.flatnonzero(abs(kinds) == 1)
        if isinstance(weights := settings.get("class_weight"), Mapping):
            settings["class_weight"] = {str(name): weight for name, weight in weights.items()}
        del settings["categorical_features"]
        return {
            **settings,
            "columns": len(kinds),
            "categories with checksum": checksum(self._features)
            if self._known_features().kinds
            else None,
            "monotonic_cst": [[int(j), int(kinds[j])] for j in constrained] or None,
            "X_val": own and "given",
        }

    def _boost(
        self, comm: pc.Communicator, rows: Rows, own: Rows | None, monitor: Monitor
    ) -> FitResult:
        """Fits the trees to `rows`, and validates them on `own` or else on a holdout."""
        loss = self._loss()
        kinds = self._column_kinds(comm, loss)
        if scipy.sparse.issparse(rows.X) and not rows.X.has_canonical_format:
            rows = rows._replace(X=rows.X.copy())
            rows.X.sum_duplicates()
        seed = common_seed(comm, 0 if self.random_state is None else self.random_state)
        sampler = RowSampler(comm, len(rows.y), seed)
        train_rows, held_out = self._validation_split(comm, sampler, rows, own)
        training = Objective(comm, loss, rows.y[train_rows], rows.weights[train_rows])
        validation = Objective(comm, loss, held_out.y, held_out.weights)
        _check_weight_range(comm, rows.weights[train_rows], training.count)
        grower = self._grower(comm, sampler, rows, train_rows, training, kinds)
        X_validation = for_walking(held_out.X)

        problem = self._problem(kinds, own)
        file = Checkpoint(monitor.checkpoint, comm, "boosting", problem, monitor.memory)
        saved = file.load((loss.outputs,), self.max_iter)
        history = History.of(saved) if saved else self._earlier(rows.X.shape[1])
        history = history or History(comm.broadcast(training.best_constant()))
        training.scores[...] = validation.scores[...] = history.baseline[:, None]
        if history.trees:
            forest = Forest.of(history.trees)
            forest.check(rows.X.shape[1])
            forest.add_to(training.scores, for_walking(rows.X[train_rows]))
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
        self._sets, features, width = forest.sets, self._known_features(), self.n_features_in_
        self.is_categorical_ = np.zeros(width, bool)
        self.is_categorical_[[*features.categories]] = True
        self.feature_importances_ = forest.importances(width, features.added)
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
        X = for_walking(self._matrix(X))
        forest = self._forest(X.shape[1])
        scores = np.tile(self._baseline, (X.shape[0], 1))
        step = len(self._baseline) if each else len(forest.roots)
        for start in range(0, len(forest.roots), step):
            forest._replace(roots=forest.roots[start : start + step]).add_to(scores.T, X)
            yield scores.copy() if each else scores

    def _scores(self, X: Any) -> Floats:
        return next(self._stages(X, each=False))
