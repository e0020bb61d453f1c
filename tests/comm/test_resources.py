"""Memory, descriptors, very large arrays, and the compiled path."""

import ctypes
import errno
import os
import platform
import struct
import sys
import time

import numpy as np
import psutil
import pytest

import pycollective as pc
from tests.processes import launcher, run, script

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it uses Linux's own interfaces")


def need_memory(gibibytes):
    if psutil.virtual_memory().available < gibibytes << 30:
        pytest.skip(f"it needs {gibibytes} GiB of free memory")


@linux_only
@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.footprint
def test_an_allreduce_in_place_needs_little_memory(transport):
    def rank(comm):
        def peak():
            with open("/proc/self/status") as status:
                return next(int(line.split()[1]) << 10 for line in status if "VmHWM" in line)

        x = np.ones(1 << 27)
        before = peak()
        comm.allreduce(x, out=x)
        return peak() - before, x.min(), x.max()

    need_memory(4)
    for extra, low, high in pc.run(rank, 2, transport=transport):
        assert extra < 64 << 20 and low == high == 2


@pytest.mark.parametrize(("name", "transport"), [("run", "shm"), ("run", "tcp"), ("mpirun", "mpi")])
@pytest.mark.heavy
def test_over_2_gib(tmp_path, name, transport):
    program = """
        comm = pc.init()
        n = 2**31 + 24
        x = np.zeros(n, "u1")
        marks = [0, 2**30, 2**31 - 1, 2**31, n - 1]
        for algorithm in (None, "native")[: 1 + (comm.transport == "mpi")]:
            x[marks] = 1 + comm.rank
            comm.allreduce(x, "xor", out=x, algorithm=algorithm)
            assert list(x[marks]) == [3] * 5
            x[marks] = 7 + comm.rank
            comm.broadcast(x, out=x, algorithm=algorithm)
            assert list(x[marks]) == [7] * 5
        x[marks] = 5 * comm.rank
        comm.allgather(x[: n * comm.rank], out=x)
        assert list(x[marks]) == [5] * 5 and np.count_nonzero(x) == 5
    """
    need_memory(6)
    run([*launcher(name, 2), script(tmp_path, program)], {"PYCOLLECTIVE_TRANSPORT": transport})


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_repeated_call_runs_no_python(transport):
    def rank(comm):
        frames, x, out = [], np.ones(4000), np.ones(8000)
        for profiler in (
            None,
            lambda frame, event, _: event == "call" and frames.append(frame.f_code.co_name),
        ):
            sys.setprofile(profiler)
            comm.allreduce(x, out=x)
            comm.allreduce(x, "mean", algorithm="ring")
            comm.allreduce((1.5, x))
            comm.reduce(x, root=1)
            comm.reduce_scatter(x)
            comm.scan(7)
            comm.broadcast(x)
            comm.scatter(x)
            comm.gather(x)
            comm.allgather(x, out=out)
            comm.barrier()
            sys.setprofile(None)
        return frames

    assert pc.run(rank, 2, transport=transport) == [[], []]


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("closed", [True, False], ids=["closed", "forgotten"])
@pytest.mark.footprint
def test_communicators_leak_nothing(transport, closed):
    def rank(comm):
        process = psutil.Process()

        def churn(count):
            for _ in range(count):
                sub = comm.split(0)
                sub.submit(sub.allreduce, sub.empty(20_000, int)).result()
                sub.send(1, 1 - sub.rank)
                sub.recv(1 - sub.rank)
                if closed:
                    sub.close()

        def usage():
            """A forgotten communicator is freed by a later split, once its peer has answered."""
            comm.split(0).close()
            return np.array([process.num_fds(), process.num_threads(), process.memory_info().rss])

        churn(20)
        before = usage()
        churn(400 if closed and transport == "tcp" else 100)
        allowed, deadline = [0, 0, (4 if closed else 16) << 20], time.monotonic() + 20
        while comm.allreduce(any((growth := usage() - before) > allowed), "or"):
            assert time.monotonic() < deadline, f"descriptors, threads and bytes grew by {growth}"

    pc.run(rank, 2, transport=transport)


@pytest.mark.heavy
def test_64_ranks():
    def rank(comm):
        comm.send(comm.rank, (comm.rank + 1) % 64)
        total = comm.allreduce(np.ones(20_000))[-1]
        return total, comm.allreduce({comm.rank % 40: 1})[0], comm.recv((comm.rank - 1) % 64)

    assert pc.run(rank, 64) == [(64, 2, (rank - 1) % 64) for rank in range(64)]


def deny_cross_memory(fatal=False):
    """A seccomp filter, as containers have, under which process_vm_readv and writev fail."""
    first = {"x86_64": 310, "aarch64": 270}[platform.machine()]
    load, equal, finish = 0x20, 0x15, 0x06
    steps = [(load, 0, 0, 0), (equal, 2, 0, first), (equal, 1, 0, first + 1)]
    verdict = 0x80000000 if fatal else 0x50000 | errno.EPERM
    steps += [(finish, 0, 0, 0x7FFF0000), (finish, 0, 0, verdict)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl = ctypes.CDLL(None).prctl
    prctl.argtypes = [ctypes.c_int, ctypes.c_ulong, ctypes.c_char_p, ctypes.c_ulong, ctypes.c_ulong]
    assert (
        prctl(38, 1, None, 0, 0)
        == prctl(22, 2, struct.pack("HP", 5, ctypes.addressof(code)), 0, 0)
        == 0
    )


@linux_only
@pytest.mark.parametrize("denied", [(), (1,), (0, 1, 2)])
def test_large_copies_with_cross_memory_denied(denied):
    def rank(world):
        if world.rank in denied:
            deny_cross_memory()
        x = np.arange(600_000)
        own = world.shard(len(x))
        for call, expected in [
            (lambda comm: comm.broadcast(x + comm.rank), x),
            (lambda comm: comm.scatter(x + comm.rank), x[own]),
            (lambda comm: comm.allgather(x[own], out=x * 0), x),
            (lambda comm: comm.gather(x[own], out=x * 0), None if world.rank else x),
            (lambda comm: comm.alltoall(x), np.tile(x[own], 3)),
        ]:
            with world.split(0) as comm:
                assert np.array_equal(call(comm), expected) and np.array_equal(call(comm), expected)

    pc.run(rank, 3)


@pytest.mark.parametrize(("size", "denied"), [(2, False), (2, True), (3, True)])
def test_results_too_large_for_the_cache(size, denied):
    """They are written past it, here at addresses and in lengths that no vector divides."""

    def rank(comm):
        if denied and sys.platform == "linux":
            deny_cross_memory()
        values = [np.random.default_rng(r).integers(0, 9, 13_000_001, "u1") for r in range(size)]
        x, own, out = values[comm.rank], comm.shard(13_000_001), np.empty(13_000_004, "u1")[3:]
        for call, target, expected in [
            (comm.allreduce, out, sum(values)),
            (comm.reduce, out, None if comm.rank else sum(values)),
            (comm.scan, out, sum(values[: comm.rank + 1])),
            (comm.reduce_scatter, out[own], sum(values)[own]),
            (comm.broadcast, out, values[0]),
            (comm.scatter, out[own], values[0][own]),
            (lambda _, out: comm.allgather(values[0][own], out=out), out, values[0]),
            (lambda _, out: comm.gather(values[0][own], out=out), out, None if comm.rank else x),
        ]:
            out[:] = 99
            assert np.array_equal(call(x, out=target), expected)

    pc.run(rank, size)


@linux_only
def test_shared_memory_has_no_name():
    def rank(comm):
        with open("/proc/self/maps") as maps:
            return [line.split(maxsplit=5)[5] for line in maps if "memfd:pycollective" in line]

    before = set(os.listdir("/dev/shm"))
    assert pc.run(rank, 2) == [["/memfd:pycollective (deleted)\n"]] * 2
    assert not {name for name in set(os.listdir("/dev/shm")) - before if "pycollective" in name}


@linux_only
@pytest.mark.parametrize("kernel_has_it", [True, False])
def test_shared_memory_on_a_python_without_memfd_create(tmp_path, kernel_has_it):
    program = f"""
        from pycollective._transports import shm
        vars(os).pop("memfd_create", None)
        if not {kernel_has_it}:
            shm.memory_file = lambda: -1
        comm = pc.init(transport="shm")
        assert comm.allreduce(np.ones(100_000)).sum() == 200_000
        with open("/proc/self/maps") as maps:
            assert ("memfd:pycollective" in maps.read()) == {kernel_has_it}
    """
    run([*launcher("run", 2), script(tmp_path, program)])
