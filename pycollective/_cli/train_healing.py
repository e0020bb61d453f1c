"""Runs `pycollective train` as an elastic job, which goes on when a rank is lost or added."""

import argparse
import sys
import time
from typing import Any

import numpy as np

import pycollective as pc
from pycollective._cli import failures
from pycollective.train._storage.memory import Memory, Packed


class Healing:
    """This process's part in the job. `work` starts from the top whenever the ranks change."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self._began = args, time.monotonic()
        self._has_trained = False

    def run(self) -> tuple[int, str]:
        """Returns the exit status, and what this rank is to print."""
        return pc.elastic(self._work, {"checkpoint": None, "curve": np.empty((0, 2)), "seconds": 0})

    def _work(self, comm: pc.Communicator, state: Any) -> tuple[int, str]:
        from pycollective._cli import train_job  # scikit-learn takes a second to import

        self._began = min(self._began, time.monotonic() - state.seconds)
        curve = [(int(iteration), objective) for iteration, objective in state.curve.tolist()]

        def commit(checkpoint: Packed) -> None:
            state.checkpoint, state.seconds = checkpoint, time.monotonic() - self._began
            if self._args.plot:
                state.curve = np.array(curve).reshape(-1, 2)
            self._has_trained = True
            state.commit()

        memory = Memory(comm, state.checkpoint, commit)
        try:
            return 0, train_job.run(comm, self._args, self._began, curve, memory)
        except failures.BAD_INPUT as error:
            self._dismiss_newcomers(comm, error)
            return failures.report(comm, "train", error), ""

    def _dismiss_newcomers(self, comm: pc.Communicator, error: Exception) -> None:
        """Ends the newcomers if others have trained without this error, which every rank has met.

        So a host that lacks the data, or was given other options, does not end the job.
        """
        if comm.allreduce(int(self._has_trained)) in (0, comm.size):
            return
        if not self._has_trained:
            print(f"pycollective train: error: this rank cannot join: {error}", file=sys.stderr)
            sys.exit(2)
        comm.barrier()  # which raises PeerError, and so starts `work` again without them
