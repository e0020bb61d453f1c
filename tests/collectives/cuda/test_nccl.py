"""NCCL's rules: on its simulation, which enforces them, and on real GPUs."""

import ctypes
import os
import threading
import time
import warnings
from concurrent.futures import Future

import numpy as np
import pytest

import pycollective as pc
from pycollective._transports import nccl
from tests import gpus
from tests.collectives.cuda import simulated_nccl
from tests.collectives.cuda.simulated_cupy import log, selected
from tests.processes import ROOT, launcher, run, script


def simulated(comm, job, folder, *args):
    result = job(comm, gpus.simulate(comm, "own", folder), *args)
    assert simulated_nccl.broken == []
    assert not simulated_nccl.communicators and not gpus.nccl_threads()
    return result


def real(comm, job, *args):
    result = job(comm, gpus.use(comm, "own"), *args)
    assert not gpus.nccl_threads()
    return result


@pytest.fixture
def simulate(tmp_path):
    return lambda job, *args, size=2, timeout=30: pc.run(
        simulated, size, (job, tmp_path, *args), timeout=timeout
    )


def sum_of_ones(comm, cupy):
    return comm.allreduce(cupy.asarray(np.ones(4))).get().tolist()


def closing(comm, cupy):
    with comm.split(0) as other:
        assert sum_of_ones(other, cupy) == [2] * 4 and gpus.nccl_threads() == 1
        assert other.submit(sum_of_ones, other, cupy).result() == [2] * 4
        home = cupy.cuda.Device()
        closer = threading.Thread(target=other.close)  # whose device is 0
        closer.start()
        closer.join()
    assert cupy.cuda.Device().id == home.id
    assert selected <= {home.id}


def test_closing_aborts_on_the_communicators_device(simulate):
    simulate(closing)


def test_so_does_the_exit(tmp_path):
    program = f"""
        import atexit, pathlib
        from tests import gpus
        from tests.collectives.cuda import simulated_nccl as nccl
        atexit.register(lambda: print(nccl.log["starts"], len(nccl.communicators), nccl.broken))
        comm = pc.init()
        cupy = gpus.simulate(comm, "own", pathlib.Path({str(tmp_path)!r}))
        comm.allreduce(cupy.asarray(np.ones(4)))
    """
    command = [*launcher("run", 2), script(tmp_path, program)]
    assert run(command, {"PYTHONPATH": str(ROOT)}).stdout.count("1 0 []") == 2


def has_context_on_gpu_0(comm, cupy):
    closing(comm, cupy)
    flags, active = ctypes.c_uint(), ctypes.c_int()
    driver = ctypes.CDLL("libcuda.so.1")
    assert driver.cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(active)) == 0
    return bool(active.value)


@gpus.needed
def test_closing_leaves_no_context_on_another_gpu():
    several = not gpus.failure("import cupy; assert cupy.cuda.runtime.getDeviceCount() > 1")
    assert pc.run(real, 2, (has_context_on_gpu_0,), timeout=120) == [True, not several]


def faults(comm, cupy):
    x = cupy.asarray(np.ones(4))
    for name in ("allreduce", "allgather"):
        with pytest.raises(pc.MismatchError, match="GPU array"):
            getattr(comm.split(0), name)(np.ones(4) if comm.rank else x)
    assert not log["starts"]

    comm.allreduce(x)
    if comm.rank:
        simulated_nccl.faults.add("kernel")
    with pytest.raises(RuntimeError if comm.rank else pc.PeerError, match="simulated error"):
        comm.allreduce(x)


def test_a_mismatch_never_reaches_nccl_and_a_fault_aborts_it(simulate):
    simulate(faults)


def loss_that_nccl_sees_first(comm, cupy):
    sum_of_ones(comm, cupy)
    nccl.DIAGNOSIS_SECONDS = 30  # the wait ends when the news comes

    def fail(_):
        time.sleep(0.05)
        comm._engine.fail(ValueError("the cause"))

    simulated_nccl.faults.add("hang" if comm.rank else "kernel")
    if comm.rank:
        simulated_nccl.hooks["launch"] = fail
    with pytest.raises(pc.PeerError, match="the cause"):
        sum_of_ones(comm, cupy)


def test_a_lost_rank_is_a_peer_error_even_if_nccl_fails_first(simulate):
    simulate(loss_that_nccl_sees_first)


def fault_during_a_launch(comm, cupy):
    """Rank 0 is still inside NCCL when it hears of rank 1's failure."""
    other = comm.split(0)
    sum_of_ones(other, cupy)

    def launch(_):
        comm.barrier()
        if comm.rank:
            other._engine.fail(OSError("its disk is full"))
        time.sleep(0.3)

    simulated_nccl.hooks["launch"] = launch
    with pytest.raises(pc.CollectiveError, match="its disk is full"):
        sum_of_ones(other, cupy)


def test_an_abort_waits_for_the_thread_inside_nccl(simulate):
    simulate(fault_during_a_launch)


def lost_peer(comm, cupy):
    """Rank 1 fails in place of launching, so rank 0's kernel would run for ever."""
    other = comm.split(0)
    sum_of_ones(other, cupy)

    def fail(self, steps):
        time.sleep(0.3)
        raise OSError("its disk is full")

    with pytest.MonkeyPatch.context() as patch:
        if comm.rank:
            patch.setattr(nccl.NcclCommunicator, "run", fail)
        with pytest.raises(OSError if comm.rank else pc.PeerError, match="its disk is full"):
            sum_of_ones(other, cupy)
    with comm.split(0) as fresh:
        assert sum_of_ones(fresh, cupy) == [2] * 4 and gpus.nccl_threads() == 1


def test_the_gpu_serves_again_after_an_abort(simulate):
    simulate(lost_peer)


@gpus.needed
def test_a_real_gpu_serves_again_after_an_abort():
    pc.run(real, 2, (lost_peer,), timeout=120)


def never_launched(comm, cupy):
    other = comm.split(0)
    sum_of_ones(other, cupy)
    other._context.nccl._timeout = 0.3
    if comm.rank:
        nccl.NcclCommunicator.run = lambda self, steps: Future()
    with pytest.raises(pc.CollectiveTimeout):
        sum_of_ones(other, cupy)


def test_a_timeout_aborts_it(simulate):
    simulate(never_launched)


def side_by_side(comm, cupy):
    """Three communicators work at once, and the ranks start their calls in different orders."""
    others = [comm.split(0) for _ in range(3)]
    for turn in range(8):
        order = np.roll(range(3), comm.rank * turn).tolist()
        arrays = [cupy.asarray(np.full(1000, 10.0**i + turn)) for i in range(3)]
        futures = {i: others[i].submit(others[i].allreduce, arrays[i]) for i in order}
        for i, future in futures.items():
            assert (future.result().get() == comm.size * (10**i + turn)).all()

    # Rank 0 has long been in its first call when the others come, and they need the second first.
    first, second, _ = others
    if comm.rank == 0:
        future = first.submit(sum_of_ones, first, cupy)
        time.sleep(0.1)
    assert sum_of_ones(second, cupy) == [comm.size] * 4
    assert (future.result() if comm.rank == 0 else sum_of_ones(first, cupy)) == [comm.size] * 4
    assert gpus.nccl_threads() == 3
    for other in others:
        other.close()


def with_uneven_launches(comm, cupy):
    random = np.random.default_rng(comm.rank)
    simulated_nccl.hooks["launch"] = lambda _: time.sleep(random.random() / 100)
    side_by_side(comm, cupy)
    assert not log["copies"]


def test_communicators_of_one_gpu_keep_one_order(simulate):
    simulate(with_uneven_launches, size=3)


@gpus.needed
def test_communicators_of_a_real_gpu_keep_one_order():
    pc.run(real, 2, (side_by_side,), timeout=120)


def through_the_host(comm, cupy):
    """Makes two calls on a new communicator, and returns the warnings."""
    with comm.split(0) as other, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert sum_of_ones(other, cupy) == [comm.size] * 4
        assert other.allgather(cupy.asarray(np.full(2, comm.rank)))[1].get().tolist() == [1, 1]
        assert not gpus.nccl_threads()
    return [str(warning.message) for warning in caught]


def failing_starts(comm, cupy):
    found = []
    for fault in ("id", "init", "bootstrap", "kernel", "blocking", "hang"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(nccl, "START_SECONDS", 0.3 if fault == "hang" else 120, raising=False)
            if comm.rank == (0 if fault == "id" else 1):
                patch.setattr(simulated_nccl, "faults", {fault})
                patch.setenv("NCCL_COMM_BLOCKING", str(int(fault == "blocking")))
            log.clear()
            found += through_the_host(comm, cupy)
            assert log["copies"] and log["starts"] <= 1
    return found


def test_all_go_through_the_host_if_it_does_not_start_on_one(simulate):
    found, *others = simulate(failing_starts, size=3)
    causes = [
        "rank 0: ncclGetUniqueId failed: simulated error: see the test",
        "rank 1: ncclCommInitRankConfig failed",
        "rank 1: NCCL failed",
        "rank 1: NCCL failed",
        "rank 1: NCCL_COMM_BLOCKING=1",
        "in 0.3 s",
    ]
    assert others == [[], []]
    for text, cause in zip(found, causes, strict=True):
        assert text.startswith("GPU arrays go through the host") and cause in text


def refused_by_nccl(comm):
    """The ranks share a GPU, and only NCCL can tell."""
    cupy = gpus.use(comm, "shared")
    nccl._machine = lambda: str(os.getpid())
    return through_the_host(comm, cupy)


@gpus.needed
def test_all_go_through_the_host_if_a_real_nccl_does_not_start():
    [text], others = pc.run(refused_by_nccl, 2, timeout=120)
    assert "NCCL did not start" in text and not others
