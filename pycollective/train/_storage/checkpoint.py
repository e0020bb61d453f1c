"""Saves a run's progress, in a form that does not depend on the number of ranks.

It goes to a file on rank 0's disk, and in an elastic job to every rank's memory.

Format versions 1 and 2 differ only for the linear models. In version 2, `x` is always for the
original columns, L-BFGS records its stage, and the objective is that of the rows as the solver sees
them, with outliers scaled down.
"""

import json
import math
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pycollective as pc
from pycollective.train._base.arguments import Floats
from pycollective.train._base.consistency import all_or_raise
from pycollective.train._storage import archive
from pycollective.train._storage.memory import Memory, Record

VERSION = 2
# Every iteration is saved until that has taken this long, and from then on this share of the time.
FREE_SECONDS = 1.0
TIME_SHARE = 0.05
MAY_CHANGE = ("max_iter", "n_init", "balance", "verbose", "comm")  # none alters a run's path

PathLike = str | os.PathLike[str]


class State(NamedTuple):
    """A solver's progress."""

    x: Floats
    iteration: int
    objective: float  # at x: it tells whether the data and the penalties are still the same
    solver: dict[str, Any]  # whatever else the solver needs
    version: int = VERSION  # of the file that it was read from


class Checkpoint:
    """Saves and loads a State. The methods are collective, and do nothing without a path or memory.

    A file is loaded only under the `settings` that it was saved with, and only if the memory, which
    is never older, is empty.
    """

    def __init__(
        self,
        path: PathLike | None,
        comm: pc.Communicator,
        method: str,
        settings: Mapping[str, Any] | None = None,
        memory: Memory | None = None,
    ) -> None:
        fixed = {k: v for k, v in (settings or {}).items() if k not in MAY_CHANGE}
        # As the file has them: it turns the keys of a class_weight into text.
        self._settings = fixed if path is None else json.loads(json.dumps(fixed))
        self._path = None if path is None else Path(path)
        self._comm, self._method, self._memory = comm, method, memory
        self._from_memory = False
        self._began, self._spent = time.monotonic(), 0.0

    def load(self, shape: tuple[int, ...], max_iter: int) -> State | None:
        """Returns the saved state, or None if there is none."""
        if self._memory and (record := self._memory.load()):
            self._from_memory, (header, x) = True, record
            if x.shape != shape:
                raise self._foreign(f"its weights had the shape {x.shape}, and now have {shape}")
            return State(x, header["iteration"], header["objective"], header["solver"])
        if (path := self._path) is None:
            return None

        def read() -> tuple[Any, ...] | None:
            if self._comm.rank:
                return None
            archive.check_writable(path)
            if not path.exists():
                return None
            header, arrays = archive.read(path, "checkpoint", VERSION)
            if header["method"] != self._method or arrays["x"].shape != shape:
                raise self._foreign(
                    f"it has {header['method']} weights of shape {arrays['x'].shape}, and this run "
                    f"has {self._method} weights of shape {shape}"
                )
            before = header["solver"].get("settings", self._settings)
            for name, value in self._settings.items():
                if before.get(name) != value:
                    raise self._foreign(
                        f"it has {name}={before.get(name)!r}, and this run {value!r}"
                    )
            if header["iteration"] > max_iter:
                raise ValueError(
                    f"The checkpoint {path} has {header['iteration']} iterations, which is more "
                    f"than max_iter={max_iter}. Raise that, or delete it to start anew."
                )
            return arrays["x"], *(header[name] for name in State._fields[1:])

        fields = self._comm.broadcast(all_or_raise(self._comm, read))
        return None if fields is None else State(*fields)

    def verify(self, state: State, objective: float, slack: float = 0.0) -> None:
        """Raises unless the saved objective matches `objective`, to within rounding or `slack`."""
        if not math.isclose(state.objective, objective, rel_tol=1e-6, abs_tol=1e-12 + slack):
            raise self._foreign(
                f"its objective was {state.objective:.9g}, and here the same weights give "
                f"{objective:.9g}, so the data or the settings differ"
            )

    def save(self, state: State | Callable[[], State], *, last: bool = False) -> None:
        """Saves the state, unless saving has used up its share of time and it is not the last.

        A state that is dear to make can be given as a function, which may be collective.
        """
        if not (self._path or self._memory):
            return

        def record() -> Record:
            x, iteration, objective, solver, _ = state() if callable(state) else state
            header = {"method": self._method, "iteration": iteration, "objective": objective}
            return {**header, "solver": solver}, x

        if self._path:
            state = state() if callable(state) else state
            self._write(self._path, *record(), last)
        if self._memory:
            self._memory.save(record, last)

    def _write(self, path: Path, header: dict[str, Any], x: Floats, last: bool) -> None:
        def write() -> None:
            now = time.monotonic()
            affordable = self._spent < FREE_SECONDS + TIME_SHARE * (now - self._began)
            if self._comm.rank == 0 and (last or affordable):
                solver = {**header["solver"], "settings": self._settings}
                archive.write(path, "checkpoint", VERSION, {**header, "solver": solver}, {"x": x})
                self._spent += time.monotonic() - now

        all_or_raise(self._comm, write)

    def _foreign(self, reason: str) -> ValueError:
        if self._from_memory:
            return ValueError(f"The ranks read the data again, and it is not the same: {reason}.")
        return ValueError(
            f"The checkpoint {self._path} is of another problem: {reason}. Delete it to start anew."
        )
