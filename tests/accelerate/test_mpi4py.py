"""pycollective.mpi.accelerate under MPICH and Open MPI; and the whole library under Open MPI."""

import json
import os
import re
import sys
import tarfile
import textwrap
from importlib.metadata import version

import pytest

from tests import hosts
from tests.accelerate.mpis import MPICH, PIP, install_open_mpi
from tests.processes import MPIRUN, ROOT, run, script
from tests.test_conformance import PYTEST, assert_passed
from tests.test_examples import blocks

heavy = pytest.mark.heavy
CASES = ROOT / "tests" / "accelerate" / "accelerated"
START = """
        from mpi4py import MPI
        import pycollective.mpi
        comm = pycollective.mpi.accelerate(MPI.COMM_WORLD)
"""
COLLECTIVES = """Barrier Bcast Scatter Scatterv Gather Gatherv Allgather Allgatherv Reduce Allreduce
    Scan Reduce_scatter Reduce_scatter_block barrier bcast scatter gather allgather reduce allreduce
    scan exscan Alltoall Alltoallv Alltoallw alltoall Exscan"""


@pytest.fixture(scope="module")
def open_mpi(tmp_path_factory):
    return install_open_mpi(tmp_path_factory.mktemp("open_mpi"))


@pytest.fixture(params=["MPICH", pytest.param("Open MPI", marks=heavy)])
def library(request):
    return MPICH if request.param == "MPICH" else request.getfixturevalue("open_mpi")


@pytest.fixture(scope="module")
def upstream_tests(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    wanted = ["--no-deps", "--no-binary", "mpi4py", f"mpi4py=={version('mpi4py')}"]
    run([*PIP, "download", "--dest", folder, *wanted], timeout=170)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder, filter="data")
    return next(folder.glob("*/test"))


def run_cases(library, size, files, *options):
    """Returns how many passed. `-m mpi4py` ends the job if a rank fails."""
    pytest_ = ["-m", "pytest", "-xq", "--color=no", "--with-mpi", "-p", "no:cacheprovider"]
    paths = [CASES / f"{name}.py" for name in files.split()]
    output = library.run(size, "-m", "mpi4py", *pytest_, *paths, *options, timeout=170).stdout
    counts = re.findall(r"(\d+) passed", output)
    assert len(counts) == size and "skipped" not in output, output
    assert f"MPI vendor: {library.vendor}" in output
    return min(map(int, counts))


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=heavy)])
def test_against_bare_mpi4py(library, size):
    assert run_cases(library, size, "buffers objects communicators") > 120


@heavy
def test_object_reductions_on_more_ranks(open_mpi):
    assert run_cases(open_mpi, 7, "objects", "-k", "reductions or order") > 10


@heavy
@pytest.mark.timeout(600)
@pytest.mark.parametrize("size", [2, 3])
def test_mpi4pys_own_tests(library, size, upstream_tests, tmp_path):
    """All their files at each size; and on the other MPI, the tests of what we take over."""
    whole = (library.vendor, size) in [("MPICH", 2), ("Open MPI", 3)]
    chosen = "test_cco_" if whole else "test_cco_(buf|vec|obj).py"
    arguments = [upstream_tests, tmp_path, "-i", *chosen.split()]
    job = library.run(size, CASES / "upstream.py", *arguments, check=False, timeout=500)
    for rank in range(size):
        assert (tmp_path / f"{rank}.json").exists(), job.stderr
        report = json.loads((tmp_path / f"{rank}.json").read_text())
        assert report["vendor"] == library.vendor
        assert not report["failed"], "\n".join(report["failed"])
        assert report["run"] - report["skipped"] > (500 if whole else 100)
        assert report["ours"].keys() == set(COLLECTIVES.split())
        assert sum(report["ours"].values()) > 10_000 and not report["theirs"]
    assert job.returncode == 0, job.stderr


def test_the_example():
    output = MPICH.run(2, ROOT / "examples" / "accelerate.py").stdout
    steps, calls = map(int, re.findall(r"\d+", output))
    assert calls == 3 * steps + 2


def test_the_page(tmp_path):
    page = "\n".join(blocks(ROOT / "docs" / "systems" / "mpi4py.md"))
    assert "accelerate(" in page
    MPICH.run(2, script(tmp_path, page))


def test_an_unchanged_program(library, tmp_path):
    (tmp_path / "beside.py").write_text("from mpi4py.MPI import COMM_WORLD as world")
    (tmp_path / "program.py").write_text(
        textwrap.dedent("""
        import os, pickle, sys
        assert "numpy" not in sys.modules and sys.dont_write_bytecode and os.path.isabs(__file__)
        import mpi4py
        mpi4py.rc.initialize = False
        from mpi4py import MPI
        MPI.Init()
        from beside import world
        assert __name__ == "__main__" and pickle.loads(pickle.dumps(world)) is MPI.COMM_WORLD
        got = world.alltoall(sys.argv[1:])
        row = world.Create_cart([2]).Sub([True])
        row.Alltoallw(None, [bytearray(2), [1, 1], [0, 1], [MPI.BYTE] * 2])
        os.write(1, f"{got} {world.accelerated_calls} {row.accelerated_calls}\\n".encode())
        MPI.Finalize()
        """)
    )
    program = os.path.relpath(tmp_path / "program.py", ROOT)
    job = library.run(2, "-Bm", "pycollective.mpi", program, "-h", "b")
    assert sorted(job.stdout.splitlines()) == ["['-h', '-h'] 1 1", "['b', 'b'] 1 1"]


@heavy
def test_an_unchanged_program_that_fails(tmp_path):
    program = "from mpi4py.MPI import COMM_WORLD as world; 1 / world.rank; world.recv()"
    job = MPICH.run(2, "-m", "pycollective.mpi", "-c", program, check=False)
    assert job.returncode and "ZeroDivisionError" in job.stderr
    for arguments, words in (([], "usage:"), ([tmp_path / "gone.py"], "no file")):
        job = run([sys.executable, "-m", "pycollective.mpi", *arguments], check=False)
        assert job.returncode and words in job.stderr


def test_importing_it_does_not_start_mpi():
    run([sys.executable, "-c", "import sys, pycollective.mpi; assert 'mpi4py' not in sys.modules"])


@heavy
@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("comm.Allreduce(None, np.ones(1 + comm.rank))", ["MismatchError", "float64[2]"]),
        (
            "comm.Allreduce(None, np.ones(1, 'i'), MPI.LOR if comm.rank else MPI.SUM)",
            ["MismatchError", "left to MPI"],
        ),
        ("comm.rank or comm.Barrier()", ["PeerError", "without making this call"]),
        ("1 / comm.rank; comm.recv()", ["ZeroDivisionError"]),
    ],
    ids=["count", "path", "exit", "exception"],
)
def test_a_mistake_ends_the_job(library, mistake, words, tmp_path):
    job = library.run(2, script(tmp_path, f"{START}        {mistake}"), check=False)
    assert job.returncode and all(word in job.stderr for word in words), job.stderr


def test_threads_that_take_turns_and_late_calls(library, tmp_path):
    program = f"""
        import atexit, mpi4py, threading
        mpi4py.rc.thread_level = "serialized"

        @atexit.register
        def after_ours_is_closed():
            total = comm.allreduce(1)
            MPI.Finalize()
            os.write(1, f"{{total}} {{comm.accelerated_calls}}\\n".encode())
        {START}
        def work():
            request = MPI.Request() if comm.rank else comm.Irecv(np.empty(10**6), 1)
            if comm.rank:
                comm.Ssend(np.ones(10**6), 0)
            comm.Barrier()
            request.Wait()

        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    """
    job = library.run(2, script(tmp_path, program))
    assert job.stdout == "2 1\n" * 2 and "Traceback" not in job.stderr, job.stderr


@heavy
@pytest.mark.parametrize("seen_by_mpi", [False, True])
def test_only_communicators_within_a_host_are_accelerated(seen_by_mpi, tmp_path):
    program = f"""{START}
        host = pycollective.mpi.accelerate(comm.Split(comm.rank // 2))
        assert (comm.allreduce(1), host.allreduce(1)) == (4, 2)
        assert (comm.accelerated_calls, host.accelerated_calls) == (0, 1)
        assert comm.Split_type(MPI.COMM_TYPE_SHARED).size == int(sys.argv[1])
    """
    command = [sys.executable, script(tmp_path, program), 2 if seen_by_mpi else 4]
    cliques = {"MPIR_CVAR_NUM_CLIQUES": "2", "MPIR_CVAR_CLIQUES_BY_BLOCK": "1"}
    with hosts.network(2) as (a, b):
        parts = [["-np", 2, *host.prefix, *command] for host in (a, a if seen_by_mpi else b)]
        run([MPIRUN, *parts[0], ":", *parts[1]], cliques if seen_by_mpi else None)


@heavy
@pytest.mark.parametrize(("transport", "seen"), [("mpi", "mpi"), ("auto", "shm")])
def test_conformance_on_open_mpi(open_mpi, transport, seen):
    env = {"PYCOLLECTIVE_TRANSPORT": transport, "CONFORMANCE_TRANSPORT": seen}
    options = [] if transport == "mpi" else ["-k", "not native_is_mpis_own"]
    output = open_mpi.run(3, *PYTEST, "--with-mpi", *options, env=env, timeout=170).stdout
    assert_passed(output, 3)
    assert "MPI vendor: Open MPI" in output


@heavy
@pytest.mark.parametrize("transport", ["mpi", "auto"], ids=["forced", "auto"])
def test_an_uncaught_exception_ends_a_job_of_open_mpi(open_mpi, transport, tmp_path):
    program = f"""
        comm = pc.init(transport={transport!r})
        if comm.rank == 1:
            raise KeyError("the cause")
        if comm.rank == 2:
            time.sleep(1000)
        comm.allreduce(np.ones(100_000))
    """
    job = open_mpi.run(3, script(tmp_path, program), check=False)
    assert job.returncode and "KeyError: 'the cause'" in job.stderr, job.stderr
