"""Error feedback (Seide and others, 2014): what rounding left out of one mean joins the next."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

import pycollective as pc
from pycollective.train._sync.parameters import Parameters


class ErrorFeedback:
    """Keeps this rank's part of what the lossy means so far have left out of the parameters.

    The rank adds `residual` to its change before weighting it. So a mean takes in only the rank's
    weight of it, and the rest stays. Adding the whole would overshoot where weights are unequal.
    """

    def __init__(self, params: Parameters, comm: pc.Communicator) -> None:
        self._params, self._context = params, comm._context
        self.residual = params.zeros()
        self._errors: list[Any] = []

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Surrounds the allreduce."""
        self._context.engine.catch_up()
        self._context.rounding_errors = self._errors = []
        try:
            yield
        finally:
            self._context.rounding_errors = None

    def update(self, samples: float, all_samples: float) -> None:
        self.residual *= 1 - samples / all_samples
        if self._errors:  # none for long doubles, which are sent exactly
            errors = np.concatenate(self._errors)[: len(self.residual)]
            self.residual += self._params.from_host(errors / all_samples)
