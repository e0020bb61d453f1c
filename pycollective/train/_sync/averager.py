"""Local SGD: each rank takes some steps by itself, and then all average their parameters.

Ranks send their change since the last round, so that lossy compression rounds the small change and
not the large value. Treating the mean change as a gradient for an outer optimiser with Nesterov
momentum gives DiLoCo (Douillard and others, 2023).
"""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

import pycollective as pc
from pycollective.train._base.arguments import check_choice, check_integer, check_real, on_host
from pycollective.train._base.consistency import all_or_raise, require_same
from pycollective.train._base.serial import comm_or_serial
from pycollective.train._sync.feedback import ErrorFeedback
from pycollective.train._sync.parameters import Parameters

# A warm-up from a rate of 0, or gradients that accumulate, change nothing for some steps.
IDLE_STEPS = 100
STATE = ("parameters", "momentum", "residual", "shapes", "rank")
IN_PLACE = (
    "An update must change the arrays in place, as `w -= step` and `w[...] = new` do. "
    "`w = w - step` makes a new array, which is not averaged."
)


class ParameterAverager:
    """Averages the ranks' parameters in place during your own training loop, as in local SGD.

    Creating one is collective, and gives every rank rank 0's values. Call `step` after each local
    update, which must change the arrays in place, and `finish` when this rank's data ends. Each
    rank is weighted by the samples that it has seen. Ranks may take different numbers of steps, if
    the loop makes no other collective call.

    Parameters
    ----------
    params : iterable of arrays
        NumPy, CuPy or torch arrays of floats, such as a torch model's `parameters()`.
    comm : Communicator or None
        The ranks that take part. None means only this process, even under a launcher.
    every : int, default=1
        The number of steps between two averagings.
    compress : {None, "lz4", "float16", "bfloat16", "int8"}, default=None
        How to compress what the ranks send, as in `Communicator.allreduce`. With "int8", what
        rounding leaves out of one round is carried over to the next.
    outer_lr : float, default=1.0
        The learning rate of the outer step along the mean change. DiLoCo uses 0.7.
    outer_momentum : float, default=0.0
        The Nesterov momentum of that step. DiLoCo uses 0.9. The defaults give the plain mean.

    Raises
    ------
    TypeError
        If `params` holds anything but dense arrays of floats, or an array with units or a mask.
    ValueError
        If `params` is empty, an array is read-only, or an option is invalid.
    MismatchError
        If the ranks differ in the arrays' shapes or dtypes, in `compress`, or in the outer step.

    Examples
    --------
    >>> import numpy as np
    >>> import pycollective as pc
    >>> from pycollective import train
    >>> comm = pc.init()
    >>> w = np.zeros(2)
    >>> averager = train.ParameterAverager([w], comm, every=10)
    >>> for _ in range(100):
    ...     w -= 0.5 * (w - [1, 2])
    ...     averager.step()
    >>> averager.finish()
    >>> w.round(6).tolist()
    [1.0, 2.0]
    """

    __module__ = "pycollective.train"
    _changed = False  # whether any rank has ever changed an array

    def __init__(
        self,
        params: Iterable[Any],
        comm: pc.Communicator | None,
        *,
        every: int = 1,
        compress: Literal["lz4", "float16", "bfloat16", "int8"] | None = None,
        outer_lr: float = 1.0,
        outer_momentum: float = 0.0,
    ) -> None:
        def check() -> Parameters:
            self._every = check_integer("every", every, 1)
            self._rate = check_real("outer_lr", outer_lr, positive=True)
            self._momentum = check_real("outer_momentum", outer_momentum, 1)
            check_choice("compress", compress, None, "lz4", "float16", "bfloat16", "int8")
            return Parameters(params)

        self._comm = comm_or_serial(comm)
        self._compress: Any = compress
        self._params = all_or_raise(self._comm, check)
        settings = {
            "outer_lr": self._rate,
            "outer_momentum": self._momentum,
            "compress": compress,
            **self._params.description,
        }
        require_same(self._comm, "ParameterAverager", settings)

        with self._params.device:
            self._change = self._params.zeros()
            feeds_back = compress == "int8" and self._comm.size > 1
            self._feedback = ErrorFeedback(self._params, self._comm) if feeds_back else None
            self._velocity = self._params.zeros() if self._momentum else 0
            self._agreed = self._comm.broadcast(self._params.read(self._params.zeros()))
            self._params.write(self._agreed)
        self._params.track_references()
        self._steps, self._samples, self._idle_steps = 0, 0.0, 0

    def step(self, samples: float = 1) -> None:
        """Count one local update, and average the arrays if `every` updates have been made.

        A call that averages waits for the other ranks' `step` or `finish`.

        Parameters
        ----------
        samples : float, default=1
            The number of rows that the update was made from.

        Raises
        ------
        ValueError
            On every rank, if the steps do not update the arrays in place: if a rank has dropped
            one, as `w = w - step` does, or no rank has changed any after 100 steps a rank. Also if
            `samples` is negative.

        Examples
        --------
        >>> import numpy as np
        >>> from pycollective import train
        >>> w = np.zeros(2)
        >>> averager = train.ParameterAverager([w], None, outer_lr=0.5)
        >>> w += 1
        >>> averager.step(samples=32)
        >>> w.tolist()
        [0.5, 0.5]
        """
        self._samples += check_real("samples", samples)
        self._steps += 1
        if self._steps == self._every:
            with self._params.device:
                self._average(working=True)

    def finish(self) -> None:
        """Take part in the other ranks' averaging until all have finished.

        Collective. Every rank then holds the same parameters, and stepping may begin again, as for
        another epoch.

        Raises
        ------
        ValueError
            On every rank, if the steps do not update the arrays in place: if a rank has dropped
            one, as `w = w - step` does, or no rank has changed any in all its steps.

        Examples
        --------
        >>> import numpy as np
        >>> from pycollective import train
        >>> w = np.zeros(2)
        >>> averager = train.ParameterAverager([w], None, every=10)
        >>> w += 1
        >>> averager.step()
        >>> averager.finish()
        >>> w.tolist()
        [1.0, 1.0]
        """
        with self._params.device:
            while self._average(working=False):
                pass

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """Return a copy of the state after the last averaging, outer momentum included.

        It does not communicate. Steps since that averaging are left out, so call it after `finish`,
        or after a multiple of `every` steps.

        Returns
        -------
        dict of ndarray
            What `load_state_dict` takes. It can be kept in the state of `pycollective.elastic`, or
            written by `np.savez`.

        Raises
        ------
        MemoryError
            If the host has no room for the copy.

        Examples
        --------
        >>> import numpy as np
        >>> from pycollective import train
        >>> w = np.zeros(2)
        >>> averager = train.ParameterAverager([w], None, outer_momentum=0.5)
        >>> w += 1
        >>> averager.step()
        >>> averager.state_dict()["momentum"].tolist()
        [1.0, 1.0]
        """
        vectors = {
            "parameters": self._agreed,
            "momentum": self._velocity if self._momentum else (),
            "residual": self._feedback.residual if self._feedback else (),
        }
        state = {name: np.array(on_host(vector)) for name, vector in vectors.items()}
        return {**state, "shapes": self._params.shapes.copy(), "rank": np.array(self._comm.rank)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Set the arrays and the outer momentum to a saved state, on any number of ranks.

        Collective. Every rank passes a state, and all take rank 0's arrays and momentum. What
        "int8" had yet to carry over is taken up only by the rank of the number that saved it.

        Parameters
        ----------
        state : mapping
            What `state_dict` returned, for arrays of the same shapes.

        Raises
        ------
        ValueError
            On every rank, if a state is not an averager's, is for other shapes, or has a momentum
            while `outer_momentum` is 0. Nothing has then changed.

        Examples
        --------
        >>> import numpy as np
        >>> from pycollective import train
        >>> saved = train.ParameterAverager([np.ones(2)], None).state_dict()
        >>> w = np.zeros(2)
        >>> train.ParameterAverager([w], None).load_state_dict(saved)
        >>> w.tolist()
        [1.0, 1.0]
        """
        parameters, momentum, residual = all_or_raise(self._comm, lambda: self._checked(state))
        parameters, momentum = self._comm.broadcast((parameters, momentum))

        def restore(vector: Any, saved: NDArray[Any]) -> None:
            vector[...] = self._params.from_host(saved) if saved.size else 0

        with self._params.device:
            restore(self._agreed, parameters)
            if self._momentum:
                restore(self._velocity, momentum)
            if self._feedback:
                restore(self._feedback.residual, residual)
            self._params.write(self._agreed)
        self._steps, self._samples = 0, 0.0

    def _checked(self, state: Mapping[str, Any]) -> tuple[NDArray[Any], ...]:
        """Returns a saved state's parameters, its momentum, and this rank's residual."""
        if not isinstance(state, Mapping) or not all(name in state for name in STATE):
            raise ValueError(f"state must be what state_dict returned, with {', '.join(STATE)}.")
        parameters, momentum, residual, shapes, rank = (np.asarray(state[name]) for name in STATE)
        whole = self._agreed.shape
        if (
            not np.array_equal(shapes, self._params.shapes)
            or parameters.shape != whole
            or not {momentum.shape, residual.shape} <= {whole, (0,)}
        ):
            raise ValueError("state was saved for arrays of other shapes than params has.")
        if momentum.size and not self._momentum:
            raise ValueError("state has an outer momentum, which outer_momentum=0 would drop.")
        return parameters, momentum, residual if rank == self._comm.rank else residual[:0]

    def _average(self, working: bool) -> bool:
        """Does one round of averaging. Returns whether any rank is still stepping."""
        change = self._params.read(self._change)
        change -= self._agreed
        steps = self._steps if self._samples else 0
        changed = self._changed or bool(steps and on_host(change).any())
        abandoned = self._params.abandoned(change) if steps else []
        if self._feedback:
            change += self._feedback.residual
        change *= self._samples
        counts = int(working), steps, int(changed), len(abandoned)
        with self._feedback.recording() if self._feedback else contextlib.nullcontext():
            change, samples, workers, steps, changed_ranks, losses = self._comm.allreduce(
                (change, self._samples, *counts), compress=self._compress
            )
        if self._feedback and samples:
            self._feedback.update(self._samples, samples)
        self._steps, self._samples = 0, 0.0
        if samples:
            change /= samples
            if self._momentum:
                self._velocity *= self._momentum
                self._velocity += change
                change += self._momentum * self._velocity
            change *= self._rate
            self._agreed += change
        self._params.write(self._agreed)
        if losses:
            everyone = enumerate(self._comm.allgather(abandoned))
            rank, lost = next((rank, lost) for rank, lost in everyone if lost)
            raise ValueError(
                f"ParameterAverager: rank {rank} no longer holds params[{lost[0]}]. {IN_PLACE}"
            )
        self._changed = bool(changed_ranks)
        self._idle_steps = 0 if changed_ranks else self._idle_steps + steps
        if self._idle_steps >= (IDLE_STEPS * self._comm.size if workers else 1):
            raise ValueError(f"ParameterAverager: no step has changed any of params. {IN_PLACE}")
        return bool(workers)


class SolverAverager(ParameterAverager):
    """An averager that allows unchanged arrays, since an estimator may start at its optimum."""

    _changed = True
