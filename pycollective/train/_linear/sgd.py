"""A linear classifier by stochastic gradient descent on each rank's own rows."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
import scipy.sparse
import scipy.special
from numpy.typing import NDArray
from sklearn.utils import check_random_state
from sklearn.utils.metaestimators import available_if

import pycollective as pc
from pycollective.train._base.arguments import Floats, check_choice, check_integer, check_real
from pycollective.train._base.estimator import FitResult, MatrixLike, Monitor, Rows, Seed
from pycollective.train._linear._descent import descend
from pycollective.train._linear.base import LinearClassifier, check_memory, result_dtype
from pycollective.train._linear.columns import blocks, entries
from pycollective.train._linear.shuffling import redistributed
from pycollective.train._linear.standardising import standardised
from pycollective.train._storage.checkpoint import Checkpoint, State
from pycollective.train._sync.averager import ParameterAverager, SolverAverager
from pycollective.train._sync.served_model import ServedModel
from pycollective.train._sync.server import ParameterServer

LEAST_AUTOMATIC_ROWS = 1000
COOLING_STEPS, MOST_COOLING_EPOCHS = 5000, 50
SPARSE_INTERCEPT_RATE = 0.01  # as in scikit-learn: it moves at every step, and a weight seldom
# The least objective so far, the epochs in a row that gained less than tol, and the steps taken.
FIRST_SOLVER_STATE = {"best": math.inf, "idle": 0, "steps": 0.0}


class _Descent:
    """This rank's rows, and its copy of the model.

    `w` is in the units of these rows. It has a row for each class, with the intercept last.
    """

    def __init__(self, model: "SGDClassifier", comm: pc.Communicator, rows: Rows) -> None:
        self._hinge = model.loss == "hinge"
        self._positives = range(len(model.classes_))[len(model.classes_) == 2 :]
        self.w = np.zeros((len(self._positives), rows.X.shape[1] + 1))
        self._paid = np.zeros_like(self.w)
        ratio = {"l1": 1.0, "elasticnet": model.l1_ratio}.get(model.penalty or "", 0.0)
        alpha = model.alpha if model.penalty else 0.0
        self._l1, self._l2 = alpha * ratio, alpha * (1 - ratio)
        self._given = rows
        rows, self._units = standardised(comm, rows, bool(model.fit_intercept), self._l2)
        self._inverse_scales = 1 / self._units.scales if self._units else None
        self._rows = redistributed(comm, rows, len(model.classes_))
        self._matrix, self._intercept_rate = entries(self._rows.X), float(model.fit_intercept)
        if scipy.sparse.issparse(rows.X) and not self._units:
            self._intercept_rate *= SPARSE_INTERCEPT_RATE
        self.count, self.entries = len(self._rows.y), self._matrix[0].size

    def model(self) -> Floats:
        """Returns `w` converted to the original columns."""
        return self._units.original(self.w) if self._units else self.w

    def resume(self, comm: pc.Communicator, file: Checkpoint, saved: State) -> State:
        """Takes the weights of a checkpoint, and returns the state to go on from."""
        self.w[...] = self._units.standard(saved.x) if self._units else saved.x
        if saved.version > 1 or self._rows is self._given:
            file.verify(saved, self.objective(comm))
            return saved
        # Version 1 stepped through the rows as given, so its learning rate and its test of
        # convergence start anew. Its weights may be far too large: the best multiple is taken.
        file.verify(saved, self._objective(comm, self._given, saved.x, saved.x))
        w, model, factors = self.w, self.model(), [*(0.25 ** np.arange(40)), 0.0]
        objectives = [self._objective(comm, self._rows, w * f, model * f) for f in factors]
        self.w *= factors[np.nanargmin(objectives)]
        return State(self.model(), saved.iteration, self.objective(comm), FIRST_SOLVER_STATE)

    def run(self, which: NDArray[np.int64], rates: Floats) -> None:
        _, y, weights = self._rows
        for positive, w, paid in zip(self._positives, self.w, self._paid, strict=True):
            descend(
                *self._matrix,
                which,
                rates,
                y,
                weights,
                positive,
                w,
                paid,
                self._inverse_scales,
                hinge=self._hinge,
                l1=self._l1,
                l2=self._l2,
                intercept_rate=self._intercept_rate,
            )

    def objective(self, comm: pc.Communicator) -> float:
        """Returns the mean loss plus the penalty, averaged over the one-versus-rest models."""
        return self._objective(comm, self._rows, self.w, self.model())

    def _objective(self, comm: pc.Communicator, rows: Rows, w: Floats, model: Floats) -> float:
        """The loss is that of `w` on `rows`, and the penalty is that of `model`."""
        X, y, weights = rows
        coef, loss = w[:, :-1], 0.0
        with np.errstate(all="ignore"):
            for which, block in blocks(X):
                margins = block @ coef.T + w[:, -1]
                margins *= np.where(y[which, None] == self._positives, 1, -1)
                losses = np.maximum(1 - margins, 0) if self._hinge else np.logaddexp(0, -margins)
                loss += float((weights[which] @ losses).sum())
            coef = model[:, :-1]
            penalty = self._l1 * np.abs(coef).sum() + self._l2 * (coef**2).sum() / 2
        # The penalty is reduced too, so that no rank can differ from the others in the last bit.
        loss, count, penalty = comm.allreduce((loss, len(y), float(penalty) * (comm.rank == 0)))
        return float(loss / count + penalty) / len(coef)


class SGDClassifier(LinearClassifier):
    """A linear classifier fitted by local SGD on all ranks, with scikit-learn's interface.

    It minimises mean(weight·loss) + alpha·penalty, for each class against the rest. Each rank steps
    through its own rows, and the ranks combine their models at intervals. If the columns differ in
    scale, it works on a standardised copy. If the ranks' rows differ in kind, as when they are
    sorted by label, it first shuffles a copy among the ranks.

    `fit` and `score` are collective, and leave the same model and score on every rank. Prediction
    does not communicate. Parameters are checked by `fit`.

    Parameters
    ----------
    loss : {"hinge", "log_loss"}, default="hinge"
        "hinge" gives a linear SVM, and "log_loss" logistic regression.
    penalty : {"l2", "l1", "elasticnet", None}, default="l2"
        The kind of penalty.
    alpha : float, default=1e-4
        The penalty's strength. It also sets the "optimal" learning rate.
    l1_ratio : float, default=0.15
        The L1 part of the "elasticnet" penalty, from 0 to 1.
    fit_intercept : bool, default=True
        Whether to fit an intercept, which is not penalised.
    class_weight : dict, "balanced" or None, default=None
        A factor on the weight of each class's rows. "balanced" gives every class the same total
        weight over all ranks.
    max_iter : int, default=1000
        The most epochs.
    tol : float or None, default=1e-3
        The least fall in the objective that counts as progress. With None it runs `max_iter`
        epochs.
    n_iter_no_change : int, default=5
        It stops after this many epochs in a row without progress. Under the "optimal" learning
        rate, one more epoch then takes the rate down to 0, or up to 50 if a rank has few rows.
    shuffle : bool, default=True
        Whether each epoch takes a rank's rows in a new random order.
    random_state : int, RandomState or None, default=None
        The seed of that order.
    learning_rate : {"optimal", "constant", "invscaling"}, default="optimal"
        The rate at step t is 1 / (alpha^¼ + alpha·t), or `eta0`, or eta0 / (t + 1)^power_t.
    eta0 : float, default=0.01
        The first rate of "constant" and "invscaling".
    power_t : float, default=0.5
        The exponent of "invscaling".
    sync : {"average", "async", "stale"}, default="average"
        How the ranks combine their models. "average" takes the mean. With "async" and "stale" they
        pull from and push to a `ParameterServer`, and all wait for each other only after an epoch.
    staleness : int, default=2
        Under "stale", how many exchanges a rank may be ahead of the slowest.
    every : int or None, default=None
        The rows that a rank steps through between two exchanges. None chooses enough that the steps
        outweigh the exchange, and at least 1,000.
    compress : {None, "lz4", "float16", "bfloat16", "int8"}, default=None
        How to compress what the ranks send, as in `Communicator.allreduce`. It needs
        sync="average".
    comm : Communicator or None, default=None
        The ranks that fit one model to all their rows. None means only this process, even under a
        launcher.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted labels of all ranks.
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
        The coefficients. Two classes have one row, for the second class.
    intercept_ : ndarray of shape (1,) or (n_classes,)
        The intercepts.
    n_iter_ : int
        The number of epochs.
    t_ : float
        The number of steps of all ranks, plus 1.
    n_features_in_ : int
        The number of columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features,)
        The names of those columns, if `X` had names that are all strings.

    Examples
    --------
    >>> import pycollective as pc
    >>> from pycollective import train
    >>> comm = pc.init()
    >>> X, y = [[0], [1], [4], [5]], ["a", "a", "b", "b"]
    >>> own = comm.shard(len(X))
    >>> model = train.SGDClassifier(random_state=0, comm=comm).fit(X[own], y[own])
    >>> model.predict([[0], [6]]).tolist()
    ['a', 'b']
    """

    __module__ = "pycollective.train"
    n_iter_: int
    t_: float

    def __init__(
        self,
        loss: Literal["hinge", "log_loss"] = "hinge",
        *,
        penalty: Literal["l2", "l1", "elasticnet"] | None = "l2",
        alpha: float = 1e-4,
        l1_ratio: float = 0.15,
        fit_intercept: bool = True,
        class_weight: Mapping[Any, float] | str | None = None,
        max_iter: int = 1000,
        tol: float | None = 1e-3,
        n_iter_no_change: int = 5,
        shuffle: bool = True,
        random_state: Seed = None,
        learning_rate: Literal["optimal", "constant", "invscaling"] = "optimal",
        eta0: float = 0.01,
        power_t: float = 0.5,
        sync: Literal["average", "async", "stale"] = "average",
        staleness: int = 2,
        every: int | None = None,
        compress: Literal["lz4", "float16", "bfloat16", "int8"] | None = None,
        comm: pc.Communicator | None = None,
    ) -> None:
        self.loss = loss
        self.penalty = penalty
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.max_iter = max_iter
        self.tol = tol
        self.n_iter_no_change = n_iter_no_change
        self.shuffle = shuffle
        self.random_state = random_state
        self.learning_rate = learning_rate
        self.eta0 = eta0
        self.power_t = power_t
        self.sync = sync
        self.staleness = staleness
        self.every = every
        self.compress = compress
        self.comm = comm

    def _check_parameters(self) -> None:
        check_choice("loss", self.loss, "hinge", "log_loss")
        check_choice("penalty", self.penalty, "l2", "l1", "elasticnet", None)
        check_choice("learning_rate", self.learning_rate, "optimal", "constant", "invscaling")
        check_choice("sync", self.sync, "average", "async", "stale")
        check_integer("staleness", self.staleness, 0)
        if self.compress is not None and self.sync != "average":
            raise ValueError(f"compress={self.compress!r} needs sync='average', not {self.sync!r}.")
        check_choice("fit_intercept", self.fit_intercept, True, False)
        check_choice("shuffle", self.shuffle, True, False)
        check_real("alpha", self.alpha, positive=self.learning_rate == "optimal")
        check_real("eta0", self.eta0, positive=self.learning_rate != "optimal")
        check_real("l1_ratio", self.l1_ratio, 1)
        check_real("power_t", self.power_t)
        check_real("tol", 0 if self.tol is None else self.tol)
        check_integer("max_iter", self.max_iter, 1)
        check_integer("n_iter_no_change", self.n_iter_no_change, 1)
        check_integer("every", 1 if self.every is None else self.every, 1)
        check_random_state(self.random_state)

    def _rates(self, done: float, count: int) -> Floats:
        steps = done + np.arange(count, dtype=np.float64)
        if self.learning_rate == "optimal":  # Bottou's: the first step suits a typical weight
            return np.asarray(1 / (self.alpha**0.25 + self.alpha * steps))
        return self.eta0 / (steps + 1) ** (self.power_t if self.learning_rate != "constant" else 0)

    def _solve(self, comm: pc.Communicator, rows: Rows, monitor: Monitor) -> FitResult:
        rows = self._encode(comm, rows)
        width = rows.X.shape[1]
        check_memory(comm, width, len(self.classes_) if len(self.classes_) > 2 else 1, 6)
        descent = _Descent(self, comm, rows)
        count = descent.count
        total, squares, cells = comm.allreduce((count, count**2, descent.entries))
        every = self.every or max(LEAST_AUTOMATIC_ROWS, 4 * width * total // max(cells, 1))
        seed = comm.broadcast(int(check_random_state(self.random_state).randint(2**31)))

        file = Checkpoint(monitor.checkpoint, comm, "SGD", self._settings(), monitor.memory)
        state = State(descent.w, 0, math.inf, FIRST_SOLVER_STATE)
        if saved := file.load(descent.w.shape, self.max_iter):
            state = descent.resume(comm, file, saved)

        def epoch(state: State, cooling: int = 0, cooled: int = 0) -> State:
            """Runs an epoch. The rate decays to 0 over `cooling` epochs, `cooled` of them done."""
            order = np.arange(count, dtype=np.int64)
            if self.shuffle:
                np.random.default_rng([seed, state.iteration, comm.rank]).shuffle(order)
            for start in range(0, count, every):
                which = order[start : start + every]
                rates = self._rates(state.solver["steps"] + start, len(which))
                if cooling:
                    rates *= 1 - (cooled + np.arange(start, start + len(which)) / count) / cooling
                descent.run(which, rates)
                synchroniser.step(len(which))
            synchroniser.finish()
            # The shared model has gone as far as one rank's steps, not as all ranks' together.
            state = self._after_epoch(
                state, descent.model(), descent.objective(comm), squares / total
            )
            if not cooling:  # a run that resumes cools again
                file.save(state)
            if monitor.progress:
                monitor.progress(state.iteration, state.objective)
            return state

        with self._synchroniser(comm, descent.w, -(-count // every)) as synchroniser:
            while state.iteration < self.max_iter and state.solver["idle"] < self.n_iter_no_change:
                state = epoch(state)
            file.save(state, last=True)
            settled = state.solver["idle"] >= self.n_iter_no_change
            # The objective has stopped falling because of the steps' noise, which this removes.
            if self.learning_rate == "optimal":
                enough = math.ceil(COOLING_STEPS * total / squares)
                cooling = min(enough, MOST_COOLING_EPOCHS, self.max_iter - state.iteration)
                for cooled in range(cooling):
                    state = epoch(state, cooling, cooled)

        # Hosts may round the change of units differently, so all take rank 0's result.
        w: NDArray[Any] = comm.broadcast(descent.model()).astype(result_dtype(comm, rows.X))
        self.coef_, self.intercept_ = w[:, :-1].copy(), w[:, -1].copy()
        self.n_iter_, self.t_ = state.iteration, float(state.iteration * total + 1)
        message = (
            "The objective no longer falls by tol."
            if settled
            else f"It stopped after max_iter={self.max_iter} epochs."
        )
        return FitResult(state.objective, state.iteration, settled or self.tol is None, message)

    @contextlib.contextmanager
    def _synchroniser(
        self, comm: pc.Communicator, w: Floats, rounds: int
    ) -> Iterator[ParameterAverager | ServedModel]:
        if self.sync == "average":
            yield SolverAverager([w], comm, compress=self.compress)
            return
        staleness = self.staleness if self.sync == "stale" else None
        with ParameterServer(w.reshape(-1), comm, staleness=staleness) as server:
            yield ServedModel(w.reshape(-1), server, comm, rounds)

    def _after_epoch(self, state: State, w: Floats, objective: float, steps: float) -> State:
        if not math.isfinite(objective):
            raise ValueError(
                f"The weights overflowed in epoch {state.iteration + 1}. Lower the learning rate."
            )
        best, idle = state.solver["best"], state.solver["idle"]
        solver = {
            "best": min(best, objective),
            "idle": idle + 1 if self.tol is not None and objective > best - self.tol else 0,
            "steps": state.solver["steps"] + steps,
        }
        return State(w, state.iteration + 1, objective, solver)

    @available_if(lambda self: self.loss == "log_loss")  # type: ignore[untyped-decorator]
    def predict_proba(self, X: MatrixLike) -> NDArray[Any]:
        """Return each row's probability of each class. It exists only with loss="log_loss".

        It does not communicate, so any rank may call it by itself.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows to predict for.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The columns are in the order of `classes_`.

        Raises
        ------
        NotFittedError
            If the model has not been fitted.
        ValueError
            If `X` has other columns than the training data, or values that the model cannot take.

        Examples
        --------
        >>> from pycollective import train
        >>> X, y = [[0], [1], [4], [5]], ["a", "a", "b", "b"]
        >>> model = train.SGDClassifier("log_loss", random_state=0).fit(X, y)
        >>> model.predict_proba([[9]]).round(2).tolist()
        [[0.0, 1.0]]
        """
        scores = self.decision_function(X)
        if scores.ndim == 1:
            scores = np.column_stack([-scores, scores])
        probabilities: NDArray[Any] = scipy.special.softmax(scipy.special.log_expit(scores), axis=1)
        return probabilities
