"""Broadcast, scatter, gather, allgather and alltoall of device arrays.

The ranks first exchange headers, which say what is coming. The data then goes by NCCL, or else
through pinned memory, in one ordinary call for each chunk.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from pycollective._collectives.calls import Call
from pycollective._core.callbacks import DeviceHeader
from pycollective._core.codes import Form
from pycollective._errors import OutMismatchError
from pycollective._transports import nccl
from pycollective._values import arrays, devices, subclasses
from pycollective._values import out as outs
from pycollective._values.devices import Span
from pycollective._values.libraries import ArrayLayout

_A_GPU_ARRAY = Form.NAMED, "a GPU array"


def move(comm: Any, call: Call, x: Any, counts: Any, out: Any) -> Any:
    """Broadcasts, scatters or gathers any value, on a GPU or not, once its options are checked."""
    is_bare = devices.is_array(x) and not subclasses.carries_meaning(x)
    if is_bare and call.collective in ("gather", "allgather"):
        return _gather(comm, call, x, out)
    sent, shares = x, None
    if is_bare and call.root == comm.rank:
        with contextlib.suppress(TypeError, ValueError):  # the compiled path refuses it alike
            scatters = call.collective == "scatter"
            shares = arrays.ARRAYS.split(x, comm.size, counts) if scatters else [x]
            longest = max(share.nbytes for share in shares)
            headers = [DeviceHeader(share.dtype, share.shape, longest) for share in shares]
            sent, counts = headers if scatters else headers[0], None
    result = comm._engine.move(call.codes(), sent, counts, out)
    return finish(comm, call, result, x, shares, out) if type(result) is DeviceHeader else result


def _size(header: DeviceHeader) -> int:
    return math.prod(header.shape) * header.dtype.itemsize


@contextlib.contextmanager
def _committed(comm: Any) -> Iterator[None]:
    """Fails the communicator on any error: after the headers, other ranks wait for this one."""
    try:
        yield
    except BaseException as error:
        comm._engine.fail(error)
        raise


def _by_nccl(comm: Any, call: Call, steps: list[nccl.Step]) -> bool:
    """Moves the data by NCCL, or returns False. It adds the type after each step's count."""
    transport: nccl.Nccl = comm._context.nccl

    def run() -> bool:
        if not transport.agree():
            return False
        transport.run([(*step[:-1], nccl.BYTE, step[-1]) for step in steps if step[-2]])
        return True

    return call.algorithm is call.compress is None and comm._context.run(
        call.codes(), _A_GPU_ARRAY, run
    )


def _options(call: Call) -> dict[str, Any]:
    root = {} if call.collective == "allgather" else {"root": call.root}
    return {**root, "compress": call.compress, "algorithm": call.algorithm}


def finish(
    comm: Any, call: Call, header: DeviceHeader, x: Any, shares: list[Any] | None, out: Any
) -> Any:
    """Moves the data of a broadcast or a scatter, after its header. `shares` are the root's."""
    scatters = call.collective == "scatter"
    with _committed(comm), devices.device_of(*((x,) if shares else (out, x))):
        result, sources = devices.recv_buffer(out, header), []
        target = Span.of(result)
        if shares:
            starts = [0, *itertools.accumulate(share.nbytes for share in shares)]
            whole = devices.apart(devices.contiguous(x), result, starts[comm.rank * scatters])
            sources = [Span(whole, a, b - a) for a, b in itertools.pairwise(starts)]
        steps: list[nccl.Step]
        if scatters:
            steps = [("Send", span.address, span.size, peer) for peer, span in enumerate(sources)]
            steps.append(("Recv", target.address, target.size, call.root))
        else:
            source = sources[0] if sources else target
            steps = [("Broadcast", source.address, target.address, target.size, call.root)]
        if not _by_nccl(comm, call, steps):
            _spread_by_host(comm, call, sources, target, header.longest)
    return comm._context.or_refuse(lambda: outs.fill(out, result))


def _spread_by_host(comm: Any, call: Call, sources: list[Span], target: Span, longest: int) -> None:
    scatters = call.collective == "scatter"
    step = max(devices.CHUNK_BYTES // (comm.size if scatters else 1), 1)
    starts, room = range(0, longest, step), min(step, longest)
    with devices.staging_buffers(room * len(sources)) as down, devices.staging_buffers(room) as up:
        for start, parts in zip(starts, down.downloads(sources, starts), strict=True):
            own = target.part(start, step)
            if scatters:
                comm.scatter(parts or None, out=up.take()[: own.size], **_options(call))
            elif sources and sources[0].address == target.address:
                comm.broadcast(parts[0], out=parts[0], **_options(call))
                continue
            else:
                chunk = parts[0] if parts else None
                comm.broadcast(chunk, out=up.take()[: own.size], **_options(call))
            up.upload(own)


def _gather(comm: Any, call: Call, x: Any, out: Any) -> Any:
    keeps = call.collective == "allgather" or call.root == comm.rank
    own = DeviceHeader(x.dtype, x.shape, 0)
    headers = comm._context.run(call.codes(), _A_GPU_ARRAY, lambda: comm._engine.allgather(own))
    sizes = list(map(_size, headers))
    with _committed(comm), x.device:
        source, joined, targets = devices.contiguous(x), None, []
        if keeps and out is not None:
            with contextlib.suppress(OutMismatchError):  # it is raised once the data has moved
                joined = devices.recv_buffer(out, outs.joined(headers, out))
        if joined is not None:
            starts = [0, *itertools.accumulate(sizes)]
            targets = [Span(joined, a, b - a) for a, b in itertools.pairwise(starts)]
            source = devices.apart(source, joined, -starts[comm.rank])
        elif keeps:
            targets = [Span.of(devices.recv_buffer(None, header)) for header in headers]
        address = Span.of(source).address
        steps: list[nccl.Step]
        if call.collective == "allgather":
            steps = [
                (
                    "Broadcast",
                    address if peer == comm.rank else to.address,
                    to.address,
                    to.size,
                    peer,
                )
                for peer, to in enumerate(targets)
            ]
        else:
            steps = [("Recv", span.address, span.size, peer) for peer, span in enumerate(targets)]
            steps.append(("Send", address, x.nbytes, call.root))
        if not _by_nccl(comm, call, steps):
            _gather_by_host(comm, call, Span.of(source), targets, max(sizes))
    if not keeps:
        return None
    if joined is not None:
        return comm._context.or_refuse(lambda: outs.fill(out, joined))
    return comm._context.or_refuse(lambda: outs.join(out, [span.owner for span in targets]))


def _gather_by_host(comm: Any, call: Call, source: Span, targets: list[Span], longest: int) -> None:
    step = max(devices.CHUNK_BYTES // comm.size, 1)
    starts, room = range(0, longest, step), min(step, longest)
    collective = getattr(comm, call.collective)
    with devices.staging_buffers(room) as down, devices.staging_buffers(room * len(targets)) as up:
        for start, (chunk,) in zip(starts, down.downloads([source], starts), strict=True):
            parts = [target.part(start, step) for target in targets]
            _receive_parts(up, parts, functools.partial(collective, chunk, **_options(call)))


def _spans(x: Any, rows: list[int]) -> list[Span]:
    row_size = math.prod(x.shape[1:]) * x.itemsize
    starts = itertools.accumulate([0, *rows])
    return [Span(x, a * row_size, (b - a) * row_size) for a, b in itertools.pairwise(starts)]


def alltoall(comm: Any, call: Call, x: Any, rows: list[int], out: Any) -> Any:
    """Sends `rows[i]` of the rows of `x` to rank i, and returns those that came."""
    label = Form.NAMED, f"a GPU array of {x.dtype}[{', '.join([':', *map(str, x.shape[1:])])}]"
    table = comm._context.run(call.codes(), label, lambda: comm._engine.allgather(rows))
    received = [theirs[comm.rank] for theirs in table]
    with _committed(comm), x.device:
        result = devices.recv_buffer(out, ArrayLayout(x.dtype, (sum(received), *x.shape[1:])))
        sources = _spans(devices.apart(devices.contiguous(x), result, None), rows)
        targets = _spans(result, received)
        steps: list[nccl.Step] = [
            (action, span.address, span.size, peer)
            for action, spans in (("Send", sources), ("Recv", targets))
            for peer, span in enumerate(spans)
        ]
        if not _by_nccl(comm, call, steps):
            longest = max(map(max, table)) * math.prod(x.shape[1:]) * x.itemsize
            _alltoall_by_host(comm, call, sources, targets, longest)
    return comm._context.or_refuse(lambda: outs.fill(out, result))


def _alltoall_by_host(
    comm: Any, call: Call, sources: list[Span], targets: list[Span], longest: int
) -> None:
    step = max(devices.CHUNK_BYTES // comm.size, 1)
    starts, room = range(0, longest, step), min(step, longest) * comm.size
    with devices.staging_buffers(room) as down, devices.staging_buffers(room) as up:
        for start, chunks in zip(starts, down.downloads(sources, starts), strict=True):
            _receive_parts(
                up,
                [target.part(start, step) for target in targets],
                functools.partial(comm.alltoall, chunks, compress=call.compress),
            )


def _receive_parts(up: devices.StagingBuffers, parts: list[Span], call: Callable[..., Any]) -> None:
    """Makes a call whose `out` is a staging buffer, and uploads that to the parts in turn."""
    offsets = [0, *itertools.accumulate(part.size for part in parts)]
    call(out=up.take()[: offsets[-1]] if parts else None)
    for part, offset in zip(parts, offsets, strict=False):
        up.upload(part, offset)
