"""The part of CuPy that pycollective calls, on the CPU, made to punish what a GPU would punish.

- Work on a stream runs as late as it may: only when the host waits for it.
- Host code cannot read an array, and new memory holds rubbish.
- Copies take only pinned host memory, and addresses inside an array of the current device.

It tests pycollective's own logic, and says nothing of how CuPy behaves. NCCL is `simulated_nccl`.
"""

import collections
import ctypes
import functools
import operator
import sys
import threading
import types
import weakref

import numpy as np

log = collections.Counter()
_thread = threading.local()
streams_by_pointer = weakref.WeakValueDictionary()
_memory = weakref.WeakValueDictionary()  # by (where, address)


def _allocate(size, where):
    block = np.full(max(size, 1), 0x5A, np.uint8)
    _memory[where, block.ctypes.data] = block
    return block


def memory_at(address, size, where):
    assert any(
        owner == where and start <= address and address + size <= start + block.size
        for (owner, start), block in list(_memory.items())
    ), f"{size} bytes at {address:#x} are not in the memory of {where}"
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


selected = set()  # since CUDA 12, selecting a device makes a context on it


class Device:
    def __init__(self, id=None):
        self.id = getattr(_thread, "device", 0) if id is None else id

    @property
    def pci_bus_id(self):
        return f"0000:0{self.id}:00.0"

    def use(self):
        _thread.device = self.id
        selected.add(self.id)

    def __enter__(self):
        _thread.__dict__.setdefault("outer", []).append(Device().id)
        self.use()

    def __exit__(self, *error):
        Device(_thread.outer.pop()).use()


class Stream:
    def __init__(self, non_blocking=False):
        self.device, self.ptr = Device().id, id(self)
        self._work, self._queued, self._lock = collections.deque(), 0, threading.RLock()
        streams_by_pointer[self.ptr] = self

    def put(self, work):
        assert self.device == Device().id, "the stream is another device's"
        self._work.append(work)
        self._queued += 1

    def _run(self, mark):
        with self._lock:
            while self._queued - len(self._work) < mark:
                self._work.popleft()()

    def record(self):
        return types.SimpleNamespace(synchronize=functools.partial(self._run, self._queued))

    def wait_event(self, event):
        self.put(event.synchronize)

    def is_ready(self):
        """An NCCL kernel replaces this, since it has to wait for other ranks."""
        return True

    def synchronize(self):
        assert self.is_ready(), "this wait could not be interrupted"
        self._run(self._queued)

    def query(self):
        if not self.is_ready():
            return 600  # cudaErrorNotReady
        self.synchronize()
        return 0

    def __enter__(self):
        _streams(self.device).append(self)
        return self

    def __exit__(self, *error):
        _streams(self.device).pop()


_null_streams = {}


def _streams(device):
    return _thread.__dict__.setdefault("streams", {}).setdefault(device, [])


def get_current_stream():
    device = Device().id
    return (_streams(device) or [_null_streams.setdefault(device, Stream())])[-1]


class MemoryPointer:
    def __init__(self, ptr):
        self.ptr = ptr

    def __add__(self, offset):
        return MemoryPointer(self.ptr + offset)

    def _copy(self, host, size, stream, upwards):
        log["largest copy"] = max(log["largest copy"], size)
        log["copies"] += 1
        device = Device().id

        def copy():
            pinned, own = memory_at(host, size, "pinned"), memory_at(self.ptr, size, device)
            np.copyto(*((own, pinned) if upwards else (pinned, own)))

        stream.put(copy)

    copy_from_host_async = functools.partialmethod(_copy, upwards=True)
    copy_to_host_async = functools.partialmethod(_copy, upwards=False)


def _launch(fn, *operands):
    for x in operands:
        assert not isinstance(x, np.ndarray), "a kernel was given a host array"
        assert not isinstance(x, ndarray) or x.device.id == Device().id, "the wrong device"
    values = [x._values if isinstance(x, ndarray) else x for x in operands]
    get_current_stream().put(lambda: fn(*values))


class ndarray:
    __array_ufunc__ = None

    def __init__(self, values, device):
        self._values, self.device = values, device
        self.data = MemoryPointer(values.ctypes.data)

    def __getattr__(self, name):
        if name in ("shape", "dtype", "ndim", "size", "nbytes", "itemsize", "flags"):
            return getattr(self._values, name)
        raise AttributeError(name)

    def __array__(self, *args, **keywords):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __len__(self):
        return len(self._values)

    def __getitem__(self, key):
        return ndarray(self._values[key], self.device)

    def __setitem__(self, key, x):
        _launch(lambda own, x: operator.setitem(own, key, x), self, x)

    @property
    def T(self):
        return ndarray(self._values.T, self.device)

    def reshape(self, shape):
        assert self.flags.c_contiguous
        return ndarray(self._values.reshape(shape), self.device)

    def astype(self, dtype, copy=True):
        if dtype == self.dtype and not copy:
            return self
        result = empty(self.shape, dtype)
        result[...] = self
        return result

    def copy(self, order="C"):
        return self.astype(self.dtype)

    def get(self):
        assert self.device.id == Device().id
        get_current_stream().synchronize()
        return self._values.copy()

    def _update(self, x, ufunc):
        _launch(lambda own, x: ufunc(own, x, out=own), self, x)
        return self

    __iadd__ = functools.partialmethod(_update, ufunc=np.add)
    __isub__ = functools.partialmethod(_update, ufunc=np.subtract)
    __imul__ = functools.partialmethod(_update, ufunc=np.multiply)
    __itruediv__ = functools.partialmethod(_update, ufunc=np.divide)

    def __rmul__(self, number):
        return self.copy().__imul__(number)


def empty(shape, dtype):
    count = int(np.prod(shape))
    block = _allocate(count * np.dtype(dtype).itemsize, Device().id)
    return ndarray(np.frombuffer(block, dtype, count).reshape(shape), Device())


def asarray(values, blocking=False):
    """Its values arrive by the current stream, as a kernel's would."""
    x, values = empty(values.shape, values.dtype), values.copy()
    _launch(lambda own: np.copyto(own, values), x)
    if blocking:
        get_current_stream().synchronize()
    return x


def zeros(shape, dtype):
    return asarray(np.zeros(shape, dtype))


def install(has_nccl):
    """Makes `import cupy` give the simulation."""
    nccl = types.SimpleNamespace(available=has_nccl)
    cuda = types.SimpleNamespace(
        Device=Device,
        Stream=Stream,
        get_current_stream=get_current_stream,
        alloc_pinned_memory=lambda size: _allocate(size, "pinned"),
        nccl=nccl,
        runtime=types.SimpleNamespace(streamQuery=lambda ptr: streams_by_pointer[ptr].query()),
    )
    cupy = types.SimpleNamespace(
        ndarray=ndarray, empty=empty, zeros=zeros, asarray=asarray, cuda=cuda
    )
    sys.modules.update({"cupy": cupy, "cupy.cuda": cuda, "cupy.cuda.nccl": nccl})
    return cupy
