"""A torch.distributed program. It makes each call on our backend and on Gloo, and compares."""

import copy
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.distributed_c10d import _coalescing_manager
from torch.nn.parallel import DistributedDataParallel

import pycollective as pc
import pycollective.torch

Op = dist.ReduceOp
# Older versions of torch have only the second names.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def values(*shape, dtype=torch.float32, salt=0):
    generator = torch.Generator().manual_seed(dist.get_rank() + 100 * salt)
    return torch.randint(0, 4, shape, generator=generator).to(dtype)


def collectives(group, async_op):
    """Yields the tensors that each call has filled."""
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    root = dist.get_global_rank(group or dist.group.WORLD, size - 1)

    def call(fn, *args, **keywords):
        work = fn(*args, **keywords, group=group, async_op=async_op)
        if async_op:
            work.wait()
            assert work.is_completed() or dist.get_backend(group) == "gloo"

    def several(*shape):
        return [values(*shape, salt=salt + 1) for salt in range(size)]

    for dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64):
        bitwise = [] if dtype.is_floating_point else [Op.BAND, Op.BOR, Op.BXOR]
        for op in (Op.SUM, Op.PRODUCT, Op.MIN, Op.MAX, *bitwise):
            call(dist.all_reduce, x := values(5, 3, dtype=dtype), op)
            yield x
    for x in (values(4, dtype=torch.complex64), values(), values(0), values(300_000)):
        call(dist.all_reduce, x)
        yield x
    call(dist.all_reduce, x := values(9, dtype=torch.bool), Op.MAX)
    yield x
    call(dist.all_reduce, x := values(5, 3).to_sparse(1))
    yield x.to_dense()
    x, parts, whole = values(3), several(3), group or dist.group.WORLD
    whole.allgather(parts, x).wait()  # the short forms of the group's own methods
    yield parts
    whole.gather(parts := several(3) if rank == 0 else [], x, 0).wait()
    yield parts
    whole.scatter(x, several(3) if rank == 0 else [], 0).wait()
    yield x
    whole.reduce(x := values(9), size - 1, Op.MAX).wait()
    yield x if rank == size - 1 else None
    call(dist.reduce, x := values(5, 3), root)
    yield x if rank == size - 1 else None
    call(dist.broadcast, x := values(5, 3), root)
    yield x
    call(dist.all_gather, parts := several(5, 3), values(5, 3))
    yield parts
    call(all_gather_single, x := values(2 * size, 3), values(2, 3))
    yield x
    call(dist.gather, values(2, 3), parts := several(2, 3) if rank == size - 1 else None, root)
    yield parts
    call(dist.scatter, x := values(2, 3), several(2, 3) if rank == size - 1 else None, root)
    yield x
    call(dist.reduce_scatter, x := values(2, 3), several(2, 3))
    yield x
    call(reduce_scatter_single, x := values(2, 3), values(2 * size, 3), Op.MAX)
    yield x
    call(dist.all_to_all_single, x := values(2 * size, 3), values(2 * size, 3, salt=1))
    yield x
    rows, x = list(range(size)), values(rank * size, 2)
    call(dist.all_to_all_single, x, values(sum(rows), 2), [rank] * size, rows)
    yield x
    call(dist.barrier)
    pair = [values(3), values(2, 2, salt=1)]
    with _coalescing_manager(group, async_ops=True) as coalesced:
        for x in pair:
            dist.all_reduce(x, group=group)
    coalesced.wait()
    yield pair
    rows = [[values(3), values(2, 2)] for _ in range(size)]
    with pytest.warns(FutureWarning):
        dist.all_gather_coalesced(rows, [values(3), values(2, 2, salt=1)], group)
    yield rows

    own = {"rank": dist.get_rank(), "text": "x" * 50 * rank}
    dist.all_gather_object(objects := [None] * size, own, group)
    yield objects == [{"rank": r, "text": "x" * 50 * i} for i, r in enumerate(members(group))]
    dist.broadcast_object_list(objects := [own["rank"], 0], root, group)
    yield objects
    dist.gather_object(rank, objects := [None] * size if rank == size - 1 else None, root, group)
    yield objects
    dist.scatter_object_list(objects := [None], list(range(size)), root, group)
    yield objects


def members(group):
    return dist.get_process_group_ranks(group)


def agree_with_gloo(ours, gloo):
    for async_op in (False, True):
        pairs = zip(collectives(ours, async_op), collectives(gloo, async_op), strict=True)
        for got, expected in pairs:
            assert got is not False
            torch.testing.assert_close(got, expected, rtol=0, atol=0)


def beyond_gloo(rank, size):
    x = torch.full((4, 6), rank + 1.0)
    dist.all_reduce(x[:, ::2], Op.AVG)
    dist.broadcast(x[:, 1::2], 0)
    assert x[0, :2].tolist() == [(size + 1) / 2, 1]
    parts = [torch.empty(other) for other in range(size)]
    dist.all_gather(parts, torch.full((rank,), float(rank)))
    assert [part.tolist() for part in parts] == [[other] * other for other in range(size)]
    parts = [torch.empty(1) for _ in range(size)]
    dist.all_to_all(parts, [torch.tensor([10.0 * rank + other]) for other in range(size)])
    assert torch.cat(parts).tolist() == [10 * other + rank for other in range(size)]
    flags = torch.tensor([rank == 0, False])
    dist.all_reduce(flags)
    assert flags.tolist() == [True, False]
    dist.group.WORLD.reduce_scatter(x := torch.empty(1), [torch.ones(1)] * size, Op.SUM).wait()
    assert x.item() == size
    with torch.inference_mode():
        dist.all_reduce(x := torch.ones(2).to_sparse(), async_op=True).wait()
    assert x.to_dense().tolist() == [size] * 2


def checkpoints(folder):
    from torch.distributed import checkpoint

    checkpoint.async_save({"w": torch.arange(3.0)}, checkpoint_id=folder).result()
    checkpoint.load(state := {"w": torch.zeros(3)}, checkpoint_id=folder)
    assert state["w"].tolist() == [0, 1, 2]
    with pytest.warns(UserWarning, match="only supported"):  # it looks at each device's backend
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=90))


def in_the_background(rank, size):
    """Rank 0's call stays open until the others have its message."""
    x, message = torch.ones(3), torch.zeros(1)
    if rank:
        dist.recv(message, 0)
    work = dist.all_reduce(x, async_op=True)
    if rank == 0:
        doubled = work.get_future().then(lambda future: future.value()[0] * 2)
        with pytest.raises(pc.CollectiveTimeout):
            work.wait(timedelta(seconds=0.05))
        assert not work.is_completed()
        for other in range(1, size):
            dist.send(message, other)
        assert doubled.wait().tolist() == [2 * size] * 3
    dist.all_reduce(x)
    assert work.is_completed() and x.tolist() == [size * size] * 3


def messages(rank, size):
    after, before = (rank + 1) % size, (rank - 1) % size
    inbox = [torch.zeros(200_000) for _ in range(3)]
    works = [dist.irecv(box, before, tag=tag) for box, tag in zip(inbox, (7, 7, 1), strict=True)]
    assert not works[0].is_completed()
    first = works[0].get_future()
    dist.barrier()
    for value, tag in ((3.0, 1), (1.0, 7), (2.0, 7)):
        dist.isend(torch.full((200_000,), value), after, tag=tag).wait()
    works[1].wait()
    while not works[2].is_completed():
        time.sleep(0.001)
    assert first.wait()[0] is inbox[0]
    assert [box.unique().item() for box in inbox] == [1, 2, 3]

    long = torch.full((1 << 20,), float(rank))
    dist.send(long, after)  # it does not wait for the receiver
    sent = dist.isend(long, after)
    assert sent.is_completed()
    dist.barrier()
    dist.recv(box := torch.zeros(1 << 20), before)
    work = dist.irecv(gaps := torch.zeros(1 << 10, 2, 1 << 10)[:, 0])
    sent.wait()
    while not work.is_completed():
        time.sleep(0.001)
    assert work.source_rank() == before and (box == before).all() and (gaps == before).all()
    dist.barrier()

    box = torch.zeros(2, 4)[:, ::2]
    ops = [dist.P2POp(dist.irecv, box, before), dist.P2POp(dist.isend, box + rank, after)]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    assert box.tolist() == [[before] * 2] * 2
    dist.send_object_list([{"from": rank}], after)
    dist.recv_object_list(objects := [None], before)
    assert objects == [{"from": before}]

    with ThreadPoolExecutor(1) as thread:  # its wait must not hold up this thread's
        waiting = thread.submit(dist.recv, torch.zeros(1), before, tag=2)
        dist.send(torch.ones(1), after, tag=3)
        dist.recv(torch.zeros(1), before, tag=3)
        dist.send(torch.ones(1), after, tag=2)
        assert waiting.result() == before

    if rank:
        dist.send(torch.tensor(-1), 0, tag=6)
        dist.send(torch.tensor(rank), 0, tag=5)
    else:
        box = torch.tensor(0)
        heard = {(dist.recv(box, tag=5), box.item()) for _ in range(1, size)}
        assert heard == {(other, other) for other in range(1, size)}
        assert all(dist.recv(box, tag=6) and box == -1 for _ in range(1, size))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words = torch.nn.Embedding(20, 8, sparse=True)
        layers = torch.nn.Linear(8, 64), torch.nn.BatchNorm1d(64), torch.nn.Linear(64, 64)
        self.layers = torch.nn.Sequential(*layers, torch.nn.Tanh(), torch.nn.Linear(64, 1))
        self.spare = torch.nn.Linear(2, 2)

    def forward(self, words):
        return self.layers(self.words(words))


def trained(model, group, hook=None):
    model = copy.deepcopy(model)
    model.words.sparse = hook is None
    ddp = DistributedDataParallel(
        model, process_group=group, bucket_cap_mb=0.001, find_unused_parameters=True
    )
    if hook is powerSGD_hook.powerSGD_hook:
        ddp.register_comm_hook(powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2), hook)
    elif hook:
        ddp.register_comm_hook(group, hook)
    optimizer = torch.optim.SGD(ddp.parameters(), lr=0.05)
    generator = torch.Generator().manual_seed(dist.get_rank())
    with ddp.join(enable=hook is None):
        for _ in range(6 + dist.get_rank() * (hook is None)):
            words = torch.randint(0, 20, (16,), generator=generator)
            optimizer.zero_grad()
            (ddp(words)[:, 0] - words / 20).square().mean().backward()
            optimizer.step()
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def data_parallel(gloo):
    torch.manual_seed(dist.get_rank())
    model = Model()
    ours = trained(model, None)
    torch.testing.assert_close(ours, trained(model, gloo), rtol=1e-4, atol=1e-5)
    halves = default_hooks.fp16_compress_hook
    expected = trained(model, gloo, halves)
    torch.testing.assert_close(trained(model, None, halves), expected, rtol=0, atol=1e-2)
    low_rank = trained(model, None, powerSGD_hook.powerSGD_hook)  # its callbacks wait for calls
    for weights in (ours, low_rank):
        dist.broadcast(first := weights.clone(), 0)
        assert first.equal(weights)


def watched(gloo):
    """The profiler and dispatch modes see the operators that they see with Gloo."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "c10d":
                group = next(one for one in args if isinstance(one, torch.ScriptObject))
                op = args[2].op() if func is torch.ops.c10d.allreduce_.default else None
                seen[dist.ProcessGroup.unbox(group).name()].append((func, op))
            return func(*args, **kwargs or {})

    seen = {"pycollective": [], "gloo": []}
    with Watch():
        agree_with_gloo(None, gloo)
        for group in (None, gloo):
            ring(group)
    assert seen["pycollective"] == seen["gloo"] and len(dict(seen["gloo"])) >= 16

    with torch.profiler.profile(record_shapes=True) as profile:
        assert all(got is not False for got in collectives(None, async_op=True))
        ring(None)
        time.sleep(0.1 * (dist.get_rank() == 1))
        dist.all_reduce(torch.ones(7, 11), async_op=True).wait()
    events = {event.name: event for event in profile.events()}
    titles = "all_reduce reduce broadcast all_gather gather scatter reduce_scatter all_to_all"
    for title in [*titles.split(), "barrier", "send", "recv"]:
        assert f"pycollective:{title}" in events
    assert {func._schema.name for func, _ in seen["gloo"]} <= events.keys()
    last = events["pycollective:all_reduce"]
    assert last.input_shapes == [[7, 11]]
    dist.all_reduce(longest := torch.tensor(last.time_range.elapsed_us()), Op.MAX)
    assert longest > 50_000  # it lasts until the call has ended in the background


def ring(group):
    rank, size = dist.get_rank(), dist.get_world_size()
    for source in ((rank - 1) % size, None):
        work = dist.isend(torch.tensor(rank), (rank + 1) % size, group)
        assert dist.recv(box := torch.tensor(-1), source, group) == box == (rank - 1) % size
        work.wait()


def mistakes(rank, size):
    for error, text, call in [
        (TypeError, "device meta", lambda: reduce_on("meta")),
        (TypeError, "AVG", lambda: dist.all_reduce(torch.ones(1, dtype=torch.int64), Op.AVG)),
        (ValueError, "for each of", lambda: dist.all_gather([torch.ones(1)], torch.ones(1))),
        (ValueError, "2 elements", lambda: dist.all_gather([torch.ones(1)] * size, torch.ones(2))),
        (ValueError, "not a rank", lambda: dist.send(torch.ones(1), group_dst=size)),
    ]:
        with pytest.raises(error, match=text):
            call()
    dist.send(torch.ones(2), (rank + 1) % size, group := dist.new_group())
    with pytest.raises(ValueError, match="to be filled has 4 elements of float32"):
        dist.recv(torch.ones(4), (rank - 1) % size, group)
    dist.barrier()
    shifted = [0, 2, *[1] * (size - 2)]
    with pytest.raises(ValueError, match="split into"):
        dist.all_to_all_single(torch.ones(size), torch.ones(size), shifted)
    with pytest.raises(pc.MismatchError, match=r"float32\[1\].*float32\[2\]"):
        dist.all_reduce(torch.ones(1 + (rank > 0)), group=dist.new_group())
    work = dist.all_reduce(torch.ones(1 + (rank > 0)), group=dist.new_group(), async_op=True)
    with pytest.raises(RuntimeError, match="MismatchError"):
        work.get_future().wait()
    group = dist.new_group()
    with pytest.raises(pc.PeerError if rank else TypeError, match="device meta"):
        reduce_on("cpu" if rank else "meta", group)
    if rank == 0:
        with pytest.warns(RuntimeWarning, match="device meta"):
            dist.destroy_process_group(group)


def reduce_on(device, group=None):
    dist.all_reduce(torch.ones(1, device=device), group=group)


def main():
    dist.init_process_group("pycollective", timeout=timedelta(seconds=90))
    rank, size = dist.get_rank(), dist.get_world_size()
    assert dist.get_backend() == "pycollective"
    gloo = dist.new_group(backend="gloo")
    agree_with_gloo(None, gloo)
    ranks = [size - 1, 0][: size - 1]
    subgroups = dist.new_group(ranks), dist.new_group(ranks, backend="gloo")
    if rank in ranks:
        agree_with_gloo(*subgroups)
        dist.destroy_process_group(subgroups[0])
    beyond_gloo(rank, size)
    in_the_background(rank, size)
    messages(rank, size)
    data_parallel(gloo)
    watched(gloo)
    checkpoints(sys.argv[1])
    mistakes(rank, size)
    dist.all_reduce(total := torch.tensor(1))
    dist.destroy_process_group()
    print(f"{total.item()} agree\n", end="")


if __name__ == "__main__":
    main()
