"""The KMeans estimator."""

import warnings
import zlib
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike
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
from pycollective.train._base.estimator import Estimator, FitResult, Matrix, Monitor, Rows
from pycollective.train._base.row_sampler import RowSampler, common_seed
from pycollective.train._base.serial import comm_or_serial
from pycollective.train._kmeans import gpu, seeding
from pycollective.train._kmeans.partition import Partition
from pycollective.train._kmeans.points import Centres, Points, host_points
from pycollective.train._kmeans.steps import Spread, label_rows, steps
from pycollective.train._linear.base import check_memory
from pycollective.train._storage.checkpoint import Checkpoint, State


def _points(X: Matrix, weights: Floats) -> Points:
    return gpu.GpuPoints(X, weights) if is_cupy(X) else host_points(X, weights)


class KMeans(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, Estimator):  # type: ignore[misc]
    """scikit-learn's KMeans over the rows of all ranks, which are dense, CSR or a CuPy array.

    init: "k-means||", the parallel form of "k-means++", which stands for it too; "random"; or the
        centres, the same on every rank. A function is refused: it would see one rank's rows.
    balance: whether rows move between the ranks in proportion to their measured speeds.
    copy_x, algorithm: accepted as scikit-learn's are, and without effect. X is never changed.
    comm: a communicator, or None for one process.

    `labels_` are those of this rank's rows, and `inertia_` is that of all ranks'.
    """

    __module__ = "pycollective.train"

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means||",
        n_init: int | str = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        verbose: int = 0,
        random_state: Any = None,
        copy_x: bool = True,
        algorithm: str = "lloyd",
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
        init = self.init.toarray() if scipy.sparse.issparse(self.init) else on_host(self.init)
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

    def fit(self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None) -> "KMeans":
        """Clusters the rows of all ranks. Collective; a rank may have no rows."""
        with gpu.device_of(X):
            outcome = self._fit(X, None, sample_weight, Monitor())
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
        partition, sampler, best = Partition(comm, points), RowSampler(comm, count, seed), None
        file = Checkpoint(monitor.checkpoint, comm, "k-means", self._settings())
        state = file.load((self.n_clusters, width), self.max_iter)
        if state and spread:
            # Version 1 summed sparse rows' squares with an error in proportion to the mean's.
            inexact = state.version == 1 and scipy.sparse.issparse(rows.X)
            slack = 1e-14 * spread.weight * float(spread.mean @ spread.mean) * inexact
            file.verify(state, spread.squares, slack)
            state = state._replace(objective=spread.squares)
        for run in range(runs):
            if run or not state:
                start = self._start(comm, points, sampler, (seed + run) % 2**32)
                state = State(start, 0, spread.squares if spread else 0, {"settled": False})
            state = self._run(comm, partition, state, spread, file, monitor)
            centres = state.x.astype(np.float64 if doubles else np.float32)
            inertia = label_rows(comm, partition, centres.astype(np.float64))
            if best is None or inertia < best[0] * (1 - 1e-12):  # and not by rounding alone
                best = inertia, state, centres, partition.own_labels()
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
        """Iterates from `state`. Its objective is the total sum of squares, to identify the data."""
        least = self.tol * spread.squares / spread.weight / len(spread.mean) if spread else 0
        run = steps(comm, partition, state.x)
        while state.iteration < self.max_iter and not state.solver["settled"]:
            step = next(run)
            settled = bool(not step.changed or step.shift <= least)
            state = State(step.centres, state.iteration + 1, state.objective, {"settled": settled})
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

    def predict(self, X: Any) -> Any:
        """The number of each row's nearest centre. Local."""
        with gpu.device_of(X):
            return copier_to(X)(self._nearest(X).labels)

    def transform(self, X: Any) -> Any:
        """The distance from each row to each centre. Local."""
        X = self._matrix(X)
        with gpu.device_of(X):
            return _points(X, np.ones(X.shape[0])).all_distances(self._centres())

    def score(self, X: Any, y: Any = None, sample_weight: ArrayLike | None = None) -> float:
        """Minus the inertia of all ranks' rows. Collective."""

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
