"""The KMeans estimator."""

import warnings
import zlib
from typing import Any, Literal

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike, NDArray
from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

import pycollective as pc
from pycollective.train._base.arguments import (
    Floats,
    check_choice,
    check_integer,
    check_real,
    copier_to,
    is_cupy,
    on_host,
    row_weights,
)
from pycollective.train._base.consistency import all_or_raise
from pycollective.train._base.estimator import (
    Estimator,
    FitResult,
    Matrix,
    MatrixLike,
    Monitor,
    Rows,
    Seed,
)
from pycollective.train._base.row_sampler import RowSampler, common_seed
from pycollective.train._base.serial import comm_or_serial
from pycollective.train._kmeans import gpu, seeding
from pycollective.train._kmeans.partition import Partition
from pycollective.train._kmeans.points import Centres, Points, host_points
from pycollective.train._kmeans.steps import Spread, label_rows, steps
from pycollective.train._linear.base import check_memory
from pycollective.train._storage import export
from pycollective.train._storage.checkpoint import Checkpoint, PathLike, State


def _points(X: Matrix, weights: Floats) -> Points:
    return gpu.GpuPoints(X, weights) if is_cupy(X) else host_points(X, weights)


def _as_json(run: State) -> list[Any]:
    return [run.x.tolist(), run.iteration, {"settled": run.solver["settled"]}]


class KMeans(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, Estimator):  # type: ignore[misc]
    """k-means clustering of the rows of all ranks, with scikit-learn's interface.

    The rows are dense, CSR or a CuPy array. Each of Lloyd's iterations is one allreduce.

    `fit` and `score` are collective, and leave the same model and score on every rank. Prediction
    does not communicate. Parameters are checked by `fit`.

    Parameters
    ----------
    n_clusters : int, default=8
        The number of clusters.
    init : {"k-means||", "k-means++", "random"} or array-like, default="k-means||"
        The first centres. "k-means||" is the parallel form of "k-means++", and both names select
        it. "random" takes random rows. An array of shape (n_clusters, n_features) must be the same
        on every rank. A function is refused, since it would see only one rank's rows.
    n_init : int or "auto", default="auto"
        The number of runs, of which the one with the least inertia is kept. "auto" is 10 for
        init="random", and else 1. An array of centres is run once.
    max_iter : int, default=300
        The most iterations of a run.
    tol : float, default=1e-4
        A run stops when the centres' squared moves sum to at most `tol` times the mean variance of
        the columns.
    verbose : int, default=0
        If above 0, rank 0 prints the inertia after each iteration.
    random_state : int, RandomState or None, default=None
        The seed for the first centres.
    copy_x : bool, default=True
        Has no effect, since X is never changed. It is accepted because scikit-learn has it.
    algorithm : {"lloyd", "elkan"}, default="lloyd"
        Has no effect. It is accepted because scikit-learn has it.
    balance : bool, default=False
        Whether rows move between the ranks during the fit, in proportion to their measured speeds.
    comm : Communicator or None, default=None
        The ranks that fit one model to all their rows. None means only this process, even under a
        launcher.

    Attributes
    ----------
    cluster_centers_ : ndarray of shape (n_clusters, n_features)
        The centres.
    labels_ : ndarray of shape (n_samples,)
        The cluster of each of this rank's rows. It is a CuPy array if X was.
    inertia_ : float
        The weighted sum of squared distances from all ranks' rows to their centres.
    n_iter_ : int
        The number of iterations of the run that was kept.
    n_features_in_ : int
        The number of columns seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features,)
        The names of those columns, if `X` had names that are all strings.

    Examples
    --------
    >>> import pycollective as pc
    >>> from pycollective import train
    >>> comm = pc.init()
    >>> X = [[0], [2], [10], [12]]
    >>> model = train.KMeans(2, random_state=0, comm=comm).fit(X[comm.shard(len(X))])
    >>> sorted(model.cluster_centers_.tolist())
    [[1.0], [11.0]]
    """

    __module__ = "pycollective.train"
    cluster_centers_: NDArray[Any]
    labels_: NDArray[np.int32]
    inertia_: float
    n_iter_: int

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Literal["k-means||", "k-means++", "random"] | MatrixLike = "k-means||",
        n_init: int | Literal["auto"] = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        verbose: int = 0,
        random_state: Seed = None,
        copy_x: bool = True,
        algorithm: Literal["lloyd", "elkan"] = "lloyd",
        balance: bool = False,
        comm: pc.Communicator | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.verbose = verbose
        self.random_state = random_state
        self.copy_x = copy_x
        self.algorithm = algorithm
        self.balance = balance
        self.comm = comm

    def _check_parameters(self) -> None:
        check_integer("n_clusters", self.n_clusters, 1)
        check_integer("n_init", 1 if self.n_init == "auto" else self.n_init, 1)
        check_integer("max_iter", self.max_iter, 1)
        check_integer("verbose", self.verbose, 0)
        check_real("tol", self.tol)
        check_choice("balance", self.balance, True, False)
        check_choice("algorithm", self.algorithm, "lloyd", "elkan")
        if isinstance(self.init, str | None) or callable(self.init):
            check_choice("init", self.init, "k-means||", "k-means++", "random")
        check_random_state(self.random_state)

    def _given(self) -> Floats | None:
        """Returns the initial centres, if `init` is an array."""
        if isinstance(self.init, str):
            return None
        init = on_host(self.init)
        init = init.toarray() if scipy.sparse.issparse(init) else init
        return np.asarray(check_array(init, dtype=np.float64, order="C", input_name="init"))

    def _settings(self) -> dict[str, Any]:
        settings = super()._settings()
        if (given := self._given()) is not None:
            settings["init"] = f"checksum {zlib.crc32(given.tobytes())}"
        return settings

    def _validated(self, *data: Any, **options: Any) -> Any:
        if not is_cupy(data[0]):
            return super()._validated(*data, **options)
        X = gpu.checked(data[0], options["ensure_min_samples"])
        return validate_data(self, X, reset=options["reset"], skip_check_array=True)

    def _check_rows(self, X: Any, y: Any, sample_weight: ArrayLike | None, least: int) -> Rows:
        X, given = self._validated(X, ensure_min_samples=least, reset=True), self._given()
        if given is not None and given.shape != (self.n_clusters, X.shape[1]):
            raise ValueError(
                f"init has shape {given.shape}, but there are {self.n_clusters} clusters and "
                f"{X.shape[1]} columns."
            )
        return Rows(X, np.empty(0), row_weights(on_host(sample_weight), X.shape[0]))

    def fit(
        self,
        X: MatrixLike,
        y: Any = None,
        sample_weight: ArrayLike | None = None,
        *,
        checkpoint: PathLike | None = None,
    ) -> "KMeans":
        """Cluster the rows of all ranks.

        Collective. An error is raised on every rank, and leaves the estimator as it was.

        Parameters
        ----------
        X : array-like, sparse matrix or CuPy array of shape (n_samples, n_features)
            This rank's rows. There may be none.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), optional
            A weight of 0 or more for each of this rank's rows. The default is 1.
        checkpoint : str or path, optional
            A file on rank 0 to which progress is saved. If it exists, the fit resumes from it, at
            any rank count. It holds one run, so init="random" then needs n_init=1.

        Returns
        -------
        self
            The fitted estimator.

        Raises
        ------
        ValueError
            If a parameter or any rank's data is invalid, there are fewer rows than clusters, or the
            checkpoint is of other data or parameters.
        MismatchError
            If the ranks differ in their parameters, their columns, or the fitted steps of a
            pipeline before this estimator, or only some give `checkpoint`.
        MemoryError
            If the model would not fit in the host's memory.

        Warns
        -----
        ConvergenceWarning
            If some clusters are empty.

        Examples
        --------
        >>> from pycollective import train
        >>> model = train.KMeans(2, init=[[0], [10]]).fit([[0], [2], [10], [12]])
        >>> model.labels_.tolist()
        [0, 0, 1, 1]
        """
        with gpu.device_of(X):
            outcome = self._fit(X, None, sample_weight, Monitor(checkpoint=checkpoint))
        if self._empty_clusters:
            warnings.warn(f"KMeans: {outcome.message}", ConvergenceWarning, 2)
        return self

    def _solve(self, comm: pc.Communicator, rows: Rows, monitor: Monitor) -> FitResult:
        (count, width), given = rows.X.shape, self._given()
        total, doubles = comm.allreduce((count, count * int(rows.X.dtype != np.float32)))
        if total < self.n_clusters:
            raise ValueError(f"n_samples={total} should be >= n_clusters={self.n_clusters}.")
        check_memory(comm, width, self.n_clusters, 8 if given is not None else 40)
        automatic = 10 if given is None and self.init == "random" else 1
        runs = automatic if self.n_init == "auto" or given is not None else int(self.n_init)
        if monitor.checkpoint and runs > 1:
            raise ValueError(f"A checkpoint holds one run of k-means, not n_init={runs}.")

        points, seed = _points(rows.X, rows.weights), common_seed(comm, self.random_state)
        spread = Spread.of(comm, points) if self.tol or self.verbose or any(monitor) else None
        partition, sampler = Partition(comm, points), RowSampler(comm, count, seed)
        file = Checkpoint(monitor.checkpoint, comm, "k-means", self._settings(), monitor.memory)
        state = file.load((self.n_clusters, width), self.max_iter)
        if state and spread:
            # Version 1 summed sparse rows' squares with an error in proportion to the mean's.
            inexact = state.version == 1 and scipy.sparse.issparse(rows.X)
            slack = 1e-14 * spread.weight * float(spread.mean @ spread.mean) * inexact
            file.verify(state, spread.squares, slack)
            state = state._replace(objective=spread.squares)

        def judged(state: State) -> tuple[float, State, Any, Any]:
            centres = state.x.astype(np.float64 if doubles else np.float32)
            inertia = label_rows(comm, partition, centres.astype(np.float64))
            return inertia, state, centres, partition.own_labels()

        first, best = 0, None
        if state and "run" in state.solver:
            first, sampler.draws, leader = (state.solver[key] for key in ("run", "draws", "best"))
            best = leader and judged(State(np.array(leader[0]), leader[1], 0, leader[2]))
        for run in range(first, runs):
            if run > first or not state:
                start = self._start(comm, points, sampler, (seed + run) % 2**32)
                state = State(start, 0, spread.squares if spread else 0, {"settled": False})
                if runs > 1 and monitor.memory:
                    leader = best and _as_json(best[1])
                    state.solver.update(run=run, draws=sampler.draws, best=leader)
            state = self._run(comm, partition, state, spread, file, monitor)
            found = judged(state)
            if best is None or found[0] < best[0] * (1 - 1e-12):  # and not by rounding alone
                best = found
        assert best
        self.inertia_, state, self.cluster_centers_, labels = best
        self.n_iter_, self.labels_ = state.iteration, copier_to(rows.X)(labels)
        sizes = comm.allreduce(np.bincount(labels, minlength=self.n_clusters))
        self._empty_clusters: int = int((sizes == 0).sum())
        settled = state.solver["settled"]
        message = (
            "The centres have settled."
            if settled
            else f"It stopped after max_iter={self.max_iter} steps."
        )
        if self._empty_clusters:
            message += f" {self._empty_clusters} of the clusters are empty. Are rows repeated?"
        return FitResult(self.inertia_, self.n_iter_, settled, message)

    def _start(
        self, comm: pc.Communicator, points: Points, sampler: RowSampler, seed: int
    ) -> Floats:
        if (given := self._given()) is not None:
            return given
        if self.init == "random":
            centres = seeding.random_rows(comm, points, sampler, self.n_clusters)
        else:
            centres = seeding.kmeans_parallel(comm, points, sampler, self.n_clusters, seed)
        return centres[np.arange(self.n_clusters) % len(centres)]

    def _run(
        self,
        comm: pc.Communicator,
        partition: Partition,
        state: State,
        spread: Spread | None,
        file: Checkpoint,
        monitor: Monitor,
    ) -> State:
        """Iterates from `state`. Its objective is the total sum of squares, as a checksum."""
        least = self.tol * spread.squares / spread.weight / len(spread.mean) if spread else 0
        run = steps(comm, partition, state.x)
        while state.iteration < self.max_iter and not state.solver["settled"]:
            step = next(run)
            settled = bool(not step.changed or step.shift <= least)
            solver = {**state.solver, "settled": settled}
            state = State(step.centres, state.iteration + 1, state.objective, solver)
            file.save(state)
            if spread and monitor.progress:
                monitor.progress(state.iteration, spread.inertia(step))
            if spread and self.verbose and comm.rank == 0:
                line = f"iteration {state.iteration}: inertia {spread.inertia(step):.9g}"
                print(line + f", rows {partition.counts.tolist()}" * bool(self.balance), flush=True)
            if self.balance and not settled:
                partition.balance(step.seconds, self.max_iter - state.iteration)
        file.save(state, last=True)
        return state

    def _nearest(self, X: Any, sample_weight: ArrayLike | None = None) -> Points:
        X = self._matrix(X)
        points = _points(X, row_weights(on_host(sample_weight), X.shape[0]))
        points.assign(Centres.at(self._centres()))
        return points

    def _centres(self) -> Floats:
        return np.ascontiguousarray(self.cluster_centers_, np.float64)

    to_sklearn = export.to_sklearn

    def predict(self, X: MatrixLike) -> NDArray[np.int32]:
        """Return the index of each row's nearest centre.

        It does not communicate, so any rank may call it by itself.

        Parameters
        ----------
        X : array-like, sparse matrix or CuPy array of shape (n_samples, n_features)
            The rows to assign.

        Returns
        -------
        ndarray of shape (n_samples,)
            The indices. It is a CuPy array if `X` is.

        Raises
        ------
        NotFittedError
            If the model has not been fitted.
        ValueError
            If `X` has other columns than the training data, or values that the model cannot take.

        Examples
        --------
        >>> from pycollective import train
        >>> model = train.KMeans(2, init=[[0], [10]]).fit([[0], [2], [10], [12]])
        >>> model.predict([[3], [9]]).tolist()
        [0, 1]
        """
        with gpu.device_of(X):
            labels: NDArray[np.int32] = copier_to(X)(self._nearest(X).labels)
        return labels

    def transform(self, X: MatrixLike) -> NDArray[Any]:
        """Return the Euclidean distance from each row to each centre.

        It does not communicate, so any rank may call it by itself.

        Parameters
        ----------
        X : array-like, sparse matrix or CuPy array of shape (n_samples, n_features)
            The rows to measure.

        Returns
        -------
        ndarray of shape (n_samples, n_clusters)
            The distances. It is a CuPy array if `X` is.

        Raises
        ------
        NotFittedError
            If the model has not been fitted.
        ValueError
            If `X` has other columns than the training data, or values that the model cannot take.

        Examples
        --------
        >>> from pycollective import train
        >>> model = train.KMeans(2, init=[[0], [10]]).fit([[0], [2], [10], [12]])
        >>> model.transform([[3]]).tolist()
        [[2.0, 8.0]]
        """
        rows = self._matrix(X)
        with gpu.device_of(rows):
            return _points(rows, np.ones(rows.shape[0])).all_distances(self._centres())

    def score(self, X: MatrixLike, y: Any = None, sample_weight: ArrayLike | None = None) -> float:
        """Return minus the inertia of the rows of all ranks.

        Collective.

        Parameters
        ----------
        X : array-like, sparse matrix or CuPy array of shape (n_samples, n_features)
            This rank's rows. There may be none.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), optional
            A weight of 0 or more for each of this rank's rows. The default is 1.

        Returns
        -------
        float
            Minus the weighted sum of squared distances to the nearest centres, the same on every
            rank.

        Raises
        ------
        NotFittedError
            If the model has not been fitted.
        ValueError
            If any rank's data is invalid.

        Examples
        --------
        >>> from pycollective import train
        >>> model = train.KMeans(2, init=[[0], [10]]).fit([[0], [2], [10], [12]])
        >>> model.score([[3], [11]])
        -4.0
        """

        def inertia() -> float:
            with gpu.device_of(X):
                points = self._nearest(X, sample_weight)
                return float(points.weights @ points.distances(self._centres()))

        comm = comm_or_serial(self.comm)
        return -float(comm.allreduce(all_or_raise(comm, inertia)))

    @property
    def _n_features_out(self) -> int:
        check_is_fitted(self)
        return len(self.cluster_centers_)

    def _stored(self) -> list[str]:
        return [name for name in super()._stored() if name != "labels_"]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
