"""The "pycollective" backend of torch.distributed, under torchrun and without it."""

import contextlib
import importlib.util
import sys

import pytest

from tests import hosts
from tests.processes import ROOT, free_address, launcher, run, script, started
from tests.test_docstrings import examples
from tests.test_examples import blocks

JOBS = ROOT / "tests" / "torch"
ENV = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": "1"}


def needs_torch(test):
    absent = not importlib.util.find_spec("torch")
    return pytest.mark.heavy(pytest.mark.skipif(absent, reason="it needs torch")(test))


def torchrun(size, *arguments):
    port = free_address().partition(":")[2]
    options = f"--nproc-per-node={size}", "--master-addr=127.0.0.1", f"--master-port={port}"
    return [sys.executable, "-m", "torch.distributed.run", *options, *arguments]


def test_without_torch_it_says_what_to_install():
    code = "import sys; sys.modules['torch'] = None; import pycollective.torch"
    assert "pip install torch" in run([sys.executable, "-c", code], check=False).stderr


@needs_torch
def test_every_call_agrees_with_gloo(tmp_path):
    done = run([*launcher("run", 3), JOBS / "torch_job.py", tmp_path], ENV, timeout=170)
    assert done.stdout.count("3 agree\n") == 3  # some versions of Gloo print too


@needs_torch
def test_the_example():
    assert "agree" in run([*launcher("run", 2), ROOT / "examples" / "on_torch.py"], ENV).stdout


@needs_torch
@pytest.mark.timeout(300)
def test_frameworks_the_manual_and_the_docstring_under_torchrun(tmp_path):
    if not all(map(importlib.util.find_spec, ("lightning", "accelerate"))):
        pytest.skip("it needs lightning and accelerate")
    page = script(tmp_path, "\n".join(blocks(ROOT / "docs" / "systems" / "pytorch.md")))
    count, docstring = examples("torch", in_job=True)
    command = torchrun(2, JOBS / "frameworks_job.py", page, script(tmp_path, docstring))
    offline = {"HOME": str(tmp_path), "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    done = run(command, {**ENV, **offline}, timeout=290, cwd=tmp_path)
    assert count and done.stdout.count("frameworks agree") == 2


WITHOUT_A_LAUNCHER = """
    from datetime import timedelta

    import pytest
    import torch
    import torch.distributed as dist

    import pycollective.torch

    rank, address, folder = int(sys.argv[1]), *sys.argv[2:]
    x = torch.ones(1)

    def join(*method, **keywords):
        keywords = {"rank": rank, "world_size": 2, "timeout": timedelta(seconds=80), **keywords}
        dist.init_process_group("pycollective", *method, **keywords)

    def use():
        dist.all_reduce(x.fill_(1))
        assert x.item() == 2

    store = dist.FileStore(f"{folder}/reused", 2)
    join(store=store)
    use()
    dist.destroy_process_group()
    if rank == 0:  # it leaves the keys of half a bootstrap behind
        with pytest.raises(pc.CollectiveTimeout, match="rank 1 had not joined"):
            join(store=store, timeout=timedelta(seconds=0.2))
        dist.distributed_c10d._world.group_count = 0
        store.set("alone", "done")
    store.wait(["alone"])
    join(store=store)
    use()
    dist.destroy_process_group()

    join(f"file://{folder}/file")
    use()
    if rank == 0:
        with pytest.raises(pc.PeerError, match="closed its communicator or exited without sending"):
            dist.recv(x)
    dist.destroy_process_group()

    os.environ["PYCOLLECTIVE_TRANSPORT"] = "tcp"
    join(f"tcp://{address}")
    use()
    if rank:
        dist.send(torch.arange(1e6), 0)
        dist.recv(x, 0)
        os._exit(0)
    assert dist.recv(box := torch.empty(10**6)) == 1 and box.equal(torch.arange(1e6))
    work = dist.all_reduce(x, async_op=True)
    dist.send(x, 1)
    with pytest.raises(pc.PeerError, match="rank 1"):
        work.wait()
    dist.destroy_process_group()
    print("done")
"""


@needs_torch
def test_other_init_methods_a_stale_store_and_a_lost_rank(tmp_path):
    path, address = script(tmp_path, WITHOUT_A_LAUNCHER), free_address()
    with contextlib.ExitStack() as stack:
        commands = [[sys.executable, path, rank, address, tmp_path] for rank in range(2)]
        ranks = [stack.enter_context(started(command, ENV)) for command in commands]
        outputs = [rank.communicate(timeout=170) for rank in ranks]
    assert [stdout for stdout, _ in outputs] == ["done\n", ""], outputs


ACROSS_HOSTS = """
    import torch
    import torch.distributed as dist

    import pycollective.torch

    dist.init_process_group("pycollective", sys.argv[2], rank=int(sys.argv[1]), world_size=3)
    dist.all_reduce(x := torch.ones(100_000))
    print(x.unique().item(), dist.group.WORLD._comm.transport)
"""


@needs_torch
def test_two_hosts(tmp_path):
    command = [sys.executable, script(tmp_path, ACROSS_HOSTS)]
    with hosts.network(2) as machines, contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(
                started([*machines[rank // 2].prefix, *command, rank, f"file://{tmp_path}/store"])
            )
            for rank in range(3)
        ]
        outputs = [rank.communicate(timeout=170) for rank in ranks]
    assert [stdout for stdout, _ in outputs] == ["3.0 shm+tcp\n"] * 3, outputs
