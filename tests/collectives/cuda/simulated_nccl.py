"""NCCL's C interface on the CPU, for `simulated_cupy`. It holds its caller to NCCL's rules.

- Every call must come from a thread whose device is the communicator's.
- Only a non-blocking communicator may be aborted, with no other thread inside it.
- A non-blocking call stays in progress for a few polls, and no other call may be made until then.
- Starting waits for every rank, and for ever for one that has failed. Two ranks on one GPU fail.
- A GPU runs one kernel at a time, and a collective's only when it is first on every rank's GPU. So
  two communicators deadlock if their ranks launch in different orders.

A rule that is broken makes the call fail, and is listed in `broken`. The ranks meet through files,
and a second communicator carries the data.
"""

import collections
import ctypes
import os
import tempfile
import threading
import time
import types
from ctypes import CFUNCTYPE, POINTER, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path

import numpy as np

from tests.collectives.cuda import simulated_cupy as cupy
from tests.collectives.cuda.simulated_cupy import log

TYPES = ["int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64"]
OPS = ["sum", "prod", "max", "min"]
SUCCESS, SYSTEM_ERROR, INVALID_USAGE, IN_PROGRESS = 0, 2, 5, 7

broken = []
# Where this rank goes wrong: "id", "init", "bootstrap" or "kernel" fail, and "hang" never ends.
faults = set()
hooks = {}  # "launch" is called with the communicator before each launch
communicators = {}  # those not yet aborted, by handle

_job = types.SimpleNamespace(wire=None, folder=None)
_thread = threading.local()
_kernels = collections.defaultdict(collections.deque)  # by device
_functions = {}
_texts = [ctypes.create_string_buffer(text) for text in (b"simulated error", b"see the test")]


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_char * 128),)


class Config(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("magic", c_uint), ("version", c_uint), ("blocking", c_int))


class Communicator:
    def __init__(self, name, blocking):
        self.folder, self.blocking = _job.folder / name, blocking
        self.device, self.inside = cupy.Device().id, set()
        self.state, self._pending, self._polls, self._steps = SUCCESS, None, 0, 0
        self._mark = self.folder / str(_job.wire.rank)
        (self.folder / f"gpu-{_job.wire.rank}").write_text(cupy.Device().pci_bus_id)

    def enter(self):
        assert cupy.Device().id == self.device, f"it makes a context on GPU {cupy.Device().id}"
        self.inside.add(threading.get_ident())

    def leave(self):
        self.inside.discard(threading.get_ident())

    def arrive(self):
        """Counts a step of this rank. Returns a function that says whether all have reached it."""
        step = self._steps = self._steps + 1
        with self._mark.open("a") as mark:
            mark.write(".")
        marks = [self.folder / str(rank) for rank in range(_job.wire.size)]
        return lambda: all(mark.exists() and mark.stat().st_size >= step for mark in marks)

    def begin(self, work):
        """`work` is retried until it returns another state than IN_PROGRESS."""
        self.state, self._pending, self._polls = IN_PROGRESS, work, 2
        while self.blocking and self.poll() == IN_PROGRESS:
            time.sleep(0.001)
        return self.state

    def poll(self):
        self._polls -= 1
        if self.state == IN_PROGRESS and self._polls < 0:
            self.state = self._pending()
        return self.state

    def array(self, address, count, kind):
        dtype = np.dtype(TYPES[kind])
        return cupy.memory_at(address, count * dtype.itemsize, self.device).view(dtype)


class Kernel:
    def __init__(self, comm, stream, works, collective):
        self.comm, self._works, self._collective = comm, works, collective
        self._all_arrived = None
        _kernels[comm.device].append(self)
        stream.put(self._run)
        stream.is_ready = self._is_ready

    def _is_ready(self):
        if not self._works:
            return True
        if "kernel" in faults:
            self.comm.state = SYSTEM_ERROR
        if faults or _kernels[self.comm.device][0] is not self:
            return False
        self._all_arrived = self._all_arrived or (
            self.comm.arrive() if self._collective else lambda: True
        )
        return self._all_arrived()

    def _run(self):
        for work in self._works:
            work()
        self.end()

    def end(self):
        self._works = []
        if self in _kernels[self.comm.device]:
            _kernels[self.comm.device].remove(self)


def exported(*types, result=c_int):
    """Makes a function callable only through C's calling convention, as nccl.h declares it."""

    def export(function):
        def checked(*arguments):
            try:
                return function(*arguments) or SUCCESS
            except Exception as error:
                broken.append(f"{function.__name__}: {error!r}")
                return INVALID_USAGE

        _functions[function.__name__] = CFUNCTYPE(result, *types)(checked)
        return function

    return export


@exported(POINTER(UniqueId))
def ncclGetUniqueId(name):
    if "id" in faults:
        return SYSTEM_ERROR
    name[0].internal = os.fsencode(Path(tempfile.mkdtemp(dir=_job.folder)).name)


@exported(POINTER(c_void_p), c_int, UniqueId, c_int, POINTER(Config))
def ncclCommInitRankConfig(handle, size, name, rank, config):
    assert (size, rank) == (_job.wire.size, _job.wire.rank)
    assert config[0].magic == 0xCAFEBEEF and config[0].version >= 21400
    log["starts"] += 1
    if "init" in faults:
        return SYSTEM_ERROR
    blocking = int(os.environ.get("NCCL_COMM_BLOCKING", config[0].blocking))
    comm = Communicator(os.fsdecode(name.internal), blocking)
    handle[0], communicators[id(comm)] = id(comm), comm
    if faults & {"bootstrap", "hang"}:
        return comm.begin(lambda: IN_PROGRESS if "hang" in faults else SYSTEM_ERROR)
    all_arrived = comm.arrive()

    def connect():
        if not all_arrived():
            return IN_PROGRESS
        gpus = {path.read_text() for path in comm.folder.glob("gpu-*")}
        return SUCCESS if len(gpus) == size else INVALID_USAGE

    return comm.begin(connect)


@exported(c_void_p, POINTER(c_int))
def ncclCommGetAsyncError(handle, state):
    (comm := communicators[handle]).enter()
    state[0] = comm.poll()
    comm.leave()


@exported(c_void_p)
def ncclCommAbort(handle):
    comm = communicators.pop(handle)
    assert not comm.inside, "a thread is inside the communicator"
    comm.enter()
    assert not comm.blocking, "the communicator is blocking"
    for kernel in list(_kernels[comm.device]):
        if kernel.comm is comm:
            kernel.end()


@exported()
def ncclGroupStart():
    _thread.group = []


@exported()
def ncclGroupEnd():
    group = _thread.__dict__.pop("group")
    if not group:
        return SUCCESS
    ((comm, stream),) = {entry[:2] for entry in group}
    # A group's calls progress together, so a receive must not hold up a send.
    works = [work for *_, kind, work in sorted(group, key=lambda entry: entry[2] == "recv")]
    hooks.get("launch", id)(comm)

    def launch():
        Kernel(comm, stream, works, any(entry[2] == "collective" for entry in group))
        return SUCCESS

    state = comm.begin(launch)
    comm.leave()
    return state


def _enqueue(handle, stream, kind, work):
    log["nccl"] += 1
    (comm := communicators[handle]).enter()
    assert comm.state == SUCCESS, "the communicator is not ready"
    _thread.group.append((comm, cupy.streams_by_pointer[stream], kind, lambda: work(comm)))


def _reduce(call, source, target, counts, kind, op, handle, stream, **root):
    def work(comm):
        result = call(comm.array(source, counts[0], kind), OPS[op], **root)
        if result is not None:
            comm.array(target, counts[1], kind)[...] = result

    _enqueue(handle, stream, "collective", work)


@exported(c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p)
def ncclAllReduce(source, target, count, kind, op, *where):
    _reduce(_job.wire.allreduce, source, target, (count, count), kind, op, *where)


@exported(c_void_p, c_void_p, c_size_t, c_int, c_int, c_int, c_void_p, c_void_p)
def ncclReduce(source, target, count, kind, op, root, *where):
    _reduce(_job.wire.reduce, source, target, (count, count), kind, op, *where, root=root)


@exported(c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p)
def ncclReduceScatter(source, target, count, kind, op, *where):
    counts = count * _job.wire.size, count
    _reduce(_job.wire.reduce_scatter, source, target, counts, kind, op, *where)


@exported(c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p)
def ncclBroadcast(source, target, count, kind, root, *where):
    def work(comm):
        x = comm.array(source, count, kind) if root == _job.wire.rank else None
        _job.wire.broadcast(x, root=root, out=comm.array(target, count, kind))

    _enqueue(*where, "collective", work)


@exported(c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p)
def ncclSend(source, count, kind, peer, *where):
    _enqueue(*where, "send", lambda comm: _job.wire.send(comm.array(source, count, kind), peer))


@exported(c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p)
def ncclRecv(target, count, kind, peer, *where):
    _enqueue(*where, "recv", lambda comm: _job.wire.recv(peer, out=comm.array(target, count, kind)))


@exported(c_int, result=c_void_p)
def ncclGetErrorString(status):
    return ctypes.addressof(_texts[0])


@exported(c_void_p, result=c_void_p)
def ncclGetLastError(handle):
    return ctypes.addressof(_texts[1])


def install(wire, folder):
    """Makes this the NCCL library. `wire` is a communicator of the same ranks, kept for it."""
    _job.wire, _job.folder = wire, folder
    load, library = ctypes.CDLL, types.SimpleNamespace(**_functions)
    ctypes.CDLL = lambda name, *args, **keywords: (
        library if name == "libnccl.so.2" else load(name, *args, **keywords)
    )
