"""Local SGD through a ParameterServer, behind the `step` and `finish` of a ParameterAverager."""

import numpy as np

import pycollective as pc
from pycollective.train._base.arguments import Floats
from pycollective.train._sync.server import ParameterServer


class ServedModel:
    """Keeps `w` in step with a server's parameters. This rank takes `rounds` steps an epoch."""

    def __init__(
        self, w: Floats, server: ParameterServer, comm: pc.Communicator, rounds: int
    ) -> None:
        self._w, self._pulled, self._server, self._comm = w, w.copy(), server, comm
        everyone = comm.allgather(rounds)
        self._workers = sum(map(bool, everyone))
        self._idle_rounds = max(everyone) - rounds
        self._zeros = np.ones(len(w), bool)  # where this rank's last steps left a zero

    def step(self, samples: int) -> None:
        np.equal(self._w, 0, out=self._zeros)
        # Each rank's change goes most of the way to the optimum, so their sum would overshoot it.
        self._server.push((self._w - self._pulled) / self._workers)
        self._server.clock()
        self._pull()

    def finish(self) -> None:
        """Leaves every rank with the same `w` and clock.

        A collective call must precede the next `step`, or another rank's last pull may see its
        push.
        """
        for _ in range(self._idle_rounds):
            self._server.clock()
        # After this call all pushes have arrived, since each rank has pulled after its own.
        zeros = self._comm.allreduce(self._zeros, "and")
        self._pull()
        self._w[zeros] = 0  # as in a mean of the models; a sum of changes only comes close

    def _pull(self) -> None:
        self._w[...] = self._pulled = self._server.pull()
