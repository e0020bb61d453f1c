"""Runs mpi4py's own test_cco_*.py with COMM_WORLD and COMM_SELF accelerated.

    mpirun -np 2 python upstream.py FOLDER_OF_ITS_TESTS FOLDER_FOR_REPORTS [OPTIONS_OF_ITS_RUNNER]

Each rank writes the runner's counts, and how many calls of each collective took our path or MPI's.
"""

import json
import sys
from collections import Counter
from pathlib import Path

from mpi4py import MPI

from pycollective.mpi import _collectives, _communicators, _joining, accelerate

tests, reports = map(Path, sys.argv[1:3])
ours, theirs = Counter(), Counter()


def count(name, method):
    def counted(comm, *args, **keywords):
        before = comm.accelerated_calls
        result = method(comm, *args, **keywords)
        if comm.size > 1:
            (ours if comm.accelerated_calls > before else theirs)[name] += 1
        return result

    setattr(_communicators.Accelerated, name, counted)


for base in (_collectives.Reductions, _collectives.Movement, _collectives.Objects):
    for name, method in vars(base).items():
        if not name.startswith("_"):
            count(name, method)

_joining.CALLS_BEFORE_JOINING = 0  # many of the tests make a few calls on a Dup
MPI.COMM_WORLD, MPI.COMM_SELF = accelerate(MPI.COMM_WORLD), accelerate(MPI.COMM_SELF)

sys.path.insert(0, str(tests))
import main  # noqa: E402


class Program(main.TestProgram):
    def runTests(self):
        try:
            super().runTests()
        finally:
            result = self.result
            report = {
                "vendor": MPI.get_vendor()[0],
                "run": result.testsRun,
                "skipped": len(result.skipped),
                "failed": [f"{test}\n{text}" for test, text in result.failures + result.errors],
                "ours": ours,
                "theirs": theirs,
            }
            (reports / f"{MPI.COMM_WORLD.rank}.json").write_text(json.dumps(report))


Program(module=None, argv=["main.py", "--no-builddir", "-f", "-q", *sys.argv[3:]])
