"""python -m pycollective.mpi: runs an unchanged mpi4py program, with COMM_WORLD accelerated."""

import os
import sys
from pathlib import Path

from pycollective._bootstrap import launchers, pmi
from pycollective._errors import CollectiveError

USAGE = """usage: python -m pycollective.mpi (SCRIPT | -m MODULE | -c COMMAND) [ARGUMENT ...]

Runs an mpi4py program with MPI.COMM_WORLD accelerated. Start it as you would start the program:

    mpirun -np 4 python -m pycollective.mpi script.py"""


def main(arguments: list[str]) -> None:
    first = arguments[0] if arguments else "-"
    if first in ("-h", "--help"):
        return print(USAGE)
    if first.startswith("-") and not (first in ("-m", "-c") and arguments[1:]):
        sys.exit(USAGE)
    if not first.startswith("-") and not os.path.exists(first):
        sys.exit(f"pycollective.mpi: there is no file {first!r}.")
    try:
        if "PMIX_RANK" in os.environ and (launch := launchers.detect()):
            pmi.prepare(launch, asked=True)
    except CollectiveError as error:
        sys.exit(f"pycollective.mpi: {error}")
    # This interpreter has loaded NumPy, too early for a program that first sets OMP_NUM_THREADS.
    *options, module = sys.orig_argv[1 : -len(arguments)]
    if module == __package__:  # else -m is joined to it
        module = options.pop() + module
    options.append(module.removesuffix(f"m{__package__}") + "c")  # -um becomes -uc
    runner = str(Path(__file__).with_name("_runner.py"))
    start = f"import runpy; runpy.run_path({runner!r}, run_name='__main__')"
    os.execv(sys.executable, [sys.executable, *options, start, *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
