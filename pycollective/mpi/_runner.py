"""Runs the program in sys.argv, and accelerates COMM_WORLD as soon as it has started MPI.

Until then it loads neither MPI nor pycollective, so the program can still set mpi4py.rc.
"""

import functools
import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from mpi4py.run import run_command_line, set_abort_status


def accelerate_world(module: Any) -> None:
    from pycollective.mpi import _communicators

    module.COMM_WORLD = _communicators.wrap(module.COMM_WORLD)


def then_accelerating(start: Callable[..., Any], module: ModuleType) -> Callable[..., Any]:
    @functools.wraps(start)
    def start_and_accelerate(*args: Any, **keywords: Any) -> Any:
        level = start(*args, **keywords)
        accelerate_world(module)
        return level

    return start_and_accelerate


class AcceleratingFinder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != "mpi4py.MPI":
            return None
        sys.meta_path.remove(self)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(0, self)  # the program may only be asking whether it is there
        execute = spec.loader.exec_module

        def execute_and_accelerate(module: ModuleType) -> None:
            execute(module)
            if module.Is_initialized():
                return accelerate_world(module)
            for start in ("Init", "Init_thread"):
                setattr(module, start, then_accelerating(getattr(module, start), module))

        spec.loader.exec_module = execute_and_accelerate
        found: ModuleSpec = spec
        return found


if __name__ == "__main__":
    sys.meta_path.insert(0, AcceleratingFinder())
    if not sys.argv[1].startswith("-"):
        sys.argv[1] = os.path.join(os.getcwd(), sys.argv[1])  # python makes __file__ absolute
    try:
        run_command_line()
    except (Exception, KeyboardInterrupt) as error:
        set_abort_status(error)  # or MPI_Finalize would wait for ranks that wait for this one
        raise
