"""Local SGD: each rank trains alone for a while, and then all take the mean of their parameters.

What travels is each rank's change since the last round, so that lossy compression rounds the small
change and not the large value. Treating the mean change as a gradient for an outer optimiser with
Nesterov momentum gives DiLoCo (Douillard and others, 2023).
"""

from collections.abc import Iterable
from typing import Any

import pycollective as pc
from pycollective.train._base.agreement import agree, together
from pycollective.train._base.alone import or_alone
from pycollective.train._base.arguments import choice, on_host, real, whole
from pycollective.train._sync.parameters import Parameters

# A warm-up from a rate of 0, or gradients that accumulate, change nothing for some steps.
IDLE_STEPS = 100
IN_PLACE = (
    "An update must change the arrays in place, as `w -= step` and `w[...] = new` do. "
    "`w = w - step` makes a new array, which is not averaged."
)


class ParameterAverager:
    """Averages a list of float arrays in place, weighting each rank by the samples it has seen.

    They may be NumPy's, CuPy's, or a torch model's `parameters()`.

    Making one is collective, and gives every rank rank 0's values. Call `step` after each local
    update, which must change the arrays in place, and `finish` when this rank's data ends. Ranks
    may take different numbers of steps, if the loop makes no other collective call. If no rank's
    steps have changed any array by `finish`, or after 100 steps a rank, every rank raises
    ValueError.

    every: the steps between two averagings.
    compress: as for `allreduce`.
    outer_lr, outer_momentum: of the Nesterov step along the mean change. The defaults give the
        plain mean; DiLoCo has 0.7 and 0.9.
    """

    __module__ = "pycollective.train"
    _changed = False  # whether any rank has ever changed an array

    def __init__(
        self,
        params: Iterable[Any],
        comm: pc.Communicator | None,
        *,
        every: int = 1,
        compress: str | None = None,
        outer_lr: float = 1.0,
        outer_momentum: float = 0.0,
    ) -> None:
        def check() -> Parameters:
            self._every = whole("every", every, 1)
            self._rate = real("outer_lr", outer_lr, positive=True)
            self._momentum = real("outer_momentum", outer_momentum, 1)
            choice("compress", compress, None, "lz4", "float16", "bfloat16")
            return Parameters(params)

        self._comm = or_alone(comm)
        self._compress: Any = compress
        self._params = together(self._comm, check)
        settings = {
            "outer_lr": self._rate,
            "outer_momentum": self._momentum,
            "compress": compress,
            **self._params.description,
        }
        agree(self._comm, "ParameterAverager", settings)

        with self._params.device:
            self._change = self._params.zeros()
            self._velocity = self._params.zeros() if self._momentum else 0
            self._agreed = self._comm.broadcast(self._params.read(self._params.zeros()))
            self._params.write(self._agreed)
        self._params.watch()
        self._steps, self._samples, self._idle_steps = 0, 0.0, 0

    def step(self, samples: float = 1) -> None:
        """Counts one local update, made from `samples` rows. Every `every`-th call averages."""
        self._samples += real("samples", samples)
        self._steps += 1
        if self._steps == self._every:
            with self._params.device:
                self._average(working=True)

    def finish(self) -> None:
        """Takes part in the others' rounds until all have finished. Then every rank holds the same
        parameters, and stepping may begin again, as for another epoch."""
        with self._params.device:
            while self._average(working=False):
                pass

    def _average(self, working: bool) -> bool:
        """One round. Returns whether any rank is still working."""
        change = self._params.read(self._change)
        change -= self._agreed
        steps = self._steps if self._samples else 0
        changed = self._changed or bool(steps and on_host(change).any())
        abandoned = self._params.abandoned() if steps else []
        change *= self._samples
        counts = int(working), steps, int(changed), len(abandoned)
        change, samples, workers, steps, changers, losses = self._comm.allreduce(
            (change, self._samples, *counts), compress=self._compress
        )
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
        self._changed = bool(changers)
        self._idle_steps = 0 if changers else self._idle_steps + steps
        if self._idle_steps >= (IDLE_STEPS * self._comm.size if workers else 1):
            raise ValueError(f"ParameterAverager: no step has changed any of params. {IN_PLACE}")
        return bool(workers)


class SolverAverager(ParameterAverager):
    """For our own solvers, which update in place, and whose start may be the optimum."""

    _changed = True
