"""ParameterServer: what a pull may see, the sum of all pushes, and every way to end."""

import os
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pycollective as pc
from pycollective import train
from tests.processes import ROOT, launcher, run, script

MOST_CLOCKS = 25


def schedule(seed, rank, rows):
    """One rank's calls, as (clock, indices, delta); None for the delta of a pull. Every rank can
    work out all of them. A push adds to the column of its rank and clock, so a pull shows whose
    pushes it has seen, and of which clocks."""
    rng = np.random.default_rng([seed, rank])
    calls = []
    for clock in range(rng.integers(MOST_CLOCKS + 1)):
        for _ in range(rng.choice([0, 2, 3, 4, 40], p=[0.1, 0.3, 0.3, 0.25, 0.05])):
            indices = rng.integers(rows, size=rng.integers(6)) if rng.random() < 0.8 else None
            delta = rng.integers(1, 1000, rows if indices is None else len(indices))
            calls.append((clock, indices, delta if rng.random() < 0.6 else None))
    return calls


def add(table, rank, clock, indices, delta):
    np.add.at(table[:, rank, clock], slice(None) if indices is None else indices, delta)


def random_calls(comm, seed, staleness, rows):
    """Returns how many pulls it has checked."""
    everyone = [schedule(seed, rank, rows) for rank in range(comm.size)]
    total = np.zeros((rows, comm.size, MOST_CLOCKS), np.int64)
    for rank, calls in enumerate(everyone):
        for clock, indices, delta in calls:
            if delta is not None:
                add(total, rank, clock, indices, delta)

    server = train.ParameterServer(0 * total + comm.rank, comm, staleness=staleness)
    rng, me = np.random.default_rng([seed, comm.rank]), comm.rank
    own, latest, now, pulls = 0 * total, 0 * total, 0, 0
    for clock, indices, delta in everyone[me]:
        for _ in range(clock - now):
            time.sleep(rng.choice([0, 0.004 if me == seed % comm.size else 0.0005]))
            server.clock()
        now, which = clock, slice(None) if indices is None else indices
        if delta is not None:
            change = np.zeros((len(delta), *total.shape[1:]), np.int64)
            change[:, me, clock] = delta
            server.push(change, indices)
            change[...] = -1
            add(own, me, clock, indices, delta)
            continue
        seen, pulls = server.pull(indices), pulls + 1
        assert (seen[:, me] == own[which, me]).all(), "its own pushes"
        assert (latest[which] <= seen).all() and (seen <= total[which]).all(), "each push once"
        latest[which] = seen
        if staleness is not None:
            due = max(clock - staleness, 0)
            assert (seen[..., :due] == total[which][..., :due]).all(), "the staleness bound"
        if staleness == 0:
            assert (seen[..., clock:] == own[which][..., clock:]).all(), "nothing newer"
    np.testing.assert_array_equal(server.close(), total, strict=True)
    return pulls


def randomised(comm, seeds):
    cases = [(seed, s, (2, 7, 200)[seed % 3]) for seed in seeds for s in (None, 0, 1, 3)]
    assert comm.allreduce(sum(random_calls(comm, *case) for case in cases)) > 5 * len(cases)


def large_pushes(comm):
    """They outrun the transport, and the user's own calls go on meanwhile."""
    with train.ParameterServer(np.zeros((1001, 500), np.float32), comm) as server:
        for step in range(12):
            server.push(np.ones((500, 1001)).T)
            assert comm.allreduce(step) == step * comm.size
        server.pull()
        comm.barrier()
        assert (server.pull() == 12 * comm.size).all()
    assert (server.close() == 12 * comm.size).all()


def check_all(tmp_path, how, size, transport, seeds, threads=0):
    program = f"""
        sys.path.insert(0, {str(ROOT)!r})
        from tests.train.sync.test_server import large_pushes, randomised
        def job(comm):
            randomised(comm, {seeds})
            large_pushes(comm)
        comm = pc.init(transport={transport!r}, timeout=60)
        comm.run_threads(job, {threads}) if {threads} else job(comm)
    """
    assert not run([*launcher(how, size), script(tmp_path, program)]).stderr


@pytest.mark.parametrize(("how", "transport"), [("run", "shm"), ("run", "tcp"), ("mpirun", "mpi")])
def test_random_calls_keep_the_bound_and_the_sum(tmp_path, how, transport):
    check_all(tmp_path, how, 3, transport, range(3))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("how", "size", "transport", "threads"),
    [
        ("python", 1, "auto", 0),
        ("mpirun", 2, "shm", 0),
        ("run", 7, "shm", 0),
        ("run", 5, "tcp", 0),
        ("mpirun", 4, "mpi", 0),
        ("mpirun", 2, "mpi", 2),
    ],
)
def test_random_calls_at_other_sizes(tmp_path, how, size, transport, threads):
    check_all(tmp_path, how, size, transport, range(3, 6), threads)


def descent(comm):
    """Bulk-synchronous steps with random delays, and the same steps in one process."""
    targets = np.random.default_rng(0).normal(size=(comm.size, 50))
    server, w = train.ParameterServer(np.zeros(50), comm, staleness=0), np.zeros(50)
    for _ in range(20):
        time.sleep(np.random.default_rng().random() / 500)
        server.push(0.1 * (targets[comm.rank] - server.pull()))
        server.clock()
        w = sum((0.1 * (target - w) for target in targets), w)
    return server.close(), w


def run_ahead(comm, staleness):
    """Rank 0 goes as far as it may while the others wait for it, and then shows that it stops."""
    with train.ParameterServer([0.0] * 3, comm, staleness=staleness) as server:
        if comm.rank:
            comm.recv(0)
            time.sleep(0.1)
            server.push(1.0)
            return None
        for _ in range(50 if staleness is None else staleness):
            server.clock()
            assert not server.pull().any()
        for rank in range(1, comm.size):
            comm.send(None, rank)
        server.clock()
        return server.pull([0]).tolist()


def refusals(comm):
    odd = comm.rank == 1
    with pytest.raises(pc.MismatchError, match=r"rank 1 has initial='float64\[4\]'"):
        train.ParameterServer(np.zeros(3 + odd), comm)
    with pytest.raises(pc.MismatchError, match="rank 1 has staleness=1"):
        train.ParameterServer(np.zeros(3), comm, staleness=int(odd))
    with pytest.raises(ValueError, match="staleness=-1"):
        train.ParameterServer(np.zeros(3), comm, staleness=-odd)
    first, second = (train.ParameterServer(np.zeros(3), comm) for _ in range(2))
    assert [thread.name for thread in threading.enumerate()].count("ParameterServer") == 2
    with pytest.raises(pc.MismatchError, match="different servers"):
        (first if odd else second).close()
    comm.barrier()
    with pytest.raises(KeyError), second if odd else first:
        raise KeyError
    server = train.ParameterServer(np.zeros(3), comm)
    time.sleep(0.2 * (comm.rank == 2))  # by which time the others have found out, and left
    with pytest.raises(pc.MismatchError, match="barrier" if odd else "close: it is collective"):
        comm.barrier() if odd else server.close()


@pytest.fixture(scope="module")
def ranks():
    def job(comm):
        return descent(comm), [run_ahead(comm, s) for s in (None, 0, 2)], refusals(comm)

    return pc.run(job, 3, timeout=60)


def test_no_staleness_gives_the_serial_bits(ranks):
    for (served, serial), _, _ in ranks:
        np.testing.assert_array_equal(served, serial)


def test_a_rank_runs_ahead_by_the_staleness_and_no_further(ranks):
    assert ranks[0][1][1:] == [[2.0], [2.0]]


@pytest.mark.parametrize("staleness", [None, 0])
def test_one_process_and_bad_arguments(staleness):
    initial = np.arange(12, dtype=np.uint8).reshape(4, 3)
    server = train.ParameterServer(initial, None, staleness=staleness)
    server.push(1, [[3, 0], [3, 3]])
    server.push(pc.Sparse([1], [[1, 0, -1]]))
    server.push([0, 0, 0], 1)
    server.push(np.empty((0, 3)), [])
    expected = initial + np.array([[1, 1, 1], [1, 0, -1], [0, 0, 0], [3, 3, 3]])
    for indices in (2, [], [3, 1, 3], np.uint8([[0, 1], [3, 0]]), ([2, 0],), slice(None, 0, -2)):
        np.testing.assert_array_equal(server.pull(indices), expected[indices])
    server.pull()[...] = 0
    for call, kind, text in [
        (lambda: server.pull([4]), IndexError, "index 4 is not a row"),
        (lambda: server.push(1, [0, -1]), IndexError, "index -1 is not a row"),
        (lambda: server.pull([True] * 4), TypeError, "must be integers"),
        (lambda: server.push(1, np.nonzero(np.eye(3))), TypeError, "a tuple of 2"),
        (lambda: server.pull({1}), TypeError, "not set"),
        (lambda: server.push({1: 2}), TypeError, "delta is of dict"),
        (lambda: server.push(pc.Sparse([1], [[1, 1, 1]]), [0]), TypeError, "own indices"),
        (lambda: server.push(300), ValueError, "300, which is too large"),
        (lambda: train.ParameterServer(np.int8([0]), None).push(-129), ValueError, "to int8"),
        (lambda: server.push(0.5), TypeError, "cannot be added to uint8"),
        (lambda: server.push([1, 2, 3]), ValueError, r"shape \(3,\), but .* \(4, 3\)"),
        (lambda: pickle.dumps(server), TypeError, "cannot be pickled"),
        (lambda: train.ParameterServer(["a"], None), TypeError, "array of numbers"),
        (lambda: train.ParameterServer(0.0, None), ValueError, "a dimension"),
    ]:
        with pytest.raises(kind, match=text):
            call()
    assert (server.close() == expected).all() and initial[3, 2] == 11
    with pytest.raises(ValueError, match="is closed"):
        server.pull()


@pytest.mark.parametrize("transport", ["shm", pytest.param("tcp", marks=pytest.mark.heavy)])
def test_a_lost_rank_is_a_peer_error_and_the_rest_go_on(transport):
    def job(comm):
        server = train.ParameterServer(np.zeros(4), comm, staleness=0)
        with pytest.raises(pc.PeerError, match="rank 3 died") as caught:
            comm.barrier()
            if comm.rank == 3:
                time.sleep(0.2)
                os.kill(os.getpid(), signal.SIGKILL)
            if comm.rank == 0:
                server.clock()
                server.pull([0])
            while comm.rank == 1:
                server.push(1)
            server.close()
        with pytest.raises(pc.PeerError):
            server.pull()
        with train.ParameterServer([0], comm.shrink()) as server:
            server.push(1)
        return caught.value.ranks, server.close().item()

    assert pc.run(job, 4, transport=transport, timeout=60) == [([3], 3)] * 3 + [None]


def raising(comm, rounds):
    """Ranks raise before, while and after the others close, and those may still be at work."""
    for seed in range(rounds):
        rng = np.random.default_rng(seed)
        delays = rng.choice([0, 0.0003, 0.002, 0.02], comm.size)
        raises = comm.rank in rng.integers(comm.size, size=1 + seed % 2)
        waits = rng.random(comm.size)[comm.rank] < 0.3
        with (
            pytest.raises(KeyError if raises else pc.PeerError, match="the cause"),
            train.ParameterServer(np.zeros(9), comm, staleness=0) as server,
        ):
            time.sleep(delays[comm.rank])
            if raises:
                raise KeyError("the cause")
            if waits:
                server.clock()
                server.pull()
        assert comm.allreduce(seed) == seed * comm.size


def test_the_rank_that_raised_is_named_though_another_hears_first():
    """Rank 1 waits for rank 2, which leaves once it hears of rank 0's error."""

    class Late:
        def __init__(self, comm):
            self.comm = comm

        def __exit__(self, *arguments):
            time.sleep(0.5)
            self.comm.__exit__(*arguments)

    def rank(comm):
        server = train.ParameterServer(np.zeros(9), comm, staleness=0)
        service, fail = server._service, server._service.fail
        if comm.rank == 1:
            service.fail = lambda error: time.sleep(0.5) or fail(error)
        if comm.rank == 0:
            service._comms[1] = Late(service.replies)
        comm.barrier()
        with pytest.raises(pc.PeerError if comm.rank else KeyError, match="the cause"), server:
            time.sleep([0.1, 0, 0.3][comm.rank])
            if comm.rank == 0:
                raise KeyError("the cause")
            server.clock()
            server.pull()

    pc.run(rank, 3, timeout=60)


@pytest.mark.parametrize("transport", ["shm", pytest.param("tcp", marks=pytest.mark.heavy)])
def test_an_exception_reaches_ranks_that_are_closing(transport):
    pc.run(lambda comm: raising(comm, 20), 3, transport=transport, timeout=60)


ENDINGS = {
    "all forget": ("comm.barrier()", False, ""),
    "one leaves": ("if comm.rank: server.clock(); server.pull([2])", True, "rank 0 closed its"),
    "one forgets": ("if comm.rank: server.close()", True, "rank 0 closed its"),
    "one raises": ("server.close() if comm.rank else 1 / 0", True, "0 failed: ZeroDivisionError"),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize(
    ("how", "transport"),
    [
        ("run", "shm"),
        pytest.param("mpirun", "mpi", marks=pytest.mark.heavy),
    ],
)
def test_no_ending_hangs(tmp_path, how, transport, ending):
    last, fails, text = ENDINGS[ending]
    program = f"""
        from pycollective import train
        comm = pc.init(transport={transport!r})
        server = train.ParameterServer(np.zeros((3, 100_000)), comm, staleness=0)
        server.pull()
        server.push(1)
        comm.barrier()
        {last}
    """
    done = run([*launcher(how, 3), script(tmp_path, program)], check=False)
    assert bool(done.returncode) == bool(done.stderr) == fails and text in done.stderr, done.stderr


@pytest.mark.heavy
def test_an_idle_server_is_quiet_but_a_pull_times_out(tmp_path):
    program = """
        from pycollective import train
        comm = pc.init(timeout=3)
        server = train.ParameterServer(np.zeros(2), comm, staleness=0)
        server.pull()
        start = time.process_time()
        time.sleep(4)
        assert time.process_time() - start < 1
        server.pull()
        comm.rank or server.clock()
        try:
            while True:
                server.pull([0])
                time.sleep(0.05)
        except pc.CollectiveError as error:
            comm.rank or print(type(error).__name__, error.ranks, error, flush=True)
    """
    command = [*launcher("mpirun", 2), script(tmp_path, program)]
    with ThreadPoolExecutor() as pool:
        jobs = [
            pool.submit(run, command, {"PYCOLLECTIVE_TRANSPORT": transport}, check=False)
            for transport in ("shm", "tcp", "mpi")
        ]
    for done in (job.result() for job in jobs):
        assert "CollectiveTimeout [1] ParameterServer.pull: rank 1" in done.stdout, done.stderr


def test_an_owner_that_computes_in_python_still_serves():
    def job(comm):
        with train.ParameterServer([0, 0], comm) as server:
            if comm.rank:
                server.push(1, 0)
                assert server.pull(0) == 1
                server.push(1, 0)
            while not comm.rank and server.pull(0) < 2:
                sum(i * i for i in range(100_000))
        return server.close().tolist()

    assert pc.run(job, 2, timeout=60) == [[2, 0]] * 2


@pytest.mark.heavy
def test_mpi_without_threads_is_refused(tmp_path):
    program = """
        from pycollective import train
        train.ParameterServer([0.0], pc.init(transport="mpi"))
    """
    command = [*launcher("mpirun", 2), script(tmp_path, program)]
    done = run(command, {"MPI4PY_RC_THREAD_LEVEL": "funneled"}, check=False)
    assert done.returncode and "without MPI_THREAD_MULTIPLE" in done.stderr


@pytest.mark.heavy
@pytest.mark.footprint
def test_pushes_to_a_stalled_owner_do_not_pile_up_and_close_frees_everything():
    def job(comm):
        import ctypes

        import psutil

        me = psutil.Process()
        with train.ParameterServer(np.zeros(250_000), comm) as server:
            before = most = me.memory_info().rss
            if comm.rank:
                ctypes.PyDLL(None).sleep(1)  # with the GIL held
            for _ in range(0 if comm.rank else 500):
                server.push(np.ones(250_000))
                most = max(most, me.memory_info().rss)
        held = me.num_threads(), me.num_fds()
        for _ in range(10):
            train.ParameterServer([0, 0], comm).close()
        assert me.num_threads() <= held[0] + 1 and me.num_fds() <= held[1] + 1
        return most - before, set(server.close())

    growth, values = pc.run(job, 2, timeout=60)[0]
    assert growth < 100e6 and values == {500}
